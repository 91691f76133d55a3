//! Who goes now, who waits, in what order, and who is refused.

use permitbook::{CancelToken, Limit, Order, Reason};

use crate::support::*;

const ORDERS: [Order; 2] = [Order::OldestFirst, Order::NewestFirst];

#[test]
fn a_request_above_the_limit_is_too_large_at_once() {
    for limit in all_kinds(100, SECOND) {
        let (limiter, _clock) = limiter(limit);
        for refusal in [
            refusal(at_once(limiter.acquire(200))),
            refusal(limiter.acquire(101).wait()),
            refusal(limiter.try_acquire(u64::MAX)),
            refusal(limiter.try_reserve(101)),
        ] {
            assert_eq!(refusal, Reason::TooLarge.into());
        }
        assert_eq!(counts(&limiter), (0, 4));
    }
}

#[test]
fn a_future_asks_when_it_is_first_polled() {
    let (limiter, _clock) = limiter(Limit::fixed_window(1, SECOND));
    drop(limiter.acquire(1));
    let made_first = limiter.acquire(1);
    assert_eq!((available(&limiter), counts(&limiter)), (1, (0, 0)));
    take(&limiter, 1);
    queue(made_first);
}

#[test]
fn a_probe_is_granted_past_waiters_and_takes_nothing() {
    let (limiter, _clock) = limiter(Limit::fixed_window(2, SECOND));
    take(&limiter, 1);
    take(&limiter, 0);
    let _waiter = queue(limiter.acquire(2));
    take(&limiter, 0);
    assert!(at_once(limiter.acquire(0)).is_ok());
    assert_eq!((available(&limiter), counts(&limiter)), (1, (1, 0)));
}

#[test]
fn a_probe_never_queues_and_gets_the_retry_time_of_one_permit() {
    let (limiter, _clock) = emptied(Limit::token_bucket(5, 1, SECOND));
    for refusal in [limiter.try_acquire(0), at_once(limiter.acquire(0))].map(refusal) {
        assert_eq!(refusal.reason(), Reason::Exhausted);
        assert_eq!(refusal.retry_after(), Some(SECOND));
    }
    assert_eq!(counts(&limiter), (1, 2));
}

#[test]
fn a_retry_time_counts_the_waiters_who_come_first() {
    for (order, expected) in ORDERS.into_iter().zip([secs(30), secs(10)]) {
        let (limiter, _clock) = with_queue(Limit::token_bucket(2, 1, secs(10)), 10, order);
        take(&limiter, 2);
        let _waiter = queue(limiter.acquire(2));
        assert_eq!(retry(limiter.try_acquire(1)), Some(expected));
    }
}

#[test]
fn a_retry_time_behind_a_long_queue_is_when_the_request_would_be_served() {
    for limit in timed_kinds(3, SECOND) {
        let (limiter, clock) = emptied(limit.clone());
        let mut waiters: Vec<_> = (0..10).map(|_| queue(limiter.acquire(1))).collect();
        let promised = retry(limiter.try_acquire(1));
        waiters.push(queue(limiter.acquire(1)));
        let served = grant_times(&clock, &mut waiters).pop();
        assert_eq!(promised, served, "{limit:?}");
    }
}

#[test]
fn nothing_passes_a_large_waiter_under_oldest_first() {
    let (limiter, clock) = emptied(Limit::token_bucket(20, 1, MS));
    let mut large = queue(limiter.acquire(20));
    let mut small = Vec::new();
    for _ in 0..20 {
        assert!(large.is_waiting());
        assert_eq!(reason(limiter.try_acquire(1)), Reason::Exhausted);
        small.push(queue(limiter.acquire(1)));
        clock.advance(MS);
    }
    assert!(large.is_granted());
    assert!(small.iter().all(|task| task.wake_ups() == 0));
}

#[test]
fn no_waiter_comes_first_under_newest_first() {
    let (limiter, _clock) = with_queue(Limit::concurrency(2), 10, Order::NewestFirst);
    let _lease = limiter.try_acquire(1).unwrap();
    let _waiter = queue(limiter.acquire(2));
    take(&limiter, 1);
    assert!(at_once(limiter.acquire(1)).is_ok());
}

