//! The table of keys: initial states, a full table, pauses, key types and iteration.

use std::cell::Cell;
use std::ffi::{CString, OsStr, OsString};
use std::fmt::Debug;
use std::hash::{Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use permitbook::{
    Algorithm, AsKey, Chain, Key, Keyed, Limit, Limiter, ManualClock, Nanos, PreparedChain, Reason,
    Tier,
};

use crate::support::*;

#[test]
fn a_key_that_starts_empty_and_calls_every_3_minutes_is_always_granted() {
    let clock = ManualClock::new();
    let builder = Keyed::<u64>::builder("100/min, starting with 0".parse().unwrap());
    let keyed = builder.max_keys(1).clock(clock.clone()).build().unwrap();
    for evicts in [false, true] {
        let granted = (0..480).filter(|call| {
            clock.advance(3 * MINUTE);
            keyed
                .try_consume(&(call % 2 * u64::from(evicts)), 1)
                .is_ok()
        });
        assert_eq!(granted.count(), 480);
    }
}

/// Applies the same random operations to three keys and to a `Limiter` for each. A key is first
/// seen at a random time, and a stream of other keys into a small table evicts it.
fn compare_keys_with_limiters(limit: &Limit, is_tiered: bool, changes_limit: bool, seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let clock = ManualClock::new();
    let tier = Tier::Limit(limit.clone());
    let builder = if is_tiered {
        Keyed::builder(Limit::per_day(1)).tiers(move |_| tier.clone())
    } else {
        Keyed::builder(limit.clone())
    };
    let keyed: Keyed<usize> = builder.clock(clock.clone()).build().unwrap();
    let limiters: [Limiter; 3] = std::array::from_fn(|_| limiter_on(&clock, limit.clone()));
    for step in 0..60 {
        let key = rng.usize(..3);
        let context = format!("{limit:?}, seed {seed}, step {step}");
        match rng.u8(..10) {
            0..3 => clock.advance(ms(rng.u64(..600))),
            3 => {
                keyed.replenish();
                limiters.iter().for_each(|limiter| _ = limiter.replenish());
            }
            4 => {
                keyed.reset(&key);
                limiters[key].reset();
            }
            5 if changes_limit => {
                let kinds = list_kinds_with_starting_permits(rng.u64(4..20), rng.u64(..4));
                let new = rng.choice(kinds).unwrap();
                keyed.set_limit(new.clone()).unwrap();
                for limiter in &limiters {
                    limiter.set_limit(new.clone()).unwrap();
                }
            }
            5 | 6 => (0..100).for_each(|_| _ = keyed.try_consume(&rng.usize(3..), 0)),
            _ => {
                let permits = rng.u64(1..5);
                let expected = limiters[key].try_consume(permits);
                assert_eq!(keyed.try_consume(&key, permits), expected, "{context}");
            }
        }
        assert_eq!(keyed.quota(&key), limiters[key].quota(), "{context}");
    }
}

fn list_kinds_with_starting_permits(capacity: u64, starting_permits: u64) -> Vec<Limit> {
    let timed = timed_kinds(capacity, SECOND);
    let manual = timed[..3].iter().cloned().map(Limit::manual);
    let all = timed.iter().cloned().chain(manual);
    all.map(|limit| limit.starting_with(starting_permits))
        .collect()
}

fn compare_all_kinds(is_tiered: bool, changes_limit: bool) {
    for seed in 0..8 {
        for limit in list_kinds_with_starting_permits(10, seed % 3) {
            compare_keys_with_limiters(&limit, is_tiered, changes_limit, seed);
        }
    }
}

#[test]
fn a_key_with_starting_permits_equals_a_limiter_across_eviction_and_reset() {
    compare_all_kinds(false, false);
}

#[test]
fn a_key_with_starting_permits_equals_a_limiter_across_set_limit() {
    compare_all_kinds(false, true);
}

#[test]
fn a_tiered_key_with_starting_permits_equals_a_limiter() {
    compare_all_kinds(true, false);
}

#[test]
fn a_reset_key_is_not_evicted_until_a_new_key_would_be_full() {
    let clock = ManualClock::new();
    let builder = Keyed::<u64>::builder(Limit::per_minute(5).starting_with(0));
    let keyed = builder.max_keys(1).clock(clock.clone()).build().unwrap();
    keyed.reset(&1);
    clock.advance(MINUTE - NS);
    assert_eq!(reason(keyed.try_acquire(&2, 1)), Reason::TooManyKeys);
    assert_eq!(keyed.quota(&1).remaining, 5);
    clock.advance(NS);
    assert_eq!(keyed.try_consume(&2, 5), Ok(()));
}

thread_local! {
    static CALL_COUNT: Cell<u64> = const { Cell::new(0) };
}

/// A key that counts the calls of its `Hash` in `CALL_COUNT`.
#[derive(Clone, PartialEq, Eq)]
struct CountingKey(u64);

impl Hash for CountingKey {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        CALL_COUNT.set(CALL_COUNT.get() + 1);
        self.0.hash(hasher);
    }
}

