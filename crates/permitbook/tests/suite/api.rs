//! Constructors, accessors, and the calls that adjust a limiter or a grant.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::thread;

use permitbook::{
    Acquire, Chain, ChainLease, Clock, ConfigErrorKind, Consumed, FirstOf, Keyed, Lease, Limit,
    Limiter, LimiterClock, Link, ManualClock, PreparedChain, Reason, Refusal, Reservation,
};

use crate::support::*;

#[test]
fn per_second_and_its_siblings_equal_their_text() {
    for (limit, text, seconds) in [
        (Limit::per_second(7), "7/s", 1),
        (Limit::per_minute(7), "7/min", 60),
        (Limit::per_hour(7), "7/h", 3600),
        (Limit::per_day(7), "7/day", 86_400),
    ] {
        assert_eq!(limit, text.parse().unwrap());
        assert_eq!(limit, Limit::at_most(7, secs(seconds)));
    }
}

#[test]
fn capacity_is_the_largest_request_and_only_concurrency_counts_leases() {
    let uneven = [Limit::rate(2, SECOND, 9), Limit::token_bucket(9, 2, SECOND)];
    for limit in all_kinds(9, SECOND).chain(uneven) {
        assert_eq!(limit.capacity(), 9);
        assert_eq!(limit.counts_leases(), limit == Limit::concurrency(9));
    }
}

#[test]
fn limit_returns_the_current_limit() {
    let modified = Limit::sliding_window(9, MINUTE, 3).manual();
    for limit in timed_kinds(9, SECOND).into_iter().chain([modified]) {
        let (limiter, clock) = limiter(Limit::per_day(1));
        let keyed = keyed_on(&clock, Limit::per_day(1));
        assert_eq!(limiter.limit(), Limit::per_day(1));
        limiter.set_limit(limit.clone()).unwrap();
        keyed.set_limit(limit.clone()).unwrap();
        keyed.set_key_limit(&1, Limit::per_hour(1)).unwrap();
        assert_eq!((limiter.limit(), keyed.limit()), (limit.clone(), limit));
    }
}

#[test]
fn add_permits_raises_the_limit_and_serves_waiters() {
    let (limiter, _clock) = limiter(Limit::concurrency(2));
    let lease = limiter.try_acquire(2).unwrap();
    let mut waiter = queue(limiter.acquire(2));
    limiter.add_permits(1).unwrap();
    limiter.add_permits(0).unwrap();
    assert!(waiter.is_waiting());
    limiter.add_permits(1).unwrap();
    assert!(waiter.is_granted());
    drop((lease, waiter));
    assert_eq!(limiter.limit(), Limit::concurrency(4));
    assert_eq!(available(&limiter), 4);
}

#[test]
fn concurrent_calls_of_add_permits_all_count() {
    let (limiter, _clock) = limiter(Limit::concurrency(1));
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..2000).for_each(|_| limiter.add_permits(1).unwrap()));
        }
    });
    assert_eq!(limiter.limit().capacity(), 8001);
}

#[test]
fn add_permits_changes_nothing_on_a_timed_limit_or_an_overflow() {
    for (limit, permits, expected) in [
        (Limit::per_day(2), 1, ConfigErrorKind::Incompatible),
        (Limit::concurrency(2), !1, ConfigErrorKind::InvalidValue),
    ] {
        let (limiter, _clock) = limiter(limit.clone());
        assert_eq!(limiter.add_permits(permits).unwrap_err().kind(), expected);
        assert_eq!((limiter.limit(), available(&limiter)), (limit, 2));
    }
}

#[test]
fn config_errors_have_the_kind_of_their_cause() {
    use ConfigErrorKind::{Incompatible, InvalidValue, Syntax, TooManyKeys};
    let (limiter, clock) = limiter(Limit::per_day(1));
    let builder = || Keyed::<u64>::builder(Limit::per_day(1)).clock(clock.clone());
    let keyed = builder().max_keys(1).build().unwrap();
    keyed.try_consume(&1, 1).unwrap();
    let slots = || Limit::concurrency(1);
    for (result, expected) in [
        ("not a limit".parse::<Limit>().map(drop), Syntax),
        ("0/s".parse::<Limit>().map(drop), InvalidValue),
        (Limit::per_second(0).check(), InvalidValue),
        (builder().max_keys(0).build().map(drop), InvalidValue),
        (limiter.set_limit(slots()), Incompatible),
        (keyed.set_limit(slots()), Incompatible),
        (keyed.set_key_limit(&1, slots()), Incompatible),
        (keyed.set_key_limit(&2, Limit::per_day(2)), TooManyKeys),
    ] {
        let error = result.unwrap_err();
        assert_eq!(error.kind(), expected, "{error}");
    }
}

