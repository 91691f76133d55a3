//! Races in the real engine, in every interleaving that loom can find.
//!
//! ```text
//! RUSTFLAGS="--cfg permitbook_loom" cargo test -p permitbook --test loom --release --target-dir target/loom
//! ```
//!
//! A waiter is polled again only if its waker fired, so a lost wake-up leaves it waiting.

#![cfg(permitbook_loom)]

#[expect(dead_code, reason = "the suite uses the rest")]
#[path = "suite/support.rs"]
mod support;

use std::assert_matches;

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::thread::{self, JoinHandle};
use permitbook::{CancelToken, Chain, Keyed, Limit, Limiter, Order, Reason};
use support::*;

/// Explores `race` with up to four forced switches, or `LOOM_MAX_PREEMPTIONS`.
fn explore(race: impl Fn() + Send + Sync + 'static) {
    explore_bounded(4, race);
}

/// Like [`explore`], with another default for the number of forced switches.
fn explore_bounded(max_preemptions: usize, race: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(max_preemptions);
    model.max_branches = 10_000;
    model.check(race);
}

/// Runs `work` on another thread, with its own clone of `shared`.
fn meanwhile<S: Clone + 'static, T: 'static>(
    shared: &S,
    work: impl FnOnce(S) -> T + 'static,
) -> JoinHandle<T> {
    let shared = shared.clone();
    thread::spawn(move || work(shared))
}

fn grants(limiter: &Limiter, tries: usize) -> u64 {
    (0..tries)
        .filter(|_| limiter.try_acquire(1).is_ok())
        .count() as u64
}

#[test]
fn release_against_cancel() {
    explore(|| {
        let (limiter, _clock) = limiter(Limit::concurrency(1));
        let (lease, token) = (
            limiter.try_acquire(1).unwrap().into_owned(),
            CancelToken::new(),
        );
        let mut first = queue(limiter.acquire(1).cancel_on(&token));
        let mut second = queue(limiter.acquire(1));
        let release = thread::spawn(move || drop(lease));
        let cancel = meanwhile(&token, |token| token.cancel());
        first.poll();
        release.join().unwrap();
        cancel.join().unwrap();

        // The second must not have to wait until the first is polled.
        let refused = u64::from(second.is_granted());
        assert!(!first.is_waiting());
        assert_eq!(first.is_granted(), refused == 0);
        drop(first);
        assert!(second.is_granted());
        drop(second);
        assert_eq!(
            (available(&limiter), counts(&limiter)),
            (1, (3 - refused, refused))
        );
    });
}

#[test]
fn release_against_a_dropped_future() {
    explore(|| {
        let (limiter, _clock) = limiter(Limit::concurrency(1));
        let lease = limiter.try_acquire(1).unwrap().into_owned();
        let [first, mut second] = [(); 2].map(|()| queue(limiter.acquire(1)));
        let release = thread::spawn(move || drop(lease));
        drop(first);
        release.join().unwrap();
        assert!(second.is_granted());
        assert_eq!((available(&limiter), counts(&limiter)), (0, (2, 1)));
    });
}

#[test]
fn release_against_a_thread_that_starts_to_wait() {
    explore(|| {
        let (limiter, _clock) = limiter(Limit::concurrency(1));
        let lease = limiter.try_acquire(1).unwrap().into_owned();
        let release = thread::spawn(move || drop(lease));
        drop(limiter.acquire(1).wait().unwrap());
        release.join().unwrap();
        assert_eq!((available(&limiter), counts(&limiter)), (1, (2, 0)));
    });
}

#[test]
fn cancel_against_a_request_that_starts_to_wait() {
    explore(|| {
        let (limiter, clock) = emptied(Limit::fixed_window(1, SECOND));
        let token = CancelToken::new();
        let cancel = meanwhile(&token, |token| token.cancel());
        let mut waiter = start(limiter.acquire(1).cancel_on(&token));
        cancel.join().unwrap();
        assert_eq!(
            (limiter.stats().queued, clock.until_next_timer()),
            (0, None)
        );
        assert_eq!(waiter.reason(), Some(Reason::Abandoned));
        assert_eq!(counts(&limiter), (1, 1));
    });
}

