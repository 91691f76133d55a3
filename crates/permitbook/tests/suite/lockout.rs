//! Lock-outs. The reference model covers them too, with queues and changes of limit.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use permitbook::{Keyed, Limit, Limiter, Lockout, Reason};

use crate::support::*;

const HOUR: Duration = Duration::from_hours(1);

fn create_login_limit() -> Limit {
    "5/15min, lockout 15min, doubling to 24h".parse().unwrap()
}

/// Uses every permit, and returns the retry time of the next request.
fn exhaust(limiter: &Limiter) -> Duration {
    take(limiter, limiter.limit().capacity());
    let refusal = refusal(limiter.try_acquire(1));
    assert_eq!(refusal.reason(), Reason::Exhausted);
    refusal.retry_after().unwrap()
}

#[test]
fn each_lockout_doubles_up_to_the_maximum() {
    let (limiter, clock) = limiter(create_login_limit());
    for minutes in [15, 30, 60, 120, 240, 480, 960]
        .into_iter()
        .chain([1440; 70])
    {
        assert_eq!(exhaust(&limiter), minutes * MINUTE);
        clock.advance(minutes * MINUTE - NS);
        assert_eq!(limiter.quota().remaining, 0);
        clock.advance(NS);
    }
}

#[test]
fn the_level_is_cleared_once_the_maximum_has_passed_since_the_lockout_ended() {
    for (quiet_time, expected) in [(24 * HOUR - NS, 30 * MINUTE), (24 * HOUR, 15 * MINUTE)] {
        let (limiter, clock) = limiter(create_login_limit());
        clock.advance(exhaust(&limiter) + quiet_time);
        assert_eq!(exhaust(&limiter), expected);
    }
}

#[test]
fn the_retry_time_is_the_later_of_the_lockout_and_the_limit() {
    for limit in timed_kinds(5, MINUTE) {
        let (long, _) = limiter(limit.clone().with_lockout(HOUR));
        assert_eq!(exhaust(&long), HOUR, "{limit}");
        let (short, _) = limiter(limit.clone().with_lockout(SECOND));
        assert_eq!(exhaust(&short), exhaust(&limiter(limit).0));
    }
}

#[test]
fn a_charge_during_a_lockout_counts_and_does_not_extend_it() {
    let (limiter, clock) = limiter(Limit::per_minute(5).with_lockout(HOUR));
    exhaust(&limiter);
    clock.advance(30 * MINUTE);
    limiter.charge(5);
    clock.advance(30 * MINUTE - SECOND);
    limiter.charge(2);
    clock.advance(SECOND);
    assert_eq!(available(&limiter), 3);
}

#[test]
fn holds_and_starting_permits_start_no_lockout() {
    let (limiter, clock) = limiter(Limit::per_minute(5).starting_with(0).with_lockout(HOUR));
    clock.advance(MINUTE);
    let reservation = limiter.try_reserve(5).unwrap();
    assert_eq!(retry(limiter.try_acquire(1)), Some(MINUTE));
    reservation.settle(4);
    assert_eq!(available(&limiter), 1);
}

#[test]
fn reset_clears_the_lockout_and_its_level_and_resume_does_not() {
    let (limiter, clock) = limiter(create_login_limit());
    clock.advance(exhaust(&limiter));
    exhaust(&limiter);
    limiter.resume();
    assert_eq!(retry(limiter.try_acquire(1)), Some(30 * MINUTE));
    limiter.reset();
    assert_eq!(exhaust(&limiter), 15 * MINUTE);
}

#[test]
fn a_new_limit_keeps_the_lockout_only_if_it_has_one() {
    let (limiter, clock) = limiter(create_login_limit());
    exhaust(&limiter);
    let larger = Limit::fixed_window(50, MINUTE);
    let with_lockout = larger.clone().with_doubling_lockout(HOUR, 9 * HOUR);
    limiter.set_limit(with_lockout.clone()).unwrap();
    assert_eq!(retry(limiter.try_acquire(1)), Some(15 * MINUTE));
    clock.advance(15 * MINUTE);
    assert_eq!(exhaust(&limiter), 2 * HOUR);

    clock.advance(MINUTE);
    limiter.set_limit(larger).unwrap();
    limiter.set_limit(with_lockout).unwrap();
    assert_eq!(exhaust(&limiter), HOUR);
}

