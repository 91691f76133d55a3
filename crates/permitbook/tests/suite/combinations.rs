//! Features in combination: caches, chains, deadlines, exempt keys and keys that are not stored.

use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use permitbook::*;

use crate::support::{SECOND, limiter};

fn poll_once<F: Future + Unpin>(future: &mut F) -> Poll<F::Output> {
    Pin::new(future).poll(&mut Context::from_waker(Waker::noop()))
}

fn build_limiter(limit: Limit, clock: impl Clock) -> Limiter {
    Limiter::builder(limit).clock(clock).build().unwrap()
}

/// Returns an exhausted window of 1 s, and a concurrency limit of 1.
fn build_links(first_clock: impl Clock, second_clock: impl Clock) -> (Limiter, Limiter) {
    let first = build_limiter(Limit::fixed_window(1, SECOND), first_clock);
    first.try_consume(1).unwrap();
    (first, build_limiter(Limit::concurrency(1), second_clock))
}

fn build_exempt_keys() -> Keyed<u32> {
    let builder = Keyed::builder(Limit::at_most(10, SECOND));
    builder.tiers(|_| Tier::Exempt).build().unwrap()
}

#[derive(Default)]
struct WakeCounter(AtomicUsize);

impl Wake for WakeCounter {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, SeqCst);
    }
}

/// Fires each timer 1 ms after its deadline.
#[derive(Clone)]
struct LateTimerClock(ManualClock);

impl Clock for LateTimerClock {
    fn now(&self) -> Duration {
        self.0.now()
    }
    fn wake_at(&self, deadline: Duration, waker: Waker) -> Timer {
        self.0.wake_at(deadline + Duration::from_millis(1), waker)
    }
}

type Hook = Box<dyn FnOnce() + Send>;

/// Runs `hook` during the next call of `now`.
#[derive(Clone, Default)]
struct HookClock {
    clock: ManualClock,
    hook: Arc<Mutex<Option<Hook>>>,
}

impl Clock for HookClock {
    fn now(&self) -> Duration {
        let hook = self.hook.lock().unwrap().take();
        if let Some(hook) = hook {
            hook();
        }
        self.clock.now()
    }
    fn wake_at(&self, deadline: Duration, waker: Waker) -> Timer {
        self.clock.wake_at(deadline, waker)
    }
}

#[test]
fn cached_probe_refusal_ends_when_a_permit_accrues() {
    let (limiter, clock) = limiter(Limit::rate(1, SECOND, 5));
    limiter.try_consume(5).unwrap();
    let mut waiter = limiter.acquire(5);
    assert!(poll_once(&mut waiter).is_pending());
    assert!(limiter.try_consume(0).is_err());
    clock.advance(2 * SECOND);
    let result = limiter.try_consume(0);
    assert_eq!(limiter.stats().available, 2);
    assert_eq!(result, Ok(()));
}

#[test]
fn cached_range_is_not_extended_after_a_hold_times_out() {
    let clock = ManualClock::new();
    let limiter = build_limiter(Limit::concurrency(10), LateTimerClock(clock.clone()));
    let (_kept, released) = (
        limiter.try_acquire(5).unwrap(),
        limiter.try_acquire(5).unwrap(),
    );
    let mut waiter = limiter.acquire(5).timeout(SECOND);
    assert!(poll_once(&mut waiter).is_pending());
    drop(released);
    assert!(limiter.try_consume(1).is_err());
    clock.advance(SECOND + Duration::from_micros(1));
    assert!(limiter.try_consume(7).is_err());
    clock.advance(3600 * SECOND);
    let result = limiter.try_consume(1);
    assert_eq!(limiter.stats().available, 5);
    assert_eq!(result, Ok(()));
}

#[test]
fn chain_of_two_keys_uses_one_waiter_slot() {
    let keyed = Keyed::<u32>::builder(Limit::concurrency(1))
        .max_waiters(1)
        .build()
        .unwrap();
    let mut leases = [1, 2].map(|key| Some(keyed.try_acquire(&key, 1).unwrap()));
    let mut chain = Chain::new()
        .take(keyed.key(&1), 1)
        .take(keyed.key(&2), 1)
        .acquire();
    assert!(poll_once(&mut chain).is_pending());
    let first_index = usize::from(keyed.stats_of(&1).queued == 0);
    leases[first_index] = None;
    let result = poll_once(&mut chain);
    assert!(result.is_pending(), "{result:?}");
}

