//! Saves a limiter's state, and restores it in another process.
//!
//! A restored limiter continues the saved one's time, plus the wall time that has passed. So every
//! timestamp keeps its meaning, and windows keep their alignment. `docs/snapshot-format.md` gives
//! the encoding.

mod autosave;
mod error;
mod format;
mod limiter;
mod persistent;
mod state_file;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

pub use self::autosave::Autosave;
pub use self::error::{SnapshotError, SnapshotErrorKind};
pub(crate) use self::format::{Entry, Header, SavedLimit, Usage};
pub use self::persistent::Persistent;
pub use self::state_file::{PersistOptions, StateFile};

/// The name of the section in a file that has only one limiter.
const SOLE_SECTION: &str = "default";

/// The state of one [`Limiter`](crate::Limiter) or [`Keyed`](crate::Keyed): its usage, lock-outs,
/// pauses and per-key limits.
///
/// ```
/// use permitbook::{Limiter, Snapshot};
///
/// let limiter = Limiter::new("100/day".parse()?)?;
/// limiter.try_consume(60)?;
/// let bytes = limiter.snapshot()?.to_bytes();
///
/// let restored = Limiter::builder("100/day".parse()?).restore(&Snapshot::from_bytes(&bytes)?)?;
/// assert_eq!(restored.quota().remaining, 40);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Snapshot {
    pub(crate) header: Header,
    /// The encoding of each [`Entry`], one after another.
    pub(crate) entries: Vec<u8>,
}

impl Snapshot {
    /// Encodes it as a [`SnapshotSet`] with one section, named `default`.
    pub fn to_bytes(&self) -> Vec<u8> {
        format::encode_file([(SOLE_SECTION, self)].into_iter())
    }

    /// Decodes the result of [`to_bytes`](Self::to_bytes), or a file that `persist` has written.
    ///
    /// # Errors
    /// As for [`SnapshotSet::from_bytes`], or `Mismatch` if there are other sections.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, SnapshotError> {
        let mut set = SnapshotSet::from_bytes(bytes)?;
        set.check_sole_section()?;
        let missing = || SnapshotError::new(SnapshotErrorKind::Mismatch, "there is no section");
        set.remove(SOLE_SECTION).ok_or_else(missing)
    }

    /// The wall time at which it was taken, since the Unix epoch.
    pub fn unix_time(&self) -> Duration {
        Duration::from_nanos(self.header.unix_time)
    }
}

/// Keys are left out, since they may be secrets.
impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Snapshot")
            .field("unix_time", &self.unix_time())
            .finish_non_exhaustive()
    }
}

/// The [`Snapshot`]s of several limiters, as the named sections of one file.
#[derive(Debug, Clone, Default)]
pub struct SnapshotSet(BTreeMap<String, Snapshot>);

impl SnapshotSet {
    /// Creates a set with no sections.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a section, and returns the one that had the same `name`.
    pub fn insert(&mut self, name: impl Into<String>, snapshot: Snapshot) -> Option<Snapshot> {
        self.0.insert(name.into(), snapshot)
    }

    /// Returns the section that has this `name`.
    pub fn get(&self, name: &str) -> Option<&Snapshot> {
        self.0.get(name)
    }

    /// Removes and returns the section that has this `name`.
    pub fn remove(&mut self, name: &str) -> Option<Snapshot> {
        self.0.remove(name)
    }

    /// Returns the sections, in the order of their names.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Snapshot)> {
        (self.0.iter()).map(|(name, snapshot)| (name.as_str(), snapshot))
    }

    /// Encodes the set, with a format version and a checksum.
    pub fn to_bytes(&self) -> Vec<u8> {
        format::encode_file(self.iter())
    }

    /// Decodes the result of [`to_bytes`](Self::to_bytes).
    ///
    /// # Errors
    /// `Corrupt` or `UnsupportedVersion`.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, SnapshotError> {
        format::decode_file(bytes).map(Self)
    }

    fn check_sole_section(&self) -> Result<(), SnapshotError> {
        let Some(name) = self.0.keys().find(|name| *name != SOLE_SECTION) else {
            return Ok(());
        };
        let message = format!("expected the state of one limiter, but there is a section {name:?}");
        Err(SnapshotError::new(SnapshotErrorKind::Mismatch, message))
    }
}
