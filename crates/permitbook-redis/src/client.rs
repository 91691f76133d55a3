//! Where Redis is, and how to talk to it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use permitbook::{ConfigError, ManualClock};

use crate::connection::{AuthConfig, Connection, Credentials, Endpoints, Topology};
use crate::dispatch::Dispatcher;
use crate::key::KeyHasher;
use crate::time::Time;
use crate::{Error, metrics};

const MAX_TIMEOUT: Duration = Duration::from_secs(3600);

/// A Redis or Valkey deployment. Make one for the process: its clones and limiters share their
/// connections, and their concurrent calls share round trips.
///
/// It connects on first use and again whenever it has to, so a service can start while Redis is
/// down. [`check`](Self::check) finds a wrong address or password at once.
///
/// Each tokio runtime that uses it has its own connections, so an idle runtime does not affect the
/// others. A lease is renewed on the runtime that acquired it, which must keep running.
#[derive(Clone)]
pub struct Redis {
    pub(crate) dispatcher: Arc<Dispatcher>,
    pub(crate) prefix: Arc<str>,
    pub(crate) hasher: KeyHasher,
    pub(crate) accepts_eviction: bool,
}

impl Redis {
    /// One endpoint, at `redis://[user:password@]host[:port][/database]`, or `rediss://` for TLS.
    ///
    /// It may be a proxy or a managed service that shards keys, which is detected. The limiters of
    /// a chain then need one hash tag, as on a cluster.
    pub fn server(url: impl AsRef<str>) -> RedisBuilder {
        RedisBuilder::new(Topology::Single, [url])
    }

    /// The primary that the sentinels at `urls` call `primary`.
    ///
    /// It is reached with the first URL's scheme, database and credentials. If its credentials
    /// differ from the sentinels', give them to [`login`](RedisBuilder::login).
    pub fn sentinel(
        urls: impl IntoIterator<Item = impl AsRef<str>>,
        primary: &str,
    ) -> RedisBuilder {
        let primary = primary.trim().to_owned();
        RedisBuilder::new(Topology::Sentinel { primary }, urls)
    }

    /// The cluster to which the nodes at `urls` belong. The other nodes are reached with the first
    /// URL's scheme and credentials.
    pub fn cluster(urls: impl IntoIterator<Item = impl AsRef<str>>) -> RedisBuilder {
        RedisBuilder::new(Topology::Cluster, urls)
    }

    /// The cause of the latest failure, however long ago. Failures are also logged, through
    /// `tracing`, at most once in 10 seconds.
    pub fn last_error(&self) -> Option<Error> {
        self.dispatcher.health.get_last_error()
    }
}

impl fmt::Debug for Redis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Redis")
            .field("prefix", &self.prefix)
            .finish_non_exhaustive()
    }
}

/// The settings of a [`Redis`].
#[must_use]
#[derive(Clone)]
pub struct RedisBuilder {
    topology: Topology,
    urls: Vec<String>,
    auth: AuthConfig,
    timeout: Duration,
    outage_grace_period: Duration,
    max_pending: u64,
    prefix: String,
    hasher: KeyHasher,
    time: Time,
    assumes_unsharded: bool,
    accepts_eviction: bool,
}

impl RedisBuilder {
    fn new(topology: Topology, urls: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self {
            topology,
            urls: urls
                .into_iter()
                .map(|url| url.as_ref().to_owned())
                .collect(),
            auth: AuthConfig::default(),
            timeout: Duration::from_secs(1),
            outage_grace_period: Duration::from_secs(10),
            max_pending: 65_536,
            prefix: "permitbook".to_owned(),
            hasher: KeyHasher::default(),
            time: Time::default(),
            assumes_unsharded: false,
            accepts_eviction: false,
        }
    }

    /// The credentials of the servers that hold data, in place of any in the URLs. Without ACLs,
    /// the user is `"default"`.
    pub fn login(mut self, user: impl Into<String>, password: impl Into<String>) -> Self {
        self.auth.credentials = Some(Credentials::Fixed((user.into(), password.into())));
        self
    }

