//! A custom clock that panics.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;
use std::time::Duration;

use permitbook::{Chain, Clock, Keyed, Limit, Limiter, ManualClock, Reason, Timer};

use crate::support::*;

/// A manual clock whose methods each panic for a given number of calls.
#[derive(Clone, Default)]
struct PanickingClock {
    inner: ManualClock,
    now_panics: Arc<AtomicUsize>,
    wake_at_panics: Arc<AtomicUsize>,
}

fn panic_unless_zero(remaining: &AtomicUsize) {
    if (remaining.try_update(SeqCst, SeqCst, |count| count.checked_sub(1))).is_ok() {
        resume_unwind(Box::new("injected panic"));
    }
}

impl Clock for PanickingClock {
    fn now(&self) -> Duration {
        panic_unless_zero(&self.now_panics);
        self.inner.now()
    }

    fn wake_at(&self, deadline: Duration, waker: Waker) -> Timer {
        panic_unless_zero(&self.wake_at_panics);
        self.inner.wake_at(deadline, waker)
    }
}

fn build_limiter(limit: Limit) -> (Limiter, PanickingClock) {
    let clock = PanickingClock::default();
    let builder = Limiter::builder(limit).clock(clock.clone());
    (builder.build().unwrap(), clock)
}

#[test]
fn waiters_are_granted_after_now_panics_once_in_the_timer() {
    let (limiter, clock) = build_limiter(Limit::per_second(1).starting_with(0));
    let mut waiters = [(); 2].map(|()| queue(limiter.acquire(1)));
    clock.now_panics.store(1, SeqCst);
    assert_eq!(grant_times(&clock.inner, &mut waiters), [SECOND, secs(2)]);
    assert_eq!(clock.now_panics.load(SeqCst), 0);
}

#[test]
fn timeouts_fire_after_now_panics_once_in_the_timer() {
    let (limiter, clock) = build_limiter(Limit::concurrency(1));
    let _lease = limiter.try_acquire(1).unwrap();
    for panic_count in [1, 0] {
        let mut waiter = queue(limiter.acquire(1).timeout(SECOND));
        clock.now_panics.store(panic_count, SeqCst);
        clock.inner.advance(SECOND);
        assert_eq!(waiter.reason(), Some(Reason::TimedOut));
    }
}

#[test]
fn a_release_during_which_now_panics_loses_no_permit() {
    let (limiter, clock) = build_limiter(Limit::concurrency(1));
    let lease = limiter.try_acquire(1).unwrap();
    let mut waiter = queue(limiter.acquire(1).timeout(SECOND));
    clock.now_panics.store(1, SeqCst);
    drop(lease);
    assert_eq!(clock.now_panics.load(SeqCst), 0);
    assert!(waiter.is_granted());
    drop(waiter);
    assert_eq!(available(&limiter), 1);
}

#[test]
fn timers_fire_after_wake_at_panics_once() {
    let (limiter, clock) = build_limiter(Limit::per_second(1).starting_with(0));
    clock.wake_at_panics.store(1, SeqCst);
    let mut first = queue(limiter.acquire(1));
    let mut second = queue(limiter.acquire(1).timeout(ms(1500)));
    assert_eq!(clock.wake_at_panics.swap(1, SeqCst), 0);
    clock.inner.advance(SECOND);
    assert!(first.is_granted() && second.is_waiting());
    clock.inner.advance(ms(500));
    assert_eq!(second.reason(), Some(Reason::TimedOut));
    assert_eq!(clock.wake_at_panics.load(SeqCst), 0);
}

#[test]
fn waiters_are_unavailable_while_wake_at_always_panics() {
    let limit = Limit::per_second(1).starting_with(0);
    let (limiter, clock) = build_limiter(limit.clone());
    let keyed = Keyed::<u64>::builder(limit).clock(clock.clone());
    let keyed = keyed.build().unwrap();
    let chain = || Chain::new().take(keyed.key(&1), 1).take(&limiter, 1);

    clock.wake_at_panics.store(usize::MAX, SeqCst);
    let reasons = [
        start(limiter.acquire(1)).reason(),
        start(keyed.acquire(&1, 1)).reason(),
        start(chain().acquire()).reason(),
    ];
    assert_eq!(reasons, [Some(Reason::Unavailable); 3]);
    assert_eq!(reason(limiter.acquire(1).wait()), Reason::Unavailable);
    for stats in [limiter.stats(), keyed.stats()] {
        assert_eq!((stats.queued, stats.held, stats.refused), (0, 0, 2));
    }

    clock.wake_at_panics.store(0, SeqCst);
    let mut waiters = [queue(chain().acquire())];
    assert_eq!(grant_times(&clock.inner, &mut waiters), [SECOND]);
}

#[test]
fn queued_waiters_are_unavailable_once_wake_at_starts_to_panic() {
    let (limiter, clock) = build_limiter(Limit::per_second(1).starting_with(0));
    let [mut first, mut second] = [(); 2].map(|()| queue(limiter.acquire(1)));
    clock.wake_at_panics.store(usize::MAX, SeqCst);
    clock.inner.advance(SECOND);
    assert!(!first.is_waiting());
    assert_eq!(second.reason(), Some(Reason::Unavailable));
    assert_eq!(available(&limiter), u64::from(!first.is_granted()));
}
