//! Why a request was not admitted.

use std::sync::Arc;
use std::time::Duration;
use std::{error, fmt};

use permitbook::{Reason, Refusal};

/// What stopped a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// The rule's limit refused it.
    Refused(Reason),
    /// The rule, or the request's tier, is `deny`.
    Denied,
    /// The request lacks the rule's key, or has several different values for it.
    NoKey,
    /// The rule needs the client's address, and the request has none.
    NoPeerAddress,
}

impl Cause {
    /// A stable `snake_case` name, for logs and metric labels.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Refused(reason) => reason.as_str(),
            Self::Denied => "denied",
            Self::NoKey => "no_key",
            Self::NoPeerAddress => "no_peer_address",
        }
    }

    /// Whether the request found too few permits, with or without a wait.
    pub fn is_over_limit(self) -> bool {
        use Reason::{Evicted, Exhausted, Paused, QueueFull, TimedOut};
        matches!(
            self,
            Self::Refused(Exhausted | QueueFull | Evicted | TimedOut | Paused)
        )
    }
}

/// A [`Rejection`] without allocation. It refers to the [`RuleSet`](crate::RuleSet) that decided.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RejectionInfo {
    /// The index of the rule in [`RuleSet::rules`](crate::RuleSet::rules).
    pub rule_index: usize,
    /// What stopped the request.
    pub cause: Cause,
    /// The time until every rule would grant the same request, if that is known.
    pub retry_after: Option<Duration>,
}

/// A request that a rule stopped, or that a shadow rule would have stopped. It never contains the key.
#[derive(Clone, Debug)]
pub struct Rejection {
    /// The rule that refused, and then any others that were exhausted too.
    pub(crate) rules: Vec<Arc<str>>,
    pub(crate) info: RejectionInfo,
    pub(crate) status: u16,
    pub(crate) is_shadow: bool,
    /// What a request without a key should have had.
    pub(crate) expected_key: String,
}

impl Rejection {
    /// The name of the rule.
    pub fn rule(&self) -> &str {
        &self.rules[0]
    }

    /// The name of the rule, and then those of any other rules that were exhausted too.
    pub fn violated_rules(&self) -> impl Iterator<Item = &str> {
        self.rules.iter().map(|name| &**name)
    }

    /// What stopped the request.
    pub fn cause(&self) -> Cause {
        self.info.cause
    }

    /// The time until every rule would grant the same request, if that is known.
    pub fn retry_after(&self) -> Option<Duration> {
        self.info.retry_after
    }

    /// The HTTP status for a server to answer with.
    pub fn status(&self) -> u16 {
        self.status
    }

    /// Whether the rule is in shadow mode, so that the request went ahead.
    pub fn is_shadow(&self) -> bool {
        self.is_shadow
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rule {:?} ", self.rule())?;
        match self.cause() {
            Cause::Refused(reason) => {
                let refusal = Refusal::new(reason, self.retry_after());
                write!(f, "refused the request: {refusal}")
            }
            Cause::Denied => f.write_str("denies the request"),
            Cause::NoKey => write!(f, "needs {}.", self.expected_key),
            Cause::NoPeerAddress => f.write_str("has no peer address."),
        }
    }
}

impl error::Error for Rejection {}
