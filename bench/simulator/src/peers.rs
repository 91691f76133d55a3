//! The peers' own code, on the simulation's time.
//!
//! They read `std::time::Instant`, so this binary defines `clock_gettime` in place of the C
//! library's. [`check_virtual_clock`] fails on a system where that has no effect.

use std::cell::Cell;
use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::ffi::c_int;
use std::fmt::Debug;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use congestion_limiter::limiter::{self, DefaultLimiter, Limiter, Token};
use congestion_limiter::limits::{self, LimitAlgorithm};
use little_loadshedder::{LoadShed, LoadShedResponse};
use permitbook_core::{Nanos, Outcome};
use permitbook_simulator::gate::Gate;
use permitbook_simulator::scenario::Scenario;
use rustix::time::Timespec;
use tower::Service;

/// congestion-limiter has no default initial limit. This is permitbook's and tower-acc's.
const INITIAL_LIMIT: usize = 20;

thread_local! {
    static VIRTUAL_TIME: Cell<Nanos> = const { Cell::new(0) };
}

// SAFETY: on 64-bit systems this is the signature of the C function that it replaces.
#[cfg(target_pointer_width = "64")]
#[expect(unsafe_code)]
#[unsafe(no_mangle)]
extern "C" fn clock_gettime(_: c_int, result: &mut std::mem::MaybeUninit<Timespec>) -> c_int {
    let now = VIRTUAL_TIME.get().cast_signed();
    result.write(Timespec {
        tv_sec: now / 1_000_000_000,
        tv_nsec: now % 1_000_000_000,
    });
    0
}

/// Returns an error unless `Instant` follows the simulation's time.
pub fn check_virtual_clock() -> Result<(), &'static str> {
    let start = Instant::now();
    VIRTUAL_TIME.set(VIRTUAL_TIME.get() + 5_000_000_000);
    (start.elapsed() == Duration::from_secs(5))
        .then_some(())
        .ok_or("`clock_gettime` cannot be replaced here; build without the `peers` feature")
}

/// A name, and the function that creates the peer for a scenario.
pub type Peer = (&'static str, fn(&Scenario) -> Box<dyn Gate>);

/// congestion-limiter's Gradient is missing: it panics on any latency below its moving average.
pub const PEERS: [Peer; 6] = [
    ("congestion-limiter AIMD", |_| {
        Congestion::create(limits::Aimd::new_with_initial_limit(INITIAL_LIMIT))
    }),
    ("congestion-limiter Vegas", |_| {
        Congestion::create(limits::Vegas::new_with_initial_limit(INITIAL_LIMIT))
    }),
    (
        "tower-acc AIMD",
        |_| Acc::create(tower_acc::Aimd::default()),
    ),
    ("tower-acc Gradient2", |_| {
        Acc::create(tower_acc::Gradient2::default())
    }),
    ("tower-acc Vegas", |_| {
        Acc::create(tower_acc::Vegas::default())
    }),
    ("little-loadshedder", Loadshedder::create),
];

fn poll_once<F: Future>(future: F) -> Poll<F::Output> {
    pin!(future).poll(&mut Context::from_waker(Waker::noop()))
}

fn expect_ready<F: Future>(future: F) -> F::Output {
    match poll_once(future) {
        Poll::Ready(output) => output,
        Poll::Pending => unreachable!("nothing else holds the peer's locks"),
    }
}

struct Congestion<A> {
    /// Runs the task that the limiter spawns to lower its limit.
    runtime: tokio::runtime::Runtime,
    limiter: DefaultLimiter<A>,
    tokens: HashMap<usize, Token>,
}

impl<A: LimitAlgorithm + Sync + Debug + 'static> Congestion<A> {
    fn create(algorithm: A) -> Box<dyn Gate> {
        let runtime = tokio::runtime::Builder::new_current_thread().build();
        Box::new(Self {
            runtime: runtime.expect("a runtime without drivers needs no resources"),
            limiter: DefaultLimiter::new(algorithm),
            tokens: HashMap::new(),
        })
    }
}

impl<A: LimitAlgorithm + Sync + Debug> Gate for Congestion<A> {
    fn offer(&mut self, now: Nanos, id: usize, admitted: &mut Vec<usize>) -> bool {
        VIRTUAL_TIME.set(now);
        let Some(token) = expect_ready(self.limiter.try_acquire()) else {
            return false;
        };
        self.tokens.insert(id, token);
        admitted.push(id);
        true
    }

