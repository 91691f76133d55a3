//! `Redis::server` on one endpoint that shards keys.

use futures_util::future::join_all;
use permitbook::{Limit, Reason};
use permitbook_redis::{Redis, SameKeyChain, SharedChain, SharedLimiter};
use permitbook_test_servers::{Server, Twemproxy};

use crate::access::RIGHTS;
use crate::support::*;

/// Makes `round_count` rounds of one concurrent request per key, each starting at another key.
async fn count_grants(redis: &Redis, key_count: usize, round_count: usize) -> usize {
    let limiter = create_hourly_limiter(redis, 5);
    let mut grant_count = 0;
    for round in 0..round_count {
        let keys = (0..key_count).map(|index| ((index + round) % key_count).to_string());
        let results = join_all(keys.map(|key| limiter.try_acquire(key, 1))).await;
        grant_count += results.iter().flatten().count();
    }
    assert_eq!(redis.last_error(), None);
    grant_count
}

fn create_limiters(redis: &Redis, group: Option<&str>) -> [SharedLimiter; 2] {
    ["user", "site"].map(|name| {
        let builder = SharedLimiter::builder(redis, name, Limit::fixed_window(5, HOUR));
        match group {
            Some(group) => builder.pin(group).build().unwrap(),
            None => builder.build().unwrap(),
        }
    })
}

async fn assert_chains_require_one_hash_tag(redis: &Redis) {
    let [user, site] = create_limiters(redis, None);
    let same_key = SameKeyChain::new([&user, &site]).unwrap();
    assert!(same_key.try_acquire("alice", [1, 2]).await.is_ok());
    assert_eq!(get_remaining(&site, "alice").await, 3);

    let unpinned = SharedChain::new([&user, &site]).unwrap();
    let result = unpinned.try_acquire([("bob", 1), ("", 1)]).await;
    assert_eq!(get_reason(result), Reason::Unavailable);
    let error = redis.last_error().unwrap().to_string();
    assert!(error.contains("call `pin`"), "{error}");
    assert_eq!(get_remaining(&user, "bob").await, 5);

    let [user, site] = create_limiters(redis, Some("api"));
    let pinned = SharedChain::new([&user, &site]).unwrap();
    let results = join_all((0..20).map(|n| pinned.try_acquire([([n], 1), ([0], 1)]))).await;
    assert_eq!(results.iter().flatten().count(), 5);
}

#[tokio::test]
async fn a_one_node_cluster_grants_concurrent_keys() {
    let server = Server::start_one_node_cluster();
    let redis = build_with_long_timeout(Redis::server(server.url()));
    assert_eq!(count_grants(&redis, 50, 1).await, 50);
    assert_chains_require_one_hash_tag(&redis).await;
}

#[tokio::test]
async fn a_proxy_that_routes_by_hash_tag_counts_exactly() {
    let proxy = Twemproxy::start_with_hash_tags();
    let redis = build_with_long_timeout(Redis::server(proxy.url()));
    redis.check().await.unwrap();
    assert_eq!(count_grants(&redis, 20, 20).await, 100);
    assert!(proxy.shards.iter().all(|shard| !shard.keys().is_empty()));
    assert_chains_require_one_hash_tag(&redis).await;
}

#[tokio::test]
async fn a_proxy_that_ignores_hash_tags_counts_exactly_and_rejects_chains() {
    let proxy = Twemproxy::start_without_hash_tags();
    let redis = build_with_long_timeout(Redis::server(proxy.url()));
    assert_eq!(count_grants(&redis, 20, 20).await, 100);

    let [user, site] = create_limiters(&redis, Some("api"));
    let chain = SameKeyChain::new([&user, &site]).unwrap();
    assert_eq!(
        get_reason(chain.try_acquire("alice", [1, 1]).await),
        Reason::Unavailable
    );
    let error = redis.last_error().unwrap().to_string();
    assert!(error.contains("ignores hash tags"), "{error}");
}

#[tokio::test]
async fn a_hot_key_is_batched_behind_a_proxy() {
    let proxy = Twemproxy::start_without_hash_tags();
    let limiter = create_hourly_limiter(&build_with_long_timeout(Redis::server(proxy.url())), 25);
    let results = join_all((0..20).map(|_| limiter.try_acquire("k", 1))).await;
    assert_eq!(results.iter().flatten().count(), 20);
    let script_calls: u64 = proxy.shards.iter().map(Server::script_calls).sum();
    assert_eq!(script_calls, 1);
}

#[tokio::test]
async fn a_standalone_server_batches_different_keys_with_only_the_documented_rights() {
    let server = Server::with(&format!("user app on >secret {RIGHTS}"));
    let redis = build_with_long_timeout(Redis::server(server.url()).login("app", "secret"));
    assert_eq!(count_grants(&redis, 20, 1).await, 20);
    assert_eq!((server.script_calls(), server.keys().len()), (1, 20));
}

#[tokio::test]
async fn the_probe_is_repeated_on_a_connection_that_stays_open() {
    let server = Server::start();
    let limiter = create_hourly_limiter(&build_with_long_timeout(Redis::server(server.url())), 1);
    assert_eq!(get_remaining(&limiter, "k").await, 1);
    let stats_after_first_probe = server.info("cmdstat_eval");
    wait_until("the probe runs again", async || {
        assert_eq!(get_remaining(&limiter, "k").await, 1);
        tokio::time::sleep(millis(200)).await;
        server.info("cmdstat_eval") != stats_after_first_probe
    })
    .await;
    assert_eq!(limiter.stats().unanswered, 0);
}

#[tokio::test]
async fn assume_unsharded_sends_no_probe() {
    let server = Server::start();
    let redis = build_with_long_timeout(Redis::server(server.url()).assume_unsharded());
    assert_eq!(count_grants(&redis, 20, 1).await, 20);
    // The only EVAL is the one that loads the limiter's script.
    let stats = server.info("cmdstat_eval").unwrap();
    assert!(stats.starts_with("calls=1,"), "{stats}");
}
