//! Custom algorithms, and the built-in token bucket compared with a naive custom one.

use fastrand::Rng;
use permitbook_core::time::NEVER;
use permitbook_core::{Algorithm, AnyAlgorithm, Limit, LimitKind, Nanos, PermitRequest};

use crate::support::*;

/// A token bucket that applies one refill at a time.
struct NaiveBucket {
    limit: u64,
    per_period: u64,
    period: Nanos,
}

#[derive(Clone, Copy)]
struct BucketState {
    used: u64,
    last_refill: Nanos,
}

impl Algorithm for NaiveBucket {
    type State = BucketState;

    fn capacity(&self) -> u64 {
        self.limit
    }

    fn start(&self, now: Nanos) -> BucketState {
        BucketState {
            used: 0,
            last_refill: now / self.period * self.period,
        }
    }

    fn advance(&self, state: &mut BucketState, now: Nanos) {
        while state.last_refill + self.period <= now {
            state.last_refill += self.period;
            state.used = state.used.saturating_sub(self.per_period);
        }
    }

    fn available(&self, state: &BucketState, _: Nanos) -> u64 {
        self.limit.saturating_sub(state.used)
    }

    fn charge(&self, state: &mut BucketState, _: Nanos, permits: u64) {
        assert!(permits > 0, "`charge` was called with 0 permits");
        state.used += permits;
    }

    fn ready_at(&self, state: &BucketState, permits: u64) -> Option<Nanos> {
        let fits = |count: &u64| state.used + permits <= self.limit + count * self.per_period;
        Some(state.last_refill + (0..).find(fits)? * self.period)
    }
}

/// A concurrency limit.
struct Semaphore(u64);

impl Algorithm for Semaphore {
    type State = u64;

    fn capacity(&self) -> u64 {
        self.0
    }

    fn start(&self, _: Nanos) -> u64 {
        0
    }

    fn advance(&self, _: &mut u64, _: Nanos) {}

    fn available(&self, used: &u64, _: Nanos) -> u64 {
        self.0.saturating_sub(*used)
    }

    fn charge(&self, used: &mut u64, _: Nanos, permits: u64) {
        *used += permits;
    }

    fn ready_at(&self, _: &u64, _: u64) -> Option<Nanos> {
        None
    }

    fn used(&self, used: &u64, _: Nanos) -> u64 {
        *used
    }

    fn counts_leases(&self) -> bool {
        true
    }

    fn release(&self, used: &mut u64, permits: u64) {
        *used -= permits;
    }
}

fn create_naive_bucket(limit: u64, per_period: u64, period: Nanos) -> Limit {
    Limit::custom(NaiveBucket {
        limit,
        per_period,
        period,
    })
}

#[test]
fn a_token_bucket_equals_a_custom_one_that_applies_each_refill() {
    for seed in 0..30 {
        let mut rng = Rng::with_seed(seed);
        let (limit, period) = (rng.u64(1..20), rng.u64(1..50));
        let per_period = rng.u64(1..=limit);
        let mut states = [
            Limit::token_bucket(limit, per_period, nanos(period)),
            create_naive_bucket(limit, per_period, period),
        ]
        .map(|limit| State::new(&limit).unwrap());
        let mut now = 0;
        for _ in 0..50 {
            now += rng.u64(..4 * period);
            let (estimate, actual) = (rng.u64(..=limit), rng.u64(..2 * limit));
            let [built_in, naive] = states.each_mut().map(|state| {
                let mut view = state.at(now);
                let result = view.try_acquire(PermitRequest::reserve(estimate));
                let quota = view.quota();
                view.settle(view.stats().held, actual);
                let algorithm = view.algorithm();
                let mut usage = algorithm.create_state(now, actual);
                let expiration = algorithm.compute_expiration(&mut usage, now);
                (result, quota, view.stats(), expiration.max(now))
            });
            assert_eq!(built_in, naive, "seed {seed} at {now}");
        }
    }
}

#[test]
fn a_custom_limit_equals_only_its_clones() {
    let limit = Limit::custom(MinimalAlgorithm);
    assert_eq!(limit, limit.clone());
    assert_ne!(limit, Limit::custom(MinimalAlgorithm));
}

#[test]
fn a_custom_state_is_kept_by_a_clone_of_its_limit_and_converted_for_any_other() {
    let limit = create_naive_bucket(4, 4, 10 * MS);
    // Only the custom state records the debt: the default `used` is at most the capacity.
    for (new, expected) in [
        (limit.clone(), 1),
        (create_naive_bucket(4, 4, 10 * MS), 4),
        (Limit::token_bucket(9, 1, millis(10)), 6),
    ] {
        let mut state = create_state(&limit, 7);
        set_limit(&mut state, &new);
        assert_eq!(state.at(10 * MS).stats().available, expected, "{new:?}");
    }
}

#[test]
fn leases_above_a_lowered_limit_stay_counted_until_they_are_released() {
    let constructors = [Limit::concurrency, |limit| Limit::custom(Semaphore(limit))];
    for create_limit in constructors {
        let mut state = create_state(&create_limit(9), 7);
        for limit in [2, 3] {
            set_limit(&mut state, &create_limit(limit));
        }
        state.view().reset();
        let available = [4, 1, 2].map(|permits| {
            state.view().release(permits);
            state.view().stats().available
        });
        assert_eq!(available, [0, 1, 3]);
    }
}

#[test]
fn a_custom_state_without_a_ready_time_expires_only_if_it_counts_leases_and_has_none() {
    let semaphore = AnyAlgorithm::new(&Limit::custom(Semaphore(2))).unwrap();
    let compute = |algorithm: &AnyAlgorithm, used_permits| {
        algorithm.compute_expiration(&mut algorithm.create_state(MS, used_permits), MS)
    };
    assert_eq!([0, 1].map(|used| compute(&semaphore, used)), [0, NEVER]);
    let permanent = AnyAlgorithm::new(&Limit::custom(PermanentAlgorithm)).unwrap();
    assert_eq!(compute(&permanent, 0), NEVER);
}

#[test]
fn debug_output_has_the_limit_and_omits_the_usage() {
    let limit = Limit::custom(MinimalAlgorithm);
    let LimitKind::Custom(custom) = limit.kind() else {
        panic!("{limit:?} is not custom");
    };
    assert_eq!(
        format!("{custom:?}"),
        "CustomAlgorithm { capacity: 500, .. }"
    );
    let state = create_state(&limit, 1);
    assert_eq!(
        format!("{state:?}"),
        format!("LimiterState {{ limit: {limit:?}, .. }}")
    );
    let usage = state.algorithm().create_initial_state();
    assert_eq!(format!("{usage:?}"), "AlgorithmState { .. }");
}
