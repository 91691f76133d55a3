//! Real threads and real executors.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Barrier, mpsc};
use std::thread;

use permitbook::{CancelToken, Chain, Lease, Limit, Limiter, Reason};

use crate::support::*;

/// Starts `threads` together, and returns what each made.
fn race<T: Send>(threads: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let (line, work) = (&Barrier::new(threads), &work);
    thread::scope(|scope| {
        let run = |number| {
            scope.spawn(move || {
                line.wait();
                work(number)
            })
        };
        let runners: Vec<_> = (0..threads).map(run).collect();
        runners.into_iter().map(|t| t.join().unwrap()).collect()
    })
}

fn total_grants(threads: usize, tries: usize, ask: impl Fn() -> bool + Sync) -> usize {
    let grants = race(threads, |_| (0..tries).filter(|_| ask()).count());
    grants.into_iter().sum()
}

#[test]
fn sixteen_threads_get_exactly_the_limit() {
    let (limiter, clock) = limiter(Limit::token_bucket(900, 900, SECOND));
    let grants = total_grants(16, 10_000, || limiter.try_acquire(1).is_ok());
    assert_eq!((grants, counts(&limiter)), (900, (900, 159_100)));
    clock.advance(ms(1100));
    assert_eq!(available(&limiter), 900);
}

#[test]
fn no_thread_is_refused_while_permits_remain() {
    for limit in timed_kinds(40_000, SECOND) {
        let (limiter, clock) = limiter(limit);
        for _ in 0..2 {
            let grants = total_grants(4, 10_000, || limiter.try_acquire(1).is_ok());
            assert_eq!((grants, available(&limiter)), (40_000, 0));
            clock.advance(secs(2));
        }
        assert_eq!(counts(&limiter), (80_000, 0));
    }
}

#[test]
fn refusals_are_counted_exactly_as_threads_come_and_go() {
    let (limiter, _clock) = emptied(Limit::fixed_window(1, SECOND));
    for threads in [1, 1, 5, 2] {
        assert_eq!(
            total_grants(threads, 10_000, || limiter.try_acquire(1).is_ok()),
            0
        );
    }
    assert_eq!(counts(&limiter), (1, 90_000));
}

#[test]
fn no_thread_is_refused_while_a_slot_is_free() {
    let limiter = Limiter::new(Limit::concurrency(4)).unwrap();
    let grants = total_grants(4, 50_000, || limiter.try_acquire(1).is_ok());
    assert_eq!((grants, counts(&limiter)), (200_000, (200_000, 0)));
    assert_eq!(available(&limiter), 4);
}

#[test]
fn leases_taken_on_one_thread_can_be_released_on_another() {
    let limiter = Limiter::new(Limit::concurrency(64)).unwrap();
    let (hand_over, leases) = mpsc::channel::<Lease<'static>>();
    let releaser = thread::spawn(move || leases.into_iter().count());
    race(3, |_| {
        for _ in 0..10_000 {
            let lease = limiter.acquire(2).wait().unwrap();
            hand_over.send(lease.into_owned()).unwrap();
        }
    });
    drop(hand_over);
    assert_eq!(releaser.join().unwrap(), 30_000);
    assert_eq!((available(&limiter), counts(&limiter)), (64, (30_000, 0)));
}

#[test]
fn threads_and_two_executors_are_served_from_one_queue_in_order() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let limiter = Limiter::new(Limit::concurrency(1)).unwrap();
    let (report, served) = mpsc::channel();
    let lease = limiter.try_acquire(1).unwrap();
    for place in 0..12 {
        let (request, report) = (limiter.acquire(1).into_owned(), report.clone());
        let work = move |_lease: Lease<'_>| report.send(place).unwrap();
        match place % 3 {
            0 => drop(thread::spawn(|| request.wait().map(work))),
            1 => drop(runtime.spawn(async { request.await.map(work) })),
            _ => drop(thread::spawn(|| {
                futures_executor::block_on(request).map(work)
            })),
        }
        eventually(|| limiter.stats().queued == place + 1);
    }
    drop((lease, report));
    assert!(served.into_iter().eq(0..12));
}

