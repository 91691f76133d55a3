//! Checks that the program in `docs/no-std.md` and its dependencies do not link `std`.
//!
//! The program is checked in a workspace of its own, because this one enables `slab/std` through
//! feature unification.

use std::fs;
use std::path::Path;
use std::process::Command;

const PAGE: &str = include_str!("../../../docs/no-std.md");

/// `std` defines a panic handler too, so this fails to compile if any dependency links `std`.
const PANIC_HANDLER: &str = "
#[panic_handler]
fn handle_panic(_: &core::panic::PanicInfo) -> ! { loop {} }
";

/// Returns the first Rust block of `page`, without the lines that rustdoc hides.
fn extract_program(page: &str) -> String {
    let (_, rest) = page.split_once("```rust\n").expect("no Rust block");
    let (block, _) = rest.split_once("```").expect("unterminated Rust block");
    let lines = block.split_inclusive('\n');
    lines.filter(|line| !line.starts_with("# ")).collect()
}

#[test]
fn documented_program_compiles_without_std() {
    let workspace_root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let core_path = workspace_root.join("crates/permitbook-core");
    let package_path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("no-std");
    let manifest = format!(
        r#"
        workspace = {{}}
        package = {{ name = "no-std-program", edition = "2024" }}
        dependencies.permitbook-core = {{ path = {core_path:?}, features = ["serde"] }}
        "#
    );
    fs::create_dir_all(package_path.join("src")).unwrap();
    fs::write(package_path.join("Cargo.toml"), manifest).unwrap();
    let source = extract_program(PAGE) + PANIC_HANDLER;
    fs::write(package_path.join("src/lib.rs"), source).unwrap();
    let lock_file = workspace_root.join("Cargo.lock");
    fs::copy(lock_file, package_path.join("Cargo.lock")).unwrap();

    let output = Command::new(env!("CARGO"))
        .args(["check", "--offline", "--target-dir", "target"])
        .current_dir(&package_path)
        .output()
        .expect("failed to run cargo");
    let diagnostics = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{diagnostics}");
}