#[test]
fn eviction_against_cancel() {
    explore(|| {
        let (limiter, _clock) = with_queue(Limit::concurrency(1), 1, Order::NewestFirst);
        let (lease, token) = (limiter.try_acquire(1).unwrap(), CancelToken::new());
        let mut old = queue(limiter.acquire(1).cancel_on(&token));
        let cancel = meanwhile(&token, |token| token.cancel());
        let mut evictor = queue(limiter.acquire(1));
        assert_matches!(
            old.reason(),
            Some(Reason::Evicted | Reason::Abandoned) | None
        );
        drop(old);
        let mut reuses_the_slot = queue(limiter.acquire(1));
        cancel.join().unwrap();

        drop(lease);
        assert_eq!(evictor.reason(), Some(Reason::Evicted));
        assert!(reuses_the_slot.is_granted());
        assert_eq!((limiter.stats().queued, counts(&limiter)), (0, (2, 2)));
    });
}

#[test]
fn timer_against_release() {
    explore(|| {
        let (limiter, clock) = limiter(Limit::concurrency(1));
        let lease = limiter.try_acquire(1).unwrap().into_owned();
        let mut impatient = queue(limiter.acquire(1).timeout(SECOND));
        let mut patient = queue(limiter.acquire(1).timeout(MINUTE));
        let timer = meanwhile(&clock, |clock| clock.advance(secs(2)));
        drop(lease);
        impatient.poll();
        timer.join().unwrap();

        assert!(!impatient.is_waiting());
        assert_eq!(patient.is_granted(), !impatient.is_granted());
        clock.advance(MINUTE);
        assert!(!patient.is_waiting());
        drop((impatient, patient));
        assert_eq!((available(&limiter), counts(&limiter)), (1, (2, 1)));
        assert_eq!(clock.until_next_timer(), None);
    });
}

#[test]
fn timer_against_a_request_that_sets_it() {
    explore(|| {
        let (limiter, clock) = emptied(Limit::token_bucket(2, 1, SECOND));
        let mut first = queue(limiter.acquire(1));
        let timer = meanwhile(&clock, |clock| clock.advance(SECOND));
        let mut second = queue(limiter.acquire(1).timeout(ms(2500)));
        first.poll();
        timer.join().unwrap();
        assert!(first.is_granted() && second.is_waiting());
        clock.advance(SECOND);
        assert!(second.is_granted());
        assert_eq!(clock.until_next_timer(), None);
    });
}

#[test]
fn two_requests_that_both_move_the_timer() {
    explore(|| {
        let (limiter, clock) = limiter(Limit::concurrency(1));
        let _lease = limiter.try_acquire(1).unwrap();
        let early = meanwhile(&limiter, |limiter| {
            queue(limiter.acquire(1).timeout(SECOND).into_owned())
        });
        let mut late = queue(limiter.acquire(1).timeout(MINUTE));
        let mut early = early.join().unwrap();
        clock.advance(SECOND);
        assert!(!early.is_waiting() && late.is_waiting());
        clock.advance(MINUTE);
        assert!(!late.is_waiting());
    });
}

#[test]
fn fast_grant_against_recall() {
    explore(|| {
        let (limiter, _clock) = limiter(Limit::fixed_window(4, SECOND).manual());
        take(&limiter, 1);
        let fast = meanwhile(&limiter, |limiter| grants(&limiter, 2));
        let recalled = limiter.try_reserve(2).map_or(0, |held| held.estimate());
        let fast = fast.join().unwrap();
        assert_matches!((fast, recalled), (1, 2) | (2, 0));
        assert_eq!(available(&limiter), 3 - fast - recalled);
        assert_eq!(counts(&limiter), (3, 1));
    });
}

#[test]
fn fast_grants_that_contend_and_split_into_lanes() {
    explore(|| {
        let (limiter, _clock) = limiter(Limit::fixed_window(6, SECOND).manual());
        take(&limiter, 1);
        let other = meanwhile(&limiter, |limiter| grants(&limiter, 3));
        assert_eq!(grants(&limiter, 3) + other.join().unwrap(), 5);
        assert_eq!((available(&limiter), counts(&limiter)), (0, (6, 1)));
    });
}

#[test]
fn fast_grant_against_the_end_of_a_window() {
    explore(|| {
        let (limiter, clock) = limiter(Limit::fixed_window(2, SECOND));
        take(&limiter, 1);
        let straggler = meanwhile(&limiter, |limiter| grants(&limiter, 1));
        clock.advance(SECOND);
        let in_new_window = grants(&limiter, 2);
        let total = in_new_window + straggler.join().unwrap();
        assert!(in_new_window >= 1 && total >= 2);
        assert_eq!(
            (available(&limiter), counts(&limiter)),
            (0, (1 + total, 3 - total))
        );
    });
}

