//! The part of a chain's shape that does not depend on its keys and costs.

use crate::shard::Shard;

/// A set of the indices of links. Iterating yields them in increasing order.
#[derive(Clone, Copy, Default)]
pub(super) struct LinkSet(u16);

impl LinkSet {
    #[inline]
    pub(super) fn is_empty(self) -> bool {
        self.0 == 0
    }

    #[inline]
    pub(super) fn difference(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// Returns the set of the lowest index, which is empty if this is.
    #[inline]
    pub(super) fn first(self) -> Self {
        Self(self.0.isolate_lowest_one())
    }
}

impl Iterator for LinkSet {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        let index = self.0.lowest_one()?;
        self.0 &= self.0 - 1;
        Some(index as usize)
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Layout {
    keys: LinkSet,
    pub(super) limiters: LinkSet,
    /// The limiters that are charged when they are granted, which cannot be rolled back.
    pub(super) charges: LinkSet,
    /// The limiters cannot use their fast paths: one is listed twice, or the sets are incomplete.
    pub(super) needs_locks: bool,
    pub(super) has_telemetry: bool,
}

impl Layout {
    /// Adds a link on `shard`, after the links on the shards in `earlier`.
    #[inline(always)]
    pub(super) fn push<'s>(
        &mut self,
        mut earlier: impl ExactSizeIterator<Item = &'s Shard>,
        shard: &Shard,
        reserves: bool,
    ) {
        self.has_telemetry |= shard.telemetry.is_enabled();
        if earlier.len() >= u16::BITS as usize {
            // With several keys, every link is decided under its lock.
            self.keys = LinkSet(u16::MAX);
            self.needs_locks = true;
            return;
        }
        let link = 1 << earlier.len();
        if shard.has_keys() {
            self.keys.0 |= link;
            return;
        }
        self.limiters.0 |= link;
        if !reserves && !shard.fast_path.counts_leases {
            self.charges.0 |= link;
        }
        self.needs_locks |= earlier.any(|other| std::ptr::eq(other, shard));
    }

    /// Returns the index of the only keyed link, if there is exactly one.
    #[inline]
    pub(super) fn sole_key(mut self) -> Option<usize> {
        self.keys.next().filter(|_| self.keys.is_empty())
    }

    #[inline]
    pub(super) fn has_several_keys(self) -> bool {
        !self.keys.difference(self.keys.first()).is_empty()
    }
}
