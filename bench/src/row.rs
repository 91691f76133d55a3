//! One piece of work, the candidates that do it, and the rounds in which they alternate.

use std::time::Duration;

use crate::affinity::run_on_cores;
use crate::candidate::Candidate;
use crate::options::Options;

/// Why a candidate is in a row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Peer,
    Baseline,
    Reference,
}

/// What ours is meant to reach.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Target {
    /// A ratio against the first peer or baseline.
    Ratio(f64),
    RatioTo(&'static str, f64),
    /// A ratio against the peer with the lowest ratio.
    RatioToFastest(f64),
    AtMost(f64),
}

/// A candidate other than ours: a [`Candidate`] before the run, and its [`Comparison`] after.
pub(crate) struct Other<T> {
    pub(crate) name: String,
    pub(crate) role: Role,
    pub(crate) cost: T,
}

/// A candidate's results over all rounds.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Comparison {
    pub(crate) median: f64,
    /// The median over the rounds of this candidate's cost ÷ ours in the same round.
    pub(crate) ratio: f64,
}

impl Comparison {
    fn from_rounds(our_costs: &[f64], costs: &[f64]) -> Self {
        let ratios = costs.iter().zip(our_costs).map(|(cost, ours)| cost / ours);
        Self {
            median: compute_median(costs.to_vec()),
            ratio: compute_median(ratios.collect()),
        }
    }
}

/// A row's results.
pub(crate) struct Costs {
    pub(crate) ours: f64,
    pub(crate) others: Vec<Other<Comparison>>,
    pub(crate) unit: &'static str,
    pub(crate) targets: Vec<Target>,
}

/// Our candidate for one workload, and the candidates that it is compared with.
#[must_use]
pub struct Row<'a> {
    ours: Candidate<'a>,
    others: Vec<Other<Candidate<'a>>>,
    unit: &'static str,
    targets: Vec<Target>,
    rounds: usize,
    round_duration: Duration,
}

impl<'a> Row<'a> {
    /// A row with only our candidate so far: in ns, over 7 rounds of 12 ms a candidate.
    pub fn new(ours: Candidate<'a>) -> Self {
        Self {
            ours,
            others: Vec::new(),
            unit: "ns",
            targets: Vec::new(),
            rounds: 7,
            round_duration: Duration::from_millis(12),
        }
    }

    /// A library that does the same job. The fastest gives the ratio, which counts in the mean.
    ///
    /// Start `name` with its crate's name, so that the page can give its version.
    pub fn peer(self, name: &str, candidate: Candidate<'a>) -> Self {
        self.with(name, Role::Peer, candidate)
    }

    /// What to compare with where no library does the job. Its ratio stays out of the mean.
    pub fn baseline(self, name: &str, candidate: Candidate<'a>) -> Self {
        self.with(name, Role::Baseline, candidate)
    }

    /// A cost to show without a ratio, such as that of a library that does a different job.
    pub fn reference(self, name: &str, candidate: Candidate<'a>) -> Self {
        self.with(name, Role::Reference, candidate)
    }

    fn with(mut self, name: &str, role: Role, cost: Candidate<'a>) -> Self {
        let name = name.to_owned();
        self.others.push(Other { name, role, cost });
        self
    }

    /// The ratio to reach against the **first** peer or baseline given. Takes `None` too.
    pub fn target(mut self, ratio: impl Into<Option<f64>>) -> Self {
        self.targets.extend(ratio.into().map(Target::Ratio));
        self
    }

    /// A further ratio to reach, against the candidate with this `name`.
    pub fn target_against(mut self, name: &'static str, ratio: f64) -> Self {
        self.targets.push(Target::RatioTo(name, ratio));
        self
    }

    /// The ratio to reach against whichever peer is fastest.
    pub fn target_against_fastest(mut self, ratio: f64) -> Self {
        self.targets.push(Target::RatioToFastest(ratio));
        self
    }

    /// A bound on our own cost, in place of a ratio to reach.
    pub fn at_most(mut self, cost: f64) -> Self {
        self.targets.push(Target::AtMost(cost));
        self
    }

    /// What the costs are in, where it is not ns.
    pub fn unit(mut self, unit: &'static str) -> Self {
        self.unit = unit;
        self
    }

    /// How many rounds to take the median of. `--quick` runs at most 3.
    pub fn rounds(mut self, rounds: usize) -> Self {
        self.rounds = rounds.max(1);
        self
    }

    /// How long a candidate made by [`calls`](crate::calls) or [`batches`](crate::batches) runs in a round.
    pub fn round_duration(mut self, round_duration: Duration) -> Self {
        self.round_duration = round_duration;
        self
    }

    pub(crate) fn run(mut self, threads: usize, options: &Options) -> Costs {
        if options.ours_only {
            self.others.clear();
        }
        let costs = run_on_cores(threads, || self.run_rounds(threads, options));
        let our_costs = &costs[0];
        let others = self.others.into_iter().zip(&costs[1..]);
        Costs {
            ours: compute_median(our_costs.clone()),
            others: others
                .map(|(Other { name, role, .. }, costs)| Other {
                    name,
                    role,
                    cost: Comparison::from_rounds(our_costs, costs),
                })
                .collect(),
            unit: self.unit,
            targets: self.targets,
        }
    }

    /// Returns each candidate's cost in each round. Ours is at index 0.
    fn run_rounds(&mut self, threads: usize, options: &Options) -> Vec<Vec<f64>> {
        let round_duration = options.round_duration(self.round_duration);
        let mut candidates = vec![&mut self.ours];
        candidates.extend(self.others.iter_mut().map(|other| &mut other.cost));
        for candidate in &mut candidates {
            candidate.warm_up(threads, round_duration);
        }
        let mut costs = vec![Vec::new(); candidates.len()];
        for round in 0..options.rounds(self.rounds) {
            // Each round starts one candidate later, so that none always runs first.
            for offset in 0..candidates.len() {
                let index = (round + offset) % candidates.len();
                costs[index].push(candidates[index].round(threads, round_duration));
            }
        }
        costs
    }
}

fn compute_median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trials;

    #[test]
    fn ratio_is_the_median_of_per_round_ratios() {
        let replay = |costs: [f64; 3]| {
            let mut costs = costs.into_iter();
            trials(move || costs.next().unwrap())
        };
        // The core slows down by half between the two candidates of the second round.
        let costs = Row::new(replay([10.0, 20.0, 20.0]))
            .peer("peer", replay([15.0, 15.0, 30.0]))
            .rounds(3)
            .run(1, &Options::default());
        assert_eq!(costs.ours, 20.0);
        assert_eq!(costs.others[0].cost.median, 15.0);
        assert_eq!(costs.others[0].cost.ratio, 1.5);
    }
}
