//! The cost of a grant and a release under an adaptive limit, beside the adaptive peers'.

use std::convert::Infallible;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use congestion_limiter::limiter::{self, DefaultLimiter, Limiter as _};
use congestion_limiter::limits::Aimd;
use permitbook::{Keyed, Limit, Limiter};
use permitbook_bench::{Bench, Candidate, Outcome, Row, batches, calls};
use tower::{Service, service_fn};

fn expect_ready<F: Future>(future: F) -> F::Output {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => panic!("the peer has a free permit, and must not wait"),
    }
}

/// Calls a peer's layer around a service that does nothing.
fn call_layer<S: Service<()> + 'static>(mut service: S) -> Candidate<'static> {
    batches(move |call_count| {
        for _ in 0..call_count {
            assert!(expect_ready(std::future::poll_fn(|cx| service.poll_ready(cx))).is_ok());
            assert!(expect_ready(service.call(())).is_ok());
        }
    })
}

fn add_peers(row: Row<'static>) -> Row<'static> {
    let inner = service_fn(|()| std::future::ready(Ok::<_, Infallible>(())));
    let congestion = DefaultLimiter::new(Aimd::new_with_initial_limit(20));
    let congestion = calls(Outcome::Granted, move |_| {
        let token = expect_ready(congestion.try_acquire());
        token.is_some_and(|token| {
            expect_ready(congestion.release(token, Some(limiter::Outcome::Success))) > 0
        })
    });
    let aimd = tower_acc::ConcurrencyLimit::new(inner, tower_acc::Aimd::default());
    let vegas = tower_acc::ConcurrencyLimit::new(inner, tower_acc::Vegas::default());
    let target_latency = std::time::Duration::from_secs(2);
    let loadshedder = little_loadshedder::LoadShed::new(inner, 0.01, target_latency);
    row.peer("congestion-limiter AIMD", congestion)
        .peer("tower-acc AIMD", call_layer(aimd))
        .peer("tower-acc Vegas", call_layer(vegas))
        .peer("little-loadshedder", call_layer(loadshedder))
}

fn main() {
    let mut bench = Bench::from_args(env!("CARGO_BIN_NAME"));
    bench.section("Adaptive concurrency");
    bench.row("grant and release", 1, || {
        let limiter = Limiter::new(Limit::adaptive()).unwrap();
        let ours = calls(Outcome::Granted, move |_| limiter.try_acquire(1).is_ok());
        add_peers(Row::new(ours)).target_against_fastest(2.0)
    });
    bench.row("grant and release on a key", 1, || {
        let keyed = Keyed::<u64>::new(Limit::adaptive()).unwrap();
        Row::new(calls(Outcome::Granted, move |_| {
            keyed.try_acquire(&1, 1).is_ok()
        }))
    });
    bench.finish();
}
