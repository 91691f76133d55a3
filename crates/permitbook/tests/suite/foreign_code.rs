//! Wakers and lease holders that panic, or that call back into the limiter.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Wake, Waker};

use permitbook::{CancelToken, Chain, Limit, Limiter, ManualClock, Order, Reason};

use crate::support::*;

/// A panic that the hook does not print.
fn fail() {
    resume_unwind(Box::new("on purpose"));
}

/// Runs the same code when woken and when dropped.
struct Meddler<F: Fn()>(F);

impl<F: Fn()> Wake for Meddler<F> {
    fn wake(self: Arc<Self>) {
        self.0();
    }
}

impl<F: Fn()> Drop for Meddler<F> {
    fn drop(&mut self) {
        self.0();
    }
}

struct Panicker;

impl Wake for Panicker {
    fn wake(self: Arc<Self>) {
        fail();
    }
}

/// Leaves the limiter with the only copy of `waker`.
fn leave_waker(future: &mut (impl Future + Unpin), waker: impl Wake + Send + Sync + 'static) {
    let waker = Waker::from(Arc::new(waker));
    let poll = Pin::new(future).poll(&mut Context::from_waker(&waker));
    assert!(poll.is_pending());
}

#[test]
fn a_waker_whose_drop_panics_costs_a_chain_no_permit() {
    struct PanicsWhenDropped;
    #[expect(clippy::manual_noop_waker, reason = "it is here for its drop")]
    impl Wake for PanicsWhenDropped {
        fn wake(self: Arc<Self>) {}
    }
    impl Drop for PanicsWhenDropped {
        fn drop(&mut self) {
            fail();
        }
    }
    let (slots, _clock) = limiter(Limit::concurrency(1));
    let taken = slots.try_acquire(1).unwrap();
    let mut chain = Chain::new().take(&slots, 1).acquire();
    leave_waker(&mut chain, PanicsWhenDropped);
    drop(taken);
    drop(at_once(chain).unwrap());
    assert_eq!(available(&slots), 1);
}

#[test]
fn limiters_and_leases_cross_catch_unwind_as_they_are() {
    let (slots, clock) = limiter(Limit::concurrency(2));
    let per_key = keyed_on(&clock, Limit::concurrency(1));
    let lease = slots.try_acquire(1).unwrap();
    let work = || {
        let _leases = (lease, slots.try_acquire(1), per_key.try_acquire(&7, 1));
        fail();
    };
    assert!(catch_unwind(work).is_err());
    assert_eq!((available(&slots), per_key.quota(&7).remaining), (2, 1));
}

type Event = fn(&Limiter, &ManualClock, &CancelToken);

/// Everything that wakes the first waiter of a spent newest-first window with a queue limit of 2.
const EVENTS: [Event; 7] = [
    |_, clock, _| clock.advance(MINUTE),
    |_, clock, _| clock.advance(YEAR),
    |_, _, token| token.cancel(),
    |limiter, _, _| limiter.close(),
    |limiter, _, _| limiter.reset(),
    |limiter, _, _| limiter.set_limit(Limit::at_most(9, MINUTE)).unwrap(),
    |limiter, _, _| drop(start(limiter.acquire(2))),
];

fn spent_window() -> (Limiter, ManualClock, CancelToken) {
    let (limiter, clock) = with_queue(Limit::fixed_window(2, MINUTE), 2, Order::NewestFirst);
    take(&limiter, 2);
    (limiter, clock, CancelToken::new())
}

/// A waker that uses `limiter`, its clock and its token, and counts how often it has.
fn meddler(
    (limiter, clock, token): (&Limiter, &ManualClock, &CancelToken),
    calls: &Arc<AtomicUsize>,
) -> impl Wake + Send + Sync + 'static {
    let (limiter, clock, token) = (limiter.clone(), clock.clone(), token.clone());
    let calls = calls.clone();
    Meddler(move || {
        let _ = limiter.stats();
        drop(limiter.try_acquire(1));
        drop(start(limiter.acquire(1).timeout(YEAR).cancel_on(&token)));
        clock.advance(NS);
        calls.fetch_add(1, SeqCst);
    })
}

#[test]
fn a_waker_may_call_the_limiter_when_woken_and_when_dropped() {
    for event in EVENTS {
        let (limiter, clock, token) = spent_window();
        let calls = Arc::default();
        let mut future = limiter.acquire(1).timeout(2 * MINUTE).cancel_on(&token);
        leave_waker(&mut future, meddler((&limiter, &clock, &token), &calls));
        event(&limiter, &clock, &token);
        assert_eq!(calls.load(SeqCst), 2);
        assert!(!start(future).is_waiting());
    }
}