    /// Like [`login`](Self::login), for credentials that expire: `provider` returns the user name
    /// and password for each new connection to a server that holds data.
    ///
    /// An open connection is not authenticated again. It is replaced when the server closes it or
    /// replies `NOAUTH`. The call counts towards the connection's timeout, so cache a token that is
    /// slow to fetch. The message of its error is logged, and must not contain a secret.
    ///
    /// ```
    /// use permitbook_redis::Redis;
    ///
    /// let redis = Redis::server("redis://127.0.0.1")
    ///     .credentials_provider(|| async {
    ///         let token = std::fs::read_to_string("/run/secrets/redis-token")?;
    ///         Ok::<_, std::io::Error>(("app".to_owned(), token.trim().to_owned()))
    ///     })
    ///     .build()?;
    /// # Ok::<(), permitbook::ConfigError>(())
    /// ```
    pub fn credentials_provider<F, E>(
        mut self,
        provider: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(String, String), E>> + Send + 'static,
        E: fmt::Display,
    {
        self.auth.credentials = Some(Credentials::from_provider(provider));
        self
    }

    /// Trusts these PEM certificates, in place of the system's.
    #[cfg(feature = "tls-no-provider")]
    pub fn root_certificates(mut self, pem: impl AsRef<[u8]>) -> Self {
        self.auth.tls.root_certificates = Some(without_bom(pem));
        self
    }

    /// Presents this PEM certificate to servers that ask for one.
    #[cfg(feature = "tls-no-provider")]
    pub fn client_certificate(mut self, pem: impl AsRef<[u8]>, key_pem: impl AsRef<[u8]>) -> Self {
        self.auth.tls.client_certificate = Some((without_bom(pem), without_bom(key_pem)));
        self
    }

    /// How long a call waits for Redis before the [`Outage`](crate::Outage) policy answers it.
    /// The default is 1 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// How long requests that may wait keep waiting in an outage, before its
    /// [policy](crate::Outage) decides them. The default is 10 s.
    pub fn outage_grace_period(mut self, grace_period: Duration) -> Self {
        self.outage_grace_period = grace_period;
        self
    }

    /// How many calls may wait for Redis at a time. The outage policy answers any more at once.
    /// The default is 65,536.
    ///
    /// Requests that may wait are not refused for this. They take turns, up to 4,096 calls at a time.
    pub fn max_pending(mut self, calls: u64) -> Self {
        self.max_pending = calls;
        self
    }

    /// What the name of every stored key starts with. The default is `permitbook`.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefix = prefix.into();
        self
    }

    /// Hashes users' keys together with a secret, which must be the same in every process.
    ///
    /// Without one, whoever can read Redis can test guesses against the hashes, and there are few
    /// enough IPv4 addresses to try them all. A new secret starts every count anew.
    pub fn secret(mut self, secret: impl AsRef<[u8]>) -> Self {
        self.hasher = KeyHasher::new(secret.as_ref());
        self
    }

    /// Skips the probe by which [`Redis::server`] detects sharding, for a service that bills each
    /// command. Behind a proxy that does shard, limits are then exceeded without an error.
    pub fn assume_unsharded(mut self) -> Self {
        self.assumes_unsharded = true;
        self
    }

    /// Lets [`check`](Redis::check) pass on a server that evicts keys when its memory is full.
    /// An evicted key's limit is reset and its leases are lost, without an error.
    pub fn accept_eviction(mut self) -> Self {
        self.accepts_eviction = true;
        self
    }

    /// For tests: decides, waits and renews leases by `clock` rather than by the server's.
    /// Everything that shares a limit must share the clock.
    pub fn manual_clock(mut self, clock: ManualClock) -> Self {
        self.time.manual = Some(clock);
        self
    }

    /// Checks the settings, without connecting.
    ///
    /// # Errors
    /// Names the setting that cannot work. The text never quotes a URL.
    pub fn build(self) -> Result<Redis, ConfigError> {
        if self.timeout.is_zero() || self.timeout > MAX_TIMEOUT {
            return Err(ConfigError::new(
                "timeout",
                "must be more than zero and at most an hour",
            ));
        }
        if self.max_pending == 0 {
            return Err(ConfigError::new("max_pending", "must be more than zero"));
        }
        if self.prefix.contains(['{', '}']) {
            let problem = "must not hold braces, which choose a cluster's slot; use `pin` for that";
            return Err(ConfigError::new("prefix", problem));
        }
        let endpoints = Endpoints::new(&self.urls, &self.topology, self.auth)?;
        let connection = Connection::new(
            self.topology,
            endpoints,
            self.timeout,
            self.prefix.clone(),
            self.assumes_unsharded,
        );
        let dispatcher = Dispatcher::new(
            connection,
            self.timeout,
            self.outage_grace_period,
            self.time,
            self.max_pending,
        )?;
        metrics::describe();
        Ok(Redis {
            dispatcher: Arc::new(dispatcher),
            prefix: self.prefix.into(),
            hasher: self.hasher,
            accepts_eviction: self.accepts_eviction,
        })
    }
}

impl fmt::Debug for RedisBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisBuilder")
            .field("topology", &self.topology)
            .finish_non_exhaustive()
    }
}

#[cfg(feature = "tls-no-provider")]
fn without_bom(text: impl AsRef<[u8]>) -> Vec<u8> {
    let text = text.as_ref();
    text.strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(text)
        .to_vec()
}
