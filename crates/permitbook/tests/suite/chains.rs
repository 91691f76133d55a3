//! Several limits at once, all or nothing.

use permitbook::{CancelToken, Chain, Limit, Limiter, ManualClock, Order, Quota, Reason};

use crate::support::*;

/// A window of 10 a minute, and one slot.
fn window_and_slot() -> (Limiter, Limiter, ManualClock) {
    let (window, clock) = limiter(Limit::fixed_window(10, MINUTE));
    (window, limiter_on(&clock, Limit::concurrency(1)), clock)
}

#[test]
fn a_refusal_by_one_link_spends_nothing_on_the_others_and_names_it() {
    let (site, clock) = limiter(Limit::fixed_window(100, MINUTE));
    let users = keyed_on(&clock, Limit::fixed_window(2, MINUTE));
    let ask = |user| {
        let chain = Chain::new().take(&site, 1).take(users.key(&user), 1);
        chain.try_acquire().map(drop)
    };
    assert_eq!((0..100).filter(|_| ask(1).is_ok()).count(), 2);
    assert_eq!(ask(2), Ok(()));
    assert_eq!(available(&site), 97);
    let refusal = refusal(ask(1));
    assert_eq!(refusal.link(), Some(1));
    assert_eq!(refusal.retry_after(), Some(MINUTE));
    assert_eq!((counts(&site), users.stats().refused), ((3, 0), 99));
}

#[test]
fn a_chain_is_granted_after_its_retry_time_when_several_links_are_spent() {
    let clock = ManualClock::new();
    let spent = |span| limiter_on(&clock, Limit::fixed_window(1, secs(span)).starting_with(0));
    let [short, long, middle] = [1, 9, 5].map(spent);
    let chain = || Chain::new().take(&short, 1).take(&long, 1).take(&middle, 1);
    let refusal = refusal(chain().try_acquire());
    assert_eq!(
        (refusal.link(), refusal.retry_after()),
        (Some(1), Some(secs(9)))
    );
    clock.advance(secs(9));
    assert!(chain().try_acquire().is_ok());
}

#[test]
fn a_link_that_can_never_grant_refuses_before_any_waiting() {
    let (window, slot, _clock) = window_and_slot();
    take(&window, 10);
    let chain = |slots| Chain::new().take(&window, 1).take(&slot, slots);
    let expect = |slots, reason| {
        for answer in [chain(slots).try_acquire(), at_once(chain(slots).acquire())] {
            let refusal = refusal(answer);
            assert_eq!((refusal.reason(), refusal.link()), (reason, Some(1)));
        }
    };
    expect(2, Reason::TooLarge);
    slot.close();
    expect(1, Reason::Closed);
}

#[test]
fn a_timeout_that_a_later_link_cannot_meet_is_refused_at_once() {
    let (shared, clock) = emptied(Limit::fixed_window(1, MINUTE));
    let users = keyed_on(&clock, Limit::fixed_window(1, SECOND).starting_with(0));
    let chain = Chain::new().take(users.key(&1), 1).take(&shared, 1);
    let refusal = refusal(at_once(chain.acquire().timeout(secs(5))));
    assert_eq!(
        (refusal.reason(), refusal.link()),
        (Reason::TimedOut, Some(1))
    );
}

#[test]
fn an_empty_chain_is_granted() {
    assert!(Chain::new().try_acquire().is_ok());
    assert!(Chain::new().acquire().wait().is_ok());
}

#[test]
fn a_link_for_zero_permits_is_a_probe() {
    let (window, slot, _clock) = window_and_slot();
    let chain = || Chain::new().take(&window, 1).take(&slot, 0);
    let _leases = (
        chain().try_acquire().unwrap(),
        at_once(chain().acquire()).unwrap(),
    );
    let _slot = slot.try_acquire(1).unwrap();
    assert_eq!(refusal(chain().try_acquire()).link(), Some(1));
    assert_eq!(refusal(at_once(chain().acquire())).link(), Some(1));
    assert_eq!(available(&window), 8);
}

