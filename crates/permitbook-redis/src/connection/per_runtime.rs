//! A separate value for each tokio runtime.
//!
//! A socket, timer or task makes progress only while the runtime that created it runs. If runtimes
//! shared a connection, an idle one would stall the calls of all the others.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use tokio::runtime::{Handle, Id};
use tokio::sync::oneshot;

use crate::{Error, lock};

/// Dropping an entry's sender ends the task that holds its [`RemoveOnDrop`].
type Entries<T> = Mutex<HashMap<Id, (Arc<T>, oneshot::Sender<()>)>>;

pub(super) struct PerRuntime<T>(Arc<Entries<T>>);

impl<T: Send + Sync + 'static> PerRuntime<T> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    /// Returns the current runtime's value, which is removed when that runtime shuts down.
    pub fn get_or_create(&self, create_value: impl FnOnce() -> T) -> Result<Arc<T>, Error> {
        let runtime = Handle::try_current().map_err(|_| Error::no_runtime())?;
        let id = runtime.id();
        let mut entries = lock(&self.0);
        if let Some((value, _)) = entries.get(&id) {
            return Ok(value.clone());
        }
        let value = Arc::new(create_value());
        let (sender, receiver) = oneshot::channel();
        entries.insert(id, (value.clone(), sender));
        // Unlock before `spawn`: a runtime that is shutting down drops the guard inside that call.
        drop(entries);
        let guard = RemoveOnDrop {
            entries: Arc::downgrade(&self.0),
            id,
        };
        runtime.spawn(async move {
            let _ = receiver.await;
            drop(guard);
        });
        Ok(value)
    }
}

struct RemoveOnDrop<T> {
    entries: Weak<Entries<T>>,
    id: Id,
}

impl<T> Drop for RemoveOnDrop<T> {
    fn drop(&mut self) {
        if let Some(entries) = self.entries.upgrade() {
            // The value is dropped after the lock is released.
            let _removed = lock(&entries).remove(&self.id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_dropped_with_its_runtime() {
        let values = PerRuntime::new();
        let runtime = tokio::runtime::Builder::new_current_thread()
            .build()
            .unwrap();
        let value = runtime.block_on(async { values.get_or_create(|| ()).unwrap() });
        assert_eq!(Arc::strong_count(&value), 2);
        drop(runtime);
        assert_eq!(Arc::strong_count(&value), 1);
    }
}
