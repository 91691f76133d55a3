//! A chain whose limiters are fixed, and that is called with keys and costs.

use std::fmt;
use std::sync::Arc;

use permitbook_core::{ConfigError, Quota, Refusal};

use super::future::ChainRequest;
use super::layout::Layout;
use super::lease::ChainLease;
use super::lock_set::{Entry, PerLink};
use super::protocol::{self, Attempt, OnRefusal};
use crate::acquire::Acquire;
use crate::handle::{Handle, Request};
use crate::keyed::{AsKey, Key, Keyed};
use crate::limiter::Limiter;
use crate::shard::{Shard, Slot};

/// A [`Chain`](crate::Chain) that is validated and analyzed once, and then called with a key for
/// each keyed link and a cost for each link. It owns clones of its limiters.
///
/// ```
/// use permitbook::{Keyed, Limiter, PreparedChain};
///
/// let per_user = Keyed::<String>::new("2/min".parse()?)?;
/// let tokens = Limiter::new("30k/min".parse()?)?;
/// let chain = PreparedChain::builder().take(&per_user).reserve(&tokens).build()?;
///
/// let mut lease = chain.try_acquire(&["ann"], &[1, 1_500])?;
/// lease.settle_at(1, 400)?;
/// assert_eq!(tokens.stats().available, 29_600);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Panics
/// Each call panics, before it takes anything, unless `keys` has one key for each keyed link and
/// `costs` one cost for each link, both in the order listed.
pub struct PreparedChain<K = ()> {
    links: Box<[PreparedLink<K>]>,
    key_count: usize,
    layout: Layout,
}

/// One link of a [`PreparedChain`]: a [`&Limiter`](Limiter) or a [`&Keyed`](Keyed).
pub struct PreparedLink<K> {
    target: Target<K>,
    /// The limiter's shard. For a key, it is a placeholder until the key is looked up.
    shard: Arc<Shard>,
    /// It has the link's flags, the shard's own slot and no permits.
    template: Request,
}

enum Target<K> {
    Limiter(Limiter),
    Keyed(Keyed<K>),
}

impl<K> PreparedLink<K> {
    fn new(target: Target<K>, shard: &Arc<Shard>) -> Self {
        Self {
            target,
            shard: shard.clone(),
            template: Request::new(Slot::OWN),
        }
    }

    /// See [`Link::no_wait`](crate::Link::no_wait).
    #[must_use]
    pub fn no_wait(self) -> Self {
        Self {
            template: self.template.with_may_wait(false),
            ..self
        }
    }
}

impl<K> From<&Limiter> for PreparedLink<K> {
    fn from(limiter: &Limiter) -> Self {
        Self::new(Target::Limiter(limiter.clone()), &limiter.shard)
    }
}

impl<K> From<&Keyed<K>> for PreparedLink<K> {
    fn from(keyed: &Keyed<K>) -> Self {
        Self::new(Target::Keyed(keyed.clone()), &keyed.space.shards[0])
    }
}

impl<K: Key> PreparedChain<K> {
    /// Returns a builder with no links.
    pub fn builder() -> PreparedChainBuilder<K> {
        PreparedChainBuilder { links: Vec::new() }
    }

