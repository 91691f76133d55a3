//! Fetches a URL several times, inside a limit and with retries.
//!
//! ```text
//! cargo run -p permitbook-http --example api_server -- --limit 2/s
//! cargo run -p permitbook-http --example retrying_client -- http://127.0.0.1:3000/
//! ```
//!
//! The client allows itself more than that server does. The server's headers pause it, and the
//! retry library sends the refused requests again.

use std::error::Error;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use permitbook_http::ClientLimitLayer;
use reqwest_middleware::ClientBuilder;
use reqwest_retry::RetryTransientMiddleware;
use reqwest_retry::policies::ExponentialBackoff;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let url = std::env::args()
        .nth(1)
        .ok_or("usage: retrying_client URL")?;
    // The backoff can be short, because the limit does the waiting that the server asks for.
    let backoff = ExponentialBackoff::builder()
        .retry_bounds(Duration::from_millis(50), Duration::from_secs(1))
        .build_with_max_retries(5);
    // Retries go outside the limit, so that every attempt waits for a permit.
    let client = ClientBuilder::new(reqwest::Client::new())
        .with(RetryTransientMiddleware::new_with_policy(backoff))
        .with(ClientLimitLayer::per_host("4/s".parse()?)?)
        .build();

    let start = Instant::now();
    let fetch = async |number| {
        let status = client.get(&url).send().await?.status();
        println!("request {number}: {status} after {:.1?}", start.elapsed());
        Ok::<_, reqwest_middleware::Error>(())
    };
    try_join_all((1..=8).map(fetch)).await?;
    Ok(())
}
