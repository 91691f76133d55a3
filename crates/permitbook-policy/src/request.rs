//! What rules read from a request.

use std::borrow::Cow;
use std::ops::Deref;
use std::sync::Arc;
use std::{fmt, iter};

use permitbook::Limit;

use crate::address::Address;

/// A marker type that names the request type of a set of rules.
pub trait Protocol: Copy + Eq + Send + Sync + 'static {
    /// The type that closures of rules are given.
    type Request<'a>: Request;
}

/// A request as rules read it. By default it has none of these parts.
pub trait Request {
    /// The method. Without one, rules that list methods do not apply.
    fn method(&self) -> Option<&str> {
        None
    }

    /// The whole path, undecoded and without the query. Without one, rules that list paths or
    /// routes do not apply.
    fn path(&self) -> Option<&str> {
        None
    }

    /// The rest of the path, inside a nested router.
    fn nested_path(&self) -> Option<&str> {
        None
    }

    /// The pattern that the application's router matched.
    fn route(&self) -> Option<&str> {
        None
    }

    /// The host and optional port of the request's URI. Without it, the `host` header is read.
    fn authority(&self) -> Option<&str> {
        None
    }

    /// Returns every value of the header `name`, which is in lower case.
    fn header_values(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        _ = name;
        iter::empty()
    }

    /// The client's address, behind any trusted proxies.
    fn address(&self) -> Option<Address> {
        None
    }

    /// Returns the value of type `T` that is attached to the request.
    fn extension<T: Send + Sync + 'static>(&self) -> Option<&T> {
        None
    }

    /// Returns the value of the attribute `name`, by default from the [`Attributes`] extension.
    fn attribute(&self, name: &str) -> Option<&str> {
        self.extension::<Attributes>()?.get(name)
    }

    /// The name of the request's tier, by default from the [`TierName`] extension.
    fn tier(&self) -> Option<&str> {
        Some(&self.extension::<TierName>()?.0)
    }
}

/// A request extension that selects one of each rule's [tiers](crate::Rule::tier), by name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TierName(pub Cow<'static, str>);

impl TierName {
    /// Names a tier.
    pub fn new(name: impl Into<Cow<'static, str>>) -> Self {
        Self(name.into())
    }
}

/// A request extension with the values of [attribute keys](crate::Key::attribute), such as the
/// signed-in user. Names are compared without case.
#[derive(Clone, Default)]
pub struct Attributes(Vec<(Cow<'static, str>, String)>);

impl Attributes {
    /// Creates an empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the attribute `name`.
    #[must_use]
    pub fn with(mut self, name: impl Into<Cow<'static, str>>, value: impl ToString) -> Self {
        self.0.push((name.into(), value.to_string()));
        self
    }

    /// Returns the value that was last set for `name`.
    pub fn get(&self, name: &str) -> Option<&str> {
        let entry = (self.0.iter()).rfind(|(other, _)| other.eq_ignore_ascii_case(name))?;
        Some(&entry.1)
    }
}

/// Values are left out, since they may be secrets.
impl fmt::Debug for Attributes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.0.iter().map(|(name, _)| name);
        f.debug_set().entries(names).finish()
    }
}

/// A request extension with limits that were negotiated for the request's key.
///
/// Each replaces the limit of one keyed rule, or of its tier, and the key keeps its usage. A tier
/// that is denied or exempt stays so. A limit that the rule cannot apply is refused as
/// `InvalidTier`: an invalid one, one for an overall rule, or a concurrency limit for a timed rule.
#[derive(Clone, Debug, Default)]
pub struct CustomLimits(Vec<(Cow<'static, str>, Arc<Limit>)>);

impl CustomLimits {
    /// Creates an empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the limit under the rule named `rule`.
    #[must_use]
    pub fn with(
        mut self,
        rule: impl Into<Cow<'static, str>>,
        limit: impl Into<Arc<Limit>>,
    ) -> Self {
        self.0.push((rule.into(), limit.into()));
        self
    }

    pub(crate) fn get(&self, rule: &str) -> Option<&Arc<Limit>> {
        let entry = (self.0.iter()).rfind(|(name, _)| name.eq_ignore_ascii_case(rule))?;
        Some(&entry.1)
    }
}

/// A user's closure. Two are equal if one is a clone of the other.
pub(crate) struct Callback<F: ?Sized>(pub(crate) Arc<F>);

impl<F: ?Sized> Clone for Callback<F> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<F: ?Sized> PartialEq for Callback<F> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<F: ?Sized> Deref for Callback<F> {
    type Target = F;

    fn deref(&self) -> &F {
        &self.0
    }
}

/// A closure that computes a `T` from a request.
pub(crate) type RequestFn<P, T> =
    Callback<dyn for<'a> Fn(&<P as Protocol>::Request<'a>) -> T + Send + Sync>;
