//! Results as text: a line for the terminal, tables for the page, and a summary of those tables.

use crate::row::{Comparison, Costs, Other, Role, Target};

const HEADER: &str = "| Work | Threads | Ours | Others | Compared with | Ratio | Target |\n\
                      |---|--:|--:|---|---|--:|---|\n";
const SHORT: &str = " **short**";
const BASELINE: &str = " (baseline)";

/// A row that has been run.
pub(crate) struct Line {
    pub(crate) section: String,
    pub(crate) work: String,
    pub(crate) threads: usize,
    pub(crate) costs: Costs,
}

impl Line {
    pub(crate) fn plain(&self) -> String {
        let [ours, others, compared, ratio, target] = self.cells();
        let labelled = [
            ("ours ", ours),
            ("", others),
            ("ratio ", ratio),
            ("against ", compared),
            ("target ", target),
        ];
        let filled = labelled.iter().filter(|(_, cell)| !cell.is_empty());
        let parts: Vec<_> = filled
            .map(|(label, cell)| format!("{label}{cell}"))
            .collect();
        parts.join(" | ").replace(SHORT, " SHORT")
    }

    fn cells(&self) -> [String; 5] {
        let Costs {
            ours, others, unit, ..
        } = &self.costs;
        let listed = others.iter().map(|other| match other.role {
            Role::Reference => format!("({} {})", other.name, figure(other.cost.median)),
            Role::Peer | Role::Baseline => format!("{} {}", other.name, figure(other.cost.median)),
        });
        let (compared, ratio) = self
            .fastest_peer()
            .map_or_else(Default::default, |compared| {
                let (ratio, is_peer) = (compared.cost.ratio, compared.role == Role::Peer);
                (
                    format!("{}{}", compared.name, if is_peer { "" } else { BASELINE }),
                    format!("{}{}", times(ratio), mark(is_peer && ratio < 1.0)),
                )
            });
        [
            format!("{} {unit}", figure(*ours)),
            listed.collect::<Vec<_>>().join(", "),
            compared,
            ratio,
            self.targets(),
        ]
    }

    /// The peer with the lowest ratio or, if there is no peer, the baseline with the lowest.
    fn fastest_peer(&self) -> Option<&Other<Comparison>> {
        [Role::Peer, Role::Baseline].into_iter().find_map(|role| {
            let candidates = self.costs.others.iter().filter(|other| other.role == role);
            candidates.min_by(|a, b| a.cost.ratio.total_cmp(&b.cost.ratio))
        })
    }

    fn targets(&self) -> String {
        let Costs {
            ours,
            others,
            targets,
            ..
        } = &self.costs;
        let verdicts = targets.iter().filter_map(|&target| {
            let mut others = others.iter();
            let (other, target) = match target {
                Target::AtMost(bound) => {
                    return Some(format!("at most {bound}{}", mark(*ours > bound)));
                }
                Target::Ratio(ratio) => {
                    (others.find(|other| other.role != Role::Reference)?, ratio)
                }
                Target::RatioToFastest(ratio) => (self.fastest_peer()?, ratio),
                Target::RatioTo(name, ratio) => (others.find(|other| other.name == name)?, ratio),
            };
            let (name, ratio) = (&other.name, other.cost.ratio);
            Some(format!(
                "{target}× {name}: {}{}",
                times(ratio),
                mark(ratio < target)
            ))
        });
        verdicts.collect::<Vec<_>>().join("; ")
    }
}

fn mark(short: bool) -> &'static str {
    if short { SHORT } else { "" }
}

/// The mean is taken from this text, so a small ratio keeps its digits.
fn times(ratio: f64) -> String {
    let decimals = 2 + (-ratio.log10()).clamp(0.0, 6.0) as usize;
    format!("{ratio:.decimals$}×")
}

/// Three significant digits, or all of the whole ones.
fn figure(cost: f64) -> String {
    let decimals = match cost {
        _ if cost.fract() == 0.0 => 0,
        100.0.. => 0,
        10.0.. => 1,
        1.0.. => 2,
        _ => 3,
    };
    format!("{cost:.decimals$}")
}

