//! A job that keeps to one daily quota, however often it is run and however its runs overlap.
//!
//! `cargo run --example daily_quota --features calendar,persist -- [STATE_FILE]`

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use permitbook::{Clock, Limiter, PersistOptions, SnapshotError, SystemClock};

const QUOTA: &str = "5/calendar day in America/Los_Angeles";
const REQUESTS_PER_RUN: usize = 3;

/// Returns how many requests were sent.
fn run_job(state_file: &Path, clock: impl Clock) -> Result<usize, SnapshotError> {
    // A run that finds an earlier one still going waits for it, and continues from its count.
    let options = PersistOptions::new(state_file).lock_timeout(Duration::from_mins(10));
    let quota = (Limiter::builder(QUOTA.parse()?).clock(clock)).persist(options)?;

    let mut sent_count = 0;
    for request in 1..=REQUESTS_PER_RUN {
        match quota.try_consume(1) {
            Ok(()) => {
                println!("request {request}: sent");
                sent_count += 1;
            }
            Err(refusal) => println!("request {request}: {refusal}"),
        }
    }
    // Dropping `quota` saves too, but cannot return an error.
    quota.shutdown()?;
    Ok(sent_count)
}

fn main() -> ExitCode {
    let argument = std::env::args_os().nth(1);
    let state_file = argument.map_or("daily_quota.state".into(), PathBuf::from);
    match run_job(&state_file, SystemClock) {
        Ok(sent_count) => {
            println!("sent {sent_count} of {REQUESTS_PER_RUN} under {QUOTA}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

#[cfg(test)]
mod tests {
    use permitbook::ManualClock;

    use super::*;

    #[test]
    fn overlapping_runs_share_the_quota_until_local_midnight() {
        let directory = tempfile::tempdir().unwrap();
        let run_at = |date| {
            let clock = ManualClock::at_date(date).unwrap();
            run_job(&directory.path().join("quota"), clock).unwrap()
        };
        let sent_counts = std::thread::scope(|scope| {
            let runs = [(); 4].map(|()| scope.spawn(|| run_at("2027-01-08T09:00-08:00")));
            runs.map(|run| run.join().unwrap())
        });
        assert_eq!(sent_counts.iter().sum::<usize>(), 5);
        assert_eq!(run_at("2027-01-08T23:59-08:00"), 0);
        assert_eq!(run_at("2027-01-09T00:00-08:00"), 3);
    }
}
