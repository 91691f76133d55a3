//! Reduces a run to the figures that have targets.

use crate::gate::{Fixed, GateFactory};
use crate::scenario::Scenario;
use crate::simulation::{Measurement, SETTLING_TIME, simulate};

/// The fixed limits that are tried, as multiples of the number of workers.
const FIXED_LIMIT_FACTORS: [f64; 7] = [0.5, 1.0, 1.25, 1.5, 2.0, 3.0, 4.0];

/// The result of one limiter in one scenario.
#[derive(Debug, Clone, Copy, Default)]
pub struct Score {
    /// The highest share of requests refused in a stage without overload.
    pub refused_share: f64,
    /// Timely responses per second in the stages with overload, or in all if there is none.
    pub goodput: f64,
    /// The highest median queueing in a stage or in the last third of one, in service times.
    pub queueing: f64,
}

impl Score {
    /// Runs `scenario`, and scores each stage from [`SETTLING_TIME`] after its start.
    pub fn measure(scenario: &Scenario, create_gate: GateFactory, seed: u64) -> Self {
        let has_overload = scenario.stages.iter().any(|stage| stage.is_overloaded());
        let mut score = Self::default();
        let mut scored_stages = Vec::new();
        for (stage, seconds) in scenario
            .stages
            .iter()
            .zip(simulate(scenario, create_gate, seed))
        {
            let seconds = &seconds[SETTLING_TIME as usize..];
            let total = Measurement::combine(seconds);
            let last_third = Measurement::combine(&seconds[seconds.len() * 2 / 3..]);
            score.queueing = (score.queueing)
                .max(total.compute_median_queueing())
                .max(last_third.compute_median_queueing());
            if !stage.is_overloaded() {
                let refused_share = total.refused_count as f64 / total.offered_count as f64;
                score.refused_share = score.refused_share.max(refused_share);
            }
            if stage.is_overloaded() == has_overload {
                scored_stages.push(total);
            }
        }
        score.goodput = Measurement::combine(&scored_stages).goodput();
        score
    }

    /// Whether it meets all three targets, given the goodput of the best fixed limit.
    pub fn meets_targets(&self, best_goodput: f64) -> bool {
        self.refused_share < 0.01 && self.goodput >= 0.9 * best_goodput && self.queueing <= 1.5
    }
}

/// Returns the fixed limit for each client that has the highest goodput, and its score.
pub fn find_best_fixed_limit(scenario: &Scenario, seed: u64) -> (u64, Score) {
    let workers = scenario.pool.workers as f64 / scenario.client_count as f64;
    let limits = FIXED_LIMIT_FACTORS.map(|factor| (workers * factor).ceil() as u64);
    let measure = |limit| {
        (
            limit,
            Score::measure(scenario, &|_| Fixed::create(limit), seed),
        )
    };
    (limits.into_iter().map(measure))
        .max_by(|a, b| a.1.goodput.total_cmp(&b.1.goodput))
        .expect("there is a fixed limit")
}
