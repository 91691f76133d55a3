//! The layer that keeps a client inside someone else's quota.

mod pause;
#[cfg(feature = "reqwest")]
mod reqwest;
mod service;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, StatusCode};
use permitbook::{ConfigError, Limit};
use permitbook_policy::{Policy, PolicyBuilder};
use tower_layer::Layer;

use crate::common_methods::{common_builder_methods, common_layer_methods};
use crate::request::{Http, Key, Rule};
pub use pause::{parse_seconds, requested_pause, time_until};
use service::Client;
pub use service::{ClientFuture, ClientLimit};

/// Makes outgoing requests wait for their permits, and pauses when a server asks for it.
///
/// It is a tower layer and, with the `reqwest` feature, a `reqwest_middleware::Middleware`.
/// Clones share their counts. A request's permits are held until its response comes, because the
/// server counts it at some moment between the two.
#[derive(Clone, Debug)]
pub struct ClientLimitLayer {
    policy: Policy<Client>,
}

impl ClientLimitLayer {
    /// Allows `limit` to each host, under a rule named `per-host`.
    ///
    /// # Errors
    /// If the limit is not valid.
    pub fn per_host(limit: Limit) -> Result<Self, ConfigError> {
        let rule = Rule::new("per-host", Key::host(), limit);
        Self::builder().rule(rule).build()
    }

    /// Starts a layer with any rules and settings.
    pub fn builder() -> ClientLimitBuilder {
        ClientLimitBuilder::default()
    }

    common_layer_methods!();
}

impl<S> Layer<S> for ClientLimitLayer {
    type Service = ClientLimit<S>;

    fn layer(&self, inner: S) -> ClientLimit<S> {
        let policy = self.policy.clone();
        ClientLimit { inner, policy }
    }
}

/// Builds a [`ClientLimitLayer`].
#[derive(Default)]
#[must_use]
pub struct ClientLimitBuilder {
    client: Client,
    policy: PolicyBuilder<Http>,
}

impl ClientLimitBuilder {
    common_builder_methods!();

    /// Pauses for at most `cap`, whatever a server asks. The default is 10 minutes; zero ignores
    /// every request to pause.
    pub fn max_pause(mut self, cap: Duration) -> Self {
        self.client.max_pause = cap;
        self
    }

    /// Reads a vendor's own headers. `read` sees every response, and says how long to pause.
    /// Where it says `None`, the [standard headers](requested_pause) decide.
    pub fn pause_by(
        mut self,
        read: impl Fn(StatusCode, &HeaderMap) -> Option<Duration> + Send + Sync + 'static,
    ) -> Self {
        self.client.read_pause = Some(Arc::new(read));
        self
    }

    /// Checks the rules, and makes the layer.
    ///
    /// # Errors
    /// If there is no rule, or one is not valid. The error names it.
    pub fn build(self) -> Result<ClientLimitLayer, ConfigError> {
        let policy = self.policy.build(self.client)?;
        Ok(ClientLimitLayer { policy })
    }
}

impl fmt::Debug for ClientLimitBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientLimitBuilder")
            .field("policy", &self.policy)
            .finish_non_exhaustive()
    }
}
