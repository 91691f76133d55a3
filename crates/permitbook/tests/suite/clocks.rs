//! Timers, clocks that misbehave, and what the system clock promises.
//!
//! The tests on the system clock assert only what stays true however late a thread runs.

use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::thread;
use std::time::{Duration, Instant};

use permitbook::{Clock, Keyed, Limit, Limiter, ManualClock, Reason, Timer};

use crate::support::*;

/// A clock that reads whatever it was last set to.
#[derive(Clone, Default)]
struct Erratic(Arc<Mutex<Duration>>);

impl Erratic {
    fn set(&self, reading: Duration) {
        *self.0.lock().unwrap() = reading;
    }
}

impl Clock for Erratic {
    fn now(&self) -> Duration {
        *self.0.lock().unwrap()
    }

    fn wake_at(&self, _: Duration, _: Waker) -> Timer {
        unreachable!("nothing waits on this clock")
    }
}

/// A true clock whose timers fire at the wrong time.
struct Sloppy {
    time: ManualClock,
    early: Duration,
    late: Duration,
}

impl Clock for Sloppy {
    fn now(&self) -> Duration {
        self.time.now()
    }

    fn wake_at(&self, deadline: Duration, waker: Waker) -> Timer {
        let wrong = deadline + self.late - self.early;
        let moment = if wrong > self.now() { wrong } else { deadline };
        self.time.wake_at(moment, waker)
    }
}

#[test]
fn time_that_steps_back_mints_nothing() {
    for limit in timed_kinds(10, SECOND) {
        let clock = Erratic::default();
        let limiter = Limiter::builder(limit.clone()).clock(clock.clone());
        let keyed = Keyed::<u8>::builder(limit).clock(clock.clone());
        let (limiter, keyed) = (limiter.build().unwrap(), keyed.build().unwrap());
        for (reading, permits, granted) in [(5, 5, true), (4, 5, true), (5, 1, false)] {
            clock.set(secs(reading));
            assert_eq!(limiter.try_acquire(permits).is_ok(), granted);
            assert_eq!(keyed.try_acquire(&0, permits).is_ok(), granted);
        }
    }
}

#[test]
fn time_that_steps_back_before_the_limiter_was_built_mints_nothing() {
    let clock = Erratic::default();
    clock.set(MINUTE);
    let builder = Limiter::builder(Limit::fixed_window(1, SECOND));
    let limiter = builder.clock(clock.clone()).build().unwrap();
    take(&limiter, 1);
    for reading in [SECOND, secs(30), MINUTE] {
        clock.set(reading);
        assert_eq!(reason(limiter.try_acquire(1)), Reason::Exhausted);
    }
}

#[test]
fn the_error_of_early_or_late_timers_does_not_add_up() {
    for (early, late) in [(ms(0), ms(15)), (ms(1), ms(0))] {
        let clock = ManualClock::new();
        let time = clock.clone();
        let builder = Limiter::builder(Limit::fixed_window(1, SECOND));
        let limiter = builder.clock(Sloppy { time, early, late }).build().unwrap();
        take(&limiter, 1);
        let mut waiters: Vec<_> = (1..25).map(|_| queue(limiter.acquire(1))).collect();
        let times = grant_times(&clock, &mut waiters).into_iter();
        assert!(times.eq((1..25).map(|turn| secs(turn) + late)));
    }
}

#[test]
fn a_limiter_keeps_a_timer_only_while_someone_waits() {
    let (limiter, clock) = emptied(Limit::token_bucket(5, 1, SECOND));
    assert!(limiter.try_acquire(1).is_err());
    assert_eq!(clock.until_next_timer(), None);
    let waiter = queue(limiter.acquire(3).timeout(MINUTE));
    assert_eq!(clock.until_next_timer(), Some(secs(3)));
    drop(waiter);
    assert_eq!(clock.until_next_timer(), None);
    let mut served = [queue(limiter.acquire(3).timeout(MINUTE))];
    grant_times(&clock, &mut served);
    limiter.pause_for(MINUTE);
    assert_eq!(clock.until_next_timer(), None);
}

