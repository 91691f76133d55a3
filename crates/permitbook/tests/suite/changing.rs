//! New limits, pauses and resets on a limiter that is in use.

use permitbook::{Limit, Order, Reason};

use crate::support::*;

#[test]
fn a_new_limit_keeps_what_has_been_used() {
    for (size, left) in [(70, 10), (60, 0), (40, 0)] {
        for (old, new) in all_kinds(60, MINUTE).zip(all_kinds(size, MINUTE)) {
            let (limiter, _clock) = limiter(old);
            let _lease = limiter.try_acquire(60).unwrap();
            limiter.set_limit(new).unwrap();
            assert_eq!(available(&limiter), left);
        }
    }
}

#[test]
fn raising_and_lowering_gives_no_fresh_allowance() {
    let window = |limit| Limit::fixed_window(limit, MINUTE);
    let (limiter, clock) = emptied(window(5));
    limiter.set_limit(window(10)).unwrap();
    take(&limiter, 3);
    assert_eq!(available(&limiter), 2);
    for lower in [4, 3] {
        limiter.set_limit(window(lower)).unwrap();
        assert_eq!(available(&limiter), 0);
    }
    assert_eq!(retry(limiter.try_acquire(3)), Some(MINUTE));
    clock.advance(MINUTE);
    assert_eq!(available(&limiter), 3, "the window takes its whole count");
}

#[test]
fn an_overrun_in_a_lowered_window_is_still_debt() {
    let (limiter, clock) = limiter(Limit::fixed_window(100, SECOND));
    limiter.set_limit(Limit::fixed_window(10, SECOND)).unwrap();
    limiter.charge(25);
    for expected in [0, 0, 5, 10] {
        assert_eq!(available(&limiter), expected);
        clock.advance(SECOND);
    }
}

#[test]
fn spending_all_of_a_lowered_window_is_no_overrun() {
    let window = |limit| Limit::fixed_window(limit, SECOND);
    let (limiter, _clock) = limiter(window(100));
    limiter.set_limit(window(10)).unwrap();
    take(&limiter, 10);
    limiter.set_limit(window(30)).unwrap();
    assert_eq!(available(&limiter), 20);
}

#[test]
fn setting_the_same_limit_again_and_again_changes_nothing() {
    for limit in timed_kinds(7, SECOND) {
        let (untouched, clock) = emptied(limit.clone());
        let reloaded = limiter_on(&clock, limit.clone());
        take(&reloaded, 7);
        for _ in 0..300 {
            clock.advance(ms(13));
            reloaded.set_limit(limit.clone()).unwrap();
            assert_eq!(
                reloaded.try_acquire(2).err(),
                untouched.try_acquire(2).err()
            );
        }
    }
}

#[test]
fn time_already_passed_is_counted_at_the_old_rate() {
    let bucket = |per_second| Limit::token_bucket(100, per_second, SECOND);
    let rate = |per_second| Limit::rate(per_second, SECOND, 100);
    for (slow, fast, half_a_second_later) in [(bucket(1), bucket(9), 14), (rate(1), rate(9), 10)] {
        let (limiter, clock) = emptied(slow);
        clock.advance(ms(5500));
        limiter.set_limit(fast).unwrap();
        assert_eq!(available(&limiter), 5);
        clock.advance(ms(500));
        assert_eq!(available(&limiter), half_a_second_later);
    }
}

#[test]
fn a_new_period_or_kind_is_charged_what_is_in_use_up_to_its_size() {
    for old in timed_kinds(10, SECOND) {
        for (size, left) in [(20, 12), (5, 0)] {
            for new in timed_kinds(size, MINUTE) {
                let (limiter, clock) = limiter(old.clone());
                take(&limiter, 8);
                limiter.set_limit(new).unwrap();
                assert_eq!(available(&limiter), left);
                clock.advance(secs(2));
                assert_eq!(available(&limiter), left);
                clock.advance(MINUTE);
                assert_eq!(available(&limiter), size);
            }
        }
    }
}

#[test]
fn a_limit_can_become_manual_and_automatic_again() {
    let automatic = Limit::token_bucket(4, 1, SECOND);
    let (limiter, clock) = emptied(automatic.clone());
    limiter.set_limit(automatic.clone().manual()).unwrap();
    clock.advance(MINUTE);
    assert!(limiter.replenish());
    assert_eq!(available(&limiter), 1);
    let mut waiter = [queue(limiter.acquire(3))];
    limiter.set_limit(automatic).unwrap();
    assert_eq!(grant_times(&clock, &mut waiter), [secs(2)]);
}

