//! The system clock's timer threads under `fork`, blocking wakers and thread spawn failures.
//!
//! The threads are process-wide, so each test runs in its own child process.

#![cfg(all(target_os = "linux", not(permitbook_loom)))]

use std::process::Command;
use std::sync::{Arc, Barrier, mpsc};
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};
use std::{env, fs, panic, thread};

use permitbook::{Clock, Limit, Limiter, Reason, SystemClock, Timer};

const TEST_TIMEOUT: Duration = Duration::from_secs(30);
const SHORT_DELAY: Duration = Duration::from_millis(20);
const HOUR: Duration = Duration::from_secs(3600);

/// Runs `test` in a new process of this binary that executes only the current test.
fn run_in_child_process(test: impl FnOnce()) {
    const CHILD_VARIABLE: &str = "PERMITBOOK_TEST_CHILD";
    if env::var_os(CHILD_VARIABLE).is_some() {
        set_process_timeout();
        return test();
    }
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
        .env(CHILD_VARIABLE, "1")
        .env("RUST_BACKTRACE", "0")
        .env_remove("RUST_MIN_STACK")
        .output()
        .unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success() && stdout.contains(" 1 passed"),
        "the child process failed with {}:\n{stdout}{}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
}

/// Makes SIGALRM terminate this process if it hangs.
#[expect(unsafe_code)]
fn set_process_timeout() {
    // SAFETY: `alarm` has no preconditions.
    unsafe { libc::alarm(2 * TEST_TIMEOUT.as_secs() as u32) };
}

/// Runs `test` in a forked process, and asserts that it does not panic or hang.
#[expect(unsafe_code)]
fn run_in_fork(test: impl FnOnce()) {
    // SAFETY: the child uses only the allocator and thread creation, which the C library restores
    // after `fork`, and the code under test. It exits without returning to the test harness.
    let process_id = unsafe { libc::fork() };
    assert!(process_id >= 0, "fork failed");
    if process_id == 0 {
        set_process_timeout();
        let result = panic::catch_unwind(panic::AssertUnwindSafe(test));
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(result.is_err().into()) };
    }
    let mut status = 0;
    // SAFETY: `status` is valid for writes.
    let result = unsafe { libc::waitpid(process_id, &mut status, 0) };
    assert_eq!((result, status), (process_id, 0));
}

/// Sets the soft `RLIMIT_AS` to `byte_count`, and returns its previous value.
#[expect(unsafe_code)]
fn set_address_space_limit(byte_count: libc::rlim_t) -> libc::rlim_t {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: `limit` is valid for writes.
    assert_eq!(unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut limit) }, 0);
    let previous_limit = std::mem::replace(&mut limit.rlim_cur, byte_count);
    // SAFETY: `limit` is valid for reads.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
    previous_limit
}

/// Limits address space growth to 1 MiB, half of a thread's stack. Returns the previous limit.
fn disable_thread_spawning() -> libc::rlim_t {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let kibibytes = parse_status_field(&status, "VmSize:") + 1024;
    let previous_limit = set_address_space_limit((kibibytes * 1024) as _);
    assert!(thread::Builder::new().spawn(|| ()).is_err());
    previous_limit
}

fn parse_status_field(status: &str, name: &str) -> u64 {
    let value = status.lines().find_map(|line| line.strip_prefix(name));
    value
        .unwrap()
        .trim_end_matches("kB")
        .trim()
        .parse()
        .unwrap()
}

/// Returns the `status` file of each thread that the library has started.
fn read_timer_thread_statuses() -> Vec<String> {
    fs::read_dir("/proc/self/task")
        .unwrap()
        .filter_map(|entry| fs::read_to_string(entry.ok()?.path().join("status")).ok())
        .filter(|status| status.starts_with("Name:\tpermitbook-"))
        .collect()
}

fn count_timer_thread_sleeps() -> u64 {
    read_timer_thread_statuses()
        .iter()
        .map(|status| parse_status_field(status, "voluntary_ctxt_switches:"))
        .sum()
}

fn wait_until(mut condition: impl FnMut() -> bool) {
    let start_time = Instant::now();
    while !condition() {
        assert!(start_time.elapsed() < TEST_TIMEOUT, "condition timed out");
        thread::sleep(SHORT_DELAY);
    }
}

/// Waits until exactly the timer thread and the watchdog are running. The standard library holds a
/// global lock while a thread starts, so a fork at that time could prevent spawning in the child.
fn wait_until_two_threads_sleep() {
    wait_until(|| {
        let statuses = read_timer_thread_statuses();
        statuses.len() == 2 && statuses.iter().all(|status| status.contains("State:\tS"))
    });
}

struct ClosureWaker<F>(F);

impl<F: Fn()> Wake for ClosureWaker<F> {
    fn wake(self: Arc<Self>) {
        (self.0)();
    }
}

fn create_waker(on_wake: impl Fn() + Send + Sync + 'static) -> Waker {
    Arc::new(ClosureWaker(on_wake)).into()
}

fn set_timer(delay: Duration, on_wake: impl Fn() + Send + Sync + 'static) -> Timer {
    SystemClock.wake_at(SystemClock.now() + delay, create_waker(on_wake))
}

fn create_exhausted_limiter() -> Limiter {
    let limiter = Limiter::new(Limit::concurrency(1)).unwrap();
    std::mem::forget(limiter.try_acquire(1).unwrap());
    limiter
}

