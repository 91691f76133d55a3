//! The result of a request that is not granted: why, and when to retry.

use core::array;
use core::cmp::Reverse;
use core::error::Error;
use core::fmt;
use core::num::NonZeroU64;
use core::time::Duration;

use crate::time::{Nanos, to_nanos};

/// Why a request was refused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// The permits are not free now, or a waiter comes first.
    Exhausted,
    /// The request would have to wait, and the queue has no capacity for it.
    QueueFull,
    /// The request exceeds the limit's capacity, less any headroom that it may not use.
    TooLarge,
    /// The queue was full, and this request was removed for a newer one, for a higher priority, or
    /// for a tenant with fewer permits queued.
    Evicted,
    /// The request's cancel token fired.
    Abandoned,
    /// The request's timeout passed, or could never have been met.
    TimedOut,
    /// The limiter is paused.
    Paused,
    /// The limiter is closed.
    Closed,
    /// The key is new, and the table of keys is full.
    TooManyKeys,
    /// The key's tier has an invalid limit. [`Limit::check`](crate::Limit::check) names the cause.
    InvalidTier,
    /// The store behind a shared limit did not answer, or the limiter's clock cannot set a timer.
    Unavailable,
    /// This kind of limit cannot be applied to the operation.
    Unsupported,
}

impl Reason {
    /// Every reason, indexed by `reason as usize`.
    pub const ALL: &[Self] = &[
        Self::Exhausted,
        Self::QueueFull,
        Self::TooLarge,
        Self::Evicted,
        Self::Abandoned,
        Self::TimedOut,
        Self::Paused,
        Self::Closed,
        Self::TooManyKeys,
        Self::InvalidTier,
        Self::Unavailable,
        Self::Unsupported,
    ];

    /// A stable `snake_case` name, for logs and metric labels.
    pub fn as_str(self) -> &'static str {
        self.label_and_message().0
    }

    fn label_and_message(self) -> (&'static str, &'static str) {
        match self {
            Self::Exhausted => ("exhausted", "not enough permits are free"),
            Self::QueueFull => ("queue_full", "the wait queue is full"),
            Self::TooLarge => ("too_large", "the request is larger than the whole limit"),
            Self::Evicted => ("evicted", "it was evicted from the full wait queue"),
            Self::Abandoned => ("abandoned", "the request was cancelled"),
            Self::TimedOut => ("timed_out", "no permits within the timeout"),
            Self::Paused => ("paused", "the limiter is paused"),
            Self::Closed => ("closed", "the limiter is closed"),
            Self::TooManyKeys => ("too_many_keys", "the limiter has no room for another key"),
            Self::InvalidTier => ("invalid_tier", "the key's tier has an invalid limit"),
            Self::Unavailable => ("unavailable", "the limit's store or timer is unavailable"),
            Self::Unsupported => ("unsupported", "this kind of limit cannot be applied here"),
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.label_and_message().1)
    }
}

/// A limiter's name, stored inline so that a [`Refusal`] is `Copy` and allocates nothing.
#[derive(Clone, Copy, Default)]
pub struct LimiterName([u64; 3]);

impl LimiterName {
    const MAX_BYTES: usize = 24;

    /// Copies `name`. If it is longer than 24 bytes, its end is replaced by `…`.
    pub fn new(name: &str) -> Self {
        let (prefix, suffix) = if name.len() > Self::MAX_BYTES {
            let end = name.floor_char_boundary(Self::MAX_BYTES - "…".len());
            (&name[..end], "…")
        } else {
            (name, "")
        };
        let mut bytes = prefix.bytes().chain(suffix.bytes());
        let next_word = |_| u64::from_le_bytes(array::from_fn(|_| bytes.next().unwrap_or(0)));
        Self(array::from_fn(next_word))
    }
}

impl fmt::Debug for LimiterName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = self.0.map(u64::to_le_bytes);
        let padded = str::from_utf8(bytes.as_flattened()).map_err(|_| fmt::Error)?;
        padded.trim_end_matches('\0').fmt(f)
    }
}

/// A request that was not granted. It consumed no permits.
///
/// Two refusals are equal if their reason, retry time and link are. The limiter's name and the
/// sizes only describe the request.
#[derive(Clone, Copy)]
pub struct Refusal {
    /// The reason's number plus one in the low byte, and above it the link's index plus one. With
    /// only whole words as fields, a refusal is built and moved in registers.
    cause: NonZeroU64,
    retry_after: Option<NonZeroU64>,
    requested: u64,
    /// `None` if the sizes are unknown.
    capacity: Option<NonZeroU64>,
    limiter_name: LimiterName,
}

