//! The limits that the keys of one shard are under.

use std::ops::Index;

use ahash::RandomState;
use hashbrown::HashTable;
use permitbook_core::time::Nanos;
use permitbook_core::{AlgorithmState, AnyAlgorithm, ConfigError, Limit};
use slab::Slab;

/// Comparing a limit with up to this many shared records is quicker than hashing it.
const MAX_RECORDS_TO_SCAN: usize = 8;

/// Where a key's limit comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LimitSource {
    Default,
    Tier,
    /// A `WithLimit`.
    Request,
    Override,
}

#[derive(Clone)]
pub(crate) struct LimitRecord {
    pub(crate) algorithm: AnyAlgorithm,
    pub(crate) source: LimitSource,
    /// The state of a key that has not been seen, if the limit started below its capacity.
    pub(crate) initial_state: Option<AlgorithmState>,
    /// The limit of the last `WithLimit` that resolved to this record.
    pub(crate) requested: Option<Box<Limit>>,
    key_count: usize,
}

impl LimitRecord {
    /// `replenish_count` is the number of manual steps since the limiter was built.
    pub(crate) fn new(
        mut algorithm: AnyAlgorithm,
        source: LimitSource,
        replenish_count: u64,
    ) -> Self {
        let starts_low = algorithm.starts_below_capacity();
        let initial_state = starts_low.then(|| algorithm.create_initial_state());
        algorithm.replenish(replenish_count);
        Self {
            algorithm,
            source,
            initial_state,
            requested: None,
            key_count: 0,
        }
    }

    /// Returns the state of a key that is first seen at `now`.
    #[inline]
    pub(crate) fn create_state(&self, now: Nanos) -> AlgorithmState {
        match &self.initial_state {
            Some(state) => state.clone(),
            None => self.algorithm.create_state(now, 0),
        }
    }

    /// Returns when a key with `usage` becomes indistinguishable from a new one.
    #[inline]
    pub(crate) fn compute_expiration(&mut self, usage: &mut AlgorithmState, now: Nanos) -> Nanos {
        if let Some(initial) = &mut self.initial_state
            && self.algorithm.has_same_usage(usage, initial, now)
        {
            return 0;
        }
        let compute = |state| self.algorithm.compute_expiration(state, now);
        // A key that was reset has more permits than a new one, until the initial state is full too.
        compute(usage).max(self.initial_state.as_mut().map_or(0, compute))
    }

    /// Returns the record of a key that changes from this limit to `new`.
    pub(crate) fn migrate(
        &self,
        new: AnyAlgorithm,
        source: LimitSource,
        now: Nanos,
    ) -> Result<Self, ConfigError> {
        if matches!(source, LimitSource::Tier | LimitSource::Request) {
            // The key will have the same limit after an eviction, and start as that does.
            let mut record = Self::new(new, source, 0);
            record.algorithm = record.algorithm.migrate_config(&self.algorithm, now)?;
            return Ok(record);
        }
        let algorithm = new.migrate_config(&self.algorithm, now)?;
        let mut initial_state = self.initial_state.clone();
        if let Some(state) = &mut initial_state {
            algorithm.migrate_state(&self.algorithm, state, now);
        }
        Ok(Self {
            algorithm,
            source,
            initial_state,
            requested: None,
            key_count: self.key_count,
        })
    }
}

pub(crate) struct Limits {
    /// The record at [`Self::DEFAULT`] is never removed. Others go with their last key.
    records: Slab<LimitRecord>,
    /// The hashes and indices of the records that any key with an equal limit can use.
    shared: HashTable<(u64, usize)>,
    hasher: RandomState,
    pub(crate) replenish_count: u64,
    /// Replaced and removed records. Dropping a custom algorithm runs the user's code.
    pub(crate) garbage: Vec<LimitRecord>,
}

impl Limits {
    pub(crate) const DEFAULT: usize = 0;

    pub(crate) fn new(default: AnyAlgorithm, hasher: RandomState) -> Self {
        let mut records = Slab::with_capacity(1);
        records.insert(LimitRecord::new(default, LimitSource::Default, 0));
        Self {
            records,
            shared: HashTable::new(),
            hasher,
            replenish_count: 0,
            garbage: Vec::new(),
        }
    }

