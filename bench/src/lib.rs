//! Times permitbook beside its peers. `docs/benchmarks.md` gives the method and the results.
//!
//! A binary lists rows. A [`Row`] is one workload run by several [`Candidate`]s: ours and each
//! peer's. They alternate on the same cores for several rounds. A row reports each one's median
//! cost, and the median of the per-round ratios.
//!
//! ```no_run
//! use permitbook_bench::{Bench, Outcome, Row, calls, measured};
//! use tokio::sync::Semaphore;
//!
//! let mut bench = Bench::from_args("semaphores");
//! bench.section("Semaphores");
//! for threads in [1, 2] {
//!     // The closure runs only if the filters select the row, so set-up belongs inside it.
//!     bench.row("take and release", threads, || {
//!         let (ours, theirs) = (Semaphore::new(8), Semaphore::new(8));
//!         Row::new(calls(Outcome::Granted, move |_| ours.try_acquire().is_ok()))
//!             .peer("tokio", calls(Outcome::Granted, move |_| theirs.try_acquire().is_ok()))
//!             .target(2.0)
//!     });
//! }
//! bench.row("size", 1, || Row::new(measured(40.0)).unit("bytes").at_most(56.0));
//! bench.finish();
//! ```
//!
//! | A candidate that is | Comes from |
//! |---|---|
//! | one short call, on any number of threads | [`calls`] |
//! | a batch of operations that it drives itself, such as async work | [`batches`] |
//! | one whole experiment a round, which returns its own cost | [`trials`] |
//! | a figure that the binary already has | [`measured`] |
//!
//! [`subjects`] has the core's limiters and their peers, ready to be made into candidates.
//!
//! Every figure is a cost: lower is better. Turn a throughput into time per operation.
//!
//! Every binary takes the same arguments:
//!
//! | Argument | Effect |
//! |---|---|
//! | `TEXT`... | Runs the rows whose `section: work @threads` contains every `TEXT`. `@2` means exactly 2 threads. |
//! | `--quick` | Fewer and shorter rounds. |
//! | `--ours` | Leaves the peers out and runs for longer, for a profiler. |
//! | `--list` | Names the rows without running them. |
//! | `--write` | Replaces this binary's tables in `docs/benchmarks.md`. `scripts/bench` passes it. |

mod affinity;
mod candidate;
mod options;
mod page;
mod row;
pub mod subjects;
mod table;

pub use affinity::{pin_current_thread, run_on_all_cores};
pub use candidate::{Call, Candidate, Outcome, batches, calls, measured, trials};
pub use row::Row;

use std::time::Duration;

use options::Options;
use permitbook::Limit;
use table::Line;

/// One binary's run: selects rows, times them, prints them and writes them to the page.
pub struct Bench {
    name: &'static str,
    options: Options,
    section: String,
    lines: Vec<Line>,
}

impl Bench {
    /// Reads the command line, and exits with the usage if it is wrong.
    ///
    /// `name` is the binary's, and marks its part of the page.
    pub fn from_args(name: &'static str) -> Self {
        let options = Options::parse(std::env::args().skip(1)).unwrap_or_else(|problem| {
            eprintln!("{problem}\nusage: {name} [TEXT...] [--quick] [--ours] [--list] [--write]");
            std::process::exit(2);
        });
        start_timer_thread();
        Self {
            name,
            options,
            section: name.to_owned(),
            lines: Vec::new(),
        }
    }

    /// Whether `--quick` was given, for [`trials`] that can be made smaller.
    pub fn is_quick(&self) -> bool {
        self.options.quick
    }

    /// Starts a table with this heading.
    pub fn section(&mut self, heading: &str) {
        heading.clone_into(&mut self.section);
    }

    /// Sets up, times and prints a row, unless the filters leave it out.
    pub fn row<'a>(&mut self, work: &str, threads: usize, set_up: impl FnOnce() -> Row<'a>) {
        let title = format!("{}: {work} @{threads}", self.section);
        if !self.options.selects(&title, threads) {
            return;
        }
        if self.options.list {
            return println!("{title}");
        }
        // Printed first, so that a candidate that fails its check is seen under its row.
        println!("{title}");
        let line = Line {
            section: self.section.clone(),
            work: work.to_owned(),
            threads,
            costs: set_up().run(threads, &self.options),
        };
        println!("    {}", line.plain());
        self.lines.push(line);
    }

    /// The same row on one thread and on two, each freshly set up.
    pub fn on_1_and_2<'a>(&mut self, work: &str, set_up: impl Fn() -> Row<'a>) {
        self.row(work, 1, &set_up);
        self.row(work, 2, &set_up);
    }

    /// Prints the summary, and writes the page if `--write` was given.
    pub fn finish(self) {
        if self.options.list {
            return;
        }
        if self.lines.is_empty() {
            return println!("{}: no row matches; --list names them", self.name);
        }
        let tables = table::markdown(&self.lines);
        println!("\n{}", table::summary(&tables));
        if self.options.write {
            page::write(self.name, &tables, &self.lines);
        }
    }
}

/// Starts permitbook's timer thread, which would otherwise inherit the affinity mask of the first
/// row that waits and keep it for all later rows.
fn start_timer_thread() {
    let limit = Limit::rate(1, Duration::from_millis(20), 1).starting_with(0);
    let limiter = subjects::create_limiter(limit);
    assert!(limiter.acquire(1).wait().is_ok(), "the wait was refused");
}
