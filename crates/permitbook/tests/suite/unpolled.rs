//! A future that is not polled blocks nobody on a timed limit.

use std::cell::RefCell;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use permitbook::{Chain, Clock, Limit, ManualClock, Reason, Refusal};

use crate::support::*;

/// How long assigned permits stay held for a waiter that is not polled.
const COMMIT_TIMEOUT: Duration = ms(50);
const ITEM_COUNT: u32 = 200;

/// Runs `ITEM_COUNT` requests under `buffer_unordered(buffer_size)`, with one more request by the
/// consumer for each item. The buffered requests are not polled while the consumer waits. Returns
/// the time of every grant.
fn run_pipeline<T, F: Future<Output = Result<T, Refusal>>>(
    clock: &ManualClock,
    buffer_size: usize,
    request: impl Fn() -> F,
) -> Vec<Duration> {
    let times = RefCell::new(Vec::new());
    let acquire = || async {
        drop(request().await?);
        times.borrow_mut().push(clock.now());
        Ok::<_, Refusal>(())
    };
    let mut task = start(async {
        let requests = stream::iter(0..ITEM_COUNT).map(|_| acquire());
        let mut items = requests.buffer_unordered(buffer_size);
        while let Some(item) = items.next().await {
            item?;
            acquire().await?;
        }
        Ok(())
    });
    while task.is_waiting() {
        let grant_count = times.borrow().len();
        let step = clock
            .until_next_timer()
            .filter(|_| clock.now() < secs(7200));
        clock.advance(step.unwrap_or_else(|| panic!("deadlock after {grant_count} grants")));
    }
    task.into_grant();
    times.into_inner()
}

/// Asserts that `times` keep to `limit`, and end within twice the time of an eager caller.
#[track_caller]
fn assert_pipeline_pace(limit: &Limit, times: &[Duration]) {
    assert_eq!(times.len(), 2 * ITEM_COUNT as usize);
    let (replay, clock) = limiter(limit.clone());
    for &time in times {
        clock.advance(time - clock.now());
        assert_eq!(replay.try_consume(1), Ok(()), "{limit} at {time:?}");
    }
    let (eager, eager_clock) = limiter(limit.clone());
    for _ in times {
        while let Err(refusal) = eager.try_consume(1) {
            eager_clock.advance(refusal.retry_after().unwrap());
        }
    }
    let (elapsed, ideal) = (clock.now(), eager_clock.now());
    assert!(
        elapsed <= 2 * ideal,
        "{limit}: {elapsed:?}, ideal {ideal:?}"
    );
}

/// Each limit with the size of its buffer.
fn list_pipeline_cases() -> impl Iterator<Item = (Limit, usize)> {
    let parsed = [("rate 10/s", 2), ("50/min", 64)];
    let parsed = parsed.map(|(text, size)| (text.parse().unwrap(), size));
    (parsed.into_iter()).chain(timed_kinds(5, SECOND).map(|limit| (limit, 8)))
}

#[test]
fn a_buffered_stream_whose_consumer_also_acquires_finishes_in_twice_the_ideal_time() {
    for (limit, buffer_size) in list_pipeline_cases() {
        let (limiter, clock) = limiter(limit.clone());
        let times = run_pipeline(&clock, buffer_size, || limiter.acquire(1));
        assert_pipeline_pace(&limit, &times);
        assert_eq!((limiter.stats().held, counts(&limiter)), (0, (400, 0)));
    }
}

#[test]
fn a_buffered_stream_of_keyed_requests_finishes() {
    for (limit, buffer_size) in list_pipeline_cases() {
        let (keyed, clock) = keyed(limit.clone());
        let times = run_pipeline(&clock, buffer_size, || keyed.acquire(&1, 1));
        assert_pipeline_pace(&limit, &times);
    }
}

#[test]
fn a_buffered_stream_of_reservations_finishes() {
    for (limit, buffer_size) in list_pipeline_cases() {
        let (limiter, clock) = limiter(limit.clone());
        let times = run_pipeline(&clock, buffer_size, || limiter.reserve(1));
        assert_pipeline_pace(&limit, &times);
    }
}