#[test]
fn a_repeated_refusal_against_a_release() {
    explore(|| {
        let (limiter, _clock) = limiter(Limit::concurrency(2));
        let [released, _kept] = [(); 2].map(|()| limiter.try_acquire(1).unwrap());
        assert!(limiter.try_acquire(1).is_err());
        let other = meanwhile(&limiter, |limiter| limiter.try_acquire(2).is_ok());
        drop(released);
        take(&limiter, 1);
        assert!(!other.join().unwrap());
        assert_eq!((available(&limiter), counts(&limiter)), (1, (3, 2)));
    });
}

#[test]
fn a_lease_orders_the_work_done_under_it() {
    explore(|| {
        let (limiter, _clock) = limiter(Limit::concurrency(1));
        take(&limiter, 1);
        // loom fails an access that no earlier one happens before. The pointer is never read.
        let work = |(limiter, cell): (Limiter, Arc<UnsafeCell<()>>)| {
            let lease = limiter.try_acquire(1);
            lease.map(|_lease| cell.with_mut(|_| ())).is_ok()
        };
        let shared = (limiter, Arc::new(UnsafeCell::new(())));
        let other = meanwhile(&shared, work);
        assert!(work(shared) | other.join().unwrap());
    });
}

#[test]
fn settle_against_a_waiter() {
    explore(|| {
        let (limiter, clock) = limiter(Limit::fixed_window(4, SECOND));
        let reservation = limiter.try_reserve(3).unwrap().into_owned();
        let settle = thread::spawn(move || reservation.settle(2));
        let [mut fits, mut must_wait] = [2, 1].map(|permits| start(limiter.acquire(permits)));
        settle.join().unwrap();
        assert!(fits.is_granted() && must_wait.is_waiting());
        clock.advance(SECOND);
        assert!(must_wait.is_granted());
        assert_eq!(available(&limiter), 3);
    });
}

#[test]
fn set_limit_against_a_grant() {
    explore(|| {
        let (limiter, _clock) = limiter(Limit::concurrency(3));
        let earlier = [(); 2].map(|()| limiter.try_acquire(1).unwrap());
        let racer = meanwhile(&limiter, |limiter| {
            limiter.try_acquire(1).ok().map(|lease| lease.into_owned())
        });
        limiter.set_limit(Limit::concurrency(1)).unwrap();
        assert!(limiter.try_acquire(1).is_err());
        let raced = racer.join().unwrap();
        drop(earlier);
        assert_eq!(limiter.try_acquire(1).is_ok(), raced.is_none());
        drop(raced);
        assert_eq!(available(&limiter), 1);
    });
}

#[test]
fn opposite_chains_that_wait() {
    explore(|| {
        // Two links of one sort are ordered by address, which would differ between loom's runs.
        let (shared, clock) = limiter(Limit::concurrency(1));
        let links = (shared, keyed_on(&clock, Limit::concurrency(1)));
        let (shared, users) = &links;
        let blocker = shared.try_acquire(1).unwrap();
        let other = meanwhile(&links, |(shared, users)| {
            let chain = Chain::new().take(users.key(&1), 1).take(&shared, 1);
            start(chain.acquire().into_owned())
        });
        let chain = Chain::new().take(shared, 1).take(users.key(&1), 1);
        let mut mine = start(chain.acquire().into_owned());
        drop(blocker);
        mine.poll();

        let mut chains = [mine, other.join().unwrap()];
        let granted = chains.each_mut().map(Task::is_granted);
        assert_ne!(granted[0], granted[1]);
        chains.rotate_left(usize::from(granted[1]));
        let [first, mut second] = chains;
        drop(first);
        assert!(second.is_granted());
        drop(second);
        assert_eq!((available(shared), users.stats_of(&1).available), (1, 1));
    });
}