#[test]
fn settling_one_exempt_key_leaves_the_others_reserved() {
    let keyed = build_exempt_keys();
    for other in 1..200 {
        let chain = Chain::new()
            .reserve(keyed.key(&0), 1)
            .reserve(keyed.key(&other), 1);
        let mut lease = chain.try_acquire().unwrap();
        lease.settle(keyed.key(&0), 1).unwrap();
        assert_eq!(lease.settle(keyed.key(&other), 1), Ok(()), "key {other}");
    }
}

#[test]
fn exempt_key_is_settled_after_it_is_paused() {
    let keyed = build_exempt_keys();
    let mut lease = Chain::new()
        .reserve(keyed.key(&0), 1)
        .try_acquire()
        .unwrap();
    keyed.pause_key_for(&0, 60 * SECOND).unwrap();
    assert_eq!(lease.settle(keyed.key(&0), 1), Ok(()));
}

#[test]
fn chain_reaches_a_free_link_after_that_links_deadline() {
    let (first_clock, second_clock) = (ManualClock::new(), ManualClock::new());
    let (first, second) = build_links(first_clock.clone(), second_clock.clone());
    let mut chain = Chain::new()
        .take(&first, 1)
        .take(&second, 1)
        .acquire()
        .timeout(2 * SECOND);
    assert!(poll_once(&mut chain).is_pending());
    first_clock.advance(SECOND);
    second_clock.advance(3 * SECOND);
    assert!(poll_once(&mut chain).is_ready());
    let stats = second.stats();
    assert_eq!(stats.granted + stats.refused, 1);
}

#[test]
fn chain_reaches_a_full_link_at_its_deadline() {
    let clock = ManualClock::new();
    let (first, second) = build_links(clock.clone(), clock.clone());
    let _lease = second.try_acquire(1).unwrap();
    let mut chain = Chain::new()
        .take(&first, 1)
        .take(&second, 1)
        .acquire()
        .timeout(SECOND);
    assert!(poll_once(&mut chain).is_pending());
    clock.advance(SECOND);
    let counter = Arc::new(WakeCounter::default());
    let waker = Waker::from(counter.clone());
    let result = Pin::new(&mut chain).poll(&mut Context::from_waker(&waker));
    assert!(
        result.is_ready() || counter.0.load(SeqCst) > 0,
        "pending at the deadline, and not woken"
    );
}

#[test]
fn prepared_chain_reads_the_quota_of_a_new_key_that_is_too_large() {
    let keyed = Keyed::<u32>::new(Limit::at_most(10, SECOND)).unwrap();
    let chain = PreparedChain::builder().take(&keyed).build().unwrap();
    let mut quotas = [Quota::default()];
    chain
        .try_acquire_with_quotas(&[&1], &[11], &mut quotas)
        .unwrap_err();
    assert_eq!(quotas[0], keyed.quota(&1));
}

#[test]
fn too_large_is_decided_at_the_first_poll() {
    let keyed = Keyed::<u32>::new(Limit::at_most(10, SECOND)).unwrap();
    let request = keyed.consume(&1, 11);
    keyed.set_key_limit(&1, Limit::at_most(20, SECOND)).unwrap();
    assert_eq!(request.wait().map(drop), Ok(()));
}

#[test]
fn refused_chain_does_not_refuse_a_concurrent_request() {
    let clock = HookClock::default();
    let concurrency = Limiter::new(Limit::concurrency(1)).unwrap();
    let window = build_limiter(Limit::fixed_window(5, SECOND), clock.clone());
    // The chain is refused, because `closed` is. Its cache is empty.
    let closed = Limiter::new(Limit::fixed_window(5, SECOND)).unwrap();
    closed.close();
    concurrency.try_consume(1).unwrap();
    window.try_consume(1).unwrap();
    let result = Arc::new(Mutex::new(None));
    let (limiter, output) = (concurrency.clone(), result.clone());
    *clock.hook.lock().unwrap() = Some(Box::new(move || {
        let result = std::thread::spawn(move || limiter.try_consume(1))
            .join()
            .unwrap();
        *output.lock().unwrap() = Some(result);
    }));
    let chain = Chain::new()
        .take(&concurrency, 1)
        .take(&window, 1)
        .take(&closed, 1);
    assert!(chain.try_acquire().is_err());
    assert_eq!(*result.lock().unwrap(), Some(Ok(())));
}

#[test]
fn refused_keys_do_not_fill_the_table_before_the_limit_is_full() {
    let limit = Limit::rate(1, 60 * SECOND, 100).starting_with(0);
    let clock = ManualClock::new();
    let keyed = Keyed::<u32>::builder(limit)
        .clock(clock.clone())
        .max_keys(4)
        .build()
        .unwrap();
    for key in 0..4 {
        assert!(keyed.try_consume(&key, 1).is_err());
    }
    clock.advance(120 * SECOND);
    assert_eq!(keyed.try_consume(&9, 1), Ok(()));
}

