//! Draws both runs in `docs/img/overload.svg`.

use std::error::Error;

use plotters::prelude::*;

use crate::{CAPACITY, OVERLOAD, SAMPLE, SAMPLES, Sample};

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/img/overload.svg");
const RUNS: [(&str, RGBColor); 2] = [
    ("concurrency rule, newest first", RGBColor(0, 114, 178)),
    ("unprotected", RGBColor(213, 94, 0)),
];

type Panel = (&'static str, fn(&Sample) -> f64);
const PANELS: [Panel; 2] = [
    ("Answers in time, per second", |s| s.useful_per_second),
    ("Server memory, MB", |s| s.megabytes),
];

pub fn draw(runs: &[Vec<Sample>; 2]) -> Result<(), Box<dyn Error>> {
    let page = SVGBackend::new(PATH, (900, 360)).into_drawing_area();
    page.fill(&WHITE)?;
    let seconds = |samples: usize| samples as f64 * SAMPLE.as_secs_f64();
    let axis = format!("seconds (shaded: ten times the capacity of {CAPACITY} a second)");
    for (area, (title, value)) in page.split_evenly((1, 2)).iter().zip(PANELS) {
        let top = runs.iter().flatten().map(value).fold(0.0, f64::max) * 1.35;
        let mut chart = ChartBuilder::on(area)
            .caption(title, ("sans-serif", 20))
            .margin(14)
            .x_label_area_size(44)
            .y_label_area_size(40)
            .build_cartesian_2d(0.0..seconds(SAMPLES), 0.0..top)?;
        let whole = |number: &f64| format!("{number:.0}");
        chart
            .configure_mesh()
            .disable_mesh()
            .label_style(("sans-serif", 15))
            .x_label_formatter(&whole)
            .y_label_formatter(&whole)
            .x_desc(&axis)
            .draw()?;
        let corners = [(seconds(OVERLOAD.start), 0.0), (seconds(OVERLOAD.end), top)];
        chart.draw_series([Rectangle::new(corners, BLACK.mix(0.06).filled())])?;
        for (samples, (name, colour)) in runs.iter().zip(RUNS) {
            let points = (1..).map(seconds).zip(samples.iter().map(value));
            let pen = colour.stroke_width(2);
            chart
                .draw_series(LineSeries::new(points, pen))?
                .label(name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], pen));
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperLeft)
            .label_font(("sans-serif", 15))
            .draw()?;
    }
    Ok(page.present()?)
}
