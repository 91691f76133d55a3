//! Short ways to build limiters on a manual clock, and futures that are polled by hand.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use permitbook::{Keyed, Limit, Limiter, ManualClock, Order, Reason, Refusal};

pub const NS: Duration = Duration::from_nanos(1);
pub const MS: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);
pub const MINUTE: Duration = Duration::from_secs(60);
pub const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

/// Far longer than anything here takes on the busiest machine. Only a hang reaches it.
pub const PATIENCE: Duration = Duration::from_secs(120);

pub const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Every built-in kind that refills with time, each holding `limit` and recovering in about `span`.
pub fn timed_kinds(limit: u64, span: Duration) -> [Limit; 5] {
    [
        Limit::token_bucket(limit, limit, span),
        Limit::fixed_window(limit, span),
        Limit::sliding_window(limit, span, 4),
        Limit::rate(limit, span, limit),
        Limit::at_most(limit, span),
    ]
}

pub fn all_kinds(limit: u64, span: Duration) -> impl Iterator<Item = Limit> {
    (timed_kinds(limit, span).into_iter()).chain([Limit::concurrency(limit)])
}

pub fn limiter_on(clock: &ManualClock, limit: Limit) -> Limiter {
    Limiter::builder(limit)
        .clock(clock.clone())
        .build()
        .unwrap()
}

pub fn limiter(limit: Limit) -> (Limiter, ManualClock) {
    let clock = ManualClock::new();
    (limiter_on(&clock, limit), clock)
}

/// A timed limiter with all its permits taken.
pub fn emptied(limit: Limit) -> (Limiter, ManualClock) {
    let (limiter, clock) = limiter(limit);
    take(&limiter, available(&limiter));
    (limiter, clock)
}

pub fn with_queue(limit: Limit, queue_limit: u64, order: Order) -> (Limiter, ManualClock) {
    let clock = ManualClock::new();
    let builder = Limiter::builder(limit).queue(queue_limit, order);
    (builder.clock(clock.clone()).build().unwrap(), clock)
}

pub fn keyed_on(clock: &ManualClock, limit: Limit) -> Keyed<u64> {
    Keyed::builder(limit).clock(clock.clone()).build().unwrap()
}

pub fn keyed(limit: Limit) -> (Keyed<u64>, ManualClock) {
    let clock = ManualClock::new();
    (keyed_on(&clock, limit), clock)
}

#[track_caller]
pub fn take(limiter: &Limiter, permits: u64) {
    drop(limiter.try_acquire(permits).unwrap());
}

pub fn available(limiter: &Limiter) -> u64 {
    limiter.stats().available
}

/// `(granted, refused)`.
pub fn counts(limiter: &Limiter) -> (u64, u64) {
    let stats = limiter.stats();
    (stats.granted, stats.refused)
}

#[track_caller]
pub fn refusal<T>(answer: Result<T, Refusal>) -> Refusal {
    answer.err().expect("a refusal, not a grant")
}

#[track_caller]
pub fn reason<T>(answer: Result<T, Refusal>) -> Reason {
    refusal(answer).reason()
}

#[track_caller]
pub fn retry<T>(answer: Result<T, Refusal>) -> Option<Duration> {
    refusal(answer).retry_after()
}

/// Waits for another thread to bring `condition` about.
#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < PATIENCE, "it never happened");
        thread::sleep(MS / 5);
    }
}

type Request<'a, T> = Pin<Box<dyn Future<Output = Result<T, Refusal>> + 'a>>;

/// A request that is polled again only if its waker has fired, so that a lost wake-up shows.
pub struct Task<'a, T> {
    future: Option<Request<'a, T>>,
    answer: Option<Result<T, Refusal>>,
    alarm: Arc<Alarm>,
}

#[derive(Default)]
struct Alarm {
    ringing: AtomicBool,
    rings: AtomicUsize,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.rings.fetch_add(1, SeqCst);
        self.ringing.store(true, SeqCst);
    }
}

/// Polls `request` once.
pub fn start<'a, T>(request: impl Future<Output = Result<T, Refusal>> + 'a) -> Task<'a, T> {
    let mut task = Task {
        future: Some(Box::pin(request)),
        answer: None,
        alarm: Arc::default(),
    };
    task.poll();
    task
}

/// Starts a request that has to wait.
#[track_caller]
pub fn queue<'a, T>(request: impl Future<Output = Result<T, Refusal>> + 'a) -> Task<'a, T> {
    let mut task = start(request);
    assert!(task.is_waiting(), "it was answered at once");
    task
}

/// The answer to a request that must not wait.
#[track_caller]
pub fn at_once<T>(request: impl Future<Output = Result<T, Refusal>>) -> Result<T, Refusal> {
    start(request).answer.expect("an answer on the first poll")
}

impl<T> Task<'_, T> {
    /// Polls whether or not the waker has fired.
    pub fn poll(&mut self) {
        let waker = Waker::from(self.alarm.clone());
        if let Some(future) = &mut self.future
            && let Poll::Ready(answer) = future.as_mut().poll(&mut Context::from_waker(&waker))
        {
            self.answer = Some(answer);
            self.future = None;
        }
    }

    fn run(&mut self) {
        while self.alarm.ringing.swap(false, SeqCst) {
            self.poll();
        }
    }

    pub fn is_woken(&self) -> bool {
        self.alarm.ringing.load(SeqCst)
    }

    pub fn wake_ups(&self) -> usize {
        self.alarm.rings.load(SeqCst)
    }

    pub fn is_waiting(&mut self) -> bool {
        self.run();
        self.future.is_some()
    }

    /// The grant stays in the task until that is dropped.
    pub fn is_granted(&mut self) -> bool {
        self.run();
        matches!(self.answer, Some(Ok(_)))
    }

    pub fn refusal(&mut self) -> Option<Refusal> {
        self.run();
        self.answer.as_ref()?.as_ref().err().copied()
    }

    pub fn reason(&mut self) -> Option<Reason> {
        Some(self.refusal()?.reason())
    }

    pub fn take_answer(&mut self) -> Option<Result<T, Refusal>> {
        self.run();
        self.answer.take()
    }

    #[track_caller]
    pub fn into_grant(mut self) -> T {
        self.take_answer().expect("an answer").unwrap()
    }
}

/// Jumps from timer to timer until every task is granted, and returns how long each took.
#[track_caller]
pub fn grant_times<T>(clock: &ManualClock, tasks: &mut [Task<'_, T>]) -> Vec<Duration> {
    let mut times = vec![None; tasks.len()];
    let mut elapsed = Duration::ZERO;
    loop {
        while let Some(next) = tasks.iter().position(Task::is_woken) {
            assert_eq!(tasks[next].refusal(), None);
            if tasks[next].is_granted() {
                times[next].get_or_insert(elapsed);
            }
        }
        if let Some(times) = times.iter().copied().collect() {
            return times;
        }
        let step = clock.until_next_timer().expect("a timer for the waiters");
        clock.advance(step);
        elapsed += step;
    }
}
