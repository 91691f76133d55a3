//! Keeps the local counts in a state file.

use std::sync::{Arc, Mutex, PoisonError};

use arc_swap::ArcSwap;
use permitbook::{Autosave, ConfigError, PersistOptions, SnapshotError, StateFile};

use crate::local_store::LocalStore;

fn to_config_error(error: SnapshotError) -> ConfigError {
    ConfigError::new("persist", error.to_string())
}

/// Locks the state file, and lets `store` restore its counters from it.
pub(crate) fn open_state_file(
    options: PersistOptions,
    store: &mut LocalStore,
) -> Result<StateFile, ConfigError> {
    let file = StateFile::open(options).map_err(to_config_error)?;
    store.load_sections(file.snapshots().clone());
    Ok(file)
}

/// Saves the current local store at intervals, and when it is stopped or dropped.
pub(crate) struct Persistence {
    /// The saving thread has its own reference, because its last save follows the drop of the rules.
    store: Arc<ArcSwap<LocalStore>>,
    autosave: Mutex<Option<Autosave>>,
}

impl Persistence {
    pub(crate) fn start(file: StateFile, store: &LocalStore) -> Result<Self, ConfigError> {
        let store = Arc::new(ArcSwap::from_pointee(store.clone()));
        let saved_store = store.clone();
        let autosave = file.start_saving(move || saved_store.load_full().take_snapshots());
        let autosave = Mutex::new(Some(autosave.map_err(to_config_error)?));
        Ok(Self { store, autosave })
    }

    pub(crate) fn set_store(&self, store: &LocalStore) {
        self.store.store(Arc::new(store.clone()));
    }

    /// Saves for the last time, and unlocks the file.
    pub(crate) fn stop(&self) {
        let autosave = (self.autosave.lock().unwrap_or_else(PoisonError::into_inner)).take();
        drop(autosave);
    }
}
