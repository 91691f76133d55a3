//! Builds a `Keyed` from a snapshot.
//!
//! Each key is stored under its saved limit, and then changes to its current one by the code that
//! changes limits at run time.

use permitbook_core::time::Nanos;
use permitbook_core::{Accounting, AnyAlgorithm};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::key::{Key, ResolvedTier};
use super::key_space::KeySpace;
use super::save::SOURCES;
use super::table::Table;
use super::{Keyed, KeyedBuilder, replace_key_limit};
use crate::shard::{LimitRecord, LimitSource, Limits};
use crate::snapshot::{
    Entry, PersistOptions, Persistent, SavedLimit, Snapshot, SnapshotError, SnapshotErrorKind,
    Usage,
};

impl<K: Key + DeserializeOwned> KeyedBuilder<K> {
    /// Builds the keyed limiter with the state in `snapshot`, as if it had been running since then.
    ///
    /// If the default limit or a key's tier differs from the saved one, it replaces that as
    /// [`set_limit_reversibly`](Keyed::set_limit_reversibly) would. If only one of the two is a
    /// concurrency limit, only the key's pause is restored.
    ///
    /// # Errors
    /// If a setting is invalid, the limit is a custom one, `snapshot` is not that of a `Keyed<K>`,
    /// or it has more than `max_keys` keys that have not expired.
    pub fn restore(mut self, snapshot: &Snapshot) -> Result<Keyed<K>, SnapshotError> {
        let (header, limit) = (&snapshot.header, self.config.limit.clone());
        header.check(true)?;
        SavedLimit::check_supported(&limit)?;
        (self.config.clock).continue_from(header.time, header.unix_time);
        let keyed = self.build()?;
        let space = &*keyed.space;
        space.algorithms.record_wall_time(header.unix_time);

        let decode = |saved| decode_record(space, saved, header.time);
        let records = (header.limits.iter().map(decode)).collect::<Result<Vec<_>, _>>()?;
        if records[0].source != LimitSource::Default {
            return Err(SnapshotError::corrupt("its first limit is not the default"));
        }
        let default = space.algorithms.create_algorithm(&limit)?;
        let mut loader = Loader {
            is_default_compatible: records[0].algorithm.accounting() == default.accounting(),
            space,
            default,
            records,
            saved_at: header.time,
            now: space.now().max(header.time),
        };
        for shard in &space.shards {
            let mut guard = shard.lock();
            guard.shared().advance(loader.now);
            guard.shared().set_paused_until(header.paused_until);
            if loader.is_default_compatible {
                let mut states = guard.states_as::<Table<K>>();
                let limits = states.table().limits_mut();
                *limits.get_mut(Limits::DEFAULT) = loader.records[0].clone();
                limits.replenish_count = header.replenish_count;
            }
        }
        let mut unread = &snapshot.entries[..];
        while !unread.is_empty() {
            loader.load_entry(Entry::read_from(&mut unread)?)?;
        }
        keyed.set_limit_reversibly(limit)?;
        Ok(keyed)
    }

    /// Builds the keyed limiter with the state in a file, if that exists, and saves it there every
    /// 5 seconds and when it is dropped. `options` is a path, or [`PersistOptions`].
    ///
    /// # Errors
    /// As for [`StateFile::open`](crate::StateFile::open) and [`restore`](Self::restore), or if the
    /// first save fails.
    pub fn persist(
        self,
        options: impl Into<PersistOptions>,
    ) -> Result<Persistent<Keyed<K>>, SnapshotError>
    where
        K: Serialize,
    {
        let build = |snapshot: Option<&Snapshot>| match snapshot {
            Some(snapshot) => self.restore(snapshot),
            None => Ok(self.build()?),
        };
        Persistent::open(options.into(), build, Keyed::snapshot, Keyed::close)
    }
}

fn decode_record<K>(
    space: &KeySpace<K>,
    saved: &SavedLimit,
    saved_at: Nanos,
) -> Result<LimitRecord, SnapshotError> {
    let source = SOURCES.get(usize::from(saved.source));
    let source = source.ok_or_else(|| SnapshotError::corrupt("a limit's source is unknown"))?;
    let mut record = LimitRecord::new(saved.to_algorithm(&space.algorithms)?, *source, 0);
    let decode = |usage: &Usage| usage.clone().into_state(&record.algorithm, saved_at);
    record.initial_state = saved.initial_usage.as_ref().map(decode).transpose()?;
    Ok(record)
}