#[test]
fn a_waker_that_is_replaced_or_abandoned_may_call_the_limiter() {
    let (limiter, clock, token) = spent_window();
    let calls = Arc::default();
    let mut future = limiter.acquire(1).cancel_on(&token);
    for replaced in 0..2 {
        leave_waker(&mut future, meddler((&limiter, &clock, &token), &calls));
        assert_eq!(calls.load(SeqCst), replaced);
    }
    drop(future);
    assert_eq!(calls.load(SeqCst), 2);
}

#[test]
fn a_waker_may_call_the_keyed_limiter_and_the_chain_that_it_waits_in() {
    let (slots, clock) = keyed(Limit::concurrency(1));
    let shared = limiter_on(&clock, Limit::concurrency(1));
    let calls = Arc::new(AtomicUsize::new(0));
    let meddler = || {
        let (slots, shared, calls) = (slots.clone(), shared.clone(), calls.clone());
        Meddler(move || {
            let chain = Chain::new().take(slots.key(&1), 1).take(&shared, 1);
            drop(chain.try_acquire());
            let _ = (slots.stats(), slots.len());
            calls.fetch_add(1, SeqCst);
        })
    };
    let key_lease = slots.try_acquire(&1, 1).unwrap();
    let shared_lease = shared.try_acquire(1).unwrap();
    let chain = Chain::new().take(slots.key(&1), 1).take(&shared, 1);
    let mut future = chain.acquire();
    leave_waker(&mut future, meddler());
    drop(key_lease);
    leave_waker(&mut future, meddler());
    drop(shared_lease);
    assert!(at_once(future).is_ok());
    assert!(calls.load(SeqCst) >= 4);
}

#[test]
fn a_panicking_waker_does_not_cost_others_their_wake_up() {
    for event in EVENTS {
        for panicking in 0..2 {
            let (limiter, clock, token) = spent_window();
            let request = || limiter.acquire(1).timeout(2 * MINUTE).cancel_on(&token);
            let mut futures = [request(), request()];
            let mut innocent = None;
            for (place, future) in futures.iter_mut().enumerate() {
                if place == panicking {
                    leave_waker(future, Panicker);
                } else {
                    innocent = Some(queue(future));
                }
            }
            event(&limiter, &clock, &token);
            assert!(!innocent.unwrap().is_waiting());
        }
    }
}

#[test]
fn a_panicking_waker_loses_no_permit() {
    let (limiter, _clock) = limiter(Limit::concurrency(2));
    let lease = limiter.try_acquire(2).unwrap();
    let mut panicking = limiter.acquire(1);
    leave_waker(&mut panicking, Panicker);
    let mut innocent = queue(limiter.acquire(1));
    drop(lease);
    assert!(innocent.is_granted());
    drop((panicking, innocent));
    assert_eq!(available(&limiter), 2);
}

#[test]
fn the_timer_thread_outlives_a_panicking_waker() {
    let limiter = Limiter::new(Limit::concurrency(1)).unwrap();
    let _lease = limiter.try_acquire(1).unwrap();
    let mut panicking = limiter.acquire(1).timeout(MS);
    leave_waker(&mut panicking, Panicker);
    let later = limiter.acquire(1).timeout(ms(20)).wait();
    assert_eq!(reason(later), Reason::TimedOut);
}

#[test]
fn a_panicking_holder_releases_its_leases_and_is_charged_its_estimates() {
    let (slots, clock) = limiter(Limit::concurrency(3));
    let per_key = keyed_on(&clock, Limit::concurrency(1));
    let tokens = limiter_on(&clock, Limit::fixed_window(10, MINUTE));
    let mut next = None;
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let _lease = slots.try_acquire(1).unwrap();
        let _owned = slots.try_acquire(1).unwrap().into_owned();
        let _key = per_key.try_acquire(&1, 1).unwrap();
        let _reservation = tokens.try_reserve(3).unwrap();
        let chain = Chain::new().take(&slots, 1).reserve(&tokens, 4);
        let _chain = chain.try_acquire().unwrap();
        next = Some(queue(slots.acquire(3)));
        fail();
    }));
    assert!(outcome.is_err());
    assert!(next.unwrap().is_granted());
    assert_eq!((available(&tokens), per_key.stats_of(&1).available), (3, 1));
}

#[test]
fn a_panicking_waker_does_not_abort_a_holder_that_is_already_unwinding() {
    let (limiter, _clock) = limiter(Limit::concurrency(1));
    let lease = limiter.try_acquire(1).unwrap();
    let mut panicking = limiter.acquire(1);
    leave_waker(&mut panicking, Panicker);
    let outcome = catch_unwind(AssertUnwindSafe(move || {
        let _lease = lease;
        fail();
    }));
    assert!(outcome.is_err());
    assert!(at_once(panicking).is_ok());
}
