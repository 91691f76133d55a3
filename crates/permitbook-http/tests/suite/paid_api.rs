//! The example API over sockets: in memory, and as two replicas on Redis, with the same results.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use clap::Parser;
use futures_util::future::join_all;
use permitbook_http::ServerLimitLayer;
use permitbook_test_servers::Server as RedisServer;
use reqwest::{Client, RequestBuilder};
use serde_json::Value;

use crate::support::*;

#[allow(dead_code, reason = "its `main` is not called")]
#[path = "../../examples/paid_api/main.rs"]
mod example;

/// Sends each request to the next replica.
struct Deployment {
    replicas: Vec<(ServerLimitLayer, SocketAddr)>,
    request_count: AtomicUsize,
    client: Client,
}

impl Deployment {
    async fn start(replica_count: usize, flags: &[&str]) -> Self {
        let mut replicas = Vec::new();
        for _ in 0..replica_count {
            let flags = example::Flags::parse_from([&["paid_api"], flags].concat());
            let layer = flags.create_builder().unwrap().build().unwrap();
            let (listener, address) = listen().await;
            tokio::spawn(example::serve(listener, layer.clone()));
            replicas.push((layer, address));
        }
        Self {
            replicas,
            request_count: AtomicUsize::new(0),
            client: Client::builder().no_proxy().build().unwrap(),
        }
    }

    fn build_url(&self, path: &str) -> String {
        let index = self.request_count.fetch_add(1, Relaxed) % self.replicas.len();
        format!("http://{}{path}", self.replicas[index].1)
    }

    fn get(&self, api_key: &str, path: &str) -> RequestBuilder {
        self.client
            .get(self.build_url(path))
            .header("x-api-key", api_key)
    }

    fn log_in(&self, user: &str, password: &str) -> RequestBuilder {
        (self.client.post(self.build_url("/login")))
            .header("content-type", "application/x-www-form-urlencoded")
            .body(format!("user={user}&password={password}"))
    }

    async fn get_monthly_remaining(&self, api_key: &str) -> u64 {
        let body = self
            .get(api_key, "/usage")
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap();
        let usage: Value = serde_json::from_str(&body).unwrap();
        usage["monthly"]["remaining"].as_u64().unwrap()
    }
}

async fn get_status(request: RequestBuilder) -> u16 {
    request.send().await.unwrap().status().as_u16()
}

/// Sends `count` requests at once, and returns how many got `status`.
async fn count_status(count: usize, status: u16, create: impl Fn() -> RequestBuilder) -> usize {
    let statuses = join_all((0..count).map(|_| get_status(create()))).await;
    statuses
        .into_iter()
        .filter(|other| *other == status)
        .count()
}

async fn check_plans(api: &Deployment) {
    assert_eq!(get_status(api.get("made-up", "/v1/search")).await, 401);
    assert_eq!(
        get_status(api.get("free-key", "/v1/users/1/export")).await,
        403
    );
    assert_eq!(
        count_status(30, 200, || api.get("pro-key", "/v1/users/1/export")).await,
        20
    );
    assert_eq!(
        get_status(api.get("pro-key", "/v1/teams/1/export")).await,
        200
    );
    assert_eq!(
        get_status(api.get("negotiated-key", "/v1/search")).await,
        200
    );
    assert_eq!(api.get_monthly_remaining("pro-key").await, 100_000 - 21);
    assert_eq!(
        api.get_monthly_remaining("negotiated-key").await,
        250_000 - 1
    );

    // On a slow machine the requests can span more than one second.
    let start = std::time::Instant::now();
    let served = count_status(40, 200, || api.get("free-key", "/v1/search")).await as u64;
    assert!(
        (5..=5 * (start.elapsed().as_secs() + 1)).contains(&served),
        "{served}"
    );
    assert_eq!(api.get_monthly_remaining("free-key").await, 1_000 - served);
}

async fn check_operations(api: &Deployment) {
    let search = || api.get("enterprise-key", "/v1/search");
    let key = api.replicas[0]
        .0
        .key("monthly", 3)
        .unwrap()
        .tier("enterprise")
        .unwrap();
    assert_eq!(count_status(2, 200, search).await, 2);
    key.set_limit(parse_limit("5/calendar month"))
        .await
        .unwrap();
    assert_eq!(count_status(9, 200, search).await, 3);
    assert_eq!(key.remove_limit().await.unwrap().remaining, 10_000_000 - 5);
    key.pause_for(secs(3_600)).await.unwrap();
    assert_eq!(count_status(2, 429, search).await, 2);
    key.resume().await.unwrap();
    // Another replica can repeat a cached refusal for a moment.
    until(async || count_status(2, 200, search).await == 2).await;
}

async fn check_logins(api: &Deployment) {
    assert_eq!(count_status(4, 401, || api.log_in("ada", "wrong")).await, 4);
    assert_eq!(get_status(api.log_in("ada", "correct+horse")).await, 200);
    // A remote store applies the reset in the background.
    let key = api.replicas[0].0.key("login-user", "ada").unwrap();
    until(async || key.quota().await.unwrap().remaining == 5).await;

    assert_eq!(
        count_status(50, 401, || api.log_in("Ada", "wrong")).await,
        5
    );
    let address = api.replicas[0].0.key("login-address", "127.0.0.1").unwrap();
    until(async || address.quota().await.unwrap().remaining == 20 - 9).await;
    let locked_out = api.log_in("ada", "correct+horse").send().await.unwrap();
    let retry_after: u64 = locked_out.headers()["retry-after"]
        .to_str()
        .unwrap()
        .parse()
        .unwrap();
    assert!(locked_out.status() == 429 && (800..=900).contains(&retry_after));
    key.reset().await.unwrap();
    until(async || get_status(api.log_in("ada", "correct+horse")).await == 200).await;
}

async fn check_deployment(api: Deployment) {
    check_plans(&api).await;
    check_operations(&api).await;
    check_logins(&api).await;
}

#[tokio::test]
async fn one_process_enforces_plans_and_logins() {
    check_deployment(Deployment::start(1, &[]).await).await;
}

#[tokio::test]
async fn two_replicas_on_redis_enforce_plans_and_logins() {
    let redis = RedisServer::start();
    check_deployment(Deployment::start(2, &["--redis", &redis.url()]).await).await;
}

#[tokio::test]
async fn each_rule_follows_its_outage_policy() {
    let mut redis = RedisServer::start();
    let api = Deployment::start(1, &["--redis", &redis.url()]).await;
    assert_eq!(get_status(api.get("pro-key", "/v1/search")).await, 200);
    redis.stop();
    assert_eq!(get_status(api.get("pro-key", "/v1/search")).await, 200);
    assert_eq!(
        get_status(api.get("pro-key", "/v1/users/1/export")).await,
        503
    );
    assert_eq!(get_status(api.log_in("ada", "correct+horse")).await, 503);
}
