//! Real Redis servers on free loopback ports, for the tests and the benchmark.
//!
//! The program is `redis-server`, or whatever `PERMITBOOK_REDIS_SERVER` names. Everything here
//! panics on failure, and a server ends with its value or with the process.

mod cluster;
mod sentinel;
mod server;
mod twemproxy;

use std::time::{Duration, Instant};

pub use cluster::Cluster;
pub use sentinel::SentinelSet;
pub use server::{Server, free_port};
pub use twemproxy::Twemproxy;

/// Long enough for an election on a machine that is busy with other things.
const PATIENCE: Duration = Duration::from_secs(90);

/// Blocks until `condition` holds, and panics if it never does.
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