#[test]
fn consume_charges_a_timed_limit_and_waits_in_its_queue() {
    let (limiter, clock) = limiter(Limit::per_second(3));
    let keyed = keyed_on(&clock, Limit::per_second(3));
    limiter.try_consume(2).unwrap();
    keyed.try_consume(&1, 2).unwrap();
    assert_eq!(retry(limiter.try_consume(2)), Some(SECOND));
    assert_eq!(retry(keyed.try_consume(&1, 2)), Some(SECOND));
    limiter.consume(1).wait().unwrap();
    keyed.consume(&1, 1).wait().unwrap();
    let mut waiters = [
        queue(limiter.consume(2).into_owned()),
        queue(keyed.consume(&1, 2).into_owned()),
    ];
    assert_eq!(grant_times(&clock, &mut waiters), [SECOND; 2]);
    assert_eq!((available(&limiter), keyed.quota(&1).remaining), (1, 1));
}

#[test]
fn consume_keeps_no_permit_of_a_concurrency_limit() {
    let (limiter, clock) = limiter(Limit::concurrency(1));
    let keyed = keyed_on(&clock, Limit::concurrency(1));
    limiter.try_consume(1).unwrap();
    keyed.try_consume(&1, 1).unwrap();
    let leases = [limiter.try_acquire(1), keyed.try_acquire(&1, 1)].map(Result::unwrap);
    let mut waiters = [limiter.consume(1), keyed.consume(&1, 1)].map(queue);
    drop(leases);
    assert!(waiters.iter_mut().all(Task::is_granted));
    assert_eq!((available(&limiter), keyed.quota(&1).remaining), (1, 1));
}

#[test]
fn has_available_ignores_waiters_and_takes_nothing() {
    for limit in all_kinds(5, SECOND) {
        let (limiter, _clock) = limiter(limit);
        assert!(limiter.has_available(5) && !limiter.has_available(6));
        let _grants = (limiter.try_acquire(2), limiter.try_reserve(1));
        assert!(limiter.has_available(2) && !limiter.has_available(3));
        let _waiter = queue(limiter.acquire(3));
        assert!(limiter.has_available(2) && !limiter.has_available(3));
        limiter.pause_for(MS);
        assert!(!limiter.has_available(1));
        limiter.resume();
        assert!(limiter.has_available(1));
        assert_eq!(counts(&limiter), (2, 0));
        limiter.close();
        assert!(!limiter.has_available(1));
    }
}

#[test]
fn try_reserve_barging_passes_waiters_and_counts_no_refusal() {
    for limit in all_kinds(5, SECOND) {
        let (limiter, _clock) = limiter(limit);
        let first = limiter.try_reserve_barging(2).unwrap();
        let mut waiter = queue(limiter.acquire(4));
        assert!(limiter.try_reserve_barging(4).is_none());
        limiter.pause_for(MS);
        assert!(limiter.try_reserve_barging(1).is_none());
        limiter.resume();
        let second = limiter.try_reserve_barging(3).unwrap();
        assert_eq!((available(&limiter), counts(&limiter)), (0, (2, 0)));
        second.cancel();
        assert!(waiter.is_waiting());
        first.settle(1);
        assert!(waiter.is_granted());
    }
}

#[test]
fn a_limiters_clock_starts_at_zero_and_drives_another_limiter() {
    let clock = ManualClock::new();
    clock.advance(YEAR);
    let limiter_clock = limiter_on(&clock, Limit::per_day(1)).clock();
    clock.advance(MINUTE);
    assert_eq!(limiter_clock.now(), MINUTE);
    let builder = Limiter::builder(Limit::per_second(1).starting_with(0));
    let other = builder.clock(limiter_clock).build().unwrap();
    let mut waiters = [queue(other.acquire(1))];
    assert_eq!(grant_times(&clock, &mut waiters), [SECOND]);
}

#[test]
fn resume_ends_a_pause_and_keeps_the_usage() {
    for limit in all_kinds(3, MINUTE) {
        let (limiter, clock) = limiter(limit);
        let _lease = limiter.try_acquire(1).unwrap();
        limiter.pause_for(15 * MINUTE);
        let mut waiter = queue(limiter.acquire(1));
        assert_eq!(reason(limiter.try_acquire(1)), Reason::Paused);
        limiter.resume();
        assert!(waiter.is_granted());
        assert_eq!((available(&limiter), clock.until_next_timer()), (1, None));
        limiter.pause_for(SECOND);
        assert_eq!(retry(limiter.try_acquire(1)), Some(SECOND));
    }
}

