//! What the HTTP layers cost: in process beside tower_governor, and over loopback under wrk.

mod in_process;
mod layers;
mod loopback;

use permitbook_bench::Bench;

fn main() {
    let mut bench = Bench::from_args(env!("CARGO_BIN_NAME"));
    in_process::server_rows(&mut bench);
    in_process::client_rows(&mut bench);
    loopback::rows(&mut bench);
    bench.finish();
}
