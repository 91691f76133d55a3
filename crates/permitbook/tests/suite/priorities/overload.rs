//! Open-loop arrivals at three times the capacity, on a manual clock. `--nocapture` prints the results.

use fastrand::Rng;
use permitbook::{Limit, Order};

use crate::support::*;

/// Both limits serve 1 permit in each millisecond.
const CONCURRENCY: u64 = 20;
const MEAN_SERVICE_MILLIS: u64 = 20;
const DURATION_MILLIS: u64 = 4000;

#[derive(Clone, Copy)]
struct Source {
    priority: u8,
    tenant: Option<u8>,
    permits: u64,
    /// The permits that it offers, as a multiple of the capacity.
    load: f64,
}

/// Returns the permits that each source offered and was granted, of the requests that ended.
fn simulate(seed: u64, limit: Limit, order: Order, sources: &[Source]) -> Vec<(f64, f64)> {
    const TRIALS_PER_MILLI: u32 = 8;
    let mut rng = Rng::with_seed(seed);
    let (limiter, clock) = with_queue(limit, 64, order);
    let mut totals = vec![(0.0, 0.0); sources.len()];
    let (mut waiters, mut running) = (Vec::new(), Vec::new());
    for now in 0..DURATION_MILLIS {
        clock.advance(MS);
        running.retain(|(end, _)| *end > now);
        for (index, source) in (0..TRIALS_PER_MILLI).flat_map(|_| sources.iter().enumerate()) {
            if rng.f64() < source.load / source.permits as f64 / f64::from(TRIALS_PER_MILLI) {
                let mut request = limiter.acquire(source.permits).priority(source.priority);
                if let Some(tenant) = source.tenant {
                    request = request.tenant(tenant);
                }
                waiters.push((index, start(request.timeout(ms(200)))));
            }
        }
        waiters.retain_mut(|(index, task)| {
            let Some(result) = task.take_answer() else {
                return true;
            };
            let permits = sources[*index].permits as f64;
            totals[*index].0 += permits;
            if let Ok(lease) = result {
                totals[*index].1 += permits;
                running.push((now + rng.u64(1..2 * MEAN_SERVICE_MILLIS), lease));
            }
            false
        });
    }
    totals
}

fn list_scenarios() -> impl Iterator<Item = (u64, Limit, Order)> {
    let limits = [Limit::concurrency(CONCURRENCY), Limit::rate(1, MS, 10)];
    let orders = [Order::OldestFirst, Order::NewestFirst];
    let pairs =
        (limits.into_iter()).flat_map(move |limit| orders.map(|order| (limit.clone(), order)));
    (0..)
        .zip(pairs)
        .map(|(seed, (limit, order))| (seed, limit, order))
}

#[test]
fn at_three_times_the_capacity_99_percent_of_the_top_priority_is_served() {
    let create_sources = |priorities: [u8; 3]| {
        let pairs = priorities.into_iter().zip([0.7, 0.8, 1.5]);
        Vec::from_iter(pairs.map(|(priority, load)| Source {
            priority,
            tenant: None,
            permits: 1,
            load,
        }))
    };
    for (seed, limit, order) in list_scenarios() {
        let [with, without] = [[2, 1, 0], [0; 3]].map(|priorities| {
            let (offered, granted) =
                simulate(seed, limit.clone(), order, &create_sources(priorities))[0];
            granted / offered
        });
        println!("{limit}, {order:?}: {with:.4} served, and {without:.4} with no priorities");
        assert!(with >= 0.99 && without < 0.5);
    }
}

#[test]
fn at_three_times_the_capacity_tenants_shares_are_within_10_percent_of_equal() {
    let tenants = [(0, 1, 0.35), (1, 1, 1.6), (2, 2, 0.45), (3, 3, 0.6)];
    let sources = tenants.map(|(tenant, permits, load)| Source {
        priority: 0,
        tenant: Some(tenant),
        permits,
        load,
    });
    for (seed, limit, order) in list_scenarios() {
        let totals = simulate(seed, limit.clone(), order, &sources);
        let sum: f64 = totals.iter().map(|(_, granted)| granted).sum();
        let shares: Vec<_> = totals
            .iter()
            .map(|(_, granted)| granted / sum * 4.0)
            .collect();
        let utilization = sum / DURATION_MILLIS as f64;
        println!("{limit}, {order:?}: shares {shares:.3?}, utilization {utilization:.3}");
        assert!(shares.iter().all(|share| (0.9..=1.1).contains(share)));
        assert!(utilization > 0.9);
    }
}

#[test]
fn a_tenant_alone_gets_what_it_would_without_fair_queueing() {
    for (seed, limit, order) in list_scenarios() {
        let [named, anonymous] = [Some(1), None].map(|tenant| {
            let source = Source {
                priority: 0,
                tenant,
                permits: 1,
                load: 3.0,
            };
            simulate(seed, limit.clone(), order, &[source])
        });
        assert_eq!(named, anonymous);
    }
}
