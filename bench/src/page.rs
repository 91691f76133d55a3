//! Rewrites one binary's part of `docs/benchmarks.md`, and the summary of the whole page.

use std::{env, fs};

use crate::table::{self, Line};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/benchmarks.md");

pub(crate) fn write(name: &str, tables: &str, lines: &[Line]) {
    let page = fs::read_to_string(PAGE).expect("docs/benchmarks.md can be read");
    let page = replace(&page, name, &format!("{tables}{}", provenance(name, lines)));
    let page = replace(&page, "summary", &table::summary(&page));
    fs::write(PAGE, page).expect("docs/benchmarks.md can be written");
}

/// The command, machine and peers behind a part. `scripts/bench` sets both variables.
fn provenance(name: &str, lines: &[Line]) -> String {
    let read = |variable| env::var(variable).expect("--write is run by scripts/bench");
    let (machine, packages) = (read("BENCH_MACHINE"), read("BENCH_PACKAGES"));
    let is_shown = |package: &&str| {
        let crate_name = package.split(' ').next();
        let mut others = lines.iter().flat_map(|line| &line.costs.others);
        others.any(|other| other.name.split(' ').any(|word| Some(word) == crate_name))
    };
    let mut facts = vec![machine.as_str()];
    facts.extend(packages.lines().filter(is_shown));
    format!("From `scripts/bench {name}`: {}.", facts.join(", "))
}

/// Puts `text` between the markers of `name`, or in a new part at the end if there are none.
fn replace(page: &str, name: &str, text: &str) -> String {
    let (open, close) = (format!("<!-- {name} -->"), format!("<!-- /{name} -->"));
    let part = format!("{open}\n\n{text}\n\n{close}");
    match (page.split_once(&open), page.split_once(&close)) {
        (Some((before, _)), Some((_, after))) => format!("{before}{part}{after}"),
        (None, None) => format!("{page}\n{part}\n"),
        _ => panic!("docs/benchmarks.md has only one of {open} and {close}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rewriting_one_part_keeps_the_others() {
        let page = |first| replace(&replace("intro\n", "http", first), "http_load", "kept");
        assert_eq!(replace(&page("old"), "http", "new"), page("new"));
        assert!(page("new").contains("kept"));
    }
}