#[test]
fn the_timer_does_not_depend_on_any_one_waiter() {
    let (limiter, clock) = emptied(Limit::token_bucket(5, 1, SECOND));
    let [dropped, _never_polled, last] = [(); 3].map(|()| queue(limiter.acquire(1)));
    drop(dropped);
    // The second waiter is assigned the permit after a second, and loses it 50 ms later.
    assert_eq!(grant_times(&clock, &mut [last]), [ms(1050)]);
}

#[test]
fn advancing_a_manual_clock_wakes_blocked_threads() {
    let (limiter, clock) = emptied(Limit::fixed_window(1, MINUTE));
    thread::scope(|scope| {
        let served = scope.spawn(|| limiter.acquire(1).wait());
        eventually(|| limiter.stats().queued == 1);
        let timed_out = scope.spawn(|| limiter.acquire(1).timeout(secs(90)).wait());
        eventually(|| limiter.stats().queued == 2);
        clock.advance(MINUTE);
        assert!(served.join().unwrap().is_ok());
        clock.advance(secs(30));
        assert_eq!(reason(timed_out.join().unwrap()), Reason::TimedOut);
    });
}

/// Waits while the coarse clock is over two ticks behind, which the system clock's promises take
/// it never to be. It can be when a host stalls the virtual CPU that keeps the kernel's time.
fn await_the_kernels_tick() {
    #[cfg(target_os = "linux")]
    {
        use rustix::time::{ClockId, clock_getres, clock_gettime};
        let tick = clock_getres(ClockId::MonotonicCoarse);
        let recent = clock_gettime(ClockId::Monotonic) - tick - tick;
        eventually(|| clock_gettime(ClockId::MonotonicCoarse) >= recent);
    }
}

#[test]
fn a_caller_who_sleeps_the_retry_time_is_granted() {
    let check = |ask: &dyn Fn() -> Option<Duration>| {
        for _ in 0..20 {
            let wait = std::iter::repeat_with(ask).flatten().next().unwrap();
            thread::sleep(wait);
            await_the_kernels_tick();
            assert_eq!(ask(), None);
        }
    };
    thread::scope(|scope| {
        for limit in timed_kinds(200, ms(7)) {
            scope.spawn(move || {
                let limiter = Limiter::new(limit.clone()).unwrap();
                check(&|| limiter.try_acquire(3).err()?.retry_after());
                let keyed = Keyed::<u8>::new(limit).unwrap();
                check(&|| keyed.try_acquire(&0, 3).err()?.retry_after());
            });
        }
    });
}

/// The readings just before and just after each of `count` grants, asked for `gap` apart.
fn bracket_grants(count: usize, gap: Duration, ask: impl Fn() -> bool) -> Vec<(Instant, Instant)> {
    let bracket = || {
        thread::sleep(gap);
        let before = Instant::now();
        await_the_kernels_tick();
        ask().then(|| (before, Instant::now()))
    };
    let grants = std::iter::repeat_with(bracket).flatten();
    grants.take(count).collect()
}

#[test]
fn at_most_keeps_its_bound_on_the_system_clock() {
    // Segments both shorter and longer than a kernel tick, since a coarse clock could blur either.
    for (span, rounds) in [(ms(10), 20), (ms(1100), 2)] {
        let limiter = Limiter::new(Limit::at_most(5, span)).unwrap();
        let keyed = Keyed::<u8>::new(Limit::at_most(5, span)).unwrap();
        let run = |ask: &dyn Fn() -> bool| {
            let grants = bracket_grants(5 * rounds, span / 150, ask);
            assert!(grants.windows(6).all(|run| run[5].1 - run[0].0 >= span));
        };
        thread::scope(|scope| {
            scope.spawn(|| run(&|| limiter.try_acquire(1).is_ok()));
            run(&|| keyed.try_acquire(&0, 1).is_ok());
        });
    }
}

#[test]
fn a_rate_on_the_system_clock_never_runs_ahead() {
    let (per_second, burst, grants) = (100_000, 500, 10_000);
    let built = Instant::now();
    let limiter = Limiter::new(Limit::rate(per_second, SECOND, burst)).unwrap();
    let times = bracket_grants(grants, Duration::ZERO, || limiter.try_acquire(1).is_ok());
    for (count, (_, after)) in (1..).zip(times) {
        let accrued = (after - built).as_micros() as u64 * per_second / 1_000_000;
        assert!(count <= burst + accrued + 1);
    }
}

