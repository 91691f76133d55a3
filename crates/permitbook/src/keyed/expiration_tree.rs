//! A lower bound on when keys expire, for each block of slots, with the minimum found in O(log n).
//!
//! A charge only postpones a key's expiration, so it leaves the bound valid and need not update it.
//! A sweep scans the block with the lowest bound, and stores that block's actual minimum.

use std::ops::Range;

use permitbook_core::time::{NEVER, Nanos};

/// A sweep scans this many slots to find one expired key. The tree costs 16 bytes for each block.
const BLOCK_SIZE: usize = 32;

/// A complete binary tree in an array. Node 1 is the root, node `i` is the minimum of nodes `2i`
/// and `2i + 1`, and the second half of the array is the blocks.
pub(super) struct ExpirationTree {
    nodes: Vec<Nanos>,
}

impl ExpirationTree {
    /// Creates a tree in which the first `slot_count` slots may all have expired.
    pub(super) fn new(slot_count: usize) -> Self {
        Self::from_bounds(std::iter::repeat_n(0, slot_count.div_ceil(BLOCK_SIZE)), 0)
    }

    fn from_bounds(bounds: impl ExactSizeIterator<Item = Nanos>, min_block_count: usize) -> Self {
        let block_count = bounds.len().max(min_block_count).next_power_of_two();
        let mut nodes = vec![NEVER; 2 * block_count];
        for (node, bound) in nodes[block_count..].iter_mut().zip(bounds) {
            *node = bound;
        }
        for index in (1..block_count).rev() {
            nodes[index] = nodes[2 * index].min(nodes[2 * index + 1]);
        }
        Self { nodes }
    }

    #[inline]
    pub(super) fn min(&self) -> Nanos {
        self.nodes[1]
    }

    /// Records that the key in `slot` expires at `time`.
    #[inline]
    pub(super) fn insert(&mut self, slot: usize, time: Nanos) {
        let block = slot / BLOCK_SIZE;
        if block >= self.block_count() {
            let bounds = self.nodes[self.block_count()..].iter().copied();
            *self = Self::from_bounds(bounds, block + 1);
        }
        let mut index = self.block_count() + block;
        while index > 0 && time < self.nodes[index] {
            self.nodes[index] = time;
            index /= 2;
        }
    }

    /// Returns the slots of the block with the lowest bound.
    pub(super) fn find_min_block(&self) -> Range<usize> {
        let mut index = 1;
        while index < self.block_count() {
            index = 2 * index + usize::from(self.nodes[2 * index] != self.nodes[index]);
        }
        let start = (index - self.block_count()) * BLOCK_SIZE;
        start..start + BLOCK_SIZE
    }

    /// Replaces the bound of the block that contains `slot`.
    pub(super) fn set_block_bound(&mut self, slot: usize, time: Nanos) {
        let mut index = self.block_count() + slot / BLOCK_SIZE;
        self.nodes[index] = time;
        while index > 1 {
            index /= 2;
            self.nodes[index] = self.nodes[2 * index].min(self.nodes[2 * index + 1]);
        }
    }

    #[inline]
    fn block_count(&self) -> usize {
        self.nodes.len() / 2
    }
}