    /// Whether any key has a limit other than the record at [`Self::DEFAULT`].
    #[inline]
    pub(crate) fn has_several(&self) -> bool {
        self.records.len() > 1
    }

    /// Returns a record for a key in the tier `algorithm`, without storing it.
    pub(crate) fn create_tier_record(&self, algorithm: &AnyAlgorithm) -> LimitRecord {
        LimitRecord::new(algorithm.clone(), LimitSource::Tier, self.replenish_count)
    }

    /// Counts one more key in `tier`, or under the default limit. Returns the index of its record.
    #[inline]
    pub(crate) fn add_key(&mut self, tier: Option<(&AnyAlgorithm, LimitSource)>) -> usize {
        let index = tier.map_or(Self::DEFAULT, |(algorithm, source)| {
            self.find_or_insert(LimitRecord::new(
                algorithm.clone(),
                source,
                self.replenish_count,
            ))
        });
        self.get_mut(index).key_count += 1;
        index
    }

    /// Counts one more key under `record`, or under an equal one that can be shared. Returns the
    /// index of that.
    pub(crate) fn add_key_with_record(&mut self, mut record: LimitRecord) -> usize {
        record.key_count = 0;
        let index = match record.source {
            LimitSource::Default if record.algorithm == self[Self::DEFAULT].algorithm => {
                Self::DEFAULT
            }
            LimitSource::Tier | LimitSource::Request => self.find_or_insert(record),
            _ => self.records.insert(record),
        };
        self.get_mut(index).key_count += 1;
        index
    }

    fn find_or_insert(&mut self, record: LimitRecord) -> usize {
        let compute_hash = || self.hasher.hash_one(record.algorithm.to_limit());
        let is_equal = |&(_, index): &(u64, usize)| {
            self[index].source == record.source && self[index].algorithm == record.algorithm
        };
        let found = if self.shared.len() <= MAX_RECORDS_TO_SCAN {
            self.shared.iter().find(|entry| is_equal(entry))
        } else {
            self.shared.find(compute_hash(), is_equal)
        };
        if let Some(&(_, index)) = found {
            return index;
        }
        let hash = compute_hash();
        let index = self.records.insert(record);
        (self.shared).insert_unique(hash, (hash, index), |&(hash, _)| hash);
        index
    }

    #[inline]
    pub(crate) fn remove_key(&mut self, index: usize) {
        self.get_mut(index).key_count -= 1;
        if index != Self::DEFAULT && self[index].key_count == 0 {
            self.remove_record(index);
        }
    }

    fn remove_record(&mut self, index: usize) {
        let record = self.records.remove(index);
        let hash = self.hasher.hash_one(record.algorithm.to_limit());
        if let Ok(entry) = self.shared.find_entry(hash, |&(_, other)| other == index) {
            entry.remove();
        }
        self.garbage.push(record);
    }

    /// Puts every record of the default limit under `new`. Returns the replaced records by index.
    pub(crate) fn replace_default(
        &mut self,
        new: &AnyAlgorithm,
        now: Nanos,
    ) -> Result<Vec<(usize, LimitRecord)>, ConfigError> {
        let is_default = |record: &LimitRecord| record.source == LimitSource::Default;
        let defaults = self.records.iter().filter(|(_, record)| is_default(record));
        let mut swapped = defaults
            .map(|(index, old)| Ok((index, old.migrate(new.clone(), old.source, now)?)))
            .collect::<Result<Vec<_>, ConfigError>>()?;
        for (index, record) in &mut swapped {
            std::mem::swap(self.get_mut(*index), record);
        }
        // A limit that was requested may now be the default.
        for (_, record) in &mut self.records {
            record.requested = None;
        }
        Ok(swapped)
    }

    pub(crate) fn replenish(&mut self) {
        self.replenish_count += 1;
        for (_, record) in &mut self.records {
            record.algorithm.replenish(1);
        }
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, index: usize) -> &mut LimitRecord {
        &mut self.records[index]
    }

    pub(crate) fn shrink_to_fit(&mut self) {
        self.records.shrink_to_fit();
        self.shared.shrink_to_fit(|&(hash, _)| hash);
    }
}

impl Index<usize> for Limits {
    type Output = LimitRecord;

    #[inline]
    fn index(&self, index: usize) -> &LimitRecord {
        &self.records[index]
    }
}
