//! Finds time zones, and the boundaries of their windows. Times are whole Unix seconds.

use alloc::format;
use alloc::string::String;
use core::hash::{Hash, Hasher};

use jiff::civil::{Date, Time};
use jiff::tz::{Offset, TimeZone, TimeZoneTransition};
use jiff::{Span, Timestamp};

use super::CalendarUnit;

const SECONDS_PER_HOUR: i64 = 3600;

const UTC_NAMES: [&str; 5] = ["UTC", "GMT", "Z", "Etc/UTC", "Etc/GMT"];

/// The database has these as zones without daylight saving, which is rarely what is meant.
const AMBIGUOUS_NAMES: [&str; 2] = ["EST", "MST"];

/// Two zones are equal if their names are.
pub(super) struct Zone {
    name: String,
    rules: TimeZone,
}

impl Zone {
    pub(super) fn utc() -> Self {
        Self::from_offset(Offset::UTC)
    }

    pub(super) fn find(name: &str) -> Result<Self, String> {
        let is_in = |names: &[&str]| names.iter().any(|other| name.eq_ignore_ascii_case(other));
        if is_in(&UTC_NAMES) {
            return Ok(Self::utc());
        }
        if let Some(offset) = parse_offset(name) {
            return Ok(Self::from_offset(offset));
        }
        if !is_in(&AMBIGUOUS_NAMES)
            && let Ok(rules) = TimeZone::get(name)
            && let Some(name) = rules.iana_name().map(String::from)
        {
            return Ok(Self { name, rules });
        }
        Err(format!(
            "the time zone {name:?} is unknown or ambiguous: write an IANA name such as \
             `America/New_York`, or a fixed offset such as `UTC-05:00`"
        ))
    }

    fn from_offset(offset: Offset) -> Self {
        let sign = if offset.is_negative() { '-' } else { '+' };
        let name = match offset.seconds().abs() / 60 {
            0 => "UTC".into(),
            minutes => format!("UTC{sign}{:02}:{:02}", minutes / 60, minutes % 60),
        };
        let rules = TimeZone::fixed(offset);
        Self { name, rules }
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    /// Returns the start of the window that is `count` windows after the one at `second`, or `None`
    /// if that is out of range.
    pub(super) fn find_boundary(&self, unit: CalendarUnit, second: i64, count: i64) -> Option<i64> {
        let date = (self.rules.to_datetime(Timestamp::from_second(second).ok()?)).date();
        let (first_day, days, months) = match unit {
            CalendarUnit::Hour => return self.find_hour_boundary(second, count),
            CalendarUnit::Day => (date, 1, 0),
            CalendarUnit::Week => {
                let days_since_monday = date.weekday().to_monday_zero_offset();
                (add_to_date(date, -i64::from(days_since_monday), 0)?, 7, 0)
            }
            CalendarUnit::Month => (date.first_of_month(), 0, 1),
            CalendarUnit::Year => (date.first_of_year(), 0, 12),
        };
        let compute_start = |index: i64| {
            let day = add_to_date(
                first_day,
                index.checked_mul(days)?,
                index.checked_mul(months)?,
            )?;
            let start = self.rules.to_timestamp(day.to_datetime(Time::midnight()));
            Some(start.ok()?.as_second())
        };
        // A transition across midnight can put `second` outside the window of its own date.
        let index = if second < compute_start(0)? {
            -1
        } else {
            i64::from(compute_start(1).is_some_and(|end| end <= second))
        };
        compute_start(count.checked_add(index)?)
    }

    /// A transition by part of an hour is a boundary too. Later windows are taken to last an hour.
    fn find_hour_boundary(&self, second: i64, count: i64) -> Option<i64> {
        let timestamp = Timestamp::from_second(second).ok()?;
        let offset = i64::from(self.rules.to_offset(timestamp).seconds());
        let full_hour = second - (second + offset).rem_euclid(SECONDS_PER_HOUR);
        let to_second = |transition: TimeZoneTransition<'_>| transition.timestamp().as_second();
        if count == 0 {
            let next_second = Timestamp::from_second(second + 1).ok()?;
            let transition = self.rules.preceding(next_second).next().map(to_second);
            return Some(full_hour.max(transition.unwrap_or(i64::MIN)));
        }
        let transition = self.rules.following(timestamp).next().map(to_second);
        let end = (full_hour + SECONDS_PER_HOUR).min(transition.unwrap_or(i64::MAX));
        end.checked_add((count - 1).checked_mul(SECONDS_PER_HOUR)?)
    }
}

fn add_to_date(date: Date, days: i64, months: i64) -> Option<Date> {
    let span = Span::new().try_days(days).ok()?.try_months(months).ok()?;
    date.checked_add(span).ok()
}

/// Parses `+9`, `-0800` or `+05:30`, with an optional `UTC` or `GMT` before it. East is positive.
fn parse_offset(text: &str) -> Option<Offset> {
    let (prefix, signed) = text.split_at(text.find(['+', '-'])?);
    let is_prefix = |name: &&str| prefix.eq_ignore_ascii_case(name);
    ["", "UTC", "GMT"].into_iter().find(is_prefix)?;
    let (sign, digits) = signed.split_at(1);
    let (hours, minutes) = match digits.split_once(':') {
        Some(parts) => parts,
        None if digits.len() == 4 => digits.split_at_checked(2)?,
        None => (digits, "00"),
    };
    let parse = |part: &str, max: u8| {
        let number = part.parse::<u8>().ok().filter(|number| *number <= max);
        number.filter(|_| !part.starts_with('+')).map(i32::from)
    };
    let seconds =
        parse(hours, 14)? * 3600 + parse(minutes, 59).filter(|_| minutes.len() == 2)? * 60;
    Offset::from_seconds(if sign == "-" { -seconds } else { seconds }).ok()
}

impl PartialEq for Zone {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Zone {}

impl Hash for Zone {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}
