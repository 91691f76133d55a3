use std::time::Duration;

use fastrand::Rng;
use permitbook::CalendarUnit::{Day, Hour, Month, Week, Year};
use permitbook::{
    CalendarWindow, Clock, Keyed, Limit, Limiter, ManualClock, Reason, SystemClock, Tier, WithLimit,
};

use crate::support::*;

const HOUR: Duration = Duration::from_hours(1);
const DAY: Duration = Duration::from_hours(24);

fn parse_date(date: &str) -> Duration {
    ManualClock::at_date(date).unwrap().unix_time()
}

fn create_limiter_at(date: &str, limit: &str) -> (Limiter, ManualClock) {
    let clock = ManualClock::at_date(date).unwrap();
    (limiter_on(&clock, limit.parse().unwrap()), clock)
}

#[test]
fn windows_have_the_bounds_of_the_calendar() {
    #[rustfmt::skip]
    let cases = [
        (Hour, "Asia/Kolkata", "2027-01-08T10:00+05:30", "2027-01-08T11:00+05:30"),
        (Day, "UTC-8", "2027-01-08T08:00Z", "2027-01-09T08:00Z"),
        (Week, "UTC", "2026-12-28", "2027-01-04"),
        (Month, "Asia/Tokyo", "2028-02-01T00:00+09", "2028-03-01T00:00+09"),
        (Year, "Pacific/Auckland", "2024-01-01T00:00+13", "2025-01-01T00:00+13"),
        // Daylight saving starts and ends.
        (Day, "America/New_York", "2024-03-10T00:00-05", "2024-03-11T00:00-04"),
        (Day, "America/New_York", "2024-11-03T00:00-04", "2024-11-04T00:00-05"),
        (Hour, "America/New_York", "2024-11-03T01:00-04", "2024-11-03T01:00-05"),
        (Hour, "Australia/Lord_Howe", "2024-04-07T01:30+10:30", "2024-04-07T02:00+10:30"),
        // Midnight is skipped, repeated and crossed backwards, and a whole day is skipped.
        (Day, "America/Havana", "2024-03-10T01:00-04", "2024-03-11T00:00-04"),
        (Day, "America/Havana", "2024-11-03T00:00-04", "2024-11-04T00:00-05"),
        (Day, "America/St_Johns", "2010-11-07T00:00-02:30", "2010-11-08T00:00-03:30"),
        (Day, "Pacific/Apia", "2011-12-29T00:00-10", "2011-12-31T00:00+14"),
    ];
    for (unit, zone, start, end) in cases {
        let window = CalendarWindow::new(unit, zone).unwrap();
        let expected = parse_date(start)..parse_date(end);
        for time in [
            expected.start,
            expected.start + 10 * MINUTE,
            expected.end - NS,
        ] {
            assert_eq!(window.bounds_at(time), expected, "{window} at {time:?}");
        }
    }
    let week = CalendarWindow::from(Week);
    assert_eq!(week.bounds_at(DAY), Duration::ZERO..4 * DAY);
    assert_eq!(week.bounds_at(Duration::MAX).end, Duration::MAX);
}

#[test]
fn consecutive_windows_have_no_gap_or_overlap() {
    let mut rng = Rng::with_seed(1);
    for zone in [
        "Europe/London",
        "Australia/Lord_Howe",
        "America/St_Johns",
        "Pacific/Apia",
    ] {
        for (unit, count) in [
            (Hour, 9000),
            (Day, 3000),
            (Week, 500),
            (Month, 100),
            (Year, 50),
        ] {
            let window = CalendarWindow::new(unit, zone).unwrap();
            let mut start = window.bounds_at(parse_date("2010-06-01")).start;
            for _ in 0..count {
                let bounds = window.bounds_at(start);
                assert_eq!(bounds.start, start, "{window}");
                let inside = secs(rng.u64(start.as_secs()..bounds.end.as_secs()));
                assert_eq!(window.bounds_at(inside), bounds, "{window}");
                start = bounds.end;
            }
        }
    }
}

