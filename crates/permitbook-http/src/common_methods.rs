//! The methods that the server and client layers, and their builders, have in common.

/// The methods of a builder that has a `policy: PolicyBuilder<Http>` field.
macro_rules! common_builder_methods {
    () => {
        /// Adds a rule. A request must pass every rule that applies to it.
        pub fn rule(self, rule: $crate::Rule) -> Self {
            self.rules([rule])
        }

        /// Adds several rules.
        pub fn rules(mut self, rules: impl IntoIterator<Item = $crate::Rule>) -> Self {
            self.policy = self.policy.rules(rules);
            self
        }

        /// Adds the rules of the TOML file at `path`, and applies them again whenever the file has
        /// changed and then stayed the same for half a second. An invalid file changes nothing.
        #[cfg(feature = "file")]
        pub fn rule_file(mut self, path: impl Into<std::path::PathBuf>) -> Self {
            self.policy = self.policy.rule_file(path);
            self
        }

        /// Calls `report`, on a background thread, with the result of each reload of the
        /// [`rule_file`](Self::rule_file). The result is logged in any case.
        #[cfg(feature = "file")]
        pub fn on_reload(
            mut self,
            report: impl Fn(Result<$crate::RuleChanges, ConfigError>) + Send + Sync + 'static,
        ) -> Self {
            self.policy = self.policy.on_reload(report);
            self
        }

        /// Keeps the counts in `store`, except those of rules marked
        /// [`local`](permitbook_policy::Rule::local).
        pub fn store(mut self, store: impl $crate::store::Store) -> Self {
            self.policy = self.policy.store(store);
            self
        }

        /// Restores the local counts from a file when it is built. It saves them there every 5 seconds,
        /// on `close`, and when the last clone is dropped. `options` is a path, or
        /// [`PersistOptions`](permitbook::PersistOptions). A locked or corrupt file fails the build.
        #[cfg(feature = "persist")]
        pub fn persist(mut self, options: impl Into<permitbook::PersistOptions>) -> Self {
            self.policy = self.policy.persist(options);
            self
        }

        /// Times the local rules by `clock`.
        pub fn clock(mut self, clock: impl permitbook::Clock) -> Self {
            self.policy = self.policy.clock(clock);
            self
        }

        /// Keeps the text of the most refused keys, which may be credentials.
        pub fn show_keys(mut self, show: bool) -> Self {
            self.policy = self.policy.show_keys(show);
            self
        }
    };
}

/// The methods of a layer that has a `policy: Policy<_>` field.
macro_rules! common_layer_methods {
    () => {
        /// Replaces the rules, and reports what changed.
        ///
        /// A rule that keeps its name keeps its usage and its queue, unless it changes between local
        /// and shared, overall and keyed, or concurrency and a timed limit. Requests that wait for a
        /// rule that is removed start again under the new rules.
        ///
        /// # Errors
        /// If a rule is invalid, or changes its `max_keys`. The old rules then stay in force.
        pub fn set_rules(
            &self,
            rules: impl IntoIterator<Item = $crate::Rule>,
        ) -> Result<$crate::RuleChanges, ConfigError> {
            self.policy.set_rules(rules)
        }

        /// Changes the limit of one rule, and keeps its usage and its queue.
        ///
        /// # Errors
        /// If there is no such rule, or the limit is invalid for it.
        pub fn set_limit(&self, rule: &str, limit: Limit) -> Result<(), ConfigError> {
            self.policy.set_limit(rule, limit)
        }

        /// Returns a handle to read, reset, pause or override one key of `rule`. For an overall
        /// rule, `key` is ignored.
        ///
        /// # Errors
        /// If there is no such rule, it counts nothing, or `key` does not have the form of its key.
        pub fn key(
            &self,
            rule: &str,
            key: impl Into<$crate::KeyValue>,
        ) -> Result<$crate::KeyHandle, ConfigError> {
            self.policy.key(rule, key)
        }

        /// Returns this process's counters for `rule`, if there is such a rule.
        pub fn stats(&self, rule: &str) -> Option<$crate::RuleStats> {
            self.policy.stats(rule)
        }

        /// Returns up to 64 of the keys that `rule` has refused most in this process, the most
        /// refused first. Any key with more than 1/64 of the refusals is among them.
        pub fn most_refused_keys(&self, rule: &str) -> Option<Vec<$crate::RefusedKey>> {
            self.policy.most_refused_keys(rule)
        }

        /// Sets the layer's gauges to their current values. That also happens once a second.
        #[cfg(feature = "metrics")]
        pub fn record_gauges(&self) {
            self.policy.record_gauges();
        }

        /// Rejects this process's waiters, in every store, and every later request that a rule
        /// counts. A server answers them with 503. Requests that were admitted continue. With a
        /// state file, it blocks until the counts are saved.
        pub fn close(&self) {
            self.policy.close();
        }
    };
}

pub(crate) use {common_builder_methods, common_layer_methods};
