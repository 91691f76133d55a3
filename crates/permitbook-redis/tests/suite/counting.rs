//! One suite of counting tests, each run against the local limiter and the shared one.

use std::any::Any;
use std::time::Duration;

use permitbook::{Keyed, Limit, ManualClock, Quota, Reason, Refusal};
use permitbook_redis::SharedLimiter;

use crate::support::{HOUR, TestFixture, every_kind, get_reason, get_refusal, millis, secs};

const KEY: &str = "key";

enum Subject {
    Local(Keyed<String>),
    Shared(SharedLimiter),
}

use Subject::{Local, Shared};

impl Subject {
    fn local(limit: Limit) -> (Self, ManualClock) {
        let clock = ManualClock::new();
        (
            Local(Keyed::builder(limit).clock(clock.clone()).build().unwrap()),
            clock,
        )
    }

    fn shared(limit: Limit) -> (Self, ManualClock) {
        let fixture = TestFixture::new();
        (Shared(fixture.limiter(limit)), fixture.clock)
    }

    async fn take_from(&self, key: &str, permits: u64) -> Result<Box<dyn Any>, Refusal> {
        Ok(match self {
            Local(keyed) => Box::new(keyed.try_acquire(key, permits)?.into_owned()),
            Shared(limiter) => Box::new(limiter.try_acquire(key, permits).await?),
        })
    }

    async fn take(&self, permits: u64) -> Result<Box<dyn Any>, Refusal> {
        self.take_from(KEY, permits).await
    }

    async fn spend(&self, permits: u64) {
        assert!(
            self.take(permits).await.is_ok(),
            "{permits} permits are free"
        );
    }

    async fn grants_among(&self, tries: u64, clock: &ManualClock, step: Duration) -> u64 {
        let mut grants = 0;
        for _ in 0..tries {
            clock.advance(step);
            grants += u64::from(self.take(1).await.is_ok());
        }
        grants
    }

    async fn quota(&self) -> Quota {
        match self {
            Local(keyed) => keyed.quota(KEY),
            Shared(limiter) => limiter.quota(KEY).await.unwrap(),
        }
    }

    async fn get_remaining(&self) -> u64 {
        self.quota().await.remaining
    }

    async fn charge(&self, permits: u64) {
        match self {
            Local(keyed) => keyed.charge(KEY, permits).unwrap(),
            Shared(limiter) => limiter.charge(KEY, permits).await.unwrap(),
        }
    }

    async fn pause(&self, duration: Duration) {
        match self {
            Local(keyed) => keyed.pause_key_for(KEY, duration).unwrap(),
            Shared(limiter) => limiter.pause_key_for(KEY, duration).await.unwrap(),
        }
    }

    async fn reset(&self) {
        match self {
            Local(keyed) => keyed.reset(KEY),
            Shared(limiter) => limiter.reset(KEY).await.unwrap(),
        }
    }

    fn set_limit(&self, limit: Limit) {
        match self {
            Local(keyed) => keyed.set_limit(limit).unwrap(),
            Shared(limiter) => limiter.set_limit(limit).unwrap(),
        }
    }
}

macro_rules! on_both {
    ($(async fn $name:ident($start:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            async fn run($start: fn(Limit) -> (Subject, ManualClock)) $body

            #[tokio::test]
            async fn local() {
                run(Subject::local).await;
            }

            #[tokio::test]
            async fn shared() {
                run(Subject::shared).await;
            }
        }
    )*};
}

