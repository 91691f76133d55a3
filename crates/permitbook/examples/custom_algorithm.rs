//! An algorithm of your own: a quota that resets every day at a given hour.
//!
//! `cargo run --example custom_algorithm`

use std::error::Error;
use std::time::{Duration, SystemTime};

use permitbook::{Algorithm, Limit, Limiter, Nanos};

const HOUR: Nanos = 3600 * 1_000_000_000;
const DAY: Nanos = 24 * HOUR;

struct DailyQuota {
    limit: u64,
    /// How far into the quota's day the limiter's time starts.
    offset: Nanos,
}

#[derive(Clone)]
struct Today {
    used: u64,
    ends: Nanos,
}

impl DailyQuota {
    /// `limit` a day from `hour` UTC, for a limiter that is built at `unix_time`.
    fn new(limit: u64, hour: u64, unix_time: Duration) -> Self {
        let time_of_day = (unix_time.as_nanos() % u128::from(DAY)) as Nanos;
        let offset = (time_of_day + DAY - hour % 24 * HOUR) % DAY;
        Self { limit, offset }
    }
}

impl Algorithm for DailyQuota {
    type State = Today;

    fn capacity(&self) -> u64 {
        self.limit
    }

    fn start(&self, now: Nanos) -> Today {
        let ends = now + DAY - (now + self.offset) % DAY;
        Today { used: 0, ends }
    }

    fn advance(&self, today: &mut Today, now: Nanos) {
        if now >= today.ends {
            *today = self.start(now);
        }
    }

    fn available(&self, today: &Today, _now: Nanos) -> u64 {
        self.limit.saturating_sub(today.used)
    }

    fn charge(&self, today: &mut Today, _now: Nanos, permits: u64) {
        today.used = today.used.saturating_add(permits);
    }

    fn ready_at(&self, today: &Today, permits: u64) -> Option<Nanos> {
        let missing = permits.saturating_sub(self.limit.saturating_sub(today.used));
        Some(match missing.div_ceil(self.limit) {
            0 => 0,
            days => today.ends.saturating_add(DAY.saturating_mul(days - 1)),
        })
    }

    /// Until the day ends this is only a counter, so requests need no lock.
    fn steady_until(&self, today: &Today, _now: Nanos) -> Nanos {
        today.ends
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let quota = DailyQuota::new(3, 8, SystemTime::UNIX_EPOCH.elapsed()?);
    let limiter = Limiter::new(Limit::custom(quota))?;

    println!("3 requests a day, from 08:00 UTC");
    for request in 1..=4 {
        match limiter.try_acquire(1) {
            Ok(_lease) => println!("request {request}: granted"),
            Err(refusal) => println!("request {request}: {refusal}"),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use permitbook::{Keyed, ManualClock};

    use super::*;

    fn hours(count: u64) -> Duration {
        Duration::from_nanos(count * HOUR)
    }

    /// 3 a day from 08:00, built at 06:00.
    fn limit() -> Limit {
        Limit::custom(DailyQuota::new(3, 8, hours(20_000 * 24 + 6)))
    }

    #[test]
    fn the_quota_resets_at_the_hour_and_then_daily() {
        let clock = ManualClock::new();
        let builder = Limiter::builder(limit()).clock(clock.clone());
        let limiter = builder.build().unwrap();
        for wait in [hours(2), hours(24), hours(24)] {
            assert!(limiter.try_acquire(3).is_ok());
            let refusal = limiter.try_acquire(1).unwrap_err();
            assert_eq!(refusal.retry_after(), Some(wait));
            clock.advance(wait - Duration::from_nanos(1));
            assert!(limiter.try_acquire(1).is_err());
            clock.advance(Duration::from_nanos(1));
        }
    }

    #[test]
    fn a_key_that_comes_later_shares_the_hour_and_can_wait_for_it() {
        let clock = ManualClock::new();
        let builder = Keyed::<u32>::builder(limit()).clock(clock.clone());
        let users = builder.build().unwrap();
        clock.advance(hours(1));
        assert!(users.try_acquire(&7, 3).is_ok());

        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| users.acquire(&7, 2).wait().is_ok());
            while clock.until_next_timer().is_none() {
                std::thread::yield_now();
            }
            assert_eq!(clock.until_next_timer(), Some(hours(1)));
            clock.advance(hours(1));
            assert!(waiter.join().unwrap());
        });
        assert_eq!(users.quota(&7).remaining, 1);
    }
}