#[test]
fn waiters_are_served_in_the_chosen_order() {
    for (order, expected) in ORDERS.into_iter().zip([[1, 2, 3], [3, 2, 1]]) {
        let (limiter, clock) = with_queue(Limit::fixed_window(1, SECOND), 3, order);
        take(&limiter, 1);
        let mut waiters = [(); 3].map(|()| queue(limiter.acquire(1)));
        assert_eq!(grant_times(&clock, &mut waiters), expected.map(secs));
    }
}

#[test]
fn a_full_oldest_first_queue_refuses_the_newcomer() {
    let (limiter, _clock) = with_queue(Limit::fixed_window(3, SECOND), 4, Order::OldestFirst);
    take(&limiter, 3);
    let mut first = queue(limiter.acquire(3));
    let full = refusal(at_once(limiter.acquire(2)));
    assert_eq!(full.reason(), Reason::QueueFull);
    assert_eq!(full.retry_after(), Some(secs(2)));
    let _fits = queue(limiter.acquire(1));
    assert!(first.is_waiting());
    assert_eq!(limiter.stats().queued, 4);
}

#[test]
fn a_full_newest_first_queue_evicts_its_oldest_until_the_newcomer_fits() {
    let (limiter, _clock) = with_queue(Limit::concurrency(3), 4, Order::NewestFirst);
    let lease = limiter.try_acquire(3).unwrap();
    let mut old = [1, 2, 1].map(|permits| queue(limiter.acquire(permits)));
    let mut newcomer = queue(limiter.acquire(2));
    let evicted = Some(Reason::Evicted);
    assert_eq!(old.each_mut().map(Task::reason), [evicted, evicted, None]);
    drop(lease);
    assert!(newcomer.is_granted() && old[2].is_granted());
    assert_eq!(counts(&limiter), (3, 2));
}

#[test]
fn a_request_larger_than_the_queue_evicts_nobody() {
    for order in ORDERS {
        let (limiter, _clock) = with_queue(Limit::concurrency(5), 2, order);
        let _lease = limiter.try_acquire(5).unwrap();
        let mut waiter = queue(limiter.acquire(1));
        assert_eq!(reason(at_once(limiter.acquire(3))), Reason::QueueFull);
        assert!(waiter.is_waiting());
    }
}

#[test]
fn a_queue_limit_of_zero_still_grants_what_is_free() {
    for order in ORDERS {
        let (limiter, _clock) = with_queue(Limit::concurrency(2), 0, order);
        let _lease = at_once(limiter.acquire(2)).unwrap();
        assert_eq!(reason(at_once(limiter.acquire(1))), Reason::QueueFull);
    }
}

#[test]
fn serving_stops_at_the_first_waiter_that_does_not_fit() {
    let (limiter, _clock) = limiter(Limit::concurrency(4));
    let lease = limiter.try_acquire(4).unwrap();
    let waiters = [1, 1, 3, 1].map(|permits| queue(limiter.acquire(permits)));
    drop(lease);
    assert_eq!(waiters.each_ref().map(Task::wake_ups), [1, 1, 0, 0]);
    let stats = limiter.stats();
    assert_eq!((stats.available, stats.queued), (2, 4));
}

#[test]
fn a_thousand_waiters_are_each_woken_once_in_arrival_order() {
    let (limiter, clock) = emptied(Limit::token_bucket(1, 1, ms(10)));
    let mut waiters: Vec<_> = (0..1000).map(|_| queue(limiter.acquire(1))).collect();
    let times = grant_times(&clock, &mut waiters);
    assert!(times.into_iter().eq((1..=1000).map(|turn| ms(10 * turn))));
    assert!(waiters.iter().all(|waiter| waiter.wake_ups() == 1));
}

#[test]
fn polling_a_waiter_again_keeps_its_place() {
    let (limiter, _clock) = limiter(Limit::concurrency(1));
    let lease = limiter.try_acquire(1).unwrap();
    let [mut first, mut second] = [(); 2].map(|()| queue(limiter.acquire(1)));
    first.poll();
    drop(lease);
    second.poll();
    assert!(second.is_waiting() && first.is_granted());
}