#[test]
fn a_forgotten_lease_keeps_its_permits_until_add_permits_replaces_them() {
    let (limiter, clock) = limiter(Limit::concurrency(3));
    limiter.try_acquire(2).unwrap().into_owned().forget();
    limiter.reset();
    assert_eq!(available(&limiter), 1);
    limiter.add_permits(2).unwrap();
    assert_eq!(available(&limiter), 3);

    let keyed = keyed_on(&clock, Limit::concurrency(3));
    keyed.try_acquire(&1, 2).unwrap().forget();
    clock.advance(YEAR);
    (2..2000).for_each(|key| keyed.try_consume(&key, 1).unwrap());
    assert_eq!(keyed.quota(&1).remaining, 1);
}

#[test]
fn cancel_frees_a_reservation_and_charges_nothing() {
    for limit in all_kinds(5, SECOND) {
        let (limiter, clock) = limiter(limit.clone());
        let keyed = keyed_on(&clock, limit);
        let reservations = [limiter.try_reserve(5), keyed.try_reserve(&1, 5)];
        let mut waiters = [limiter.acquire(5), keyed.acquire(&1, 5)].map(queue);
        for reservation in reservations {
            reservation.unwrap().cancel();
        }
        assert!(waiters.iter_mut().all(Task::is_granted));
    }
}

#[test]
fn shrink_to_frees_the_difference_and_never_raises_the_estimate() {
    for limit in all_kinds(10, SECOND) {
        let (limiter, clock) = limiter(limit.clone());
        let keyed = keyed_on(&clock, limit.clone());
        let reservations = [limiter.try_reserve(8), keyed.try_reserve(&1, 8)];
        let waiters = [limiter.acquire(5), keyed.acquire(&1, 5)].map(queue);
        for (reservation, mut waiter) in reservations.into_iter().zip(waiters) {
            let mut reservation = reservation.unwrap();
            for (estimate, expected) in [(9, 8), (6, 6), (5, 5), (3, 3), (4, 3)] {
                reservation.shrink_to(estimate);
                assert_eq!(reservation.estimate(), expected);
                assert_eq!(waiter.is_granted(), expected <= 5);
            }
        }
        let expected = if limit.counts_leases() { 10 } else { 2 };
        for stats in [limiter.stats(), keyed.stats_of(&1)] {
            assert_eq!((stats.available, stats.held), (expected, 0));
        }
    }
}

#[test]
fn a_reservation_that_shrinks_to_zero_can_still_be_settled() {
    for limit in all_kinds(10, SECOND) {
        let (limiter, clock) = limiter(limit.clone());
        let keyed = keyed_on(&clock, limit.clone());
        for reservation in [limiter.try_reserve(8), keyed.try_reserve(&1, 8)] {
            let mut reservation = reservation.unwrap();
            reservation.shrink_to(0);
            reservation.settle(3);
        }
        let expected = if limit.counts_leases() { 10 } else { 7 };
        assert_eq!(available(&limiter), expected);
        assert_eq!(keyed.quota(&1).remaining, expected);
    }
}

#[test]
fn held_counts_reservations_chain_holds_and_assigned_waiters_but_not_leases() {
    let (window, clock) = limiter(Limit::per_second(10));
    let slots = limiter_on(&clock, Limit::concurrency(2));
    let _leases = (slots.try_acquire(1), slots.try_reserve(1));
    let reservation = window.try_reserve(3).unwrap();
    assert_eq!((window.stats().held, slots.stats().held), (3, 0));
    let chain = queue(Chain::new().take(&window, 4).take(&slots, 1).acquire());
    let mut waiter = queue(window.acquire(5));
    assert_eq!(window.stats().held, 7);
    reservation.cancel();
    assert_eq!((window.stats().held, available(&window)), (9, 1));
    assert!(waiter.is_granted());
    drop(chain);
    assert_eq!(window.stats().held, 0);

    let keyed = keyed_on(&clock, Limit::per_second(10));
    let _reservations = [1, 2, 3].map(|key| keyed.try_reserve(&key, key));
    assert_eq!((keyed.stats().held, keyed.stats_of(&2).held), (6, 2));
}