/// `rate 1/min`, counting in `CALL_COUNT` how often a key's expiration is computed.
struct CountingRate;

const MINUTE_NANOS: Nanos = 60_000_000_000;

impl Algorithm for CountingRate {
    type State = Nanos;

    fn capacity(&self) -> u64 {
        1
    }

    fn start(&self, now: Nanos) -> Nanos {
        now
    }

    fn advance(&self, ready_at: &mut Nanos, now: Nanos) {
        *ready_at = now.max(*ready_at);
    }

    fn available(&self, ready_at: &Nanos, now: Nanos) -> u64 {
        u64::from(*ready_at <= now)
    }

    fn charge(&self, ready_at: &mut Nanos, _: Nanos, permits: u64) {
        *ready_at += permits * MINUTE_NANOS;
    }

    fn ready_at(&self, ready_at: &Nanos, permits: u64) -> Option<Nanos> {
        CALL_COUNT.set(CALL_COUNT.get() + 1);
        Some(ready_at + (permits - 1) * MINUTE_NANOS)
    }
}

#[test]
fn a_new_key_in_a_full_table_costs_a_number_of_calls_that_does_not_grow_with_the_table() {
    for max_keys in [2_000, 20_000] {
        let clock = ManualClock::new();
        let builder = Keyed::builder(Limit::custom(CountingRate)).max_keys(max_keys as usize);
        let keyed = builder.clock(clock.clone()).build().unwrap();
        // Keys arrive twice as fast as they expire, so the table is full after 30 s.
        let count_grants = |keys: std::ops::Range<u32>| {
            let granted = keys.filter(|&key| {
                clock.advance(MINUTE / (2 * max_keys));
                keyed.try_consume(&CountingKey(key.into()), 1).is_ok()
            });
            granted.count() as u32
        };
        assert_eq!(count_grants(0..max_keys), max_keys);

        CALL_COUNT.set(0);
        assert_eq!(count_grants(max_keys..2 * max_keys), 0);
        assert!(CALL_COUNT.take() <= 2 * u64::from(max_keys), "refusals");

        // Each new key now has to find the only one that has expired.
        assert_eq!(count_grants(2 * max_keys..3 * max_keys), max_keys);
        let calls_per_key = CALL_COUNT.take() / u64::from(max_keys);
        assert!(calls_per_key <= 40, "{calls_per_key} at {max_keys} keys");
    }
}

#[test]
fn resume_key_ends_one_pause_and_serves_its_waiters() {
    let (keyed, _clock) = keyed(Limit::per_second(2));
    for key in [1, 2] {
        keyed.pause_key_for(&key, 15 * MINUTE).unwrap();
    }
    let mut waiter = queue(keyed.acquire(&1, 1));
    keyed.reset(&1);
    keyed.resume();
    assert_eq!(reason(keyed.try_acquire(&1, 1)), Reason::Paused);
    keyed.resume_key(&1);
    assert!(waiter.is_granted());
    assert_eq!(keyed.quota(&1).remaining, 1);
    assert_eq!(reason(keyed.try_acquire(&2, 1)), Reason::Paused);
}

#[test]
fn resume_ends_the_pause_of_all_keys_and_resume_key_does_not() {
    let (keyed, clock) = keyed(Limit::per_second(1));
    keyed.pause_for(15 * MINUTE);
    let mut waiters: Vec<_> = (0..50).map(|key| queue(keyed.acquire(&key, 1))).collect();
    keyed.resume_key(&0);
    assert!(waiters[0].is_waiting());
    keyed.resume();
    assert!(waiters.iter_mut().all(Task::is_granted));
    assert_eq!(keyed.try_consume(&50, 1), Ok(()));
    assert_eq!(clock.until_next_timer(), None);
}

#[test]
fn resume_key_stores_no_key_and_makes_a_paused_one_evictable() {
    let builder = Keyed::<u64>::builder(Limit::per_second(1)).max_keys(1);
    let keyed = builder.clock(ManualClock::new()).build().unwrap();
    keyed.resume_key(&1);
    assert!(keyed.is_empty());
    keyed.pause_key_for(&1, YEAR).unwrap();
    assert_eq!(reason(keyed.try_acquire(&2, 1)), Reason::TooManyKeys);
    keyed.resume_key(&1);
    assert_eq!(keyed.try_consume(&2, 1), Ok(()));
}