#[test]
fn the_system_clock_withholds_nothing_that_has_accrued() {
    // The bucket is too deep to fill, so a pause of this thread loses nothing.
    let limit = Limit::token_bucket(u64::MAX, 3, MS).starting_with(0);
    let limiter = Limiter::new(limit).unwrap();
    let built = Instant::now();
    let mut granted = 0;
    while granted < 300 {
        let due = 3 * built.elapsed().as_millis();
        await_the_kernels_tick();
        match limiter.try_acquire(1) {
            Ok(_) => granted += 1,
            Err(_) => assert!(granted >= due, "{granted} of {due}"),
        }
    }
}

#[test]
fn waiters_on_the_system_clock_are_served_and_never_early() {
    let built = Instant::now();
    let limiter = Limiter::new(Limit::token_bucket(1, 1, ms(5))).unwrap();
    for turn in 0..10 {
        drop(limiter.acquire(1).wait().unwrap());
        assert!(built.elapsed() >= ms(5 * turn));
    }
}

#[test]
fn a_timeout_on_the_system_clock_passes_beside_a_later_timer_and_never_early() {
    let slow = Limiter::new(Limit::fixed_window(1, YEAR).starting_with(0)).unwrap();
    let _later_timer = queue(slow.acquire(1));
    let slots = Limiter::new(Limit::concurrency(1)).unwrap();
    let _lease = slots.try_acquire(1).unwrap();
    let asked = Instant::now();
    let answer = slots.acquire(1).timeout(ms(20)).wait();
    assert_eq!(reason(answer), Reason::TimedOut);
    assert!(asked.elapsed() >= ms(20));
}

#[cfg(feature = "tokio")]
mod on_tokio {
    use permitbook::TokioClock;
    use tokio::time::{Instant, sleep};
    use tokio_util::sync::CancellationToken;

    use super::*;

    fn on_tokio_time(limit: Limit) -> Limiter {
        let builder = Limiter::builder(limit).clock(TokioClock::current());
        builder.build().unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn the_tokio_clock_follows_paused_time() {
        let limiter = on_tokio_time(Limit::rate(1, MINUTE, 1));
        let started = Instant::now();
        for turn in 0..5 {
            drop(limiter.acquire(1).await.unwrap());
            assert_eq!(started.elapsed(), turn * MINUTE);
        }
        sleep(secs(45)).await;
        let from_another_thread = thread::spawn(move || retry(limiter.try_acquire(1)));
        assert_eq!(from_another_thread.join().unwrap(), Some(secs(15)));
    }

    #[tokio::test(start_paused = true)]
    async fn timeouts_pass_on_paused_time() {
        let limiter = on_tokio_time(Limit::concurrency(1));
        let _lease = limiter.acquire(1).await.unwrap();
        let started = Instant::now();
        let answer = limiter.acquire(1).timeout(MINUTE).await;
        assert_eq!(
            (reason(answer), started.elapsed()),
            (Reason::TimedOut, MINUTE)
        );
    }

    #[test]
    fn a_tokio_token_withdraws_a_chosen_waiter_that_is_not_polled() {
        let (limiter, _clock) = limiter(Limit::concurrency(1));
        let token = CancellationToken::new();
        let lease = limiter.try_acquire(1).unwrap();
        let mut chosen = queue(limiter.acquire(1).cancel_on(&token.child_token()));
        let mut next = queue(limiter.acquire(1));
        drop(lease);
        token.cancel();
        assert!(next.is_granted());
        assert_eq!(chosen.reason(), Some(Reason::Abandoned));
        drop(next);
        let late = at_once(limiter.acquire(1).cancel_on(&token));
        assert_eq!(reason(late), Reason::Abandoned);
    }

    #[test]
    fn a_tokio_token_wakes_a_blocked_thread_with_no_runtime() {
        let (limiter, _clock) = emptied(Limit::fixed_window(1, MINUTE));
        let token = CancellationToken::new();
        thread::scope(|scope| {
            let blocked = scope.spawn(|| limiter.acquire(1).cancel_on(&token).wait());
            eventually(|| limiter.stats().queued == 1);
            token.cancel();
            assert_eq!(reason(blocked.join().unwrap()), Reason::Abandoned);
        });
    }
}
