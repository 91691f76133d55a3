//! The threads that run the timers of [`SystemClock`](super::SystemClock).
//!
//! The worker thread sleeps until the next deadline and runs expired wakers one at a time, without
//! holding the lock. The watchdog thread sleeps until [`WATCHDOG_DELAY`] after the next deadline.
//! If it then finds an expired timer and the worker blocked in a waker, it spawns a new worker. The
//! replaced worker exits when its waker returns.
//!
//! While a waker runs, the watchdog's deadline is at most [`WATCHDOG_DELAY`] ahead, and the worker
//! reads the queue afterwards. A timer that is inserted meanwhile therefore notifies neither.
//!
//! All times are nanoseconds of [`read_system`].

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::Waker;
use std::time::Duration;
use std::{io, thread};

use super::monotonic::read_system;
use super::timer_queue::{TimerKey, TimerQueue};
use crate::sync::catch_panic;

/// The time after a timer's deadline at which the watchdog checks that it has fired.
const WATCHDOG_DELAY: u64 = 100_000_000;

/// The run time after which a waker counts as blocked, and the minimum interval between watchdog
/// checks. It distinguishes a blocked worker from one with a backlog of short wakers.
const BLOCKED_THRESHOLD: u64 = 10_000_000;

const SPAWN_TIMEOUT: Duration = Duration::from_secs(1);
const SPAWN_RETRY_INTERVAL: Duration = Duration::from_millis(10);

const NO_DEADLINE: u64 = u64::MAX;

/// The timers and threads of one process.
///
/// A forked child inherits its parent's service without the threads, and possibly with the mutex
/// locked. It never locks that service, and appends its own to the list formed by `next`.
pub(super) struct TimerService {
    /// Detects a fork through `pthread_atfork`. Comparing process IDs instead would add a system
    /// call, measured at 400 ns, to every insertion and cancellation.
    fork_guard: forkguard::Guard,
    next: OnceLock<Box<TimerService>>,
    /// A lower bound on every deadline in the queue, so a timer with an earlier deadline has fired.
    /// It only increases, under the lock. A stale value is still a lower bound, so `Relaxed`
    /// suffices.
    min_deadline: AtomicU64,
    state: Mutex<State>,
    worker_condvar: Condvar,
    watchdog_condvar: Condvar,
}

#[derive(Default)]
struct State {
    queue: TimerQueue<u64>,
    /// The number of workers spawned so far, which is also the ID of the current one.
    worker_id: u64,
    has_watchdog: bool,
    /// When the current worker started the waker that it is running, if any.
    waker_start_time: Option<u64>,
    /// When each thread next wakes. Cancellation does not postpone these, so repeatedly inserting
    /// and cancelling a timeout notifies each thread once per timeout, not once per insertion.
    worker_deadline: u64,
    watchdog_deadline: u64,
}

impl TimerService {
    fn new() -> Self {
        Self {
            fork_guard: forkguard::new(),
            next: OnceLock::new(),
            min_deadline: AtomicU64::new(0),
            state: Mutex::default(),
            worker_condvar: Condvar::new(),
            watchdog_condvar: Condvar::new(),
        }
    }

