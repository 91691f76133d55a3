//! A reference to one limiter or key, from the creation of a request until its grant is dropped.

use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use permitbook_core::{Accounting, Outcome, PermitRequest, Reason, Refusal};

use crate::shard::{Shard, ShardGuard, Slot, State};

/// One link of a [`Chain`](crate::Chain): a [`&Limiter`](crate::Limiter), or a key from
/// [`Keyed::key`](crate::Keyed::key).
///
/// `'a` is the borrow of the limiter, and `'k` that of the key, which a lease need not outlive.
pub struct Link<'a, 'k>(pub(crate) Handle<'a>, PhantomData<&'k ()>);

impl<'a> Link<'a, '_> {
    #[inline]
    pub(crate) fn new(handle: Handle<'a>) -> Self {
        Self(handle, PhantomData)
    }

    /// Forbids a chain to queue on this link. If its permits are not free, the chain is refused,
    /// even while it could wait for its other links.
    #[must_use]
    #[inline]
    pub fn no_wait(self) -> Self {
        Self::new(self.0.map(|request| request.with_may_wait(false)))
    }

    /// Gives the chain this [priority](crate::Acquire::priority) on this link, also for
    /// `try_acquire`. If a limiter is listed twice, its first link's priority applies.
    #[must_use]
    #[inline]
    pub fn priority(self, priority: u8) -> Self {
        Self::new(self.0.map(|request| request.with_priority(priority)))
    }
}

impl fmt::Debug for Link<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Link").finish_non_exhaustive()
    }
}

/// What dropping a [`Handle`] does. All but `Nothing` also unpin its slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum DropAction {
    Nothing,
    Unpin,
    Release,
    /// Charges the estimate.
    Settle,
}

/// What is requested of which slot.
///
/// It is two words, so that it is passed in registers. From the lowest bit of `bits`: 2 bits of
/// drop action, 2 flags, 4 bits of key error and 8 of priority. The high half is the slot; after a
/// key error, the 48 high bits are the capacity of the key's limit instead.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    bits: u64,
    pub(crate) permits: u64,
}

const DROP_ACTION_MASK: u64 = 0b11;
const RESERVES: u64 = 1 << 2;
const NO_WAIT: u64 = 1 << 3;
const KEY_ERROR_SHIFT: u32 = 4;
const KEY_ERROR_MASK: u64 = 0xf << KEY_ERROR_SHIFT;
const SLOT_SHIFT: u32 = 32;
const PRIORITY_SHIFT: u32 = 8;
const PRIORITY_MASK: u64 = 0xff << PRIORITY_SHIFT;
const CAPACITY_SHIFT: u32 = 16;
/// It stands for any larger capacity too.
const MAX_CAPACITY: u64 = u64::MAX >> CAPACITY_SHIFT;

const _: () = assert!(Reason::ALL.len() < 0xf);

impl Request {
    /// Refers to a slot that is not pinned.
    #[inline]
    pub(crate) fn new(slot: Slot) -> Self {
        Self {
            bits: u64::from(slot.0) << SLOT_SHIFT,
            permits: 0,
        }
    }

    /// Refers to a key that could not be stored, and whose limit has `capacity`. The shard's own
    /// slot counts its refusal.
    pub(crate) fn for_key_error(reason: Reason, capacity: u64) -> Self {
        Self {
            bits: capacity.min(MAX_CAPACITY) << CAPACITY_SHIFT
                | (reason as u64 + 1) << KEY_ERROR_SHIFT,
            permits: 0,
        }
    }

    /// Sets the permits, which are an estimate if `reserves`. Call it before any decision.
    #[inline]
    pub(crate) fn with_permits(self, permits: u64, reserves: bool) -> Self {
        Self {
            bits: self.bits | (RESERVES * u64::from(reserves)),
            permits,
        }
    }

    /// Copies the permits, flags and priority of `other`, a request that has not been decided.
    #[inline]
    pub(crate) fn with_terms_of(self, other: Self) -> Self {
        Self {
            bits: self.bits | other.bits & (RESERVES | NO_WAIT | PRIORITY_MASK),
            permits: other.permits,
        }
    }

    #[inline]
    pub(crate) fn with_may_wait(mut self, may_wait: bool) -> Self {
        self.bits |= NO_WAIT * u64::from(!may_wait);
        self
    }

    #[inline]
    pub(crate) fn with_priority(mut self, priority: u8) -> Self {
        self.bits = self.bits & !PRIORITY_MASK | u64::from(priority) << PRIORITY_SHIFT;
        self
    }

