//! Two threads and two async tasks write to one file, and share one limit on how often they may.
//!
//! `cargo run --release --example quickstart`

use std::error::Error;
use std::fs::{self, File};
use std::io::Write;
use std::sync::Mutex;
use std::time::Instant;
use std::{env, process, thread};

use permitbook::{Limit, Limiter, Refusal};

const JOBS_EACH: usize = 5;

/// Has each of four workers do its jobs, as fast as `limiter` allows.
fn run(limiter: &Limiter, job: impl Fn(&str) + Sync) -> Result<(), Refusal> {
    let blocking_worker = |name| -> Result<(), Refusal> {
        for _ in 0..JOBS_EACH {
            let _lease = limiter.acquire(1).wait()?;
            job(name);
        }
        Ok(())
    };
    let async_worker = async |name| -> Result<(), Refusal> {
        for _ in 0..JOBS_EACH {
            let _lease = limiter.acquire(1).await?;
            job(name);
        }
        Ok(())
    };

    thread::scope(|scope| {
        let threads =
            ["thread A", "thread B"].map(|name| scope.spawn(move || blocking_worker(name)));
        // Any executor will do: the limiter brings its own timer.
        futures_executor::block_on(async {
            tokio::try_join!(async_worker("task C"), async_worker("task D"))
        })?;
        (threads.into_iter()).try_for_each(|thread| thread.join().expect("no job panics"))
    })
}

fn main() -> Result<(), Box<dyn Error>> {
    let limit: Limit = "10/s, burst 4".parse()?;
    println!("The limit is `{limit}`: 4 may go at once, then one every 100 ms.\n");
    let limiter = Limiter::new(limit)?;

    let path = env::temp_dir().join(format!("permitbook-quickstart-{}", process::id()));
    let log = Mutex::new(File::create_new(&path)?);
    let start = Instant::now();
    run(&limiter, |worker| {
        writeln!(log.lock().unwrap(), "{worker}").expect("the file can be written");
        let ms = start.elapsed().as_millis();
        println!(
            "{ms:>5} ms  {:·<dots$}{worker}",
            "",
            dots = ms as usize / 50
        );
    })?;

    if let Err(refusal) = limiter.try_acquire(4) {
        println!("\nAsking for 4 more without waiting: {refusal}");
    }
    let lines = fs::read_to_string(&path)?.lines().count();
    println!("{lines} lines were written. {:?}", limiter.stats());
    drop(log);
    Ok(fs::remove_file(path)?)
}

#[test]
fn threads_and_tasks_together_keep_to_the_rate() {
    use permitbook::{Clock, ManualClock};

    let clock = ManualClock::new();
    let limit = "10/s, burst 4".parse().unwrap();
    let limiter = Limiter::builder(limit)
        .clock(clock.clone())
        .build()
        .unwrap();
    let (done, jobs) = std::sync::mpsc::channel();

    thread::scope(|scope| {
        scope.spawn(|| run(&limiter, |_| done.send(clock.now().as_millis()).unwrap()).unwrap());
        assert_eq!(jobs.iter().take(4).collect::<Vec<_>>(), [0; 4]);
        for step in 1..=16 {
            clock.advance(std::time::Duration::from_millis(100));
            assert_eq!(jobs.recv(), Ok(step * 100));
        }
    });
    assert_eq!(limiter.stats().granted, 20);
}