struct Loader<'a, K> {
    space: &'a KeySpace<K>,
    /// The builder's limit.
    default: AnyAlgorithm,
    /// Whether the saved default can change to `default`. The tables then have the saved one.
    is_default_compatible: bool,
    records: Vec<LimitRecord>,
    saved_at: Nanos,
    now: Nanos,
}

impl<K: Key + DeserializeOwned> Loader<'_, K> {
    /// Stores the key of `entry`, or replaces the state of its previous entry.
    fn load_entry(&mut self, entry: Entry<'_>) -> Result<(), SnapshotError> {
        let key: K = postcard::from_bytes_exact(entry.key).map_err(|error| {
            let message = format!(
                "a saved key is not a `{}`: {error}",
                std::any::type_name::<K>()
            );
            SnapshotError::new(SnapshotErrorKind::Mismatch, message)
        })?;
        let record = self.records.get_mut(entry.limit_index);
        let record = record.ok_or_else(|| SnapshotError::corrupt("a key's limit is missing"))?;
        let mut usage = entry.usage.into_state(&record.algorithm, self.saved_at)?;
        let is_paused = entry.paused_until > self.now;
        let (shard, hash) = self.space.find_shard(&key);
        let is_stored = || Table::<K>::of(&mut shard.lock()).find(&key, hash).is_some();
        if !is_paused && record.has_expired(&mut usage, self.now) && !is_stored() {
            return Ok(());
        }
        let mut record = record.clone();
        let mut change = self.find_new_limit(&key, &record);
        let is_incompatible = |(new, _): &mut (AnyAlgorithm, _)| {
            let accounting = record.algorithm.accounting();
            accounting != Accounting::Unlimited && accounting != new.accounting()
        };
        if let Some((algorithm, source)) = change.take_if(is_incompatible) {
            if !is_paused {
                return Ok(());
            }
            record = LimitRecord::new(algorithm, source, 0);
            usage = record.create_state(self.now);
        }

        let mut guard = shard.lock();
        guard.clock_reading = Some(self.now);
        let mut states = guard.states_as::<Table<K>>();
        let (table, _) = states.table_and_shared();
        let slot = match table.find_and_pin(&key, hash) {
            Some(slot) => {
                table.add_earlier_usage(slot, self.now);
                slot
            }
            None => (table.insert_and_pin((&key, hash), None, 0, self.now)).map_err(|_| {
                let max_keys = self.space.key_count();
                let message = format!("the snapshot has more keys than `max_keys` ({max_keys})");
                SnapshotError::new(SnapshotErrorKind::Mismatch, message)
            })?,
        };
        table.replace_state(slot, record, usage);
        if is_paused {
            guard.update(slot, |state| state.pause_until(entry.paused_until));
        }
        if let Some((algorithm, source)) = change {
            replace_key_limit::<K>(&mut guard, slot, algorithm, source)?;
        }
        guard.unpin(slot);
        Ok(())
    }

    /// Returns the limit that `key` has to change to from its `saved` one, unless the change of the
    /// default covers that.
    fn find_new_limit(&self, key: &K, saved: &LimitRecord) -> Option<(AnyAlgorithm, LimitSource)> {
        let is_own = matches!(saved.source, LimitSource::Request | LimitSource::Override);
        let is_like_default = saved.algorithm.accounting() == self.default.accounting();
        if is_own && (self.is_default_compatible || is_like_default) {
            return None;
        }
        match self.space.resolve_tier(key) {
            ResolvedTier::Default if saved.source == LimitSource::Default && is_like_default => {
                None
            }
            ResolvedTier::Limit(algorithm, source) => Some((algorithm, source)),
            ResolvedTier::Exempt => Some((AnyAlgorithm::unlimited(), LimitSource::Tier)),
            // A key whose tier has become invalid keeps its limit until it is evicted.
            ResolvedTier::Invalid if saved.source != LimitSource::Default || is_like_default => {
                None
            }
            ResolvedTier::Default | ResolvedTier::Invalid => {
                Some((self.default.clone(), LimitSource::Default))
            }
        }
    }
}
