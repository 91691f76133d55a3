//! An axum server on one core, under wrk on another.
//!
//! One run of wrk lasts a whole row, while the server switches between the sides. Short turns
//! under the same load show differences of a percent, which separate runs do not.
//!
//! The time is the server's CPU time. wrk is hardly faster than a bare server, and whenever it
//! sets the pace, every side takes the same time by the clock.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::thread::sleep;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::http::{Request, Response};
use cpu_time::ProcessTime;
use futures_util::FutureExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use permitbook_bench::{Bench, Row, pin_current_thread, trials};
use tempfile::NamedTempFile;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tower::util::MapResponseLayer;
use tower::{Layer, Service, service_fn};
use tower_governor::key_extractor::{GlobalKeyExtractor, SmartIpKeyExtractor};

use crate::layers::{self, CLIENTS, PLENTY};

const TURN: Duration = Duration::from_millis(25);
const ROUNDS: usize = 31;

/// Each request comes as if through a proxy, for one of the clients.
const SCRIPT: &str = r#"
local requests, next = {}, 0
function init(args)
  for client = 0, args[1] - 1 do
    local address = ("11.%d.%d.%d"):format(client / 65536, client / 256 % 256, client % 256)
    requests[client + 1] = wrk.format(nil, nil, { Host = "api", ["X-Forwarded-For"] = address })
  end
end
function request()
  next = (next + 7919) % #requests
  return requests[next + 1]
end
"#;

const OURS: usize = 0;
const BARE: usize = 1;
const CONSTANT: usize = 2;
const GOVERNOR: usize = 3;

/// These only feed statistics, so they order nothing.
#[derive(Default)]
struct Switch {
    side: AtomicUsize,
    served: AtomicU64,
    failed: AtomicU64,
}

struct Apps {
    sides: [Router; 4],
    switch: Arc<Switch>,
}

impl Apps {
    async fn new(clients: u32, rules: usize, switch: Arc<Switch>) -> Self {
        let ours = || {
            let builder = layers::ours(layers::at_most(PLENTY), rules);
            let proxies = (clients > 1).then_some("127.0.0.1");
            builder.trusted_proxies(proxies).build().unwrap()
        };
        let bare: Router = Router::new().route("/", axum::routing::get(async || "hello"));
        let mut theirs = bare.clone();
        if rules == 3 {
            theirs = theirs
                .layer(layers::governor(GlobalKeyExtractor, PLENTY))
                .layer(layers::governor(SmartIpKeyExtractor, PLENTY));
        }
        let theirs = theirs.layer(layers::governor(SmartIpKeyExtractor, PLENTY));

        // The least that any layer which knows the peer and sends these fields can cost.
        let sample = Request::builder().extension(SocketAddr::from(([11, 0, 0, 0], 1)));
        let empty = service_fn(async |_| Ok::<_, Infallible>(Response::new(String::new())));
        let sample = ours().layer(empty).call(sample.body(()).unwrap()).await;
        let fields = &*Box::leak(Box::new(sample.unwrap().into_parts().0.headers));
        let constant = MapResponseLayer::new(move |mut response: Response<Body>| {
            for (name, value) in fields {
                response.headers_mut().append(name, value.clone());
            }
            response
        });
        let sides = [
            bare.clone().layer(ours()),
            bare.clone(),
            bare.layer(constant),
            theirs,
        ];
        let sides = sides.map(|app| app.with_state(()));
        Self { sides, switch }
    }

    /// Does for the side whose turn it is what `axum::serve` does. A bare server needs no peer.
    async fn call(&self, request: Request<Incoming>, peer: SocketAddr) -> Response<Body> {
        let mut request = request.map(Body::new);
        let side = self.switch.side.load(Relaxed);
        if side != BARE {
            request.extensions_mut().insert(ConnectInfo(peer));
        }
        let response = self.sides[side].clone().call(request).await.unwrap();
        match response.status().is_success() {
            true => self.switch.served.fetch_add(1, Relaxed),
            false => self.switch.failed.fetch_add(1, Relaxed),
        };
        response
    }
}

async fn serve(listener: TcpListener, apps: Arc<Apps>) {
    while let Ok((socket, peer)) = listener.accept().await {
        let apps = apps.clone();
        tokio::spawn(async move {
            let call = |request| apps.call(request, peer).map(Ok::<_, Infallible>);
            let service = hyper::service::service_fn(call);
            (http1::Builder::new().serve_connection(TokioIo::new(socket), service)).await
        });
    }
}

struct Load {
    switch: Arc<Switch>,
    wrk: Child,
    _script: NamedTempFile,
    _server: Runtime,
}

impl Load {
    fn start(clients: u32, rules: usize) -> Self {
        let mut server = tokio::runtime::Builder::new_multi_thread();
        let server = server
            .worker_threads(1)
            .on_thread_start(|| pin_current_thread(0))
            .enable_io()
            .build()
            .unwrap();
        let switch = Arc::<Switch>::default();
        let apps = server.block_on(Apps::new(clients, rules, switch.clone()));
        let listener = server.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        server.spawn(serve(listener, Arc::new(apps)));

        let script = NamedTempFile::new().unwrap();
        std::fs::write(&script, SCRIPT).unwrap();
        let mut wrk = Command::new("wrk");
        wrk.args(["--threads=1", "--connections=64", "--duration=60s"]);
        if clients > 1 {
            wrk.arg("--script").arg(script.path());
        }
        wrk.args([url, clients.to_string()]).stdout(Stdio::null());
        let load = Self {
            wrk: wrk.spawn().expect("install the package 'wrk'"),
            switch,
            _script: script,
            _server: server,
        };
        // Every side with a table of clients meets each of them before it is timed.
        for side in [OURS, GOVERNOR] {
            let mut served = 0;
            for _ in 0..500 {
                served += load.turn(side).0;
                if served > clients.into() {
                    break;
                }
            }
            assert!(served > clients.into(), "wrk sends too few requests");
        }
        load
    }

    /// The requests served in one turn, and the CPU time that they took.
    fn turn(&self, side: usize) -> (u64, Duration) {
        self.switch.side.store(side, Relaxed);
        let (start, before) = (ProcessTime::now(), self.switch.served.load(Relaxed));
        sleep(TURN);
        assert_eq!(self.switch.failed.load(Relaxed), 0);
        (self.switch.served.load(Relaxed) - before, start.elapsed())
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        _ = self.wrk.kill();
        _ = self.wrk.wait();
    }
}

pub fn rows(bench: &mut Bench) {
    bench.section("HTTP server over loopback: CPU time per request under wrk");
    for (clients, rules) in [(1, 1), (1, 3), (CLIENTS, 1), (CLIENTS, 3)] {
        bench.row(&layers::describe(clients, rules), 1, || {
            let load = Rc::new(Load::start(clients, rules));
            let side = |side| {
                let load = load.clone();
                trials(move || {
                    let (served, elapsed) = load.turn(side);
                    elapsed.as_nanos() as f64 / served as f64
                })
            };
            Row::new(side(OURS))
                .baseline("bare server", side(BARE))
                .reference("a layer of constant headers", side(CONSTANT))
                .reference("tower_governor", side(GOVERNOR))
                .target(if rules == 1 { 0.95 } else { 0.9 })
                .rounds(ROUNDS)
        });
    }
}