#[test]
fn concurrency_and_timed_kinds_cannot_replace_each_other() {
    for timed in timed_kinds(3, SECOND) {
        let slots = Limit::concurrency(5);
        for (old, new) in [(timed.clone(), slots.clone()), (slots, timed)] {
            let (limiter, _clock) = limiter(old);
            let before = limiter.stats();
            assert_eq!(limiter.set_limit(new).unwrap_err().field(), "limit");
            assert_eq!(limiter.stats(), before);
        }
    }
}

#[test]
fn lowered_concurrency_grants_nothing_until_fewer_than_the_limit_are_out() {
    let (limiter, _clock) = limiter(Limit::concurrency(10));
    let mut leases: Vec<_> = (0..10).map(|_| limiter.try_acquire(1).unwrap()).collect();
    limiter.set_limit(Limit::concurrency(5)).unwrap();
    while leases.len() >= 5 {
        assert_eq!(reason(limiter.try_acquire(1)), Reason::Exhausted);
        leases.pop();
    }
    take(&limiter, 1);
    leases.clear();
    assert_eq!(available(&limiter), 5);
}

#[test]
fn a_raised_limit_serves_waiters_at_once() {
    for (old, new) in all_kinds(1, MINUTE).zip(all_kinds(3, MINUTE)) {
        let (limiter, _clock) = limiter(old);
        let _lease = limiter.try_acquire(1).unwrap();
        let mut waiters = [(); 3].map(|()| queue(limiter.acquire(1)));
        limiter.set_limit(new).unwrap();
        let granted = waiters.each_mut().map(Task::is_granted);
        assert_eq!(granted, [true, true, false]);
    }
}

#[test]
fn a_faster_limit_brings_the_timer_forward() {
    let (limiter, clock) = emptied(Limit::rate(1, MINUTE, 1));
    let mut waiter = [queue(limiter.acquire(1))];
    limiter.set_limit(Limit::rate(60, MINUTE, 1)).unwrap();
    assert_eq!(grant_times(&clock, &mut waiter), [SECOND]);
}

#[test]
fn waiters_that_can_no_longer_fit_are_too_large() {
    let (limiter, clock) = emptied(Limit::fixed_window(10, SECOND));
    let [mut large, small] = [6, 5].map(|permits| queue(limiter.acquire(permits)));
    limiter.set_limit(Limit::fixed_window(5, SECOND)).unwrap();
    assert_eq!(large.refusal(), Some(Reason::TooLarge.into()));
    assert_eq!(grant_times(&clock, &mut [small]), [SECOND]);
}

#[test]
fn chosen_waiters_do_not_pass_a_limit_that_is_lowered_before_they_collect() {
    let (limiter, _clock) = limiter(Limit::concurrency(3));
    let lease = limiter.try_acquire(3).unwrap();
    let [mut first, mut second, mut third] = [(); 3].map(|()| queue(limiter.acquire(1)));
    drop(lease);
    limiter.set_limit(Limit::concurrency(1)).unwrap();
    assert!(third.is_waiting() && second.is_waiting() && first.is_granted());
    drop(first);
    assert!(third.is_waiting() && second.is_granted());
}

#[test]
fn a_chosen_waiter_keeps_its_turn_under_a_new_limit_that_just_covers_it() {
    let (limiter, _clock) = with_queue(Limit::concurrency(3), 10, Order::NewestFirst);
    let lease = limiter.try_acquire(3).unwrap();
    let mut chosen = queue(limiter.acquire(2));
    drop(lease);
    let mut newer = queue(limiter.acquire(2));
    limiter.set_limit(Limit::concurrency(2)).unwrap();
    assert!(newer.is_waiting() && chosen.is_granted());
}

#[test]
fn holds_above_a_lowered_concurrency_limit_give_no_retry_time() {
    let (limiter, _clock) = limiter(Limit::concurrency(u64::MAX));
    let _lease = limiter.try_acquire(1).unwrap();
    let _reservation = limiter.try_reserve(u64::MAX - 1).unwrap();
    limiter.set_limit(Limit::concurrency(2)).unwrap();
    assert_eq!(retry(limiter.try_acquire(1)), None);
}

