//! Available permits in an atomic word, split over per-thread stripes once threads contend.
//!
//! A thread can check the deadline of one fill and then update the word of the next, if the two
//! words are equal. That is sound: the next fill happened during the thread's call, and a cached
//! grant is dated no earlier than its fill.
//!
//! Every update of a word is `AcqRel` and every load `Acquire`. So a thread that takes permits sees
//! the deadline that was stored before the word, and the work done under the leases released to it.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use permitbook_core::CacheUsage;

use super::deadline::{AtomicDeadline, Deadline};
use super::stripes::{Stripe, Stripes, ThreadStripes};
use crate::clock::TimeSource;

/// From the lowest bit: 1 flag that the word is filled, 1 flag that the stripes are, 14 bits of
/// granted requests, 20 bits of held permits and 28 bits of available permits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Word(u64);

const IS_FILLED: u64 = 1;
const GRANTS_SHIFT: u32 = 2;
const HELD_SHIFT: u32 = 16;
const PERMITS_SHIFT: u32 = 36;
const MAX_GRANTS: u64 = (1 << (HELD_SHIFT - GRANTS_SHIFT)) - 1;
const MAX_HELD: u64 = (1 << (PERMITS_SHIFT - HELD_SHIFT)) - 1;
const MAX_PERMITS: u64 = u64::MAX >> PERMITS_SHIFT;

impl Word {
    const EMPTY: Self = Self(0);
    /// In the common word, it means that the permits are in the per-thread stripes.
    const STRIPED: Self = Self(2);

    /// The most permits to cache, which leaves room for as many to be released.
    pub(super) const MAX_FILL: u64 = MAX_PERMITS / 2;

    fn filled(permits: u64) -> Self {
        Self(permits << PERMITS_SHIFT | IS_FILLED)
    }

    #[inline]
    fn is_filled(self) -> bool {
        self.0 & IS_FILLED != 0
    }

    #[inline]
    fn permits(self) -> u64 {
        self.0 >> PERMITS_SHIFT
    }

    #[inline]
    fn held(self) -> u64 {
        self.0 >> HELD_SHIFT & MAX_HELD
    }

    #[inline]
    fn grants(self) -> u64 {
        self.0 >> GRANTS_SHIFT & MAX_GRANTS
    }

    /// Grants `permits`, of which `held` are reserved. A probe wraps around and never fits.
    #[inline]
    pub(super) fn grant(self, permits: u64, held: u64) -> Option<Self> {
        let fits = permits.wrapping_sub(1) < self.permits()
            && self.grants() < MAX_GRANTS
            && held <= MAX_HELD - self.held();
        let added = (held << HELD_SHIFT) | 1 << GRANTS_SHIFT;
        fits.then(|| Self(self.0 - (permits << PERMITS_SHIFT) + added))
    }

    #[inline]
    pub(super) fn release(self, permits: u64) -> Option<Self> {
        let fits = self.is_filled() && permits <= MAX_PERMITS - self.permits();
        fits.then(|| Self(self.0 + (permits << PERMITS_SHIFT)))
    }

    /// Held permits are interchangeable, so the hold of `estimate` need not have come from this word.
    #[inline]
    pub(super) fn settle(self, estimate: u64, actual: u64) -> Option<Self> {
        let fits =
            self.is_filled() && estimate <= self.held() && actual <= self.permits() + estimate;
        fits.then(|| {
            let unheld = self.0 - (estimate << HELD_SHIFT) + (estimate << PERMITS_SHIFT);
            Self(unheld - (actual << PERMITS_SHIFT))
        })
    }

    pub(super) fn uncount_grant(self) -> Option<Self> {
        (self.grants() > 0).then(|| Self(self.0 - (1 << GRANTS_SHIFT)))
    }
}

/// The parts of a [`FastPath`](super::FastPath) that cache permits.
#[derive(Clone, Copy)]
pub(super) struct PermitCache<'a> {
    pub(super) stripes: &'a Stripes,
    pub(super) deadline: &'a AtomicDeadline,
    pub(super) counts_leases: bool,
}

impl<'a> PermitCache<'a> {
    #[inline]
    pub(super) fn is_filled(self) -> bool {
        load(&self.stripes.common) != Word::EMPTY
    }

    /// Applies `update` to this thread's word with one attempt, unless the deadline has passed.
    #[inline(always)]
    pub(super) fn try_update(
        self,
        time: &TimeSource,
        update: impl Fn(Word) -> Option<Word>,
    ) -> bool {
        let (stripe, word) = self.load_current();
        let Some(next) = update(word) else {
            return false;
        };
        self.deadline.check(time).is_some() && self.compare_and_swap(stripe, word, next)
    }

