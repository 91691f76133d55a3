//! The wait queue without an algorithm.

use std::num::NonZeroU16;

use permitbook_core::{Order, QueueConfig, RequestClass, Tenant, WaiterId, Waitlist};

const ORDERS: [Order; 2] = [Order::OldestFirst, Order::NewestFirst];

/// Adds waiters as (sequence, permits), each with its sequence as its value.
fn push_all<const N: usize>(list: &mut Waitlist<u64>, waiters: [(u64, u64); N]) -> [WaiterId; N] {
    let no_eviction = |_: &mut u64| panic!("the queue is unbounded");
    waiters.map(|(sequence, permits)| {
        list.push(
            sequence,
            permits,
            RequestClass::default(),
            sequence,
            QueueConfig::default(),
            no_eviction,
        )
    })
}

#[test]
fn waiters_are_ordered_by_sequence_and_peeking_changes_nothing() {
    let mut list = Waitlist::default();
    let [middle, newest, oldest] = push_all(&mut list, [(5, 1), (9, 7), (2, 1)]);
    for _ in 0..2 {
        assert_eq!(
            list.peek_while(Order::OldestFirst, |permits| permits < 7),
            [oldest, middle]
        );
        assert_eq!(
            list.peek_while(Order::NewestFirst, |_| true),
            [newest, middle, oldest]
        );
    }
    assert_eq!(list.pending_permits(), 9);
}

#[test]
fn a_waiter_that_is_set_aside_keeps_its_position_and_is_not_counted() {
    let mut list = Waitlist::default();
    let [first, second] = push_all(&mut list, [(1, 2), (2, 3)]);
    list.set_pending(first, false);
    assert_eq!(
        (list.peek(Order::OldestFirst), list.pending_permits()),
        (Some(second), 3)
    );
    assert_eq!(list.select(|permits| permits == 2), [first]);
    list.set_pending(first, true);
    assert_eq!(list.peek(Order::OldestFirst), Some(first));
}

#[test]
fn a_removed_waiters_id_does_not_reach_the_next_one() {
    let mut list = Waitlist::default();
    let [removed] = push_all(&mut list, [(1, 1)]);
    assert_eq!(
        (list.is_empty(), list.remove(removed), list.is_empty()),
        (false, Some(1), true)
    );
    let [next] = push_all(&mut list, [(2, 4)]);
    list.set_pending(removed, false);
    assert_eq!(
        (list.get_mut(removed).copied(), list.remove(removed)),
        (None, None)
    );
    assert_eq!(
        (list.get_mut(next).copied(), list.pending_permits()),
        (Some(2), 4)
    );
}

#[test]
fn a_full_queue_refuses_or_evicts_its_oldest_waiters() {
    let mut list = Waitlist::default();
    push_all(&mut list, [(1, 1), (2, 1), (3, 1)]);
    let configs = ORDERS.map(|order| QueueConfig::bounded(4, order));
    assert_eq!(configs.map(QueueConfig::order), ORDERS);
    for (permits, expected) in [(1, [true, true]), (2, [false, true]), (5, [false, false])] {
        assert_eq!(
            configs.map(|config| list.can_push(permits, RequestClass::default(), config)),
            expected
        );
    }
    let mut evicted = Vec::new();
    list.push(4, 3, RequestClass::default(), 4, configs[1], |value| {
        evicted.push(*value)
    });
    assert_eq!((evicted, list.pending_permits()), (vec![1, 2], 4));
}

#[test]
fn peeking_predicts_the_order_of_service_under_priorities_tenants_and_weights() {
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut list, order) = (Waitlist::default(), ORDERS[rng.usize(..2)]);
        let mut ids = Vec::new();
        for sequence in 0..30 {
            let weight = NonZeroU16::new(rng.u16(1..4)).unwrap();
            let class = RequestClass {
                priority: rng.u8(..3),
                tenant: Tenant::new(rng.u8(..4)).with_weight(weight),
            };
            let (permits, config) = (rng.u64(1..5), QueueConfig::default());
            let value = (class.priority, permits);
            ids.push(list.push(sequence, permits, class, value, config, |_| ()));
            match (rng.u8(..6), list.peek(order)) {
                (0, Some(head)) => list.mark_assigned(head),
                (1, _) => list.set_pending(ids[rng.usize(..ids.len())], rng.bool()),
                _ => {}
            }
        }
        let predicted = list.peek_while(order, |_| true);
        let by_arrival = list.peek_by_arrival(order, usize::MAX).unwrap();
        let levels = list.list_levels(order);
        let mut rest = &by_arrival[..];
        for level in &levels {
            let count = rest.iter().position(|id| *id == level.last).unwrap() + 1;
            let members = rest.split_off(..count).unwrap();
            let values: Vec<_> = members
                .iter()
                .map(|id| *list.get_mut(*id).unwrap())
                .collect();
            assert_eq!(members[0], level.first);
            assert!(values.iter().all(|value| value.0 == level.priority));
            assert_eq!(
                values.iter().map(|value| value.1).sum::<u64>(),
                level.permits
            );
        }
        assert!(rest.is_empty() && levels.is_sorted_by(|a, b| a.priority > b.priority));

        let serve = || list.peek(order).inspect(|id| list.mark_assigned(*id));
        assert_eq!(
            Vec::from_iter(std::iter::from_fn(serve)),
            predicted,
            "seed {seed}"
        );
    }
}
