//! A rule set's counters, with what their rules do after a grant.

use std::sync::Arc;

use permitbook::Limit;

use crate::composite_store::CompositeStore;
use crate::rule::StatusRules;
use crate::stats::RuleState;
use crate::store::{Claim, Counter, LimitChoice};

/// One [`Counter`] of a [`RuleSet`](crate::RuleSet).
pub struct CompiledCounter {
    pub(crate) counter: Counter,
    pub(crate) rule_index: usize,
    pub(crate) counts_leases: bool,
    /// Whether its claims hold their permits.
    pub(crate) reserves: bool,
    pub(crate) settles_later: bool,
    pub(crate) is_pausable: bool,
    pub(crate) is_visible: bool,
    pub(crate) statuses: StatusRules,
    #[cfg_attr(not(feature = "metrics"), expect(dead_code))]
    pub(crate) state: Arc<RuleState>,
}

impl CompiledCounter {
    /// The counter as its store has it.
    pub fn counter(&self) -> &Counter {
        &self.counter
    }

    /// Whether clients are told about it: its rule is neither hidden nor in shadow mode.
    #[inline]
    pub fn is_visible(&self) -> bool {
        self.is_visible
    }

    pub(crate) fn is_adaptive(&self, claim: &Claim) -> bool {
        self.counter.get_limit(&claim.target.limit).is_adaptive()
    }

    /// Returns the name of the tier that `choice` selects: `default` or `custom` if there is none.
    pub fn get_tier_name(&self, choice: &LimitChoice) -> &str {
        match choice {
            LimitChoice::Default => self.counter.pool.as_deref().unwrap_or("default"),
            LimitChoice::Tier(index) => &self.counter.tiers[*index].0,
            LimitChoice::Custom(_) => "custom",
        }
    }

    /// Returns the default limit, and then those of the tiers that share its count.
    pub fn list_limits(&self) -> impl Iterator<Item = (LimitChoice, &Limit)> {
        let tiers = self.counter.tiers.iter().enumerate();
        std::iter::once((LimitChoice::Default, &self.counter.limit))
            .chain(tiers.map(|(index, (_, limit))| (LimitChoice::Tier(index), limit)))
    }
}

/// The part of a rule set that a granted request still needs.
#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) store: CompositeStore,
    pub(crate) list: Vec<CompiledCounter>,
    /// The names of the rules that settle later.
    pub(crate) settled_rules: Vec<Arc<str>>,
}