#[test]
fn a_paused_exempt_key_accepts_a_concurrency_limit() {
    for default in [Limit::per_second(1), Limit::concurrency(1)] {
        let clock = ManualClock::new();
        let builder = Keyed::<u64>::builder(default).tiers(|_| Tier::Exempt);
        let keyed = builder.clock(clock.clone()).build().unwrap();
        let exempt_lease = keyed.try_acquire(&1, 7).unwrap();
        keyed.pause_key_for(&1, SECOND).unwrap();
        let mut waiter = queue(keyed.acquire(&1, 2));
        assert_eq!(keyed.set_key_limit(&1, Limit::concurrency(2)), Ok(()));
        assert_eq!(reason(keyed.try_acquire(&1, 1)), Reason::Paused);

        clock.advance(SECOND);
        assert!(waiter.is_granted());
        drop(exempt_lease);
        assert_eq!(reason(keyed.try_acquire(&1, 1)), Reason::Exhausted);
        drop(waiter);
        assert_eq!(keyed.quota(&1).remaining, 2);
    }
}

/// A key whose `Clone` panics if its number is 0.
#[derive(Hash, PartialEq, Eq)]
struct PanickingKey(u64);

impl Clone for PanickingKey {
    fn clone(&self) -> Self {
        if self.0 == 0 {
            resume_unwind(Box::new("injected panic"));
        }
        Self(self.0)
    }
}

#[test]
fn a_key_whose_clone_panics_in_a_chain_loses_no_permit() {
    let (slots, clock) = limiter(Limit::concurrency(1));
    let builder = Keyed::<PanickingKey>::builder(Limit::concurrency(1)).max_keys(2);
    let keyed = builder.clock(clock).build().unwrap();
    let prepared = PreparedChain::builder().take(&slots).take(&keyed);
    let prepared = prepared.take(&keyed).build().unwrap();
    let keys = [&PanickingKey(1), &PanickingKey(0)];
    let chain = || {
        let chain = Chain::new().take(&slots, 1).take(keyed.key(keys[0]), 1);
        chain.take(keyed.key(keys[1]), 1)
    };
    let calls: [&dyn Fn(); 4] = [
        &|| drop(chain().try_acquire()),
        &|| drop(chain().acquire().wait()),
        &|| drop(prepared.try_acquire(&keys, &[1; 3])),
        &|| drop(prepared.acquire(&keys, &[1; 3]).wait()),
    ];
    for call in calls {
        assert!(catch_unwind(AssertUnwindSafe(call)).is_err());
        assert_eq!((available(&slots), keyed.quota(keys[0]).remaining), (1, 1));
        // Both entries of the table are free, so no key stayed pinned or counted.
        let other_keys = [&PanickingKey(2), &PanickingKey(3)];
        assert!(prepared.try_acquire(&other_keys, &[1; 3]).is_ok());
    }
}

/// Asserts that `borrowed` and `owned` are one key, and that `other` is a different one.
fn assert_same_key<K: Key + Debug, Q: AsKey<K> + ?Sized>(owned: K, borrowed: &Q, other: &Q) {
    let limited = owned.clone();
    let select_tier = move |key: &K| {
        if *key == limited {
            Tier::Default
        } else {
            Tier::Exempt
        }
    };
    let builder = Keyed::builder(Limit::per_day(2)).tiers(select_tier);
    let keyed = builder.clock(ManualClock::new()).build().unwrap();
    assert_eq!(keyed.try_consume(other, 100), Ok(()));
    assert_eq!(keyed.try_consume(borrowed, 1), Ok(()));
    assert_eq!(keyed.try_consume(&owned, 1), Ok(()));
    assert_eq!(reason(keyed.try_consume(borrowed, 1)), Reason::Exhausted);
    assert_eq!(keyed.try_consume(other, 100), Ok(()));
    assert!(borrowed.equals_key(&owned) && !other.equals_key(&owned));
    assert_eq!(keyed.keys().collect::<Vec<_>>(), [owned]);
}

#[test]
fn every_borrowed_form_finds_its_owned_key() {
    assert_same_key(7u64, &7, &8);
    assert_same_key(String::from("ann"), "ann", "anna");
    assert_same_key(Arc::<str>::from("ann"), "ann", "anna");
    assert_same_key(Box::<str>::from("ann"), "ann", "anna");
    let (slice, other): (&[u8], &[u8]) = (&[1, 2], &[1, 2, 3]);
    assert_same_key(slice.to_vec(), slice, other);
    assert_same_key(Arc::<[u8]>::from(slice), slice, other);
    assert_same_key(Box::<[u8]>::from(slice), slice, other);
    assert_same_key(PathBuf::from("a/b"), Path::new("a//b"), Path::new("a"));
    assert_same_key(OsString::from("a"), OsStr::new("a"), OsStr::new("b"));
    assert_same_key(CString::from(c"a"), c"a", c"b");
}