#[test]
fn a_refusal_names_the_limiter_the_request_and_the_capacity() {
    let clock = ManualClock::new();
    let limiter = Limiter::builder(Limit::per_second(5)).name("api");
    let limiter = limiter.clock(clock.clone()).build().unwrap();
    let keyed = Keyed::<u64>::builder(Limit::per_second(5)).name("api");
    let keyed = keyed.clock(clock).build().unwrap();
    limiter.try_consume(4).unwrap();
    keyed.try_consume(&1, 4).unwrap();
    let expected = "limiter \"api\": not enough permits are free; \
                    requested 2, capacity 5; retry after 1s";
    // The second refusal of the `Limiter` comes from its cache.
    for _ in 0..2 {
        assert_eq!(refusal(limiter.try_acquire(2)).to_string(), expected);
        assert_eq!(refusal(keyed.try_acquire(&1, 2)).to_string(), expected);
    }
    for refused in [
        refusal(limiter.try_acquire(6)),
        refusal(limiter.acquire(6).wait()),
        refusal(keyed.try_acquire(&1, 6)),
        refusal(Chain::new().take(&limiter, 6).try_acquire()),
        refusal(Chain::new().take(keyed.key(&2), 6).acquire().wait()),
    ] {
        assert_eq!(refused.reason(), Reason::TooLarge);
        assert_eq!(
            (refused.requested(), refused.capacity()),
            (Some(6), Some(5))
        );
        assert!(refused.to_string().starts_with("limiter \"api\": "));
    }
    let bare = Refusal::from(Reason::Closed);
    assert_eq!((bare.requested(), bare.capacity()), (None, None));
    assert_eq!(bare.to_string(), "the limiter is closed");
}

#[test]
fn a_too_large_refusal_of_a_new_key_has_the_request_and_the_capacity() {
    let (keyed, _clock) = keyed(Limit::per_second(5));
    for refused in [
        refusal(keyed.try_acquire(&1, 6)),
        refusal(keyed.acquire(&1, 6).wait()),
    ] {
        assert_eq!(
            (refused.requested(), refused.capacity()),
            (Some(6), Some(5))
        );
    }
}

#[test]
fn a_refusal_truncates_a_name_above_24_bytes_at_a_character_boundary() {
    for (name, expected) in [
        ("a".repeat(24), "a".repeat(24)),
        ("a".repeat(25), "a".repeat(21) + "…"),
        ("é".repeat(20), "é".repeat(10) + "…"),
    ] {
        let builder = Limiter::builder(Limit::concurrency(1)).name(&name);
        let limiter = builder.build().unwrap();
        let message = refusal(limiter.try_acquire(2)).to_string();
        let prefix = format!("limiter \"{expected}\": ");
        assert!(message.starts_with(&prefix), "{message}");
        assert_eq!(limiter.name(), name);
    }
}

#[test]
fn public_types_keep_their_auto_traits() {
    fn assert_send_sync<T: Send + Sync + Unpin>() {}
    fn assert_all<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe>() {}
    assert_all::<Limiter>();
    assert_all::<Keyed<String>>();
    assert_all::<Lease<'_>>();
    assert_all::<Reservation<'_>>();
    assert_all::<Consumed<'_>>();
    assert_all::<Link<'_, '_>>();
    assert_all::<Chain<'_, '_>>();
    assert_all::<ChainLease<'_>>();
    assert_all::<PreparedChain<String>>();
    assert_all::<Refusal>();
    assert_send_sync::<Acquire<'_>>();
    assert_send_sync::<Acquire<'_, Reservation<'_>>>();
    assert_send_sync::<Acquire<'_, Consumed<'_>>>();
    assert_send_sync::<Acquire<'_, ChainLease<'_>>>();
    assert_send_sync::<FirstOf<'_>>();
    assert_send_sync::<LimiterClock>();
}

#[cfg(feature = "tokio")]
mod cooperative_budget {
    use permitbook::first_of;

    use super::*;

    /// Returns whether another task ran while this one made 1,000 requests that do not wait.
    async fn yields_during<T>(request: impl AsyncFn() -> Result<T, Refusal>) -> bool {
        let other = tokio::spawn(async {});
        for _ in 0..1000 {
            drop(request().await);
        }
        other.is_finished()
    }

    #[tokio::test]
    async fn a_task_whose_requests_never_wait_still_yields() {
        let (limiter, clock) = limiter(Limit::concurrency(1));
        let keyed = keyed_on(&clock, Limit::concurrency(1));
        assert!(yields_during(|| limiter.acquire(1)).await);
        assert!(yields_during(|| limiter.acquire(2)).await);
        assert!(yields_during(|| keyed.reserve(&1, 1)).await);
        assert!(yields_during(|| Chain::new().take(&limiter, 1).acquire()).await);
        assert!(yields_during(|| first_of([limiter.acquire(1)])).await);
        assert_eq!(counts(&limiter), (3000, 1000));
    }

    #[tokio::test]
    async fn pending_polls_and_blocking_waits_spend_no_budget() {
        let (limiter, _clock) = limiter(Limit::concurrency(1));
        assert!(!yields_during(async || limiter.acquire(1).wait()).await);
        let _lease = limiter.try_acquire(1).unwrap();
        let mut waiter = queue(limiter.acquire(1));
        (0..1000).for_each(|_| waiter.poll());
        assert!(tokio::task::coop::has_budget_remaining());
    }
}
