//! Rate and concurrency limits with a fair, cancellable wait queue, for threads and any async
//! runtime.
//!
//! ```
//! use std::time::Duration;
//! use permitbook::{Limit, Limiter};
//!
//! let limiter = Limiter::new(Limit::at_most(100, Duration::from_secs(60)))?;
//!
//! // Proceed now, or learn when to retry.
//! match limiter.try_acquire(1) {
//!     Ok(_lease) => println!("go"),
//!     Err(refusal) => println!("retry after {:?}", refusal.retry_after()),
//! }
//!
//! // Or wait in the queue. In async code, `.await` it instead.
//! let _lease = limiter.acquire(1).timeout(Duration::from_secs(5)).wait()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | say what is allowed, in code or as text such as `100/min` | [`Limit`] |
//! | enforce one limit | [`Limiter`] |
//! | enforce it for each user, host or other key | [`Keyed`] |
//! | take from several limits, all or nothing | [`Chain`], [`PreparedChain`] |
//! | take from whichever is ready first | [`first_of`] |
//! | pay a cost that is known only afterwards | [`Reservation`] |
//! | serve some requests first, or share permits fairly | [`Acquire::priority`], [`Acquire::tenant`] |
//! | pace bytes or a stream | [`io`] |
//! | give each request's key the limit of its plan | [`WithLimit`] |
//! | test without sleeping | [`ManualClock`] |
//! | count in a way of your own | [`Algorithm`] |
//!
//! # Features
//!
//! None is on by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `calendar` | [calendar limits](Limit::calendar), such as `10k/calendar month in Asia/Tokyo` |
//! | `persist` | snapshots, and a builder's `persist(path)`, which keeps usage across restarts |
//! | `tokio` | `TokioClock`, throttled tokio readers and writers, and tokio-util's `CancellationToken` |
//! | `stream` | a throttled `Stream` |
//! | `serde` | a [`Limit`] as text in configuration files |
//! | `metrics`, `tracing` | reports of grants, refusals, queue depth and waits |

extern crate alloc;

mod acquire;
mod cancel;
mod chain;
mod clock;
mod config;
mod fast_path;
mod handle;
pub mod io;
mod keyed;
mod lease;
mod limiter;
mod reservation;
mod shard;
#[cfg(feature = "persist")]
mod snapshot;
mod sync;
mod telemetry;

pub use acquire::{Acquire, Consumed, FirstOf, Grant, first_of};
pub use cancel::{CancelToken, Cancellation};
pub use chain::{
    Chain, ChainLease, NotReserved, PreparedChain, PreparedChainBuilder, PreparedLink,
};
#[cfg(feature = "tokio")]
pub use clock::TokioClock;
pub use clock::{Clock, LimiterClock, ManualClock, SystemClock, Timer};
pub use handle::Link;
pub use keyed::{AsKey, Key, Keyed, KeyedBuilder, Tier, UsageCopy, WithLimit};
pub use lease::Lease;
pub use limiter::{Limiter, LimiterBuilder};
pub use permitbook_core::{
    Algorithm, CalendarUnit, CalendarWindow, ConfigError, ConfigErrorKind, CustomAlgorithm,
    Headroom, Limit, LimitKind, Lockout, Nanos, Order, Outcome, Quota, Reason, Refusal, Stats,
    Tenant,
};
pub use reservation::Reservation;
#[cfg(feature = "persist")]
pub use snapshot::{
    Autosave, PersistOptions, Persistent, Snapshot, SnapshotError, SnapshotErrorKind, SnapshotSet,
    StateFile,
};

/// For crates that keep their counts elsewhere, and whose requests should behave and report as
/// local ones do. The wait queue for them is `permitbook_core::Waitlist`.
pub mod remote {
    pub use crate::acquire::AcquireOptions;
    pub use crate::telemetry::Telemetry;
}
