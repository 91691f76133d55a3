//! The atomic words of the fast path: one that all threads share, and one for each thread once
//! threads have contended.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use crate::sync::{
    AtomicU64, AtomicUsize, CachePadded, OnceLock, parallelism, per_thread, thread_id,
};

#[derive(Default)]
pub(super) struct Stripe {
    pub(super) word: AtomicU64,
    refusals: RefusalCounter,
}

#[derive(Default)]
pub(super) struct Stripes {
    pub(super) common: Stripe,
    per_thread: OnceLock<Box<ThreadStripes>>,
}

pub(super) struct ThreadStripes {
    /// A power of two, and at most 64, so that a `u64` can hold a set of stripes.
    stripes: Box<[CachePadded<Stripe>]>,
    /// The set of stripes that hold permits, and the sets that were used during the last two fills.
    /// They are only accessed under the limiter's lock, which orders them.
    pub(super) filled: CachePadded<AtomicU64>,
    pub(super) recently_used: [AtomicU64; 2],
}

per_thread! {
    static STRIPE_INDEX: Cell<usize> = const { Cell::new(0) };
}

impl Stripes {
    #[inline]
    pub(super) fn per_thread(&self) -> Option<&ThreadStripes> {
        self.per_thread.get().map(Box::as_ref)
    }

    /// Moves this thread away from another that it met on `stripe`.
    #[cold]
    pub(super) fn handle_contention(&self, stripe: &Stripe) {
        // It only spreads threads out, and orders nothing.
        static NEXT_INDEX: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(1);
        if std::ptr::eq(stripe, &self.common) {
            self.per_thread.get_or_init(|| {
                let count = (2 * parallelism()).next_power_of_two().min(64);
                Box::new(ThreadStripes {
                    stripes: (0..count).map(|_| CachePadded::default()).collect(),
                    filled: CachePadded::default(),
                    recently_used: Default::default(),
                })
            });
        } else if cfg!(permitbook_loom) {
            STRIPE_INDEX.with(|index| index.set(1));
        } else {
            STRIPE_INDEX.with(|index| index.set(NEXT_INDEX.fetch_add(1, Relaxed)));
        }
    }

    #[inline]
    pub(super) fn count_refusal(&self) {
        let stripe = self.per_thread().map_or(&self.common, |all| all.current());
        if stripe.refusals.increment() {
            self.handle_contention(stripe);
        }
    }

    pub(super) fn refusal_count(&self) -> u64 {
        let per_thread = self.per_thread().into_iter();
        let all = per_thread.flat_map(|all| all.select(u64::MAX).map(|(_, stripe)| stripe));
        all.chain([&self.common]).map(|s| s.refusals.total()).sum()
    }
}

impl ThreadStripes {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.stripes.len()
    }

    #[inline]
    pub(super) fn current_index(&self) -> usize {
        STRIPE_INDEX.with(Cell::get) & (self.len() - 1)
    }

    #[inline]
    pub(super) fn current(&self) -> &Stripe {
        &self.stripes[self.current_index()].0
    }

    /// Returns the stripes in `set`, each with its bit.
    pub(super) fn select(&self, mut set: u64) -> impl Iterator<Item = (u64, &Stripe)> {
        std::iter::from_fn(move || {
            let index = set.trailing_zeros();
            let stripe = self.stripes.get(index as usize)?;
            set &= set - 1;
            Some((1 << index, &stripe.0))
        })
    }
}

/// Counts cached refusals. It orders nothing, and is never reset.
///
/// An atomic addition would be most of a refusal's cost, so the first thread to use the counter
/// owns a field that it updates with a plain store.
#[derive(Default)]
struct RefusalCounter {
    owner_thread: AtomicUsize,
    by_owner: AtomicU64,
    by_other_threads: AtomicU64,
}

impl RefusalCounter {
    /// Returns whether another thread was seen counting here at the same time.
    #[inline]
    fn increment(&self) -> bool {
        let by_owner = self.by_owner.load(Relaxed);
        if self.owner_thread.load(Relaxed) != thread_id() {
            return self.increment_as_other_thread(by_owner);
        }
        self.by_owner.store(by_owner + 1, Relaxed);
        false
    }

    #[inline(never)]
    fn increment_as_other_thread(&self, by_owner: u64) -> bool {
        if self.owner_thread.load(Relaxed) == 0 {
            _ = (self.owner_thread).compare_exchange(0, thread_id(), Relaxed, Relaxed);
        }
        let expected = self.by_other_threads.load(Relaxed);
        self.by_other_threads.fetch_add(1, Relaxed) != expected
            || self.by_owner.load(Relaxed) != by_owner
    }

    fn total(&self) -> u64 {
        self.by_owner.load(Relaxed) + self.by_other_threads.load(Relaxed)
    }
}
