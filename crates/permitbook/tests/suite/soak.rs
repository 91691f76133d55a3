//! Threads and tasks that mix every operation, with cancellation, panics, live changes and key
//! churn. `scripts/soak` runs it for ten minutes and watches memory.
//!
//! Each worker's choices are seeded. How they interleave is not.

mod world;

use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;

use self::world::World;
use crate::support::*;

const THREADS: u64 = 4;
const TASKS: u64 = 12;

#[test]
fn a_short_soak_loses_and_makes_no_permit() {
    let world = World::new();
    for round in 0..4 {
        soak(&world, round, ms(500));
    }
}

#[test]
#[ignore = "takes ten minutes: run scripts/soak"]
fn a_long_soak_keeps_memory_flat() {
    const ROUNDS: u32 = 60;
    let seconds = std::env::var("SOAK_SECONDS").map_or(600, |text| text.parse().unwrap());
    let world = World::new();
    let mut resident = Vec::new();
    for round in 0..ROUNDS {
        let operations = soak(&world, round.into(), secs(seconds) / ROUNDS);
        let kilobytes = memory_stats::memory_stats().unwrap().physical_mem / 1024;
        println!("round {round}: {operations} operations, {kilobytes} KB, {world}");
        resident.push(kilobytes);
    }
    let thirds = resident.chunks(resident.len() / 3);
    let peaks: Vec<_> = thirds.map(|third| third.iter().max().unwrap()).collect();
    println!("peak KB in each third: {peaks:?}");
    assert!(*peaks[2] <= peaks[0] + peaks[0] / 10, "memory grows");
}

/// Runs the workers for `length`, lets them finish, and audits. Returns how much they did.
fn soak(world: &Arc<World>, round: u64, length: Duration) -> u64 {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .build()
        .unwrap();
    let (stop, operations) = (
        Arc::new(AtomicBool::new(false)),
        Arc::new(AtomicU64::new(0)),
    );
    let worker = |number: u64| {
        let (world, stop, operations) = (world.clone(), stop.clone(), operations.clone());
        let mut rng = Rng::with_seed(round * 1000 + number);
        async move {
            while !stop.load(SeqCst) {
                world.one_operation(&mut rng, number < THREADS).await;
                operations.fetch_add(1, SeqCst);
            }
        }
    };
    let threads: Vec<_> = (0..THREADS)
        .map(worker)
        .map(|work| thread::spawn(|| futures_executor::block_on(work)))
        .collect();
    let tasks: Vec<_> = (THREADS..THREADS + TASKS)
        .map(|number| runtime.spawn(worker(number)))
        .collect();

    let (started, mut rng) = (Instant::now(), Rng::with_seed(round));
    while started.elapsed() < length || operations.load(SeqCst) < 1000 {
        assert!(started.elapsed() < length + PATIENCE, "the workers hang");
        world.change_something(&mut rng);
        thread::sleep(MS);
    }
    stop.store(true, SeqCst);
    // No token fires now, so a waiter whose wake-up was lost stays for ever.
    eventually(|| threads.iter().all(|t| t.is_finished()) && tasks.iter().all(|t| t.is_finished()));
    for thread in threads {
        thread.join().unwrap_or_else(|panic| resume_unwind(panic));
    }
    for task in tasks {
        runtime.block_on(task).unwrap();
    }
    world.audit();
    operations.load(SeqCst)
}
