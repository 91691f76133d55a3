//! Adaptive limits, against a service whose requests run in rounds on a manual clock.

use permitbook::{Chain, Keyed, Lease, Limit, Limiter, ManualClock, Outcome, Reason, Refusal};

use crate::support::*;

/// Fills the limit `round_count` times. `workers` requests take 100 ms, and more take
/// proportionally longer. Returns the median number of grants in a round of the second half.
fn run_rounds<L>(
    clock: &ManualClock,
    (workers, round_count): (u32, usize),
    try_acquire: impl Fn() -> Result<L, Refusal>,
    finish: impl Fn(L),
) -> usize {
    let run_round = |_| {
        let leases: Vec<_> = std::iter::from_fn(|| try_acquire().ok()).collect();
        let grant_count = leases.len();
        clock.advance(ms(100) * (grant_count as u32).max(workers) / workers);
        leases.into_iter().for_each(&finish);
        grant_count
    };
    let mut grant_counts: Vec<_> = (0..round_count).map(run_round).collect();
    let second_half = &mut grant_counts[round_count / 2..];
    *second_half.select_nth_unstable(second_half.len() / 2).1
}

/// Keeps the limit full for `seconds`, in front of a pool whose requests take 100 ms. Returns the
/// median number of permits in use.
fn saturate<L>(
    clock: &ManualClock,
    (workers, seconds): (u32, u32),
    try_acquire: impl Fn() -> Result<L, Refusal>,
) -> usize {
    let mut leases = std::collections::VecDeque::new();
    let mut counts = Vec::new();
    let mut elapsed = ms(0);
    while elapsed < SECOND * seconds {
        leases.extend(std::iter::from_fn(|| try_acquire().ok()));
        counts.push(leases.len());
        let interval = ms(100) / (leases.len() as u32).min(workers);
        clock.advance(interval);
        elapsed += interval;
        leases.pop_front();
    }
    let middle = counts.len() / 2;
    *counts.select_nth_unstable(middle).1
}

#[test]
fn text_forms_parse_and_print() {
    for (text, limit) in [
        ("adaptive", Limit::adaptive()),
        ("adaptive 4..256", Limit::adaptive_between(4, 256)),
        ("adaptive 8..8", Limit::adaptive_between(8, 8)),
    ] {
        assert_eq!(text.parse(), Ok(limit.clone()));
        assert_eq!(limit.to_string(), text);
        assert_eq!(limiter(limit.clone()).0.limit(), limit);
    }
    assert_eq!(
        "Adaptive 1,000 .. 2k".parse(),
        Ok(Limit::adaptive_between(1000, 2000))
    );
}

