//! What limiters allocate. A binary of its own, because it replaces the allocator.

#![cfg(not(permitbook_loom))]

#[expect(dead_code, reason = "the suite uses the rest")]
#[path = "suite/support.rs"]
mod support;

use std::pin::pin;
use std::task::{Context, Waker};

use allocation_counter::measure;
use permitbook::{CancelToken, Chain, Keyed, Limit, Limiter, PreparedChain, Reason, Tier};
use support::*;

/// Runs `round` once for whatever is set up on first use, and then counts.
#[track_caller]
fn assert_allocates_nothing(limit: &Limit, mut round: impl FnMut()) {
    round();
    let allocations = measure(|| (0..500).for_each(|_| round())).count_total;
    assert_eq!(allocations, 0, "{limit:?}");
}

/// The value, and the heap bytes that it keeps.
fn weigh<T>(make: impl FnOnce() -> T) -> (T, i64) {
    let mut made = None;
    let bytes = measure(|| made = Some(make())).bytes_current;
    (made.unwrap(), bytes)
}

fn poll_once(future: impl Future) {
    let poll = pin!(future).poll(&mut Context::from_waker(Waker::noop()));
    assert!(poll.is_ready());
}

#[test]
fn a_grant_that_does_not_wait_allocates_nothing() {
    for limit in all_kinds(5000, SECOND) {
        let (manual, clock) = limiter(limit.clone());
        for limiter in [manual, Limiter::new(limit.clone()).unwrap()] {
            assert_allocates_nothing(&limit, || {
                clock.advance(ms(7));
                drop(limiter.try_acquire(1).unwrap().into_owned());
                drop(limiter.try_acquire_with_quota(1).0.unwrap());
                drop(limiter.acquire(1).timeout(SECOND).wait().unwrap());
                poll_once(limiter.acquire(1).into_owned());
                limiter.try_reserve(2).unwrap().settle(1);
            });
        }
    }
}

#[test]
fn a_grant_under_a_token_allocates_nothing() {
    let (limit, token) = (Limit::concurrency(1), CancelToken::new());
    let limiter = Limiter::new(limit.clone()).unwrap();
    assert_allocates_nothing(&limit, || poll_once(limiter.acquire(1).cancel_on(&token)));
}

#[test]
fn a_refusal_allocates_nothing() {
    for limit in all_kinds(5, YEAR) {
        let limiter = Limiter::new(limit.clone()).unwrap();
        let _held = (limiter.try_acquire(3), limiter.try_reserve(2));
        assert_allocates_nothing(&limit, || {
            for permits in [0, 1, 1, 6] {
                assert!(limiter.try_acquire(permits).is_err());
                assert!(limiter.acquire(permits).timeout(ms(0)).wait().is_err());
            }
        });
    }
}

#[test]
fn a_refusal_beside_a_hold_and_a_long_history_allocates_nothing() {
    let limit = Limit::at_most(500, MINUTE);
    let (limiter, _clock) = limiter(limit.clone());
    let _held = limiter.try_reserve(500).unwrap();
    assert_allocates_nothing(&limit, || assert!(limiter.try_acquire(1).is_err()));
}

#[test]
fn segments_without_a_grant_take_no_memory() {
    let limit = Limit::sliding_window(1, MINUTE, 1000);
    let (keyed, clock) = keyed(limit.clone());
    drop(keyed.try_acquire(&1, 1).unwrap());
    assert_allocates_nothing(&limit, || {
        clock.advance(ms(100));
        assert!(keyed.try_acquire(&1, 1).is_err());
    });
}

#[test]
fn trying_a_known_key_allocates_nothing() {
    for limit in all_kinds(300, YEAR) {
        let keyed = Keyed::<String>::new(limit.clone()).unwrap();
        let _keeps_the_key = keyed.try_acquire("ann", 1).unwrap();
        assert_allocates_nothing(&limit, || {
            drop(keyed.try_acquire("ann", 1));
            assert!(keyed.try_acquire("ann", 300).is_err());
            assert!(keyed.try_acquire("a stranger", 301).is_err());
        });
    }
}

