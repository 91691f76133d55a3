//! Dropped futures, cancel tokens and timeouts.

use std::time::Duration;

use permitbook::{CancelToken, Lease, Limit, Limiter, ManualClock, Order, Reason};

use crate::support::*;

/// Each way in which a waiter can be withdrawn, and the reason that it then hears.
const WAYS: [Option<Reason>; 3] = [None, Some(Reason::Abandoned), Some(Reason::TimedOut)];

/// A waiter that can be withdrawn in any of the [`WAYS`].
struct Fickle<'a>(Option<Task<'a, Lease<'a>>>, CancelToken);

impl<'a> Fickle<'a> {
    fn queue(limiter: &'a Limiter, permits: u64) -> Self {
        let token = CancelToken::new();
        let request = limiter.acquire(permits).timeout(MINUTE).cancel_on(&token);
        Self(Some(queue(request)), token)
    }

    /// The future is not polled, so the limiter has to act alone.
    fn withdraw(&mut self, way: Option<Reason>, clock: &ManualClock) {
        match way {
            None => self.0 = None,
            Some(Reason::Abandoned) => self.1.cancel(),
            Some(_) => clock.advance(MINUTE + NS),
        }
    }

    fn reason(self) -> Option<Reason> {
        self.0?.reason()
    }
}

#[test]
fn withdrawing_the_first_waiter_serves_those_behind_it() {
    for way in WAYS {
        let (limiter, clock) = limiter(Limit::concurrency(2));
        let _lease = limiter.try_acquire(1).unwrap();
        let mut large = Fickle::queue(&limiter, 2);
        let mut small = queue(limiter.acquire(1));
        large.withdraw(way, &clock);
        assert!(small.is_granted(), "{way:?}");
        assert_eq!(large.reason(), way);
        assert_eq!(counts(&limiter), (2, 1));
    }
}

#[test]
fn a_chosen_waiter_that_is_withdrawn_passes_its_permits_on() {
    for way in WAYS {
        let (limiter, clock) = limiter(Limit::concurrency(1));
        let lease = limiter.try_acquire(1).unwrap();
        let mut chosen = Fickle::queue(&limiter, 1);
        let mut next = queue(limiter.acquire(1));
        drop(lease);
        assert!(next.is_waiting());
        chosen.withdraw(way, &clock);
        assert!(next.is_granted(), "{way:?}");
        assert_eq!(chosen.reason(), way);
        drop(next);
        assert_eq!((available(&limiter), counts(&limiter)), (1, (2, 1)));
    }
}

#[test]
fn a_chosen_waiter_that_is_withdrawn_is_never_charged() {
    for way in WAYS {
        let (limiter, clock) = emptied(Limit::fixed_window(3, SECOND).manual());
        let mut chosen = Fickle::queue(&limiter, 2);
        limiter.replenish();
        assert_eq!(available(&limiter), 1);
        chosen.withdraw(way, &clock);
        assert_eq!(available(&limiter), 3, "{way:?}");
        assert_eq!(chosen.reason(), way);
        assert_eq!(available(&limiter), 3);
    }
}

#[test]
fn cancelled_waiters_leave_no_gaps_in_a_rate() {
    let (limiter, clock) = emptied(Limit::rate(1, SECOND, 1));
    let mut waiters: Vec<_> = (0..10).map(|_| queue(limiter.acquire(1))).collect();
    waiters.drain(..5);
    waiters.extend((0..5).map(|_| queue(limiter.acquire(1))));
    let times = grant_times(&clock, &mut waiters);
    assert!(times.into_iter().eq((1..=10).map(secs)));
}

#[test]
fn a_fired_token_refuses_even_with_permits_free() {
    let (limiter, _clock) = limiter(Limit::concurrency(1));
    let token = CancelToken::new();
    let request = limiter.acquire(1).cancel_on(&token);
    token.clone().cancel();
    assert!(token.is_cancelled());
    assert_eq!(reason(at_once(request)), Reason::Abandoned);
    let blocking_probe = limiter.acquire(0).cancel_on(&token).wait();
    assert_eq!(reason(blocking_probe), Reason::Abandoned);
    assert_eq!((available(&limiter), counts(&limiter)), (1, (0, 2)));
}

#[test]
fn a_token_that_fires_after_the_grant_changes_nothing() {
    let (limiter, _clock) = limiter(Limit::concurrency(1));
    let token = CancelToken::new();
    let lease = limiter.try_acquire(1).unwrap();
    let mut granted = queue(limiter.acquire(1).cancel_on(&token));
    drop(lease);
    assert!(granted.is_granted());
    let mut in_its_old_place = queue(limiter.acquire(1));
    token.cancel();
    assert!(in_its_old_place.is_waiting());
    assert_eq!(counts(&limiter), (2, 0));
}

