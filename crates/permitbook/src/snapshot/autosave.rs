//! The thread that saves a state file. It makes every save but the first, so none overlap.

use std::fmt;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use super::state_file::ErrorHandler;
use super::{SnapshotError, SnapshotErrorKind, SnapshotSet, StateFile};
use crate::sync::catch_panic;

type SaveResult = Result<(), SnapshotError>;
type SnapshotFunction = Box<dyn FnMut() -> Result<SnapshotSet, SnapshotError> + Send>;

/// Saves a [`StateFile`] in the background. Dropping it is a [`shutdown`](Self::shutdown), whose
/// error goes to [`on_error`](crate::PersistOptions::on_error).
#[must_use = "dropping it stops saving, and unlocks the file"]
pub struct Autosave {
    path: PathBuf,
    on_error: ErrorHandler,
    /// `None` after the shutdown.
    worker: Mutex<Option<Worker>>,
}

struct Worker {
    /// Each message requests a save. Disconnecting requests the last one.
    requests: Sender<Sender<SaveResult>>,
    thread: JoinHandle<SaveResult>,
}

impl Autosave {
    pub(super) fn start(
        file: StateFile,
        take_snapshots: SnapshotFunction,
    ) -> Result<Self, SnapshotError> {
        let (path, on_error) = (file.path().to_owned(), file.options.on_error.clone());
        let mut saver = Saver {
            file,
            take_snapshots,
        };
        saver.save()?;
        let (requests, receiver) = mpsc::channel();
        let thread = thread::Builder::new()
            .name("permitbook-save".into())
            .spawn(move || saver.run(&receiver))
            .map_err(|error| SnapshotError::from_io("start a thread", &error).with_path(&path))?;
        Ok(Self {
            path,
            on_error,
            worker: Mutex::new(Some(Worker { requests, thread })),
        })
    }

    /// Saves now, and blocks until the state is on disk.
    ///
    /// # Errors
    /// If the state cannot be encoded or written, or `Closed` after a shutdown.
    pub fn save(&self) -> Result<(), SnapshotError> {
        let (sender, receiver) = mpsc::channel();
        let worker = self.lock_worker();
        let is_sent = (worker.as_ref()).is_some_and(|worker| worker.requests.send(sender).is_ok());
        drop(worker);
        let result = is_sent.then(|| receiver.recv().ok()).flatten();
        result.unwrap_or_else(|| Err(self.build_closed_error()))
    }

    /// Saves for the last time, and unlocks the file. A second call does nothing.
    ///
    /// # Errors
    /// If the state cannot be encoded or written. The file then has the previous save.
    pub fn shutdown(&self) -> Result<(), SnapshotError> {
        let mut worker = self.lock_worker();
        let Some(Worker { requests, thread }) = worker.take() else {
            return Ok(());
        };
        drop(requests);
        // The snapshot function or the error handler can drop this value's owner.
        if thread.thread().id() == thread::current().id() {
            return Ok(());
        }
        (thread.join()).unwrap_or_else(|_| Err(self.build_closed_error()))
    }

    fn lock_worker(&self) -> MutexGuard<'_, Option<Worker>> {
        self.worker.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn build_closed_error(&self) -> SnapshotError {
        SnapshotError::new(SnapshotErrorKind::Closed, "saving has stopped").with_path(&self.path)
    }
}

impl Drop for Autosave {
    fn drop(&mut self) {
        if let Err(error) = self.shutdown() {
            catch_panic(|| (self.on_error)(&error));
        }
    }
}

impl fmt::Debug for Autosave {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Autosave")
            .field("path", &self.path)
            .finish_non_exhaustive()
    }
}

struct Saver {
    file: StateFile,
    take_snapshots: SnapshotFunction,
}

impl Saver {
    fn run(mut self, requests: &Receiver<Sender<SaveResult>>) -> SaveResult {
        let mut last_start = Instant::now();
        loop {
            let timeout = (self.file.options.interval).saturating_sub(last_start.elapsed());
            let request = requests.recv_timeout(timeout);
            last_start = Instant::now();
            match (request, self.save()) {
                (Ok(reply), result) => drop(reply.send(result)),
                (Err(RecvTimeoutError::Disconnected), result) => return result,
                (Err(RecvTimeoutError::Timeout), Ok(())) => {}
                (Err(RecvTimeoutError::Timeout), Err(error)) => {
                    catch_panic(|| (self.file.options.on_error)(&error));
                }
            }
        }
    }

    fn save(&mut self) -> SaveResult {
        let snapshots = catch_panic(&mut self.take_snapshots).unwrap_or_else(|| {
            let message = "taking a snapshot panicked";
            Err(SnapshotError::new(SnapshotErrorKind::Unsupported, message))
        });
        let write = |snapshots: SnapshotSet| {
            let result = self.file.write(&snapshots.to_bytes());
            result.map_err(|error| SnapshotError::from_io("write it", &error))
        };
        (snapshots.and_then(write)).map_err(|error| error.with_path(self.file.path()))
    }
}
