//! What to answer when Redis does not.

use permitbook::{ConfigError, Limit, LimitKind};

/// What a limiter answers when Redis is unreachable, too slow, or gives an error.
///
/// Under `Refuse` and `Allow`, a request that may wait first waits for Redis to return, for the
/// [`outage_grace_period`](crate::RedisBuilder::outage_grace_period) or until its own timeout.
/// [`SharedStats`](crate::SharedStats) counts the requests that a policy decided.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outage {
    /// Refuse as [`Unavailable`](permitbook::Reason::Unavailable), which an HTTP layer turns into
    /// a 503.
    #[default]
    Refuse,
    /// Grant every request that may not wait. Those that may are granted at the pace of the limit,
    /// in each process, so that a long queue is not released at once.
    Allow,
    /// Decide by this limit, for each key, in this process alone: usually the shared limit divided
    /// by the number of replicas. It starts full, and what it grants never reaches Redis.
    Local(Limit),
}

/// An [`Outage`], or a rule's share of each of its limits.
#[derive(Clone, Debug)]
pub(crate) enum Policy {
    Refuse,
    Allow,
    Local(Limit),
    #[cfg_attr(not(feature = "http"), expect(dead_code))]
    Share(f64),
}

impl Policy {
    /// Validates `outage` for a limiter of `limit`.
    pub fn new(outage: Outage, limit: &Limit) -> Result<Self, ConfigError> {
        match outage {
            Outage::Refuse => Ok(Self::Refuse),
            Outage::Allow => Ok(Self::Allow),
            Outage::Local(local)
                if local.is_manual() || local.counts_leases() != limit.counts_leases() =>
            {
                let problem = "the local limit must be a concurrency limit if the shared one is, \
                               and otherwise refill with time";
                Err(ConfigError::new("on_outage", problem))
            }
            Outage::Local(local) => local.check().map(|()| Self::Local(local)),
        }
    }

    /// Whether waiters are served at once in an outage, without a grace period.
    pub fn is_local(&self) -> bool {
        matches!(self, Self::Local(_) | Self::Share(_))
    }

    /// Returns the limit that this process applies to a key whose shared limit is `limit`.
    pub fn get_local_limit(&self, limit: &Limit) -> Option<Limit> {
        match self {
            Self::Refuse => None,
            Self::Allow => Some(limit.clone()),
            Self::Local(local) => Some(local.clone()),
            Self::Share(share) => Some(scale_limit(limit, *share)),
        }
    }
}

/// Returns `limit` with each count multiplied by `share`, rounded down but at least 1.
fn scale_limit(limit: &Limit, share: f64) -> Limit {
    let scale = |permits: u64| ((permits as f64 * share) as u64).max(1);
    let scaled = match *limit.kind() {
        LimitKind::Calendar { limit, ref window } => Limit::calendar(scale(limit), window.clone()),
        LimitKind::Concurrency { limit } => Limit::concurrency(scale(limit)),
        LimitKind::TokenBucket {
            limit,
            per_period,
            period,
        } => Limit::token_bucket(scale(limit), scale(per_period), period),
        LimitKind::FixedWindow { limit, window } => Limit::fixed_window(scale(limit), window),
        LimitKind::SlidingWindow {
            limit,
            window,
            segments,
        } => Limit::sliding_window(scale(limit), window, segments),
        LimitKind::Rate {
            permits,
            per,
            burst,
        } => Limit::rate(scale(permits), per, scale(burst)),
        LimitKind::AtMost { limit, span } => Limit::at_most(scale(limit), span),
        _ => unreachable!("`ScriptLimit::new` rejects every other kind"),
    };
    match limit.lockout() {
        Some(lockout) => scaled.with_doubling_lockout(lockout.duration, lockout.max_duration),
        None => scaled,
    }
}
