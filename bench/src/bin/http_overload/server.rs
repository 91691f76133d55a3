//! A server whose handler has a pool of blocking workers, as one with a database would.

use std::hint::black_box;
use std::time::Duration;

use axum::Router;
use permitbook::Limit;
use permitbook_http::{Key, Rule, ServerLimitLayer, Slot};

const WORKERS: u32 = 4;
const JOB_MILLIS: u32 = 20;
const JOB_BYTES: usize = 16 * 1024;
/// Requests a second.
pub const CAPACITY: u32 = WORKERS * 1_000 / JOB_MILLIS;

async fn handler(slot: Slot) -> &'static str {
    let input = vec![1_u8; JOB_BYTES];
    let job = tokio::task::spawn_blocking(move || {
        // The job runs on if the client disconnects, so it keeps the request's permit.
        let _slot = slot;
        std::thread::sleep(Duration::from_millis(JOB_MILLIS.into()));
        black_box(input);
        "done"
    });
    job.await.unwrap()
}

/// Prints its address, and serves until its standard input ends.
pub fn run(protected: bool) {
    let mut app = Router::new().route("/", axum::routing::get(handler));
    if protected {
        let rule = Rule::new("load", Key::overall(), Limit::concurrency(WORKERS.into()))
            .queue(32, Duration::from_millis(200))
            .newest_first();
        app = app.layer(ServerLimitLayer::builder().rule(rule).build().unwrap());
    }
    std::thread::spawn(|| {
        _ = std::io::stdin().read_line(&mut String::new());
        std::process::exit(0);
    });
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.max_blocking_threads(WORKERS as usize).enable_all();
    runtime.build().unwrap().block_on(async {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        println!("http://{}/", listener.local_addr().unwrap());
        axum::serve(listener, app).await.unwrap();
    });
}
