//! 300 calls to a provider that limits requests, tokens and calls at a time, on virtual time.
//!
//! `cargo run --example llm_client --features tokio`

mod provider;

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use permitbook::{Chain, ConfigError, Limiter, TokioClock};
use tokio::task::JoinSet;
use tokio::time::Instant;

use provider::{Provider, Reply};

type Failure = Box<dyn Error + Send + Sync>;

const CALLS: u64 = 300;

/// The most that a call can cost. Its true cost comes only with the reply.
const ESTIMATE: u64 = 1_500;

struct Client {
    requests: Limiter,
    tokens: Limiter,
    in_flight: Limiter,
}

impl Client {
    fn new() -> Result<Self, ConfigError> {
        // Only virtual time needs a clock to be named. A real client calls `Limiter::new`.
        let clock = TokioClock::current();
        let limiter = |text: &str| Limiter::builder(text.parse()?).clock(clock.clone()).build();
        Ok(Self {
            requests: limiter("60/min")?,
            tokens: limiter("30,000/min")?,
            in_flight: limiter("8 at a time")?,
        })
    }

    async fn complete(&self, provider: &Provider, prompt: u64) -> Result<u64, Failure> {
        loop {
            let chain = Chain::new()
                .take(&self.requests, 1)
                .reserve(&self.tokens, ESTIMATE)
                .take(&self.in_flight, 1);
            let mut lease = chain.acquire().await?;
            match provider.complete(prompt).await {
                Reply::Done { tokens } => {
                    lease.settle(&self.tokens, tokens)?;
                    return Ok(tokens);
                }
                Reply::TooManyRequests { retry_after } => {
                    // Pausing first keeps the freed permits from sending the next caller in.
                    self.requests.pause_for(retry_after);
                    lease.settle(&self.tokens, 0)?;
                }
            }
        }
    }
}

/// Starts every call at once. Gives the time until the last reply, and the tokens used.
async fn run(provider: &Arc<Provider>) -> Result<(Duration, u64), Failure> {
    let (client, start) = (Arc::new(Client::new()?), Instant::now());
    let mut calls = JoinSet::new();
    for prompt in 0..CALLS {
        let (client, provider) = (client.clone(), provider.clone());
        calls.spawn(async move { client.complete(&provider, prompt).await });
    }
    let tokens = calls.join_all().await.into_iter().sum::<Result<_, _>>()?;
    Ok((start.elapsed(), tokens))
}

/// A provider that turns everyone away for 30 s, in the middle of the second minute's calls.
fn overloaded() -> Provider {
    Provider::overloaded(Duration::from_secs(66)..Duration::from_secs(96))
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() -> Result<(), Failure> {
    let runs = [
        ("a steady provider", Provider::steady as fn() -> Provider),
        ("a forced Retry-After", overloaded),
    ];
    for (name, provider) in runs {
        let provider = Arc::new(provider());
        let (took, tokens) = run(&provider).await?;
        let turned_away = provider.turned_away();
        println!(
            "{name}: {CALLS} calls and {tokens} tokens in {took:.0?}; \
             429s: {} for passing a limit, {} forced",
            turned_away.over_limit,
            turned_away.forced.len(),
        );
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn all_calls_finish_within_400_seconds_with_no_429() {
    let provider = Arc::new(Provider::steady());
    let (took, tokens) = run(&provider).await.unwrap();

    assert!((175_000..185_000).contains(&tokens), "{tokens}");
    assert!(took <= Duration::from_secs(400), "{took:?}");
    assert_eq!(provider.turned_away().over_limit, 0);
}

#[tokio::test(start_paused = true)]
async fn a_forced_retry_after_stops_every_caller_and_no_stampede_follows() {
    let provider = Arc::new(overloaded());
    run(&provider).await.unwrap();

    let turned_away = provider.turned_away();
    assert_eq!(turned_away.over_limit, 0);
    // Only calls that were granted before the first 429 came back can meet one.
    assert!((1..=8).contains(&turned_away.forced.len()));
    assert!(
        turned_away
            .forced
            .iter()
            .all(|&at| at == turned_away.forced[0])
    );
}

#[tokio::test(start_paused = true)]
async fn the_provider_turns_away_a_client_without_limits() {
    let provider = Provider::steady();
    for prompt in 0..CALLS {
        let _ = tokio::join!(provider.complete(prompt), provider.complete(prompt));
    }
    assert!(provider.turned_away().over_limit > 0);
}
