//! Each kind of limit counted the slow and obvious way, one millisecond at a time.

use std::collections::VecDeque;

use fastrand::Rng;
use permitbook::Limit;

use crate::support::ms;

/// A limit's settings. Times are in milliseconds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Shape {
    pub kind: Kind,
    pub size: u64,
    /// What each period adds to a bucket or a rate.
    refill: u64,
    /// A period, a window or one segment.
    period: u64,
    manual: bool,
    /// The lengths of the first and of the longest lock-out.
    lockout: Option<(u64, u64)>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Concurrency,
    Bucket,
    Window,
    Rate,
    Sliding {
        segments: u32,
    },
    /// An exact log. Charges fall on whole milliseconds, so that is 100 segments of 1 ms.
    AtMost,
}

impl Shape {
    pub fn random(rng: &mut Rng) -> Self {
        let segments = rng.u32(1..12);
        let kinds = [
            Kind::Bucket,
            Kind::Window,
            Kind::Sliding { segments },
            Kind::Rate,
            Kind::AtMost,
            Kind::Concurrency,
        ];
        let choice = rng.usize(..kinds.len());
        let mut shape = Self {
            kind: kinds[choice],
            size: rng.u64(1..=12),
            refill: rng.u64(1..=7),
            period: match kinds[choice] {
                Kind::AtMost => 1,
                Kind::Sliding { .. } => rng.u64(1..=8),
                _ => rng.u64(1..=30),
            },
            manual: choice < 3 && rng.u8(..4) == 0,
            lockout: None,
        };
        if shape.is_timed() && rng.u8(..3) == 0 {
            let duration = rng.u64(1..=40);
            shape.lockout = Some((duration, duration + rng.u64(..=1) * rng.u64(..200)));
        }
        shape
    }

    /// A limit that may replace this one: as often as not, one that differs only in amounts.
    pub fn successor(self, rng: &mut Rng) -> Self {
        let other = Self::random(rng);
        if rng.bool() && self.is_concurrency() == other.is_concurrency() {
            return other;
        }
        let (size, refill) = (other.size, other.refill);
        Self {
            size,
            refill,
            lockout: other.lockout.filter(|_| self.is_timed()),
            ..self
        }
    }

    pub fn limit(self) -> Limit {
        let (size, period) = (self.size, ms(self.period));
        let limit = match self.kind {
            Kind::Concurrency => Limit::concurrency(size),
            Kind::Bucket => Limit::token_bucket(size, self.refill, period),
            Kind::Window => Limit::fixed_window(size, period),
            Kind::Rate => Limit::rate(self.refill, period, size),
            Kind::Sliding { segments } => Limit::sliding_window(size, period * segments, segments),
            Kind::AtMost => Limit::at_most(size, period * 100),
        };
        match self.lockout {
            Some((duration, max)) => limit.with_doubling_lockout(ms(duration), ms(max)),
            None if self.manual => limit.manual(),
            None => limit,
        }
    }

    pub fn is_concurrency(self) -> bool {
        self.kind == Kind::Concurrency
    }

    pub fn is_timed(self) -> bool {
        !self.manual && !self.is_concurrency()
    }

    /// A rate counts in parts of a permit, so that each millisecond adds a whole number of them.
    fn parts(self) -> u64 {
        if self.kind == Kind::Rate {
            self.period
        } else {
            1
        }
    }

    fn slots(self) -> usize {
        match self.kind {
            Kind::Sliding { segments } => segments as usize,
            Kind::AtMost => 100,
            _ => 1,
        }
    }
}

#[derive(Debug, Clone)]
pub struct Counter {
    pub shape: Shape,
    pub now: u64,
    /// What is in use, newest segment first. Only rolling counts have more than one.
    used: VecDeque<u64>,
    /// The highest limit that the current fixed window has had, all of which leaves with it.
    highest: u64,
    lockout_end: u64,
    level: u32,
}