#[test]
fn the_boundary_clears_all_usage_including_an_overrun() {
    let (limiter, clock) =
        create_limiter_at("2027-01-31T23:00+09", "10/calendar month in Asia/Tokyo");
    limiter.charge(500);
    assert_eq!(retry(limiter.try_acquire(10)), Some(HOUR));
    clock.advance(HOUR - NS);
    assert_eq!(available(&limiter), 0);
    clock.advance(NS);
    take(&limiter, 10);
    assert_eq!(limiter.quota().more_in, Some(28 * DAY));
}

#[test]
fn waiters_are_served_at_successive_boundaries() {
    let (limiter, clock) = create_limiter_at("2027-01-31", "2/calendar month");
    take(&limiter, 2);
    let mut waiters = [2, 2].map(|permits| queue(limiter.acquire(permits)));
    assert_eq!(retry(limiter.try_acquire(1)), Some(60 * DAY));
    assert_eq!(grant_times(&clock, &mut waiters), [DAY, 29 * DAY]);
}

#[test]
fn a_forward_jump_serves_waiters_and_ends_refusals() {
    let (limiter, clock) = create_limiter_at("2027-01-08T12:00", "1/calendar day");
    let keyed = keyed_on(&clock, limiter.limit());
    take(&limiter, 1);
    keyed.try_consume(&1, 1).unwrap();
    assert_eq!(retry(limiter.try_acquire(1)), Some(12 * HOUR));
    let mut waiter = queue(keyed.acquire(&1, 1));
    clock.set_unix_time(parse_date("2027-01-08T23:00"));
    assert_eq!(retry(limiter.try_acquire(1)), Some(HOUR));
    assert_eq!(clock.until_next_timer(), Some(HOUR));
    clock.set_unix_time(parse_date("2027-01-09T07:00"));
    assert!(waiter.is_granted());
    take(&limiter, 1);
}

#[test]
fn a_forward_jump_frees_a_full_table() {
    let clock = ManualClock::at_date("2027-01-08").unwrap();
    let builder = Keyed::<u64>::builder(Limit::calendar(1, Month)).max_keys(1);
    let keyed = builder.clock(clock.clone()).build().unwrap();
    keyed.try_consume(&1, 1).unwrap();
    clock.set_unix_time(parse_date("2027-01-31"));
    assert_eq!(reason(keyed.try_consume(&2, 1)), Reason::TooManyKeys);
    clock.set_unix_time(parse_date("2027-02-01"));
    keyed.try_consume(&2, 1).unwrap();
}

#[test]
fn a_backward_step_does_not_repeat_a_window_for_an_evicted_key() {
    let clock = ManualClock::at_date("2027-01-08T23:00").unwrap();
    let builder = Keyed::<u64>::builder(Limit::calendar(1, Day)).max_keys(1);
    let keyed = builder.clock(clock.clone()).build().unwrap();
    keyed.try_consume(&1, 1).unwrap();
    assert_eq!(reason(keyed.try_consume(&2, 0)), Reason::TooManyKeys);
    clock.advance(2 * HOUR);
    keyed.try_consume(&2, 0).unwrap();
    assert!(keyed.is_empty());

    clock.set_unix_time(parse_date("2027-01-08T23:00"));
    keyed.try_consume(&1, 1).unwrap();
    assert_eq!(retry(keyed.try_consume(&1, 1)), Some(25 * HOUR));
    clock.advance(2 * HOUR);
    assert_eq!(reason(keyed.try_consume(&1, 1)), Reason::Exhausted);
}

#[test]
fn only_a_change_within_one_unit_and_zone_keeps_usage_above_the_limit() {
    for (other, expected) in [
        ("10/calendar day", 20),
        ("10/calendar day in Asia/Tokyo", 90),
        ("10/calendar week", 90),
        ("10/day", 90),
    ] {
        let (limiter, _) = create_limiter_at("2027-01-08T12:00", "100/calendar day");
        take(&limiter, 80);
        limiter.set_limit(other.parse().unwrap()).unwrap();
        assert_eq!(available(&limiter), 0);
        limiter.set_limit(Limit::calendar(100, Day)).unwrap();
        assert_eq!(available(&limiter), expected, "{other}");
        assert_eq!(limiter.quota().more_in, Some(12 * HOUR));
    }
}