#[test]
fn a_long_chain_charges_every_link() {
    let clock = ManualClock::new();
    let links = [(); 20].map(|()| limiter_on(&clock, Limit::concurrency(2)));
    let chain = || (links.iter()).fold(Chain::new(), |chain, link| chain.take(link, 1));
    let blocker = links[13].try_acquire(2).unwrap();
    assert_eq!(refusal(chain().try_acquire()).link(), Some(13));
    let waiter = queue(chain().acquire());
    drop(blocker);
    let lease = waiter.into_grant();
    assert!(links.iter().all(|link| available(link) == 1));
    drop(lease);
    assert!(links.iter().all(|link| available(link) == 2));
}

#[test]
fn a_limiter_or_key_listed_twice_is_asked_for_the_sum() {
    let (window, _slot, clock) = window_and_slot();
    let (same, users) = (window.clone(), keyed_on(&clock, Limit::concurrency(10)));
    let shared = |more| Chain::new().take(&window, 6).take(&same, more);
    let keyed = |more| {
        Chain::new()
            .take(users.key(&1), 6)
            .take(users.key(&1), more)
    };
    for chain in [shared(5), keyed(5)] {
        assert_eq!(reason(at_once(chain.acquire())), Reason::TooLarge);
    }
    let leases = [shared(3), keyed(3)].map(|chain| chain.try_acquire().unwrap());
    assert_eq!((available(&window), users.stats_of(&1).available), (1, 1));
    drop(leases);
    assert_eq!(users.stats_of(&1).available, 10);
}

#[test]
fn many_keys_of_one_limiter_are_separate_links() {
    let (users, _clock) = keyed(Limit::concurrency(1));
    let keys: Vec<u64> = (0..300).collect();
    let chain = || (keys.iter()).fold(Chain::new(), |chain, key| chain.take(users.key(key), 1));
    let blocker = users.try_acquire(&7, 1).unwrap();
    assert_eq!(refusal(chain().try_acquire()).link(), Some(7));
    drop(blocker);
    let _lease = chain().try_acquire().unwrap();
    assert!(keys.iter().all(|key| users.try_acquire(key, 1).is_err()));
}

#[test]
fn a_tenant_waiting_on_its_own_limit_holds_nothing_of_a_shared_one() {
    let (site, _slot, clock) = window_and_slot();
    let users = keyed_on(&clock, Limit::concurrency(1));
    let lease = users.try_acquire(&1, 1).unwrap();
    let mut tenant = queue(
        Chain::new()
            .take(&site, 10)
            .take(users.key(&1), 1)
            .acquire(),
    );
    assert_eq!((available(&site), site.stats().queued), (10, 0));
    drop(lease);
    assert!(tenant.is_granted());
    assert_eq!(available(&site), 0);
}

#[test]
fn a_chain_waiting_for_time_holds_no_slot() {
    let (window, slot, clock) = window_and_slot();
    take(&window, 10);
    let chain = queue(Chain::new().take(&slot, 1).take(&window, 1).acquire());
    take(&slot, 1);
    assert_eq!(grant_times(&clock, &mut [chain]), [MINUTE]);
}

#[test]
fn earlier_links_are_held_while_a_chain_waits_and_charged_when_it_goes() {
    let (window, slot, clock) = window_and_slot();
    let lease = slot.try_acquire(1).unwrap();
    let mut chain = queue(Chain::new().take(&window, 4).take(&slot, 1).acquire());
    clock.advance(secs(90));
    assert_eq!((available(&window), counts(&window)), (6, (0, 0)));
    drop(lease);
    assert!(chain.is_granted());
    assert_eq!((available(&window), counts(&window)), (6, (1, 0)));
    clock.advance(secs(30));
    assert_eq!(available(&window), 10);
}

#[test]
fn chains_and_plain_requests_share_each_links_queue() {
    let (window, slot, _clock) = window_and_slot();
    let lease = slot.try_acquire(1).unwrap();
    let before = queue(slot.acquire(1));
    let mut chain = queue(Chain::new().take(&window, 1).take(&slot, 1).acquire());
    let mut after = queue(slot.acquire(1));
    drop(lease);
    assert!(chain.is_waiting());
    drop(before.into_grant());
    assert!(after.is_waiting());
    drop(chain.into_grant());
    assert!(after.is_granted());
}

