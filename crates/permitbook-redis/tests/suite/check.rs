//! What `Redis::check` detects.

use permitbook_redis::{Redis, RedisBuilder};
use permitbook_test_servers::{Cluster, Server, Twemproxy};

use crate::access::RIGHTS;
use crate::support::*;

fn configure_memory(server: &Server, maxmemory: &str, policy: &str) {
    server.command::<()>(&["CONFIG", "SET", "maxmemory", maxmemory]);
    server.command::<()>(&["CONFIG", "SET", "maxmemory-policy", policy]);
}

async fn expect_check_error(builder: RedisBuilder) -> String {
    build_with_long_timeout(builder)
        .check()
        .await
        .unwrap_err()
        .to_string()
}

#[tokio::test]
async fn an_eviction_policy_is_named_unless_it_is_accepted() {
    let server = Server::start();
    let builder = Redis::server(server.url());
    for policy in ["volatile-lru", "allkeys-lru", "volatile-ttl"] {
        configure_memory(&server, "100mb", policy);
        let error = expect_check_error(builder.clone()).await;
        assert!(
            error.contains(policy) && error.contains("accept_eviction"),
            "{error}"
        );
        build_with_long_timeout(builder.clone().accept_eviction())
            .check()
            .await
            .unwrap();
    }
    for (maxmemory, policy) in [("100mb", "noeviction"), ("0", "allkeys-lru")] {
        configure_memory(&server, maxmemory, policy);
        build_with_long_timeout(builder.clone())
            .check()
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn the_policy_of_every_cluster_node_is_checked() {
    let cluster = Cluster::start();
    build_with_long_timeout(Redis::cluster(cluster.urls()))
        .check()
        .await
        .unwrap();
    for node in &cluster.nodes {
        configure_memory(node, "100mb", "allkeys-lru");
        let error = expect_check_error(Redis::cluster([cluster.nodes[0].url()])).await;
        assert!(
            error.contains(&format!(":{}: `maxmemory-policy`", node.port())),
            "{error}"
        );
        configure_memory(node, "0", "noeviction");
    }
}

#[tokio::test]
async fn the_policy_is_checked_behind_a_proxy() {
    let proxy = Twemproxy::start_with_hash_tags();
    configure_memory(&proxy.shards[2], "100mb", "volatile-lru");
    let error = expect_check_error(Redis::server(proxy.url())).await;
    assert!(error.contains("volatile-lru"), "{error}");
}

#[tokio::test]
async fn the_policy_is_checked_only_with_the_info_right() {
    let server = Server::with(&format!("user app on >secret {RIGHTS}"));
    configure_memory(&server, "100mb", "allkeys-lru");
    let builder = Redis::server(server.url()).login("app", "secret");
    build_with_long_timeout(builder.clone())
        .check()
        .await
        .unwrap();
    server.command::<()>(&["ACL", "SETUSER", "app", "+info"]);
    assert!(expect_check_error(builder).await.contains("allkeys-lru"));
}

#[tokio::test]
async fn each_missing_right_is_an_error() {
    let server = Server::start();
    for right in RIGHTS.split(' ').filter(|right| right.starts_with('+')) {
        let command = format!("ACL SETUSER app on >secret {RIGHTS} -{}", &right[1..]);
        server.command::<()>(&command.split(' ').collect::<Vec<_>>());
        server.command::<()>(&["FLUSHALL"]);
        let redis = build_with_long_timeout(Redis::server(server.url()).login("app", "secret"));
        assert!(redis.check().await.is_err(), "without {right}");
    }
}
