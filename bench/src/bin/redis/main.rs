//! Shared limits on a real server, beside one `EVALSHA` for each decision, and limitador.

mod deciders;
mod peer;
mod waiting;

use std::cell::LazyCell;
use std::sync::Arc;
use std::time::Duration;

use permitbook::Limit;
use permitbook_bench::{Bench, Candidate, Row, batches, measured, trials};
use permitbook_test_servers::{Cluster, Server};
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use crate::deciders::{Decider, Leasing, OnCluster, OneByOne, Ours, Reserving};
use crate::peer::Limitador;

const MINUTE: Duration = Duration::from_secs(60);
/// More than any run can spend.
const PLENTY: u64 = 1_000_000_000;
const CALLERS: u64 = 64;
const MANY_KEYS: u64 = 10_000;
const BASELINE: &str = "one `EVALSHA` each";
const TURN: Duration = Duration::from_millis(80);

#[derive(Clone, Copy)]
struct Load {
    callers: u64,
    keys: u64,
    is_granted: bool,
}

const HOT_KEY: Load = Load {
    callers: CALLERS,
    keys: 1,
    is_granted: true,
};
const SPREAD: Load = Load {
    keys: MANY_KEYS,
    ..HOT_KEY
};
const FLOOD: Load = Load {
    is_granted: false,
    ..HOT_KEY
};
const LONE: Load = Load {
    callers: 1,
    ..HOT_KEY
};

/// Empties the server for a row under this limit.
fn fresh(server: &Server, kind: &str, size: u64) -> Limit {
    server.command::<()>(&["FLUSHALL", "SYNC"]);
    match kind {
        "fixed_window" => Limit::fixed_window(size, MINUTE),
        "rate" => Limit::rate(size.min(30), MINUTE, size),
        "at_most" => Limit::at_most(size, MINUTE),
        _ => Limit::concurrency(size),
    }
}

/// One side: a decider, and callers for it on one thread.
struct Driver<D> {
    runtime: Runtime,
    decider: Arc<D>,
    load: Load,
    keys: Arc<[String]>,
    made: u64,
}

impl<D: Decider> Driver<D> {
    fn new(server: &Server, limit: &Limit, load: Load) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        let decider = Arc::new(runtime.block_on(D::connect(&server.url(), limit)));
        let keys: Arc<[String]> = (0..load.keys).map(|key| format!("user-{key}")).collect();
        while !load.is_granted && runtime.block_on(decider.decide(&keys[0])) {}
        Self {
            runtime,
            decider,
            load,
            keys,
            made: 0,
        }
    }

    fn run(&mut self, decisions: u64) {
        let (
            Load {
                callers,
                keys,
                is_granted,
            },
            numbers,
        ) = (self.load, self.made..self.made + decisions);
        self.made += decisions;
        let mut tasks = JoinSet::new();
        for caller in 0..callers as usize {
            let (decider, names) = (self.decider.clone(), self.keys.clone());
            let own_numbers = numbers.clone().skip(caller).step_by(callers as usize);
            let calls = async move {
                for number in own_numbers {
                    // A prime stride visits every key, in no useful order.
                    let key = &names[(number * 7919 % keys) as usize];
                    assert_eq!(decider.decide(key).await, is_granted);
                }
            };
            tasks.spawn_on(calls, self.runtime.handle());
        }
        self.runtime.block_on(tasks.join_all());
    }

    fn time(mut self) -> Candidate<'static> {
        batches(move |decisions| self.run(decisions))
    }

    /// The CPU time of all of `servers`, in ns, for each decision of one run.
    fn cpu_per_decision(&mut self, servers: &[Server]) -> f64 {
        const DECISIONS: u64 = 2 * MANY_KEYS;
        let before: f64 = servers.iter().map(read_cpu_seconds).sum();
        self.run(DECISIONS);
        (servers.iter().map(read_cpu_seconds).sum::<f64>() - before) * 1e9 / DECISIONS as f64
    }

    fn cpu(mut self, server: &Server) -> Candidate<'_> {
        self.run(MANY_KEYS);
        trials(move || self.cpu_per_decision(std::slice::from_ref(server)))
    }

    fn memory(mut self, server: &Server) -> Candidate<'_> {
        self.run(MANY_KEYS);
        trials(move || {
            server.command::<()>(&["FLUSHALL", "SYNC"]);
            let before = read_info(server, "used_memory");
            self.run(MANY_KEYS);
            (read_info(server, "used_memory") - before) / MANY_KEYS as f64
        })
    }
}

fn read_cpu_seconds(server: &Server) -> f64 {
    read_info(server, "used_cpu_user") + read_info(server, "used_cpu_sys")
}

fn read_info(server: &Server, field: &str) -> f64 {
    server
        .info(field)
        .and_then(|value| value.parse().ok())
        .expect("INFO has the field")
}

