//! The types that can be keys, and the tiers that keys can be in.

use std::borrow::Borrow;
use std::ffi::{CStr, CString, OsStr, OsString};
use std::hash::Hash;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use permitbook_core::{AnyAlgorithm, Limit};

use super::short_key::ShortKey;
use crate::shard::LimitSource;

/// What a [`Keyed`](crate::Keyed) needs of its keys. Every type with these bounds implements it.
pub trait Key: Hash + Eq + Clone + Send + Sync + 'static {}

impl<K: Hash + Eq + Clone + Send + Sync + 'static> Key for K {}

/// A key, or a borrowed form of it that has the same hash.
///
/// Every key implements it for itself. `str`, `[T]`, `Path`, `OsStr` and `CStr` implement it for
/// their owned types, and `str` and `[T]` also for their `Arc` and `Box`.
pub trait AsKey<K>: Hash + Sync {
    /// Whether this is a form of `key`.
    fn equals_key(&self, key: &K) -> bool;

    /// Creates the key to store.
    fn to_key(&self) -> K;

    /// Overwrites `key`, reusing its memory where the type allows that.
    fn copy_into(&self, key: &mut K) {
        *key = self.to_key();
    }

    /// Returns the same as `ShortKey::from_key(&self.to_key())`, or `None`.
    #[doc(hidden)]
    #[inline]
    fn to_short_key(&self) -> Option<ShortKey> {
        None
    }

    /// The limit of a [`WithLimit`](crate::WithLimit).
    #[doc(hidden)]
    #[inline(always)]
    fn requested_limit(&self) -> Option<&Limit> {
        None
    }
}

macro_rules! impl_as_key {
    (<$($parameter:ident)?> $borrowed:ty => $owned:ty $(, $to_short_key:path)?) => {
        impl<$($parameter: Key)?> AsKey<$owned> for $borrowed {
            #[inline]
            fn equals_key(&self, key: &$owned) -> bool {
                Borrow::<Self>::borrow(key) == self
            }

            #[inline]
            fn to_key(&self) -> $owned {
                self.to_owned()
            }

            #[inline]
            fn copy_into(&self, key: &mut $owned) {
                self.clone_into(key);
            }

            $(#[inline]
            fn to_short_key(&self) -> Option<ShortKey> {
                $to_short_key(self)
            })?
        }
    };
}

macro_rules! impl_as_pointer_key {
    (<$($parameter:ident)?> $borrowed:ty => $pointer:ty $(, $to_short_key:path)?) => {
        impl<$($parameter: Key)?> AsKey<$pointer> for $borrowed {
            #[inline]
            fn equals_key(&self, key: &$pointer) -> bool {
                **key == *self
            }

            #[inline]
            fn to_key(&self) -> $pointer {
                self.into()
            }

            $(#[inline]
            fn to_short_key(&self) -> Option<ShortKey> {
                $to_short_key(self)
            })?
        }
    };
}

impl_as_key!(<K> K => K, ShortKey::from_key);
impl_as_key!(<> str => String, ShortKey::from_text);
impl_as_key!(<T> [T] => Vec<T>);
impl_as_key!(<> Path => PathBuf);
impl_as_key!(<> OsStr => OsString);
impl_as_key!(<> CStr => CString);
impl_as_pointer_key!(<> str => Arc<str>, ShortKey::from_text);
impl_as_pointer_key!(<> str => Box<str>, ShortKey::from_text);
impl_as_pointer_key!(<T> [T] => Arc<[T]>);
impl_as_pointer_key!(<T> [T] => Box<[T]>);

/// Which limit a key is under. See [`KeyedBuilder::tiers`](crate::KeyedBuilder::tiers).
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tier {
    /// The limit that the [`Keyed`](crate::Keyed) was built with, or last set to.
    #[default]
    Default,
    /// This limit. If it is invalid, the key's requests are refused as `InvalidTier`.
    Limit(Limit),
    /// No limit: the key is always granted unless the limiter is paused or closed, and is not stored.
    Exempt,
}

/// A [`Tier`], or the limit of a `WithLimit`, validated.
pub(super) enum ResolvedTier {
    Default,
    Limit(AnyAlgorithm, LimitSource),
    Exempt,
    Invalid,
}

pub(super) type TierFunction<K> = Box<dyn Fn(&K) -> Tier + Send + Sync>;
