//! The view of a request that rules and hooks are given.

use std::net::IpAddr;
use std::sync::Arc;

#[cfg(feature = "axum")]
use axum::extract::{MatchedPath, NestedPath, OriginalUri};
use http::request::Parts;
use http::uri::Authority;
use http::{Extensions, HeaderMap, HeaderValue, Method, Request, Uri};
use permitbook_policy::{Address, Attributes, Protocol};

/// The protocol whose rules read a [`RequestHead`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Http;

impl Protocol for Http {
    type Request<'a> = RequestHead<'a>;
}

/// A named limit on HTTP requests. [`permitbook_policy::Rule`] lists its methods.
pub type Rule = permitbook_policy::Rule<Http>;

/// How a [`Rule`] tells one client from another. [`permitbook_policy::Key`] lists its methods.
pub type Key = permitbook_policy::Key<Http>;

/// Finds the client's address, behind any trusted proxies.
pub(crate) trait AddressResolver: Send + Sync {
    fn resolve_address(&self, request: &RequestHead<'_>) -> Option<Address>;
}

/// A request without its body, as rules and hooks see it.
///
/// It has no `Debug` form, so that its credentials cannot reach a log by accident.
#[derive(Clone, Copy)]
pub struct RequestHead<'a> {
    pub(crate) method: &'a Method,
    pub(crate) uri: &'a Uri,
    pub(crate) headers: &'a HeaderMap,
    pub(crate) extensions: &'a Extensions,
    resolver: Option<&'a Arc<dyn AddressResolver>>,
    /// The name and value of an attribute that a handler found.
    pub(crate) extra_attribute: Option<&'a (&'a str, &'a str)>,
}

impl<'a> RequestHead<'a> {
    #[inline]
    pub(crate) fn new(
        method: &'a Method,
        uri: &'a Uri,
        headers: &'a HeaderMap,
        extensions: &'a Extensions,
    ) -> Self {
        Self {
            method,
            uri,
            headers,
            extensions,
            resolver: None,
            extra_attribute: None,
        }
    }

    #[inline]
    pub(crate) fn with_resolver<'r>(
        self,
        resolver: Option<&'r Arc<dyn AddressResolver>>,
    ) -> RequestHead<'r>
    where
        'a: 'r,
    {
        RequestHead { resolver, ..self }
    }

    pub(crate) fn without_resolver(self) -> Self {
        self.with_resolver(None)
    }

    /// The request's method.
    pub fn method(&self) -> &'a Method {
        self.method
    }

    /// The request's URI.
    pub fn uri(&self) -> &'a Uri {
        self.uri
    }

    /// The request's headers.
    pub fn headers(&self) -> &'a HeaderMap {
        self.headers
    }

    /// What earlier layers, or the caller, attached to the request.
    pub fn extensions(&self) -> &'a Extensions {
        self.extensions
    }

    /// Returns the client's address as the server layer resolves it, behind any trusted proxies. On
    /// a client, and in the `peer_address` hook, it is `None`.
    pub fn client_address(&self) -> Option<IpAddr> {
        permitbook_policy::Request::address(self).map(Address::to_ip)
    }

    /// Returns the whole path, if an axum router has removed a prefix from the URI.
    #[inline]
    fn find_original_path(&self) -> Option<&'a str> {
        cfg_select! {
            feature = "axum" => {
                self.extensions.get::<NestedPath>()?;
                Some(self.extensions.get::<OriginalUri>()?.0.path())
            }
            _ => None,
        }
    }
}

impl<'a, B> From<&'a Request<B>> for RequestHead<'a> {
    #[inline]
    fn from(request: &'a Request<B>) -> Self {
        let (headers, extensions) = (request.headers(), request.extensions());
        Self::new(request.method(), request.uri(), headers, extensions)
    }
}

impl<'a> From<&'a Parts> for RequestHead<'a> {
    fn from(parts: &'a Parts) -> Self {
        Self::new(&parts.method, &parts.uri, &parts.headers, &parts.extensions)
    }
}

impl permitbook_policy::Request for RequestHead<'_> {
    #[inline]
    fn method(&self) -> Option<&str> {
        Some(self.method.as_str())
    }

    #[inline]
    fn path(&self) -> Option<&str> {
        Some(self.find_original_path().unwrap_or(self.uri.path()))
    }

    #[inline]
    fn nested_path(&self) -> Option<&str> {
        self.find_original_path().map(|_| self.uri.path())
    }

    #[cfg(feature = "axum")]
    fn route(&self) -> Option<&str> {
        self.extensions.get().map(MatchedPath::as_str)
    }

    fn authority(&self) -> Option<&str> {
        self.uri.authority().map(Authority::as_str)
    }

    fn header_values(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        self.headers.get_all(name).iter().map(HeaderValue::as_bytes)
    }

    #[inline]
    fn address(&self) -> Option<Address> {
        self.resolver?.resolve_address(self)
    }

    #[inline]
    fn extension<T: Send + Sync + 'static>(&self) -> Option<&T> {
        self.extensions.get()
    }

    fn attribute(&self, name: &str) -> Option<&str> {
        match self.extra_attribute {
            Some((extra_name, value)) if extra_name.eq_ignore_ascii_case(name) => Some(value),
            _ => self.extensions.get::<Attributes>()?.get(name),
        }
    }
}