#[test]
fn a_key_with_a_level_is_not_evicted() {
    let clock = permitbook::ManualClock::new();
    let builder = Keyed::<u64>::builder(create_login_limit()).max_keys(1);
    let keyed = builder.clock(clock.clone()).build().unwrap();
    keyed.try_consume(&1, 5).unwrap();
    clock.advance(15 * MINUTE + 24 * HOUR - NS);
    assert_eq!(reason(keyed.try_consume(&2, 1)), Reason::TooManyKeys);
    clock.advance(NS);
    keyed.try_consume(&2, 1).unwrap();
}

#[test]
fn fifty_concurrent_reservations_against_five_grant_five() {
    let limit = Limit::per_hour(5).with_lockout(24 * HOUR);
    let limiter = Limiter::new(limit.clone()).unwrap();
    let keyed = Keyed::<u64>::new(limit).unwrap();
    let barrier = Barrier::new(50);
    let attempt = || {
        barrier.wait();
        [limiter.try_reserve(1), keyed.try_reserve(&1, 1)].map(|r| r.map(|r| r.settle(1)).is_ok())
    };
    let results = thread::scope(|scope| {
        [(); 50]
            .map(|()| scope.spawn(attempt))
            .map(|thread| thread.join().unwrap())
    });
    for index in 0..2 {
        assert_eq!(results.iter().filter(|result| result[index]).count(), 5);
    }
    assert!(retry(limiter.try_acquire(1)).unwrap() > 23 * HOUR);
    assert!(retry(keyed.try_acquire(&1, 1)).unwrap() > 23 * HOUR);
}

#[test]
fn an_overrun_that_starts_a_lockout_requeues_assigned_waiters() {
    let (limiter, clock) = limiter(Limit::per_minute(5).with_lockout(HOUR));
    let reservation = limiter.try_reserve(5).unwrap();
    let mut waiter = queue(limiter.acquire(1));
    reservation.settle(0);
    assert!(waiter.is_woken());
    limiter.charge(5);
    assert!(waiter.is_waiting());
    assert_eq!(grant_times(&clock, &mut [waiter]), [HOUR]);
}

#[test]
fn lockout_text_parses_and_prints() {
    let expected = Lockout {
        duration: 15 * MINUTE,
        max_duration: 24 * HOUR,
    };
    assert_eq!(create_login_limit().lockout(), Some(expected));
    for text in [
        "5/15min, lockout 15min, doubling to 24h",
        "5 attempts per 15 minutes; lock-out for 15 minutes, doubling up to 1 day",
        "5/15m Lock out: 900s (doubling to 23h 60min)",
        "5/15min, doubling to 24h, lockout=15min",
    ] {
        let limit: Limit = text.parse().unwrap();
        assert_eq!(limit.to_string(), "5/15min, lockout 15min, doubling to 24h");
    }
    for limit in timed_kinds(5, MINUTE) {
        let limit = limit.starting_with(2).with_lockout(HOUR);
        assert_eq!(limit.to_string().parse(), Ok(limit.clone()));
        assert_eq!(limiter(limit.clone()).0.limit(), limit);
    }
}

#[test]
fn invalid_lockouts_are_rejected_with_their_cause() {
    for (text, cause) in [
        ("5 at a time, lockout 1min", "requires a timed limit"),
        ("5 concurrent lockout 1min", "requires a timed limit"),
        ("fixed 5/s, manual, lockout 1min", "requires a timed limit"),
        ("5/s, lockout 0s", "more than zero"),
        ("5/s, lockout", "expected a duration"),
        ("5/s, lockout 15", "expected a time unit"),
        ("5/s, lockout 1h, doubling", "`doubling to`"),
        ("5/s, lockout 1h, doubling to 5min", "(5min < 1h)"),
        ("5/s, lockout 1h, doubling to 60000d", "146 years"),
        ("5/s, doubling to 1h", "requires `lockout`"),
        ("5/s, lockout 1h, lockout 2h", "twice"),
    ] {
        let error = text.parse::<Limit>().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