impl Refusal {
    /// Creates a refusal, for crates that build on this one. A zero retry time becomes 1 ns.
    #[inline]
    pub fn new(reason: Reason, retry_after: Option<Duration>) -> Self {
        Self::from_nanos(reason, retry_after.map(to_nanos))
    }

    /// Like [`new`](Self::new), with the retry time in nanoseconds.
    #[inline]
    pub fn from_nanos(reason: Reason, retry_after: Option<Nanos>) -> Self {
        Self {
            retry_after: retry_after.and_then(|nanos| NonZeroU64::new(nanos.max(1))),
            requested: 0,
            capacity: None,
            cause: NonZeroU64::MIN.saturating_add(reason as u64),
            limiter_name: LimiterName::default(),
        }
    }

    /// Returns the same refusal, naming the link at `index` of a chain.
    #[must_use]
    #[inline]
    pub fn at_link(self, index: usize) -> Self {
        let link = (index as u64).wrapping_add(1) << u8::BITS;
        let cause = Self::from(self.reason()).cause | link;
        Self { cause, ..self }
    }

    /// Returns the same refusal, with the permits `requested` and the limit's `capacity`.
    #[must_use]
    #[inline]
    pub fn with_sizes(self, requested: u64, capacity: u64) -> Self {
        Self {
            requested,
            capacity: NonZeroU64::new(capacity),
            ..self
        }
    }

    /// Returns the same refusal, naming the limiter that gave it.
    #[must_use]
    #[inline]
    pub fn with_limiter_name(self, limiter_name: LimiterName) -> Self {
        Self {
            limiter_name,
            ..self
        }
    }

    /// Why the request was refused.
    #[inline]
    pub fn reason(&self) -> Reason {
        Reason::ALL[usize::from(self.cause.get() as u8 - 1)]
    }

    /// The time until the same request would be granted, where time alone decides that.
    ///
    /// It counts the waiters who come first, assumes that open reservations are charged in full,
    /// and is never zero. Concurrency and manual limits cannot know it, and give `None`.
    #[inline]
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after_nanos().map(Duration::from_nanos)
    }

    /// [`retry_after`](Self::retry_after) in nanoseconds.
    #[inline]
    pub fn retry_after_nanos(&self) -> Option<Nanos> {
        self.retry_after.map(NonZeroU64::get)
    }

    /// The index of the link of a chain that refused, counting from 0 in the order listed.
    #[inline]
    pub fn link(&self) -> Option<usize> {
        ((self.cause.get() >> u8::BITS) as usize).checked_sub(1)
    }

    /// The number of permits requested, if the limiter recorded it.
    #[inline]
    pub fn requested(&self) -> Option<u64> {
        self.capacity.map(|_| self.requested)
    }

    /// The capacity of the limit that refused, if the limiter recorded it.
    #[inline]
    pub fn capacity(&self) -> Option<u64> {
        self.capacity.map(NonZeroU64::get)
    }

    /// Whether a chain reports this refusal rather than `other`: the more permanent one, then the
    /// one with the longer retry time, then the one whose link is listed first.
    pub fn has_priority_over(&self, other: &Self) -> bool {
        let priority = |refusal: &Self| {
            let permanence = match refusal.reason() {
                Reason::Abandoned => 5,
                Reason::Closed => 4,
                Reason::TooLarge | Reason::InvalidTier | Reason::Unsupported => 3,
                Reason::TooManyKeys => 2,
                Reason::TimedOut => 1,
                _ => 0,
            };
            (permanence, refusal.retry_after, Reverse(refusal.link()))
        };
        priority(self) > priority(other)
    }
}

impl From<Reason> for Refusal {
    #[inline]
    fn from(reason: Reason) -> Self {
        Self::from_nanos(reason, None)
    }
}

impl PartialEq for Refusal {
    fn eq(&self, other: &Self) -> bool {
        self.cause == other.cause && self.retry_after == other.retry_after
    }
}

impl Eq for Refusal {}

impl fmt::Debug for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Refusal")
            .field("reason", &self.reason())
            .field("retry_after", &self.retry_after())
            .field("link", &self.link())
            .field("limiter", &self.limiter_name)
            .field("requested", &self.requested())
            .field("capacity", &self.capacity())
            .finish()
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.limiter_name.0[0] != 0 {
            write!(f, "limiter {:?}: ", self.limiter_name)?;
        }
        write!(f, "{}", self.reason())?;
        if let Some(link) = self.link() {
            write!(f, " (link {link})")?;
        }
        if let Some(capacity) = self.capacity {
            write!(f, "; requested {}, capacity {capacity}", self.requested)?;
        }
        if let Some(retry_after) = self.retry_after() {
            write!(f, "; retry after {retry_after:?}")?;
        }
        Ok(())
    }
}

impl Error for Refusal {}