#[test]
fn a_withdrawn_chain_drops_every_hold_without_being_polled() {
    for way in [None, Some(Reason::Abandoned), Some(Reason::TimedOut)] {
        let (window, slot, clock) = window_and_slot();
        let (_lease, token) = (slot.try_acquire(1).unwrap(), CancelToken::new());
        let request = Chain::new().take(&window, 10).take(&slot, 1).acquire();
        let mut chain = Some(queue(request.timeout(SECOND).cancel_on(&token)));
        let mut behind = queue(window.acquire(10));
        match way {
            None => chain = None,
            Some(Reason::Abandoned) => token.cancel(),
            Some(_) => clock.advance(SECOND + NS),
        }
        assert!(behind.is_granted(), "{way:?}");
        assert_eq!(chain.and_then(|mut chain| chain.reason()), way);
        assert_eq!(slot.stats().queued, 0);
        assert_eq!(counts(&window).1 + counts(&slot).1, 1, "{way:?}");
    }
}

#[test]
fn a_chain_refused_by_a_later_queue_drops_its_holds() {
    let (slot, clock) = with_queue(Limit::concurrency(1), 1, Order::NewestFirst);
    let window = limiter_on(&clock, Limit::fixed_window(10, MINUTE));
    let _lease = slot.try_acquire(1).unwrap();
    let mut chain = queue(Chain::new().take(&slot, 1).take(&window, 4).acquire());
    let _newcomer = queue(slot.acquire(1));
    let refusal = chain.refusal().unwrap();
    assert_eq!(
        (refusal.reason(), refusal.link()),
        (Reason::Evicted, Some(0))
    );
    assert_eq!(available(&window), 10);
}

#[test]
fn a_link_paused_while_it_is_held_is_honoured() {
    let (window, slot, clock) = window_and_slot();
    let lease = slot.try_acquire(1).unwrap();
    let mut chain = queue(Chain::new().take(&window, 1).take(&slot, 1).acquire());
    window.pause_for(secs(5));
    clock.advance(SECOND);
    drop(lease);
    assert!(chain.is_waiting());
    assert_eq!(available(&slot), 1, "no slot is held through the pause");
    assert_eq!(grant_times(&clock, &mut [chain]), [secs(4)]);
    assert_eq!((counts(&window), counts(&slot)), ((1, 0), (2, 0)));
}

#[test]
fn a_link_closed_or_lowered_while_it_is_held_is_honoured() {
    let lower = |window: &Limiter| window.set_limit(Limit::fixed_window(3, MINUTE)).unwrap();
    let changes: [(fn(&Limiter), _); 2] =
        [(Limiter::close, Reason::Closed), (lower, Reason::TooLarge)];
    for (change, reason) in changes {
        let (window, slot, _clock) = window_and_slot();
        let _lease = slot.try_acquire(1).unwrap();
        let mut chain = queue(Chain::new().take(&window, 4).take(&slot, 1).acquire());
        change(&window);
        let refusal = chain.refusal().expect("a refusal without the slot");
        assert_eq!((refusal.reason(), refusal.link()), (reason, Some(0)));
        assert_eq!(slot.stats().queued, 0);
        assert_eq!(counts(&window).1 + counts(&slot).1, 1);
    }
}

#[test]
fn only_a_reserved_link_can_be_settled_and_only_once() {
    let (tokens, slot, clock) = window_and_slot();
    let stranger = limiter_on(&clock, Limit::concurrency(1));
    let chain = Chain::new().take(&slot, 1).reserve(&tokens, 8);
    let mut lease = at_once(chain.acquire()).unwrap();
    assert_eq!(available(&tokens), 2);
    assert!(lease.settle(&slot, 1).is_err() && lease.settle(&stranger, 1).is_err());
    assert!(lease.settle_at(0, 1).is_err() && lease.settle_at(2, 1).is_err());
    lease.settle(&tokens, 3).unwrap();
    assert!(lease.settle(&tokens, 3).is_err() && lease.settle_at(1, 3).is_err());
    assert_eq!((available(&tokens), available(&slot)), (7, 0));
    drop(lease);
    assert_eq!((available(&tokens), available(&slot)), (7, 1));
}

