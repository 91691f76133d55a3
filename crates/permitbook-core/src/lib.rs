//! The state machine of [permitbook](https://docs.rs/permitbook), for programs without `std`.
//!
//! It has no lock, clock or waker. The caller passes the time in, and reads back the next deadline
//! and the waiters to wake. Programs that have `std` should use `permitbook`, which adds those.
//!
//! ```
//! use permitbook_core::{LimiterState, PermitRequest};
//!
//! let mut limiter = LimiterState::<()>::new(&"2/s".parse()?)?;
//! assert!(limiter.at(0).try_acquire(PermitRequest::take(2)).is_ok());
//! assert!(limiter.at(999_999_999).try_acquire(PermitRequest::take(1)).is_err());
//! assert!(limiter.at(1_000_000_000).try_acquire(PermitRequest::take(1)).is_ok());
//! # Ok::<(), permitbook_core::ConfigError>(())
//! ```

#![no_std]

extern crate alloc;

mod adaptive;
mod algorithm;
mod calendar;
mod dispatch;
mod error;
mod limit;
mod priority;
mod queue;
mod refusal;
mod state;
mod stats;
pub mod time;

pub use adaptive::{AdaptiveController, Outcome};
pub use algorithm::{Algorithm, AlgorithmState, CustomAlgorithm, SavedUsage};
pub use calendar::{CalendarUnit, CalendarWindow, WallClock, WallTime};
pub use dispatch::{Accounting, AnyAlgorithm, SavedProgress};
pub use error::{ConfigError, ConfigErrorKind};
pub use limit::{Limit, LimitKind, Lockout};
pub use priority::{Headroom, RequestClass, Tenant};
pub use queue::{Order, PriorityLevel, QueueConfig, WaiterId, Waitlist};
pub use refusal::{LimiterName, Reason, Refusal};
pub use state::{
    COMMIT_TIMEOUT, CacheBudget, CacheUsage, Extension, LimiterState, PermitRequest, SharedState,
    StateView, WaiterStatus, Woken,
};
pub use stats::{Quota, Stats};
pub use time::Nanos;
