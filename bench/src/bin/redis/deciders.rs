//! Two ways of asking Redis for one permit: ours, and the baseline.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use permitbook::{Limit, LimitKind};
use permitbook_redis::{Redis, SCRIPT_SOURCE, SharedLimiter};
use redis::IntoConnectionInfo;
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;

pub trait Decider: Send + Sync + 'static {
    async fn connect(url: &str, limit: &Limit) -> Self;

    /// Whether one permit is granted.
    fn decide(&self, key: &str) -> impl Future<Output = bool> + Send;
}

/// Takes a concurrency permit, and waits for its release to be confirmed.
pub struct Leasing<D>(D);

pub struct Ours(SharedLimiter);

impl Decider for Ours {
    async fn connect(url: &str, limit: &Limit) -> Self {
        let redis = Redis::server(url).build().unwrap();
        Self(SharedLimiter::new(&redis, "api", limit.clone()).unwrap())
    }

    async fn decide(&self, key: &str) -> bool {
        // A refusal for an outage has no retry time.
        let result = self.0.try_acquire(key, 1).await;
        result
            .map_err(|refusal| refusal.retry_after().expect("Redis answers"))
            .is_ok()
    }
}

pub struct OnCluster(Ours);

impl Decider for OnCluster {
    async fn connect(url: &str, limit: &Limit) -> Self {
        let redis = Redis::cluster([url]).build().unwrap();
        Self(Ours(
            SharedLimiter::new(&redis, "api", limit.clone()).unwrap(),
        ))
    }

    async fn decide(&self, key: &str) -> bool {
        self.0.decide(key).await
    }
}

impl Decider for Leasing<Ours> {
    async fn connect(url: &str, limit: &Limit) -> Self {
        Self(Ours::connect(url, limit).await)
    }

    async fn decide(&self, key: &str) -> bool {
        self.0
            .0
            .try_acquire(key, 1)
            .await
            .unwrap()
            .release()
            .await
            .is_ok()
    }
}

/// Reserves two permits, and waits for their settlement at one to be confirmed.
pub struct Reserving(Ours);

impl Decider for Reserving {
    async fn connect(url: &str, limit: &Limit) -> Self {
        Self(Ours::connect(url, limit).await)
    }

    async fn decide(&self, key: &str) -> bool {
        let reservation = self.0.0.try_reserve(key, 2).await.unwrap();
        reservation.settle(1).await.is_ok()
    }
}

const TAKE: u8 = 1;
const SETTLE: u8 = 9;

/// Our script, run once for each decision over a multiplexed connection. It hashes no keys.
pub struct OneByOne {
    connection: MultiplexedConnection,
    sha: String,
    /// The script's argument up to the call, as permitbook-redis's `script.rs` writes it.
    header: Vec<u8>,
    leases: AtomicU64,
}

impl OneByOne {
    async fn call(&self, operation: u8, key: &str, lease: &[u8]) -> bool {
        let call = [operation, 0, 1, 0, 1, lease.len() as u8, 0];
        let argument = [
            &self.header[..],
            &call,
            lease,
            &[1, 0, 0, 0, 1, 0, 1, u8::from(!lease.is_empty()), 0],
            &1f64.to_le_bytes(),
            &[0; 24],
        ]
        .concat();
        let mut command = redis::cmd("EVALSHA");
        command
            .arg(&self.sha)
            .arg(1)
            .arg(format!("baseline:{key}"))
            .arg(argument);
        let answer: Vec<u8> = command
            .query_async(&mut self.connection.clone())
            .await
            .unwrap();
        let status = answer[2];
        status == 0
    }
}

impl Decider for OneByOne {
    async fn connect(url: &str, limit: &Limit) -> Self {
        let mut connection = client(url)
            .get_multiplexed_async_connection()
            .await
            .unwrap();
        let sha = redis::Script::new(&SCRIPT_SOURCE)
            .load_async(&mut connection)
            .await
            .unwrap();

        let (kind, size, refill, period) = match *limit.kind() {
            LimitKind::FixedWindow { limit, window } => (2, limit, limit, window),
            LimitKind::Rate {
                permits,
                per,
                burst,
            } => (3, burst, permits, per),
            LimitKind::AtMost { limit, span } => (5, limit, 100, span),
            LimitKind::Concurrency { limit } => (6, limit, 0, Duration::ZERO),
            _ => unreachable!("no row has this kind"),
        };
        let doubles = |numbers: &[f64]| {
            numbers
                .iter()
                .flat_map(|number| number.to_le_bytes())
                .collect()
        };
        let settings = doubles(&[size as f64, refill as f64, period.as_micros() as f64, 15e6]);
        let header = [
            doubles(&[-1.0, 1e6]),
            vec![1, 0, kind],
            settings,
            vec![0, 0],
        ]
        .concat();
        Self {
            connection,
            sha,
            header,
            leases: AtomicU64::new(0),
        }
    }

    async fn decide(&self, key: &str) -> bool {
        self.call(TAKE, key, &[]).await
    }
}

impl Decider for Leasing<OneByOne> {
    async fn connect(url: &str, limit: &Limit) -> Self {
        Self(OneByOne::connect(url, limit).await)
    }

    async fn decide(&self, key: &str) -> bool {
        let lease = u128::from(self.0.leases.fetch_add(1, Ordering::SeqCst)).to_le_bytes();
        self.0.call(TAKE, key, &lease).await && self.0.call(SETTLE, key, &lease).await
    }
}

/// A client that sends each command at once, as ours does.
pub fn client(url: &str) -> redis::Client {
    let server = url.into_connection_info().unwrap();
    redis::Client::open(server.set_tcp_settings(TcpSettings::default().set_nodelay(true))).unwrap()
}
