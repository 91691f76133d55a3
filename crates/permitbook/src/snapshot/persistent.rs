//! One limiter that is kept in a file.

use std::ops::Deref;
use std::sync::Arc;

use super::{
    Autosave, PersistOptions, SOLE_SECTION, Snapshot, SnapshotError, SnapshotSet, StateFile,
};

/// A [`Limiter`](crate::Limiter) or [`Keyed`](crate::Keyed) that is saved to a file, from a
/// builder's `persist`. It dereferences to the limiter, and clones share it.
///
/// Dropping the last clone is a [`shutdown`](Self::shutdown). A process that ends without running
/// destructors, as by a signal or `process::exit`, loses what was used since the last save.
#[derive(Debug, Clone)]
pub struct Persistent<L>(Arc<Shared<L>>);

#[derive(Debug)]
struct Shared<L> {
    limiter: L,
    close: fn(&L),
    autosave: Autosave,
}

impl<L: Clone + Send + 'static> Persistent<L> {
    pub(crate) fn open(
        options: PersistOptions,
        build: impl FnOnce(Option<&Snapshot>) -> Result<L, SnapshotError>,
        take_snapshot: fn(&L) -> Result<Snapshot, SnapshotError>,
        close: fn(&L),
    ) -> Result<Self, SnapshotError> {
        let file = StateFile::open(options)?;
        let limiter = (file.snapshots().check_sole_section())
            .and_then(|()| build(file.snapshots().get(SOLE_SECTION)))
            .map_err(|error| error.with_path(file.path()))?;
        let saved = limiter.clone();
        let autosave = file.start_saving(move || {
            let mut snapshots = SnapshotSet::new();
            snapshots.insert(SOLE_SECTION, take_snapshot(&saved)?);
            Ok(snapshots)
        })?;
        Ok(Self(Arc::new(Shared {
            limiter,
            close,
            autosave,
        })))
    }
}

impl<L> Persistent<L> {
    /// Saves now, and blocks until the state is on disk.
    ///
    /// # Errors
    /// As for [`Autosave::save`].
    pub fn save(&self) -> Result<(), SnapshotError> {
        self.0.autosave.save()
    }

    /// Closes the limiter, so that no later grant goes uncounted. Then it saves for the last time,
    /// and unlocks the file.
    ///
    /// # Errors
    /// As for [`Autosave::shutdown`].
    pub fn shutdown(&self) -> Result<(), SnapshotError> {
        (self.0.close)(&self.0.limiter);
        self.0.autosave.shutdown()
    }
}

impl<L> Deref for Persistent<L> {
    type Target = L;

    #[inline]
    fn deref(&self) -> &L {
        &self.0.limiter
    }
}

/// The drop of `autosave` follows, and saves.
impl<L> Drop for Shared<L> {
    fn drop(&mut self) {
        (self.close)(&self.limiter);
    }
}
