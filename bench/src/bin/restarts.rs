//! Saving and restoring a million keys, and what calendar windows, lock-outs and plans cost.

use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use permitbook::{CalendarUnit, Keyed, Limit, PersistOptions, Persistent, Snapshot, WithLimit};
use permitbook_bench::Outcome::Granted;
use permitbook_bench::{Bench, Candidate, Row, calls, measured, run_on_all_cores, trials};

const KEY_COUNT: u64 = 1_000_000;
const DAY: Duration = Duration::from_hours(24);

/// No key is exhausted or expires during a row.
const LIMIT: Limit = Limit::fixed_window(1 << 40, DAY);

/// The size of the keys of the rule layers.
type KeyId = [u8; 16];

fn main() {
    let mut bench = Bench::from_args(env!("CARGO_BIN_NAME"));
    let directory = tempfile::tempdir().expect("a temporary directory can be created");
    add_persistence_rows(&mut bench, &directory.path().join("state"));
    add_grant_rows(&mut bench);
    bench.finish();
}

fn create_key(index: u64) -> KeyId {
    (u128::from(index).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835)).to_le_bytes()
}

fn insert_keys(keyed: &Keyed<KeyId>) {
    for index in 0..KEY_COUNT {
        assert!(
            keyed
                .try_consume(&create_key(index), 1 + index % 1000)
                .is_ok()
        );
    }
}

/// Replaces the file at `path` with one that has every key. Only explicit saves follow.
fn create_saved_keys(path: &Path) -> Persistent<Keyed<KeyId>> {
    let _ = std::fs::remove_file(path);
    let options = PersistOptions::new(path).interval(DAY);
    let keyed = run_on_all_cores(|| Keyed::builder(LIMIT).persist(options));
    let keyed = keyed.expect("the file can be written");
    insert_keys(&keyed);
    keyed.save().expect("the file can be written");
    keyed
}

fn measure_millis<T>(operation: impl FnOnce() -> T) -> (f64, T) {
    let start = Instant::now();
    let result = operation();
    (start.elapsed().as_secs_f64() * 1e3, result)
}

fn add_persistence_rows(bench: &mut Bench, path: &Path) {
    bench.section("1 million keys of 16 bytes, in a file");
    // The reference shares no lock with the save, so its stalls are the scheduler's.
    let compare_stalls = |save_count: u32| {
        let saved = create_saved_keys(path);
        let unsaved = Keyed::new(LIMIT).expect("the limit is valid");
        insert_keys(&unsaved);
        let reference = find_slowest_request(unsaved, saved.clone(), save_count);
        Row::new(find_slowest_request(
            Keyed::clone(&saved),
            saved,
            save_count,
        ))
        .reference("ours on another limiter", reference)
        .unit("µs")
        .at_most(1000.0)
    };
    bench.row("the slowest request during a save", 2, || compare_stalls(1));
    bench.row("the slowest request during 20 saves", 2, || {
        compare_stalls(20).rounds(1)
    });
    bench.row("save, including fsync", 1, || {
        let keyed = create_saved_keys(path);
        let save = move || measure_millis(|| assert!(keyed.save().is_ok())).0;
        Row::new(trials(save)).unit("ms").rounds(5)
    });
    bench.row("read and restore", 1, || {
        drop(create_saved_keys(path));
        let restore = || {
            let bytes = std::fs::read(path).expect("the file can be read");
            let snapshot = Snapshot::from_bytes(&bytes).expect("the file is valid");
            Keyed::<KeyId>::builder(LIMIT).restore(&snapshot)
        };
        let trial = move || {
            let (millis, keyed) = measure_millis(restore);
            assert_eq!(keyed.map(|keyed| keyed.len() as u64), Ok(KEY_COUNT));
            millis
        };
        Row::new(trials(trial)).unit("ms").rounds(5)
    });
    bench.row("file size", 1, || {
        drop(create_saved_keys(path));
        let size = std::fs::metadata(path).expect("the file exists").len();
        Row::new(measured(size as f64 / 1e6)).unit("MB")
    });
}

/// Times each request that one thread makes to `keyed`, while `saved` is saved `save_count` times.
fn find_slowest_request(
    keyed: Keyed<KeyId>,
    saved: Persistent<Keyed<KeyId>>,
    save_count: u32,
) -> Candidate<'static> {
    trials(move || {
        thread::scope(|scope| {
            let thread =
                scope.spawn(|| (0..save_count).for_each(|_| assert!(saved.save().is_ok())));
            let keys = (0..KEY_COUNT).cycle().map(create_key);
            keys.take_while(|_| !thread.is_finished())
                .map(|key| measure_millis(|| assert!(keyed.try_consume(&key, 1).is_ok())).0 * 1e3)
                .fold(0.0, f64::max)
        })
    })
}

fn add_grant_rows(bench: &mut Bench) {
    bench.section("A grant among 10,000 integer keys");
    let create_keyed = |limit| Keyed::<u64>::new(limit).expect("the limit is valid");
    let grant_under = |limit| {
        let keyed = create_keyed(limit);
        calls(Granted, move |call| {
            keyed.try_consume(&(call.index % 10_000), 1).is_ok()
        })
    };
    let compare = |ours| Row::new(ours).baseline("ours on a fixed window", grant_under(LIMIT));
    bench.row("a calendar window", 1, || {
        compare(grant_under(Limit::calendar(1 << 40, CalendarUnit::Month)))
    });
    bench.row("a fixed window with a lock-out", 1, || {
        compare(grant_under(LIMIT.with_lockout(DAY)))
    });
    bench.row("a fixed window that comes with the key", 1, || {
        let (keyed, plan) = (create_keyed(Limit::per_second(1)), LIMIT);
        compare(calls(Granted, move |call| {
            let key = call.index % 10_000;
            keyed.try_consume(&WithLimit::new(&key, &plan), 1).is_ok()
        }))
    });
}