#[test]
fn an_owned_chain_lease_settles_keys_and_charges_the_estimates_of_the_rest() {
    let (users, clock) = keyed(Limit::fixed_window(10, MINUTE));
    let slot = limiter_on(&clock, Limit::concurrency(1));
    let chain = Chain::new()
        .reserve(users.key(&1), 8)
        .reserve(users.key(&2), 8);
    let mut lease = chain.reserve(&slot, 1).try_acquire().unwrap().into_owned();
    lease.settle(users.key(&2), 1).unwrap();
    lease.settle_at(2, 0).unwrap();
    assert_eq!(available(&slot), 1);
    std::thread::spawn(move || drop(lease)).join().unwrap();
    assert_eq!([1, 2].map(|key| users.stats_of(&key).available), [2, 9]);
}

#[test]
fn a_link_both_taken_and_reserved_settles_only_its_reservation() {
    let (window, _slot, _clock) = window_and_slot();
    let chain = Chain::new().take(&window, 2).reserve(&window, 7);
    let mut lease = chain.try_acquire().unwrap();
    assert_eq!(available(&window), 1);
    lease.settle(&window, 1).unwrap();
    assert_eq!(available(&window), 7);
}

#[test]
fn a_chain_reports_the_quota_of_each_link_in_the_order_listed() {
    let (window, slot, clock) = window_and_slot();
    let users = keyed_on(&clock, Limit::fixed_window(5, SECOND));
    let chain = || {
        Chain::new()
            .take(&slot, 1)
            .take(&window, 3)
            .take(users.key(&1), 1)
    };
    let mut quotas = [Quota::default(); 3];
    let _lease = chain().try_acquire_with_quotas(&mut quotas).unwrap();
    let after_grant = quotas.map(|quota| (quota.remaining, quota.more_in));
    assert_eq!(
        after_grant,
        [(0, None), (7, Some(MINUTE)), (4, Some(SECOND))]
    );
    let mut after_refusal = [Quota::default(); 3];
    assert!(chain().try_acquire_with_quotas(&mut after_refusal).is_err());
    assert_eq!(after_refusal, quotas);
}

#[test]
fn a_chain_withdrawn_just_after_a_pause_is_counted_once() {
    for is_polled_between in [false, true] {
        let (window, slot, _clock) = window_and_slot();
        let (_lease, token) = (slot.try_acquire(1).unwrap(), CancelToken::new());
        let request = Chain::new().take(&window, 1).take(&slot, 1).acquire();
        let mut chain = queue(request.cancel_on(&token));
        window.pause_for(SECOND);
        assert!(!is_polled_between || chain.is_waiting());
        token.cancel();
        assert_eq!(chain.reason(), Some(Reason::Abandoned));
        assert_eq!(counts(&window).1 + counts(&slot).1, 1);
    }
}

#[test]
fn a_link_can_be_a_borrowed_or_shared_limiter() {
    let (limiter, _clock) = limiter(Limit::fixed_window(5, MINUTE));
    let (borrowed, shared) = (&limiter, std::sync::Arc::new(limiter.clone()));
    #[expect(
        clippy::needless_borrows_for_generic_args,
        reason = "as people write it"
    )]
    let chain = Chain::new().take(&borrowed, 1).take(&shared, 2);
    assert!(chain.try_acquire().is_ok());
    assert_eq!(available(&limiter), 2);
}

#[test]
fn a_repeated_refusal_is_counted_on_its_link_and_ends_with_its_cause() {
    let (window, clock) = limiter(Limit::fixed_window(2, MINUTE));
    let slots = limiter_on(&clock, Limit::concurrency(1));
    let ask = || Chain::new().take(&window, 1).take(&slots, 1).try_acquire();
    let refusals = |link| (0..5).for_each(|_| assert_eq!(refusal(ask()).link(), Some(link)));

    let first = ask().unwrap();
    refusals(1);
    drop(first);
    drop(ask().unwrap());
    refusals(0);
    clock.advance(SECOND);
    assert_eq!(retry(ask()), Some(secs(59)));
    clock.advance(secs(59));
    assert!(ask().is_ok());
    assert_eq!((counts(&window), counts(&slots)), ((3, 6), (3, 5)));
}