#[test]
fn clock_panic_in_a_sweep_loses_no_lease() {
    let clock = HookClock::default();
    let keyed = Keyed::<u32>::builder(Limit::concurrency(1))
        .clock(clock.clone())
        .build()
        .unwrap();
    keyed.try_consume(&1, 1).unwrap();
    *clock.hook.lock().unwrap() = Some(Box::new(|| panic!("clock failure")));
    for _ in 0..40 {
        let _ = std::panic::catch_unwind(|| keyed.try_consume(&1, 1));
    }
    assert_eq!(keyed.stats_of(&1).available, 1);
}

#[test]
fn pause_of_an_exempt_key_applies_to_later_requests() {
    let keyed = build_exempt_keys();
    let limiter = Limiter::new(Limit::concurrency(1)).unwrap();
    let lease = limiter.try_acquire(1).unwrap();
    let mut chain = Chain::new()
        .take(keyed.key(&0), 1)
        .take(&limiter, 1)
        .acquire();
    assert!(poll_once(&mut chain).is_pending());
    keyed.pause_key_for(&0, 60 * SECOND).unwrap();
    drop(lease);
    assert!(matches!(poll_once(&mut chain), Poll::Ready(Ok(_))));
    assert_eq!(
        keyed.try_consume(&0, 1).unwrap_err().reason(),
        Reason::Paused
    );
}

/// Adds 1 µs to the time at each reading, as a running clock would.
#[derive(Clone, Default)]
struct TickingClock(ManualClock, Arc<AtomicUsize>);

impl Clock for TickingClock {
    fn now(&self) -> Duration {
        self.0.now() + Duration::from_micros(self.1.fetch_add(1, SeqCst) as u64)
    }
    fn wake_at(&self, deadline: Duration, waker: Waker) -> Timer {
        self.0.wake_at(deadline, waker)
    }
}

#[test]
fn chain_on_one_running_clock_is_polled_near_its_deadline() {
    for microseconds in 0..40 {
        let clock = TickingClock::default();
        let (first, second) = build_links(clock.clone(), clock.clone());
        let mut chain = Chain::new()
            .take(&first, 1)
            .take(&second, 1)
            .acquire()
            .timeout(2 * SECOND);
        assert!(poll_once(&mut chain).is_pending());
        clock
            .0
            .advance(2 * SECOND - Duration::from_micros(microseconds));
        assert!(poll_once(&mut chain).is_ready());
    }
}

#[test]
fn chain_reaches_a_full_link_after_that_links_deadline() {
    let (first_clock, second_clock) = (ManualClock::new(), ManualClock::new());
    let (first, second) = build_links(first_clock.clone(), second_clock.clone());
    let lease = second.try_acquire(1).unwrap();
    let mut chain = Chain::new()
        .take(&first, 1)
        .take(&second, 1)
        .acquire()
        .timeout(2 * SECOND);
    assert!(poll_once(&mut chain).is_pending());
    first_clock.advance(SECOND);
    second_clock.advance(3 * SECOND);
    let counter = Arc::new(WakeCounter::default());
    let waker = Waker::from(counter.clone());
    let result = Pin::new(&mut chain).poll(&mut Context::from_waker(&waker));
    drop(lease);
    second_clock.advance(3600 * SECOND);
    assert!(
        result.is_ready() || counter.0.load(SeqCst) > 0,
        "pending, and not woken"
    );
}

#[test]
fn chain_that_loses_its_hold_on_a_key_does_not_exceed_max_waiters() {
    let keyed = Keyed::<u32>::builder(Limit::concurrency(1))
        .max_waiters(1)
        .build()
        .unwrap();
    let limiter = Limiter::new(Limit::concurrency(1)).unwrap();
    let _lease = limiter.try_acquire(1).unwrap();
    let mut chain = Chain::new()
        .take(keyed.key(&0), 1)
        .take(&limiter, 1)
        .acquire();
    assert!(poll_once(&mut chain).is_pending());
    let mut waiter = keyed.acquire(&0, 1);
    assert!(poll_once(&mut waiter).is_pending());
    keyed.pause_key_for(&0, 60 * SECOND).unwrap();
    assert_eq!(keyed.stats().queued, 1);
    let result = poll_once(&mut chain).map(|result| result.unwrap_err().reason());
    assert_eq!(result, Poll::Ready(Reason::QueueFull));
    assert_eq!(keyed.stats().queued, 1);
}
