//! Snapshots and their format.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use fastrand::Rng;
use permitbook::SnapshotErrorKind::{Corrupt, Mismatch, Unsupported, UnsupportedVersion};
use permitbook::{
    Clock, Keyed, KeyedBuilder, Limit, Limiter, ManualClock, Reason, Snapshot, SnapshotSet, Tier,
    WithLimit,
};

use crate::support::*;

const HOUR: Duration = Duration::from_hours(1);

/// Returns the clock of a new process that starts `downtime` after the present of `clock`.
fn create_later_clock(clock: &ManualClock, downtime: Duration) -> ManualClock {
    ManualClock::at_unix_time(clock.unix_time() + downtime)
}

fn copy_through_bytes(snapshot: &Snapshot) -> Snapshot {
    Snapshot::from_bytes(&snapshot.to_bytes()).unwrap()
}

fn restart_limiter(limiter: &Limiter, limit: Limit, clock: &ManualClock) -> Limiter {
    let snapshot = copy_through_bytes(&limiter.snapshot().unwrap());
    let builder = Limiter::builder(limit).clock(clock.clone());
    builder.restore(&snapshot).unwrap()
}

fn restart_keyed(
    keyed: &Keyed<u64>,
    builder: KeyedBuilder<u64>,
    clock: &ManualClock,
) -> Keyed<u64> {
    let snapshot = copy_through_bytes(&keyed.snapshot().unwrap());
    builder.clock(clock.clone()).restore(&snapshot).unwrap()
}

fn create_random_limit(rng: &mut Rng) -> Limit {
    let size = [rng.u64(1..10), rng.u64(100..200)][rng.usize(..2)];
    let span = [MINUTE, 47 * MINUTE][rng.usize(..2)];
    let mut limits = timed_kinds(size, span).to_vec();
    limits.extend(format!("{size}/calendar hour in UTC+05:30").parse());
    let index = rng.usize(..limits.len());
    let mut limit = limits.swap_remove(index);
    if rng.u8(..5) == 0 {
        limit = limit.starting_with(rng.u64(..size));
    }
    match rng.u8(..6) {
        0 if index < 3 => limit.manual(),
        1 | 2 => limit.with_doubling_lockout(MINUTE, HOUR),
        _ => limit,
    }
}

/// One of each pair runs throughout. The other is restarted, sometimes with another limit.
#[test]
fn a_restarted_limiter_matches_one_that_kept_running() {
    for seed in 0..150 {
        let mut rng = Rng::with_seed(seed);
        let mut limit = create_random_limit(&mut rng);
        let plan = create_random_limit(&mut rng);
        let mut clocks = [(); 2].map(|()| ManualClock::at_unix_time(secs(1_800_000_000 + seed)));
        let mut limiters = clocks.each_ref().map(|c| limiter_on(c, limit.clone()));
        let mut keyeds = clocks.each_ref().map(|c| keyed_on(c, limit.clone()));
        for step in 0..100 {
            let duration = NS * rng.u32(..) * [1, 30, 1000][rng.usize(..3)];
            let (key, other_limit) = (rng.u64(..4), create_random_limit(&mut rng));
            let (permits, choice) = (rng.u64(1..=limit.capacity().div_ceil(3)), rng.u8(..30));
            if choice < 5 {
                clocks[1] = create_later_clock(&clocks[1], duration);
                clocks[0].advance(duration);
                if choice == 0 {
                    limit = other_limit.clone();
                    limiters[0].set_limit(limit.clone()).unwrap();
                    keyeds[0].set_limit_reversibly(limit.clone()).unwrap();
                }
                limiters[1] = restart_limiter(&limiters[1], limit.clone(), &clocks[1]);
                keyeds[1] = restart_keyed(&keyeds[1], Keyed::builder(limit.clone()), &clocks[1]);
            }
            let [expected, actual] = [0, 1].map(|index| {
                let (limiter, keyed) = (&limiters[index], &keyeds[index]);
                let planned_key = WithLimit::new(&9, &plan);
                match choice {
                    5..10 => clocks[index].advance(duration),
                    10 => limiter.pause_for(duration),
                    11 => keyed.pause_key_for(&key, duration).unwrap(),
                    12 => keyed.pause_for(duration / 10),
                    13 => keyed
                        .set_key_limit(&(key / 2), other_limit.clone())
                        .unwrap(),
                    14 => _ = (limiter.replenish(), keyed.replenish()),
                    15 => _ = (limiter.charge(3 * permits), keyed.charge(&key, 3 * permits)),
                    _ => {}
                }
                let results = [
                    limiter.try_consume(permits),
                    keyed.try_consume(&key, permits),
                    keyed.try_consume(&planned_key, 1),
                ];
                (results, limiter.quota(), keyed.quota(&key), keyed.quota(&8))
            });
            assert_eq!(
                actual, expected,
                "seed {seed}, step {step}, {limit}, {plan}"
            );
        }
    }
}