on_both! {
    async fn each_key_gets_its_limit_in_weighted_permits(start) {
        for limit in every_kind(10) {
            let (subject, _) = start(limit);
            let _seven = subject.take(7).await.unwrap();
            assert_eq!(get_reason(subject.take(4).await), Reason::Exhausted);
            let _three = subject.take(3).await.unwrap();
            assert_eq!(subject.get_remaining().await, 0);
            assert!(subject.take_from("another", 10).await.is_ok());
        }
    }

    async fn more_than_the_limit_is_too_large(start) {
        for limit in every_kind(100) {
            let (subject, _) = start(limit);
            assert_eq!(get_refusal(subject.take(101).await), (Reason::TooLarge, None));
            assert_eq!(get_refusal(subject.take(u64::MAX).await), (Reason::TooLarge, None));
        }
    }

    async fn a_probe_takes_nothing_and_has_the_retry_time_of_one_permit(start) {
        for limit in every_kind(1) {
            let (subject, _) = start(limit);
            let _probe = subject.take(0).await.unwrap();
            let _one = subject.take(1).await.unwrap();
            assert_eq!(get_refusal(subject.take(0).await), get_refusal(subject.take(1).await));
        }
    }

    async fn only_concurrency_permits_return_on_release(start) {
        for (position, limit) in every_kind(2).into_iter().enumerate() {
            let (subject, _) = start(limit);
            drop(subject.take(2).await.unwrap());
            assert_eq!(subject.get_remaining().await, if position == 0 { 2 } else { 0 });
        }
    }

    async fn a_century_of_idleness_refills_at_once(start) {
        let (subject, clock) = start(Limit::token_bucket(1_000_000, 1_000_000, secs(1)));
        subject.spend(1).await;
        clock.advance(HOUR * 24 * 365 * 100);
        assert_eq!(subject.get_remaining().await, 1_000_000);
    }

    async fn frequent_calls_lose_no_part_period(start) {
        let (subject, clock) = start(Limit::token_bucket(10, 1, millis(100)));
        subject.spend(10).await;
        assert_eq!(subject.grants_among(143, &clock, millis(7)).await, 10);
    }

    async fn a_period_below_a_millisecond_counts(start) {
        let (subject, clock) = start(Limit::token_bucket(10, 1, Duration::from_micros(500)));
        subject.spend(10).await;
        clock.advance(Duration::from_micros(4999));
        assert_eq!(subject.get_remaining().await, 9);
        clock.advance(Duration::from_micros(1));
        assert_eq!(subject.get_remaining().await, 10);
    }

    async fn a_rate_saves_no_more_than_its_burst(start) {
        let (subject, clock) = start(Limit::rate(5, secs(1), 5));
        subject.spend(5).await;
        clock.advance(secs(2));
        assert_eq!(subject.grants_among(6, &clock, Duration::ZERO).await, 5);
    }

    async fn refused_tries_earn_nothing(start) {
        let (subject, clock) = start(Limit::rate(1, secs(60), 1));
        assert_eq!(subject.grants_among(1000, &clock, millis(1)).await, 1);
    }

    async fn a_rate_does_not_drift(start) {
        let (subject, clock) = start(Limit::rate(600_000_000, secs(1), 600_000_000));
        subject.spend(600_000_000).await;
        clock.advance(millis(500));
        assert_eq!(subject.get_remaining().await, 300_000_000);

        let (subject, clock) = start(Limit::rate(7, secs(3), 7));
        subject.spend(7).await;
        assert_eq!(subject.grants_among(300, &clock, millis(100)).await, 70);
    }

    async fn at_most_holds_in_every_span(start) {
        let (subject, clock) = start(Limit::at_most(20, millis(200)));
        let mut granted_at = Vec::new();
        for now in 0..1000 {
            while subject.take(1).await.is_ok() {
                granted_at.push(now);
            }
            clock.advance(millis(1));
        }
        assert_eq!(granted_at.len(), 100);
        assert!(granted_at.windows(21).all(|grants| grants[20] - grants[0] >= 200));
    }

    async fn a_fixed_window_says_when_it_ends(start) {
        let (subject, clock) = start(Limit::fixed_window(2, secs(20)));
        subject.spend(2).await;
        clock.advance(secs(19));
        assert_eq!(get_refusal(subject.take(1).await), (Reason::Exhausted, Some(secs(1))));
        assert_eq!(subject.quota().await, Quota { limit: 2, remaining: 0, more_in: Some(secs(1)) });
    }

    async fn a_sliding_window_says_when_enough_has_left(start) {
        let (subject, clock) = start(Limit::sliding_window(2, secs(60), 6));
        for _ in 0..2 {
            subject.spend(1).await;
            clock.advance(secs(10));
        }
        assert_eq!(get_refusal(subject.take(1).await).1, Some(secs(40)));
        assert_eq!(get_refusal(subject.take(2).await).1, Some(secs(50)));
    }

    async fn a_debt_is_paid_from_later_windows(start) {
        let (subject, clock) = start(Limit::fixed_window(10, secs(1)));
        subject.charge(25).await;
        for expected in [0, 0, 5, 10] {
            assert_eq!(subject.get_remaining().await, expected);
            clock.advance(secs(1));
        }
    }

    async fn a_changed_limit_keeps_what_was_used(start) {
        let (subject, clock) = start(Limit::fixed_window(5, secs(60)));
        subject.spend(5).await;
        subject.set_limit(Limit::fixed_window(10, secs(60)));
        subject.spend(3).await;
        assert_eq!(subject.get_remaining().await, 2);
        subject.set_limit(Limit::fixed_window(4, secs(60)));
        assert_eq!(subject.get_remaining().await, 0);
        clock.advance(secs(60));
        assert_eq!(subject.get_remaining().await, 4);
    }

    async fn another_kind_inherits_what_was_used(start) {
        let (subject, _) = start(Limit::fixed_window(10, secs(60)));
        subject.spend(7).await;
        subject.set_limit(Limit::at_most(9, secs(10)));
        assert_eq!(subject.get_remaining().await, 2);
    }

    async fn a_lowered_concurrency_limit_waits_for_leases_to_return(start) {
        let (subject, _) = start(Limit::concurrency(10));
        let (five, _four, one) = (subject.take(5).await, subject.take(4).await, subject.take(1).await);
        subject.set_limit(Limit::concurrency(5));
        drop(five);
        assert_eq!(get_refusal(subject.take(1).await), (Reason::Exhausted, None));
        drop(one);
        subject.spend(1).await;
    }

    async fn a_pause_refuses_with_the_time_left_and_is_never_cut_short(start) {
        for limit in every_kind(3) {
            let (subject, clock) = start(limit);
            subject.pause(secs(30)).await;
            subject.pause(secs(1)).await;
            clock.advance(secs(10));
            assert_eq!(get_refusal(subject.take(1).await), (Reason::Paused, Some(secs(20))));
            clock.advance(secs(20));
            subject.spend(3).await;
        }
    }

    async fn a_reset_forgets_use_but_not_leases(start) {
        for (position, limit) in every_kind(3).into_iter().enumerate() {
            let (subject, _) = start(limit);
            let _lease = subject.take(3).await.unwrap();
            assert!(subject.take(1).await.is_err());
            subject.reset().await;
            assert_eq!(subject.take(1).await.is_ok(), position > 0);
        }
    }
}
