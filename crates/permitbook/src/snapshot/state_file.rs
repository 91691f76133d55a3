//! A file of snapshots that one process has locked: reading it, and replacing it atomically.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use permitbook_core::ConfigError;

use super::{Autosave, SnapshotError, SnapshotErrorKind, SnapshotSet};

const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(10);

pub(super) type ErrorHandler = Arc<dyn Fn(&SnapshotError) + Send + Sync>;

/// Where and how often to save. Any path converts into one with the defaults.
#[derive(Clone)]
#[must_use]
pub struct PersistOptions {
    path: PathBuf,
    pub(super) interval: Duration,
    lock_timeout: Duration,
    pub(super) on_error: ErrorHandler,
}

impl PersistOptions {
    /// Saves to `path`, whose directory must exist. Beside it, `.lock` and `.tmp` are appended to
    /// its name for two more files.
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self {
            path: path.as_ref().to_owned(),
            interval: Duration::from_secs(5),
            lock_timeout: Duration::from_secs(10),
            on_error: Arc::new(|error| eprintln!("permitbook: {error}")),
        }
    }

    /// Starts a save every `interval` of real time. A crash loses at most that, and the time that
    /// one save takes. The default is 5 seconds.
    pub fn interval(self, interval: Duration) -> Self {
        Self { interval, ..self }
    }

    /// Waits this long for another process to unlock the file, and then fails as `Locked`.
    /// `Duration::MAX` waits for ever. The default is 10 seconds.
    pub fn lock_timeout(self, lock_timeout: Duration) -> Self {
        Self {
            lock_timeout,
            ..self
        }
    }

    /// Calls `handler` when a save fails in the background or in a drop. The default writes the
    /// error to standard error.
    pub fn on_error(self, handler: impl Fn(&SnapshotError) + Send + Sync + 'static) -> Self {
        let on_error = Arc::new(handler);
        Self { on_error, ..self }
    }
}

impl<P: AsRef<Path>> From<P> for PersistOptions {
    fn from(path: P) -> Self {
        Self::new(path)
    }
}

impl fmt::Debug for PersistOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PersistOptions")
            .field("path", &self.path)
            .field("interval", &self.interval)
            .field("lock_timeout", &self.lock_timeout)
            .finish_non_exhaustive()
    }
}

/// A locked file with the state of any number of limiters, each in a named section.
///
/// Restore the limiters from [`snapshots`](Self::snapshots), and then call
/// [`start_saving`](Self::start_saving). For one limiter, its builder's `persist` does all that.
#[derive(Debug)]
pub struct StateFile {
    pub(super) options: PersistOptions,
    snapshots: SnapshotSet,
    /// Another file, because each save replaces the state file. It is never deleted, since two
    /// processes could then lock different files of that name.
    _lock: File,
}

impl StateFile {
    /// Locks the file, and reads it if it exists. `options` is a path, or [`PersistOptions`].
    ///
    /// # Errors
    /// If an option is invalid, or the file stays locked, cannot be read or is corrupt. It is then
    /// unchanged.
    pub fn open(options: impl Into<PersistOptions>) -> Result<Self, SnapshotError> {
        let options = options.into();
        let path = options.path.clone();
        Self::lock_and_read(options).map_err(|error| error.with_path(&path))
    }

    /// The file's absolute path.
    pub fn path(&self) -> &Path {
        &self.options.path
    }

    /// The sections that the file had. There are none if it did not exist.
    pub fn snapshots(&self) -> &SnapshotSet {
        &self.snapshots
    }

    /// Saves the result of `take_snapshots` now, at each interval on a new thread, and when the
    /// [`Autosave`] is dropped. Each save replaces all the sections.
    ///
    /// # Errors
    /// If the first save fails, or the thread cannot be started.
    pub fn start_saving(
        mut self,
        take_snapshots: impl FnMut() -> Result<SnapshotSet, SnapshotError> + Send + 'static,
    ) -> Result<Autosave, SnapshotError> {
        self.snapshots = SnapshotSet::new();
        Autosave::start(self, Box::new(take_snapshots))
    }

    fn lock_and_read(mut options: PersistOptions) -> Result<Self, SnapshotError> {
        if options.interval.is_zero() {
            return Err(ConfigError::new("interval", "must be more than zero").into());
        }
        if options.path.file_name().is_none() || options.path.is_dir() {
            return Err(ConfigError::new("path", "must name a file").into());
        }
        options.path = resolve_path(&options.path)
            .map_err(|error| SnapshotError::from_io("resolve the path", &error))?;
        let lock = acquire_lock(&options)?;
        let snapshots = match fs::read(&options.path) {
            Ok(bytes) => SnapshotSet::from_bytes(&bytes)?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => SnapshotSet::new(),
            Err(error) => return Err(SnapshotError::from_io("read it", &error)),
        };
        Ok(Self {
            options,
            snapshots,
            _lock: lock,
        })
    }

    /// Replaces the file, so that a crash at any point leaves the old contents or the new ones.
    ///
    /// The lock makes a fixed temporary name safe, so crashes leave at most one such file.
    pub(super) fn write(&self, bytes: &[u8]) -> io::Result<()> {
        let (path, temporary_path) = (self.path(), self.path().with_added_extension("tmp"));
        let _ = fs::remove_file(&temporary_path);
        let mut options = OpenOptions::new();
        // Keys may be secrets.
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let mut file = options.write(true).create_new(true).open(&temporary_path)?;
        if let Ok(metadata) = fs::metadata(path) {
            file.set_permissions(metadata.permissions())?;
        }
        file.write_all(bytes)?;
        file.sync_all()?;
        drop(file);
        fs::rename(&temporary_path, path)?;
        match path.parent() {
            Some(directory) if cfg!(unix) => File::open(directory)?.sync_all(),
            _ => Ok(()),
        }
    }
}

/// Returns the absolute path of the file itself, even if it is the missing target of a symbolic
/// link. Renaming onto a link would replace the link.
fn resolve_path(path: &Path) -> io::Result<PathBuf> {
    match (fs::canonicalize(path), fs::read_link(path)) {
        (Err(error), _) if error.kind() != io::ErrorKind::NotFound => Err(error),
        (Err(_), Ok(target)) => resolve_path(&path.with_file_name("").join(target)),
        (Err(_), Err(_)) => std::path::absolute(path),
        (resolved, _) => resolved,
    }
}

fn acquire_lock(options: &PersistOptions) -> Result<File, SnapshotError> {
    let path = options.path.with_added_extension("lock");
    let to_error = |error| SnapshotError::from_io(&format!("lock {}", path.display()), &error);
    let file = OpenOptions::new()
        .append(true)
        .read(true)
        .create(true)
        .open(&path);
    let file = file.map_err(to_error)?;
    let start = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(to_error(error)),
            Err(TryLockError::WouldBlock) if start.elapsed() < options.lock_timeout => {
                thread::sleep(LOCK_RETRY_INTERVAL);
            }
            Err(TryLockError::WouldBlock) => {
                let message = format!(
                    "another process or limiter still has it locked after `lock_timeout` ({:?})",
                    options.lock_timeout
                );
                return Err(SnapshotError::new(SnapshotErrorKind::Locked, message));
            }
        }
    }
}