#[test]
fn one_token_withdraws_all_its_waiters_and_none_takes_the_permits_of_another() {
    let (limiter, _clock) = limiter(Limit::concurrency(2));
    let _lease = limiter.try_acquire(1).unwrap();
    let token = CancelToken::new();
    let mut waiters = [2, 1, 1].map(|permits| queue(limiter.acquire(permits).cancel_on(&token)));
    token.cancel();
    assert_eq!((available(&limiter), limiter.stats().queued), (1, 0));
    for waiter in &mut waiters {
        assert_eq!(waiter.reason(), Some(Reason::Abandoned));
    }
    assert_eq!(counts(&limiter), (1, 3));
}

#[test]
fn an_evicted_waiter_whose_token_fires_is_counted_once() {
    let (limiter, _clock) = with_queue(Limit::concurrency(1), 1, Order::NewestFirst);
    let lease = limiter.try_acquire(1).unwrap();
    let token = CancelToken::new();
    let mut evicted = queue(limiter.acquire(1).cancel_on(&token));
    let mut newcomer = queue(limiter.acquire(1));
    token.cancel();
    drop(lease);
    assert!(evicted.refusal().is_some() && newcomer.is_granted());
    assert_eq!(counts(&limiter), (2, 1));
}

#[test]
fn a_timeout_that_cannot_be_met_is_refused_at_once() {
    for limit in timed_kinds(1, SECOND) {
        let (limiter, _clock) = emptied(limit);
        let wait = retry(limiter.try_acquire(1)).unwrap();
        let refusal = refusal(at_once(limiter.acquire(1).timeout(wait - NS)));
        assert_eq!(refusal.reason(), Reason::TimedOut);
        assert_eq!(refusal.retry_after(), Some(wait));
    }
}

#[test]
fn permits_that_come_exactly_at_the_deadline_meet_it() {
    for limit in timed_kinds(1, SECOND) {
        let (limiter, clock) = emptied(limit);
        let wait = retry(limiter.try_acquire(1)).unwrap();
        let mut waiter = [queue(limiter.acquire(1).timeout(wait))];
        assert_eq!(grant_times(&clock, &mut waiter), [wait]);
    }
}

#[test]
fn a_timeout_is_not_refused_for_waiters_or_holds_that_may_yet_leave() {
    let (limiter, clock) = limiter(Limit::fixed_window(2, MINUTE));
    let reservation = limiter.try_reserve(2).unwrap();
    let ahead = queue(limiter.acquire(2));
    let mut hopeful = queue(limiter.acquire(2).timeout(SECOND));
    clock.advance(SECOND - NS);
    drop(ahead);
    reservation.settle(0);
    assert!(hopeful.is_granted());
}

#[test]
fn concurrency_and_manual_limits_wait_out_the_whole_timeout() {
    let manual = Limit::fixed_window(1, MINUTE).manual();
    for limit in [Limit::concurrency(1), manual] {
        let (limiter, clock) = limiter(limit);
        let _lease = limiter.try_acquire(1).unwrap();
        clock.advance(MINUTE);
        let mut waiter = queue(limiter.acquire(1).timeout(SECOND));
        clock.advance(SECOND - NS);
        assert!(waiter.is_waiting());
        clock.advance(NS);
        assert_eq!(waiter.refusal(), Some(Reason::TimedOut.into()));
    }
}

#[test]
fn a_timeout_of_zero_takes_only_what_is_free() {
    for limit in all_kinds(1, SECOND) {
        let (limiter, _clock) = limiter(limit);
        let ask = || at_once(limiter.acquire(1).timeout(Duration::ZERO));
        let _lease = ask().unwrap();
        assert_eq!(reason(ask()), Reason::TimedOut);
    }
}

#[test]
fn timeouts_pass_in_their_own_order_whatever_the_order_of_arrival() {
    let (limiter, clock) = limiter(Limit::concurrency(1));
    let _lease = limiter.try_acquire(1).unwrap();
    let timeouts = [3, 5, 1, 4, 6, 2, 4, 5];
    let mut waiters = timeouts.map(|after| queue(limiter.acquire(1).timeout(secs(after))));
    for now in 1..=6 {
        assert_eq!(clock.until_next_timer(), Some(SECOND));
        clock.advance(SECOND);
        let waiting = waiters.each_mut().map(Task::is_waiting);
        assert_eq!(waiting, timeouts.map(|after| after > now));
    }
    assert_eq!(clock.until_next_timer(), None);
}

#[test]
fn a_chosen_waiter_keeps_its_hold_until_just_after_its_deadline() {
    let (limiter, clock) = limiter(Limit::concurrency(1));
    let lease = limiter.try_acquire(1).unwrap();
    let _never_polled = queue(limiter.acquire(1).timeout(SECOND));
    drop(lease);
    clock.advance(SECOND);
    assert_eq!(available(&limiter), 0);
    clock.advance(NS);
    assert_eq!(available(&limiter), 1);
}
