//! Draws the pictures in `docs/img` by running the same traffic through each kind of limit.
//!
//! `cargo run -p permitbook-manual --bin draw-limits`

use std::collections::VecDeque;
use std::time::Duration;
use std::{fs, io};

use permitbook::{Limit, Limiter, ManualClock};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/img");

/// All times are in milliseconds.
const END: u64 = 7_000;
const COLUMN: u64 = 100;
const WORK: u64 = 400;

const LEFT: u64 = 240;
const COLUMN_WIDTH: u64 = 8;
const RIGHT: u64 = LEFT + END / COLUMN * COLUMN_WIDTH;
const ROW_HEIGHT: u64 = 66;
const REQUEST_HEIGHT: u64 = 5;
const GRANTED: &str = "#0969da";
const REFUSED: &str = "#f0b37e";
const ARRIVED: &str = "#57606a";

/// A burst on each side of a whole second, a trickle, and then steady overload.
fn arrivals() -> Vec<u64> {
    let bursts = (900..1_100).step_by(10);
    let trickle = (1_500..3_000).step_by(300);
    let overload = (3_300..4_700).step_by(50);
    bursts.chain(trickle).chain(overload).collect()
}

fn limits() -> [(&'static str, Limit); 7] {
    let second = Duration::from_secs(1);
    [
        ("at_most(10, 1 s)", Limit::at_most(10, second)),
        ("rate(10, 1 s, burst 10)", Limit::rate(10, second, 10)),
        ("rate(10, 1 s, burst 1)", Limit::rate(10, second, 1)),
        (
            "token_bucket(10, 5, 500 ms)",
            Limit::token_bucket(10, 5, second / 2),
        ),
        ("fixed_window(10, 1 s)", Limit::fixed_window(10, second)),
        (
            "sliding_window(10, 1 s, 2)",
            Limit::sliding_window(10, second, 2),
        ),
        ("concurrency(4), 400 ms each", Limit::concurrency(4)),
    ]
}

/// When requests were granted, and when they were refused.
fn run(limit: Limit, callers_wait: bool) -> (Vec<u64>, Vec<u64>) {
    let clock = ManualClock::new();
    let limiter = Limiter::builder(limit).clock(clock.clone()).build();
    let limiter = limiter.expect("a valid limit");
    let (mut granted, mut refused) = (Vec::new(), Vec::new());
    let (arrivals, mut asking, mut working) = (arrivals(), 0, VecDeque::new());
    for now in 0..END {
        working.retain(|(until, _)| *until > now);
        asking += usize::from(arrivals.contains(&now));
        while asking > 0 {
            match limiter.try_acquire(1) {
                Ok(lease) => {
                    granted.push(now);
                    working.push_back((now + WORK, lease));
                }
                Err(_) if callers_wait => break,
                Err(_) => refused.push(now),
            }
            asking -= 1;
        }
        clock.advance(Duration::from_millis(1));
    }
    (granted, refused)
}

fn count_within(times: &[u64], start: u64, length: u64) -> u64 {
    let span = start..start + length;
    times.iter().filter(|time| span.contains(time)).count() as u64
}

fn text(x: u64, y: u64, anchor: &str, words: &str) -> String {
    format!("<text x='{x}' y='{y}' text-anchor='{anchor}'>{words}</text>\n")
}

/// One row of stacked columns. The figure beside it is the busiest second of the lowest layer.
fn row(index: u64, label: &str, layers: &[(&[u64], &str)]) -> String {
    let base = 30 + (index + 1) * ROW_HEIGHT;
    let mut svg = format!("<path d='M{LEFT} {base}H{RIGHT}' stroke='#8c959f'/>\n");
    for column in 0..END / COLUMN {
        let (x, mut y) = (LEFT + column * COLUMN_WIDTH + 1, base);
        for (times, colour) in layers {
            let height = count_within(times, column * COLUMN, COLUMN) * REQUEST_HEIGHT;
            y -= height;
            if height > 0 {
                let size = format!("width='{}' height='{height}'", COLUMN_WIDTH - 2);
                svg += &format!("<rect x='{x}' y='{y}' {size} fill='{colour}'/>\n");
            }
        }
    }
    let times = layers[0].0;
    let busiest = times.iter().map(|&start| count_within(times, start, 1_000));
    let busiest = busiest.max().unwrap_or(0).to_string();
    svg + &text(LEFT - 14, base - 4, "end", label) + &text(RIGHT + 64, base - 4, "middle", &busiest)
}

fn picture(callers_wait: bool) -> String {
    let bottom = 30 + (limits().len() as u64 + 1) * ROW_HEIGHT;
    let (width, height) = (RIGHT + 130, bottom + 30);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' width='{width}' \
         font-family='sans-serif' font-size='14' fill='#1f2328'>\n\
         <rect width='{width}' height='{height}' fill='white'/>\n"
    );
    for second in 0..=END / 1_000 {
        let x = LEFT + second * 1_000 / COLUMN * COLUMN_WIDTH;
        svg += &format!("<path d='M{x} 36V{bottom}' stroke='#e1e4e8'/>\n");
        svg += &text(x, bottom + 20, "middle", &format!("{second} s"));
    }
    let mut legend = format!("Requests in each 100 ms: <tspan fill='{GRANTED}'>■</tspan> granted");
    if !callers_wait {
        legend += &format!(" <tspan fill='{REFUSED}'>■</tspan> refused");
    }
    svg += &text(LEFT, 22, "start", &legend);
    svg += &text(RIGHT + 64, 22, "middle", "Busiest second");
    svg += &row(0, "arriving", &[(&arrivals(), ARRIVED)]);
    for (index, (label, limit)) in (1..).zip(limits()) {
        let (granted, refused) = run(limit, callers_wait);
        svg += &row(index, label, &[(&granted, GRANTED), (&refused, REFUSED)]);
    }
    svg + "</svg>\n"
}

fn pictures() -> [(String, String); 2] {
    [("refusing", false), ("waiting", true)]
        .map(|(name, callers_wait)| (format!("{FOLDER}/{name}.svg"), picture(callers_wait)))
}

fn main() -> io::Result<()> {
    (pictures().iter()).try_for_each(|(path, svg)| fs::write(path, svg))
}

#[test]
fn the_pictures_show_what_the_algorithms_do_today() {
    for (path, svg) in pictures() {
        let saved = fs::read_to_string(&path).unwrap();
        assert!(
            saved.lines().eq(svg.lines()),
            "{path} is stale: run draw-limits"
        );
    }
}
