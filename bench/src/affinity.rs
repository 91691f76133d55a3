//! CPU affinity: every candidate of a row with `n` threads runs on the process's first `n` cores.
//!
//! A new thread inherits its parent's affinity mask. The main thread is therefore restricted only
//! while a row's rounds run, and threads that outlive a row must be started before that.

use std::sync::LazyLock;

use core_affinity::CoreId;

/// The cores that the process may use. Every function here reads it before changing a mask.
static CORES: LazyLock<Vec<CoreId>> =
    LazyLock::new(|| core_affinity::get_core_ids().unwrap_or_default());

/// Pins the calling thread to the core for `thread_index`, modulo the number of cores.
pub fn pin_current_thread(thread_index: usize) {
    if !CORES.is_empty() {
        core_affinity::set_for_current(CORES[thread_index % CORES.len()]);
    }
}

/// Runs `operation` with every core available to the calling thread.
///
/// Use it to build a limiter during a round: some size their tables by `available_parallelism`,
/// which counts the cores in the caller's mask.
pub fn run_on_all_cores<T>(operation: impl FnOnce() -> T) -> T {
    run_on_cores(usize::MAX, operation)
}

/// Runs `operation` on the first `core_count` cores, then restores the calling thread's mask.
#[cfg(target_os = "linux")]
pub(crate) fn run_on_cores<T>(core_count: usize, operation: impl FnOnce() -> T) -> T {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    let mut mask = CpuSet::new();
    for core in CORES.iter().take(core_count) {
        mask.set(core.id);
    }
    let previous_mask = sched_getaffinity(None).expect("sched_getaffinity failed");
    sched_setaffinity(None, &mask).expect("sched_setaffinity failed to set the mask");
    let result = operation();
    sched_setaffinity(None, &previous_mask).expect("sched_setaffinity failed to restore the mask");
    result
}

/// Runs `operation` unpinned: `core_affinity` cannot restore a mask of several cores.
#[cfg(not(target_os = "linux"))]
pub(crate) fn run_on_cores<T>(_core_count: usize, operation: impl FnOnce() -> T) -> T {
    operation()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::sync::Mutex;

    use super::*;
    use crate::options::Options;
    use crate::{Outcome, Row, batches, calls, trials};

    fn get_allowed_cores() -> Vec<CoreId> {
        core_affinity::get_core_ids().unwrap()
    }

    #[test]
    fn single_thread_row_runs_every_candidate_on_the_first_core() {
        let all_cores = get_allowed_cores();
        let observed = Mutex::new(Vec::new());
        let record_mask = || observed.lock().unwrap().push(get_allowed_cores());
        let call = |_| {
            record_mask();
            true
        };
        let trial = || {
            record_mask();
            assert_eq!(run_on_all_cores(get_allowed_cores), all_cores);
            1.0
        };
        Row::new(calls(Outcome::Granted, call))
            .peer(
                "batches",
                batches(|count| (0..count).for_each(|_| record_mask())),
            )
            .peer("trials", trials(trial))
            .rounds(2)
            .run(1, &Options::default());
        let observed = observed.into_inner().unwrap();
        assert!(observed.iter().all(|mask| mask == &all_cores[..1]));
        assert_eq!(get_allowed_cores(), all_cores);
    }

    #[test]
    fn thread_spawned_in_a_two_thread_row_inherits_two_cores() {
        let mut expected = get_allowed_cores();
        expected.truncate(2);
        let trial = || {
            assert_eq!(
                std::thread::spawn(get_allowed_cores).join().unwrap(),
                expected
            );
            1.0
        };
        Row::new(trials(trial)).run(2, &Options::default());
    }
}