#[test]
fn trying_a_chain_allocates_nothing() {
    for limit in all_kinds(5000, YEAR) {
        let users = Keyed::<String>::new(limit.clone()).unwrap();
        let _keeps_the_key = users.try_acquire("ann", 1).unwrap();
        let [site, tokens] = [(); 2].map(|()| Limiter::new(limit.clone()).unwrap());
        let slots = Limiter::new(Limit::concurrency(1)).unwrap();
        let chain = || {
            let chain = Chain::new().take(&site, 1).take(users.key("ann"), 1);
            chain.take(&slots, 1)
        };
        assert_allocates_nothing(&limit, || {
            let lease = chain().try_acquire();
            assert!(chain().try_acquire().is_err());
            drop(lease);
            drop(chain().reserve(&tokens, 1).try_acquire());
            assert!(chain().take(&tokens, 5001).try_acquire().is_err());
        });
    }
}

#[test]
fn a_limiter_that_was_never_contended_takes_under_a_kilobyte() {
    for size in [1, 100, 1_000_000, u64::MAX] {
        for limit in all_kinds(size, SECOND) {
            let (_limiter, heap) = weigh(|| {
                // As with default features. Handles for metrics and tracing come on top.
                let limiter = Limiter::builder(limit.clone()).silent().build().unwrap();
                (0..100).for_each(|_| drop(limiter.try_acquire(1)));
                limiter
            });
            let bytes = heap as usize + size_of::<Limiter>();
            assert!(bytes < 1024, "{bytes} bytes for {limit:?}");
        }
    }
}

#[test]
fn a_crowd_of_waiters_leaves_little_behind() {
    let (limiter, _clock) = limiter(Limit::concurrency(50_000));
    let ((), kept) = weigh(|| {
        let lease = limiter.try_acquire(50_000).unwrap();
        let waiter = |place: u64| queue(limiter.acquire(1).timeout(secs(1 + place % 7)));
        let mut crowd: Vec<_> = (0..50_000).map(waiter).collect();
        drop(lease);
        assert!(crowd.iter_mut().all(Task::is_granted));
    });
    assert!(kept < 4096, "{kept} bytes");
}

#[test]
fn a_long_lived_token_keeps_nothing_for_requests_that_are_over() {
    let ((limiter, _clock), token) = (limiter(Limit::concurrency(1)), CancelToken::new());
    let _lease = limiter.try_acquire(1).unwrap();
    let round = || drop(queue(limiter.acquire(1).timeout(SECOND).cancel_on(&token)));
    round();
    assert_eq!(weigh(|| (0..1000).for_each(|_| round())).1, 0);
}

#[test]
fn dropping_everything_frees_everything() {
    // Limiters with the same name share their metric keys. Hold a reference to them, so that
    // concurrent tests cannot cause them to be allocated or freed during the measurement.
    let (key_owner, _clock) = limiter(Limit::concurrency(1));
    drop(key_owner.try_acquire(1));
    let clock = permitbook::ManualClock::new();
    let life = || {
        let limit = Limit::at_most(1, SECOND).starting_with(0);
        let (site, users) = (limiter_on(&clock, limit.clone()), keyed_on(&clock, limit));
        users.pause_key_for(&2, MINUTE).unwrap();
        users.set_key_limit(&3, Limit::rate(1, SECOND, 1)).unwrap();
        let chain = Chain::new().take(&site, 1).take(users.key(&1), 1);
        let waiter = queue(chain.acquire().timeout(MINUTE).into_owned());
        drop((site, users));
        drop(waiter);
    };
    life();
    assert_eq!(weigh(life).1, 0);
}

#[test]
fn a_million_keys_stay_within_their_memory_budget() {
    const KEYS: u64 = 1_000_000;
    let budgets = [56, 56, 96, 56, 96, 56];
    std::thread::scope(|scope| {
        for (limit, budget) in all_kinds(10, MINUTE).zip(budgets) {
            scope.spawn(move || {
                let (keyed, clock) = keyed(limit.clone());
                let rounds = if budget == 96 { 3 } else { 1 };
                let ((), bytes) = weigh(|| {
                    for _ in 0..rounds {
                        // A lease that is never returned keeps a concurrency key in the table.
                        (0..KEYS).for_each(|key| std::mem::forget(keyed.try_acquire(&key, 1)));
                        clock.advance(secs(16));
                    }
                });
                let per_key = bytes as f64 / KEYS as f64;
                println!("{per_key:.1} bytes a key for {limit:?}");
                assert_eq!(keyed.len() as u64, KEYS);
                assert!(per_key <= f64::from(budget));
            });
        }
    });
}

