//! One representation for the usage under any algorithm, so that every key has the same layout.

use alloc::boxed::Box;
use core::any::Any;
use core::fmt;

use super::history::History;
use super::lockout::LockoutState;
use crate::adaptive::AdaptiveController;
use crate::time::Nanos;

/// The usage of one limiter or key, in three words. Only the
/// [`AnyAlgorithm`](crate::AnyAlgorithm) that created it can interpret it.
#[derive(Clone, Default)]
pub struct AlgorithmState {
    /// The permits in use. GCRA stores the high half of its timestamp here.
    pub(super) used: u64,
    /// When `used` next changes; each algorithm documents the exact meaning.
    pub(super) timestamp: Nanos,
    heap: Option<Box<HeapState>>,
}

/// The part of a state that does not fit in two words.
enum HeapState {
    History(History),
    Custom(Box<dyn CustomState>),
    Adaptive(Box<AdaptiveController>),
    /// The base limit's state. The outer one has the lock-out's level in `used`, and its end in
    /// `timestamp`.
    Lockout(AlgorithmState),
}

trait CustomState: Any + Send {
    fn clone_boxed(&self) -> Box<dyn CustomState>;
}

impl<S: Clone + Send + 'static> CustomState for S {
    fn clone_boxed(&self) -> Box<dyn CustomState> {
        Box::new(self.clone())
    }
}

impl Clone for HeapState {
    fn clone(&self) -> Self {
        match self {
            Self::History(history) => Self::History(history.clone()),
            Self::Custom(state) => Self::Custom((**state).clone_boxed()),
            Self::Adaptive(controller) => Self::Adaptive(controller.clone()),
            Self::Lockout(base) => Self::Lockout(base.clone()),
        }
    }
}

const FOREIGN_STATE: &str = "a state is only passed to the algorithm that created it";

impl AlgorithmState {
    #[inline]
    pub(super) fn with_timestamp(timestamp: Nanos) -> Self {
        Self {
            timestamp,
            ..Self::default()
        }
    }

    /// Whether the two are equal. States with a history or a custom state are never known to be.
    pub(crate) fn is_known_equal(&self, other: &Self) -> bool {
        (self.used, self.timestamp) == (other.used, other.timestamp)
            && self.heap.is_none()
            && other.heap.is_none()
    }

    pub(super) fn from_custom(state: impl Clone + Send + 'static) -> Self {
        Self {
            heap: Some(Box::new(HeapState::Custom(Box::new(state)))),
            ..Self::default()
        }
    }

    pub(super) fn custom<S: 'static>(&self) -> &S {
        let Some(HeapState::Custom(state)) = self.heap.as_deref() else {
            unreachable!("{FOREIGN_STATE}");
        };
        (&**state as &dyn Any).downcast_ref().expect(FOREIGN_STATE)
    }

    pub(super) fn custom_mut<S: 'static>(&mut self) -> &mut S {
        let Some(HeapState::Custom(state)) = self.heap.as_deref_mut() else {
            unreachable!("{FOREIGN_STATE}");
        };
        let state: &mut dyn Any = &mut **state;
        state.downcast_mut().expect(FOREIGN_STATE)
    }

    #[inline]
    pub(super) fn history(&self) -> Option<&History> {
        match self.heap.as_deref()? {
            HeapState::History(history) => Some(history),
            _ => None,
        }
    }

    /// Returns the history, after allocating an empty one if there is none.
    pub(super) fn history_mut(&mut self) -> &mut History {
        let allocate = || Box::new(HeapState::History(History::new()));
        match &mut **self.heap.get_or_insert_with(allocate) {
            HeapState::History(history) => history,
            _ => unreachable!("{FOREIGN_STATE}"),
        }
    }
}

/// The state of an adaptive limit.
impl AlgorithmState {
    pub(super) fn from_controller(controller: AdaptiveController) -> Self {
        Self {
            heap: Some(Box::new(HeapState::Adaptive(Box::new(controller)))),
            ..Self::default()
        }
    }

    #[inline]
    pub(crate) fn controller(&self) -> &AdaptiveController {
        match self.heap.as_deref() {
            Some(HeapState::Adaptive(controller)) => controller,
            _ => unreachable!("{FOREIGN_STATE}"),
        }
    }

    #[inline]
    pub(crate) fn controller_mut(&mut self) -> &mut AdaptiveController {
        match self.heap.as_deref_mut() {
            Some(HeapState::Adaptive(controller)) => controller,
            _ => unreachable!("{FOREIGN_STATE}"),
        }
    }
}

/// The state of a limit with a lock-out.
impl AlgorithmState {
    pub(crate) fn lockout(&self) -> Option<LockoutState> {
        matches!(self.heap.as_deref()?, HeapState::Lockout(_)).then_some(LockoutState {
            ends_at: self.timestamp,
            level: self.used,
        })
    }

    pub(crate) fn set_lockout(&mut self, lockout: Option<LockoutState>) {
        let Some(LockoutState { ends_at, level }) = lockout else {
            if let Some(HeapState::Lockout(base)) = self.heap.as_deref_mut() {
                *self = core::mem::take(base);
            }
            return;
        };
        if self.lockout().is_none() {
            self.heap = Some(Box::new(HeapState::Lockout(core::mem::take(self))));
        }
        self.timestamp = ends_at;
        self.used = level;
    }

    /// Returns the state without its lock-out.
    pub(crate) fn base(&self) -> &Self {
        match self.heap.as_deref() {
            Some(HeapState::Lockout(base)) => base,
            _ => self,
        }
    }

    pub(crate) fn base_mut(&mut self) -> &mut Self {
        if self.lockout().is_none() {
            return self;
        }
        match self.heap.as_deref_mut() {
            Some(HeapState::Lockout(base)) => base,
            _ => unreachable!("the state has a lock-out"),
        }
    }
}

impl fmt::Debug for AlgorithmState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AlgorithmState").finish_non_exhaustive()
    }
}
