//! What is stored: docs/redis-format.md, pinned.

use futures_util::future::join_all;
use permitbook::{Limit, Reason};
use permitbook_redis::{Redis, SharedLimiter};
use permitbook_test_servers::Server;

use crate::support::*;

/// What format version 1 stores after [`make_history`]. Later releases must still open it, so
/// never edit this file: a new format gets a new one.
const VERSION_1: &str = include_str!("../fixtures/format-1.txt");
/// The same for version 2, after [`make_extended_history`].
const VERSION_2: &str = include_str!("../fixtures/format-2.txt");

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn unhex(text: &str) -> Vec<u8> {
    (0..text.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(&text[at..at + 2], 16).unwrap())
        .collect()
}

fn limiters(fixture: &TestFixture) -> [SharedLimiter; 7] {
    let pinned =
        SharedLimiter::builder(&fixture.redis, "changed", Limit::fixed_window(10, secs(60)))
            .pin("api");
    [
        fixture.named("bucket", Limit::token_bucket(10, 2, secs(60))),
        fixture.named("fixed", Limit::fixed_window(10, secs(60))),
        fixture.named("rate", Limit::rate(7, secs(60), 10)),
        fixture.named("sliding", Limit::sliding_window(10, secs(60), 6)),
        fixture.named("at-most", Limit::at_most(10, secs(60))),
        fixture
            .builder(Limit::concurrency(10))
            .lease_life(secs(60))
            .build()
            .unwrap(),
        pinned.build().unwrap(),
    ]
}

async fn make_history(fixture: &TestFixture) -> Vec<permitbook_redis::SharedLease> {
    let (limiters, mut leases) = (limiters(fixture), Vec::new());
    for (wait, permits) in [(1000, 3), (15, 4)] {
        fixture.clock.advance(secs(wait));
        for limiter in &limiters {
            leases.push(limiter.try_acquire("alice", permits).await.unwrap());
        }
    }
    limiters[1].pause_key_for("alice", secs(5)).await.unwrap();
    limiters[6].set_limit(Limit::rate(1, secs(60), 5)).unwrap();
    limiters[6].quota("alice").await.unwrap();
    leases
}

/// One line for each string or hash field. The ids of holds are random, so they are replaced.
fn dump(server: &Server) -> String {
    let mut lines = Vec::new();
    for key in server.keys() {
        if let Ok(mut value) = server.try_command::<Vec<u8>>(&["GET", &key]) {
            if key.ends_with(":reserved") {
                let id_offset = value.len() - 32;
                value[id_offset..][..16].copy_from_slice(b"lease-id-0000000");
            }
            lines.push(format!("{key} - {}\n", hex(&value)));
            continue;
        }
        let mut fields: Vec<(Vec<u8>, Vec<u8>)> = server.command(&["HGETALL", &key]);
        fields.sort_by_key(|(_, value)| value.clone());
        for (n, (field, value)) in fields.into_iter().enumerate() {
            let field = if field.len() == 16 {
                format!("lease-id-{n:07}")
            } else {
                String::from_utf8(field).unwrap()
            };
            lines.push(format!("{key} {field} {}\n", hex(&value)));
        }
    }
    lines.sort();
    lines.concat()
}

/// Adds to [`make_history`] all that format version 2 can store.
async fn make_extended_history(fixture: &TestFixture) -> Vec<permitbook_redis::SharedLease> {
    let mut leases = make_history(fixture).await;
    let [reserved, calendar, locked, overridden] = create_extended_limiters(fixture);
    let reservation = reserved.try_reserve("alice", 6).await.unwrap();
    drop(calendar.try_acquire("alice", 7).await.unwrap());
    drop(locked.try_acquire("alice", 2).await.unwrap());
    overridden
        .set_key_limit("alice", Limit::concurrency(7))
        .await
        .unwrap();
    leases.push(reservation);
    leases
}

fn create_extended_limiters(fixture: &TestFixture) -> [SharedLimiter; 4] {
    [
        ("reserved", "10/min"),
        ("calendar", "10/calendar hour in Asia/Kolkata"),
        ("locked", "2/s, lockout 30s, doubling to 1h"),
        ("overridden", "1 at a time"),
    ]
    .map(|(name, limit)| fixture.named(name, limit.parse().unwrap()))
}

#[tokio::test]
async fn this_release_writes_version_2() {
    let server = Server::start();
    let _holds = make_extended_history(&TestFixture::at(Redis::server(server.url()))).await;
    let written = dump(&server);
    assert!(
        written.lines().eq(VERSION_2.lines()),
        "it wrote:\n{written}"
    );
}