#[test]
fn a_reservation_outlives_a_change_of_limit() {
    let (limiter, _clock) = limiter(Limit::fixed_window(10, SECOND));
    let reservation = limiter.try_reserve(8).unwrap();
    limiter.set_limit(Limit::at_most(5, MINUTE)).unwrap();
    assert_eq!(available(&limiter), 0);
    reservation.settle(2);
    assert_eq!(available(&limiter), 3);
}

#[test]
fn a_pause_refuses_with_the_time_left_and_then_ends() {
    for limit in all_kinds(5, SECOND) {
        let (limiter, clock) = limiter(limit);
        take(&limiter, 1);
        clock.advance(MINUTE);
        limiter.pause_for(secs(30));
        clock.advance(secs(10));
        for permits in [0, 1] {
            let refusal = refusal(limiter.try_acquire(permits));
            assert_eq!(refusal.reason(), Reason::Paused);
            assert_eq!(refusal.retry_after(), Some(secs(20)));
        }
        clock.advance(secs(20));
        take(&limiter, 5);
    }
}

#[test]
fn after_a_pause_waiters_go_at_the_limits_own_pace() {
    let (limiter, clock) = limiter(Limit::rate(1, SECOND, 1));
    limiter.pause_for(secs(30));
    let mut waiters: Vec<_> = (0..20).map(|_| queue(limiter.acquire(1))).collect();
    let times = grant_times(&clock, &mut waiters);
    assert!(times.into_iter().eq((30..50).map(secs)));
}

#[test]
fn refills_go_on_during_a_pause() {
    let (limiter, clock) = emptied(Limit::token_bucket(3, 1, SECOND));
    let mut waiters = [(); 5].map(|()| queue(limiter.acquire(1)));
    limiter.pause_for(secs(10));
    let times = grant_times(&clock, &mut waiters);
    assert_eq!(times, [10, 10, 10, 11, 12].map(secs));
}

#[test]
fn a_shorter_pause_never_cuts_a_longer_one() {
    let (limiter, _clock) = limiter(Limit::concurrency(1));
    for pause in [10, 30, 5] {
        limiter.pause_for(secs(pause));
    }
    assert_eq!(retry(limiter.try_acquire(1)), Some(secs(30)));
}

#[test]
fn a_pause_stops_waiters_that_were_chosen_and_have_not_collected() {
    let (limiter, clock) = limiter(Limit::concurrency(2));
    let lease = limiter.try_acquire(2).unwrap();
    let mut waiters = [(); 3].map(|()| queue(limiter.acquire(1)));
    drop(lease);
    limiter.pause_for(secs(5));
    assert_eq!((available(&limiter), limiter.stats().queued), (2, 3));
    assert_eq!(grant_times(&clock, &mut waiters[..2]), [secs(5); 2]);
    assert!(waiters[2].is_waiting());
}

#[test]
fn a_timeout_that_ends_within_a_pause_is_refused_at_once() {
    let (limiter, _clock) = limiter(Limit::fixed_window(1, SECOND));
    limiter.pause_for(MINUTE);
    let request = limiter.acquire(1).timeout(MINUTE - NS);
    assert_eq!(reason(at_once(request)), Reason::TimedOut);
    queue(limiter.acquire(1).timeout(MINUTE));
}

#[test]
fn a_reset_forgets_what_was_used_and_serves_waiters() {
    for limit in timed_kinds(3, MINUTE) {
        let (limiter, _clock) = emptied(limit);
        let mut waiter = queue(limiter.acquire(2));
        limiter.reset();
        assert!(waiter.is_granted());
        assert_eq!(available(&limiter), 1);
    }
}

#[test]
fn a_reset_still_counts_leases_that_are_out() {
    let (limiter, _clock) = limiter(Limit::concurrency(3));
    let lease = limiter.try_acquire(2).unwrap();
    limiter.reset();
    assert_eq!(available(&limiter), 1);
    drop(lease);
    assert_eq!(available(&limiter), 3);
}

#[test]
fn a_reset_fills_a_limit_that_started_empty() {
    let (limiter, _clock) = limiter(Limit::at_most(100, MINUTE).starting_with(0));
    limiter.reset();
    assert_eq!(available(&limiter), 100);
}