#[test]
fn the_table_shrinks_after_a_flood() {
    let (keyed, clock) = keyed(Limit::fixed_window(10, SECOND));
    let ((), flood) = weigh(|| (0..200_000).for_each(|key| drop(keyed.try_acquire(&key, 1))));
    let ((), change) = weigh(|| {
        for call in 0..400_000 {
            clock.advance(MS);
            drop(keyed.try_acquire(&(call % 100), 1));
        }
    });
    let left = flood + change;
    assert!(left < flood / 50, "{left} of {flood} bytes");
}

#[test]
fn a_keyed_request_that_does_not_wait_allocates_nothing() {
    for limit in all_kinds(50_000, YEAR) {
        let keyed = Keyed::<String>::new(limit.clone()).unwrap();
        let _keeps_the_key = keyed.try_acquire("ann", 1).unwrap();
        assert_allocates_nothing(&limit, || {
            poll_once(keyed.acquire("ann", 1));
            poll_once(keyed.consume("ann", 1).into_owned());
            poll_once(keyed.reserve("ann", 2));
            drop(keyed.acquire("ann", 1).timeout(SECOND).wait().unwrap());
            keyed.reserve("ann", 2).wait().unwrap().settle(1);
            keyed.try_reserve("ann", 2).unwrap().cancel();
        });
    }
}

#[test]
fn an_exempt_key_allocates_nothing() {
    let limit = Limit::per_day(1);
    let builder = Keyed::<String>::builder(limit.clone()).tiers(|_| Tier::Exempt);
    let keyed = builder.build().unwrap();
    assert_allocates_nothing(&limit, || {
        for key in ["ann", "a longer key"] {
            keyed.try_consume(key, 5).unwrap();
            poll_once(keyed.acquire(key, 5));
            keyed.reserve(key, 5).wait().unwrap().settle(1);
            drop(Chain::new().take(keyed.key(key), 5).try_acquire().unwrap());
        }
    });
}

#[test]
fn an_awaited_chain_that_does_not_wait_allocates_nothing() {
    for limit in all_kinds(50_000, YEAR) {
        let users = Keyed::<String>::new(limit.clone()).unwrap();
        let _keeps_the_key = users.try_acquire("ann", 1).unwrap();
        let tokens = Limiter::new(limit.clone()).unwrap();
        let slots = Limiter::new(Limit::concurrency(1)).unwrap();
        let builder = PreparedChain::builder().take(&users).take(&slots);
        let prepared = builder.reserve(&tokens).build().unwrap();
        let chain = || {
            let chain = Chain::new().take(users.key("ann"), 1).take(&slots, 1);
            chain.reserve(&tokens, 2).acquire()
        };
        assert_allocates_nothing(&limit, || {
            poll_once(chain());
            poll_once(chain().into_owned());
            drop(chain().timeout(SECOND).wait().unwrap());
            poll_once(prepared.acquire(&["ann"], &[1, 1, 2]));
            let mut lease = prepared.try_acquire(&["ann"], &[1, 1, 2]).unwrap();
            lease.settle_at(2, 1).unwrap();
        });
    }
}

#[test]
fn an_awaited_chain_that_is_refused_without_waiting_allocates_nothing() {
    let limit = Limit::per_day(1);
    let (limiter, _clock) = emptied(limit.clone());
    assert_allocates_nothing(&limit, || {
        let request = Chain::new().take(&limiter, 1).acquire();
        assert!(request.timeout(SECOND).wait().is_err());
    });
}