#[test]
fn holds_are_restored_as_charges_and_leases_are_not_restored() {
    let (timed, clock) = limiter(Limit::per_minute(10).with_lockout(HOUR));
    let _reservation = timed.try_reserve(4).unwrap();
    assert_eq!(
        available(&restart_limiter(&timed, timed.limit(), &clock)),
        6
    );
    let _reservation = timed.try_reserve(6).unwrap();
    let restored = restart_limiter(&timed, timed.limit(), &clock);
    assert_eq!(retry(restored.try_acquire(1)), Some(HOUR));

    let keyed = keyed_on(&clock, Limit::concurrency(2));
    keyed.set_key_limit(&1, Limit::concurrency(5)).unwrap();
    let _leases = [1, 2].map(|key| keyed.try_acquire(&key, 2).unwrap());
    let restored = restart_keyed(&keyed, Keyed::builder(keyed.limit()), &clock);
    assert_eq!([1, 2].map(|key| restored.quota(&key).remaining), [5, 2]);
    assert_eq!(restored.len(), 1);
}

#[test]
fn a_wall_clock_that_stepped_back_during_the_restart_creates_no_permits() {
    let clock = ManualClock::at_unix_time(100 * HOUR);
    let earlier_clock = ManualClock::at_unix_time(HOUR);
    for limit in timed_kinds(1, MINUTE) {
        let limiter = limiter_on(&clock, limit.clone());
        take(&limiter, 1);
        let restored = restart_limiter(&limiter, limit, &earlier_clock);
        assert_eq!(retry(restored.try_acquire(1)), Some(MINUTE));
    }
    if let Ok(limit) = "1/calendar hour".parse::<Limit>() {
        let keyed = keyed_on(&clock, limit.clone());
        let restored = restart_keyed(&keyed, Keyed::builder(limit), &earlier_clock);
        restored.try_consume(&1, 1).unwrap();
        assert_eq!(retry(restored.try_consume(&1, 1)), Some(100 * HOUR));
    }
}

/// The restored time is years ahead of the system's monotonic clock.
#[test]
fn a_limiter_that_is_older_than_the_system_clock_refuses_and_waits_correctly() {
    let limit = Limit::at_most(1, ms(30));
    let (old, clock) = limiter(limit.clone());
    clock.advance(5 * YEAR);
    let restored = Limiter::builder(limit).restore(&old.snapshot().unwrap());
    let (restored, start) = (restored.unwrap(), std::time::Instant::now());
    for _ in 0..3 {
        restored.consume(1).timeout(PATIENCE).wait().unwrap();
        let delay = restored.try_consume(1).err().and_then(|r| r.retry_after());
        assert!(delay < Some(SECOND), "{delay:?}");
    }
    assert!(start.elapsed() >= ms(59));
}

#[test]
fn keys_change_to_their_current_tiers() {
    let create_builder = |tiers: [Tier; 5]| {
        let tier_of = move |key: &u64| tiers[*key as usize].clone();
        Keyed::builder(Limit::per_hour(10)).tiers(tier_of)
    };
    let [small, large] = [50, 90].map(|size| Tier::Limit(Limit::per_hour(size)));
    let clock = ManualClock::new();
    let old_tiers = [
        Tier::Default,
        small.clone(),
        small.clone(),
        small.clone(),
        Tier::Exempt,
    ];
    let keyed = create_builder(old_tiers)
        .clock(clock.clone())
        .build()
        .unwrap();
    (0..5).for_each(|key| keyed.try_consume(&key, 4).unwrap());
    keyed.pause_key_for(&4, MINUTE).unwrap();

    let new_tiers = [large.clone(), large, Tier::Default, Tier::Exempt, small];
    let restored = restart_keyed(&keyed, create_builder(new_tiers), &clock);
    assert_eq!(reason(restored.try_consume(&4, 1)), Reason::Paused);
    clock.advance(MINUTE);
    let remaining = [0, 1, 2, 3, 4].map(|key| restored.quota(&key).remaining);
    assert_eq!(remaining, [86, 86, 6, u64::MAX, 50]);
}

