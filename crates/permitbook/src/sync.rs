//! The one place that picks between `std`'s primitives and loom's, so loom checks the real code.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

pub(crate) use primitives::atomic::{AtomicBool, AtomicU64, AtomicUsize};

cfg_select! {
    permitbook_loom => {
        use loom::sync as primitives;
        pub(crate) use loom::thread;
        pub(crate) use loom::sync::MutexGuard;
        pub(crate) use model::{Mutex, OnceLock};

        /// loom's macro does not know `const` blocks.
        macro_rules! per_thread {
            (static $name:ident: $type:ty = const $value:block;) => {
                loom::thread_local!(static $name: $type = $value);
            };
        }
        pub(crate) use per_thread;
    }
    _ => {
        mod mutex;

        use std::sync as primitives;
        pub(crate) use mutex::{Mutex, MutexGuard};
        pub(crate) use std::sync::OnceLock;
        pub(crate) use std::{thread, thread_local as per_thread};
    }
}

/// How many threads can run at once, taking it to be at least two.
pub(crate) fn parallelism() -> usize {
    // Asking the system reads files.
    static THREADS: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(0, usize::from));
    if cfg!(permitbook_loom) {
        1
    } else {
        THREADS.max(2)
    }
}

/// Returns a non-zero id that no other running thread has. It is the address of a thread-local, so
/// it is reused only after the previous thread has exited.
#[inline]
pub(crate) fn thread_id() -> usize {
    per_thread! {
        static ANCHOR: u8 = const { 0 };
    }
    ANCHOR.with(|anchor| std::ptr::from_ref(anchor).addr())
}

/// A value on cache lines of its own: two of them, because processors fetch them in pairs.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct CachePadded<T>(pub(crate) T);

/// Runs the user's code, such as a waker, whose panic must not unwind into the caller. The panic
/// hook still reports it.
#[inline]
pub(crate) fn catch_panic<R>(foreign: impl FnOnce() -> R) -> Option<R> {
    catch_unwind(AssertUnwindSafe(foreign)).ok()
}

#[cfg(permitbook_loom)]
mod model {
    use std::sync::PoisonError;
    use std::sync::atomic::Ordering::{Acquire, Release};

    /// A blocking mutex, since failed attempts to lock would only multiply the schedules to check.
    #[derive(Debug, Default)]
    pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub(crate) fn lock(&self) -> super::MutexGuard<'_, T> {
            self.0.lock().unwrap_or_else(PoisonError::into_inner)
        }
    }

    /// `std`'s `OnceLock` with its synchronisation made visible to loom.
    pub(crate) struct OnceLock<T> {
        ready: super::AtomicBool,
        filling: Mutex<()>,
        value: std::sync::OnceLock<T>,
    }

    impl<T> Default for OnceLock<T> {
        fn default() -> Self {
            Self {
                ready: Default::default(),
                filling: Default::default(),
                value: Default::default(),
            }
        }
    }

    impl<T> OnceLock<T> {
        pub(crate) fn get(&self) -> Option<&T> {
            // Pairs with the store in `get_or_init`.
            self.ready.load(Acquire).then(|| self.value.get())?
        }

        pub(crate) fn get_or_init(&self, fill: impl FnOnce() -> T) -> &T {
            let _alone = self.filling.lock();
            let value = self.value.get_or_init(fill);
            self.ready.store(true, Release);
            value
        }
    }
}