fn main() {
    let mut bench = Bench::from_args(env!("CARGO_BIN_NAME"));
    let server = Server::start();
    time_decisions(&mut bench, &server);
    waiting::measure_waiting(&mut bench, &server);
    measure_server(&mut bench, &server);
    bench.finish();
}

fn time_decisions(bench: &mut Bench, server: &Server) {
    bench.section("Redis: time per decision");
    for (work, load, target) in [
        ("64 callers, one hot key", HOT_KEY, Some(7.0)),
        ("64 callers, 10,000 keys", SPREAD, None),
        ("64 callers, a flood on a spent key", FLOOD, Some(30.0)),
        ("a lone caller", LONE, Some(1.0)),
    ] {
        for kind in ["fixed_window", "rate", "at_most"] {
            bench.row(&format!("{work}, `{kind}`"), 1, || {
                let limit = fresh(server, kind, if load.is_granted { PLENTY } else { 1 });
                let row = Row::new(Driver::<Ours>::new(server, &limit, load).time())
                    .baseline(
                        BASELINE,
                        Driver::<OneByOne>::new(server, &limit, load).time(),
                    )
                    .target(target)
                    .round_duration(TURN);
                let peer = Driver::<Limitador>::new(server, &limit, load);
                let row = row.peer("limitador", peer.time());
                if load.keys > 1 {
                    row.target_against("limitador", 2.5)
                } else {
                    row
                }
            });
        }
    }
    for (work, load) in [
        ("64 callers, one hot key", HOT_KEY),
        ("64 callers, 10,000 keys", SPREAD),
        ("a lone caller", LONE),
    ] {
        bench.row(&format!("{work}, `at_most`, reserve and settle"), 1, || {
            let limit = fresh(server, "at_most", PLENTY);
            Row::new(Driver::<Reserving>::new(server, &limit, load).time())
                .baseline(
                    "our plain decision",
                    Driver::<Ours>::new(server, &limit, load).time(),
                )
                .target(0.5)
                .round_duration(TURN)
        });
    }
    for (work, load) in [("one hot key", HOT_KEY), ("10,000 keys", SPREAD)] {
        let work = format!("64 callers, {work}, `concurrency`, with its release");
        bench.row(&work, 1, || {
            let limit = fresh(server, "concurrency", PLENTY);
            let baseline = Driver::<Leasing<OneByOne>>::new(server, &limit, load);
            Row::new(Driver::<Leasing<Ours>>::new(server, &limit, load).time())
                .baseline(BASELINE, baseline.time())
                .round_duration(TURN)
        });
    }
}

fn measure_server(bench: &mut Bench, server: &Server) {
    bench.section("Redis: the server's costs");
    for (work, load) in [("one hot key", HOT_KEY), ("10,000 keys", SPREAD)] {
        bench.row(&format!("CPU per decision, {work}, `at_most`"), 1, || {
            let limit = fresh(server, "at_most", PLENTY);
            let row = Row::new(Driver::<Ours>::new(server, &limit, load).cpu(server))
                .baseline(
                    BASELINE,
                    Driver::<OneByOne>::new(server, &limit, load).cpu(server),
                )
                .rounds(3);
            let peer = Driver::<Limitador>::new(server, &limit, load);
            row.reference("limitador", peer.cpu(server))
        });
    }
    let work = "CPU per decision on a cluster of three, 10,000 keys, `at_most`";
    // Measured once, so that the two rows agree, and during set-up, so that the cluster's
    // processes do not inherit a one-core affinity mask.
    let nanos = LazyCell::new(cluster_cpu);
    bench.row(work, 1, || Row::new(measured(*nanos)));
    let work = "primaries that a million such decisions a second keep half busy";
    bench.row(work, 1, || {
        Row::new(measured((2.0 * *nanos * 1e6 / 1e9).ceil())).unit("primaries")
    });
    for kind in ["fixed_window", "at_most"] {
        bench.row(
            &format!("memory per key after one grant, `{kind}`"),
            1,
            || {
                let limit = fresh(server, kind, PLENTY);
                let ours = Driver::<Ours>::new(server, &limit, SPREAD).memory(server);
                let row = Row::new(ours).unit("bytes").rounds(3);
                let peer = Driver::<Limitador>::new(server, &limit, SPREAD);
                row.reference("limitador", peer.memory(server))
            },
        );
    }
}

/// A cluster's CPU time per decision, in ns: the median of three runs.
fn cluster_cpu() -> f64 {
    let cluster = Cluster::start();
    let limit = fresh(&cluster.nodes[0], "at_most", PLENTY);
    let mut driver = Driver::<OnCluster>::new(&cluster.nodes[0], &limit, SPREAD);
    driver.run(MANY_KEYS);
    let mut runs = [(); 3].map(|()| driver.cpu_per_decision(&cluster.nodes));
    runs.sort_by(f64::total_cmp);
    runs[1]
}
