//! A primary that Sentinel replaces.

use permitbook::Reason;
use permitbook_redis::{Redis, RedisBuilder};
use permitbook_test_servers::{SentinelSet, Server};

use crate::access::RIGHTS;
use crate::support::*;

const PASSWORD: &str = "sesame";

fn through(set: &SentinelSet) -> RedisBuilder {
    Redis::sentinel(set.urls(), SentinelSet::NAME).login("default", PASSWORD)
}

fn wait_for_a_copy(replica: &Server) {
    permitbook_test_servers::wait_until("the count is replicated", || {
        replica.keys().iter().any(|key| key.ends_with("hourly"))
    });
}

#[tokio::test]
async fn the_count_survives_the_death_of_the_primary_and_of_a_sentinel() {
    let mut set = SentinelSet::start(PASSWORD);
    let limiter = create_hourly_limiter(&build_with_long_timeout(through(&set)), 10);
    assert!(limiter.try_acquire("k", 4).await.is_ok());
    wait_for_a_copy(&set.replica);

    set.sentinels[0].stop();
    set.primary.stop();
    assert_eq!(
        get_reason(limiter.try_acquire("other", 1).await),
        Reason::Unavailable
    );
    assert_eq!(get_remaining(&limiter, "k").await, 6);
    assert!(limiter.try_acquire("k", 6).await.is_ok());
}

#[tokio::test]
async fn a_planned_failover_is_followed_though_the_old_primary_still_answers() {
    let set = SentinelSet::start(PASSWORD);
    let unknown = build_with_long_timeout(Redis::sentinel(set.urls(), "misspelt"))
        .check()
        .await
        .unwrap_err();
    assert!(
        unknown
            .to_string()
            .contains("no primary named \"misspelt\""),
        "{unknown}"
    );

    let limiter = create_hourly_limiter(&build_with_long_timeout(through(&set)), 10);
    assert!(limiter.try_acquire("k", 4).await.is_ok());
    wait_for_a_copy(&set.replica);
    let fail_over = ["SENTINEL", "FAILOVER", SentinelSet::NAME];
    permitbook_test_servers::wait_until("the failover starts", || {
        set.sentinels[0].try_command::<()>(&fail_over).is_ok()
    });

    wait_until("calls reach the new primary", async || {
        assert_eq!(get_remaining(&limiter, "k").await, 6);
        set.replica.script_calls() > 0
    })
    .await;
}

#[tokio::test]
async fn the_newest_epoch_wins_over_faster_sentinels_that_name_a_writable_server() {
    let [old, new] = [(); 2].map(|()| Server::start());
    let stale = [(); 2].map(|()| Server::start_sentinel(&old, 1));
    let mut current = Server::start_sentinel(&new, 2);
    let slow = Proxy::with_latency(&current, millis(50)).await;
    let urls = [stale[0].url(), stale[1].url(), slow.url.clone()];
    let limiter = create_hourly_limiter(
        &build_with_long_timeout(Redis::sentinel(urls, SentinelSet::NAME)),
        10,
    );
    assert!(limiter.try_acquire("k", 4).await.is_ok());
    assert_eq!((old.keys().len(), new.keys().len()), (0, 1));

    // Losing the only current sentinel must not restore the old primary.
    current.stop();
    let role_stats = new.info("cmdstat_role");
    wait_until("the sentinels are asked again", async || {
        assert_eq!(get_remaining(&limiter, "k").await, 6);
        new.info("cmdstat_role") != role_stats
    })
    .await;
    assert_eq!(old.script_calls(), 0);
}

#[tokio::test]
async fn a_stale_sentinel_that_names_a_replica_causes_no_outage_unless_it_is_the_only_one() {
    // The replica follows a third server, or the sentinels would find each other through it.
    let [unrelated, primary] = [(); 2].map(|()| Server::start());
    let demoted = Server::with(&format!("replicaof 127.0.0.1 {}", unrelated.port()));
    let stale = Server::start_sentinel(&demoted, 1);
    let current = [(); 2].map(|()| Server::start_sentinel(&primary, 2));
    let first = Proxy::with_latency(&current[0], millis(50)).await;
    let second = Proxy::with_latency(&current[1], millis(50)).await;
    let urls = [stale.url(), first.url.clone(), second.url.clone()];
    let limiter = create_hourly_limiter(
        &build_with_long_timeout(Redis::sentinel(urls, SentinelSet::NAME)),
        10,
    );
    for _ in 0..10 {
        assert!(limiter.try_acquire("k", 1).await.is_ok());
    }

    let limiter = create_hourly_limiter(
        &build_with_long_timeout(Redis::sentinel([stale.url()], SentinelSet::NAME)),
        10,
    );
    let error = limiter.quota("k").await.unwrap_err().to_string();
    assert!(error.contains("its ROLE is replica"), "{error}");
    assert_eq!(demoted.script_calls(), 0);
}

#[tokio::test]
async fn acls_that_deny_role_and_sentinel_master_still_work() {
    let primary = Server::with(&format!("user app on >secret {RIGHTS}"));
    let sentinel = Server::start_sentinel(&primary, 1);
    let rights = "+sentinel|get-master-addr-by-name";
    sentinel.command::<()>(&["ACL", "SETUSER", "app", "on", ">secret", rights]);
    let url = format!("redis://app:secret@127.0.0.1:{}", sentinel.port());
    build_with_long_timeout(Redis::sentinel([url], SentinelSet::NAME))
        .check()
        .await
        .unwrap();
}