#[test]
fn a_buffered_stream_of_chains_that_wait_on_their_first_link_finishes() {
    for (limit, buffer_size) in list_pipeline_cases() {
        let (keyed, clock) = keyed(limit.clone());
        let site = limiter_on(&clock, Limit::per_second(1000));
        let request = || Chain::new().take(keyed.key(&1), 1).take(&site, 1).acquire();
        assert_pipeline_pace(&limit, &run_pipeline(&clock, buffer_size, request));
    }
}

#[test]
fn a_buffered_stream_of_chains_that_hold_an_earlier_link_finishes() {
    for (limit, buffer_size) in list_pipeline_cases() {
        let (site, clock) = limiter(limit.clone());
        let keyed = keyed_on(&clock, Limit::per_second(1000));
        let request = || Chain::new().take(keyed.key(&1), 1).take(&site, 1).acquire();
        assert_pipeline_pace(&limit, &run_pipeline(&clock, buffer_size, request));
    }
}

#[test]
fn a_buffered_stream_of_chains_over_two_equal_limits_finishes() {
    for (limit, buffer_size) in list_pipeline_cases() {
        let (site, clock) = limiter(limit.clone());
        let keyed = keyed_on(&clock, limit.clone());
        let request = || Chain::new().take(keyed.key(&1), 1).take(&site, 1).acquire();
        assert_pipeline_pace(&limit, &run_pipeline(&clock, buffer_size, request));
    }
}

#[test]
fn uncommitted_permits_go_to_the_next_waiter_at_the_commit_timeout() {
    for limit in timed_kinds(1, SECOND) {
        let (limiter, clock) = emptied(limit);
        let [unpolled, mut next] = [(); 2].map(|()| queue(limiter.acquire(1)));
        clock.advance(SECOND);
        assert!(unpolled.is_woken());
        clock.advance(COMMIT_TIMEOUT - NS);
        assert!(next.is_waiting());
        clock.advance(NS);
        assert!(next.is_granted());
        assert_eq!((limiter.stats().held, counts(&limiter)), (0, (2, 0)));
    }
}

#[test]
fn uncommitted_permits_go_to_a_request_that_does_not_wait() {
    let (limiter, clock) = emptied(Limit::per_second(1));
    let _unpolled = queue(limiter.acquire(1));
    clock.advance(SECOND);
    clock.advance(COMMIT_TIMEOUT - NS);
    for _ in 0..2 {
        assert_eq!(reason(limiter.try_acquire(1)), Reason::Exhausted);
    }
    clock.advance(NS);
    assert_eq!(limiter.try_consume(1), Ok(()));
}

#[test]
fn a_waiter_that_missed_its_permits_keeps_its_queue_position() {
    let (limiter, clock) = emptied(Limit::fixed_window(1, SECOND));
    let [mut late, mut second, mut third] = [(); 3].map(|()| queue(limiter.acquire(1)));
    clock.advance(SECOND);
    clock.advance(COMMIT_TIMEOUT);
    assert!(second.is_granted() && late.is_waiting());
    clock.advance(SECOND - COMMIT_TIMEOUT);
    assert!(third.is_waiting() && late.is_granted());
    clock.advance(SECOND);
    assert!(third.is_granted());
}

#[test]
fn a_waiter_that_missed_its_permits_still_times_out() {
    let (limiter, clock) = emptied(Limit::per_second(1));
    let mut late = queue(limiter.acquire(1).timeout(ms(1500)));
    let mut next = queue(limiter.acquire(1));
    clock.advance(SECOND);
    clock.advance(COMMIT_TIMEOUT);
    assert!(next.is_granted());
    clock.advance(SECOND);
    assert_eq!(late.reason(), Some(Reason::TimedOut));
    assert_eq!((available(&limiter), counts(&limiter)), (1, (2, 1)));
}

