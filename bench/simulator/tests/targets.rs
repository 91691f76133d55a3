//! The adaptive limit's targets, on a subset of the simulation that runs in seconds.

use permitbook_simulator::gate::{Fixed, create_adaptive};
use permitbook_simulator::scenario::{Pool, Scenario, list_scenarios};
use permitbook_simulator::targets::{Score, find_best_fixed_limit};

const SEED: u64 = 1;

fn find_scenario(pool: Pool, name: &str) -> Scenario {
    let mut scenarios = list_scenarios(pool, 300.0).into_iter();
    scenarios.find(|scenario| scenario.name == name).unwrap()
}

fn assert_targets(pool: Pool, names: &[&str]) {
    for name in names {
        let scenario = find_scenario(pool, name);
        let (_, best) = find_best_fixed_limit(&scenario, SEED);
        let score = Score::measure(&scenario, &create_adaptive, SEED);
        assert!(
            score.meets_targets(best.goodput),
            "{name}: {score:?}, best fixed {best:?}"
        );
    }
}

#[test]
fn a_small_slow_pool_meets_the_targets() {
    assert_targets(
        Pool::new(4, 2000),
        &["bursts", "cold start", "2× load", "start in overload"],
    );
}

#[test]
fn a_medium_pool_meets_the_targets() {
    let names = [
        "1.2× load",
        "capacity halves",
        "latency triples",
        "fast failures",
    ];
    assert_targets(Pool::new(16, 100), &names);
}

#[test]
fn a_large_pool_meets_the_targets() {
    assert_targets(
        Pool::new(100, 500),
        &["cold start", "collapse", "ten clients"],
    );
}

#[test]
fn without_a_limit_overload_leaves_no_goodput() {
    let scenario = find_scenario(Pool::new(4, 2000), "2× load");
    let score = Score::measure(&scenario, &|_| Fixed::create(u64::MAX), SEED);
    assert!(score.goodput < 0.1 * scenario.pool.capacity(), "{score:?}");
}
