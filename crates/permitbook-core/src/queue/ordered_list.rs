//! A set of small indices that is sorted by a key for each, with O(1) removal of any of them.
//!
//! Entries nearly always arrive in order of their keys, and are then appended to a doubly linked
//! list in O(1). An entry whose key is smaller than the last one's goes into a B-tree instead, in
//! O(log n). The smallest entry is the smaller of the two minimums.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;

/// Links are 32 bits wide to keep nodes small. This one refers to the sentinel.
const NIL: u32 = u32::MAX;

/// In `Node::prev`, it marks an entry that is in the B-tree.
const IN_TREE: u32 = NIL - 1;

/// The key of an index that was never inserted, or that [`OrderedList::set_key`] removed.
const NO_KEY: u64 = u64::MAX;

#[derive(Clone, Copy)]
struct Node {
    key: u64,
    prev: u32,
    next: u32,
}

impl Node {
    const fn unlinked(key: u64) -> Self {
        Self {
            key,
            prev: NIL,
            next: NIL,
        }
    }
}

pub(crate) struct OrderedList {
    len: usize,
    /// It closes the ring: `next` is the first entry, and `prev` the last. Its key is 0.
    sentinel: Node,
    /// One for each index up to the largest that was inserted, so an unused list has no memory.
    nodes: Vec<Node>,
    out_of_order: BTreeSet<(u64, usize)>,
}

impl Default for OrderedList {
    fn default() -> Self {
        Self {
            len: 0,
            sentinel: Node::unlinked(0),
            nodes: Vec::new(),
            out_of_order: BTreeSet::new(),
        }
    }
}

impl OrderedList {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Returns the key that `index` was last given. [`remove`](Self::remove) does not clear it.
    #[inline]
    pub(crate) fn key(&self, index: usize) -> u64 {
        self.nodes.get(index).map_or(NO_KEY, |node| node.key)
    }

    /// Returns the smallest key and its index.
    #[inline]
    pub(crate) fn first(&self) -> Option<(u64, usize)> {
        let listed = self.get_entry(self.sentinel.next);
        if self.out_of_order.is_empty() {
            return listed;
        }
        listed
            .iter()
            .chain(self.out_of_order.first())
            .min()
            .copied()
    }

    /// Returns the largest key and its index.
    #[inline]
    pub(crate) fn last(&self) -> Option<(u64, usize)> {
        let listed = self.get_entry(self.sentinel.prev);
        if self.out_of_order.is_empty() {
            return listed;
        }
        listed.iter().chain(self.out_of_order.last()).max().copied()
    }

    /// Adds an `index` that is not in the list.
    #[inline]
    pub(crate) fn insert(&mut self, index: usize, key: u64) {
        if index >= self.nodes.len() {
            self.grow_to(index + 1);
        }
        self.len += 1;
        let prev = self.sentinel.prev;
        let last = self.get_node_mut(prev);
        if key < last.key {
            return self.insert_out_of_order(index, key);
        }
        last.next = index as u32;
        self.sentinel.prev = index as u32;
        self.nodes[index] = Node {
            prev,
            ..Node::unlinked(key)
        };
    }

    /// Removes an `index` that is in the list.
    #[inline]
    pub(crate) fn remove(&mut self, index: usize) {
        let Node { key, prev, next } = self.nodes[index];
        self.len -= 1;
        if prev == IN_TREE {
            return self.remove_out_of_order(index, key);
        }
        self.get_node_mut(prev).next = next;
        self.get_node_mut(next).prev = prev;
    }

    /// Moves `index` to `key`, in a list that omits the indices whose key is `u64::MAX`.
    #[inline]
    pub(crate) fn set_key(&mut self, index: usize, key: u64) {
        if self.key(index) != key {
            self.change_key(index, key);
        }
    }

    fn change_key(&mut self, index: usize, key: u64) {
        if self.key(index) != NO_KEY {
            self.remove(index);
            self.nodes[index].key = NO_KEY;
        }
        if key != NO_KEY {
            self.insert(index, key);
        }
    }

    #[cold]
    fn grow_to(&mut self, len: usize) {
        self.nodes.resize(len, Node::unlinked(NO_KEY));
    }

    #[cold]
    fn insert_out_of_order(&mut self, index: usize, key: u64) {
        self.nodes[index].key = key;
        self.nodes[index].prev = IN_TREE;
        self.out_of_order.insert((key, index));
    }

    #[cold]
    fn remove_out_of_order(&mut self, index: usize, key: u64) {
        let was_present = self.out_of_order.remove(&(key, index));
        debug_assert!(was_present, "index {index} is not in the list");
    }

    #[inline]
    fn get_entry(&self, link: u32) -> Option<(u64, usize)> {
        let index = link as usize;
        Some((self.nodes.get(index)?.key, index))
    }

    #[inline]
    fn get_node_mut(&mut self, link: u32) -> &mut Node {
        (self.nodes.get_mut(link as usize)).unwrap_or(&mut self.sentinel)
    }
}