    /// Like [`try_update`](Self::try_update), for as long as only contention makes it fail. It also
    /// fails if the common word should be split, since that takes the lock.
    pub(super) fn retry_update(
        self,
        time: &TimeSource,
        update: impl Fn(Word) -> Option<Word>,
    ) -> bool {
        loop {
            let (stripe, word) = self.load_current();
            let is_common = std::ptr::eq(stripe, &self.stripes.common);
            if is_common && self.find_stripes_to_fill(word.permits()).is_some() {
                return false;
            }
            let Some(next) = update(word) else {
                let may_steal = self.counts_leases && !is_common && word.is_filled();
                return may_steal && self.steal(time, update);
            };
            if self.deadline.check(time).is_none() {
                return false;
            } else if self.compare_and_swap(stripe, word, next) {
                return true;
            }
        }
    }

    /// Applies `update` to any stripe. A lease is released to its holder's stripe, so this moves
    /// permits to the threads that need them.
    fn steal(self, time: &TimeSource, update: impl Fn(Word) -> Option<Word>) -> bool {
        let mut all = (self.stripes.per_thread().into_iter()).flat_map(|all| all.select(u64::MAX));
        all.any(|(_, stripe)| {
            let word = load(stripe);
            update(word).is_some_and(|next| {
                self.deadline.check(time).is_some()
                    && (stripe
                        .word
                        .compare_exchange(word.0, next.0, AcqRel, Acquire))
                    .is_ok()
            })
        })
    }

    /// Applies an `update` that charges nothing, and so is valid after the deadline too.
    #[inline]
    pub(super) fn update_untimed(self, update: impl Fn(Word) -> Option<Word>) -> bool {
        loop {
            let (stripe, word) = self.load_current();
            match update(word) {
                Some(next) if self.compare_and_swap(stripe, word, next) => return true,
                Some(_) => {}
                None => return false,
            }
        }
    }

    #[inline]
    pub(super) fn contains(self, permits: u64) -> bool {
        permits.max(1) <= self.load_current().1.permits()
    }

    /// The caller holds the lock.
    pub(super) fn fill(self, permits: u64, deadline: Deadline) {
        self.deadline.store(deadline);
        let common = &self.stripes.common.word;
        let Some(all) = self.find_stripes_to_fill(permits) else {
            return common.store(Word::filled(permits).0, Release);
        };
        // Only stripes in use get a share, so that a drain costs in proportion to the busy threads.
        let current = 1 << all.current_index();
        let [newer, older] = &all.recently_used;
        newer.store(newer.load(Relaxed) | current, Relaxed);
        let set = newer.load(Relaxed) | older.load(Relaxed);
        all.filled.0.store(set, Relaxed);
        // The thread that ran out gets a double share, and the remainder.
        let other_count = u64::from(set.count_ones() - 1);
        let share = permits / (other_count + 2);
        for (bit, stripe) in all.select(set) {
            let permits = if bit == current {
                permits - other_count * share
            } else {
                share
            };
            stripe.word.store(Word::filled(permits).0, Release);
        }
        common.store(Word::STRIPED.0, Release);
    }

    /// Empties every word. The caller holds the lock.
    pub(super) fn drain(self, filled: u64) -> CacheUsage {
        let mut usage = CacheUsage {
            filled,
            ..CacheUsage::default()
        };
        let mut take = |stripe: &Stripe| {
            let word = Word(stripe.word.swap(Word::EMPTY.0, AcqRel));
            usage.remaining += word.permits();
            usage.held += word.held();
            usage.grants += word.grants();
            word
        };
        if take(&self.stripes.common) == Word::STRIPED
            && let Some(all) = self.stripes.per_thread()
        {
            let filled = all.select(all.filled.0.load(Relaxed));
            let used = filled.filter(|(_, stripe)| take(stripe).grants() > 0);
            let [newer, older] = &all.recently_used;
            older.store(newer.load(Relaxed), Relaxed);
            newer.store(used.map(|(bit, _)| bit).sum(), Relaxed);
        }
        usage
    }

    /// Returns the per-thread stripes, if threads have contended and `permits` are enough to split.
    /// Leases always are, since they move to the stripes that need them.
    #[inline]
    fn find_stripes_to_fill(self, permits: u64) -> Option<&'a ThreadStripes> {
        (self.stripes.per_thread()).filter(|all| self.counts_leases || permits >= all.len() as u64)
    }

    #[inline(always)]
    fn load_current(self) -> (&'a Stripe, Word) {
        let word = load(&self.stripes.common);
        if word == Word::STRIPED
            && let Some(all) = self.stripes.per_thread()
        {
            return (all.current(), load(all.current()));
        }
        (&self.stripes.common, word)
    }

    #[inline]
    fn compare_and_swap(self, stripe: &Stripe, expected: Word, next: Word) -> bool {
        let result = (stripe.word).compare_exchange(expected.0, next.0, AcqRel, Acquire);
        if result.is_err() {
            self.stripes.handle_contention(stripe);
        }
        result.is_ok()
    }
}

#[inline]
fn load(stripe: &Stripe) -> Word {
    Word(stripe.word.load(Acquire))
}
