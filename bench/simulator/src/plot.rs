//! Draws one history in `docs/img/adaptive.svg`.

use std::error::Error;

use permitbook_simulator::gate::{Fixed, GateFactory, create_adaptive};
use permitbook_simulator::scenario::{Pool, Stage, list_scenarios};
use permitbook_simulator::simulation::{Measurement, simulate};
use plotters::prelude::*;

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/img/adaptive.svg");
const POOL: Pool = Pool::new(64, 50);
const STAGE_SECONDS: f64 = 60.0;
const SECONDS_PER_POINT: usize = 2;

/// The label, load, share of workers and extra latency of each stage.
const STAGES: [(&str, f64, f64, f64); 5] = [
    ("70% load", 0.7, 1.0, 0.0),
    ("3× load", 3.0, 1.0, 0.0),
    ("3× load, 8 of 64 workers", 3.0, 0.125, 0.0),
    ("70% load", 0.7, 1.0, 0.0),
    ("70% load, latency triples", 0.7, 1.0, 2.0),
];

/// The title, the top of the axis, and the value.
type Panel = (&'static str, f64, fn(&Measurement) -> f64);
const PANELS: [Panel; 3] = [
    ("Limit", 700.0, |m| m.limit as f64),
    (
        "Responses in time, per second",
        1500.0,
        Measurement::goodput,
    ),
    ("Median queueing in the service, ms", 600.0, |m| {
        m.compute_median_queueing() * POOL.service_time * 1e3
    }),
];

pub fn draw_history(seed: u64) -> Result<(), Box<dyn Error>> {
    let mut scenario = list_scenarios(POOL, 0.0).swap_remove(1);
    let create_stage = |(_, load, worker_share, extra_latency)| Stage {
        duration: STAGE_SECONDS,
        load,
        worker_share,
        extra_latency,
    };
    scenario.stages = STAGES.map(create_stage).into();
    let gates: [(_, _, GateFactory); 2] = [
        ("96 at a time", RGBColor(213, 94, 0), &|_| Fixed::create(96)),
        ("adaptive", RGBColor(0, 114, 178), &create_adaptive),
    ];
    let runs =
        gates.map(|(name, color, gate)| (name, color, simulate(&scenario, gate, seed).concat()));

    let page = SVGBackend::new(PATH, (900, 660)).into_drawing_area();
    page.fill(&WHITE)?;
    for (index, area) in page.split_evenly((3, 1)).iter().enumerate() {
        let (title, top, get_value) = PANELS[index];
        let mut chart = ChartBuilder::on(area)
            .caption(title, ("sans-serif", 18))
            .margin(10)
            .x_label_area_size(24)
            .y_label_area_size(44)
            .build_cartesian_2d(0.0..STAGE_SECONDS * STAGES.len() as f64, 0.0..top)?;
        (chart.configure_mesh().disable_mesh().y_labels(4))
            .label_style(("sans-serif", 14))
            .x_label_formatter(&|seconds| format!("{seconds:.0} s"))
            .y_label_formatter(&|value| format!("{value:.0}"))
            .draw()?;
        for (stage, (label, ..)) in STAGES.into_iter().enumerate() {
            let start = stage as f64 * STAGE_SECONDS;
            let fill = BLACK.mix(0.06 * (stage % 2) as f64).filled();
            chart.draw_series([Rectangle::new(
                [(start, 0.0), (start + STAGE_SECONDS, top)],
                fill,
            )])?;
            if index == 0 {
                chart.draw_series([Text::new(
                    label,
                    (start + 2.0, top * 0.97),
                    ("sans-serif", 14),
                )])?;
            }
        }
        for (name, color, seconds) in &runs {
            let times = (1..).map(|point| (point * SECONDS_PER_POINT) as f64);
            let points = seconds.chunks(SECONDS_PER_POINT).map(Measurement::combine);
            let values = points.map(|point| get_value(&point).min(top));
            let style = color.stroke_width(2);
            (chart
                .draw_series(LineSeries::new(times.zip(values), style))?
                .label(*name))
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        if index == 2 {
            let mut legend = chart.configure_series_labels();
            legend.label_font(("sans-serif", 15)).draw()?;
        }
    }
    Ok(page.present()?)
}
