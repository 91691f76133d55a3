//! The layer that protects a server.

mod address;
mod builder;
mod decision;
mod drain;
mod fields;
mod forwarded;
mod response;
mod service;
mod slot;
mod stall;
mod transfer;
mod upload;

use std::fmt;
use std::net::IpAddr;

use permitbook::{ConfigError, Limit};
use permitbook_policy::store::StoreError;
use permitbook_policy::{Policy, Usage};
use tower_layer::Layer;

use crate::call::LayerRole;
use crate::common_methods::common_layer_methods;
use crate::request::{Key, RequestHead, Rule};
pub use builder::ServerLimitBuilder;
pub use decision::{Granted, Refused};
pub use fields::Fields;
use service::Server;
pub use service::{ServerFuture, ServerLimit};
pub use slot::Slot;
pub(crate) use transfer::TransferGuard;
pub use upload::RequestBody;

/// Limits the requests that reach an axum, hyper or tonic service.
///
/// Clones, and every service made from them, share their counts. Keep a clone to change the
/// rules while the server runs.
///
/// ```
/// # use permitbook_http::ServerLimitLayer;
/// let app: axum::Router = axum::Router::new()
///     .route("/", axum::routing::get(async || "hello"))
///     .layer(ServerLimitLayer::per_client("100/min".parse()?)?);
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct ServerLimitLayer {
    policy: Policy<Server>,
}

impl ServerLimitLayer {
    /// Allows each client address `limit`, under a rule named `per-client`.
    ///
    /// # Errors
    /// If the limit is not valid.
    pub fn per_client(limit: Limit) -> Result<Self, ConfigError> {
        let rule = Rule::new("per-client", Key::address(), limit);
        Self::builder().rule(rule).build()
    }

    /// Starts a layer with any rules and settings.
    pub fn builder() -> ServerLimitBuilder {
        ServerLimitBuilder::default()
    }

    common_layer_methods!();

    /// Decides `request` without a tower service, and waits where its rules queue. It takes a
    /// reference to an [`http::Request`] with any body, or to its parts.
    ///
    /// # Errors
    /// If a rule rejects the request. The error has the response to send.
    pub fn decide<'a, R: Into<RequestHead<'a>>>(
        &'a self,
        request: R,
    ) -> impl Future<Output = Result<Granted, Refused>> + Send + use<'a, R> {
        decision::decide(&self.policy, request.into(), None)
    }

    /// Decides `request` under only the rules keyed by the attribute `name`, with `value` for it. It
    /// is for a key that the handler finds, such as a user name in the body. The layer skips those
    /// rules, since the request had no such attribute.
    ///
    /// # Errors
    /// If one of those rules rejects the request. The error has the response to send.
    pub fn decide_attribute<'a, R: Into<RequestHead<'a>>>(
        &'a self,
        request: R,
        name: &'a str,
        value: &'a str,
    ) -> impl Future<Output = Result<Granted, Refused>> + Send + use<'a, R> {
        decision::decide(&self.policy, request.into(), Some((name, value)))
    }

    /// Returns what the sender of `request` has left, and consumes nothing.
    ///
    /// It lists each keyed rule that would count the sender on some method and path, except for
    /// hidden and shadow rules and those keyed by route.
    ///
    /// # Errors
    /// If the store does not answer.
    pub fn usage<'a, R: Into<RequestHead<'a>>>(
        &self,
        request: R,
    ) -> impl Future<Output = Result<Vec<Usage>, StoreError>> + Send + use<R> {
        let rules = self.policy.load_rules();
        let resolver = rules.frontend().address_resolver();
        (self.policy).read_usage(&request.into().with_resolver(resolver))
    }

    /// Returns the client's address as the rules see it, behind any trusted proxies.
    pub fn client_address<'a>(&self, request: impl Into<RequestHead<'a>>) -> Option<IpAddr> {
        let rules = self.policy.load_rules();
        let resolver = rules.frontend().address_resolver();
        request.into().with_resolver(resolver).client_address()
    }
}

impl<S> Layer<S> for ServerLimitLayer {
    type Service = ServerLimit<S>;

    fn layer(&self, inner: S) -> ServerLimit<S> {
        let policy = self.policy.clone();
        ServerLimit { inner, policy }
    }
}

impl fmt::Debug for ServerLimitLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ServerLimitLayer")
            .field(&self.policy)
            .finish()
    }
}
