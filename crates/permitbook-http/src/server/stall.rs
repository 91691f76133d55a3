//! Checks a layer's requests for stalls.
//!
//! One timer sweeps all requests, and only while there are any. A timer for each would cost every
//! request two operations on the clock's shared queue.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use permitbook::{Clock, ConfigError, Timer};

use super::transfer::Transfer;

/// With two sweeps, which a remote store needs, this frees a permit within 10 s.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(8);
const MIN_TIMEOUT: Duration = Duration::from_millis(10);
const MAX_SWEEP_INTERVAL: Duration = Duration::from_millis(250);
const SHARD_COUNT: usize = 16;

pub(super) struct StallMonitor {
    timeout: Duration,
    shards: [Shard; SHARD_COUNT],
    is_sweep_scheduled: AtomicBool,
}

/// The requests of some threads, on cache lines of their own.
#[derive(Default)]
#[repr(align(128))]
struct Shard(Mutex<Vec<Weak<Transfer>>>);

impl Shard {
    fn lock(&self) -> MutexGuard<'_, Vec<Weak<Transfer>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl StallMonitor {
    pub(super) fn new(timeout: Option<Duration>) -> Result<Self, ConfigError> {
        let timeout = timeout.unwrap_or(DEFAULT_TIMEOUT);
        if timeout < MIN_TIMEOUT {
            let problem = format!(
                "{timeout:?} is below the minimum of {MIN_TIMEOUT:?}; Duration::MAX means no timeout"
            );
            return Err(ConfigError::new("stall_timeout", problem));
        }
        Ok(Self {
            timeout,
            shards: Default::default(),
            is_sweep_scheduled: AtomicBool::new(false),
        })
    }

    pub(super) fn register(self: &Arc<Self>, transfer: &Arc<Transfer>) {
        static THREAD_COUNT: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static SHARD_INDEX: usize = THREAD_COUNT.fetch_add(1, Relaxed) % SHARD_COUNT);

        if self.timeout == Duration::MAX || !transfer.is_enforced() {
            return;
        }
        let mut transfers = self.shards[SHARD_INDEX.with(|index| *index)].lock();
        if transfers.len() == transfers.capacity() {
            transfers.retain(|transfer| transfer.strong_count() > 0);
            // Leaves as many free entries as live ones, so that the scan is amortized.
            let live_count = transfers.len();
            transfers.reserve(live_count);
        }
        transfers.push(Arc::downgrade(transfer));
        drop(transfers);
        self.schedule_sweep(transfer.clock());
    }

    fn schedule_sweep(self: &Arc<Self>, clock: &dyn Clock) {
        if self.is_sweep_scheduled.load(Relaxed) || self.is_sweep_scheduled.swap(true, Relaxed) {
            return;
        }
        let interval = MAX_SWEEP_INTERVAL.min(self.timeout / 4);
        let Some(deadline) = clock.now().checked_add(interval) else {
            return;
        };
        let sweep = Arc::new(ScheduledSweep {
            monitor: self.clone(),
            timer: Mutex::default(),
        });
        let timer = clock.wake_at(deadline, Waker::from(sweep.clone()));
        *sweep.timer.lock().unwrap_or_else(PoisonError::into_inner) = timer;
    }

    fn sweep(self: &Arc<Self>) {
        // A `register` that locks a shard after this sweep has unlocked it sees this store, and
        // schedules the next sweep. One that locks it earlier is found below.
        self.is_sweep_scheduled.store(false, Relaxed);
        let mut open_transfer = None;
        for shard in &self.shards {
            let mut transfers = std::mem::take(&mut *shard.lock());
            transfers.retain(|transfer| {
                let transfer = transfer.upgrade().filter(|t| t.check_stall(self.timeout));
                let is_open = transfer.is_some();
                open_transfer = transfer.or(open_transfer.take());
                is_open
            });
            shard.lock().append(&mut transfers);
        }
        if let Some(transfer) = open_transfer {
            self.schedule_sweep(transfer.clock());
        }
    }
}

/// Its pending timer keeps it alive, and with it the monitor, for responses that outlive the layer.
struct ScheduledSweep {
    monitor: Arc<StallMonitor>,
    timer: Mutex<Timer>,
}

impl Wake for ScheduledSweep {
    fn wake(self: Arc<Self>) {
        self.monitor.sweep();
    }
}
