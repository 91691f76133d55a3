//! Prints the score of each limiter in each scenario, and then a summary for each limiter.
//!
//! | Argument | Effect |
//! |---|---|
//! | `TEXT`... | Runs the rows whose label, such as `16 × 100 ms: collapse`, contains every `TEXT`. |
//! | `--seed=N` | Defaults to 1. |
//! | `--validation` | Uses the pools that the controller was not tuned on. |
//! | `--ours` | Leaves out the peers, which need the `peers` feature. |
//! | `--trace` | Prints each second of the adaptive limit. |
//! | `--plot` | Only draws the manual's figure. It needs the `plot` feature. |

#[cfg(feature = "peers")]
mod peers;
#[cfg(feature = "plot")]
mod plot;

use std::collections::BTreeMap;
use std::error::Error;

use permitbook_simulator::gate::{Fixed, GateFactory, create_adaptive};
use permitbook_simulator::scenario::{Scenario, TUNING_POOLS, VALIDATION_POOLS, list_scenarios};
use permitbook_simulator::simulation::simulate;
use permitbook_simulator::targets::{Score, find_best_fixed_limit};

/// A long overload lasts 30 minutes, or until the pool could have served this many requests.
const MAX_LONG_REQUESTS: f64 = 900_000.0;

fn main() -> Result<(), Box<dyn Error>> {
    let (mut seed, mut pools, mut filters) = (1, &TUNING_POOLS[..], Vec::new());
    let (mut runs_others, mut traces) = (true, false);
    for argument in std::env::args().skip(1) {
        match argument.as_str() {
            "--validation" => pools = &VALIDATION_POOLS,
            "--ours" => runs_others = false,
            "--trace" => traces = true,
            #[cfg(feature = "plot")]
            "--plot" => return plot::draw_history(seed),
            text if let Some(number) = text.strip_prefix("--seed=") => {
                seed = (number.parse()).map_err(|error| format!("invalid `{text}`: {error}"))?;
            }
            text if text.starts_with("--") => return Err(format!("unknown option `{text}`").into()),
            _ => filters.push(argument),
        }
    }
    #[cfg(feature = "peers")]
    peers::check_virtual_clock()?;

    let mut results = BTreeMap::<_, Vec<_>>::new();
    println!("| Scenario | Limiter | Refused | Goodput | Queueing | Targets |");
    println!("|---|---|--:|--:|--:|---|");
    for &pool in pools {
        for scenario in list_scenarios(pool, (MAX_LONG_REQUESTS / pool.capacity()).min(1800.0)) {
            let milliseconds = pool.service_time * 1e3;
            let label = format!("{} × {milliseconds} ms: {}", pool.workers, scenario.name);
            if !filters.iter().all(|filter| label.contains(filter)) {
                continue;
            }
            if traces {
                print_trace(&scenario, seed);
            }
            let (_, best) = find_best_fixed_limit(&scenario, seed);
            let mut report = |name: &'static str, score: Score| {
                let is_met = score.meets_targets(best.goodput);
                let goodput = 100.0 * score.goodput / best.goodput;
                println!(
                    "| {label} | {name} | {:.2}% | {goodput:.0}% | {:.2} | {} |",
                    100.0 * score.refused_share,
                    score.queueing,
                    if is_met { "met" } else { "missed" },
                );
                results
                    .entry(name)
                    .or_default()
                    .push((Score { goodput, ..score }, is_met));
            };
            let measure = |create_gate: GateFactory| Score::measure(&scenario, create_gate, seed);
            report("adaptive", measure(&create_adaptive));
            if runs_others {
                report("best fixed limit", best);
                report("no limit", measure(&|_| Fixed::create(u64::MAX)));
                #[cfg(feature = "peers")]
                for (name, create) in peers::PEERS {
                    report(name, measure(&|_| create(&scenario)));
                }
            }
        }
    }
    print_summary(&results);
    Ok(())
}

fn print_trace(scenario: &Scenario, seed: u64) {
    for (index, second) in simulate(scenario, &create_adaptive, seed)
        .concat()
        .iter()
        .enumerate()
    {
        let (limit, refused, timely) = (second.limit, second.refused_count, second.timely_count);
        eprintln!("{index} s: limit {limit}, refused {refused}, in time {timely}");
    }
}

fn print_summary(results: &BTreeMap<&str, Vec<(Score, bool)>>) {
    println!("\n| Limiter | All targets met | Most refused | Worst goodput | Most queueing |");
    println!("|---|--:|--:|--:|--:|");
    for (name, rows) in results {
        let scores = || rows.iter().map(|(score, _)| score);
        println!(
            "| {name} | {} of {} | {:.1}% | {:.0}% | {:.1} |",
            rows.iter().filter(|(_, is_met)| *is_met).count(),
            rows.len(),
            100.0
                * scores()
                    .map(|score| score.refused_share)
                    .fold(0.0, f64::max),
            scores().map(|score| score.goodput).fold(f64::MAX, f64::min),
            scores().map(|score| score.queueing).fold(0.0, f64::max),
        );
    }
}
