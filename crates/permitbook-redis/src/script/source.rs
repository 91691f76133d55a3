//! Assembles the script from its files.

use std::collections::HashMap;
use std::sync::LazyLock;

/// The files of `extended/` are the body of a function, which runs only if a batch needs them.
const FILES: &str = concat!(
    include_str!("meter.lua"),
    include_str!("state.lua"),
    "local function load_extended()\n",
    include_str!("extended/meters.lua"),
    include_str!("extended/holds.lua"),
    include_str!("extended/queue.lua"),
    include_str!("extended/storage.lua"),
    include_str!("extended/operations.lua"),
    "end\n",
    include_str!("decide.lua"),
);

/// The Lua script that makes every decision. It is public only for the benchmark's baseline.
pub static SCRIPT_SOURCE: LazyLock<String> = LazyLock::new(|| inline_constants(FILES));

pub(crate) static SCRIPT_SHA: LazyLock<String> =
    LazyLock::new(|| redis::Script::new(&SCRIPT_SOURCE).get_hash().to_owned());

/// Replaces each `local NAME = literal` by the literal itself, keeping the line numbers.
///
/// Redis's Lua has no constants. It allocates an upvalue for each such name on every run, which
/// costs a seventh of a run that decides one request.
fn inline_constants(source: &str) -> String {
    let is_separator = |c: char| !c.is_ascii_alphanumeric() && c != '_';
    let mut constants = HashMap::new();
    let mut output = String::with_capacity(source.len());
    for line in source.lines() {
        if let Some((names, values)) = line
            .strip_prefix("local ")
            .and_then(|rest| rest.split_once(" = "))
            && !names.contains(char::is_lowercase)
            && !values.contains('(')
        {
            constants.extend(names.split(", ").zip(values.split(", ")));
        } else {
            for token in line.split_inclusive(is_separator) {
                let name = token.trim_end_matches(is_separator);
                match constants.get(name) {
                    Some(value) => output.extend(["(", value, ")", &token[name.len()..]]),
                    None => output.push_str(token),
                }
            }
        }
        output.push('\n');
    }
    output
}