fn assert_times_out(limiter: &Limiter) {
    let refusal = limiter.acquire(1).timeout(SHORT_DELAY).wait().unwrap_err();
    assert_eq!(refusal.reason(), Reason::TimedOut);
}

#[test]
fn timeout_fires_in_forked_child_and_grandchild() {
    run_in_child_process(|| {
        let limiter = create_exhausted_limiter();
        assert_times_out(&limiter);
        wait_until_two_threads_sleep();
        run_in_fork(|| {
            assert_times_out(&limiter);
            wait_until_two_threads_sleep();
            run_in_fork(|| assert_times_out(&limiter));
        });
        assert_times_out(&limiter);
    });
}

#[test]
fn timeout_fires_in_child_forked_while_timers_are_in_use() {
    run_in_child_process(|| {
        let mut inherited_timer = Some(set_timer(HOUR, || ()));
        wait_until_two_threads_sleep();
        // This thread holds the timer mutex at a large fraction of the forks.
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || {
            sender.send(()).unwrap();
            loop {
                drop(SystemClock.wake_at(Duration::MAX, Waker::noop().clone()));
            }
        });
        receiver.recv().unwrap();
        for _ in 0..30 {
            run_in_fork(|| {
                drop(inherited_timer.take());
                assert_times_out(&create_exhausted_limiter());
            });
        }
    });
}

#[test]
fn blocked_wakers_do_not_block_other_limiters() {
    run_in_child_process(|| {
        // Each waker blocks until the end of the test, so the result does not depend on timing.
        const BLOCKED_COUNT: usize = 3;
        let barrier = Arc::new(Barrier::new(BLOCKED_COUNT + 1));
        let (sender, receiver) = mpsc::channel();
        let limiters = [(); BLOCKED_COUNT].map(|()| create_exhausted_limiter());
        let mut futures = Vec::new();
        for limiter in &limiters {
            let barrier = barrier.clone();
            let sender = sender.clone();
            let waker = create_waker(move || {
                sender.send(()).unwrap();
                barrier.wait();
            });
            // Retry if this thread was descheduled for the whole timeout during the first poll.
            wait_until(|| {
                let mut future = Box::pin(limiter.acquire(1).timeout(SHORT_DELAY));
                let is_pending = future
                    .as_mut()
                    .poll(&mut Context::from_waker(&waker))
                    .is_pending();
                futures.push(future);
                is_pending
            });
            receiver.recv_timeout(TEST_TIMEOUT).unwrap();
        }

        let limiter = Limiter::new("rate 20/s, burst 1".parse().unwrap()).unwrap();
        for _ in 0..3 {
            drop(limiter.acquire(1).timeout(TEST_TIMEOUT).wait().unwrap());
        }

        // The replaced threads exit when their wakers return.
        barrier.wait();
        wait_until_two_threads_sleep();
    });
}

#[test]
fn timer_set_by_blocked_waker_fires() {
    run_in_child_process(|| {
        let (sender, receiver) = mpsc::channel();
        let _timer = set_timer(SHORT_DELAY, move || {
            // Let the watchdog check an empty queue first.
            thread::sleep(Duration::from_millis(250));
            let sender = sender.clone();
            let _timer = set_timer(SHORT_DELAY, move || sender.send(()).unwrap());
            thread::sleep(HOUR);
        });
        receiver.recv_timeout(TEST_TIMEOUT).unwrap();
    });
}

#[test]
fn timers_fire_after_waker_panics() {
    run_in_child_process(|| {
        let _timer = set_timer(Duration::ZERO, || panic!("injected waker panic"));
        assert_times_out(&create_exhausted_limiter());
    });
}

#[test]
fn idle_threads_do_not_wake() {
    run_in_child_process(|| {
        assert_times_out(&create_exhausted_limiter());
        wait_until_two_threads_sleep();
        wait_until(|| {
            let sleep_count = count_timer_thread_sleeps();
            thread::sleep(Duration::from_millis(500));
            count_timer_thread_sleeps() == sleep_count
        });
    });
}

#[test]
fn timeout_fires_after_transient_spawn_failure() {
    run_in_child_process(|| {
        let limiter = create_exhausted_limiter();
        let barrier = Barrier::new(2);
        thread::scope(|scope| {
            // The waiter has its own thread, which must exist before spawning is disabled.
            scope.spawn(|| {
                barrier.wait();
                barrier.wait();
                assert_times_out(&limiter);
            });
            barrier.wait();
            let previous_limit = disable_thread_spawning();
            barrier.wait();
            thread::sleep(Duration::from_millis(200));
            set_address_space_limit(previous_limit);
        });
    });
}

#[test]
fn persistent_spawn_failure_panics_and_next_call_recovers() {
    run_in_child_process(|| {
        let previous_limit = disable_thread_spawning();
        let start_time = Instant::now();
        let result = panic::catch_unwind(|| set_timer(SHORT_DELAY, || ()));
        set_address_space_limit(previous_limit);
        let message = result.unwrap_err().downcast::<String>().unwrap();
        assert!(message.contains("failed to spawn"), "{message}");
        assert!(start_time.elapsed() >= Duration::from_secs(1));
        assert_times_out(&create_exhausted_limiter());
    });
}