#[test]
fn opposite_chains_that_try() {
    explore(|| {
        let (window, clock) = limiter(Limit::fixed_window(2, SECOND).manual());
        let links = [window, limiter_on(&clock, Limit::concurrency(3))];
        links.iter().for_each(|link| take(link, 1));
        let run = |first: &Limiter, second: &Limiter| {
            let chain = Chain::new().take(first, 1).take(second, 1);
            chain.try_acquire().is_ok()
        };
        let other = meanwhile(&links, move |[window, slots]| run(&slots, &window));
        assert_ne!(run(&links[0], &links[1]), other.join().unwrap());
        assert_eq!(links.each_ref().map(available), [0, 3]);
        assert_eq!(links.each_ref().map(counts), [(2, 1), (2, 0)]);
    });
}

#[test]
fn pause_against_a_chain_that_collects() {
    explore(|| {
        let (window, clock) = limiter(Limit::fixed_window(1, MINUTE));
        let slot = limiter_on(&clock, Limit::concurrency(1));
        let lease = slot.try_acquire(1).unwrap();
        let mut chain = queue(Chain::new().take(&window, 1).take(&slot, 1).acquire());
        let pause = meanwhile(&window, |window| {
            window.pause_for(SECOND);
            counts(&window).0
        });
        drop(lease);
        chain.poll();
        let granted_before_the_pause = pause.join().unwrap() == 1;
        assert_eq!(chain.is_granted(), granted_before_the_pause);
        clock.advance(SECOND);
        assert!(chain.is_granted());
        assert_eq!((available(&window), available(&slot)), (0, 0));
    });
}

fn room_for_one_key() -> Keyed<u64> {
    let builder = Keyed::builder(Limit::concurrency(1)).max_keys(1);
    builder
        .clock(permitbook::ManualClock::new())
        .build()
        .unwrap()
}

#[test]
fn sweep_against_a_grant() {
    explore(|| {
        let keyed = room_for_one_key();
        drop(keyed.try_acquire(&1, 1).unwrap());
        let ask = |keyed: &Keyed<u64>, key| Some(keyed.try_acquire(&key, 1).ok()?.into_owned());
        // The table is full, so the new key sweeps the idle one.
        let sweeper = meanwhile(&keyed, move |keyed| ask(&keyed, 2));
        let leases = [ask(&keyed, 1), ask(&keyed, 1), sweeper.join().unwrap()];
        assert_eq!((leases.iter().flatten().count(), keyed.len()), (1, 1));
        drop(leases);
        assert!(keyed.try_acquire(&3, 1).is_ok());
    });
}

#[test]
fn a_key_losing_its_last_waiter_against_one_that_starts_to_wait() {
    explore(|| {
        let keyed = room_for_one_key();
        let lease = keyed.try_acquire(&1, 1).unwrap().into_owned();
        let leaving = queue(keyed.acquire(&1, 1).into_owned());
        let leave = thread::spawn(move || drop((leaving, lease)));
        let mut arriving = start(keyed.acquire(&1, 1));
        leave.join().unwrap();
        assert!(arriving.is_granted());
        assert_eq!(reason(keyed.try_acquire(&1, 1)), Reason::Exhausted);
        drop(arriving);
        assert!(keyed.try_acquire(&2, 1).is_ok());
        assert_eq!((keyed.stats().granted, keyed.stats().refused), (3, 2));
    });
}

#[test]
fn a_cached_reservation_and_its_settlement_against_a_drain() {
    explore(|| {
        let (limiter, _clock) = limiter(Limit::fixed_window(8, SECOND).manual());
        take(&limiter, 1);
        let other = meanwhile(&limiter, |limiter| {
            limiter.try_reserve(3).unwrap().settle(2);
        });
        let stats = limiter.stats();
        assert_matches!(
            (stats.available, stats.held, stats.granted),
            (7, 0, 1) | (4, 3, 2) | (5, 0, 2)
        );
        // This refills the cache, so the settlement can meet a hold that is not its own.
        let reservations = [1, 3].map(|estimate| limiter.try_reserve(estimate).unwrap());
        other.join().unwrap();
        assert_eq!((available(&limiter), limiter.stats().held), (1, 4));
        reservations.into_iter().for_each(|held| held.cancel());
        assert_eq!((available(&limiter), counts(&limiter)), (5, (4, 0)));
    });
}