    #[inline]
    pub(crate) fn priority(self) -> u8 {
        (self.bits >> PRIORITY_SHIFT) as u8
    }

    #[inline]
    pub(crate) fn with_drop_action(mut self, action: DropAction) -> Self {
        self.bits = self.bits & !DROP_ACTION_MASK | action as u64;
        self
    }

    /// Sets the drop action of a grant under `accounting`.
    #[inline]
    pub(crate) fn into_granted(self, accounting: Accounting) -> Self {
        self.with_drop_action(match accounting {
            Accounting::Leases if self.permits > 0 => DropAction::Release,
            Accounting::Charges if self.reserves() => DropAction::Settle,
            _ => DropAction::Nothing,
        })
    }

    /// Marks a reservation as settled.
    #[inline]
    pub(crate) fn clear_reserves(&mut self) {
        self.bits &= !RESERVES;
    }

    #[inline]
    pub(crate) fn slot(self) -> Slot {
        if self.has_key_error() {
            Slot::OWN
        } else {
            Slot((self.bits >> SLOT_SHIFT) as u32)
        }
    }

    #[inline]
    pub(crate) fn reserves(self) -> bool {
        self.bits & RESERVES != 0
    }

    #[inline]
    pub(crate) fn may_wait(self) -> bool {
        self.bits & NO_WAIT == 0
    }

    #[inline]
    pub(crate) fn has_key_error(self) -> bool {
        self.bits & KEY_ERROR_MASK != 0
    }

    #[inline]
    pub(crate) fn drop_action(self) -> DropAction {
        match self.bits & DROP_ACTION_MASK {
            0 => DropAction::Nothing,
            1 => DropAction::Unpin,
            2 => DropAction::Release,
            _ => DropAction::Settle,
        }
    }

    /// Whether the slot has to stay pinned.
    #[inline]
    pub(crate) fn has_drop_action(self) -> bool {
        self.bits & DROP_ACTION_MASK != 0
    }

    #[inline]
    pub(crate) fn to_permit_request(self) -> PermitRequest {
        if self.reserves() {
            PermitRequest::reserve(self.permits)
        } else {
            PermitRequest::take(self.permits)
        }
    }

    /// Runs `decide` on the state in the pinned `slot`, under its shard's `guard`. Unpins the slot
    /// unless the request that `decide` returns has a drop action.
    #[inline(always)]
    pub(crate) fn update(
        guard: &mut ShardGuard<'_>,
        slot: Slot,
        decide: impl FnOnce(&mut State) -> Self,
    ) -> Self {
        guard.states().update(
            slot,
            true,
            #[inline(always)]
            |state| {
                let request = decide(state);
                (request.has_drop_action(), request)
            },
        )
    }

    /// Returns why the key has no slot, if it has none. `state` is the shard's own.
    #[inline(always)]
    pub(crate) fn find_key_error(self, state: &State<'_>) -> Option<Refusal> {
        let index = ((self.bits & KEY_ERROR_MASK) >> KEY_ERROR_SHIFT).checked_sub(1)?;
        let (reason, capacity) = (Reason::ALL[index as usize], self.bits >> CAPACITY_SHIFT);
        Some(if state.is_closed() {
            Reason::Closed.into()
        } else if self.permits > capacity && capacity < MAX_CAPACITY {
            Refusal::from(Reason::TooLarge).with_sizes(self.permits, capacity)
        } else {
            reason.into()
        })
    }
}

pub(crate) enum ShardRef<'a> {
    /// `None` in a handle that has been moved out of, or that needs its shard no more.
    Borrowed(Option<&'a Arc<Shard>>),
    Owned(Arc<Shard>),
}

impl ShardRef<'_> {
    const NONE: Self = Self::Borrowed(None);

    #[inline]
    pub(crate) fn try_get(&self) -> Option<&Shard> {
        match self {
            Self::Borrowed(shard) => shard.map(|shard| &**shard),
            Self::Owned(shard) => Some(shard),
        }
    }

    #[inline]
    pub(crate) fn get(&self) -> &Shard {
        self.try_get().expect("the handle refers to a shard")
    }
}

/// The inside of every link, waiting request, lease and reservation.
pub struct Handle<'a> {
    /// `drop` moves it out. That keeps the drop glue small enough to be inlined, without which a
    /// grant costs twice as much.
    pub(crate) shard: ManuallyDrop<ShardRef<'a>>,
    pub(crate) request: Request,
}

