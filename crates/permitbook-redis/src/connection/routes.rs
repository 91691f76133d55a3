//! Which server owns a slot: the only one, the one that Sentinel names, or a cluster's node.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::select_ok;
use redis::{ConnectionAddr, Value, from_redis_value};
use tokio::time::Instant;

use super::attempt::Attempt;
use super::endpoint::{Endpoint, Endpoints};
use super::node::{Failure, Node};
use super::sentinel::{SentinelReports, is_replica};
use crate::{Error, lock};

/// A deposed primary takes writes until Sentinel demotes it, so only asking shows a failover early.
const SENTINEL_CHECK: Duration = Duration::from_secs(1);
/// How many known nodes are asked for a cluster's layout, beside those that the user listed.
const EXTRA_INFORMANTS: usize = 2;
const EVERY_SLOT: RangeInclusive<u16> = 0..=u16::MAX;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Topology {
    Single,
    Sentinel { primary: String },
    Cluster,
}

pub(super) type Address = (String, u16);
type Owners = Vec<(RangeInclusive<u16>, Arc<Node>)>;

pub(super) struct Routes {
    topology: Topology,
    endpoints: Endpoints,
    timeout: Duration,
    listed: Vec<Arc<Node>>,
    known: Mutex<Known>,
    sentinel_reports: SentinelReports,
}

#[derive(Default)]
struct Known {
    /// In the order of their slots.
    owners: Owners,
    nodes: HashMap<Address, Arc<Node>>,
    refresh: Option<(Attempt<()>, Instant)>,
    refreshes: usize,
}

impl Routes {
    pub fn new(topology: Topology, endpoints: Endpoints, timeout: Duration) -> Self {
        let node = |endpoint: &Endpoint| Arc::new(Node::new(endpoint.clone(), timeout));
        let listed = endpoints.listed.iter().map(node).collect();
        Self {
            topology,
            endpoints,
            timeout,
            listed,
            known: Mutex::default(),
            sentinel_reports: SentinelReports::default(),
        }
    }

    /// The slot's owner as last heard.
    pub async fn owner(self: &Arc<Self>, slot: u16, deadline: Instant) -> Result<Arc<Node>, Error> {
        let Some(owner) = self.known_owner(slot) else {
            return self.current_owner(slot, deadline).await;
        };
        let is_old = |(_, started): &(_, Instant)| started.elapsed() >= SENTINEL_CHECK;
        if matches!(self.topology, Topology::Sentinel { .. })
            && lock(&self.known).refresh.as_ref().is_some_and(is_old)
        {
            self.refresh_soon();
        }
        Ok(owner)
    }

    /// The slot's owner, after asking again.
    pub async fn current_owner(
        self: &Arc<Self>,
        slot: u16,
        deadline: Instant,
    ) -> Result<Arc<Node>, Error> {
        if let Some(refresh) = self.refresh_soon() {
            let late = || Err(Error::new("no server named the primary within the timeout"));
            refresh.result(deadline).await.unwrap_or_else(late)?;
        }
        self.known_owner(slot)
            .ok_or_else(|| Error::new(format!("no node of the cluster serves slot {slot}")))
    }

    /// Returns every server that owned a slot at the last refresh.
    pub fn list_primaries(&self) -> Vec<Arc<Node>> {
        if self.topology == Topology::Single {
            return self.listed.clone();
        }
        let known = lock(&self.known);
        let mut primaries: Vec<_> = known.owners.iter().map(|(_, node)| node.clone()).collect();
        primaries.sort_by_key(Arc::as_ptr);
        primaries.dedup_by_key(|node| Arc::as_ptr(node));
        primaries
    }

    fn known_owner(&self, slot: u16) -> Option<Arc<Node>> {
        if self.topology == Topology::Single {
            return Some(self.listed[0].clone());
        }
        let owners = &lock(&self.known).owners;
        let (slots, owner) =
            owners.get(owners.partition_point(|(slots, _)| *slots.end() < slot))?;
        slots.contains(&slot).then(|| owner.clone())
    }

    /// Starts asking who owns what, unless that is under way or has only just been done.
    pub fn refresh_soon(self: &Arc<Self>) -> Option<Attempt<()>> {
        if self.topology == Topology::Single {
            return None;
        }
        let mut known = lock(&self.known);
        let last = known
            .refresh
            .as_ref()
            .map_or(Some(Ok(())), |(attempt, _)| attempt.rested());
        if let Some(last) = last {
            known.refresh = Some((
                Attempt::start(self.clone().refresh(), last.err()),
                Instant::now(),
            ));
        }
        known.refresh.as_ref().map(|(attempt, _)| attempt.clone())
    }

    async fn refresh(self: Arc<Self>) -> Result<(), Error> {
        match &self.topology {
            Topology::Sentinel { primary } => self.refresh_primary(primary).await,
            _ => self.refresh_slots().await,
        }
    }

