//! Several limits at once, all or nothing.

mod future;
mod layout;
mod lease;
mod lock_set;
mod prepared;
mod protocol;

use std::fmt;
use std::marker::PhantomData;

use permitbook_core::{Quota, Refusal};

use self::future::ChainRequest;
use self::layout::Layout;
pub use self::lease::{ChainLease, NotReserved};
use self::lock_set::PerLink;
pub use self::prepared::{PreparedChain, PreparedChainBuilder, PreparedLink};
use self::protocol::OnRefusal;
use crate::acquire::Acquire;
use crate::handle::{Handle, Link};

/// A request for the permits of several limiters and keys, each with its own cost. It gets all of
/// them, or consumes nothing.
///
/// The order in which links are listed only numbers them, so chains cannot deadlock. A limiter
/// that is listed twice is asked for the sum. To use the same limiters for many requests, see
/// [`PreparedChain`].
///
/// ```
/// use permitbook::{Chain, Keyed, Limiter};
///
/// let site = Limiter::new("100/min".parse()?)?;
/// let per_user = Keyed::<String>::new("1/min".parse()?)?;
/// let request = |user| Chain::new().take(&site, 1).take(per_user.key(user), 1).try_acquire();
///
/// assert!(request("ann").is_ok());
/// assert_eq!(request("ann").unwrap_err().link(), Some(1));
/// assert_eq!(site.stats().available, 99);
/// # Ok::<(), permitbook::ConfigError>(())
/// ```
#[derive(Default)]
#[must_use = "a chain requests nothing until it is acquired"]
pub struct Chain<'a, 'k> {
    handles: PerLink<Handle<'a>>,
    layout: Layout,
    keys: PhantomData<&'k ()>,
}

impl<'a, 'k> Chain<'a, 'k> {
    /// Creates a chain with no links, which is always granted.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a link whose `permits` are charged when the chain is granted.
    #[inline(always)]
    pub fn take(mut self, link: impl Into<Link<'a, 'k>>, permits: u64) -> Self {
        self.push_take(link, permits);
        self
    }

    /// Adds a link whose `estimate` is held until it is [settled](ChainLease::settle).
    #[inline(always)]
    pub fn reserve(mut self, link: impl Into<Link<'a, 'k>>, estimate: u64) -> Self {
        self.push_reserve(link, estimate);
        self
    }

    /// [`take`](Self::take) in place, for a chain that is built in a loop.
    #[inline(always)]
    pub fn push_take(&mut self, link: impl Into<Link<'a, 'k>>, permits: u64) {
        self.push(link.into(), permits, false);
    }

    /// [`reserve`](Self::reserve) in place.
    #[inline(always)]
    pub fn push_reserve(&mut self, link: impl Into<Link<'a, 'k>>, estimate: u64) {
        self.push(link.into(), estimate, true);
    }

    /// Takes every link's permits if all are free and no waiter comes first. It never waits.
    ///
    /// # Errors
    /// A [`Refusal`] that names its [link](Refusal::link), and is counted only there. If several
    /// links refuse, it is the one that can never grant, or else the one with the longest wait.
    #[inline]
    pub fn try_acquire(self) -> Result<ChainLease<'a>, Refusal> {
        self.try_acquire_with_quotas(&mut [])
    }

    /// Like [`try_acquire`](Self::try_acquire), and atomically reads the quota that then remains on
    /// each link into `quotas`, in the order listed. Links beyond its length are not read.
    ///
    /// # Errors
    /// As for [`try_acquire`](Self::try_acquire).
    #[inline]
    pub fn try_acquire_with_quotas(
        mut self,
        quotas: &mut [Quota],
    ) -> Result<ChainLease<'a>, Refusal> {
        protocol::try_acquire(&mut self.handles, self.layout, quotas, OnRefusal::Finish)?;
        Ok(ChainLease::new(self.handles))
    }

    /// Waits for every link: `.await` it, or call [`.wait()`](Acquire::wait) on a thread.
    ///
    /// It queues on one link at a time, keys first and timed limits before concurrency, and holds
    /// the permits of the links that it has passed. Each link's queue is fair; no order is
    /// guaranteed across links. Nothing is charged until every link can grant, so a chain that is
    /// dropped, cancelled or timed out consumes nothing. The request does not borrow the keys.
    #[inline]
    pub fn acquire(self) -> Acquire<'a, ChainLease<'a>> {
        Acquire::new(ChainRequest::new(self.handles, self.layout))
    }

    #[inline(always)]
    fn push(&mut self, link: Link<'a, 'k>, permits: u64, reserves: bool) {
        let handle = link
            .0
            .map(|request| request.with_permits(permits, reserves));
        let earlier = self.handles.iter().map(|earlier| earlier.shard.get());
        self.layout.push(earlier, handle.shard.get(), reserves);
        self.handles.push(handle);
    }
}

impl fmt::Debug for Chain<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Chain")
            .field("links", &self.handles.len())
            .finish()
    }
}