#[test]
fn a_cached_settlement_against_the_end_of_a_window() {
    explore(|| {
        let (limiter, clock) = limiter(Limit::fixed_window(4, SECOND));
        take(&limiter, 1);
        let reservation = limiter.try_reserve(3).unwrap().into_owned();
        let settle = thread::spawn(move || reservation.settle(2));
        clock.advance(SECOND);
        let during = limiter.stats();
        settle.join().unwrap();
        let after = limiter.stats();
        // A hold that outlasts its window is charged to the next one.
        assert_matches!(
            (during.available, during.held, after.available, after.held),
            (4, 0, 4, 0) | (2, 0, 2, 0) | (1, 3, 2, 0)
        );
    });
}

/// Returns two timed limiters in lock order, with `remaining` permits in their caches.
///
/// Lock order is by address, which differs between loom's runs. It is found from the order in
/// which a waiting chain queues on its links.
fn create_limiters_in_lock_order(remaining: [u64; 2]) -> [Limiter; 2] {
    let clock = permitbook::ManualClock::new();
    let limit = Limit::fixed_window(4, SECOND).starting_with(0);
    let mut limiters = [(); 2].map(|()| limiter_on(&clock, limit.clone()));
    let chain = Chain::new().take(&limiters[0], 1).take(&limiters[1], 1);
    let waiter = queue(chain.acquire());
    let [_, first_index] = limiters.each_ref().map(|link| link.stats().queued as usize);
    drop(waiter);
    limiters.rotate_left(first_index);
    clock.advance(SECOND);
    for (limiter, remaining) in limiters.iter().zip(remaining) {
        take(limiter, 4 - remaining);
    }
    limiters
}

fn try_chain([first, second]: [&Limiter; 2]) -> bool {
    let chain = Chain::new().take(first, 1).take(second, 1);
    chain.try_acquire().is_ok()
}

#[test]
fn two_chains_over_the_same_timed_limiters_roll_back_the_refused_one() {
    for remaining in [[2, 1], [1, 1], [1, 2]] {
        // Each chain has so many atomic operations that four switches take minutes.
        explore_bounded(2, move || {
            let links = create_limiters_in_lock_order(remaining);
            let other = meanwhile(&links, |[first, last]| try_chain([&last, &first]));
            assert_ne!(try_chain(links.each_ref()), other.join().unwrap());
            let stats = links.each_ref().map(Limiter::stats);
            assert_eq!(stats.map(|stats| stats.available + 1), remaining);
            assert_eq!(stats.map(|stats| (stats.held, stats.granted)), [(0, 2); 2]);
            // One of the refusals is that of the chain that found the lock order.
            assert_eq!(stats[0].refused + stats[1].refused, 2);
        });
    }
}

#[test]
fn a_rollback_against_a_request_that_starts_to_wait() {
    explore(|| {
        let links = create_limiters_in_lock_order([1, 0]);
        let other = meanwhile(&links, |links| try_chain(links.each_ref()));
        let mut waiter = start(links[0].acquire(1));
        assert!(!other.join().unwrap());
        assert!(waiter.is_granted());
        assert_eq!((links[0].stats().held, counts(&links[0]).0), (0, 2));
    });
}

#[test]
fn a_refused_chain_does_not_cause_the_refusal_of_a_request_to_its_timed_link() {
    explore(|| {
        let links = create_limiters_in_lock_order([1, 0]);
        let other = meanwhile(&links, |links| try_chain(links.each_ref()));
        let result = links[0].try_consume(1);
        assert!(!other.join().unwrap());
        assert_eq!(result, Ok(()));
    });
}

#[test]
fn a_cached_queue_full_refusal_against_a_release() {
    explore(|| {
        let (limiter, _clock) = with_queue(Limit::concurrency(1), 1, Order::OldestFirst);
        let lease = limiter.try_acquire(1).unwrap();
        let mut first = queue(limiter.acquire(1));
        assert_eq!(reason(at_once(limiter.acquire(1))), Reason::QueueFull);
        let racer = meanwhile(&limiter, |limiter| start(limiter.acquire(1).into_owned()));
        drop(lease);
        // The release emptied the queue, so exactly one of the two requests must be in it.
        let mut requests = [
            start(limiter.acquire(1).into_owned()),
            racer.join().unwrap(),
        ];
        assert_matches!(
            requests.each_mut().map(Task::reason),
            [None, Some(Reason::QueueFull)] | [Some(Reason::QueueFull), None]
        );
        assert!(first.is_granted());
        drop(first);
        assert!(requests.iter_mut().any(Task::is_granted));
        assert_eq!(counts(&limiter), (3, 2));
    });
}