#[test]
fn an_untimed_limit_holds_assigned_permits_until_the_waiter_is_polled() {
    for limit in [Limit::concurrency(1), Limit::fixed_window(1, MS).manual()] {
        let (limiter, clock) = limiter(limit);
        let lease = limiter.try_acquire(1).unwrap();
        let [mut unpolled, mut next] = [(); 2].map(|()| queue(limiter.acquire(1)));
        drop(lease);
        limiter.replenish();
        clock.advance(YEAR);
        assert!(next.is_waiting() && unpolled.is_granted());
    }
}

#[test]
fn waiters_that_are_always_polled_late_are_all_granted_in_order() {
    for poll_delay in [ms(60), ms(120), ms(470)] {
        for limit in timed_kinds(1, SECOND) {
            let (limiter, clock) = emptied(limit.clone());
            let mut tasks: Vec<_> = (0..10).map(|_| queue(limiter.acquire(1))).collect();
            let mut poll_times = [None; 10];
            let mut granted_indices = Vec::new();
            while granted_indices.len() < 10 && clock.now() < secs(20) {
                clock.advance(ms(10));
                for (index, task) in tasks.iter_mut().enumerate() {
                    let is_due = task.is_woken()
                        && *poll_times[index].get_or_insert(clock.now() + poll_delay)
                            <= clock.now();
                    if is_due {
                        poll_times[index] = None;
                        granted_indices.extend(task.take_answer().map(|_| index));
                    }
                }
            }
            let expected: Vec<_> = (0..10).collect();
            assert_eq!(granted_indices, expected, "{limit}, {poll_delay:?} late");
            assert_eq!(counts(&limiter), (11, 0));
        }
    }
}

#[test]
fn waiters_that_are_polled_at_random_times_never_exceed_the_limit() {
    for seed in 0..20 {
        let mut rng = fastrand::Rng::with_seed(seed);
        for limit in timed_kinds(4, ms(200)) {
            let (limiter, clock) = emptied(limit.clone());
            let replay = limiter_on(&clock, limit.clone());
            take(&replay, 4);
            let enqueue = |_| queue(limiter.acquire(rng.u64(1..=4)));
            let mut tasks: Vec<_> = (0..20).map(enqueue).collect();
            while !tasks.is_empty() {
                assert!(clock.now() < MINUTE, "seed {seed}: {limit} is stalled");
                clock.advance(ms(rng.u64(..40)));
                let index = rng.usize(..tasks.len());
                if let Some(result) = tasks[index].take_answer() {
                    let replayed = replay.try_consume(result.unwrap().permits());
                    assert_eq!(replayed, Ok(()), "seed {seed}: {limit}");
                    tasks.remove(index);
                }
            }
        }
    }
}

#[test]
fn a_woken_chain_that_is_not_polled_frees_its_earlier_timed_link() {
    let (keyed, clock) = keyed(Limit::per_minute(1));
    let site = limiter_on(&clock, Limit::per_second(1).starting_with(0));
    let mut chain = queue(Chain::new().take(keyed.key(&1), 1).take(&site, 1).acquire());
    let mut next = queue(keyed.acquire(&1, 1));

    // While the chain waits for its later link, its hold has no commit timeout.
    clock.advance(SECOND - NS);
    assert!(next.is_waiting());
    clock.advance(NS);
    assert!(chain.is_woken());
    clock.advance(COMMIT_TIMEOUT - NS);
    assert!(next.is_waiting());
    clock.advance(NS);
    assert!(next.is_granted());
    assert_eq!(available(&site), 1);

    assert!(chain.is_waiting());
    assert_eq!(available(&site), 1);
    clock.advance(MINUTE);
    assert!(chain.is_granted());
}

#[test]
fn a_chain_that_is_polled_late_is_granted_if_its_permits_are_still_free() {
    let (window, clock) = limiter(Limit::per_minute(1));
    let slots = limiter_on(&clock, Limit::concurrency(1));
    let lease = slots.try_acquire(1).unwrap();
    let mut chain = queue(Chain::new().take(&window, 1).take(&slots, 1).acquire());
    drop(lease);
    clock.advance(SECOND);
    assert_eq!((available(&window), available(&slots)), (1, 0));
    assert!(chain.is_granted());
    assert_eq!((available(&window), available(&slots)), (0, 0));
}
