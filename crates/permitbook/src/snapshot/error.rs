//! The error of saving or restoring.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use permitbook_core::ConfigError;

/// Why a state could not be saved or restored. A file that causes one is left unchanged.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SnapshotError {
    kind: SnapshotErrorKind,
    message: String,
    path: Option<PathBuf>,
}

/// The category of a [`SnapshotError`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SnapshotErrorKind {
    /// The data is not a snapshot, or is damaged.
    Corrupt,
    /// The data has a format version that this release cannot read.
    UnsupportedVersion,
    /// The snapshot does not fit the limiter: it is of another type, has other keys or too many, or
    /// has a limit that this build cannot parse.
    Mismatch,
    /// The state cannot be encoded: it has a custom limit, or a key's `Serialize` failed.
    Unsupported,
    /// Another process or [`StateFile`](crate::StateFile) has the file locked.
    Locked,
    /// Saving has been shut down.
    Closed,
    /// A setting is invalid.
    Config,
    /// The operating system returned an error of this kind.
    Io(io::ErrorKind),
}

impl SnapshotError {
    pub(crate) fn new(kind: SnapshotErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            path: None,
        }
    }

    pub(crate) fn corrupt(cause: impl fmt::Display) -> Self {
        let message = format!("the snapshot is corrupt: {cause}");
        Self::new(SnapshotErrorKind::Corrupt, message)
    }

    pub(super) fn from_io(action: &str, error: &io::Error) -> Self {
        let message = format!("cannot {action}: {error}");
        Self::new(SnapshotErrorKind::Io(error.kind()), message)
    }

    pub(super) fn with_path(self, path: &Path) -> Self {
        let path = Some(path.to_owned());
        Self { path, ..self }
    }

    /// The category of the error.
    pub fn kind(&self) -> SnapshotErrorKind {
        self.kind
    }
}

impl From<ConfigError> for SnapshotError {
    fn from(error: ConfigError) -> Self {
        Self::new(SnapshotErrorKind::Config, error.to_string())
    }
}

impl fmt::Display for SnapshotError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(path) = &self.path else {
            return f.write_str(&self.message);
        };
        write!(f, "state file {}: {}", path.display(), self.message)?;
        if matches!(
            self.kind,
            SnapshotErrorKind::Corrupt | SnapshotErrorKind::Mismatch
        ) {
            f.write_str(". The file is unchanged; to start with no usage, move it away")?;
        }
        Ok(())
    }
}

impl Error for SnapshotError {}
