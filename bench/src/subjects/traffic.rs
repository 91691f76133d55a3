//! Sets of keys, and the order in which calls come for them.

use std::borrow::Borrow;
use std::sync::Arc;

use super::{GOVERNOR_AHASH, Key, RateConfig, TryAcquireKey, pseudo_random_index};
use crate::{Call, Candidate, Outcome, Row, calls};

/// Keys numbered from 0, and how one is picked for a call.
pub trait Traffic: Clone + Send + Sync + 'static {
    /// The type of the keys.
    type Key: Key;

    /// How many keys there are.
    fn count(&self) -> u64;

    /// The key with this number.
    fn key(&self, number: u64) -> impl Borrow<Self::Key>;

    /// The number of a call's key. By default each is as likely as any other.
    #[inline]
    fn pick(&self, call: Call) -> u64 {
        pseudo_random_index(unique_call_id(call), self.count())
    }

    /// A candidate that asks `subject` for one permit, after taking `used_permits` from every key.
    fn build_candidate(
        &self,
        outcome: Outcome,
        used_permits: u32,
        subject: impl TryAcquireKey<Self::Key>,
    ) -> Candidate<'static> {
        self.build_candidate_with(outcome, used_permits, subject, |subject, key| {
            subject.try_take(key, 1)
        })
    }

    /// The same, asking by `acquire`.
    fn build_candidate_with<S: TryAcquireKey<Self::Key>>(
        &self,
        outcome: Outcome,
        used_permits: u32,
        subject: S,
        acquire: impl Fn(&S, &Self::Key) -> bool + Sync + 'static,
    ) -> Candidate<'static> {
        for number in 0..self.count() {
            subject.consume_permits(self.key(number).borrow(), used_permits);
        }
        let traffic = self.clone();
        calls(outcome, move |call| {
            acquire(&subject, traffic.key(traffic.pick(call)).borrow())
        })
    }

    /// Adds this key type's target against governor, and 1× against governor with aHash.
    fn add_key_targets<'a>(&self, row: Row<'a>) -> Row<'a> {
        row.target_against("governor", Self::Key::TARGET_RATIO)
            .target_against(GOVERNOR_AHASH, 1.0)
    }

    /// `ours` beside each peer that has a timed limit per key.
    fn compare_with_peers(
        &self,
        outcome: Outcome,
        used_permits: u32,
        ours: Candidate<'static>,
        config: RateConfig,
    ) -> Row<'static> {
        Row::new(ours)
            .peer(
                "governor",
                self.build_candidate(outcome, used_permits, config.keyed_governor()),
            )
            .peer(
                GOVERNOR_AHASH,
                self.build_candidate(outcome, used_permits, config.keyed_governor_ahash()),
            )
            .peer(
                "rate-net",
                self.build_candidate(outcome, used_permits, config.keyed_rate_net()),
            )
            .peer(
                "throttle-net",
                self.build_candidate(outcome, used_permits, config.keyed_throttle_net()),
            )
    }
}

/// A number that no other call of any thread has.
#[inline]
pub fn unique_call_id(call: Call) -> u64 {
    (call.thread as u64) << 48 | call.index
}

/// This many integer keys, with gaps between them.
#[derive(Debug, Clone, Copy)]
pub struct Integers(pub u64);

impl Traffic for Integers {
    type Key = u64;

    #[inline]
    fn count(&self) -> u64 {
        self.0
    }

    #[inline]
    fn key(&self, number: u64) -> impl Borrow<u64> {
        number * 4096 + 7
    }
}

/// String keys.
#[derive(Debug, Clone)]
pub struct Strings(Arc<[String]>);

impl Strings {
    /// `count` keys of 6 to 12 bytes, like user names.
    pub fn short(count: u64) -> Self {
        Self(
            (0..count)
                .map(|number| format!("user-{}", number * 37))
                .collect(),
        )
    }

    /// `count` keys of 90 to 250 bytes that differ only towards the end, like URLs.
    pub fn long(count: u64) -> Self {
        let key = |number| {
            let path = "/segment".repeat(7 + pseudo_random_index(number, 20) as usize);
            format!("https://tenant.example.com/api/v2{path}/{number}")
        };
        Self((0..count).map(key).collect())
    }
}

impl Traffic for Strings {
    type Key = String;

    #[inline]
    fn count(&self) -> u64 {
        self.0.len() as u64
    }

    #[inline]
    fn key(&self, number: u64) -> impl Borrow<String> {
        &self.0[number as usize]
    }
}

/// The same keys with a few hot ones: about as many calls go to each doubling of rank (Zipf's law).
#[derive(Debug, Clone)]
pub struct Skewed<T>(pub T);

impl<T: Traffic> Traffic for Skewed<T> {
    type Key = T::Key;

    #[inline]
    fn count(&self) -> u64 {
        self.0.count()
    }

    #[inline]
    fn key(&self, number: u64) -> impl Borrow<T::Key> {
        self.0.key(number)
    }

    #[inline]
    fn pick(&self, call: Call) -> u64 {
        self.0.pick(call) >> pseudo_random_index(!unique_call_id(call), self.count().ilog2().into())
    }
}
