//! Checks that a server does not evict keys, which would reset limits without an error.

use redis::{InfoDict, from_redis_value};

use super::node::Node;
use crate::Error;

/// Returns the `maxmemory` and `maxmemory_policy` lines of `INFO`, or nothing if an ACL denies it.
/// A proxy may not support `INFO`, but it routes a script by its key.
const INFO_SCRIPT: &str = "local info = redis.pcall('INFO','memory') \
    if type(info) ~= 'string' then return '' end \
    return (info:match('maxmemory:%d+%s+') or '') .. (info:match('maxmemory_policy:%S+') or '')";

/// Checks each server that `node` routes one of `routing_keys` to. `None` is `node` itself.
pub(super) async fn check_eviction_policy(
    node: &Node,
    routing_keys: &[Option<String>],
) -> Result<(), Error> {
    let mut pipeline = redis::pipe();
    for key in routing_keys {
        let key_count = u8::from(key.is_some());
        pipeline
            .cmd("EVAL")
            .arg(INFO_SCRIPT)
            .arg(key_count)
            .arg(key);
    }
    let mut is_verified = true;
    for reply in node.query_pipeline(&pipeline).await? {
        let reply = reply
            .extract_error()
            .map_err(|error| node.build_reply_error(&error))?;
        let info = InfoDict::new(&from_redis_value::<String>(reply).unwrap_or_default());
        match info.get::<String>("maxmemory_policy") {
            None => is_verified = false,
            Some(policy) if policy == "noeviction" || info.get::<u64>("maxmemory") == Some(0) => {}
            Some(policy) => {
                return Err(node.error(format!(
                    "`maxmemory-policy` is `{policy}`, which resets limits and loses leases when \
                     memory is full; set it to `noeviction`, or call `accept_eviction`"
                )));
            }
        }
    }
    if !is_verified {
        tracing::warn!(
            server = %node.address(),
            "cannot read `maxmemory-policy` to check that it is `noeviction`; an ACL user needs `+info`"
        );
    }
    Ok(())
}
