//! The state machine that makes every decision.
//!
//! A limiter's state has four parts: an [`AnyAlgorithm`], its [`AlgorithmState`], an [`Extension`]
//! and a [`SharedState`]. [`LimiterState`] owns one of each. A table of keys stores them
//! separately, so that an idle key costs only its `AlgorithmState`. Either way, every operation is
//! a method of [`StateView`], which borrows the four.

mod adaptive;
mod cache;
mod parts;
mod reconfiguration;
mod view;
mod waiters;

use core::fmt;

pub use self::cache::{CacheBudget, CacheUsage};
pub use self::parts::{Extension, PermitRequest, SharedState, Woken};
pub use self::view::{COMMIT_TIMEOUT, StateView, WaiterStatus};
use crate::algorithm::AlgorithmState;
use crate::dispatch::AnyAlgorithm;
use crate::error::ConfigError;
use crate::limit::Limit;
use crate::time::Nanos;

/// One limit with its usage, holds, pause and wait queue.
///
/// `W` identifies a waiter to its owner, such as a `Waker` or a task number. The state only stores
/// it, and returns it from [`SharedState::take_woken`].
#[repr(C)]
pub struct LimiterState<W> {
    /// The time, the counters and the queue's configuration. Keys can share it with this limiter.
    pub shared: SharedState<W>,
    algorithm: AnyAlgorithm,
    usage: AlgorithmState,
    extension: Extension<W>,
}

impl<W> LimiterState<W> {
    /// Creates the state at time 0, with an unbounded, oldest-first queue.
    ///
    /// # Errors
    /// As for [`Limit::check`].
    pub fn new(limit: &Limit) -> Result<Self, ConfigError> {
        AnyAlgorithm::new(limit).map(Self::with_algorithm)
    }

    /// Like [`new`](Self::new), for a limit that has been validated.
    pub fn with_algorithm(algorithm: AnyAlgorithm) -> Self {
        let mut usage = algorithm.create_initial_state();
        algorithm.preallocate(&mut usage);
        Self {
            shared: SharedState::default(),
            algorithm,
            usage,
            extension: Extension::default(),
        }
    }

    /// Advances the state to `now`, and returns it for further operations.
    #[inline]
    pub fn at(&mut self, now: Nanos) -> StateView<'_, W> {
        let mut view = self.view();
        view.advance(now);
        view
    }

    /// Returns the state without advancing it.
    #[inline]
    pub fn view(&mut self) -> StateView<'_, W> {
        StateView::new(
            &self.algorithm,
            &mut self.usage,
            &mut self.extension,
            &mut self.shared,
        )
    }

    /// The current limit.
    #[inline]
    pub fn algorithm(&self) -> &AnyAlgorithm {
        &self.algorithm
    }

    /// Replaces the limit at `now`, keeping the usage and the queue. Returns the previous one.
    ///
    /// # Errors
    /// As for [`AnyAlgorithm::migrate_config`]. Nothing changes then.
    pub fn set_algorithm(
        &mut self,
        now: Nanos,
        new: AnyAlgorithm,
    ) -> Result<AnyAlgorithm, ConfigError> {
        let now = self.at(now).now();
        let new = new.migrate_config(&self.algorithm, now)?;
        self.view().migrate_to(&new);
        Ok(core::mem::replace(&mut self.algorithm, new))
    }

    /// Replaces the limit and the usage of a state that has granted nothing, with the results of
    /// [`AnyAlgorithm::restore_usage`]. The state's next time must not be before the saved one.
    pub fn restore(&mut self, algorithm: AnyAlgorithm, usage: AlgorithmState) {
        self.algorithm = algorithm;
        self.usage = usage;
    }

    /// Moves a manual limit forward by one period or segment. Returns false for any other limit.
    pub fn replenish(&mut self) -> bool {
        self.algorithm.replenish(1);
        self.at(0).algorithm().is_manual()
    }
}

impl<W> fmt::Debug for LimiterState<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LimiterState")
            .field("limit", &self.algorithm.to_limit())
            .finish_non_exhaustive()
    }
}