impl<'a> Handle<'a> {
    #[inline]
    pub(crate) fn new(shard: &'a Arc<Shard>, request: Request) -> Self {
        Self::from_parts(ShardRef::Borrowed(Some(shard)), request)
    }

    #[inline]
    fn from_parts(shard: ShardRef<'a>, request: Request) -> Self {
        let shard = ManuallyDrop::new(shard);
        Self { shard, request }
    }

    /// Leaves a handle that refers to nothing.
    #[inline]
    fn take_parts(&mut self) -> (ShardRef<'a>, Request) {
        let request = self.request;
        self.request = request.with_drop_action(DropAction::Nothing);
        (std::mem::replace(&mut *self.shard, ShardRef::NONE), request)
    }

    /// Moves the handle out, and leaves one that refers to nothing.
    #[inline]
    pub(crate) fn take(&mut self) -> Self {
        let (shard, request) = self.take_parts();
        Self::from_parts(shard, request)
    }

    #[inline]
    pub(crate) fn map(mut self, change: impl FnOnce(Request) -> Request) -> Self {
        self.request = change(self.request);
        self
    }

    #[inline]
    pub(crate) fn has_same_target(&self, other: &Handle<'_>) -> bool {
        let address = |handle: &Handle<'_>| handle.shard.try_get().map(std::ptr::from_ref);
        address(self) == address(other)
            && self.request.slot() == other.request.slot()
            && !self.request.has_key_error()
            && !other.request.has_key_error()
    }

    /// Whether this refers to an exempt key, which is not stored and so has no identity.
    pub(crate) fn is_exempt_key(&self) -> bool {
        self.request.slot() == Slot::OWN && self.shard.try_get().is_some_and(Shard::has_keys)
    }

    /// Returns the same handle without the borrow.
    #[inline]
    pub(crate) fn into_owned(mut self) -> Handle<'static> {
        let (shard, request) = self.take_parts();
        let shard = match shard {
            ShardRef::Borrowed(None) => ShardRef::NONE,
            ShardRef::Borrowed(Some(shard)) => ShardRef::Owned(shard.clone()),
            ShardRef::Owned(shard) => ShardRef::Owned(shard),
        };
        Handle::from_parts(shard, request)
    }

    /// Like [`into_owned`](Self::into_owned) for a granted handle, which needs its shard only if
    /// it has a drop action.
    #[inline]
    pub(crate) fn into_owned_grant(self) -> Handle<'static> {
        if self.request.has_drop_action() {
            self.into_owned()
        } else {
            Handle::from_parts(ShardRef::NONE, self.request)
        }
    }

    /// Runs the drop action now. A reservation is charged `actual`.
    #[inline(always)]
    pub(crate) fn finish(&mut self, actual: u64) {
        if self.request.has_drop_action() || matches!(*self.shard, ShardRef::Owned(_)) {
            let (shard, request) = self.take_parts();
            finish(shard, request, actual);
        }
    }

    /// Releases the permits of a lease now, with `outcome`. It does nothing to a hold or a charge.
    pub(crate) fn report(&mut self, outcome: Outcome) {
        if self.request.drop_action() == DropAction::Release {
            let (shard, request) = self.take_parts();
            (shard.get()).release_with_outcome(request.slot(), request.permits, true, outcome);
        }
    }

    /// Frees the part of a granted reservation that exceeds `estimate`.
    pub(crate) fn shrink_to(&mut self, estimate: u64) {
        let excess = self.request.permits.saturating_sub(estimate);
        self.request.permits -= excess;
        let slot = self.request.slot();
        match self.request.drop_action() {
            _ if excess == 0 => {}
            DropAction::Settle => self.shard.get().settle(slot, excess, 0, false),
            DropAction::Release => {
                (self.shard.get()).release_with_outcome(slot, excess, false, Outcome::Ignore);
            }
            DropAction::Nothing | DropAction::Unpin => {}
        }
    }
}

#[inline(never)]
fn finish(shard: ShardRef<'_>, request: Request, actual: u64) {
    let (slot, permits) = (request.slot(), request.permits);
    match request.drop_action() {
        // A cancelled reservation did no work.
        DropAction::Release if actual == 0 => {
            (shard.get()).release_with_outcome(slot, permits, true, Outcome::Ignore);
        }
        DropAction::Release => shard.get().release(slot, permits, true),
        DropAction::Settle => shard.get().settle(slot, permits, actual, true),
        DropAction::Unpin => shard.get().unpin(slot),
        DropAction::Nothing => {}
    }
}

impl Drop for Handle<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.finish(self.request.permits);
    }
}
