//! Detects whether the endpoint of `Redis::server` distributes keys over several servers.
//!
//! A cluster node rejects a script whose keys are in different slots. A proxy routes the script by
//! its first key and ignores the others, which would store them on the wrong server without an
//! error. Neither `HELLO` nor `INFO` identifies every proxy, so the probe tests the behaviour: it
//! writes one key, and reads it from scripts whose first keys differ.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use redis::{Pipeline, RedisError, Value};
use tokio::time::Instant;

use super::CLUSTER_HINT;
use super::attempt::Attempt;
use super::node::{Node, requires_reconnect};
use crate::error::ErrorKind;
use crate::id::generate_id;
use crate::key::{KeyHasher, StoredKey};
use crate::script::Call;
use crate::{Error, lock};

/// A proxy can gain shards without closing connections, so a result this old is refreshed.
const PROBE_INTERVAL: Duration = Duration::from_secs(10);
/// Calls wait for the new probe if the last result is older than this.
const MAX_RESULT_AGE: Duration = Duration::from_secs(20);
/// The probe fails to detect two equal shards with a probability of 2^-READ_COUNT.
const READ_COUNT: usize = 32;
/// How many single-key scripts test for a `MOVED` reply from a cluster of several nodes.
const REDIRECT_TEST_COUNT: usize = 16;

const WRITE_SCRIPT: &str = "redis.call('SET',KEYS[1],1,'PX',60000) return 1";
const READ_SCRIPT: &str = "return redis.call('GET',KEYS[#KEYS]) and 1 or 0";
const DELETE_SCRIPT: &str = "return redis.call('DEL',KEYS[1])";

/// Which keys one run of the script may combine.
#[derive(Clone)]
pub(crate) enum Sharding {
    /// Any keys.
    Unsharded,
    /// Keys with the same hash tag.
    ByHashTag,
    /// None: the proxy hashes whole key names.
    ByKey,
    /// None, since the server rejected the probe with this error.
    Unknown(Error),
}

impl Sharding {
    /// Returns a value that is equal for calls that may share a run of the script.
    ///
    /// # Errors
    /// If the keys of `call` itself may be on different servers.
    pub fn compute_group(&self, call: &Call) -> Result<u128, Error> {
        let compute_key_group = |key: &StoredKey| match self {
            Self::Unsharded => 0,
            Self::ByHashTag => key.hash_tag().into(),
            Self::ByKey | Self::Unknown(_) => key.id(),
        };
        let group = compute_key_group(&call.parts[0].key);
        if call
            .parts
            .iter()
            .all(|part| compute_key_group(&part.key) == group)
        {
            return Ok(group);
        }
        Err(match self {
            Self::Unknown(error) => error.clone(),
            Self::ByKey => Error::permanent(
                "the Redis proxy ignores hash tags, so one request cannot take several limits \
                 atomically; enable `{}` hash tags in the proxy",
            ),
            _ => Error::permanent(
                "the Redis endpoint is sharded, and the limits of one request have different hash \
                 tags; call `pin` with the same group for all of them",
            ),
        })
    }
}

/// The probe results of one connection.
#[derive(Default)]
pub(super) struct ShardingCache(Mutex<CacheState>);

#[derive(Default)]
struct CacheState {
    /// The last conclusive result, and when its probe started.
    result: Option<(Sharding, Instant)>,
    /// A probe that is running or was inconclusive, and when it started.
    probe: Option<(Attempt<Sharding>, Instant)>,
}

