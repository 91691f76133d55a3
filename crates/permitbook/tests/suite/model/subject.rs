//! The ways to reach one real limit, behind one face.

use std::cell::Cell;
use std::num::NonZeroU16;
use std::time::Duration;

use permitbook::{
    Acquire, CancelToken, Chain, ChainLease, Headroom, Keyed, Lease, Limit, Limiter, Link,
    ManualClock, Order, PreparedChain, PreparedLink, Refusal, Reservation, Tenant, Tier,
};

use super::{MAX_KEYS, Request};

const KEY: &u64 = &0;

#[derive(Clone, Copy, PartialEq)]
pub enum Via {
    Limiter,
    Chain,
    /// Changes are made to all keys.
    Key,
    /// Changes are made to this key alone.
    KeyWithOwnLimit,
    /// The key's limit comes from its tier, and changes are made to this key alone.
    TieredKey,
    /// A chain whose only link is the key. Changes are made to all keys.
    KeyedChain,
    /// A prepared chain whose only link is the limiter.
    PreparedChain,
    /// A prepared chain whose only link is the key. Changes are made to all keys.
    PreparedKeyedChain,
}

pub struct Subject {
    via: Via,
    limiter: Limiter,
    keyed: Keyed<u64>,
    /// The chain that takes, and the chain that reserves.
    prepared: [PreparedChain<u64>; 2],
    /// Granted and refused to other keys, and so left out of the statistics.
    others: Cell<(u64, u64)>,
}

