//! Priorities, fair queueing and headroom.

mod overload;

use std::io::Write;
use std::num::NonZeroU16;

use permitbook::io::Throttled;
use permitbook::{
    Chain, Headroom, Keyed, Lease, Limit, Limiter, Link, ManualClock, Order, PreparedChain,
    PreparedLink, Reason, Tenant,
};

use crate::support::*;

/// Releases `lease` and then each grant, and returns the labels of `tasks` in the order of service.
fn serve_all<L>(lease: Lease<'_>, mut tasks: Vec<(L, Task<'_, Lease<'_>>)>) -> Vec<L> {
    drop(lease);
    let mut labels = Vec::new();
    while let Some(index) = tasks.iter_mut().position(|(_, task)| task.is_granted()) {
        labels.push(tasks.remove(index).0);
    }
    labels
}

fn create_with_headroom(limit: Limit, share: f64) -> (Limiter, ManualClock) {
    let clock = ManualClock::new();
    let builder = Limiter::builder(limit).headroom(share).clock(clock.clone());
    (builder.build().unwrap(), clock)
}

#[test]
fn higher_priorities_are_served_first_and_each_in_the_queues_order() {
    for (order, expected) in [
        (Order::OldestFirst, [3, 1, 4, 0, 2]),
        (Order::NewestFirst, [3, 4, 1, 2, 0]),
    ] {
        let (limiter, _clock) = with_queue(Limit::concurrency(1), 9, order);
        let lease = limiter.try_acquire(1).unwrap();
        let tasks =
            [0, 1, 0, u8::MAX, 1].map(|priority| queue(limiter.acquire(1).priority(priority)));
        assert_eq!(
            serve_all(lease, tasks.into_iter().enumerate().collect()),
            expected
        );
    }
}

#[test]
fn an_incoming_request_passes_only_lower_priorities() {
    let (limiter, _clock) = limiter(Limit::concurrency(4));
    let _lease = limiter.try_acquire(1).unwrap();
    let _large = queue(limiter.reserve(4).priority(1));
    let try_at = |priority| {
        Chain::new()
            .take(Link::from(&limiter).priority(priority), 1)
            .try_acquire()
    };
    assert_eq!(
        [0, 1, 2].map(|priority| try_at(priority).is_ok()),
        [false, false, true]
    );
}

#[test]
fn a_full_queue_evicts_the_lowest_priority_and_nobody_for_a_request_that_still_cannot_fit() {
    let (limiter, _clock) = with_queue(Limit::concurrency(4), 3, Order::OldestFirst);
    let _lease = limiter.try_acquire(4).unwrap();
    let mut tasks = [0, 0, 2].map(|priority| queue(limiter.acquire(1).priority(priority)));
    assert_eq!(
        reason(at_once(limiter.acquire(3).priority(1))),
        Reason::QueueFull
    );
    assert_eq!(reason(at_once(limiter.acquire(1))), Reason::QueueFull);
    let _admitted = queue(limiter.acquire(1).priority(1));
    assert_eq!(
        tasks.each_mut().map(Task::reason),
        [None, Some(Reason::Evicted), None]
    );
}

#[test]
fn a_cached_refusal_does_not_reach_a_priority_or_a_tenant() {
    let (limiter, _clock) = with_queue(Limit::concurrency(1), 3, Order::OldestFirst);
    let _lease = limiter.try_acquire(1).unwrap();
    let _tasks = [(); 3].map(|()| queue(limiter.acquire(1)));
    let requests = [
        limiter.acquire(1).tenant("ann"),
        limiter.acquire(1).priority(1),
    ];
    let _admitted = requests.map(|request| {
        assert_eq!(reason(at_once(limiter.acquire(1))), Reason::QueueFull);
        queue(request)
    });
}

#[test]
fn a_full_queue_evicts_from_the_tenant_with_the_most_queued() {
    for (order, victim) in [(Order::OldestFirst, 3), (Order::NewestFirst, 1)] {
        let (limiter, _clock) = with_queue(Limit::concurrency(1), 4, order);
        let _lease = limiter.try_acquire(1).unwrap();
        let tenants = ["quiet", "noisy", "noisy", "noisy"];
        let mut tasks = tenants.map(|tenant| queue(limiter.acquire(1).tenant(tenant)));
        let _admitted = queue(limiter.acquire(1).tenant("new"));
        let evicted = (0..4).filter(|&index| tasks[index].reason() == Some(Reason::Evicted));
        assert_eq!(Vec::from_iter(evicted), [victim], "{order:?}");
    }
}

#[test]
fn tenants_share_by_permits_and_weights() {
    let (limiter, _clock) = limiter(Limit::concurrency(4));
    let lease = limiter.try_acquire(4).unwrap();
    let weighted = Tenant::new("weighted").with_weight(NonZeroU16::new(2).unwrap());
    let mut tasks = Vec::new();
    for (label, tenant, permits) in [
        (0, "small".into(), 3),
        (1, "large".into(), 4),
        (2, weighted, 3),
    ] {
        let request = |_| {
            (
                (label, permits),
                queue(limiter.acquire(permits).tenant(tenant)),
            )
        };
        tasks.extend((0..20).map(request));
    }
    let mut shares = [0; 3];
    for (label, permits) in &serve_all(lease, tasks)[..15] {
        shares[*label] += permits;
    }
    assert_eq!(shares, [12, 12, 24]);
}

