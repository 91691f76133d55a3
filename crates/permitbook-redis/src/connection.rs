//! Runs the script on the server that owns a slot, **at most once**.
//!
//! Routing is done here, over the `redis` crate's plain connections, and the script is sent again
//! only after a reply that says it did not run. That crate's own clients (1.8) cannot do this:
//! - The cluster client sends a command again after a lost reply, which would charge twice. One
//!   count of retries governs that and redirects, so turning it off fails every slot migration.
//! - The Sentinel client finds the primary once, and does not follow a failover.
//! - The connection manager keeps a connection that has stalled.

mod attempt;
mod credentials;
mod endpoint;
mod eviction;
mod node;
mod per_runtime;
mod routes;
mod sentinel;
mod sharding;
mod subscription;
#[cfg(feature = "tls-no-provider")]
mod tls;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use redis::{Cmd, Value};
use tokio::time::{Instant, sleep, timeout_at};

pub(crate) use self::credentials::Credentials;
pub(crate) use self::endpoint::{AuthConfig, Endpoints};
use self::node::{Failure, MIN_CONNECT_TIMEOUT, Node, requires_reconnect};
use self::per_runtime::PerRuntime;
use self::routes::Routes;
pub(crate) use self::routes::Topology;
pub(crate) use self::sharding::Sharding;
pub(crate) use self::subscription::{Signal, Subscription};
use crate::Error;
use crate::error::ErrorKind;
use crate::key::KeyId;
use crate::script::{self, Invocation};

/// The pause before asking again for keys that are moving between two nodes.
const MIGRATION_PAUSE: Duration = Duration::from_millis(10);
/// A moved slot, a redirect and an unknown script can follow each other. More is a loop.
const PROMPT_TRIES: u32 = 5;
const CLUSTER_HINT: &str = "is part of a cluster: connect with `Redis::cluster`";

pub(crate) struct Connection {
    topology: Topology,
    endpoints: Endpoints,
    timeout: Duration,
    routes: PerRuntime<Routes>,
    subscriptions: PerRuntime<Subscription>,
    listeners: Arc<subscription::Listeners>,
    /// The key prefix, which an ACL may also require of the probe's keys.
    prefix: String,
    assumes_unsharded: bool,
}

impl Connection {
    pub fn new(
        topology: Topology,
        endpoints: Endpoints,
        timeout: Duration,
        prefix: String,
        assumes_unsharded: bool,
    ) -> Self {
        Self {
            assumes_unsharded,
            prefix,
            topology,
            endpoints,
            timeout,
            routes: PerRuntime::new(),
            subscriptions: PerRuntime::new(),
            listeners: Arc::default(),
        }
    }

    /// Returns the topology cache and connections of the current runtime.
    fn get_routes(&self) -> Result<Arc<Routes>, Error> {
        self.routes.get_or_create(|| {
            Routes::new(self.topology.clone(), self.endpoints.clone(), self.timeout)
        })
    }

    /// Returns the current runtime's subscription to notifications, which the first call starts.
    pub fn get_subscription(&self) -> Result<Arc<Subscription>, Error> {
        let routes = self.get_routes()?;
        let subscription =
            (self.subscriptions).get_or_create(|| Subscription::new(self.listeners.clone()))?;
        subscription.start(routes, &self.prefix, self.timeout);
        Ok(subscription)
    }

    /// Has this process's waiters for a key call again, as a notification would.
    pub fn notify_waiters(&self, key_id: KeyId) {
        self.listeners.notify(key_id);
    }

    pub fn is_cluster(&self) -> bool {
        self.topology == Topology::Cluster
    }

    /// Returns which keys of one batch may share a run of the script.
    pub async fn get_sharding(&self, deadline: Instant) -> Result<Sharding, Error> {
        // Sentinel names a plain server, and a batch for a cluster already has a single slot.
        if self.topology != Topology::Single || self.assumes_unsharded {
            return Ok(Sharding::Unsharded);
        }
        let node = self.get_routes()?.owner(0, deadline).await?;
        node.get_sharding(&self.prefix, deadline).await
    }

    /// Fails if a known primary is unreachable or may evict keys.
    pub async fn check_eviction_policies(&self) -> Result<(), Error> {
        let routing_keys = match self.topology {
            Topology::Single => sharding::generate_routing_keys(&self.prefix)
                .map(Some)
                .collect(),
            _ => vec![None],
        };
        let primaries = self.get_routes()?.list_primaries();
        let checks = primaries
            .iter()
            .map(|node| eviction::check_eviction_policy(node, &routing_keys));
        try_join_all(checks).await.map(drop)
    }