    pub(super) fn for_current_process() -> &'static Self {
        static FIRST: OnceLock<TimerService> = OnceLock::new();
        let mut service = FIRST.get_or_init(Self::new);
        while service.is_inherited() {
            service = service.next.get_or_init(|| Box::new(Self::new()));
        }
        service
    }

    /// Returns whether an ancestor of the current process created this service.
    fn is_inherited(&self) -> bool {
        // `detected_fork` resets the guard that it is called on.
        self.fork_guard.clone().detected_fork()
    }

    /// Queues `waker` to run at `deadline`. Panics if no worker can be spawned.
    pub(super) fn insert_timer(&'static self, deadline: u64, waker: Waker) -> TimerKey<u64> {
        let mut state = self.lock_and_start_threads();
        // `min_deadline` is not in the future, so this does not delay the timer.
        let deadline = deadline.max(self.min_deadline.load(Relaxed));
        let key = state.queue.insert(deadline, waker);
        if state.waker_start_time.is_some() {
            return key;
        }

        let check_time = deadline.saturating_add(WATCHDOG_DELAY);
        let should_notify_worker = deadline < state.worker_deadline;
        let should_notify_watchdog = check_time < state.watchdog_deadline;
        state.worker_deadline = state.worker_deadline.min(deadline);
        state.watchdog_deadline = state.watchdog_deadline.min(check_time);
        drop(state);
        if should_notify_worker {
            self.worker_condvar.notify_one();
        }
        if should_notify_watchdog {
            self.watchdog_condvar.notify_one();
        }
        key
    }

    /// Removes the timer, unless it has fired or was inherited from a parent process.
    pub(super) fn cancel_timer(&self, key: TimerKey<u64>) {
        let has_fired = key.deadline < self.min_deadline.load(Relaxed);
        if !has_fired && !self.is_inherited() {
            // The waker's destructor may cancel another timer, so it must run after the unlock.
            let waker = self.lock().queue.remove(key);
            drop(waker);
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn lock_and_start_threads(&'static self) -> MutexGuard<'static, State> {
        let mut state = self.lock();
        let mut first_failure_time = None;
        while state.worker_id == 0
            && let Err(error) = self.spawn_worker_locked(&mut state)
        {
            drop(state);
            let start_time = *first_failure_time.get_or_insert_with(read_system);
            assert!(
                Duration::from_nanos(read_system() - start_time) < SPAWN_TIMEOUT,
                "failed to spawn the permitbook timer thread within {SPAWN_TIMEOUT:?}: {error}"
            );
            thread::sleep(SPAWN_RETRY_INTERVAL);
            state = self.lock();
        }
        if !state.has_watchdog {
            // Timers work without a watchdog, so a failure is only retried by the next insertion.
            let builder = thread::Builder::new().name("permitbook-watchdog".into());
            state.has_watchdog = builder.spawn(|| self.run_watchdog()).is_ok();
        }
        state
    }

    /// Spawns a worker that replaces the current one. On failure, `state` is unchanged.
    fn spawn_worker_locked(&'static self, state: &mut State) -> io::Result<()> {
        let worker_id = state.worker_id + 1;
        let builder = thread::Builder::new().name("permitbook-timer".into());
        builder.spawn(move || self.run_worker(worker_id))?;
        state.worker_id = worker_id;
        state.waker_start_time = None;
        Ok(())
    }

    fn run_worker(&self, worker_id: u64) {
        let mut state = self.lock();
        while state.worker_id == worker_id {
            let now = read_system();
            let expired_waker = state.queue.pop_expired(now);
            let next_deadline = state.queue.next_deadline().unwrap_or(NO_DEADLINE);
            if let Some(waker) = expired_waker {
                self.min_deadline.store(next_deadline.min(now), Relaxed);
                state.waker_start_time = Some(now);
                drop(state);
                catch_panic(|| waker.wake());
                state = self.lock();
            } else {
                state.waker_start_time = None;
                if state.worker_deadline <= now || next_deadline < state.worker_deadline {
                    state.worker_deadline = next_deadline;
                }
                let deadline = state.worker_deadline;
                state = wait_until(&self.worker_condvar, state, deadline, now);
            }
        }
    }

    fn run_watchdog(&'static self) {
        let mut state = self.lock();
        loop {
            let now = read_system();
            if state.watchdog_deadline <= now {
                if state.is_worker_blocking_timers(now) {
                    // After a failure the timer is still expired, so the next check retries.
                    let _ = self.spawn_worker_locked(&mut state);
                }
                state.watchdog_deadline = state.compute_watchdog_deadline(now);
            }
            let deadline = state.watchdog_deadline;
            state = wait_until(&self.watchdog_condvar, state, deadline, now);
        }
    }
}

impl State {
    fn is_worker_blocking_timers(&self, now: u64) -> bool {
        let is_blocked = |start_time| now >= start_time + BLOCKED_THRESHOLD;
        self.waker_start_time.is_some_and(is_blocked)
            && self.queue.next_deadline().is_some_and(|next| next <= now)
    }

    fn compute_watchdog_deadline(&self, now: u64) -> u64 {
        let mut next_deadline = self.queue.next_deadline().unwrap_or(NO_DEADLINE);
        if self.waker_start_time.is_some() {
            // A timer can be inserted at any time during a waker without a notification.
            next_deadline = next_deadline.min(now);
        }
        let check_time = next_deadline.saturating_add(WATCHDOG_DELAY);
        check_time.max(now + BLOCKED_THRESHOLD)
    }
}

/// Waits until `condvar` is notified or `deadline`, which must be after `now`, is reached.
fn wait_until<'a>(
    condvar: &Condvar,
    state: MutexGuard<'a, State>,
    deadline: u64,
    now: u64,
) -> MutexGuard<'a, State> {
    if deadline == NO_DEADLINE {
        return condvar.wait(state).unwrap_or_else(PoisonError::into_inner);
    }
    let result = condvar.wait_timeout(state, Duration::from_nanos(deadline - now));
    result.unwrap_or_else(PoisonError::into_inner).0
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, mpsc};
    use std::task::Wake;

    use super::*;

    const TEST_TIMEOUT: Duration = Duration::from_secs(30);

    struct ChannelWaker(mpsc::Sender<()>);

    impl Wake for ChannelWaker {
        fn wake(self: Arc<Self>) {
            self.0.send(()).unwrap();
        }
    }

    fn create_waker() -> (Waker, mpsc::Receiver<()>) {
        let (sender, receiver) = mpsc::channel();
        (Arc::new(ChannelWaker(sender)).into(), receiver)
    }

    fn create_service() -> &'static TimerService {
        Box::leak(Box::new(TimerService::new()))
    }

    #[test]
    fn cancelling_fired_timer_does_not_lock() {
        let service = create_service();
        let (waker, receiver) = create_waker();
        let deadline = read_system();
        thread::sleep(Duration::from_millis(1));
        let key = service.insert_timer(deadline, waker);
        receiver.recv_timeout(TEST_TIMEOUT).unwrap();

        let _state = service.lock();
        let (waker, receiver) = create_waker();
        thread::spawn(move || {
            service.cancel_timer(key);
            waker.wake();
        });
        receiver.recv_timeout(TEST_TIMEOUT).unwrap();
    }

    #[test]
    fn timer_with_past_deadline_can_be_cancelled() {
        let service = create_service();
        service.min_deadline.store(1000, Relaxed);
        // Mark both threads as started, so that the timer cannot fire.
        service.lock().worker_id = 1;
        service.lock().has_watchdog = true;
        service.cancel_timer(service.insert_timer(1, Waker::noop().clone()));
        assert_eq!(service.lock().queue.next_deadline(), None);
    }
}
