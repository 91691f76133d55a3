//! What the tests share.

mod proxy;

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use permitbook::{Limit, ManualClock, Reason, Refusal};
use permitbook_redis::{
    Redis, RedisBuilder, SharedAcquire, SharedLease, SharedLimiter, SharedLimiterBuilder,
};
use permitbook_test_servers::Server;
use tokio::task::JoinHandle;

pub use self::proxy::{Fault, Proxy};

pub const HOUR: Duration = secs(3600);
/// A timeout that a busy machine does not reach.
pub const TEST_TIMEOUT: Duration = secs(60);

/// For tests that do the server no harm.
pub static SERVER: LazyLock<Server> = LazyLock::new(Server::start);

/// Set `PERMITBOOK_SEEDS` for a longer search.
pub fn list_seeds() -> std::ops::Range<u64> {
    0..std::env::var("PERMITBOOK_SEEDS").map_or(24, |seeds| seeds.parse().unwrap())
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub const fn millis(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// A limit of `size` of each kind, which gives nothing back during a test.
pub fn every_kind(size: u64) -> [Limit; 6] {
    [
        Limit::concurrency(size),
        Limit::token_bucket(size, 1, HOUR),
        Limit::fixed_window(size, HOUR),
        Limit::sliding_window(size, HOUR, 6),
        Limit::rate(1, HOUR, size),
        Limit::at_most(size, HOUR),
    ]
}

pub fn build_with_long_timeout(builder: RedisBuilder) -> Redis {
    builder.timeout(TEST_TIMEOUT).build().unwrap()
}

pub fn create_hourly_limiter(redis: &Redis, size: u64) -> SharedLimiter {
    SharedLimiter::new(redis, "hourly", Limit::fixed_window(size, HOUR)).unwrap()
}

/// Keys of its own on the common server, and a manual clock.
pub struct TestFixture {
    pub clock: ManualClock,
    pub redis: Redis,
    builder: RedisBuilder,
}

impl TestFixture {
    pub fn new() -> Self {
        static FIXTURE_COUNT: AtomicU32 = AtomicU32::new(0);
        let prefix = format!("fixture{}", FIXTURE_COUNT.fetch_add(1, Ordering::SeqCst));
        Self::at(Redis::server(SERVER.url()).prefix(prefix))
    }

    pub fn at(builder: RedisBuilder) -> Self {
        let clock = ManualClock::new();
        let builder = builder.manual_clock(clock.clone());
        Self {
            clock,
            redis: build_with_long_timeout(builder.clone()),
            builder,
        }
    }

    pub fn builder(&self, limit: Limit) -> SharedLimiterBuilder {
        SharedLimiter::builder(&self.redis, "limit", limit)
    }

    pub fn limiter(&self, limit: Limit) -> SharedLimiter {
        self.builder(limit).build().unwrap()
    }

    pub fn named(&self, name: &str, limit: Limit) -> SharedLimiter {
        SharedLimiter::new(&self.redis, name, limit).unwrap()
    }

    /// Another process's client.
    pub fn create_client(&self) -> Redis {
        build_with_long_timeout(self.builder.clone())
    }

    /// The same limiter as another process has it: they share nothing but Redis.
    pub fn create_second_client_limiter(&self, limit: Limit) -> SharedLimiter {
        SharedLimiter::new(&self.create_client(), "limit", limit).unwrap()
    }
}

/// Runs `future` on a runtime of its own, and then drops that with its tasks.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    runtime.unwrap().block_on(future)
}

/// Runs `future` as a process would that is then killed: nothing more is sent to Redis.
pub fn run_and_die(future: impl Future<Output = ()> + Send + 'static) {
    std::thread::spawn(|| block_on(future)).join().unwrap();
}

pub type Waiter = JoinHandle<Result<SharedLease, Refusal>>;

/// Starts `request`, and returns once it has changed `limiter`'s queue.
pub async fn spawn_waiter(limiter: &SharedLimiter, request: SharedAcquire) -> Waiter {
    let before = limiter.stats().queued;
    let waiter = tokio::spawn(request);
    wait_until("the request waits", async || {
        limiter.stats().queued != before
    })
    .await;
    waiter
}

pub async fn join_waiter(waiter: Waiter) -> Result<SharedLease, Refusal> {
    tokio::time::timeout(TEST_TIMEOUT, waiter)
        .await
        .expect("the waiter gets an answer")
        .unwrap()
}

pub async fn wait_until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + TEST_TIMEOUT;
    while !condition().await {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        tokio::time::sleep(millis(2)).await;
    }
}

pub async fn wait_until_reconnected(redis: &Redis) {
    wait_until("Redis answers", async || redis.check().await.is_ok()).await;
}

/// What `key` has left, asking again if Redis does not answer.
pub async fn get_remaining(limiter: &SharedLimiter, key: &str) -> u64 {
    let deadline = Instant::now() + TEST_TIMEOUT;
    loop {
        match limiter.quota(key).await {
            Ok(quota) => return quota.remaining,
            Err(error) => assert!(Instant::now() < deadline, "{error}"),
        }
        tokio::time::sleep(millis(2)).await;
    }
}

#[track_caller]
pub fn get_refusal<T>(result: Result<T, Refusal>) -> (Reason, Option<Duration>) {
    let refusal = result.err().expect("a refusal");
    (refusal.reason(), refusal.retry_after())
}

#[track_caller]
pub fn get_reason<T>(result: Result<T, Refusal>) -> Reason {
    get_refusal(result).0
}