    fn finish(&mut self, now: Nanos, id: usize, outcome: Outcome, _: &mut Vec<usize>) {
        VIRTUAL_TIME.set(now);
        let outcome = match outcome {
            Outcome::Success => Some(limiter::Outcome::Success),
            Outcome::Ignore => None,
            _ => Some(limiter::Outcome::Overload),
        };
        let token = self.tokens.remove(&id).expect("the request was admitted");
        let _guard = self.runtime.enter();
        expect_ready(self.limiter.release(token, outcome));
        if self.runtime.metrics().num_alive_tasks() > 0 {
            self.runtime.block_on(tokio::task::yield_now());
        }
    }

    fn limit(&self) -> u64 {
        self.limiter.state().limit() as u64
    }
}

/// One of tower-acc's algorithms, updated as its layer does. What does not fit is refused, as
/// behind tower's `LoadShed`.
struct Acc<A> {
    algorithm: A,
    start_times: HashMap<usize, Nanos>,
}

impl<A: tower_acc::Algorithm + 'static> Acc<A> {
    fn create(algorithm: A) -> Box<dyn Gate> {
        Box::new(Self {
            algorithm,
            start_times: HashMap::new(),
        })
    }
}

impl<A: tower_acc::Algorithm> Gate for Acc<A> {
    fn offer(&mut self, now: Nanos, id: usize, admitted: &mut Vec<usize>) -> bool {
        let fits = self.start_times.len() < self.algorithm.max_concurrency();
        if fits {
            self.start_times.insert(id, now);
            admitted.push(id);
        }
        fits
    }

    fn finish(&mut self, now: Nanos, id: usize, outcome: Outcome, _: &mut Vec<usize>) {
        let start = self
            .start_times
            .remove(&id)
            .expect("the request was admitted");
        let is_error = matches!(outcome, Outcome::Overload | Outcome::Cancelled);
        let (latency, in_use) = (Duration::from_nanos(now - start), self.start_times.len());
        (self.algorithm).update(latency, in_use, is_error, outcome == Outcome::Ignore);
    }

    fn limit(&self) -> u64 {
        self.algorithm.max_concurrency() as u64
    }
}

type ShedFuture = Pin<Box<dyn Future<Output = Result<LoadShedResponse<()>, Infallible>> + Send>>;

/// It has no defaults. It gets the smoothing of its example, and half of each scenario's deadline
/// as its target latency.
struct Loadshedder {
    service: LoadShed<Backend>,
    call_count: Arc<AtomicUsize>,
    queued: VecDeque<(usize, ShedFuture)>,
    running: HashMap<usize, ShedFuture>,
}

/// Counts its calls. Each response is ready when it is polled for the second time.
#[derive(Clone)]
struct Backend(Arc<AtomicUsize>);

impl Loadshedder {
    fn create(scenario: &Scenario) -> Box<dyn Gate> {
        VIRTUAL_TIME.set(0);
        let call_count = Arc::new(AtomicUsize::new(0));
        let target = Duration::from_secs_f64(scenario.deadline * scenario.pool.service_time / 2.0);
        Box::new(Self {
            service: LoadShed::new(Backend(call_count.clone()), 0.01, target),
            call_count,
            queued: VecDeque::new(),
            running: HashMap::new(),
        })
    }
}

impl Service<()> for Backend {
    type Response = ();
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<(), Infallible>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, (): ()) -> Self::Future {
        self.0.fetch_add(1, Relaxed);
        Box::pin(async {
            tokio::task::yield_now().await;
            Ok(())
        })
    }
}

impl Gate for Loadshedder {
    fn offer(&mut self, now: Nanos, id: usize, admitted: &mut Vec<usize>) -> bool {
        VIRTUAL_TIME.set(now);
        let mut future = self.service.call(());
        if poll_once(&mut future).is_ready() {
            return false;
        }
        if self.call_count.swap(0, Relaxed) > 0 {
            self.running.insert(id, future);
            admitted.push(id);
        } else {
            self.queued.push_back((id, future));
        }
        true
    }

    fn finish(&mut self, now: Nanos, id: usize, _: Outcome, admitted: &mut Vec<usize>) {
        VIRTUAL_TIME.set(now);
        let Ok(_) = expect_ready(self.running.remove(&id).expect("the request was admitted"));
        while let Some((id, future)) = self.queued.pop_front_if(|(_, future)| {
            poll_once(future).is_pending() && self.call_count.swap(0, Relaxed) > 0
        }) {
            self.running.insert(id, future);
            admitted.push(id);
        }
    }

    fn limit(&self) -> u64 {
        self.service.concurrency() as u64
    }
}