#[test]
fn every_source_of_a_keys_limit_follows_the_wall_clock() {
    let clock = ManualClock::at_date("2027-01-08T12:00").unwrap();
    let create_limit = |zone| Limit::calendar_in(1, Day, zone).unwrap();
    let tier = Tier::Limit(create_limit("UTC+1"));
    let builder = Keyed::<u64>::builder(Limit::per_day(1)).clock(clock);
    let tier_of = move |key: &u64| {
        if *key == 1 {
            tier.clone()
        } else {
            Tier::Default
        }
    };
    let keyed = builder.tiers(tier_of).build().unwrap();
    keyed.set_limit(create_limit("UTC")).unwrap();
    keyed.set_key_limit(&2, create_limit("UTC+2")).unwrap();
    keyed.set_key_limit(&4, Limit::per_day(1)).unwrap();
    keyed
        .try_consume(&WithLimit::new(&3, &create_limit("UTC+3")), 1)
        .unwrap();
    for key in [0, 1, 2, 4] {
        keyed.try_consume(&key, 1).unwrap();
    }
    keyed.remove_key_limit(&4);
    let retry_times = [0, 1, 2, 3, 4].map(|key| retry(keyed.try_consume(&key, 1)));
    assert_eq!(
        retry_times,
        [12, 11, 10, 9, 12].map(|hours| Some(hours * HOUR))
    );
}

#[test]
fn starting_permits_apply_to_the_window_in_which_the_limiter_was_built() {
    let (keyed, clock) = keyed(Limit::calendar(5, Day).starting_with(1));
    let plan = Limit::calendar(50, Day).starting_with(0);
    let get_remaining = || {
        let planned = keyed.quota(&WithLimit::new(&1, &plan));
        (keyed.quota(&1).remaining, planned.remaining)
    };
    clock.advance(DAY - NS);
    assert_eq!(get_remaining(), (1, 0));
    clock.advance(NS);
    assert_eq!(get_remaining(), (5, 50));
}

#[test]
fn a_lockout_outlasts_the_boundary() {
    let (limiter, clock) = create_limiter_at("2027-01-08T23:00", "2/calendar day, lockout 3h");
    take(&limiter, 2);
    clock.advance(2 * HOUR);
    assert_eq!(retry(limiter.try_acquire(1)), Some(HOUR));
    clock.advance(HOUR);
    assert_eq!(available(&limiter), 2);
}

#[test]
fn the_system_clock_gives_the_real_boundary() {
    let before = SystemClock.unix_time();
    let limiter = Limiter::new(Limit::calendar(1, Year)).unwrap();
    take(&limiter, 1);
    let retry_after = limiter.quota().more_in.unwrap_or(YEAR);
    let after = SystemClock.unix_time();
    let end = CalendarWindow::from(Year).bounds_at(before).end;
    assert!(after >= end || (before + retry_after..=after + retry_after).contains(&end));
}