#[tokio::test]
async fn this_release_opens_version_2() {
    let server = start_server_with_fixture(VERSION_2);
    let fixture = TestFixture::at(Redis::server(server.url()));
    let limiters = create_extended_limiters(&fixture);
    // The reservation expires at 1030 s, and the hour ends at 1800 s.
    for (wait, expected) in [
        (1016, [4, 3, 0, 7]),
        (73, [4, 3, 2, 7]),
        (1, [10, 3, 2, 7]),
        (710, [10, 10, 2, 7]),
    ] {
        fixture.clock.advance(secs(wait));
        assert_eq!(
            join_all(
                limiters
                    .iter()
                    .map(|limiter| get_remaining(limiter, "alice"))
            )
            .await,
            expected
        );
    }
    drop(limiters[2].try_acquire("alice", 2).await.unwrap());
    assert_eq!(
        get_refusal(limiters[2].try_acquire("alice", 1).await).1,
        Some(secs(60))
    );
}

fn start_server_with_fixture(fixture: &str) -> Server {
    let server = Server::start();
    for line in fixture.lines() {
        let [key, field, value] = line.split(' ').collect::<Vec<_>>().try_into().unwrap();
        let words = if field == "-" {
            vec!["SET", key]
        } else {
            vec!["HSET", key, field]
        };
        redis::Cmd::new()
            .arg(words)
            .arg(unhex(value))
            .exec(&mut server.connect().unwrap())
            .unwrap();
    }
    server
}

#[tokio::test]
async fn stored_at_most_entries_keep_their_permits_and_expiry() {
    let server = start_server_with_fixture(VERSION_1);
    let fixture = TestFixture::at(Redis::server(server.url()));
    let limiter = fixture.named("at-most", Limit::at_most(10, secs(60)));
    // The fixture has 3 permits until 1060.6 s and 4 until 1075.6 s. A charge at 1015.1 s would
    // expire before the newest entry, so it takes that entry's expiry.
    fixture.clock.advance(millis(1_015_100));
    assert!(limiter.try_acquire("alice", 1).await.is_ok());
    fixture.clock.advance(millis(900));
    assert!(limiter.try_acquire("alice", 2).await.is_ok());
    for (step, expected) in [(44_599, 0), (1, 3), (14_999, 3), (1, 8), (399, 8), (1, 10)] {
        fixture.clock.advance(millis(step));
        assert_eq!(get_remaining(&limiter, "alice").await, expected);
    }
}

#[tokio::test]
async fn this_release_opens_version_1() {
    let server = start_server_with_fixture(VERSION_1);
    let fixture = TestFixture::at(Redis::server(server.url()));
    let limiters = limiters(&fixture);
    for (wait, expected) in [
        (1016, [3, 0, 4, 3, 3, 3, 3]),
        (45, [5, 10, 10, 6, 6, 6, 10]),
    ] {
        fixture.clock.advance(secs(wait));
        let quotas = join_all(
            limiters
                .iter()
                .map(|limiter| get_remaining(limiter, "alice")),
        );
        assert_eq!(quotas.await, expected);
    }
}

#[tokio::test]
async fn state_of_an_unknown_version_is_an_error_for_its_key_alone_and_stays_as_it_is() {
    let server = Server::start();
    let fixture = TestFixture::at(Redis::server(server.url()));
    let (next_version, cut_short) = (format!("\x03{}", "\0".repeat(80)), "\x01".to_owned());
    for limit in [Limit::fixed_window(5, HOUR), Limit::concurrency(5)] {
        let limiter = fixture.limiter(limit);
        server.command::<()>(&["FLUSHALL"]);
        std::mem::forget(limiter.try_acquire("k", 1).await.unwrap());
        let key = &server.keys()[0];
        for write in [
            &["SET", key, &next_version][..],
            &["SET", key, &cut_short],
            &["HSET", key, "summary", &next_version],
            &["HSET", key, "another layout", "1"],
        ] {
            server.command::<()>(&["DEL", key]);
            server.command::<()>(write);
            let before: Vec<u8> = server.command(&["DUMP", key]);
            let (unknown, other) =
                tokio::join!(limiter.try_acquire("k", 1), limiter.try_acquire("other", 0));
            assert_eq!(
                (get_reason(unknown), other.is_ok()),
                (Reason::Unavailable, true),
                "{write:?}"
            );
            assert!(
                limiter
                    .reset("k")
                    .await
                    .unwrap_err()
                    .to_string()
                    .contains("format version 1")
            );
            assert_eq!(server.command::<Vec<u8>>(&["DUMP", key]), before);
        }
    }
}

