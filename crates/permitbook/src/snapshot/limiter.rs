//! Saves and restores a `Limiter`.

use super::{
    Entry, Header, PersistOptions, Persistent, SavedLimit, Snapshot, SnapshotError, Usage,
};
use crate::clock::AlgorithmFactory;
use crate::limiter::{Limiter, LimiterBuilder};
use crate::shard::Slot;

impl Limiter {
    /// Copies the usage, the lock-out and the pause. Holds count as charged. Leases of a
    /// concurrency limit, waiters and [`stats`](Self::stats) are left out.
    ///
    /// # Errors
    /// `Unsupported`, if the limit is a custom one.
    pub fn snapshot(&self) -> Result<Snapshot, SnapshotError> {
        let mut guard = self.shard.lock();
        let now = guard.read_clock();
        let (algorithm, usage) = guard.update(Slot::OWN, |state| {
            (state.algorithm().clone(), state.copy_usage())
        });
        let paused_until = guard.shared().paused_until();
        drop(guard);

        let mut entries = Vec::new();
        let entry = Entry {
            key: &[],
            limit_index: 0,
            paused_until: 0,
            usage: Usage::new(&usage),
        };
        entry.write_to(&mut entries);
        let header = Header {
            paused_until,
            ..Header::new(&self.shard.time, now, vec![SavedLimit::new(&algorithm)?])?
        };
        Ok(Snapshot { header, entries })
    }
}

impl LimiterBuilder {
    /// Builds the limiter with the state in `snapshot`, as if it had been running since then.
    ///
    /// If this builder's limit differs from the saved one, it replaces that as
    /// [`set_limit`](Limiter::set_limit) would. If only one of the two is a concurrency limit, only
    /// the pause is restored.
    ///
    /// # Errors
    /// If a setting is invalid, the limit is a custom one, or `snapshot` is not that of a `Limiter`.
    pub fn restore(mut self, snapshot: &Snapshot) -> Result<Limiter, SnapshotError> {
        let (header, limit) = (&snapshot.header, self.config.limit.clone());
        header.check(false)?;
        SavedLimit::check_supported(&limit)?;
        (self.config.clock).continue_from(header.time, header.unix_time);
        let limiter = self.build()?;

        let algorithms = AlgorithmFactory::new(&limiter.shard.time);
        let saved = header.limits[0].to_algorithm(&algorithms)?;
        let entry = Entry::read_from(&mut &snapshot.entries[..])?;
        let usage = entry.usage.into_state(&saved, header.time)?;
        let mut guard = limiter.shard.lock();
        guard.shared().advance(header.time);
        guard.shared().set_paused_until(header.paused_until);
        let is_compatible = saved.accounting() == guard.states().own.algorithm().accounting();
        if is_compatible {
            guard.states().own.restore(saved, usage);
        }
        drop(guard);
        limiter.set_limit(limit)?;
        Ok(limiter)
    }

    /// Builds the limiter with the state in a file, if that exists, and saves it there every
    /// 5 seconds and when it is dropped. `options` is a path, or [`PersistOptions`].
    ///
    /// # Errors
    /// As for [`StateFile::open`](crate::StateFile::open) and [`restore`](Self::restore), or if the
    /// first save fails.
    pub fn persist(
        self,
        options: impl Into<PersistOptions>,
    ) -> Result<Persistent<Limiter>, SnapshotError> {
        let build = |snapshot: Option<&Snapshot>| match snapshot {
            Some(snapshot) => self.restore(snapshot),
            None => Ok(self.build()?),
        };
        Persistent::open(options.into(), build, Limiter::snapshot, Limiter::close)
    }
}

impl<'a> From<&'a Persistent<Limiter>> for crate::Link<'a, '_> {
    #[inline]
    fn from(limiter: &'a Persistent<Limiter>) -> Self {
        Self::from(&**limiter)
    }
}
