//! The current rule set, and its replacement while requests run.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use arc_swap::ArcSwap;
use permitbook::ConfigError;

use crate::changes::RuleChanges;
use crate::rule::Rule;
use crate::rule_set::{Frontend, RuleSet};

pub(crate) struct LiveRules<F: Frontend> {
    pub(crate) current: ArcSwap<RuleSet<F>>,
    /// Held for the whole of a change, and for closing.
    change_lock: Mutex<()>,
    /// Set before a change reaches the stores, and cleared after it is published in `current`.
    is_changing: AtomicBool,
    is_closed: AtomicBool,
    #[cfg(feature = "persist")]
    pub(crate) persistence: std::sync::OnceLock<crate::persistence::Persistence>,
}

impl<F: Frontend> LiveRules<F> {
    pub(crate) fn new(rules: RuleSet<F>) -> Self {
        Self {
            current: ArcSwap::from_pointee(rules),
            change_lock: Mutex::new(()),
            is_changing: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            #[cfg(feature = "persist")]
            persistence: std::sync::OnceLock::new(),
        }
    }

    /// Replaces the rules with those that `create_rules` derives from the current set.
    pub(crate) fn change(
        &self,
        create_rules: impl FnOnce(&RuleSet<F>) -> Result<Vec<Rule<F::Protocol>>, ConfigError>,
    ) -> Result<RuleChanges, ConfigError> {
        let _lock = self.change_lock.lock();
        if self.is_closed() {
            return Err(ConfigError::new(
                "rules",
                "they cannot change after `close`",
            ));
        }
        let old = self.current.load_full();
        self.is_changing.store(true, SeqCst);
        let result = create_rules(&old).and_then(|rules| old.compile(rules));
        let result = result.map(|new| {
            let [old_rules, new_rules] =
                [&*old, &new].map(|set| Vec::from_iter(set.rules.iter().map(|c| &c.rule)));
            let changes = RuleChanges::between(&old_rules, &new_rules);
            #[cfg(feature = "persist")]
            if let Some(persistence) = self.persistence.get() {
                persistence.set_store(&new.counters.store.local);
            }
            self.current.store(Arc::new(new));
            changes
        });
        self.is_changing.store(false, SeqCst);
        #[cfg(feature = "metrics")]
        crate::metrics::record_reload(result.is_ok());
        result
    }

    /// Whether a `Closed` refusal under `rules` may come from a change rather than from closing.
    pub(crate) fn is_outdated(&self, rules: &Arc<RuleSet<F>>) -> bool {
        // `is_changing` is read first: if a change has just cleared it, `current` is already new.
        !self.is_closed()
            && (self.is_changing.load(SeqCst) || !Arc::ptr_eq(&self.current.load(), rules))
    }

    pub(crate) fn close(&self) {
        let _lock = self.change_lock.lock();
        self.is_closed.store(true, SeqCst);
        self.current.load().counters.store.close();
        #[cfg(feature = "persist")]
        if let Some(persistence) = self.persistence.get() {
            persistence.stop();
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }
}
