//! The event loop. Arrivals are a Poisson process, and so do not slow down when the service does.
//! The service completes every request that it admits, even after the client's deadline.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use fastrand::Rng;
use permitbook_core::{Nanos, Outcome};
use slab::Slab;

use crate::gate::{Gate, GateFactory};
use crate::scenario::{Distribution, Scenario, Stage};

/// The seconds after the start of a stage that its result leaves out.
pub const SETTLING_TIME: f64 = 30.0;

const SECOND: f64 = 1e9;

/// What happened in an interval.
#[derive(Debug, Clone, Default)]
pub struct Measurement {
    /// In seconds.
    pub duration: f64,
    /// Requests that arrived, including retries.
    pub offered_count: u64,
    /// Requests that the limiter refused.
    pub refused_count: u64,
    /// Responses that reached their client before its deadline.
    pub timely_count: u64,
    /// The sum of the clients' limits at the end.
    pub limit: u64,
    /// For each request that reached a worker, its wait inside the service, in service times.
    pub queueing_times: Vec<f32>,
}

impl Measurement {
    /// Timely responses per second.
    pub fn goodput(&self) -> f64 {
        self.timely_count as f64 / self.duration
    }

    fn append(&mut self, later: &Self) {
        self.duration += later.duration;
        self.offered_count += later.offered_count;
        self.refused_count += later.refused_count;
        self.timely_count += later.timely_count;
        self.limit = later.limit;
        self.queueing_times.extend(&later.queueing_times);
    }

    /// Returns the sum of consecutive `measurements`.
    pub fn combine(measurements: &[Self]) -> Self {
        let mut sum = Self::default();
        measurements.iter().for_each(|later| sum.append(later));
        sum
    }

    /// Returns the median of `queueing_times`, or 0 if there is none.
    pub fn compute_median_queueing(&self) -> f64 {
        let mut times = self.queueing_times.clone();
        if times.is_empty() {
            return 0.0;
        }
        let middle = times.len() / 2;
        (*times.select_nth_unstable_by(middle, f32::total_cmp).1).into()
    }
}

/// Runs `scenario`, and returns a measurement for each second of each stage.
pub fn simulate(scenario: &Scenario, create_gate: GateFactory, seed: u64) -> Vec<Vec<Measurement>> {
    let mut simulation = Simulation {
        scenario,
        stage: scenario.stages[0],
        gates: (0..scenario.client_count).map(create_gate).collect(),
        arrival_rng: Rng::with_seed(seed),
        service_rng: Rng::with_seed(!seed),
        now: 0,
        events: BinaryHeap::new(),
        requests: Slab::new(),
        queue: VecDeque::new(),
        admitted: Vec::new(),
        busy_count: 0,
        measurement: Measurement::default(),
    };
    let run_stage = |stage: &Stage| {
        simulation.stage = *stage;
        (0..stage.duration as u64)
            .map(|_| simulation.run_second())
            .collect()
    };
    scenario.stages.iter().map(run_stage).collect()
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    WorkDone(usize),
    Response(usize, bool),
    /// With the request's arrival time, because its index may have been reused.
    Deadline(usize, Nanos),
    /// With the client and the number of earlier attempts.
    Retry(usize, u8),
}

struct Request {
    client: usize,
    attempt: u8,
    arrived_at: Nanos,
    admitted_at: Option<Nanos>,
    holds_permit: bool,
    is_invalid: bool,
}

struct Simulation<'a> {
    scenario: &'a Scenario,
    stage: Stage,
    gates: Vec<Box<dyn Gate>>,
    arrival_rng: Rng,
    service_rng: Rng,
    now: Nanos,
    events: BinaryHeap<Reverse<(Nanos, Event)>>,
    requests: Slab<Request>,
    queue: VecDeque<usize>,
    admitted: Vec<usize>,
    busy_count: usize,
    measurement: Measurement,
}

fn sample_exponential(rng: &mut Rng) -> f64 {
    -(1.0 - rng.f64()).ln()
}