impl Counter {
    pub fn new(shape: Shape, now: u64) -> Self {
        Self {
            shape,
            now,
            used: vec![0; shape.slots()].into(),
            highest: shape.size,
            lockout_end: 0,
            level: 0,
        }
    }

    fn used(&self) -> u64 {
        self.used.iter().sum::<u64>().div_ceil(self.shape.parts())
    }

    fn uncharged(&self) -> u64 {
        self.shape.size.saturating_sub(self.used())
    }

    pub fn is_locked_out(&self) -> bool {
        self.now < self.lockout_end
    }

    pub fn available(&self) -> u64 {
        if self.is_locked_out() {
            0
        } else {
            self.uncharged()
        }
    }

    pub fn charge(&mut self, permits: u64) {
        self.add_usage(permits);
        if let Some((duration, max)) = self.shape.lockout
            && permits > 0
            && self.uncharged() == 0
            && !self.is_locked_out()
        {
            let doubled = (0..self.level).fold(duration, |length, _| (2 * length).min(max));
            self.lockout_end = self.now + doubled;
            self.level += 1;
        }
    }

    /// Like `charge`, without starting a lock-out.
    pub fn add_usage(&mut self, permits: u64) {
        let overrun = permits.saturating_sub(self.uncharged());
        if self.shape.kind == Kind::Window && overrun > 0 {
            self.used[0] = self.used[0].max(self.highest) + overrun;
        } else {
            self.used[0] += permits * self.shape.parts();
        }
    }

    pub fn release(&mut self, permits: u64) {
        if self.shape.is_concurrency() {
            self.used[0] -= permits;
        }
    }

    pub fn tick(&mut self) {
        self.now += 1;
        self.expire_level();
        let at_boundary = self.now.is_multiple_of(self.shape.period);
        if self.shape.is_timed() && (at_boundary || self.shape.kind == Kind::Rate) {
            self.step();
        }
    }

    fn expire_level(&mut self) {
        if (self.shape.lockout).is_none_or(|(_, max)| self.now >= self.lockout_end + max) {
            (self.lockout_end, self.level) = (0, 0);
        }
    }

    pub fn replenish(&mut self) {
        if self.shape.manual {
            self.step();
        }
    }

    fn step(&mut self) {
        let returned = match self.shape.kind {
            Kind::Bucket | Kind::Rate => self.shape.refill,
            Kind::Window => std::mem::replace(&mut self.highest, self.shape.size),
            _ => {
                self.used.rotate_right(1);
                u64::MAX
            }
        };
        self.used[0] = self.used[0].saturating_sub(returned);
    }

    pub fn set_limit(&mut self, new: Shape) {
        let grid = |shape: Shape| {
            (
                shape.kind,
                shape.manual,
                shape.is_timed().then_some(shape.period),
            )
        };
        if grid(new) == grid(self.shape) {
            self.highest = self.highest.max(new.size);
            self.shape = new;
        } else {
            let used = self.used();
            *self = Self {
                lockout_end: self.lockout_end,
                level: self.level,
                ..Self::new(new, self.now)
            };
            self.add_usage(used.min(new.size));
        }
        self.expire_level();
    }

    pub fn reset(&mut self) {
        (self.lockout_end, self.level) = (0, 0);
        if !self.shape.is_concurrency() {
            self.used.iter_mut().for_each(|used| *used = 0);
        }
    }

    /// Milliseconds until `permits` could have been granted in all, each taken as it comes.
    pub fn wait_for(mut self, mut permits: u64) -> Option<u64> {
        let started = self.now;
        if !self.shape.is_timed() {
            return None;
        }
        if matches!(self.shape.kind, Kind::Bucket | Kind::Rate) {
            // These count the refills that are needed, as if none of them overflowed.
            self.add_usage(permits - 1);
            permits = 1;
        }
        while permits > self.uncharged() {
            permits -= self.uncharged();
            self.add_usage(self.uncharged());
            self.tick();
        }
        Some(self.now.max(self.lockout_end) - started)
    }
}