    /// See [`Chain::try_acquire`](crate::Chain::try_acquire).
    ///
    /// # Errors
    /// The [`Refusal`] of one link.
    #[inline]
    pub fn try_acquire<Q: AsKey<K> + ?Sized>(
        &self,
        keys: &[&Q],
        costs: &[u64],
    ) -> Result<ChainLease<'_>, Refusal> {
        self.try_acquire_with_quotas(keys, costs, &mut [])
    }

    /// See [`Chain::try_acquire_with_quotas`](crate::Chain::try_acquire_with_quotas).
    ///
    /// # Errors
    /// The [`Refusal`] of one link.
    #[inline]
    pub fn try_acquire_with_quotas<Q: AsKey<K> + ?Sized>(
        &self,
        keys: &[&Q],
        costs: &[u64],
        quotas: &mut [Quota],
    ) -> Result<ChainLease<'_>, Refusal> {
        let mut handles = PerLink::new();
        self.decide(keys, costs, quotas, &mut handles)?;
        Ok(ChainLease::new(handles))
    }

    /// See [`Chain::acquire`](crate::Chain::acquire).
    #[inline]
    pub fn acquire<Q: AsKey<K> + ?Sized>(
        &self,
        keys: &[&Q],
        costs: &[u64],
    ) -> Acquire<'_, ChainLease<'_>> {
        let mut handles = PerLink::new();
        self.check_counts(keys.len(), costs.len());
        self.create_handles(costs, &mut handles);
        self.pin_keys(keys, &mut handles);
        Acquire::new(ChainRequest::new(handles, self.layout))
    }

    #[inline(never)]
    fn decide<'a, Q: AsKey<K> + ?Sized>(
        &'a self,
        keys: &[&Q],
        costs: &[u64],
        quotas: &mut [Quota],
        handles: &mut PerLink<Handle<'a>>,
    ) -> Result<(), Refusal> {
        self.check_counts(keys.len(), costs.len());
        let Some(index) = self.layout.sole_key() else {
            self.create_handles(costs, handles);
            self.pin_keys(keys, handles);
            return protocol::try_acquire(handles, self.layout, quotas, OnRefusal::Finish);
        };
        // Knowing the key's type, this can look it up under the lock that decides it.
        let Target::Keyed(keyed) = &self.links[index].target else {
            unreachable!("link {index} is the sole key");
        };
        // The key's cache misses overlap with the creation of the handles.
        let (shard, hash) = keyed.space.find_shard(keys[0]);
        self.create_handles(costs, handles);
        let handles = &mut handles[..];
        let template = handles[index].request;
        // A key that is too small for its cost is stored only if its quota is needed.
        let min_capacity = if quotas.is_empty() {
            template.permits
        } else {
            0
        };
        let mut attempt = Attempt::new(self.layout, quotas, OnRefusal::Finish);
        let (attempt_ref, others) = (&mut attempt, &*handles);
        let (request, ()) = keyed.space.update(
            shard,
            (keys[0], hash),
            min_capacity,
            #[inline(always)]
            move |state, request| {
                let key = Entry::new(request.with_terms_of(template), index);
                (attempt_ref.decide_with_sole_key(others, key, state), ())
            },
        );
        handles[index] = Handle::new(shard, request);
        attempt.finish(handles)
    }

    #[inline]
    fn check_counts(&self, key_count: usize, cost_count: usize) {
        assert!(
            key_count == self.key_count && cost_count == self.links.len(),
            "the chain takes {} keys and {} costs, but got {key_count} and {cost_count}",
            self.key_count,
            self.links.len(),
        );
    }

    /// Creates a handle for each link. Those of the keyed links are placeholders.
    #[inline]
    fn create_handles<'a>(&'a self, costs: &[u64], handles: &mut PerLink<Handle<'a>>) {
        for (link, &cost) in self.links.iter().zip(costs) {
            handles.push(Handle::new(
                &link.shard,
                link.template.with_permits(cost, false),
            ));
        }
    }

    /// Replaces the placeholders in `handles` with the handles of `keys`.
    #[inline]
    fn pin_keys<'a, Q: AsKey<K> + ?Sized>(&'a self, keys: &[&Q], handles: &mut [Handle<'a>]) {
        let mut keys = keys.iter();
        for (link, handle) in self.links.iter().zip(handles) {
            if let Target::Keyed(keyed) = &link.target
                && let Some(key) = keys.next()
            {
                *handle = (keyed.key(*key).0).map(|request| request.with_terms_of(handle.request));
            }
        }
    }
}

impl<K> fmt::Debug for PreparedChain<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PreparedChain").field(&self.links).finish()
    }
}

impl<K> fmt::Debug for PreparedLink<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.target {
            Target::Limiter(limiter) => limiter.fmt(f),
            Target::Keyed(keyed) => keyed.fmt(f),
        }
    }
}

/// The links of a [`PreparedChain`], from [`PreparedChain::builder`].
#[derive(Debug)]
#[must_use = "a builder does nothing until it is built"]
pub struct PreparedChainBuilder<K> {
    links: Vec<PreparedLink<K>>,
}

impl<K: Key> PreparedChainBuilder<K> {
    /// Adds a link whose cost is charged when the chain is granted.
    pub fn take(mut self, link: impl Into<PreparedLink<K>>) -> Self {
        self.links.push(link.into());
        self
    }

    /// Adds a link whose cost is an estimate, held until it is [settled](ChainLease::settle_at).
    pub fn reserve(self, link: impl Into<PreparedLink<K>>) -> Self {
        let mut link = link.into();
        link.template = link.template.with_permits(0, true);
        self.take(link)
    }

    /// Builds the chain.
    ///
    /// # Errors
    /// If it has no links, since it would limit nothing.
    pub fn build(self) -> Result<PreparedChain<K>, ConfigError> {
        if self.links.is_empty() {
            return Err(ConfigError::new("links", "a chain needs at least one"));
        }
        let mut layout = Layout::default();
        for (index, link) in self.links.iter().enumerate() {
            let earlier = self.links[..index].iter().map(|earlier| &*earlier.shard);
            layout.push(earlier, &link.shard, link.template.reserves());
        }
        let is_keyed = |link: &&PreparedLink<K>| matches!(link.target, Target::Keyed(_));
        Ok(PreparedChain {
            layout,
            key_count: self.links.iter().filter(is_keyed).count(),
            links: self.links.into(),
        })
    }
}