    async fn refresh_primary(&self, name: &str) -> Result<(), Error> {
        let reports = &self.sentinel_reports;
        let (host, port) = reports
            .find_primary(&self.listed, name, self.timeout)
            .await?;
        let primary = self.node_at(&self.listed[0], &host, port, None);
        if is_replica(&primary, Instant::now() + self.timeout).await {
            // The node stays in `nodes`, so that the next refresh reuses its connection.
            lock(&self.known).owners.clear();
            return Err(primary.error(format!(
                "Sentinel names it as the primary {name:?}, but its ROLE is replica"
            )));
        }
        self.set_owners(vec![(EVERY_SLOT, primary)]);
        Ok(())
    }

    async fn refresh_slots(&self) -> Result<(), Error> {
        let mut seeds = self.listed.clone();
        {
            let mut known = lock(&self.known);
            known.refreshes += 1;
            let first_index = known.refreshes % known.owners.len().max(1);
            let owners = known.owners.iter().cycle().skip(first_index);
            seeds.extend(owners.take(EXTRA_INFORMANTS).map(|(_, node)| node.clone()));
        }
        let (owners, _) =
            select_ok(seeds.iter().map(|seed| Box::pin(self.query_slots(seed)))).await?;
        self.set_owners(owners);
        Ok(())
    }

    fn set_owners(&self, mut owners: Owners) {
        owners.sort_by_key(|(slots, _)| *slots.start());
        let mut known = lock(&self.known);
        known
            .nodes
            .retain(|_, node| owners.iter().any(|(_, owner)| Arc::ptr_eq(owner, node)));
        known.owners = owners;
    }

    async fn query_slots(&self, seed: &Node) -> Result<Owners, Error> {
        let mut command = redis::cmd("CLUSTER");
        command.arg("SLOTS");
        let reply = match seed
            .query(command, false, Instant::now() + self.timeout)
            .await
        {
            Ok(reply) => reply,
            Err(Failure::Refused(reply)) => return Err(seed.build_reply_error(&reply)),
            Err(Failure::NotSent(error) | Failure::MayHaveRun(error)) => return Err(error),
        };
        let ranges = parse_slot_ranges(reply)
            .filter(|ranges| !ranges.is_empty())
            .ok_or_else(|| seed.error("the cluster has no slots assigned"))?;
        let resolve_owner = |range: SlotRange| {
            let (host, port) = range.primary;
            (
                range.slots,
                self.node_at(seed, &host, port, range.host_name.as_deref()),
            )
        };
        Ok(ranges.into_iter().map(resolve_owner).collect())
    }

    /// Returns the node that `seed` announced. An empty `host` means the host of `seed`.
    pub fn node_at(
        &self,
        seed: &Node,
        host: &str,
        port: u16,
        host_name: Option<&str>,
    ) -> Arc<Node> {
        let host = match seed.address() {
            ConnectionAddr::Tcp(seed_host, _) if host.is_empty() => seed_host,
            _ => host,
        };
        let address = (host.to_owned(), port);
        let mut known = lock(&self.known);
        let endpoint = self.endpoints.build_discovered(host, port, host_name);
        // A redirect has no host name, so a node that it created is replaced once that is known.
        if let Some(node) = known.nodes.get(&address)
            && (host_name.is_none() || node.alternative_names() == endpoint.alternative_names)
        {
            return node.clone();
        }
        let node = Arc::new(Node::new(endpoint, self.timeout));
        known.nodes.insert(address, node.clone());
        node
    }
}

/// Reads `[host, port, ..]`.
pub(super) fn parse_address(reply: Value) -> Option<Address> {
    let mut fields = reply.into_sequence().ok()?.into_iter();
    let host: Option<String> = from_redis_value(fields.next()?).ok()?;
    Some((
        host.unwrap_or_default(),
        from_redis_value(fields.next()?).ok()?,
    ))
}

struct SlotRange {
    slots: RangeInclusive<u16>,
    primary: Address,
    host_name: Option<String>,
}

/// Parses `[[first slot, last slot, [host, port, id, metadata], replicas..], ..]`.
fn parse_slot_ranges(reply: Value) -> Option<Vec<SlotRange>> {
    let parse_range = |range: Value| {
        let mut fields = range.into_sequence().ok()?.into_iter();
        let mut parse_slot = || from_redis_value::<u16>(fields.next()?).ok();
        let slots = parse_slot()?..=parse_slot()?;
        let node = fields.next()?;
        let metadata = node.as_sequence()?.get(3).cloned();
        let mut metadata: HashMap<String, String> = metadata
            .and_then(|metadata| from_redis_value(metadata).ok())
            .unwrap_or_default();
        let mut primary = parse_address(node)?;
        // The cluster prefers host names, and this node has none.
        if primary.0 == "?"
            && let Some(ip_address) = metadata.remove("ip")
        {
            primary.0 = ip_address;
        }
        let host_name = metadata.remove("hostname").filter(|name| !name.is_empty());
        Some(SlotRange {
            slots,
            primary,
            host_name,
        })
    };
    reply
        .into_sequence()
        .ok()?
        .into_iter()
        .map(parse_range)
        .collect()
}
