//! What adding the core crate, with default features, costs a user's build.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use permitbook_bench::{Bench, Candidate, Row, measured, trials};

const WORKSPACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn main() {
    let mut bench = Bench::from_args(env!("CARGO_BIN_NAME"));
    let row = |side: fn(PathBuf) -> Candidate<'static>| {
        let ours = user_of("permitbook", r#"{ path = "../../../crates/permitbook" }"#);
        Row::new(side(ours)).reference("governor", side(user_of("governor", r#""0.10""#)))
    };
    bench.section("Building");
    bench.row("dependencies, direct and indirect", 1, || {
        row(dependencies).unit("crates")
    });
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    bench.row("clean release build", cores, || {
        row(clean_build).unit("s").rounds(1)
    });
    bench.finish();
}

/// An empty library with one dependency, outside the workspace so that no features are merged in.
fn user_of(name: &str, source: &str) -> PathBuf {
    let package = Path::new(WORKSPACE).join("target/bench-build").join(name);
    let manifest = format!(
        "[workspace]\n[package]\nname = \"user\"\nedition = \"2024\"\n\
         [lib]\npath = \"lib.rs\"\n[dependencies]\n{name} = {source}\n"
    );
    fs::create_dir_all(&package)
        .and_then(|()| fs::write(package.join("Cargo.toml"), manifest))
        .and_then(|()| fs::write(package.join("lib.rs"), ""))
        .expect("target/ can be written");
    cargo(&package, "fetch");
    package
}

fn dependencies(package: PathBuf) -> Candidate<'static> {
    let tree = cargo(&package, "tree --edges normal,build --prefix none");
    // The first two lines are the empty library and the crate itself.
    let crates = tree
        .lines()
        .skip(2)
        .map(|line| line.trim_end_matches(" (*)"));
    measured(crates.collect::<BTreeSet<_>>().len() as f64)
}

fn clean_build(package: PathBuf) -> Candidate<'static> {
    trials(move || {
        cargo(&package, "clean");
        let start = Instant::now();
        cargo(&package, "build --release --offline");
        start.elapsed().as_secs_f64()
    })
}

fn cargo(package: &Path, args: &str) -> String {
    let output = Command::new("cargo")
        .args(args.split(' '))
        .current_dir(package)
        .env("CARGO_TARGET_DIR", "target")
        .output()
        .expect("cargo can be run");
    assert!(
        output.status.success(),
        "cargo {args}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout).into_owned()
}
