//! What the state machine does differently under an adaptive limit.

use super::view::StateView;
use crate::adaptive::Outcome;

impl<W> StateView<'_, W> {
    /// Like [`release`](Self::release), and tells an adaptive limit how the work ended.
    pub fn release_with_outcome(&mut self, permits: u64, outcome: Outcome) {
        if !self.algorithm.is_adaptive() {
            return self.release(permits);
        }
        let now = self.now();
        (self.usage.controller_mut()).record_release(now, permits, outcome);
        self.assign_permits();
    }

    /// The capacity, or the current value of an adaptive limit.
    #[inline(always)]
    pub(super) fn current_limit(&self) -> u64 {
        if self.algorithm.is_adaptive() {
            self.usage.controller().limit()
        } else {
            self.algorithm.capacity()
        }
    }

    /// Whether the limit is adaptive and has no permit in use or held. It then grants one request
    /// of any size up to its maximum, which could otherwise wait for ever.
    #[inline(always)]
    pub(super) fn is_idle_adaptive(&self) -> bool {
        self.algorithm.is_adaptive()
            && self.extension.held == 0
            && self.usage.controller().in_use() == 0
    }
}