#[test]
fn set_limit_on_many_keys_needs_no_memory_for_each_key() {
    const KEY_COUNT: u64 = 100_000;
    let (keyed, _clock) = keyed(Limit::per_minute(10));
    (0..KEY_COUNT).for_each(|key| keyed.try_consume(&key, 3).unwrap());
    for limit in timed_kinds(20, MINUTE) {
        let peak_bytes = measure(|| keyed.set_limit(limit.clone()).unwrap()).bytes_max;
        assert!(peak_bytes < 2 * KEY_COUNT, "{peak_bytes} bytes for {limit}");
        assert_eq!(keyed.quota(&7).remaining, 17);
    }
    assert_eq!(keyed.len() as u64, KEY_COUNT);
}

#[test]
fn a_paused_key_takes_about_100_bytes() {
    const KEY_COUNT: u64 = 1_000_000;
    let (keyed, _clock) = keyed(Limit::per_minute(10));
    let pause = |key| keyed.pause_key_for(&key, 15 * MINUTE).unwrap();
    let ((), bytes) = weigh(|| (0..KEY_COUNT).for_each(pause));
    let bytes_per_key = bytes as f64 / KEY_COUNT as f64;
    assert_eq!(keyed.len() as u64, KEY_COUNT);
    assert!(bytes_per_key <= 110.0, "{bytes_per_key:.1} bytes a key");
}

#[test]
fn the_table_shrinks_around_paused_keys_and_after_its_pinned_keys_are_released() {
    let (keyed, clock) = keyed(Limit::fixed_window(10, SECOND));
    let insert_keys = || (1000..100_000).for_each(|key| keyed.try_consume(&key, 1).unwrap());
    let ((), flood_bytes) = weigh(insert_keys);
    let run_sweeps = || {
        for call in 0..100_000 {
            clock.advance(MS);
            _ = keyed.try_consume(&(500 + call % 100), 1);
        }
    };
    let ((), change) = weigh(|| {
        (0..100).for_each(|key| keyed.pause_key_for(&key, YEAR).unwrap());
        let pins: Vec<_> = (100..200).map(|key| keyed.try_reserve(&key, 1)).collect();
        run_sweeps();
        drop(pins);
        run_sweeps();
    });
    let kept_bytes = flood_bytes + change;
    assert!(
        kept_bytes < flood_bytes / 20,
        "{kept_bytes} of {flood_bytes}"
    );
    assert!((0..100).all(|key| reason(keyed.try_acquire(&key, 1)) == Reason::Paused));
}

#[test]
fn keys_with_equal_requested_limits_share_them_and_an_unchanged_one_allocates_nothing() {
    const KEY_COUNT: u64 = 200_000;
    let weigh_keys = |plans: &[Limit]| {
        let (keyed, _clock) = keyed(Limit::fixed_window(1000, YEAR));
        let ((), bytes) = weigh(|| {
            for (key, plan) in (0..KEY_COUNT).zip(plans.iter().cycle()) {
                keyed.try_consume(&key, 1).unwrap();
                drop(keyed.key_with_limit(&key, plan));
            }
        });
        assert_allocates_nothing(&plans[0], || {
            let chain = Chain::new().take(keyed.key_with_limit(&0, &plans[0]), 1);
            drop(chain.try_acquire().unwrap());
        });
        bytes
    };
    let plans: Vec<_> = (1000..1040).map(|n| Limit::fixed_window(n, YEAR)).collect();
    let extra_bytes = weigh_keys(&plans) - weigh_keys(&plans[..1]);
    assert!(extra_bytes < 40 * KEY_COUNT as i64, "{extra_bytes} bytes");
}

#[test]
fn a_queue_that_never_empties_keeps_nothing_for_past_tenants() {
    let (limiter, _clock) = limiter(Limit::concurrency(1));
    let _lease = limiter.try_acquire(1).unwrap();
    let _first = queue(limiter.acquire(1).tenant("first"));
    let visit = |tenant: u64| {
        drop(queue(
            limiter.acquire(1).priority(tenant as u8).tenant(tenant),
        ))
    };
    (0..1000).for_each(visit);
    let ((), kept) = weigh(|| (1000..20_000).for_each(visit));
    assert_eq!(kept, 0);
}
