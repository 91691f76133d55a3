//! Asks the sentinels for the primary, and resolves their disagreements.
//!
//! A sentinel that missed a failover names the old primary, which may still accept writes. Only
//! the configuration epoch shows which report is newer, so every sentinel is asked.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use redis::{Value, from_redis_value};
use tokio::time::{Instant, timeout_at};

use super::node::Node;
use super::routes::{Address, parse_address};
use crate::{Error, lock};

/// The longest wait for the other sentinels once one has replied.
const MAX_REPORT_WAIT: Duration = Duration::from_secs(1);
/// How long the last report of an unreachable sentinel still outranks those of older epochs.
const REPORT_TTL: Duration = Duration::from_secs(60);

struct Report {
    primary: Address,
    epoch: u64,
    received_at: Instant,
}

/// The last report of each sentinel, by its index.
#[derive(Default)]
pub(super) struct SentinelReports(Arc<Mutex<HashMap<usize, Report>>>);

impl SentinelReports {
    /// Asks every sentinel, and returns the primary of the highest epoch.
    pub async fn find_primary(
        &self,
        sentinels: &[Arc<Node>],
        name: &str,
        timeout: Duration,
    ) -> Result<Address, Error> {
        let deadline = Instant::now() + MAX_REPORT_WAIT.min(timeout / 2);
        // Each query is a task, so that a reply after `deadline` is stored for the next call.
        let spawn_query = |(index, sentinel): (usize, &Arc<Node>)| {
            let (reports, sentinel, name) = (self.0.clone(), sentinel.clone(), name.to_owned());
            tokio::spawn(async move {
                let report = query_sentinel(&sentinel, &name).await?;
                lock(&reports).insert(index, report);
                Ok(())
            })
        };
        let mut queries: FuturesUnordered<_> =
            sentinels.iter().enumerate().map(spawn_query).collect();
        let no_report = || Error::new("no sentinel replied");
        let mut result = Err(no_report());
        while result.is_err()
            && let Some(joined) = queries.next().await
        {
            result = joined.unwrap_or(result);
        }
        result?;
        let _ = timeout_at(deadline, queries.count()).await;
        self.select_primary().ok_or_else(no_report)
    }

    /// Ties go to the address with most reports and then to the lowest, so that processes agree.
    fn select_primary(&self) -> Option<Address> {
        let mut reports = lock(&self.0);
        reports.retain(|_, report| report.received_at.elapsed() < REPORT_TTL);
        let count_reports = |primary: &Address| {
            reports
                .values()
                .filter(|report| report.primary == *primary)
                .count()
        };
        let newest = reports.values().max_by_key(|report| {
            (
                report.epoch,
                count_reports(&report.primary),
                Reverse(&report.primary),
            )
        })?;
        Some(newest.primary.clone())
    }
}

async fn query_sentinel(sentinel: &Node, name: &str) -> Result<Report, Error> {
    // During a failover, MASTER has the new epoch with the old address, so the address comes from
    // the second command. In this order it is never older than the epoch.
    let mut pipeline = redis::pipe();
    for subcommand in ["MASTER", "GET-MASTER-ADDR-BY-NAME"] {
        pipeline.cmd("SENTINEL").arg(subcommand).arg(name);
    }
    let mut replies = sentinel.query_pipeline(&pipeline).await?;
    let address = replies.pop().unwrap_or(Value::Nil).extract_error();
    let address = address.map_err(|reply| sentinel.build_reply_error(&reply))?;
    let primary = parse_address(address)
        .ok_or_else(|| sentinel.error(format!("Sentinel knows no primary named {name:?}")))?;
    Ok(Report {
        primary,
        // An ACL may deny MASTER.
        epoch: replies.pop().and_then(parse_epoch).unwrap_or(0),
        received_at: Instant::now(),
    })
}

fn parse_epoch(reply: Value) -> Option<u64> {
    let mut fields: HashMap<String, Value> = from_redis_value(reply).ok()?;
    from_redis_value(fields.remove("config-epoch")?).ok()
}

/// Returns whether `ROLE` says that `node` is not a primary. It is `false` if an ACL denies `ROLE`
/// or `node` is unreachable: the script call then reports any error.
pub(super) async fn is_replica(node: &Node, deadline: Instant) -> bool {
    let reply = node.query(redis::cmd("ROLE"), false, deadline).await;
    let role = reply
        .ok()
        .and_then(|reply| reply.into_sequence().ok()?.into_iter().next());
    role.is_some_and(|role| role != Value::BulkString(b"master".to_vec()))
}
