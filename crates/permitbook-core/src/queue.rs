//! The wait queue: a record of every waiter, and the lists that order them. It makes no decisions.
//!
//! ```text
//!            assign              commit
//! Pending ----------> Assigned ----------> (removed)
//!   ^  ^   requeue     |   |
//!   |  +---------------+   | commit timeout
//!   |        resume        v
//!   +----------------- Suspended
//! ```
//!
//! A waiter in any of these phases can become `Rejected`, and stays so until its owner removes it.

mod ordered_list;
mod waitlist;

use alloc::boxed::Box;
use alloc::vec::Vec;

use self::ordered_list::OrderedList;
pub use self::waitlist::Waitlist;
use crate::refusal::Reason;
use crate::time::{NEVER, Nanos, saturate};

/// An empty queue keeps the memory for this many waiters, and frees any more.
const MAX_RETAINED_CAPACITY: usize = 1024;

/// It is set in the generation of every waiter, and not in that of a vacant entry.
const IS_OCCUPIED: u32 = 1 << 31;

/// Which waiter is served first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Order {
    /// First in, first out. No request passes a waiter, not even `try_acquire`, so a large request
    /// cannot starve. A full queue refuses the incoming request.
    #[default]
    OldestFirst,
    /// Last in, first out, which under overload serves the requests whose callers have not given
    /// up. A full queue evicts its oldest waiters.
    NewestFirst,
}

/// The bound and order of a wait queue. The default is unbounded and oldest-first.
#[derive(Debug, Clone, Copy, Default)]
#[repr(Rust, packed)]
pub struct QueueConfig {
    max_permits: u64,
    is_bounded: bool,
    pub(crate) order: Order,
}

impl QueueConfig {
    /// A queue whose waiters request at most `max_permits` in total.
    pub fn bounded(max_permits: u64, order: Order) -> Self {
        Self {
            max_permits,
            is_bounded: true,
            order,
        }
    }

    /// The order in which waiters are served.
    pub fn order(self) -> Order {
        self.order
    }

    #[inline]
    pub(crate) fn allows(&self, queued_permits: u128) -> bool {
        !self.is_bounded || queued_permits <= self.max_permits.into()
    }
}

/// Identifies a waiter of one limiter or key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct WaiterId {
    index: u32,
    /// The low bits of the waiter's sequence number, since `index` is reused.
    generation: u32,
}

impl WaiterId {
    #[inline]
    pub(crate) fn index(self) -> usize {
        self.index as usize
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    /// Waits for permits.
    Pending,
    /// Its permits are held until it commits them.
    Assigned,
    /// Did not commit in time. It holds nothing and blocks nobody until it is polled.
    Suspended,
    /// Holds nothing. Its owner has not yet received the refusal.
    Rejected(Reason),
}

pub(crate) struct Waiter<W> {
    pub(crate) permits: u64,
    pub(crate) waker: Option<W>,
    /// Its chain has moved on to another link, which counts any refusal.
    pub(crate) is_held_for_chain: bool,
    /// It was assigned by its deadline, and it now expires at the end of the grace period.
    pub(crate) is_in_grace_period: bool,
    phase: Phase,
    generation: u32,
}

impl<W> Waiter<W> {
    const VACANT: Self = Self {
        permits: 0,
        waker: None,
        is_held_for_chain: false,
        is_in_grace_period: false,
        phase: Phase::Pending,
        generation: 0,
    };

    #[inline]
    pub(crate) fn phase(&self) -> Phase {
        self.phase
    }
}

/// The lists have the same indices as `waiters`.
#[derive(Default)]
struct Lists {
    /// The pending waiters by sequence number. The others keep their number here too.
    pending: OrderedList,
    /// The assigned waiters that have a commit deadline, by that.
    committing: OrderedList,
    /// The waiters that have a timeout, by its deadline.
    expiring: OrderedList,
    /// Wider than a request, since an unbounded queue can hold many of the largest size.
    pending_permits: u128,
}

impl Lists {
    /// Removes a waiter from the list of its `phase`.
    #[inline]
    fn unlink(&mut self, index: usize, phase: Phase, permits: u64) {
        if phase == Phase::Pending {
            self.pending.remove(index);
            self.pending_permits -= u128::from(permits);
        } else {
            self.committing.set_key(index, NEVER);
        }
    }

    #[inline]
    fn link_pending(&mut self, index: usize, sequence: u64, permits: u64) {
        self.pending.insert(index, sequence);
        self.pending_permits += u128::from(permits);
    }
}

pub(crate) struct WaitQueue<W> {
    /// It includes vacant entries. A `Slab` here would cost a hand-off a tenth more.
    pub(crate) waiters: Vec<Waiter<W>>,
    waiter_count: usize,
    /// The head of a list of the vacant entries, each of which has the next index in `permits`.
    /// The list ends with `waiters.len()`.
    first_vacant: usize,
    lists: Lists,
}

impl<W> Default for WaitQueue<W> {
    fn default() -> Self {
        Self {
            waiters: Vec::new(),
            waiter_count: 0,
            first_vacant: 0,
            lists: Lists::default(),
        }
    }
}

impl<W> WaitQueue<W> {
    #[cold]
    pub(crate) fn allocate() -> Box<Self> {
        Box::default()
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.waiter_count == 0
    }

    #[inline]
    pub(crate) fn has_pending(&self) -> bool {
        self.lists.pending.len() > 0
    }

    #[inline]
    pub(crate) fn pending_permits(&self) -> u64 {
        saturate(self.lists.pending_permits)
    }

