//! What only the local store promises.

use std::time::Duration;

use permitbook::{Limit, ManualClock, Reason};
use permitbook_policy::store::{Answer, Claim, Counter, LimitChoice, PerRule, Store, Target};
use permitbook_policy::{KeyId, LocalStore};

const HOUR: Duration = Duration::from_hours(1);

fn get_refusal_reason(store: &dyn Store, claims: &[Claim]) -> Option<Reason> {
    let mut quotas = PerRule::new();
    let Answer::Ready(result) = store.acquire(claims, Some(&mut quotas)) else {
        panic!("the request waits");
    };
    assert_eq!(quotas.len(), claims.len());
    result.err().map(|refusal| refusal.reason())
}

#[test]
fn an_immediate_answer_without_a_hold_allocates_nothing() {
    let mut keyed = Counter::new("keyed", Limit::fixed_window(5, HOUR));
    keyed
        .tiers
        .push(("pro".into(), Limit::fixed_window(10, HOUR)));
    let mut overall = Counter::new("overall", Limit::fixed_window(100, HOUR));
    overall.is_keyed = false;
    let store = LocalStore::new().with_clock(ManualClock::new());
    let store = store.with_counters(&[keyed, overall]).unwrap();

    let create_claims = |key| {
        let mut first = Claim::new(Target::new(0, KeyId::of(key)), 1);
        first.target.limit = LimitChoice::Tier(0);
        first.timeout = 2 * HOUR;
        [first, Claim::new(Target::new(1, KeyId::OVERALL), 1)]
    };
    let exhaust = |claims: &[Claim]| {
        for claim_count in [1, 2, 1, 2, 1, 2, 1, 2, 1] {
            assert_eq!(get_refusal_reason(&*store, &claims[..claim_count]), None);
        }
        assert_eq!(get_refusal_reason(&*store, claims), Some(Reason::QueueFull));
    };
    // Storing a key allocates, and so does a thread's first use of its thread-local values.
    let [warm_up, measured] = ["ada", "bob"].map(create_claims);
    for claims in [&warm_up, &measured] {
        assert_eq!(get_refusal_reason(&*store, claims), None);
    }
    exhaust(&warm_up);
    let allocations = allocation_counter::measure(|| exhaust(&measured));
    assert_eq!(allocations.count_total, 0);
}
