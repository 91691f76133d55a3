//! The settings of a policy.

use std::fmt;
use std::sync::Arc;

use permitbook::{Clock, ConfigError};

use crate::composite_store::CompositeStore;
use crate::live_rules::LiveRules;
use crate::policy::Policy;
use crate::request::Protocol;
use crate::rule::Rule;
use crate::rule_set::{Frontend, Options, RuleSet};
use crate::store::Store;

/// A subscriber is commonly given a /56, and can use any address in it.
const DEFAULT_IPV6_PREFIX: u8 = 56;

/// Builds a [`Policy`].
#[must_use]
pub struct PolicyBuilder<P: Protocol> {
    rules: Vec<Rule<P>>,
    store: CompositeStore,
    options: Options,
    #[cfg(feature = "file")]
    rule_file: Option<std::path::PathBuf>,
    #[cfg(feature = "file")]
    on_reload: Option<crate::file::ReloadHook>,
    #[cfg(feature = "persist")]
    persist: Option<permitbook::PersistOptions>,
}

impl<P: Protocol> Default for PolicyBuilder<P> {
    fn default() -> Self {
        Self {
            rules: Vec::new(),
            store: CompositeStore::default(),
            options: Options {
                ipv6_prefix: DEFAULT_IPV6_PREFIX,
                shadows_all: false,
                shows_keys: false,
            },
            #[cfg(feature = "file")]
            rule_file: None,
            #[cfg(feature = "file")]
            on_reload: None,
            #[cfg(feature = "persist")]
            persist: None,
        }
    }
}

impl<P: Protocol> PolicyBuilder<P> {
    /// Adds rules. A request must pass every rule that applies to it.
    pub fn rules(mut self, rules: impl IntoIterator<Item = Rule<P>>) -> Self {
        self.rules.extend(rules);
        self
    }

    /// Adds the rules of the TOML file at `path`, and applies them again whenever the file has
    /// changed and then stayed the same for half a second. An invalid file changes nothing.
    #[cfg(feature = "file")]
    pub fn rule_file(mut self, path: impl Into<std::path::PathBuf>) -> Self {
        self.rule_file = Some(path.into());
        self
    }

    /// Calls `report`, on a background thread, with the result of each reload of the
    /// [`rule_file`](Self::rule_file). The result is logged in any case.
    #[cfg(feature = "file")]
    pub fn on_reload(
        mut self,
        report: impl Fn(Result<crate::RuleChanges, ConfigError>) + Send + Sync + 'static,
    ) -> Self {
        self.on_reload = Some(Box::new(report));
        self
    }

    /// Keeps the counts in `store`, except those of rules marked [`local`](Rule::local).
    pub fn store(mut self, store: impl Store) -> Self {
        self.store.shared = Some(Arc::new(store));
        self
    }

    /// Restores the local counts from a file when it is built. It saves them there every 5 seconds,
    /// on `close`, and when the last clone is dropped. `options` is a path, or
    /// [`PersistOptions`](permitbook::PersistOptions). A locked or corrupt file fails the build.
    #[cfg(feature = "persist")]
    pub fn persist(mut self, options: impl Into<permitbook::PersistOptions>) -> Self {
        self.persist = Some(options.into());
        self
    }

    /// Times the local rules by `clock`.
    pub fn clock(mut self, clock: impl Clock) -> Self {
        self.store.local = self.store.local.with_clock(clock);
        self
    }

    /// Counts IPv6 addresses that share their first `bits` as one client. The default is 56.
    pub fn ipv6_prefix(mut self, bits: u8) -> Self {
        self.options.ipv6_prefix = bits;
        self
    }

    /// Puts every rule in [shadow mode](Rule::shadow), including those that are set later.
    pub fn shadow(mut self, shadow: bool) -> Self {
        self.options.shadows_all = shadow;
        self
    }

    /// Keeps the text of the [most refused keys](Policy::most_refused_keys), which may be credentials.
    pub fn show_keys(mut self, show: bool) -> Self {
        self.options.shows_keys = show;
        self
    }

    /// Validates the rules and settings, and builds the policy.
    ///
    /// # Errors
    /// If there is no rule, or a rule or setting is invalid. The error names it.
    pub fn build<F: Frontend<Protocol = P>>(self, frontend: F) -> Result<Policy<F>, ConfigError> {
        let bits = self.options.ipv6_prefix;
        if !(1..=128).contains(&bits) {
            let problem = format!("{bits} is not a prefix length from 1 to 128");
            return Err(ConfigError::new("ipv6_prefix", problem));
        }
        let rules = self.rules;
        #[cfg(feature = "file")]
        let (rules, watcher) = crate::file::Watcher::open(self.rule_file, rules, self.on_reload)?;
        #[cfg_attr(not(feature = "persist"), expect(unused_mut))]
        let mut store = self.store;
        #[cfg(feature = "persist")]
        let state_file = (self.persist)
            .map(|options| crate::persistence::open_state_file(options, &mut store.local))
            .transpose()?;
        let rules = RuleSet::empty(frontend, store, self.options).compile(rules)?;
        let live_rules = Arc::new(LiveRules::new(rules));
        #[cfg(feature = "persist")]
        if let Some(file) = state_file {
            let store = &live_rules.current.load_full().counters.store.local;
            _ = (live_rules.persistence).set(crate::persistence::Persistence::start(file, store)?);
        }
        #[cfg(feature = "file")]
        if let Some(watcher) = watcher {
            watcher.spawn(Arc::downgrade(&live_rules))?;
        }
        #[cfg(feature = "metrics")]
        {
            let weak = Arc::downgrade(&live_rules);
            crate::metrics::sample_periodically(move || {
                let policy = weak.upgrade().map(|live_rules| Policy { live_rules });
                policy.inspect(Policy::record_gauges).is_some()
            });
        }
        Ok(Policy { live_rules })
    }
}

impl<P: Protocol> fmt::Debug for PolicyBuilder<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PolicyBuilder")
            .field("rules", &self.rules)
            .finish_non_exhaustive()
    }
}