#[test]
fn a_change_to_a_concurrency_limit_restores_only_pauses() {
    let (keyed, clock) = keyed(Limit::per_hour(10));
    keyed.set_key_limit(&1, Limit::per_hour(50)).unwrap();
    (0..3).for_each(|key| keyed.try_consume(&key, 4).unwrap());
    keyed.pause_key_for(&2, MINUTE).unwrap();
    let limiter = limiter_on(&clock, Limit::per_hour(10));
    take(&limiter, 4);
    limiter.pause_for(MINUTE);

    let keyed = restart_keyed(&keyed, Keyed::builder(Limit::concurrency(3)), &clock);
    let limiter = restart_limiter(&limiter, Limit::concurrency(3), &clock);
    assert_eq!(reason(keyed.try_consume(&2, 1)), Reason::Paused);
    assert_eq!(reason(limiter.try_consume(1)), Reason::Paused);
    clock.advance(MINUTE);
    assert_eq!([0, 1, 2].map(|key| keyed.quota(&key).remaining), [3; 3]);
    assert_eq!(available(&limiter), 3);
}

#[test]
fn a_snapshot_has_every_key_while_other_keys_are_evicted_and_the_table_is_compacted() {
    let (keyed, clock) = keyed(Limit::rate(1, SECOND, 1 << 40));
    (1000..60_000).for_each(|key| keyed.try_consume(&key, 1).unwrap());
    (0..1000).for_each(|key| keyed.try_consume(&key, 1 << 39).unwrap());
    clock.advance(MINUTE);
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for key in (0..1000).cycle().take(50_000) {
                keyed.try_consume(&key, 1).unwrap();
            }
            is_done.store(true, SeqCst);
        });
        loop {
            let restored = restart_keyed(&keyed, Keyed::builder(keyed.limit()), &clock);
            assert_eq!(restored.len(), 1000);
            if is_done.load(SeqCst) {
                break;
            }
        }
    });
    assert!(keyed.len() < 2000, "{} keys", keyed.len());
}

#[test]
fn a_snapshot_that_does_not_fit_is_rejected_with_its_cause() {
    let limit = Limit::per_hour(10);
    let (keyed, clock) = keyed(limit.clone());
    (1..4).for_each(|key| keyed.try_consume(&key, 1).unwrap());
    let snapshot = keyed.snapshot().unwrap();
    let create_small = |clock| {
        Keyed::<u64>::builder(limit.clone())
            .max_keys(2)
            .clock(clock)
    };
    let strings = Keyed::<String>::builder(limit.clone());
    for (error, cause) in [
        (
            Limiter::builder(limit.clone()).restore(&snapshot).err(),
            "found a `Keyed`",
        ),
        (strings.restore(&snapshot).err(), "String"),
        (
            create_small(clock.clone()).restore(&snapshot).err(),
            "`max_keys` (2)",
        ),
    ] {
        let error = error.unwrap();
        assert_eq!(error.kind(), Mismatch);
        assert!(error.to_string().contains(cause), "{error}");
    }
    let restored = create_small(create_later_clock(&clock, HOUR)).restore(&snapshot);
    assert!(restored.unwrap().is_empty());
}

#[test]
fn a_custom_limit_is_unsupported() {
    struct Unbounded;
    impl permitbook::Algorithm for Unbounded {
        type State = ();
        fn capacity(&self) -> u64 {
            1
        }
        fn start(&self, _: u64) {}
        fn advance(&self, (): &mut (), _: u64) {}
        fn available(&self, (): &(), _: u64) -> u64 {
            1
        }
        fn charge(&self, (): &mut (), _: u64, _: u64) {}
        fn ready_at(&self, (): &(), _: u64) -> Option<u64> {
            Some(0)
        }
    }
    let (limiter, _) = limiter(Limit::custom(Unbounded));
    assert_eq!(limiter.snapshot().unwrap_err().kind(), Unsupported);
    let (keyed, _) = keyed(Limit::per_hour(1));
    keyed.set_key_limit(&1, limiter.limit()).unwrap();
    assert_eq!(keyed.snapshot().unwrap_err().kind(), Unsupported);
}