/// The model counts each key's permits in the window of the highest wall time so far.
#[test]
fn keys_match_a_model_under_random_charges_and_clock_jumps() {
    const LIMIT: u64 = 6;
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let (unit, length) = [(Hour, 3600), (Day, 86_400)][rng.usize(..2)];
        let east = rng.u64(..28) * 1800;
        let zone = format!("+{}:{:02}", east / 3600, east / 60 % 60);
        let mut wall_time = rng.u64(1 << 30..1 << 31);
        let clock = ManualClock::at_unix_time(secs(wall_time));
        let keyed = keyed_on(&clock, Limit::calendar_in(LIMIT, unit, &zone).unwrap());
        let (mut window, mut used) = ((wall_time + east) / length, [0; 4]);
        for _ in 0..300 {
            let step = rng.u64(..length / 2);
            match rng.u8(..12) {
                0 | 1 => clock.advance(secs(step)),
                2 => clock.set_unix_time(secs(wall_time + 4 * step)),
                3 => clock.set_unix_time(secs(wall_time - 4 * step)),
                _ => {}
            }
            wall_time = clock.unix_time().as_secs();
            if (wall_time + east) / length > window {
                (window, used) = ((wall_time + east) / length, [0; 4]);
            }
            let (key, permits) = (rng.usize(..4), rng.u64(1..=LIMIT));
            if rng.u8(..8) == 0 {
                keyed.charge(&(key as u64), permits).unwrap();
                used[key] += permits;
            } else if used[key] + permits <= LIMIT {
                keyed.try_consume(&(key as u64), permits).unwrap();
                used[key] += permits;
            } else {
                let expected = secs((window + 1) * length - east - wall_time);
                let result = keyed.try_consume(&(key as u64), permits);
                assert_eq!(retry(result), Some(expected), "seed {seed}");
            }
        }
    }
}

#[test]
fn calendar_text_parses_to_its_canonical_form() {
    for (text, expected) in [
        ("1000/calendar day", "1000/calendar day"),
        (
            "1,000 API calls per Calendar Day (UTC)",
            "1000/calendar day",
        ),
        ("1k a calendar-day in etc/utc", "1000/calendar day"),
        ("fixed window 5/calendar week", "5/calendar week"),
        ("5GB/calendar year", "5000000000/calendar year"),
        (
            "10k/calendar month in asia/tokyo",
            "10000/calendar month in Asia/Tokyo",
        ),
        (
            "5/calendar month, in Asia/Tokyo\n",
            "5/calendar month in Asia/Tokyo",
        ),
        (
            "5/calendar day America/New_York",
            "5/calendar day in America/New_York",
        ),
        (
            "5/calendar day in America/Port-au-Prince",
            "5/calendar day in America/Port-au-Prince",
        ),
        ("5/calendar day in Etc/GMT+5", "5/calendar day in Etc/GMT+5"),
        ("5/calendar hour in +0530", "5/calendar hour in UTC+05:30"),
        ("5/calendar day GMT-8", "5/calendar day in UTC-08:00"),
        (
            "5/calendar day in Europe/Oslo lockout 1h",
            "5/calendar day in Europe/Oslo, lockout 1h",
        ),
    ] {
        let limit: Limit = text.parse().unwrap();
        assert_eq!(limit.to_string(), expected);
        assert_eq!(expected.parse(), Ok(limit.clone()));
        assert_eq!(limiter(limit.clone()).0.limit(), limit);
        #[cfg(feature = "serde")]
        assert_eq!(serde_json::to_value(&limit).unwrap(), expected);
    }
}

#[test]
fn invalid_calendar_text_is_rejected_with_its_cause() {
    for (text, cause) in [
        ("5/calendar minute", "expected `hour`, `day`"),
        ("5/calendar 2 days", "expected `hour`, `day`"),
        ("5/calendar day in", "expected a time zone"),
        ("5/calendar day in Asia/Tokio", "\"Asia/Tokio\" is unknown"),
        ("5/calendar day in Etc/Unknown", "is unknown"),
        ("5/calendar day in EST", "ambiguous"),
        ("5/calendar day in UTC+25", "is unknown"),
        ("5/calendar day in UTC+5:3", "is unknown"),
        (
            "5/day in Asia/Tokyo",
            "only a calendar window has a time zone",
        ),
        ("5/day UTC", "only a calendar window has a time zone"),
        ("5/month", "`calendar month`"),
        ("0/calendar day", "more than zero"),
        ("rate 5/calendar day", "cannot have a calendar window"),
        ("5/calendar day, burst 2", "`burst` applies only"),
        ("5/calendar day, manual", "can be manual"),
        ("5/s, 100/calendar day", "two limits"),
    ] {
        let error = text.parse::<Limit>().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    for date in ["tomorrow", "1969-12-31", "2027-02-30"] {
        assert_eq!(ManualClock::at_date(date).unwrap_err().field(), "date");
    }
}