#[test]
fn threads_and_two_executors_together_never_pass_a_concurrency_limit() {
    let limiter = Limiter::new(Limit::concurrency(5)).unwrap();
    let out = AtomicU64::new(0);
    let work = |permits: u64, _lease: Lease<'_>| {
        assert!(out.fetch_add(permits, SeqCst) + permits <= 5);
        std::hint::spin_loop();
        out.fetch_sub(permits, SeqCst);
    };
    let sizes = || (0..1000).map(|turn| 1 + turn % 4);
    let task = async || {
        for permits in sizes() {
            work(permits, limiter.acquire(permits).await.unwrap());
        }
    };
    let runtime = tokio::runtime::Runtime::new().unwrap();
    race(6, |number| match number % 3 {
        0 => sizes().for_each(|permits| work(permits, limiter.acquire(permits).wait().unwrap())),
        1 => runtime.block_on(task()),
        _ => futures_executor::block_on(task()),
    });
    assert_eq!((available(&limiter), counts(&limiter)), (5, (6000, 0)));
}

#[test]
fn a_token_or_a_close_wakes_a_blocked_thread() {
    let (limiter, _clock) = emptied(Limit::fixed_window(1, MINUTE));
    let token = CancelToken::new();
    thread::scope(|scope| {
        let cancelled = scope.spawn(|| limiter.acquire(1).cancel_on(&token).wait());
        let closed = scope.spawn(|| limiter.reserve(1).wait());
        eventually(|| limiter.stats().queued == 2);
        token.cancel();
        assert_eq!(reason(cancelled.join().unwrap()), Reason::Abandoned);
        limiter.close();
        assert_eq!(reason(closed.join().unwrap()), Reason::Closed);
    });
}

#[test]
fn a_stray_unpark_does_not_end_a_wait() {
    let (limiter, clock) = emptied(Limit::fixed_window(1, MINUTE));
    thread::scope(|scope| {
        let blocked = scope.spawn(|| {
            thread::current().unpark();
            limiter.acquire(1).wait()
        });
        eventually(|| limiter.stats().queued == 1);
        blocked.thread().unpark();
        clock.advance(MINUTE);
        assert!(blocked.join().unwrap().is_ok());
    });
    assert_eq!((available(&limiter), counts(&limiter)), (0, (2, 0)));
}

#[test]
fn a_key_that_is_swept_while_sixteen_threads_ask_keeps_its_limit() {
    let (slots, _clock) = keyed(Limit::concurrency(15));
    for round in 0..50 {
        drop(slots.try_acquire(&0, 1));
        let leases = race(17, |number| {
            if number == 0 {
                (1..200).for_each(|key| drop(slots.try_acquire(&(round * 200 + key), 1)));
                return None;
            }
            slots.try_acquire(&0, 1).ok()
        });
        assert_eq!(leases.iter().flatten().count(), 15);
    }
}

#[test]
fn max_keys_is_exact_under_contention() {
    let builder = permitbook::Keyed::<u64>::builder(Limit::fixed_window(1, YEAR));
    let keyed = builder.max_keys(1000).build().unwrap();
    let next_key = AtomicU64::new(0);
    let ask = || keyed.try_acquire(&next_key.fetch_add(1, SeqCst), 1).is_ok();
    assert_eq!((total_grants(4, 1000, ask), keyed.len()), (1000, 1000));
}

#[test]
fn chains_listed_in_opposite_orders_do_not_deadlock() {
    let [left, right] = [(); 2].map(|()| Limiter::new(Limit::concurrency(1)).unwrap());
    let (keys, _clock) = keyed(Limit::concurrency(1));
    race(4, |number| {
        let (first, second) = [(&left, &right), (&right, &left)][number % 2];
        let (one, other) = [(1, 2), (2, 1)][number / 2];
        for _ in 0..1000 {
            let chain = Chain::new().take(first, 1).take(keys.key(&one), 1);
            let chain = chain.take(second, 1).take(keys.key(&other), 1);
            drop(chain.acquire().wait().unwrap());
        }
    });
    for limiter in [left, right] {
        assert_eq!((available(&limiter), counts(&limiter)), (1, (4000, 0)));
    }
}

#[test]
fn racing_chains_spend_the_same_on_every_link() {
    let (site, clock) = limiter(Limit::fixed_window(5000, MINUTE));
    let users = keyed_on(&clock, Limit::fixed_window(3000, MINUTE));
    let grants = race(4, |number| {
        let user = number as u64 % 2;
        let ask = || Chain::new().take(&site, 1).take(users.key(&user), 1);
        (0..4000).filter(|_| ask().try_acquire().is_ok()).count()
    });
    assert_eq!((grants.iter().sum::<usize>(), available(&site)), (5000, 0));
    let left = [0, 1].map(|user| users.stats_of(&user).available);
    assert_eq!(left[0] + left[1], 1000);
}
