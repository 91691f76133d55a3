//! Reservations, settling, and charges after the fact.

use permitbook::{Limit, Reason};

use crate::support::*;

#[test]
fn settling_charges_the_true_cost() {
    for limit in timed_kinds(10, SECOND) {
        for (actual, left) in [(0, 10), (2, 8), (6, 4), (9, 1), (15, 0)] {
            let (limiter, _clock) = limiter(limit.clone());
            let reservation = limiter.try_reserve(6).unwrap();
            assert_eq!(available(&limiter), 4);
            reservation.settle(actual);
            assert_eq!((available(&limiter), counts(&limiter)), (left, (1, 0)));
        }
    }
}

#[test]
fn a_dropped_reservation_is_charged_its_estimate_at_that_moment() {
    for limit in timed_kinds(10, SECOND) {
        let (limiter, clock) = limiter(limit);
        let reservation = at_once(limiter.reserve(6)).unwrap().into_owned();
        clock.advance(MINUTE);
        assert_eq!(available(&limiter), 4);
        drop(reservation);
        assert_eq!(available(&limiter), 4);
        clock.advance(secs(2));
        assert_eq!(available(&limiter), 10);
    }
}

#[test]
fn a_hold_across_a_window_boundary_is_not_refunded_into_the_next_window() {
    let (limiter, clock) = limiter(Limit::fixed_window(100, MINUTE));
    clock.advance(secs(59));
    let reservation = limiter.try_reserve(80).unwrap();
    clock.advance(secs(2));
    assert_eq!(reason(limiter.try_acquire(100)), Reason::Exhausted);
    reservation.settle(0);
    take(&limiter, 100);
    assert_eq!(available(&limiter), 0);
}

#[test]
fn settling_low_serves_a_waiter_at_once() {
    let (limiter, clock) = limiter(Limit::fixed_window(100, MINUTE));
    let reservation = limiter.try_reserve(80).unwrap();
    let mut waiter = queue(limiter.acquire(50));
    clock.advance(SECOND);
    assert!(waiter.is_waiting());
    reservation.settle(50);
    assert!(waiter.is_granted());
}

#[test]
fn a_waiter_blocked_by_a_hold_needs_no_timer_until_it_is_settled() {
    let (limiter, clock) = limiter(Limit::fixed_window(10, MINUTE));
    let reservation = limiter.try_reserve(8).unwrap();
    let mut waiter = [queue(limiter.acquire(5))];
    assert_eq!(clock.until_next_timer(), None);
    reservation.settle(8);
    assert_eq!(grant_times(&clock, &mut waiter), [MINUTE]);
}

#[test]
fn a_waiter_that_fits_beside_a_hold_is_served_by_time() {
    let (limiter, clock) = limiter(Limit::token_bucket(10, 1, SECOND));
    let _reservation = limiter.try_reserve(6).unwrap();
    take(&limiter, 4);
    let mut waiter = [queue(limiter.reserve(4))];
    assert_eq!(grant_times(&clock, &mut waiter), [secs(4)]);
}

#[test]
fn a_retry_time_assumes_that_holds_are_charged_now() {
    for limit in timed_kinds(10, SECOND) {
        for (overrun, permits) in [(0, 3), (0, 10), (6, 1), (25, 10)] {
            let (limiter, clock) = limiter(limit.clone());
            take(&limiter, 2);
            clock.advance(ms(50));
            let reservation = limiter.try_reserve(7).unwrap();
            limiter.charge(overrun);
            for _ in 0..2 {
                clock.advance(ms(20));
                let _ = limiter.try_acquire(permits).unwrap_err();
            }
            let while_held = retry(limiter.try_acquire(permits));
            drop(reservation);
            assert_eq!(while_held, retry(limiter.try_acquire(permits)), "{limit:?}");
        }
    }
}

#[test]
fn an_overrun_is_paid_off_from_later_refills() {
    for limit in [
        Limit::token_bucket(10, 10, SECOND),
        Limit::fixed_window(10, SECOND),
        Limit::rate(10, SECOND, 10),
    ] {
        let (limiter, clock) = limiter(limit);
        limiter.try_reserve(10).unwrap().settle(25);
        for expected in [0, 0, 5, 10] {
            assert_eq!(available(&limiter), expected);
            clock.advance(SECOND);
        }
    }
}

#[test]
fn an_overrun_leaves_a_rolling_count_with_its_segment() {
    for limit in [
        Limit::sliding_window(10, SECOND, 4),
        Limit::at_most(10, SECOND),
    ] {
        let (limiter, clock) = limiter(limit);
        limiter.try_reserve(10).unwrap().settle(1000);
        clock.advance(SECOND - NS);
        assert_eq!(available(&limiter), 0);
        clock.advance(ms(20) + NS);
        assert_eq!(available(&limiter), 10);
    }
}

#[test]
fn a_charge_after_the_fact_delays_waiters() {
    let (limiter, clock) = emptied(Limit::rate(1, SECOND, 1));
    let mut waiter = [queue(limiter.acquire(1))];
    limiter.charge(4);
    assert_eq!(grant_times(&clock, &mut waiter), [secs(5)]);
}

#[test]
fn on_a_concurrency_limit_a_reservation_is_a_lease() {
    let (limiter, _clock) = limiter(Limit::concurrency(5));
    let [settled, dropped] = [2, 3].map(|permits| limiter.try_reserve(permits).unwrap());
    assert_eq!(retry(limiter.try_acquire(1)), None);
    let mut waiter = queue(limiter.acquire(2));
    settled.settle(100);
    assert!(waiter.is_granted());
    drop((dropped, waiter));
    limiter.charge(3);
    assert_eq!(available(&limiter), 5);
}
