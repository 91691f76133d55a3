//! The services and loads that are simulated. Times are in seconds.

/// A pool of workers with one first-in, first-out queue.
#[derive(Debug, Clone, Copy)]
pub struct Pool {
    /// The number of workers.
    pub workers: usize,
    /// The mean time for which a request occupies a worker.
    pub service_time: f64,
}

impl Pool {
    /// Creates a pool whose requests take `milliseconds` on average.
    pub const fn new(workers: usize, milliseconds: u32) -> Self {
        Self {
            workers,
            service_time: milliseconds as f64 / 1e3,
        }
    }

    /// Requests per second.
    pub fn capacity(self) -> f64 {
        self.workers as f64 / self.service_time
    }
}

/// The pools on which the controller's constants were chosen.
pub const TUNING_POOLS: [Pool; 5] = [
    Pool::new(4, 1),
    Pool::new(4, 2000),
    Pool::new(16, 100),
    Pool::new(100, 500),
    Pool::new(1000, 2000),
];

/// Pools that were run only afterwards.
pub const VALIDATION_POOLS: [Pool; 4] = [
    Pool::new(8, 5),
    Pool::new(10, 700),
    Pool::new(48, 150),
    Pool::new(400, 1000),
];

/// An interval with constant conditions.
#[derive(Debug, Clone, Copy)]
pub struct Stage {
    /// Its length.
    pub duration: f64,
    /// The arrival rate, as a multiple of the whole pool's capacity.
    pub load: f64,
    /// The share of the workers that are running.
    pub worker_share: f64,
    /// Latency that occupies no worker, in service times.
    pub extra_latency: f64,
}

impl Stage {
    /// Whether the running workers cannot serve the load.
    pub fn is_overloaded(&self) -> bool {
        self.load > self.worker_share
    }
}

/// The distribution of service times.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Distribution {
    /// Log-normal, with a standard deviation of half the mean.
    LogNormal,
    /// Exponential.
    Exponential,
    /// Log-normal, and one request in ten takes 20 times as long as the others.
    Mixed,
}

/// One simulated history.
#[derive(Debug, Clone)]
pub struct Scenario {
    /// Its name in the tables.
    pub name: &'static str,
    /// The service.
    pub pool: Pool,
    /// The conditions, in order.
    pub stages: Vec<Stage>,
    /// The distribution of service times.
    pub distribution: Distribution,
    /// How long a client waits, in service times.
    pub deadline: f64,
    /// Whether the load is 2.5 times as high for one service time in every 20.
    pub has_bursts: bool,
    /// How much longer work takes for each further `workers` requests inside the service.
    pub contention: f64,
    /// How many times a client repeats a request that was refused or timed out.
    pub retry_count: u8,
    /// With more than one, each has its own limiter, starts 3 s after the previous one, and reports
    /// its timeouts when they occur.
    pub client_count: usize,
    /// The share of requests that fail at once, without using a worker.
    pub fast_failure_share: f64,
    /// Whether the service answers 503 when it has 1.5 times `workers` requests.
    pub sheds_load: bool,
}

/// Returns every scenario for `pool`. The long overloads last `long_duration`.
pub fn list_scenarios(pool: Pool, long_duration: f64) -> Vec<Scenario> {
    // Slow pools run for longer, to have enough requests for a stable result.
    let duration = (20_000.0 / pool.capacity()).clamp(60.0, 1800.0);
    let duration = duration.max(150.0 * pool.service_time);
    let at = |load| Stage {
        duration,
        load,
        worker_share: 1.0,
        extra_latency: 0.0,
    };
    let create = |name, stages: &[Stage], change: fn(&mut Scenario)| {
        let mut scenario = Scenario {
            name,
            pool,
            stages: stages.to_vec(),
            distribution: Distribution::LogNormal,
            deadline: 10.0,
            has_bursts: false,
            contention: 0.0,
            retry_count: 0,
            client_count: 1,
            fast_failure_share: 0.0,
            sheds_load: false,
        };
        change(&mut scenario);
        scenario
    };
    let long = |load| {
        let duration = long_duration;
        [
            at(0.5),
            Stage {
                duration,
                ..at(load)
            },
        ]
    };
    let halved = |load| Stage {
        worker_share: 0.5,
        ..at(load)
    };
    let delayed = |load, extra_latency| Stage {
        extra_latency,
        ..at(load)
    };
    let surge = [at(0.7), at(2.0), at(0.7)];
    vec![
        create("bursts", &[at(0.6)], |s| s.has_bursts = true),
        create("cold start", &[at(0.8)], |_| ()),
        create("1.2× load", &long(1.2), |_| ()),
        create("2× load", &long(2.0), |_| ()),
        create("10× load", &long(10.0), |_| ()),
        create("start in overload", &[at(3.0)], |_| ()),
        create("capacity halves", &[at(0.8), halved(0.8), at(0.8)], |_| ()),
        create("latency triples", &[at(0.8), delayed(0.8, 2.0)], |_| ()),
        create("fast and slow", &surge, |s| {
            s.distribution = Distribution::Mixed;
            s.deadline = 30.0;
        }),
        create("collapse", &surge, |s| s.contention = 0.5),
        create("retries", &surge, |s| s.retry_count = 3),
        create("ten clients", &surge, |s| s.client_count = 10),
        create("exponential", &surge, |s| {
            s.distribution = Distribution::Exponential;
        }),
        create("fast failures", &surge, |s| s.fast_failure_share = 0.5),
        create("service sheds", &surge, |s| s.sheds_load = true),
        create(
            "slower in overload",
            &[at(2.0), delayed(2.0, 2.0), at(2.0)],
            |_| (),
        ),
    ]
}
