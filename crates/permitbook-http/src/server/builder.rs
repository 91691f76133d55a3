//! Setting up the server layer.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use permitbook::ConfigError;
use permitbook_policy::PolicyBuilder;

use super::address::AddressSettings;
use super::service::{Server, Settings};
use super::stall::StallMonitor;
use super::{Fields, ServerLimitLayer};
use crate::common_methods::common_builder_methods;
use crate::rejection::Rejection;
use crate::request::{Http, RequestHead};

/// Builds a [`ServerLimitLayer`].
#[derive(Default)]
#[must_use]
pub struct ServerLimitBuilder {
    policy: PolicyBuilder<Http>,
    address: AddressSettings,
    settings: Settings,
    stall_timeout: Option<Duration>,
}

impl ServerLimitBuilder {
    common_builder_methods!();

    /// Believes the forwarding header of requests from these addresses or networks, such as
    /// `10.0.0.0/8`. By default it is believed from nobody.
    pub fn trusted_proxies(mut self, networks: impl IntoIterator<Item: ToString>) -> Self {
        let networks = networks.into_iter().map(|network| network.to_string());
        self.address.trusted.extend(networks);
        self
    }

    /// Skips entries of the forwarding header, for proxies whose addresses are not known: the
    /// client is the entry at position `count` from the right. Google Cloud's load balancer needs 2.
    ///
    /// With [`trusted_proxies`](Self::trusted_proxies), the peer must be one of those, and their
    /// entries further left are skipped too. Without, every peer is trusted, so clients must have
    /// no route to the server except through the proxies.
    pub fn trusted_hops(mut self, count: usize) -> Self {
        self.address.hop_count = Some(count);
        self
    }

    /// Reads the client's address from this header, and no other, in place of `X-Forwarded-For`.
    /// `Forwarded` is read as RFC 7239 defines it, `CloudFront-Viewer-Address` as an address and a
    /// port, and any other as a list of addresses.
    pub fn forwarding_header(mut self, name: impl AsRef<str>) -> Self {
        self.address.header = Some(name.as_ref().to_owned());
        self
    }

    /// Counts IPv6 addresses that share their first `bits` as one client. The default is 56,
    /// which is what one subscriber is commonly given.
    pub fn ipv6_prefix(mut self, bits: u8) -> Self {
        self.policy = self.policy.ipv6_prefix(bits);
        self
    }

    /// Finds the address of the connection's other end with `find`, for a server that gives it
    /// in a way of its own.
    pub fn peer_address(
        mut self,
        find: impl Fn(&RequestHead<'_>) -> Option<IpAddr> + Send + Sync + 'static,
    ) -> Self {
        self.address.find_peer = Some(Box::new(find));
        self
    }

    /// Sets how long a request may wait on its client, with no data in either direction, before it
    /// loses its concurrency permits. The default is 8 s, and [`Duration::MAX`] means never.
    ///
    /// It applies while more than half of a rule's permits are in use. Before the response's head,
    /// the request body fails. After it, the request pauses until it has acquired permits again.
    pub fn stall_timeout(mut self, timeout: Duration) -> Self {
        self.stall_timeout = Some(timeout);
        self
    }

    /// Chooses the headers that tell clients about their limits.
    pub fn fields(mut self, fields: Fields) -> Self {
        self.settings.fields = fields;
        self
    }

    /// Puts every rule in [shadow mode](permitbook_policy::Rule::shadow), those set later too.
    pub fn shadow(mut self, shadow: bool) -> Self {
        self.policy = self.policy.shadow(shadow);
        self
    }

    /// Calls `report` for each request that a rule rejects, or that a shadow rule would reject.
    pub fn on_rejection(
        mut self,
        report: impl Fn(&Rejection, &RequestHead<'_>) + Send + Sync + 'static,
    ) -> Self {
        self.settings.report = Some(Box::new(report));
        self
    }

    /// Answers rejected requests with `respond`. The layer adds its rate limit fields, and
    /// `Retry-After` unless the response has one. gRPC calls still get a gRPC status.
    pub fn respond_with<B: Into<Bytes>>(
        mut self,
        respond: impl Fn(&Rejection, &RequestHead<'_>) -> Response<B> + Send + Sync + 'static,
    ) -> Self {
        self.settings.respond = Some(Box::new(move |rejection, request| {
            respond(rejection, request).map(Into::into)
        }));
        self
    }

    /// Checks the rules and settings, and makes the layer.
    ///
    /// # Errors
    /// If there is no rule, or a rule or setting is not valid. The error names it.
    pub fn build(self) -> Result<ServerLimitLayer, ConfigError> {
        let stalls = StallMonitor::new(self.stall_timeout)?;
        let server = Server::new(self.settings, self.address.check()?, stalls);
        let policy = self.policy.build(server)?;
        Ok(ServerLimitLayer { policy })
    }
}

impl fmt::Debug for ServerLimitBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerLimitBuilder")
            .field("policy", &self.policy)
            .finish_non_exhaustive()
    }
}