    #[inline]
    pub(crate) fn has_capacity_for(&self, permits: u64, config: &QueueConfig) -> bool {
        config.allows(self.lists.pending_permits + u128::from(permits))
    }

    /// Returns the index of the pending waiter to serve next.
    #[inline]
    pub(crate) fn head(&self, order: Order) -> Option<usize> {
        let head = match order {
            Order::OldestFirst => self.lists.pending.first(),
            Order::NewestFirst => self.lists.pending.last(),
        };
        head.map(|(_, index)| index)
    }

    /// Whether the waiter at `index` is served before the one at `other`.
    pub(crate) fn precedes(&self, index: usize, other: usize, order: Order) -> bool {
        let sequence = |index| self.lists.pending.key(index);
        match order {
            Order::OldestFirst => sequence(index) < sequence(other),
            Order::NewestFirst => sequence(index) > sequence(other),
        }
    }

    #[inline]
    pub(crate) fn has_deadlines(&self) -> bool {
        self.lists.expiring.len() | self.lists.committing.len() != 0
    }

    /// Returns the earliest timeout, and the index of its waiter.
    #[inline]
    pub(crate) fn first_expiration(&self) -> Option<(Nanos, usize)> {
        self.lists.expiring.first()
    }

    /// Returns the earliest commit deadline, and the index of its waiter.
    #[inline]
    pub(crate) fn first_committing(&self) -> Option<(Nanos, usize)> {
        self.lists.committing.first()
    }

    /// Returns the latest commit deadline, and the index of its waiter.
    #[inline]
    pub(crate) fn last_committing(&self) -> Option<(Nanos, usize)> {
        self.lists.committing.last()
    }

    /// Returns `None` if the waiter has been removed.
    #[inline]
    pub(crate) fn get_mut(&mut self, id: WaiterId) -> Option<&mut Waiter<W>> {
        (self.waiters.get_mut(id.index())).filter(|waiter| waiter.generation == id.generation)
    }

    /// Returns the indices of the waiters that match `predicate`, oldest first, in O(n log n).
    pub(crate) fn select(&self, predicate: impl Fn(&Waiter<W>) -> bool) -> Vec<usize> {
        let matching = (self.waiters.iter().enumerate())
            .filter(|(_, waiter)| waiter.generation != 0 && predicate(waiter));
        let mut indices: Vec<_> = matching.map(|(index, _)| index).collect();
        indices.sort_unstable_by_key(|&index| self.lists.pending.key(index));
        indices
    }

    /// Adds a pending waiter.
    #[inline(always)]
    pub(crate) fn push(
        &mut self,
        sequence: u64,
        permits: u64,
        deadline: Nanos,
        waker: Option<W>,
    ) -> WaiterId {
        let (index, generation) = (self.first_vacant, sequence as u32 | IS_OCCUPIED);
        if index == self.waiters.len() {
            self.add_vacant_entry();
        }
        let waiter = Waiter {
            permits,
            waker,
            generation,
            ..Waiter::VACANT
        };
        self.first_vacant = core::mem::replace(&mut self.waiters[index], waiter).permits as usize;
        self.waiter_count += 1;
        self.lists.link_pending(index, sequence, permits);
        self.set_expiration(index, deadline);
        WaiterId {
            index: index as u32,
            generation,
        }
    }

    /// Removes a waiter in any phase.
    #[inline(always)]
    pub(crate) fn remove(&mut self, index: usize) -> Waiter<W> {
        let vacant = Waiter {
            permits: core::mem::replace(&mut self.first_vacant, index) as u64,
            ..Waiter::VACANT
        };
        let waiter = core::mem::replace(&mut self.waiters[index], vacant);
        self.waiter_count -= 1;
        self.lists.unlink(index, waiter.phase, waiter.permits);
        self.set_expiration(index, NEVER);
        if self.is_empty() && self.waiters.capacity() > MAX_RETAINED_CAPACITY {
            self.free_memory();
        }
        waiter
    }

    #[cold]
    fn add_vacant_entry(&mut self) {
        self.waiters.push(Waiter {
            permits: self.waiters.len() as u64 + 1,
            ..Waiter::VACANT
        });
    }

    #[cold]
    fn free_memory(&mut self) {
        debug_assert!(!self.has_pending() && !self.has_deadlines());
        *self = Self::default();
    }

    /// Moves a waiter to `phase`, with no commit deadline. Returns it, and its previous phase.
    #[inline(always)]
    pub(crate) fn set_phase(&mut self, index: usize, phase: Phase) -> (&mut Waiter<W>, Phase) {
        let (waiter, lists) = (&mut self.waiters[index], &mut self.lists);
        let previous = core::mem::replace(&mut waiter.phase, phase);
        lists.unlink(index, previous, waiter.permits);
        match phase {
            Phase::Pending => lists.link_pending(index, lists.pending.key(index), waiter.permits),
            Phase::Rejected(_) => lists.expiring.set_key(index, NEVER),
            Phase::Assigned | Phase::Suspended => {}
        }
        (waiter, previous)
    }

    /// Sets when a waiter times out. `NEVER` removes its timeout.
    #[inline]
    pub(crate) fn set_expiration(&mut self, index: usize, expires_at: Nanos) {
        self.lists.expiring.set_key(index, expires_at);
    }

    /// Sets when an assigned waiter is suspended. `NEVER` lets it hold its permits indefinitely.
    #[inline]
    pub(crate) fn set_commit_deadline(&mut self, index: usize, commit_deadline: Nanos) {
        debug_assert!(commit_deadline == NEVER || self.waiters[index].phase == Phase::Assigned);
        self.lists.committing.set_key(index, commit_deadline);
    }
}