#[test]
fn invalid_text_and_settings_name_the_cause() {
    for (text, expected) in [
        ("adaptive 0..8", "must be more than zero"),
        ("adaptive 9..8", "must not be less than `min` (8 < 9)"),
        ("adaptive 8", "expected `..`"),
        ("adaptive 4..", "expected two bounds"),
        ("adaptive ..4", "expected two bounds"),
        ("adaptive 4-8", "expected `..`"),
        ("adaptive 4..8/s", "no period or options"),
        ("adaptive 4..8, lockout 1min", "no period or options"),
        ("adaptive 1MB..8MB", "not byte sizes"),
    ] {
        let message = text.parse::<Limit>().unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    for (limit, field) in [
        (Limit::adaptive().manual(), "manual"),
        (Limit::adaptive().starting_with(10_000), "starting_with"),
        (Limit::adaptive().with_lockout(MINUTE), "lockout"),
    ] {
        assert_eq!(Limiter::new(limit).unwrap_err().field(), field);
    }
}

#[test]
fn the_limit_follows_the_capacity_within_its_bounds() {
    let (limiter, clock) = limiter(Limit::adaptive_between(4, 256));
    assert_eq!((limiter.quota().limit, available(&limiter)), (20, 20));
    for (workers, expected) in [(100, 100..140), (8, 8..15), (1, 4..9), (400, 256..257)] {
        let in_use = saturate(&clock, (workers, 60), || limiter.try_acquire(1));
        assert!(expected.contains(&in_use), "{in_use} for {workers} workers");
    }
}

#[test]
fn each_key_finds_its_own_limit_and_keeps_it_for_a_minute() {
    let clock = ManualClock::new();
    let builder = Keyed::<u64>::builder(Limit::adaptive()).max_keys(2);
    let keyed = builder.clock(clock.clone()).build().unwrap();
    let large = saturate(&clock, (100, 20), || keyed.try_acquire(&1, 1));
    let small = saturate(&clock, (4, 40), || keyed.try_acquire(&2, 1));
    assert!(
        (100..140).contains(&large) && (4..10).contains(&small),
        "{large}, {small}"
    );
    assert_eq!(reason(keyed.try_acquire(&3, 1)), Reason::TooManyKeys);
    clock.advance(secs(30));
    assert!(keyed.try_acquire(&3, 1).is_ok());
    assert!(!keyed.contains_key(&1) && keyed.contains_key(&2));
}

#[test]
fn a_chain_measures_its_adaptive_links() {
    let (overall, clock) = limiter(Limit::adaptive());
    let rate = limiter_on(&clock, Limit::per_second(100_000));
    let try_acquire = || Chain::new().take(&rate, 1).take(&overall, 1).try_acquire();
    let in_use = saturate(&clock, (60, 30), try_acquire);
    assert!((60..90).contains(&in_use), "{in_use}");
    let report = |lease: permitbook::ChainLease| lease.report(Outcome::Overload);
    assert_eq!(run_rounds(&clock, (60, 200), try_acquire, report), 1);
}

#[test]
fn outcomes_lower_raise_or_keep_the_limit() {
    for (outcome, expected) in [
        (Outcome::Success, 256),
        (Outcome::Overload, 4),
        (Outcome::Cancelled, 4),
        (Outcome::Ignore, 20),
    ] {
        let (limiter, clock) = limiter(Limit::adaptive_between(4, 256));
        let report = |lease: Lease| lease.report(outcome);
        let limit = run_rounds(&clock, (1000, 120), || limiter.try_acquire(1), report);
        assert_eq!(limit, expected, "{outcome:?}");
    }
}

#[test]
fn fast_cancellations_do_not_lower_the_limit() {
    let (limiter, clock) = limiter(Limit::adaptive_between(4, 64));
    saturate(&clock, (1000, 5), || limiter.try_acquire(1));
    for _ in 0..3000 {
        let lease = limiter.try_acquire(1).unwrap();
        clock.advance(MS);
        lease.report(Outcome::Cancelled);
    }
    assert_eq!(limiter.quota().limit, 64);
}

#[test]
fn a_cancelled_reservation_is_not_a_success() {
    let (limiter, clock) = limiter(Limit::adaptive());
    let cancel = permitbook::Reservation::cancel;
    assert_eq!(
        run_rounds(&clock, (1000, 20), || limiter.try_reserve(1), cancel),
        20
    );
}

#[test]
fn a_request_above_the_current_limit_runs_alone() {
    let (limiter, clock) = limiter(Limit::adaptive_between(4, 256));
    assert_eq!(reason(limiter.try_acquire(257)), Reason::TooLarge);
    let first = limiter.try_acquire(100).unwrap();
    assert_eq!(reason(limiter.try_acquire(1)), Reason::Exhausted);
    let mut large = queue(limiter.acquire(50));
    let mut small = queue(limiter.acquire(1));
    drop(first);
    // As under a fixed concurrency limit, an assignment does not expire.
    clock.advance(SECOND);
    assert!(small.is_waiting() && large.is_granted());
    drop(large);
    assert!(small.is_granted());
}

#[test]
fn a_change_of_limit_keeps_the_leases_and_what_was_learned() {
    let (limiter, clock) = limiter(Limit::concurrency(8));
    let lease = limiter.try_acquire(3).unwrap();
    limiter.set_limit(Limit::adaptive_between(1, 64)).unwrap();
    assert_eq!(available(&limiter), 17);
    drop(lease);
    saturate(&clock, (1000, 3), || limiter.try_acquire(1));
    limiter.set_limit(Limit::adaptive_between(1, 50)).unwrap();
    let lease = limiter.try_acquire(3).unwrap();
    assert_eq!(available(&limiter), 47);
    limiter.set_limit(Limit::concurrency(8)).unwrap();
    assert_eq!(available(&limiter), 5);
    lease.report(Outcome::Overload);
    assert_eq!(available(&limiter), 8);
}

#[test]
fn random_use_loses_no_permit_and_keeps_the_bounds() {
    const OUTCOMES: [Outcome; 4] = [
        Outcome::Success,
        Outcome::Ignore,
        Outcome::Cancelled,
        Outcome::Overload,
    ];
    for seed in 0..24 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (limiter, clock) = limiter(Limit::adaptive_between(2, 40));
        let max_step = [0, 10, 1_000_000, 1 << 50][seed as usize % 4];
        let mut leases: Vec<Lease> = Vec::new();
        for _ in 0..3000 {
            clock.advance(std::time::Duration::from_nanos(rng.u64(..=max_step)));
            let in_use: u64 = leases.iter().map(Lease::permits).sum();
            let (limit, permits) = (limiter.quota().limit, rng.u64(1..=4));
            assert!((2..=40).contains(&limit), "seed {seed}: {limit}");
            assert_eq!(
                available(&limiter),
                limit.saturating_sub(in_use),
                "seed {seed}"
            );
            if rng.u8(..5) < 3 {
                let result = limiter.try_acquire(permits);
                assert_eq!(
                    result.is_ok(),
                    in_use == 0 || in_use + permits <= limit,
                    "seed {seed}"
                );
                leases.extend(result);
            } else if !leases.is_empty() {
                let outcome = OUTCOMES[rng.usize(..=seed as usize / 6)];
                leases
                    .swap_remove(rng.usize(..leases.len()))
                    .report(outcome);
            }
        }
    }
}

#[cfg(feature = "persist")]
#[test]
fn a_restored_limiter_starts_again() {
    let (limiter, clock) = limiter(Limit::adaptive());
    saturate(&clock, (100, 5), || limiter.try_acquire(1));
    let _lease = limiter.try_acquire(1).unwrap();
    let builder = Limiter::builder(Limit::adaptive()).clock(clock.clone());
    let restored = builder.restore(&limiter.snapshot().unwrap()).unwrap();
    assert_eq!(available(&restored), 20);
}

#[test]
fn a_headroom_is_a_share_of_the_current_value() {
    let limiter = Limiter::builder(Limit::adaptive()).clock(ManualClock::new());
    let limiter = limiter.headroom(0.2).build().unwrap();
    let leases: Vec<_> = std::iter::from_fn(|| limiter.try_acquire(1).ok()).collect();
    assert_eq!((leases.len(), limiter.stats().available), (16, 4));
}