#[test]
fn keys_lists_each_stored_key_once_and_holds_no_lock_between_items() {
    let (keyed, _clock) = keyed(Limit::per_day(1));
    assert_eq!(keyed.keys().next(), None);
    (0..500).for_each(|key| keyed.try_consume(&key, 1).unwrap());
    keyed.quota(&500);
    let mut keys: Vec<_> = keyed.keys().collect();
    keys.sort_unstable();
    assert_eq!(keys, (0..500).collect::<Vec<_>>());
    keyed.keys().for_each(|key| keyed.reset(&key));
    assert!((0..500).all(|key| keyed.quota(&key).remaining == 1));
}

#[test]
fn compaction_keeps_the_state_of_pinned_and_paused_keys() {
    const FLOOD_SIZE: u64 = 20_000;
    let (keyed, clock) = keyed(Limit::fixed_window(10, SECOND));
    // The keys that stay get the highest slots, which are the ones that a compaction moves.
    (1000..FLOOD_SIZE).for_each(|key| keyed.try_consume(&key, 1).unwrap());
    let mut reservations = Vec::new();
    let mut waiters = Vec::new();
    for key in 0..50 {
        reservations.push(keyed.try_reserve(&key, 6).unwrap());
        waiters.push(queue(keyed.acquire(&key, 7)));
    }
    for key in 100..200 {
        keyed.pause_key_for(&key, YEAR).unwrap();
        (keyed.set_key_limit(&(key + 100), Limit::per_day(key))).unwrap();
        keyed.try_consume(&(key + 100), 1).unwrap();
    }
    let run_sweeps = || {
        for call in 0..30_000 {
            clock.advance(MS);
            _ = keyed.try_consume(&(500 + call % 64), 1);
        }
    };

    run_sweeps();
    assert!(keyed.len() <= 250 + 64, "{} keys", keyed.len());
    assert_eq!((keyed.stats().held, keyed.stats().queued), (300, 350));
    for (key, (reservation, mut waiter)) in (0..).zip(reservations.into_iter().zip(waiters)) {
        assert!(waiter.is_waiting());
        reservation.settle(key % 4);
        assert!(waiter.is_granted());
        assert_eq!(keyed.quota(&key).remaining, 3 - key % 4);
    }

    run_sweeps();
    let mut waiters = Vec::new();
    for key in 100..200 {
        assert_eq!(retry(keyed.try_acquire(&key, 1)), Some(YEAR - MINUTE));
        assert_eq!(keyed.quota(&(key + 100)).remaining, key - 1);
        waiters.push(queue(keyed.acquire(&key, 2)));
    }
    assert_eq!(keyed.stats().queued, 200);
    keyed.close();
    assert!((waiters.iter_mut()).all(|waiter| waiter.reason() == Some(Reason::Closed)));
}

/// Returns every string of up to 18 bytes that has at most one byte other than NUL, which is 1.
fn list_similar_strings() -> Vec<String> {
    let with_len = |len: usize| {
        let with_one_at = move |index| (0..len).map(move |i| char::from(u8::from(i == index)));
        (0..=len).map(move |index| with_one_at(index).collect())
    };
    (0..=18).flat_map(with_len).collect()
}

fn assert_similar_strings_are_distinct<K: Key + From<String>>()
where
    str: AsKey<K>,
{
    const FLOOD_SIZE: u32 = 5000;
    let clock = ManualClock::new();
    let builder = Keyed::<K>::builder(Limit::rate(1, SECOND, 1000)).clock(clock.clone());
    let keyed = builder.build().unwrap();
    let strings = list_similar_strings();
    // The flood expires first, so a compaction moves the other keys into its slots.
    (0..FLOOD_SIZE).for_each(|key| keyed.try_consume(&*key.to_string(), 1).unwrap());
    for (permits, string) in (500..).zip(&strings) {
        keyed.try_consume(&**string, permits).unwrap();
    }
    clock.advance(MINUTE);
    for _ in 0..FLOOD_SIZE {
        assert!(keyed.try_consume(&*strings[0], 1000).is_err());
    }
    assert_eq!(keyed.len(), strings.len());
    for (permits, string) in (500..).zip(strings) {
        assert_eq!(keyed.quota(&*string).remaining, 1060 - permits);
        let owned = K::from(string);
        assert_eq!(keyed.quota::<K>(&owned).remaining, 1060 - permits);
    }
}

#[test]
fn strings_that_differ_in_one_byte_or_in_length_stay_distinct_across_compaction() {
    assert_similar_strings_are_distinct::<String>();
    assert_similar_strings_are_distinct::<Arc<str>>();
    assert_similar_strings_are_distinct::<Box<str>>();
}