#[allow(clippy::large_enum_variant, reason = "a test keeps only a few")]
pub enum Grant<'a> {
    Lease(Lease<'a>),
    Reservation(Reservation<'a>),
    Chain(ChainLease<'a>),
}

impl Grant<'_> {
    pub fn finish(self, actual: Option<u64>) {
        match (self, actual) {
            (Self::Reservation(reservation), Some(actual)) => reservation.settle(actual),
            (Self::Chain(mut lease), Some(actual)) => lease.settle_at(0, actual).unwrap(),
            (Self::Lease(lease), _) => drop(lease),
            _ => {}
        }
    }
}

impl Subject {
    pub fn new(
        via: Via,
        limit: Limit,
        queue_limit: u64,
        order: Order,
        clock: &ManualClock,
    ) -> Self {
        let limiter = Limiter::builder(limit.clone()).queue(queue_limit, order);
        let limiter = limiter.clock(clock.clone()).build().unwrap();
        let keyed = if via == Via::TieredKey {
            // Even keys share the tier, and odd keys are under an unrelated default limit.
            Keyed::builder(Limit::per_second(3)).tiers(move |key: &u64| match key % 2 {
                0 => Tier::Limit(limit.clone()),
                _ => Tier::Default,
            })
        } else {
            Keyed::builder(limit)
        };
        let keyed = keyed.max_keys(MAX_KEYS).queue(queue_limit, order);
        let keyed = keyed.clock(clock.clone()).build().unwrap();
        let link = || match via {
            Via::PreparedKeyedChain => PreparedLink::from(&keyed),
            _ => PreparedLink::from(&limiter),
        };
        let builders = [
            PreparedChain::builder().take(link()),
            PreparedChain::builder().reserve(link()),
        ];
        Self {
            via,
            limiter,
            keyed,
            prepared: builders.map(|builder| builder.build().unwrap()),
            others: Cell::default(),
        }
    }

    fn is_keyed(&self) -> bool {
        !matches!(self.via, Via::Limiter | Via::Chain | Via::PreparedChain)
    }

    fn chain(&self, request: Request) -> Chain<'_, '_> {
        let link = if self.is_keyed() {
            self.keyed.key(KEY)
        } else {
            Link::from(&self.limiter)
        };
        let link = link.priority(request.priority);
        if request.reserves {
            Chain::new().reserve(link, request.permits)
        } else {
            Chain::new().take(link, request.permits)
        }
    }

    /// Returns the prepared chain for `request`, and the keys to call it with.
    fn select_prepared(&self, request: Request) -> (&PreparedChain<u64>, &[&u64]) {
        let keys: &[&u64] = if self.is_keyed() { &[KEY] } else { &[] };
        (&self.prepared[usize::from(request.reserves)], keys)
    }

    pub fn try_now(&self, request: Request) -> Result<Grant<'_>, Refusal> {
        let (limiter, keyed, permits) = (&self.limiter, &self.keyed, request.permits);
        match (self.via, request.reserves) {
            _ if request.priority > 0 => self.chain(request).try_acquire().map(Grant::Chain),
            (Via::PreparedChain | Via::PreparedKeyedChain, _) => {
                let (chain, keys) = self.select_prepared(request);
                chain.try_acquire(keys, &[permits]).map(Grant::Chain)
            }
            (Via::Chain | Via::KeyedChain, _) => {
                self.chain(request).try_acquire().map(Grant::Chain)
            }
            (Via::Limiter, false) => limiter.try_acquire(permits).map(Grant::Lease),
            (Via::Limiter, true) => limiter.try_reserve(permits).map(Grant::Reservation),
            (_, false) => keyed.try_acquire(KEY, permits).map(Grant::Lease),
            (_, true) => keyed.try_reserve(KEY, permits).map(Grant::Reservation),
        }
    }

    pub async fn wait(
        &self,
        request: Request,
        timeout: Option<Duration>,
        token: CancelToken,
    ) -> Result<Grant<'_>, Refusal> {
        macro_rules! wait {
            ($acquire:expr, $wrap:expr) => {{
                let mut acquire: Acquire<'_, _> =
                    $acquire.cancel_on(&token).priority(request.priority);
                if (request.tenant, request.weight) != (0, 1) {
                    let named = Some(request.tenant).filter(|tenant| *tenant > 0);
                    let tenant = named.map_or(Tenant::ANONYMOUS, Tenant::new);
                    acquire = acquire
                        .tenant(tenant.with_weight(NonZeroU16::new(request.weight).unwrap()));
                }
                match timeout {
                    Some(timeout) => acquire.timeout(timeout).await.map($wrap),
                    None => acquire.await.map($wrap),
                }
            }};
        }
        let (limiter, keyed, permits) = (&self.limiter, &self.keyed, request.permits);
        match (self.via, request.reserves) {
            (Via::PreparedChain | Via::PreparedKeyedChain, _) => {
                let (chain, keys) = self.select_prepared(request);
                wait!(chain.acquire(keys, &[permits]), Grant::Chain)
            }
            (Via::Chain | Via::KeyedChain, _) => wait!(self.chain(request).acquire(), Grant::Chain),
            (Via::Limiter, false) => wait!(limiter.acquire(permits), Grant::Lease),
            (Via::Limiter, true) => wait!(limiter.reserve(permits), Grant::Reservation),
            (_, false) => wait!(keyed.acquire(KEY, permits), Grant::Lease),
            (_, true) => wait!(keyed.reserve(KEY, permits), Grant::Reservation),
        }
    }

    /// Available, queued, granted and refused.
    pub fn stats(&self) -> [u64; 4] {
        let (own, all) = match self.is_keyed() {
            true => (self.keyed.stats_of(KEY), self.keyed.stats()),
            false => (self.limiter.stats(), self.limiter.stats()),
        };
        assert_eq!(own.queued, all.queued);
        let others = self.others.get();
        let (granted, refused) = (all.granted - others.0, all.refused - others.1);
        [own.available, own.queued, granted, refused]
    }

    /// New keys arrive, which makes the table grow and sweep.
    pub fn meet_other_keys(&self) {
        for _ in (0..8).filter(|_| self.is_keyed()) {
            let (granted, refused) = self.others.get();
            let key = 1 + granted + refused;
            self.others.set(match self.keyed.try_acquire(&key, 1) {
                Ok(_) => (granted + 1, refused),
                Err(_) => (granted, refused + 1),
            });
        }
    }

    pub fn replenish(&self) {
        match self.is_keyed() {
            true => self.keyed.replenish(),
            false => self.limiter.replenish(),
        };
    }

    pub fn charge(&self, permits: u64) {
        match self.is_keyed() {
            true => self.keyed.charge(KEY, permits).unwrap(),
            false => self.limiter.charge(permits),
        }
    }

    pub fn set_queue(&self, queue_limit: u64, order: Order) {
        match self.is_keyed() {
            true => self.keyed.set_queue(queue_limit, order),
            false => self.limiter.set_queue(queue_limit, order),
        }
    }

    pub fn set_headroom(&self, headroom: Headroom) {
        self.keyed.set_headroom(headroom);
        self.limiter.set_headroom(headroom);
    }

    pub fn reset(&self) {
        match self.is_keyed() {
            true => self.keyed.reset(KEY),
            false => self.limiter.reset(),
        }
    }

    pub fn pause_for(&self, pause: Duration) {
        match self.via {
            Via::Key | Via::KeyedChain | Via::PreparedKeyedChain => self.keyed.pause_for(pause),
            Via::KeyWithOwnLimit | Via::TieredKey => self.keyed.pause_key_for(KEY, pause).unwrap(),
            _ => self.limiter.pause_for(pause),
        }
    }

    pub fn set_limit(&self, limit: Limit) {
        match self.via {
            Via::Key | Via::KeyedChain | Via::PreparedKeyedChain => {
                self.keyed.set_limit(limit).unwrap()
            }
            Via::KeyWithOwnLimit | Via::TieredKey => self.keyed.set_key_limit(KEY, limit).unwrap(),
            _ => self.limiter.set_limit(limit).unwrap(),
        }
    }
}