const FIXTURE: &[u8] = include_bytes!("../data/snapshot-1.bin");

/// 2027-01-15T08:00:00Z, when the fixture was saved.
const FIXTURE_TIME: Duration = secs(1_800_000_000);

fn replace_checksum(bytes: &mut [u8]) {
    let (covered, checksum) = bytes.split_last_chunk_mut().unwrap();
    *checksum = crc32fast::hash(covered).to_le_bytes();
}

fn restore_fixture(bytes: &[u8]) -> Result<(Limiter, Keyed<String>), Box<dyn std::error::Error>> {
    let set = SnapshotSet::from_bytes(bytes)?;
    let clock = ManualClock::at_unix_time(FIXTURE_TIME + MINUTE);
    let get_section = |name| set.get(name).ok_or("a section is missing");
    let site = Limiter::builder("fixed window 10/h".parse()?).clock(clock.clone());
    let users = Keyed::builder("5/h, lockout 2h, doubling to 24h".parse()?).clock(clock);
    Ok((
        site.restore(get_section("site")?)?,
        users.restore(get_section("users")?)?,
    ))
}

/// `tests/data/README.md` lists the calls that led to the fixture.
#[test]
#[cfg(feature = "calendar")]
fn the_fixture_of_format_1_is_restored_and_encoded_again() {
    let (site, users) = restore_fixture(FIXTURE).unwrap();
    assert_eq!(retry(site.try_acquire(10)), Some(39 * MINUTE));
    for (key, limit, remaining, more_in) in [
        ("log", 5, 2, 39 * MINUTE),
        ("locked", 5, 0, 119 * MINUTE),
        ("paused", 5, 0, 29 * MINUTE),
        ("override", 20, 13, 59 * MINUTE),
        ("plan", 1000, 700, 16 * 24 * HOUR + 7 * HOUR - MINUTE),
    ] {
        let quota = users.quota(key);
        let actual = (quota.limit, quota.remaining, quota.more_in);
        assert_eq!(actual, (limit, remaining, Some(more_in)), "{key}");
    }
    assert!(users.remove_key_limit("override") && !users.remove_key_limit("plan"));
    assert_eq!(
        SnapshotSet::from_bytes(FIXTURE).unwrap().to_bytes(),
        FIXTURE
    );
}

#[test]
fn every_truncation_and_changed_bit_is_corrupt() {
    let get_kind = |bytes: &[u8]| SnapshotSet::from_bytes(bytes).unwrap_err().kind();
    for index in 0..FIXTURE.len() {
        assert_eq!(get_kind(&FIXTURE[..index]), Corrupt);
        let mut bytes = FIXTURE.to_vec();
        bytes[index] ^= 1 << (index % 8);
        assert_eq!(get_kind(&bytes), Corrupt);
    }
    let mut bytes = FIXTURE.to_vec();
    bytes[8] = 2;
    replace_checksum(&mut bytes);
    assert_eq!(get_kind(&bytes), UnsupportedVersion);
    assert_eq!(Snapshot::from_bytes(FIXTURE).unwrap_err().kind(), Mismatch);
}

#[test]
fn arbitrary_contents_with_a_valid_checksum_are_rejected_or_keep_the_limit() {
    let mut rng = Rng::with_seed(1);
    let mut rejected_count = 0;
    for _ in 0..3000 {
        let mut bytes = FIXTURE.to_vec();
        for _ in 0..rng.u8(1..4) {
            bytes[rng.usize(12..FIXTURE.len())] ^= rng.u8(..) >> rng.u8(..8);
        }
        replace_checksum(&mut bytes);
        let Ok((site, users)) = restore_fixture(&bytes) else {
            rejected_count += 1;
            continue;
        };
        assert!((0..20).filter(|_| site.try_consume(1).is_ok()).count() <= 10);
        for key in users.keys().collect::<Vec<_>>() {
            users.charge(&key, u64::MAX).unwrap();
            assert!(users.try_consume(&key, 1).is_err());
        }
        assert!(users.snapshot().is_ok());
    }
    assert!(rejected_count > 1000, "{rejected_count}");
}