#[test]
fn tenants_that_keep_arriving_do_not_starve_a_large_request() {
    let (limiter, _clock) = limiter(Limit::concurrency(5));
    let mut lease = limiter.try_acquire(5).unwrap();
    let mut large = queue(limiter.acquire(5).tenant("large"));
    for tenant in 0..4 {
        let small = start(limiter.acquire(1).tenant(tenant));
        drop(lease);
        lease = small.into_grant();
    }
    let _small = queue(limiter.acquire(1).tenant(4));
    drop(lease);
    assert!(large.is_granted());
}

#[test]
fn each_link_of_a_chain_can_have_its_own_priority_and_tenant() {
    let ((first, _), (second, _)) = (
        limiter(Limit::concurrency(1)),
        with_queue(Limit::concurrency(1), 2, Order::OldestFirst),
    );
    let _lease = second.try_acquire(1).unwrap();
    let mut tasks = [(); 2].map(|()| queue(second.acquire(1).tenant("noisy")));
    let create_chain = |priorities: [u8; 2]| {
        let chain = Chain::new().take(Link::from(&first).priority(priorities[0]), 1);
        chain
            .take(Link::from(&second).priority(priorities[1]), 1)
            .acquire()
            .tenant("noisy")
    };
    let refused = at_once(create_chain([1, 0]).link_tenant(0, "quiet"));
    assert_eq!(reason(refused), Reason::QueueFull);
    drop(queue(create_chain([0, 0]).link_tenant(1, "quiet")));
    assert_eq!(tasks[1].reason(), Some(Reason::Evicted));
    let mut later = queue(second.acquire(1).tenant("noisy"));
    let _chain = queue(create_chain([0, 1]));
    assert_eq!(later.reason(), Some(Reason::Evicted));
}

#[test]
#[should_panic(expected = "`link_index` is 1, but the chain has 1 links")]
fn a_tenant_for_a_missing_link_panics() {
    let (limiter, _clock) = limiter(Limit::concurrency(1));
    _ = Chain::new()
        .take(&limiter, 1)
        .acquire()
        .link_tenant(1, "ann");
}

#[test]
fn priority_0_leaves_the_headroom_of_every_kind_of_limit() {
    for limit in all_kinds(10, MINUTE) {
        let (limiter, _clock) = create_with_headroom(limit.clone(), 0.25);
        assert_eq!((limiter.kept_permits(), limiter.quota().remaining), (3, 7));
        let too_large = refusal(limiter.try_acquire(8));
        assert_eq!(
            (too_large.reason(), too_large.capacity()),
            (Reason::TooLarge, Some(7))
        );
        let leases: Vec<_> = (0..10).flat_map(|_| limiter.try_acquire(1)).collect();
        assert_eq!(leases.len(), 7, "{limit}");
        assert!(!limiter.has_available(1));

        let link = PreparedLink::<()>::from(&limiter).priority(1);
        let chain = PreparedChain::builder().take(link).build().unwrap();
        let _lease = chain.try_acquire::<()>(&[], &[1]).unwrap();
        let _batch = queue(limiter.acquire(1));
        assert!(at_once(limiter.acquire(2).priority(1)).is_ok(), "{limit}");
    }
}

#[test]
fn a_batch_gets_the_whole_rate_of_a_bucket_with_headroom() {
    let (limiter, clock) = create_with_headroom(Limit::token_bucket(10, 1, SECOND), 0.5);
    take(&limiter, 5);
    assert_eq!(retry(limiter.try_acquire(1)), Some(SECOND));
    let mut tasks = [(); 3].map(|()| queue(limiter.acquire(1)));
    assert_eq!(grant_times(&clock, &mut tasks), [1, 2, 3].map(secs));
    assert_eq!(available(&limiter), 5);
}

#[test]
fn each_key_has_its_own_headroom_which_can_be_changed() {
    let limit = Limit::fixed_window(4, MINUTE);
    let builder = Keyed::<u64>::builder(limit.clone()).clock(ManualClock::new());
    let keyed = builder.headroom(0.5).build().unwrap();
    assert!([1, 2].iter().all(|key| keyed.try_acquire(key, 2).is_ok()));
    let [mut small, mut large] = [1, 2].map(|permits| queue(keyed.acquire(&permits, permits)));
    keyed.set_headroom(Headroom::new(0.75, &limit).unwrap());
    assert_eq!(
        (small.reason(), large.reason()),
        (None, Some(Reason::TooLarge))
    );
    keyed.set_headroom(Headroom::default());
    assert!(small.is_granted());
}

#[test]
fn an_invalid_headroom_is_rejected_with_its_cause() {
    for (limit, share, expected) in [
        ("10/s", 1.0, "the share is 1,"),
        ("10/s", -0.1, "the share is -0.1,"),
        ("10/s", f64::NAN, "the share is NaN,"),
        ("1/s", 0.5, "a capacity of 1"),
        ("5/min, lockout 1h", 0.5, "lock-out"),
    ] {
        let builder = Limiter::builder(limit.parse().unwrap()).headroom(share);
        let error = builder.build().unwrap_err();
        assert_eq!(error.field(), "headroom");
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn a_throttled_writer_fits_its_quantum_beside_a_large_headroom() {
    let (limiter, _clock) = create_with_headroom(Limit::rate(1_000_000, SECOND, 1000), 0.9);
    let mut writer = Throttled::new(Vec::new(), limiter.clone());
    writer.write_all(&[0; 50]).unwrap();
    assert_eq!(available(&limiter), 950);
}