    /// Fails if waiters could not subscribe to notifications.
    pub async fn check_notifications(&self) -> Result<(), Error> {
        let deadline = Instant::now() + self.timeout.max(MIN_CONNECT_TIMEOUT);
        let node = self.get_routes()?.owner(0, deadline).await?;
        let channel = subscription::format_channel(&self.prefix, 0);
        match timeout_at(deadline, subscription::subscribe(node.endpoint(), &channel)).await {
            Ok(Ok(_)) => Ok(()),
            // The server's message could quote a password.
            Ok(Err(error)) => Err(node.error(format!(
                "SUBSCRIBE {channel} failed with {}",
                error.code().unwrap_or(error.category())
            ))),
            Err(_) => Err(node.error("no reply to SUBSCRIBE within the timeout")),
        }
    }

    pub async fn run(
        &self,
        slot: u16,
        script: &Invocation,
        deadline: Instant,
    ) -> Result<Vec<u8>, Error> {
        let routes = self.get_routes()?;
        let mut node = routes.owner(slot, deadline).await?;
        let (mut asking, mut with_source, mut rerouted) = (false, false, false);
        let mut tries = 0;
        loop {
            let error = match node
                .query(command(script, with_source), asking, deadline)
                .await
            {
                Ok(Value::BulkString(reply)) => return Ok(reply),
                Ok(_) => return Ok(Vec::new()),
                Err(Failure::MayHaveRun(error)) => {
                    routes.refresh_soon();
                    return Err(error.with_kind(ErrorKind::Unanswered));
                }
                Err(Failure::NotSent(error)) => error,
                Err(Failure::Refused(reply)) => {
                    tries += 1;
                    if tries > PROMPT_TRIES || reply.code() == Some("TRYAGAIN") {
                        sleep(MIGRATION_PAUSE).await;
                    }
                    match reply.code() {
                        _ if Instant::now() >= deadline => {
                            return Err(node.build_reply_error(&reply));
                        }
                        Some("NOSCRIPT") => with_source = true,
                        Some("MOVED" | "ASK") if !self.is_cluster() => {
                            return Err(node.error(CLUSTER_HINT).with_kind(ErrorKind::Permanent));
                        }
                        Some(code @ ("MOVED" | "ASK")) => {
                            asking = code == "ASK";
                            if !asking {
                                routes.refresh_soon();
                            }
                            node = self.redirected(&node, &reply)?;
                        }
                        Some("TRYAGAIN") => {
                            (node, asking) = (routes.owner(slot, deadline).await?, false)
                        }
                        _ if !rerouted && requires_reconnect(&reply) => {
                            node.disconnect_with_backoff();
                            node = routes.current_owner(slot, deadline).await?;
                            rerouted = true;
                        }
                        _ => {
                            routes.refresh_soon();
                            return Err(node.build_reply_error(&reply));
                        }
                    }
                    continue;
                }
            };
            // The node cannot be reached, and another may have taken its place.
            match routes.current_owner(slot, deadline).await {
                Ok(owner) if !rerouted && !Arc::ptr_eq(&owner, &node) => node = owner,
                _ => return Err(error),
            }
            (asking, rerouted) = (false, true);
        }
    }

    fn redirected(&self, from: &Node, reply: &redis::RedisError) -> Result<Arc<Node>, Error> {
        let target = reply.redirect_node().and_then(|(address, _slot)| {
            let (host, port) = address.rsplit_once(':')?;
            Some((host, port.parse().ok()?))
        });
        let (host, port) = target.ok_or_else(|| from.error(reply))?;
        Ok(self.get_routes()?.node_at(from, host, port, None))
    }
}

fn command(invocation: &Invocation, with_source: bool) -> Cmd {
    let (name, script) = if with_source {
        ("EVAL", script::SCRIPT_SOURCE.as_str())
    } else {
        ("EVALSHA", script::SCRIPT_SHA.as_str())
    };
    let Invocation { keys, argument } = invocation;
    let bytes = 16 + script.len() + argument.len() + keys.iter().map(Vec::len).sum::<usize>();
    let mut command = Cmd::with_capacity(4 + keys.len(), bytes);
    command
        .arg(name)
        .arg(script)
        .arg(keys.len())
        .arg(keys)
        .arg(argument.as_slice());
    command
}
