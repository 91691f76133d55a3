//! The same limits for both libraries, with rate-limit headers on.

use std::time::Duration;

use axum::body::Body;
use governor::middleware::StateInformationMiddleware;
use permitbook::Limit;
use permitbook_http::{Key, Rule, ServerLimitBuilder, ServerLimitLayer};
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;
use tower_governor::key_extractor::KeyExtractor;

/// More than any run asks for.
pub const PLENTY: u32 = 1_000_000_000;
pub const CLIENTS: u32 = 100_000;

/// No client recovers during a run, so both libraries keep every key.
fn refill(burst: u32) -> Duration {
    Duration::from_secs(if burst == PLENTY { 1 } else { 3_600 })
}

pub fn rate(burst: u32) -> Limit {
    Limit::rate(1, refill(burst), burst.into())
}

pub fn at_most(limit: u32) -> Limit {
    Limit::at_most(limit.into(), Duration::from_secs(3_600))
}

/// `limit` for each client. Three rules add another for each client and one overall.
pub fn ours(limit: Limit, rules: usize) -> ServerLimitBuilder {
    let all = [
        Rule::new("per-client", Key::address(), limit),
        Rule::new("daily", Key::address(), rate(PLENTY)),
        Rule::new("site", Key::overall(), rate(PLENTY)),
    ];
    ServerLimitLayer::builder().rules(all.into_iter().take(rules))
}

pub fn governor<K: KeyExtractor>(
    key: K,
    burst: u32,
) -> GovernorLayer<K, StateInformationMiddleware, Body> {
    let mut builder = GovernorConfigBuilder::default();
    let mut builder = builder
        .period(refill(burst))
        .burst_size(burst)
        .key_extractor(key);
    GovernorLayer::new(builder.use_headers().finish().expect("a valid limit"))
}

/// The address of one of `clients`, in a scattered order that visits them all.
pub fn address(index: u64, clients: u32) -> std::net::Ipv4Addr {
    let client = (index * 7_919 % u64::from(clients)) as u32;
    (0x0b00_0000 + client).into()
}

pub fn describe(clients: u32, rules: usize) -> String {
    let clients = if clients == 1 {
        "1 client"
    } else {
        "100,000 clients"
    };
    let rules = if rules == 1 { "1 rule" } else { "3 rules" };
    format!("{clients}, {rules}")
}