impl Simulation<'_> {
    fn to_nanos(&self, service_times: f64) -> Nanos {
        (service_times * self.scenario.pool.service_time * SECOND) as Nanos
    }

    fn schedule(&mut self, service_times: f64, event: Event) {
        let time = self.now + self.to_nanos(service_times);
        self.events.push(Reverse((time, event)));
    }

    fn run_second(&mut self) -> Measurement {
        let scenario = self.scenario;
        let end = self.now + SECOND as Nanos;
        let peak_factor = if scenario.has_bursts { 2.5 } else { 1.0 };
        let rate = scenario.pool.capacity() * self.stage.load / (1.0 - scenario.fast_failure_share);
        let mean_gap = SECOND / (rate * peak_factor);
        loop {
            let gap = sample_exponential(&mut self.arrival_rng) * mean_gap;
            let arrival = end.min(self.now + gap as Nanos);
            self.run_until(arrival);
            if arrival == end {
                break;
            }
            let is_between_bursts = scenario.has_bursts && arrival / self.to_nanos(1.0) % 20 != 19;
            if is_between_bursts && self.arrival_rng.f64() * peak_factor > 1.0 {
                continue;
            }
            let client = self.arrival_rng.usize(..scenario.client_count);
            if arrival >= client as u64 * 3 * SECOND as Nanos {
                self.offer_request(client, 0);
                self.start_work();
            }
        }
        Measurement {
            duration: 1.0,
            limit: (self.gates.iter()).fold(0, |sum, gate| sum.saturating_add(gate.limit())),
            ..std::mem::take(&mut self.measurement)
        }
    }

    fn run_until(&mut self, time: Nanos) {
        while self.events.peek().is_some_and(|next| next.0.0 <= time)
            && let Some(Reverse((now, event))) = self.events.pop()
        {
            self.now = now;
            match event {
                Event::WorkDone(id) => {
                    self.busy_count -= 1;
                    self.schedule(self.stage.extra_latency, Event::Response(id, false));
                }
                Event::Response(id, is_shed) => self.respond(id, is_shed),
                Event::Deadline(id, arrived_at) => self.time_out(id, arrived_at),
                Event::Retry(client, attempt) => self.offer_request(client, attempt),
            }
            self.start_work();
        }
        self.now = time;
    }

    fn offer_request(&mut self, client: usize, attempt: u8) {
        let scenario = self.scenario;
        let (id, now) = (self.requests.vacant_key(), self.now);
        self.measurement.offered_count += 1;
        if !self.gates[client].offer(now, id, &mut self.admitted) {
            self.measurement.refused_count += 1;
            return self.schedule_retry(client, attempt);
        }
        self.requests.insert(Request {
            client,
            attempt,
            arrived_at: now,
            admitted_at: None,
            holds_permit: true,
            is_invalid: self.service_rng.f64() < scenario.fast_failure_share,
        });
        if scenario.retry_count > 0 || scenario.client_count > 1 {
            self.schedule(scenario.deadline, Event::Deadline(id, now));
        }
    }

    fn schedule_retry(&mut self, client: usize, attempt: u8) {
        if attempt < self.scenario.retry_count {
            let backoff = f64::from(2 << attempt) * self.service_rng.f64();
            self.schedule(backoff, Event::Retry(client, attempt + 1));
        }
    }

    /// Moves admitted requests to the service's queue, and from there to idle workers.
    fn start_work(&mut self) {
        let scenario = self.scenario;
        let workers = (scenario.pool.workers as f64 * self.stage.worker_share) as usize;
        while let Some(id) = self.admitted.pop() {
            self.requests[id].admitted_at = Some(self.now);
            let is_full = self.busy_count + self.queue.len() >= workers * 3 / 2;
            if self.requests[id].is_invalid {
                self.schedule(0.01, Event::Response(id, false));
            } else if scenario.sheds_load && is_full {
                self.schedule(0.05, Event::Response(id, true));
            } else {
                self.queue.push_back(id);
            }
        }
        while self.busy_count < workers
            && let Some(id) = self.queue.pop_front()
        {
            self.busy_count += 1;
            let wait = self.now - self.requests[id].admitted_at.unwrap_or(self.now);
            let queueing_time = wait as f32 / self.to_nanos(1.0) as f32;
            self.measurement.queueing_times.push(queueing_time);
            let slowdown = 1.0 + scenario.contention * self.queue.len() as f64 / workers as f64;
            let service_time = self.sample_service_time() * slowdown;
            self.schedule(service_time, Event::WorkDone(id));
        }
    }

    /// Returns a multiple of the mean service time.
    fn sample_service_time(&mut self) -> f64 {
        let rng = &mut self.service_rng;
        let exponential = sample_exponential(rng);
        let normal = (2.0 * exponential).sqrt() * (std::f64::consts::TAU * rng.f64()).cos();
        let variance = 1.25_f64.ln();
        let log_normal = (variance.sqrt() * normal - variance / 2.0).exp();
        match self.scenario.distribution {
            Distribution::LogNormal => log_normal,
            Distribution::Exponential => exponential,
            Distribution::Mixed => log_normal * if rng.u8(..10) == 0 { 20.0 } else { 1.0 } / 2.9,
        }
    }

    fn release_permit(&mut self, id: usize, outcome: Outcome) {
        let request = &mut self.requests[id];
        if std::mem::take(&mut request.holds_permit) {
            self.gates[request.client].finish(self.now, id, outcome, &mut self.admitted);
        }
    }

    fn time_out(&mut self, id: usize, arrived_at: Nanos) {
        if let Some(request) = self.requests.get(id).filter(|r| r.arrived_at == arrived_at) {
            let (client, attempt) = (request.client, request.attempt);
            if self.scenario.client_count > 1 && request.admitted_at.is_some() {
                self.release_permit(id, Outcome::Overload);
            }
            self.schedule_retry(client, attempt);
        }
    }

    fn respond(&mut self, id: usize, is_shed: bool) {
        let request = &self.requests[id];
        let outcome = if request.is_invalid {
            Outcome::Ignore
        } else if is_shed {
            Outcome::Overload
        } else if self.now - request.arrived_at >= self.to_nanos(self.scenario.deadline) {
            Outcome::Cancelled
        } else {
            self.measurement.timely_count += 1;
            Outcome::Success
        };
        self.release_permit(id, outcome);
        self.requests.remove(id);
    }
}
