#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod acquire;
mod chain;
mod check;
mod client;
mod connection;
mod counter;
mod dispatch;
mod error;
mod health;
mod hold;
mod id;
mod key;
mod lease;
mod limiter;
mod metrics;
mod outage;
mod queue;
mod request;
mod script;
mod stats;
#[cfg(feature = "http")]
mod store;
mod time;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use acquire::SharedAcquire;
pub use chain::{SameKeyChain, SharedChain};
pub use client::{Redis, RedisBuilder};
pub use error::Error;
pub use lease::SharedLease;
pub use limiter::{SharedLimiter, SharedLimiterBuilder};
pub use outage::Outage;
#[doc(hidden)]
pub use script::SCRIPT_SOURCE;
pub use stats::SharedStats;
#[cfg(feature = "http")]
pub use store::RedisStore;

/// One value for each link of a request. Most requests have one or two.
type Few<T> = smallvec::SmallVec<T, 2>;

/// No user's code runs under this crate's locks, so a poisoned one still holds sound data.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