/// One table for each section.
pub(crate) fn markdown(lines: &[Line]) -> String {
    let mut text = String::new();
    for section in lines.chunk_by(|a, b| a.section == b.section) {
        text += &format!("### {}\n\n{HEADER}", section[0].section);
        for line in section {
            let cells = line.cells().join(" | ");
            text += &format!("| {} | {} | {cells} |\n", line.work, line.threads);
        }
        text += "\n";
    }
    text
}

/// Sums up every table of results in `text`.
///
/// It reads the tables back, because the page is the only record of the binaries not run today.
pub(crate) fn summary(text: &str) -> String {
    let (mut ratios, mut targets, mut missed) = (Vec::new(), 0, 0);
    for line in text.lines() {
        let cells: Vec<_> = line.split('|').map(str::trim).collect();
        let ["", _, threads, _, _, compared, ratio, target, ""] = cells[..] else {
            continue;
        };
        if threads.parse::<usize>().is_err() {
            continue;
        }
        if let Some((number, _)) = ratio.split_once('×')
            && let Ok(number) = number.parse::<f64>()
            && !compared.ends_with(BASELINE)
        {
            ratios.push((number, ratio.ends_with(SHORT)));
        }
        targets += target.split_terminator(';').count();
        missed += target.matches(SHORT).count();
    }
    let met = format!("Targets met: {} of {targets}.", targets - missed);
    if ratios.is_empty() {
        return met;
    }
    let rows = ratios.len();
    let mean = (ratios.iter().map(|(ratio, _)| ratio.ln()).sum::<f64>() / rows as f64).exp();
    let slower = ratios.iter().filter(|(_, short)| *short).count();
    format!(
        "Geometric mean over the {rows} rows with a peer: **{mean:.2}×** the fastest peer. \
         Rows below 1×: {slower}. {met}"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(others: &[(&str, Role, f64)], target: Option<Target>) -> Line {
        let others = others.iter().map(|&(name, role, cost)| Other {
            name: name.to_owned(),
            role,
            cost: Comparison {
                median: cost,
                ratio: cost / 10.0,
            },
        });
        Line {
            section: "Section".to_owned(),
            work: "work".to_owned(),
            threads: 1,
            costs: Costs {
                ours: 10.0,
                others: others.collect(),
                unit: "ns",
                targets: target.into_iter().collect(),
            },
        }
    }

    #[test]
    fn the_ratio_is_against_the_fastest_peer_and_the_target_against_the_first() {
        let others = [
            ("inexact", Role::Reference, 1.0),
            ("first", Role::Peer, 30.0),
            ("fastest", Role::Peer, 5.0),
        ];
        let [.., compared, ratio, target] = line(&others, Some(Target::Ratio(2.0))).cells();
        assert_eq!(compared, "fastest");
        assert_eq!(ratio, "0.50× **short**");
        assert_eq!(target, "2× first: 3.00×");
    }

    #[test]
    fn target_against_fastest_uses_the_lowest_ratio() {
        let others = [("first", Role::Peer, 30.0), ("fastest", Role::Peer, 5.0)];
        let [.., target] = line(&others, Some(Target::RatioToFastest(1.0))).cells();
        assert_eq!(target, "1× fastest: 0.50× **short**");
    }

    #[test]
    fn a_tiny_ratio_does_not_zero_the_mean() {
        let tables = markdown(&[
            line(&[("a", Role::Peer, 0.04)], None),
            line(&[("a", Role::Peer, 2500.0)], None),
        ]);
        assert!(summary(&tables).contains("**1.00×**"));
    }

    #[test]
    fn the_mean_counts_peers_and_leaves_out_baselines() {
        let tables = markdown(&[
            line(&[("a", Role::Peer, 80.0)], Some(Target::Ratio(9.0))),
            line(&[("a", Role::Peer, 5.0)], None),
            line(&[("b", Role::Baseline, 1.0)], None),
            line(&[], Some(Target::AtMost(10.0))),
        ]);
        assert_eq!(
            summary(&tables),
            "Geometric mean over the 2 rows with a peer: **2.00×** the fastest peer. \
             Rows below 1×: 1. Targets met: 1 of 2."
        );
    }
}