#[test]
fn a_future_that_moves_to_another_task_wakes_that_task() {
    let (limiter, _clock) = limiter(Limit::concurrency(1));
    let lease = limiter.try_acquire(1).unwrap();
    let mut future = limiter.acquire(1);
    queue(&mut future);
    let mut second_task = queue(future);
    drop(lease);
    assert!(second_task.is_granted());
}

#[test]
fn close_refuses_waiters_chosen_waiters_and_newcomers() {
    let (limiter, _clock) = limiter(Limit::concurrency(2));
    let [released, kept] = [(); 2].map(|()| limiter.try_acquire(1).unwrap());
    let [mut chosen, mut waiting] = [(); 2].map(|()| queue(limiter.acquire(1)));
    drop(released);
    assert!(!limiter.is_closed());
    limiter.close();
    assert!(limiter.is_closed());
    assert_eq!(chosen.refusal(), Some(Reason::Closed.into()));
    assert_eq!(waiting.refusal(), Some(Reason::Closed.into()));
    drop(kept);
    assert_eq!(reason(limiter.try_acquire(1)), Reason::Closed);
    assert_eq!(reason(limiter.try_acquire(0)), Reason::Closed);
    assert_eq!(reason(limiter.acquire(1).wait()), Reason::Closed);
    assert_eq!((limiter.stats().queued, counts(&limiter)), (0, (2, 5)));
}

#[test]
fn of_several_reasons_the_first_in_a_fixed_order_is_given() {
    let (limiter, _clock) = with_queue(Limit::fixed_window(2, MINUTE), 0, Order::OldestFirst);
    take(&limiter, 2);
    let token = CancelToken::new();
    let ask = |permits, timeout| {
        let request = limiter.acquire(permits).timeout(timeout);
        reason(at_once(request.cancel_on(&token)))
    };
    assert_eq!(ask(1, MINUTE), Reason::QueueFull);
    assert_eq!(ask(1, SECOND), Reason::TimedOut);
    assert_eq!(ask(3, SECOND), Reason::TooLarge);
    limiter.close();
    assert_eq!(ask(3, SECOND), Reason::Closed);
    token.cancel();
    assert_eq!(ask(3, SECOND), Reason::Abandoned);
}

#[test]
fn a_late_wake_up_cannot_bunch_grants() {
    let (limiter, clock) = emptied(Limit::rate(1, SECOND, 1));
    let mut waiters = [(); 3].map(|()| queue(limiter.acquire(1)));
    clock.advance(ms(10_500));
    assert_eq!(available(&limiter), 0);
    assert_eq!(grant_times(&clock, &mut waiters), [0, 1, 2].map(secs));
}

#[test]
fn a_chosen_waiter_is_charged_when_it_collects() {
    // All three windows end within the commit timeout of 50 ms.
    let window = ms(20);
    let (limiter, clock) = emptied(Limit::fixed_window(2, window));
    let mut waiter = queue(limiter.acquire(2));
    for _ in 0..3 {
        clock.advance(window);
        assert_eq!(reason(limiter.try_acquire(1)), Reason::Exhausted);
    }
    assert!(waiter.is_granted());
    assert_eq!(retry(limiter.try_acquire(1)), Some(window));
}

#[test]
fn a_cached_refusal_is_not_extended_to_sizes_whose_retry_time_has_moved() {
    let (limiter, clock) = limiter(Limit::sliding_window(11, ms(24), 6));
    take(&limiter, 5);
    let _waiter = queue(limiter.acquire(9));
    for permits in [6, 1] {
        assert_eq!(retry(limiter.try_acquire(permits)), Some(ms(24)));
    }
    clock.advance(ms(15));
    assert_eq!(retry(limiter.try_acquire(2)), Some(ms(9)));
    // With the waiter's 9, this exceeds the limit, so its retry time follows the current segment.
    assert_eq!(retry(limiter.try_acquire(5)), Some(ms(21)));
}
