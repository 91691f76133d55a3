//! One library's way of doing a row's work, and how a round of it is timed.

use std::sync::{Barrier, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use crate::affinity::pin_current_thread;

/// Maximum calls between two clock reads: enough to amortize the read over the cheapest call.
const MAX_BATCH_SIZE: u64 = 2048;

/// Something that gives one cost per round.
pub struct Candidate<'a> {
    round: Box<dyn FnMut(usize, Duration) -> f64 + 'a>,
    needs_warm_up: bool,
}

impl Candidate<'_> {
    pub(crate) fn warm_up(&mut self, threads: usize, round_duration: Duration) {
        if self.needs_warm_up {
            self.round(threads, round_duration / 2);
        }
    }

    pub(crate) fn round(&mut self, threads: usize, round_duration: Duration) -> f64 {
        (self.round)(threads, round_duration)
    }
}

/// What a row's name says happens to its calls. A round that does otherwise stops the run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// Every call is granted.
    Granted,
    /// Every call is refused.
    Refused,
    /// Some calls are granted, and at least half are refused.
    MostlyRefused,
}

impl Outcome {
    fn holds(self, granted: u64, calls: u64) -> bool {
        match self {
            Self::Granted => granted == calls,
            Self::Refused => granted == 0,
            Self::MostlyRefused => granted > 0 && granted <= calls / 2,
        }
    }
}

/// Which call this is, for choosing a key or a size.
#[derive(Debug, Clone, Copy)]
pub struct Call {
    /// The calling thread, from 0.
    pub thread: usize,
    /// That thread's count of calls. It carries on from round to round.
    pub index: u64,
}

/// Makes `call` in a loop on each of the row's threads. It returns whether it was granted.
///
/// The cost is wall time in ns, divided by the calls of all threads together.
pub fn calls<'a>(outcome: Outcome, call: impl Fn(Call) -> bool + Sync + 'a) -> Candidate<'a> {
    let mut call_counts = Vec::new();
    // Kept apart from the harness's own data, so that no candidate suffers false sharing with it.
    let call = CachePadded(call);
    let round = move |threads, round_duration| {
        call_counts.resize(threads, 0);
        let call = &call;
        let (elapsed, counts) = run_threads(threads, round_duration, |thread, deadline| {
            repeat(&call.0, thread, call_counts[thread], deadline)
        });
        let (mut calls, mut granted) = (0, 0);
        for (call_counts, count) in call_counts.iter_mut().zip(counts) {
            *call_counts += count.calls;
            calls += count.calls;
            granted += count.granted;
        }
        assert!(
            outcome.holds(granted, calls),
            "expected {outcome:?}, but {granted} of {calls} calls were granted"
        );
        elapsed.as_nanos() as f64 / calls as f64
    };
    Candidate {
        round: Box::new(round),
        needs_warm_up: true,
    }
}

/// Has `batch` do the given number of operations, sized to fill a round. The cost is ns for each.
///
/// `batch` brings its own threads or runtime, and asserts that its work went as the row says.
pub fn batches<'a>(mut batch: impl FnMut(u64) + 'a) -> Candidate<'a> {
    let mut size = 1;
    let round = move |_, round_duration: Duration| loop {
        let start = Instant::now();
        batch(size);
        let elapsed = start.elapsed();
        let cost = elapsed.as_nanos() as f64 / size as f64;
        size = ((round_duration.as_nanos() as f64 / cost) as u64).clamp(1, size * 16);
        if elapsed >= round_duration / 2 {
            break cost;
        }
    };
    Candidate {
        round: Box::new(round),
        needs_warm_up: true,
    }
}

/// Runs `trial` once a round, with no warm-up. It checks its own work and returns its own cost.
pub fn trials<'a>(mut trial: impl FnMut() -> f64 + 'a) -> Candidate<'a> {
    Candidate {
        round: Box::new(move |_, _| trial()),
        needs_warm_up: false,
    }
}

/// A cost that the binary measured itself.
pub fn measured(cost: f64) -> Candidate<'static> {
    trials(move || cost)
}

#[repr(align(128))]
struct CachePadded<T>(T);

struct Count {
    calls: u64,
    granted: u64,
}

#[inline(never)]
fn repeat(call: &impl Fn(Call) -> bool, thread: usize, first: u64, deadline: Instant) -> Count {
    let (mut calls, mut granted, mut batch_size) = (0, 0, 1);
    loop {
        for index in first + calls..first + calls + batch_size {
            granted += u64::from(call(Call { thread, index }));
        }
        calls += batch_size;
        if Instant::now() >= deadline {
            return Count { calls, granted };
        }
        batch_size = MAX_BATCH_SIZE.min(batch_size * 2);
    }
}

/// Starts `threads` threads together, and times from the first start to the last finish.
fn run_threads<T: Send>(
    threads: usize,
    round_duration: Duration,
    work: impl Fn(usize, Instant) -> T + Sync,
) -> (Duration, Vec<T>) {
    let (ready, start) = (Barrier::new(threads), OnceLock::new());
    let run = |thread: usize| {
        // Unpinned, two new threads can share a core for a whole round and never contend.
        pin_current_thread(thread);
        ready.wait();
        let result = work(thread, *start.get_or_init(Instant::now) + round_duration);
        (Instant::now(), result)
    };
    let (ends, results): (Vec<_>, _) = thread::scope(|scope| {
        let run = &run;
        let spawned = (0..threads).map(|thread| scope.spawn(move || run(thread)));
        let handles: Vec<_> = spawned.collect();
        let joined = handles.into_iter().map(|handle| handle.join());
        joined
            .map(|ended| ended.expect("a candidate panicked"))
            .unzip()
    });
    let end = ends.into_iter().max().expect("a row has a thread");
    (end - *start.wait(), results)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "expected Granted")]
    fn one_refusal_in_a_row_of_grants_stops_the_run() {
        calls(Outcome::Granted, |call| (call.thread, call.index) != (1, 0))
            .round(2, Duration::ZERO);
    }

    #[test]
    fn a_thread_never_sees_an_index_twice() {
        let seen = std::sync::Mutex::new(std::collections::HashSet::new());
        let mut candidate = calls(Outcome::Granted, |call| {
            seen.lock().unwrap().insert((call.thread, call.index))
        });
        candidate.round(2, Duration::ZERO);
        candidate.round(2, Duration::ZERO);
        assert_eq!(seen.lock().unwrap().len(), 4);
    }
}
