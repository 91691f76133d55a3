//! Prepared chains, and links on which a chain may not wait.

use std::panic::catch_unwind;

use permitbook::{Chain, Limit, PreparedChain, PreparedLink, Quota, Reason};

use crate::support::*;

#[test]
fn a_prepared_chain_maps_keys_and_costs_to_its_links_in_the_order_listed() {
    let (site, clock) = limiter(Limit::per_second(10));
    let [users, teams] = [(); 2].map(|()| keyed_on(&clock, Limit::per_second(10)));
    let builder = PreparedChain::builder().take(&users).take(&site);
    let chain = builder.reserve(&teams).build().unwrap();
    let mut quotas = [Quota::default(); 3];
    let result = chain.try_acquire_with_quotas(&[&7, &8], &[1, 2, 3], &mut quotas);
    let mut lease = result.unwrap();
    assert_eq!(quotas.map(|quota| quota.remaining), [9, 8, 7]);
    assert!(lease.settle_at(0, 1).is_err());
    lease.settle(teams.key(&8), 5).unwrap();

    let refused = refusal(chain.try_acquire(&[&7, &8], &[1, 1, 6]));
    assert_eq!(
        (refused.reason(), refused.link()),
        (Reason::Exhausted, Some(2))
    );
    let remaining = [users.quota(&7), site.quota(), teams.quota(&8)];
    assert_eq!(remaining.map(|quota| quota.remaining), [9, 8, 5]);
}

#[test]
fn a_prepared_chain_sums_repeated_limiters_and_keys() {
    let (site, clock) = limiter(Limit::per_second(4));
    let users = keyed_on(&clock, Limit::per_second(4));
    let builder = PreparedChain::builder().take(&site).take(&users);
    let chain = builder.take(&site).take(&users).build().unwrap();
    for (keys, costs) in [([&1, &2], [2, 1, 3, 1]), ([&1, &1], [1, 2, 1, 3])] {
        assert_eq!(reason(chain.try_acquire(&keys, &costs)), Reason::TooLarge);
    }
    assert!(chain.try_acquire(&[&1, &2], &[1, 2, 1, 3]).is_ok());
    assert_eq!((available(&site), users.quota(&2).remaining), (2, 1));
}

#[test]
fn a_prepared_chain_owns_its_limiters_and_waits_for_all_of_them() {
    let (site, clock) = limiter(Limit::per_second(1));
    let slots = keyed_on(&clock, Limit::concurrency(1));
    let builder = PreparedChain::builder().take(&site).take(&slots);
    let chain = builder.build().unwrap();
    drop((site, slots));
    let lease = chain.try_acquire(&[&1], &[1, 1]).unwrap().into_owned();
    let mut waiter = queue(chain.acquire(&[&1], &[1, 1]).into_owned());
    drop((chain, lease));
    assert!(waiter.is_waiting());
    clock.advance(SECOND);
    assert!(waiter.is_granted());
}

#[test]
fn a_prepared_chain_needs_a_link() {
    let error = PreparedChain::<()>::builder().build().unwrap_err();
    assert_eq!(error.field(), "links");
}

#[test]
fn a_prepared_chain_panics_on_a_wrong_argument_count_before_it_takes_anything() {
    let (site, clock) = limiter(Limit::per_second(1));
    let users = keyed_on(&clock, Limit::per_second(1));
    let builder = PreparedChain::builder().take(&site).take(&users);
    let chain = builder.build().unwrap();
    for (key_count, cost_count) in [(0, 2), (2, 2), (1, 1), (1, 3)] {
        let (keys, costs) = (vec![&1u64; key_count], vec![1; cost_count]);
        assert!(catch_unwind(|| drop(chain.try_acquire(&keys, &costs))).is_err());
        assert!(catch_unwind(|| drop(chain.acquire(&keys, &costs))).is_err());
    }
    assert_eq!((available(&site), users.len()), (1, 0));
}

#[test]
fn a_chain_is_refused_by_an_exhausted_no_wait_link_and_waits_for_its_other_links() {
    for is_prepared in [false, true] {
        let (site, clock) = emptied(Limit::per_second(1));
        let users = keyed_on(&clock, Limit::per_minute(1));
        let builder = PreparedChain::builder().take(&site);
        let builder = builder.take(PreparedLink::from(&users).no_wait());
        let prepared = builder.build().unwrap();
        let request = || {
            if is_prepared {
                return prepared.acquire(&[&1], &[1, 1]);
            }
            let chain = Chain::new().take(&site, 1);
            chain.take(users.key(&1).no_wait(), 1).acquire()
        };
        let mut waiter = queue(request());
        clock.advance(SECOND);
        assert!(waiter.is_granted());

        let refused = refusal(at_once(request()));
        assert_eq!(
            (refused.reason(), refused.link()),
            (Reason::Exhausted, Some(1))
        );
        assert_eq!(refused.retry_after(), Some(MINUTE));
        assert_eq!((site.stats().queued, counts(&site)), (0, (2, 0)));
        assert_eq!(users.stats().refused, 1);
    }
}

#[test]
fn a_no_wait_link_that_is_exhausted_during_the_wait_refuses_the_chain() {
    let (window, clock) = emptied(Limit::per_second(1));
    let slots = limiter_on(&clock, Limit::concurrency(1));
    let no_wait = permitbook::Link::from(&slots).no_wait();
    let mut waiter = queue(Chain::new().take(&window, 1).take(no_wait, 1).acquire());
    let _lease = slots.try_acquire(1).unwrap();
    clock.advance(SECOND);
    let refused = waiter.refusal().unwrap();
    assert_eq!(
        (refused.reason(), refused.link()),
        (Reason::Exhausted, Some(1))
    );
    assert_eq!((available(&window), slots.stats().queued), (1, 0));
}

#[test]
fn no_wait_on_either_of_two_links_to_one_key_applies_to_both() {
    let (users, _clock) = keyed(Limit::per_second(2));
    users.try_consume(&1, 1).unwrap();
    for no_wait_index in 0..2 {
        let mut chain = Chain::new();
        for index in 0..2 {
            let link = users.key(&1);
            chain.push_take(
                if index == no_wait_index {
                    link.no_wait()
                } else {
                    link
                },
                1,
            );
        }
        assert_eq!(reason(at_once(chain.acquire())), Reason::Exhausted);
    }
}