#[tokio::test]
async fn a_key_expires_but_not_before_it_is_fresh() {
    let server = Server::start();
    let redis = build_with_long_timeout(Redis::server(server.url()));
    let now = || {
        let (seconds, micros): (u64, u64) = server.command(&["TIME"]);
        secs(seconds) + std::time::Duration::from_micros(micros)
    };
    for (limit, fresh_after) in [
        (Limit::token_bucket(3, 1, secs(15)), secs(45)),
        (Limit::fixed_window(3, secs(60)), secs(60)),
        (Limit::sliding_window(3, secs(60), 6), secs(60)),
        (Limit::rate(1, secs(20), 3), secs(60)),
        (Limit::at_most(3, secs(100)), secs(100)),
        (Limit::concurrency(3), secs(15)),
    ] {
        server.command::<()>(&["FLUSHALL"]);
        let before = now();
        let _lease = SharedLimiter::new(&redis, "x", limit)
            .unwrap()
            .try_acquire("k", 3)
            .await
            .unwrap();
        let expires = millis(server.command(&["PEXPIRETIME", &server.keys()[0]]));
        assert!(expires > before + fresh_after && expires < now() + fresh_after + secs(2));
    }
    server.command::<()>(&["FLUSHALL"]);
    redis.check().await.unwrap();
    wait_until("the key has gone", async || server.keys().is_empty()).await;
}

#[tokio::test]
async fn an_emptied_bucket_refills_in_steps() {
    let fixture = TestFixture::new();
    let limiter = fixture.limiter(Limit::token_bucket(3, 1, secs(15)));
    fixture.clock.advance(secs(7));
    assert!(limiter.try_acquire("k", 3).await.is_ok());
    fixture.clock.advance(secs(14));
    assert_eq!(get_remaining(&limiter, "k").await, 0);
    fixture.clock.advance(secs(2));
    assert_eq!(get_remaining(&limiter, "k").await, 1);
}

/// So a process whose own clock is slow or fast gains nothing.
#[tokio::test]
async fn a_grant_is_dated_by_the_server_and_a_clock_that_steps_back_mints_nothing() {
    let server = Server::start();
    let seconds = || server.command::<(f64, f64)>(&["TIME"]).0;
    let before = seconds();
    assert!(
        create_hourly_limiter(&build_with_long_timeout(Redis::server(server.url())), 1)
            .try_acquire("k", 1)
            .await
            .is_ok()
    );
    let stored: Vec<u8> = server.command(&["GET", &server.keys()[0]]);
    let anchor = f64::from_le_bytes(stored[42..50].try_into().unwrap());
    assert!((before..seconds() + 1.0).contains(&(anchor / 1e6)));

    for limit in &every_kind(10)[1..] {
        let [ahead, behind] = [3610, 3590].map(|time| {
            let fixture = TestFixture::at(Redis::server(server.url()));
            fixture.clock.advance(secs(time));
            fixture.named(&limit.to_string(), limit.clone())
        });
        assert!(
            ahead.try_acquire("k", 5).await.is_ok() && behind.try_acquire("k", 5).await.is_ok()
        );
        assert_eq!(
            (
                get_remaining(&behind, "k").await,
                get_remaining(&ahead, "k").await
            ),
            (0, 0)
        );
    }
}

#[tokio::test]
async fn names_and_keys_cannot_collide_and_keys_are_not_stored() {
    let server = Server::start();
    let (plain, secret) = (
        Redis::server(server.url()),
        Redis::server(server.url()).secret("pepper"),
    );
    for redis in [
        build_with_long_timeout(plain),
        build_with_long_timeout(secret),
    ] {
        for (name, key) in [("x:y", "z"), ("x", "y:z"), ("x", "203.0.113.7")] {
            let limiter = SharedLimiter::new(&redis, name, Limit::fixed_window(1, HOUR)).unwrap();
            assert!(limiter.try_acquire(key, 1).await.is_ok());
        }
    }
    let keys = server.keys();
    assert_eq!(keys.len(), 6);
    assert!(!keys.concat().contains("203.0") && !keys.concat().contains(":z"));
}

#[tokio::test]
async fn processes_that_restart_with_a_new_limit_keep_what_was_used() {
    let fixture = TestFixture::new();
    assert!(
        fixture
            .limiter(Limit::fixed_window(60, secs(60)))
            .try_acquire("k", 60)
            .await
            .is_ok()
    );
    assert_eq!(
        get_remaining(
            &fixture.create_second_client_limiter(Limit::fixed_window(70, secs(60))),
            "k"
        )
        .await,
        10
    );
    assert_eq!(
        get_remaining(
            &fixture.create_second_client_limiter(Limit::at_most(65, HOUR)),
            "k"
        )
        .await,
        5
    );
}

#[tokio::test]
async fn old_and_new_limits_taking_turns_in_a_rolling_deploy_mint_nothing() {
    let fixture = TestFixture::new();
    let old = fixture.limiter(Limit::fixed_window(100, HOUR));
    let new = fixture.create_second_client_limiter(Limit::at_most(10, secs(60)));
    let mut granted = 0;
    for _ in 0..20 {
        granted += u64::from(old.try_acquire("k", 10).await.is_ok()) * 10;
        assert!(new.try_acquire("k", 1).await.is_err());
        fixture.clock.advance(secs(1));
    }
    assert_eq!(granted, 100);
}