impl ShardingCache {
    pub async fn get_or_probe(
        &self,
        node: &Arc<Node>,
        prefix: &str,
        deadline: Instant,
    ) -> Result<Sharding, Error> {
        let probe = {
            let state = &mut *lock(&self.0);
            if let Some((probe, started_at)) = &state.probe {
                match probe.success() {
                    None | Some(Sharding::Unknown(_)) if probe.rested().is_none() => {}
                    None | Some(Sharding::Unknown(_)) => state.probe = None,
                    Some(sharding) => {
                        state.result = Some((sharding, *started_at));
                        state.probe = None;
                    }
                }
            }
            let cached = state
                .result
                .as_ref()
                .map(|(sharding, started_at)| (sharding, started_at.elapsed()));
            if let Some((sharding, age)) = cached
                && age < PROBE_INTERVAL
            {
                return Ok(sharding.clone());
            }
            let (probe, _) = state.probe.get_or_insert_with(|| {
                let probe = probe_sharding(node.clone(), prefix.to_owned());
                (Attempt::start(probe, None), Instant::now())
            });
            if let Some((sharding, age)) = cached
                && age < MAX_RESULT_AGE
            {
                return Ok(sharding.clone());
            }
            probe.clone()
        };
        let result = probe.result(deadline).await;
        result.unwrap_or_else(|| Err(node.error("no reply within the timeout")))
    }
}

async fn probe_sharding(node: Arc<Node>, prefix: String) -> Result<Sharding, Error> {
    let replies = node.query_pipeline(&build_probe(&prefix)).await?;
    let errors: Vec<RedisError> = replies
        .iter()
        .filter_map(|reply| reply.clone().extract_error().err())
        .collect();
    if errors.iter().any(|error| error.code() == Some("MOVED")) {
        return Err(node.error(CLUSTER_HINT).with_kind(ErrorKind::Permanent));
    }
    // A chain is not sent after an inconclusive probe, so it cannot trigger the reconnection.
    if errors.iter().any(requires_reconnect) {
        node.disconnect_with_backoff();
    }
    let is_found = |reply: &Value| *reply == Value::Int(1);
    let (other_tag_reads, rest) = replies[1..].split_at(READ_COUNT);
    let same_tag_reads = &rest[..READ_COUNT];
    // Unless the key was both written and deleted, a read that missed it proves nothing.
    if !is_found(&replies[0]) || !replies.last().is_some_and(is_found) {
        return Ok(Sharding::Unknown(match errors.first() {
            Some(error) => node.build_reply_error(error),
            None => node.error("a key that was just written could not be read"),
        }));
    }
    Ok(if !same_tag_reads.iter().all(is_found) {
        Sharding::ByKey
    } else if !other_tag_reads.iter().all(is_found) {
        Sharding::ByHashTag
    } else {
        Sharding::Unsharded
    })
}

/// Builds, in order: the write; reads routed by other hash tags; reads routed by other keys with
/// the same hash tag; the redirect tests; the deletion.
fn build_probe(prefix: &str) -> Pipeline {
    let tag = generate_hex();
    let written_key = build_probe_key(prefix, &tag);
    let mut pipeline = redis::pipe();
    let mut add_script = |script: &str, keys: &[&str]| {
        pipeline.cmd("EVAL").arg(script).arg(keys.len()).arg(keys);
    };
    add_script(WRITE_SCRIPT, &[&written_key]);
    for _ in 0..READ_COUNT {
        add_script(
            READ_SCRIPT,
            &[&build_probe_key(prefix, &generate_hex()), &written_key],
        );
    }
    for _ in 0..READ_COUNT {
        add_script(READ_SCRIPT, &[&build_probe_key(prefix, &tag), &written_key]);
    }
    for _ in 0..REDIRECT_TEST_COUNT {
        add_script(READ_SCRIPT, &[&build_probe_key(prefix, &generate_hex())]);
    }
    add_script(DELETE_SCRIPT, &[&written_key]);
    pipeline
}

/// Returns keys that, with high probability, are routed to every shard of a small deployment.
pub(super) fn generate_routing_keys(prefix: &str) -> impl Iterator<Item = String> {
    (0..READ_COUNT).map(move |_| build_probe_key(prefix, &generate_hex()))
}

fn build_probe_key(prefix: &str, tag: &str) -> String {
    format!("{prefix}:{{{tag}}}:{}:probe", generate_hex())
}

/// Ids are unique but consecutive, and a proxy's hash may map similar keys to one shard.
fn generate_hex() -> String {
    let digest = KeyHasher::default().digest(&generate_id().to_le_bytes());
    format!("{:032x}", u128::from(digest))
}
