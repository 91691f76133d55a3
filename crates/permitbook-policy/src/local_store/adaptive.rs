//! The grant of a request that has a claim on an adaptive limit.

use permitbook::{ChainLease, Outcome};

use crate::store::{Held, PerRule};

pub(super) struct AdaptiveLease {
    pub(super) lease: ChainLease<'static>,
    /// The indices of the adaptive claims that have not been reported.
    pub(super) claims: PerRule<usize>,
}

impl Held for AdaptiveLease {
    fn settle(&mut self, claim: usize, actual: u64) {
        Held::settle(&mut self.lease, claim, actual);
    }

    fn report(&mut self, outcome: Outcome) {
        while let Some(claim) = self.claims.pop() {
            self.lease.report_at(claim, outcome);
        }
    }
}
