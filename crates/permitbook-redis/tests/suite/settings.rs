//! Settings that cannot work, and those that are merely untidy.

use std::time::Duration;

use permitbook::{Algorithm, Limit, Nanos};
use permitbook_redis::{Outage, Redis, SharedLimiter};

use crate::support::*;

struct Endless;

impl Algorithm for Endless {
    type State = ();

    fn capacity(&self) -> u64 {
        1
    }
    fn start(&self, _: Nanos) {}
    fn advance(&self, (): &mut (), _: Nanos) {}
    fn available(&self, (): &(), _: Nanos) -> u64 {
        1
    }
    fn charge(&self, (): &mut (), _: Nanos, _: u64) {}
    fn ready_at(&self, (): &(), _: u64) -> Option<Nanos> {
        Some(0)
    }
}

#[test]
fn a_limit_that_the_script_cannot_count_exactly_names_its_field() {
    let fixture = TestFixture::new();
    let limiter = fixture.limiter(Limit::fixed_window(1, HOUR));
    for (limit, field) in [
        (Limit::custom(Endless), "custom"),
        (Limit::fixed_window(1, HOUR).manual(), "manual"),
        (
            Limit::fixed_window(2, HOUR).starting_with(1),
            "starting_with",
        ),
        (Limit::fixed_window(0, HOUR), "limit"),
        (Limit::at_most(u64::MAX, HOUR), "limit"),
        (Limit::rate(1 << 53, HOUR, 1), "permits"),
        (Limit::rate(1, Duration::from_nanos(1500), 1), "per"),
        (Limit::sliding_window(1, HOUR, 1001), "segments"),
        (Limit::fixed_window(1, HOUR * 24 * 365 * 101), "window"),
        (Limit::token_bucket(1_000_000, 1, HOUR), "limit"),
    ] {
        assert_eq!(
            fixture.builder(limit.clone()).build().unwrap_err().field(),
            field
        );
        assert_eq!(limiter.set_limit(limit).unwrap_err().field(), field);
    }
    assert!(limiter.set_limit(Limit::concurrency(1)).is_err());
}

#[test]
fn other_bad_settings_name_their_field() {
    let (fixture, server) = (TestFixture::new(), Redis::server(SERVER.url()));
    let slots = fixture.builder(Limit::concurrency(1));
    let errors = [
        (
            "name",
            SharedLimiter::new(&fixture.redis, "", Limit::concurrency(1)).err(),
        ),
        (
            "lease_life",
            slots.clone().lease_life(Duration::MAX).build().err(),
        ),
        (
            "on_outage",
            slots
                .on_outage(Outage::Local(Limit::at_most(1, HOUR)))
                .build()
                .err(),
        ),
        (
            "timeout",
            server.clone().timeout(Duration::ZERO).build().err(),
        ),
        (
            "timeout",
            server.clone().timeout(Duration::MAX).build().err(),
        ),
        ("max_pending", server.clone().max_pending(0).build().err()),
        ("prefix", server.prefix("{app}").build().err()),
        ("url", Redis::server("").build().err()),
        (
            "url",
            Redis::server("rediss://127.0.0.1/#insecure").build().err(),
        ),
        (
            "tls",
            Redis::server(SERVER.url())
                .root_certificates("")
                .build()
                .err(),
        ),
        (
            "client_certificate",
            Redis::server("rediss://127.0.0.1")
                .client_certificate("", "")
                .build()
                .err(),
        ),
        ("url", Redis::cluster([""; 0]).build().err()),
    ];
    for (field, error) in errors {
        assert_eq!(error.unwrap().field(), field);
    }
}

#[tokio::test]
async fn a_url_works_as_people_type_or_save_it() {
    let address = format!("127.0.0.1:{}", SERVER.port());
    for url in [
        format!(" redis://{address}\r\n"),
        format!("\u{feff}redis://{address}/"),
        format!("REDIS://{address}/0"),
        format!("valkey://{address}"),
    ] {
        build_with_long_timeout(Redis::server(url))
            .check()
            .await
            .unwrap();
    }
}
