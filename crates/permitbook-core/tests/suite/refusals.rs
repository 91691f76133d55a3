//! The fields, equality and priority of refusals.

use permitbook_core::{LimiterName, Reason, Refusal};

#[test]
fn a_chain_prefers_the_more_permanent_refusal_then_the_longer_retry_then_the_first_link() {
    let create = |reason, retry, link| Refusal::from_nanos(reason, retry).at_link(link);
    let ascending = [
        create(Reason::QueueFull, None, 0),
        create(Reason::Paused, Some(1), 1),
        create(Reason::Exhausted, Some(1), 0),
        create(Reason::Exhausted, Some(2), 2),
        create(Reason::TimedOut, None, 3),
        create(Reason::TooManyKeys, None, 4),
        create(Reason::Unsupported, None, 7),
        create(Reason::InvalidTier, None, 6),
        create(Reason::TooLarge, None, 5),
        create(Reason::Closed, None, 8),
        create(Reason::Abandoned, None, 9),
    ];
    for (index, refusal) in ascending.iter().enumerate() {
        for (other_index, other) in ascending.iter().enumerate() {
            let has_priority = refusal.has_priority_over(other);
            assert_eq!(has_priority, index > other_index, "{refusal:?}, {other:?}");
            assert_eq!(refusal == other, index == other_index);
        }
    }
}

#[test]
fn the_name_and_sizes_appear_in_the_message_and_do_not_affect_equality() {
    let bare = Refusal::from_nanos(Reason::Exhausted, Some(0)).at_link(0);
    let detailed = (bare.with_sizes(0, 5)).with_limiter_name(LimiterName::new("api"));
    assert_eq!(bare, detailed);
    assert_eq!(
        (detailed.requested(), detailed.capacity()),
        (Some(0), Some(5))
    );
    assert_eq!(
        detailed.to_string(),
        "limiter \"api\": not enough permits are free (link 0); requested 0, capacity 5; \
         retry after 1ns"
    );
    assert!(format!("{detailed:?}").contains("limiter: \"api\""));
}

#[test]
fn all_reasons_are_indexed_by_their_discriminants() {
    for (index, reason) in Reason::ALL.iter().enumerate() {
        assert_eq!(*reason as usize, index);
    }
    assert_eq!(Reason::ALL.last(), Some(&Reason::Unsupported));
}