#[test]
fn the_commit_timeout_against_a_poll() {
    explore(|| {
        let (limiter, clock) = emptied(Limit::fixed_window(1, SECOND));
        let [mut first, mut second] = [(); 2].map(|()| queue(limiter.acquire(1)));
        clock.advance(SECOND);
        let timer = meanwhile(&clock, |clock| clock.advance(ms(50)));
        // It commits in time, or takes back the permit that the second has not committed.
        assert!(first.is_granted());
        timer.join().unwrap();
        assert!(second.is_waiting());
        clock.advance(ms(950));
        assert!(second.is_granted());
        assert_eq!((limiter.stats().held, counts(&limiter)), (0, (3, 0)));
        assert_eq!(clock.until_next_timer(), None);
    });
}

#[test]
fn a_late_poll_against_the_commit_of_the_next_waiter() {
    explore(|| {
        let (limiter, clock) = emptied(Limit::fixed_window(1, SECOND));
        let [mut first, mut second] = [(); 2].map(|()| queue(limiter.acquire(1).into_owned()));
        clock.advance(SECOND);
        let other = meanwhile(&clock, move |clock| {
            clock.advance(ms(50));
            second.poll();
            second
        });
        first.poll();
        let mut second = other.join().unwrap();
        assert_ne!(first.is_granted(), second.is_granted());
        clock.advance(ms(950));
        assert!(first.is_granted() && second.is_granted());
        assert_eq!((limiter.stats().held, counts(&limiter)), (0, (3, 0)));
    });
}

#[test]
fn the_wake_up_of_a_chain_against_a_poll_that_renews_its_holds() {
    explore(|| {
        let (keyed, clock) = keyed(Limit::fixed_window(1, MINUTE));
        let slots = limiter_on(&clock, Limit::concurrency(1));
        let lease = slots.try_acquire(1).unwrap().into_owned();
        let mut chain = queue(
            Chain::new()
                .take(keyed.key(&1), 1)
                .take(&slots, 1)
                .acquire(),
        );
        let release = thread::spawn(move || drop(lease));
        chain.poll();
        release.join().unwrap();
        // The chain has either committed, or been woken, and then its hold must time out.
        clock.advance(ms(50));
        assert_eq!(keyed.stats().held, 0);
        assert!(chain.is_granted());
    });
}

#[test]
fn release_against_an_evicting_request_of_higher_priority() {
    explore(|| {
        let (limiter, _clock) = with_queue(Limit::concurrency(1), 1, Order::OldestFirst);
        let lease = limiter.try_acquire(1).unwrap().into_owned();
        let mut low = queue(limiter.acquire(1));
        let release = thread::spawn(move || drop(lease));
        let mut high = start(limiter.acquire(1).priority(1));
        release.join().unwrap();

        // The low priority either was assigned before the other arrived, or was evicted.
        let is_evicted = low.reason() == Some(Reason::Evicted);
        assert_eq!(
            (low.is_granted(), high.is_granted()),
            (!is_evicted, is_evicted)
        );
        drop(low);
        assert!(high.is_granted());
        drop(high);
        assert_eq!((available(&limiter), limiter.stats().queued), (1, 0));
    });
}

#[test]
fn release_against_a_tenant_that_becomes_the_head() {
    explore(|| {
        let (limiter, _clock) = limiter(Limit::concurrency(3));
        let _kept = limiter.try_acquire(2).unwrap();
        let lease = limiter.try_acquire(1).unwrap().into_owned();
        let mut large = queue(limiter.acquire(3).tenant("large"));
        let release = thread::spawn(move || drop(lease));
        let mut small = start(Chain::new().take(&limiter, 1).acquire().tenant("small"));
        release.join().unwrap();
        assert!(small.is_granted() && large.is_waiting());
    });
}

#[test]
fn cached_grants_against_a_request_that_uses_the_headroom() {
    explore(|| {
        let builder = Limiter::builder(Limit::fixed_window(3, SECOND).manual());
        let limiter = builder.headroom(0.3).build().unwrap();
        take(&limiter, 1);
        let low = meanwhile(&limiter, |limiter| grants(&limiter, 2));
        assert!(at_once(limiter.acquire(1).priority(1)).is_ok());
        let low_grants = low.join().unwrap();
        assert!(low_grants <= 1);
        assert_eq!(available(&limiter), 1 - low_grants);
    });
}
