//! Works out which client a request comes from.

use std::cell::Cell;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

#[cfg(feature = "axum")]
use axum::extract::connect_info::{ConnectInfo, MockConnectInfo};
use http::{Extensions, HeaderName};
use permitbook::ConfigError;
use permitbook_policy::{Address, LogOnce, Networks};
#[cfg(feature = "tonic")]
use tonic::transport::server::{Connected, TcpConnectInfo};

use super::forwarded;
use crate::request::{AddressResolver, RequestHead};

const X_FORWARDED_FOR: &str = "x-forwarded-for";

/// This many requests are all checked for signs of an untrusted proxy. After those, one in
/// `PROXY_CHECK_INTERVAL` is, since a check reads every header name or takes a lock. The interval
/// is prime, so that layers that alternate on one thread are all sampled.
const INITIAL_PROXY_CHECKS: u32 = 1_000;
const PROXY_CHECK_INTERVAL: u32 = 127;

/// How many different clients, in consecutive checks, show that a resolved address is a proxy.
const SHARED_KEY_CLIENT_COUNT: usize = 3;

/// tonic exports this type by name only with a crypto provider, which is the application's choice.
#[cfg(feature = "tonic")]
type TlsConnectInfo =
    <tokio_rustls::server::TlsStream<tokio::net::TcpStream> as Connected>::ConnectInfo;

type FindPeer = dyn Fn(&RequestHead<'_>) -> Option<IpAddr> + Send + Sync;

#[derive(Default)]
pub(super) struct AddressSettings {
    pub(super) trusted: Vec<String>,
    pub(super) hop_count: Option<usize>,
    pub(super) header: Option<String>,
    pub(super) find_peer: Option<Box<FindPeer>>,
}

impl AddressSettings {
    pub(super) fn check(self) -> Result<ClientAddresses, ConfigError> {
        let header = match self.header {
            None => HeaderName::from_static(X_FORWARDED_FOR),
            Some(name) => name.trim().parse().map_err(|_| {
                ConfigError::new(
                    "forwarding_header",
                    format!("{name:?} is not a header name"),
                )
            })?,
        };
        let trusted = Networks::parse("trusted_proxies", &self.trusted)?;
        if trusted.contains_all_ipv4() {
            let problem = "would let every client choose its own address; list only your proxies";
            let problem = format!("{:?} {problem}", self.trusted);
            return Err(ConfigError::new("trusted_proxies", problem));
        }
        if self.hop_count == Some(0) {
            let problem = "0 selects no entry of the forwarding header; the rightmost is 1";
            return Err(ConfigError::new("trusted_hops", problem));
        }
        let has_networks = self.trusted.iter().any(|list| !list.trim().is_empty());
        Ok(ClientAddresses {
            trusted,
            trusts_any_peer: self.hop_count.is_some() && !has_networks,
            skipped_hop_count: self.hop_count.map_or(0, |count| count - 1),
            header,
            find_peer: self.find_peer,
            proxy_check_count: AtomicU32::new(0),
            untrusted_proxy_warning: LogOnce::default(),
            missing_header_warning: LogOnce::default(),
            shared_key_warning: LogOnce::default(),
            suspected_proxy: Mutex::default(),
        })
    }
}

pub(super) struct ClientAddresses {
    trusted: Networks,
    trusts_any_peer: bool,
    skipped_hop_count: usize,
    header: HeaderName,
    find_peer: Option<Box<FindPeer>>,
    proxy_check_count: AtomicU32,
    // Separate, so that an untrusted peer's header cannot suppress the warning about a trusted proxy.
    untrusted_proxy_warning: LogOnce,
    missing_header_warning: LogOnce,
    shared_key_warning: LogOnce,
    suspected_proxy: Mutex<SuspectedProxy>,
}

/// The address that the latest checked requests resolved to.
#[derive(Default)]
struct SuspectedProxy {
    address: Option<Address>,
    /// The different entries that were to its left.
    clients: Vec<IpAddr>,
}

impl AddressResolver for ClientAddresses {
    fn resolve_address(&self, request: &RequestHead<'_>) -> Option<Address> {
        let peer = match &self.find_peer {
            Some(find) => find(&request.without_resolver()).map(Address::from),
            None => find_peer(request.extensions),
        };
        if self.trusts_any_peer || self.trusted.contains(peer?) {
            return self.resolve_forwarded_ip(peer, request);
        }
        if self.untrusted_proxy_warning.is_pending() && self.is_proxy_check_due() {
            self.check_for_proxy(peer?, request);
        }
        peer
    }
}

impl ClientAddresses {
    /// Each proxy appends the address of its peer, so an entry can be trusted only while everything
    /// to its right is. What lies further left never affects the result.
    #[inline(never)]
    fn resolve_forwarded_ip(
        &self,
        proxy: Option<Address>,
        request: &RequestHead<'_>,
    ) -> Option<Address> {
        let hops = forwarded::hops_from_the_right(request.headers, &self.header);
        let mut hops = hops.skip(self.skipped_hop_count);
        let mut last_trusted = None;
        while let Some(hop) = hops.next() {
            match hop.map(Address::from) {
                Some(hop) if self.trusted.contains(hop) => last_trusted = Some(hop),
                Some(client) => {
                    if self.shared_key_warning.is_pending() && self.is_proxy_check_due() {
                        self.check_for_shared_key(client, hops.next().flatten());
                    }
                    return Some(client);
                }
                None => return Some(self.fall_back_to_proxy_ip(last_trusted.or(proxy)?)),
            }
        }
        last_trusted.or_else(|| Some(self.fall_back_to_proxy_ip(proxy?)))
    }

    /// Notices a proxy that is taken for the client: consecutive requests all resolve to it, while
    /// `previous_hop`, the entry to its left, varies.
    #[cold]
    fn check_for_shared_key(&self, resolved: Address, previous_hop: Option<IpAddr>) {
        let mut suspect = (self.suspected_proxy.lock()).unwrap_or_else(PoisonError::into_inner);
        if suspect.address.replace(resolved) != Some(resolved) {
            suspect.clients.clear();
        }
        let new_client = previous_hop.filter(|hop| !suspect.clients.contains(hop));
        suspect.clients.extend(new_client);
        let client_count = suspect.clients.len();
        drop(suspect);
        if client_count >= SHARED_KEY_CLIENT_COUNT && self.shared_key_warning.try_fire() {
            tracing::warn!(
                "requests for {client_count} different clients in the {} header all resolve to \
                 {resolved}, so they share one limit. If that address is your proxy or load \
                 balancer, list it in trusted_proxies, or count it in trusted_hops.",
                self.header
            );
        }
    }

    #[cold]
    fn fall_back_to_proxy_ip(&self, proxy: Address) -> Address {
        if self.missing_header_warning.try_fire() {
            tracing::warn!(
                "the trusted proxy {proxy} sent no usable {} header, so such requests share its \
                 limit. Have the proxy set that header, name the one that it sets with \
                 forwarding_header, or lower trusted_hops if the header has fewer entries.",
                self.header
            );
        }
        proxy
    }

    #[inline]
    fn is_proxy_check_due(&self) -> bool {
        thread_local!(static REQUEST_COUNT: Cell<u32> = const { Cell::new(0) });
        if self.proxy_check_count.load(Relaxed) < INITIAL_PROXY_CHECKS {
            self.proxy_check_count.fetch_add(1, Relaxed);
            return true;
        }
        let count = REQUEST_COUNT.replace(REQUEST_COUNT.get().wrapping_add(1));
        count.is_multiple_of(PROXY_CHECK_INTERVAL)
    }

    /// Reads only header names, to notice a proxy that is not listed as trusted.
    #[cold]
    fn check_for_proxy(&self, peer: Address, request: &RequestHead<'_>) {
        let is_forwarding_header = |name: &HeaderName| {
            name == self.header
                || matches!(name.as_str(), X_FORWARDED_FOR | "x-real-ip" | "forwarded")
        };
        if request.headers.keys().any(is_forwarding_header)
            && self.untrusted_proxy_warning.try_fire()
        {
            tracing::warn!(
                "a request from {peer} has a forwarding header, which is ignored because that \
                 address is not trusted. If it is your proxy, all clients share one limit until \
                 you list it in trusted_proxies."
            );
        }
    }
}

#[inline(always)]
fn find_peer(extensions: &Extensions) -> Option<Address> {
    #[cfg(feature = "axum")]
    if let Some(ConnectInfo(peer)) = extensions.get::<ConnectInfo<SocketAddr>>() {
        return Some(peer.ip().into());
    }
    #[cfg(feature = "tonic")]
    if let Some(info) = extensions.get::<TcpConnectInfo>().or_else(|| {
        // tonic adds only this if TLS was accepted outside it, as with `serve_with_incoming`.
        (extensions.get()).map(TlsConnectInfo::get_ref)
    }) {
        return Some(info.remote_addr()?.ip().into());
    }
    #[cfg(feature = "axum")]
    if let Some(MockConnectInfo(peer)) = extensions.get::<MockConnectInfo<SocketAddr>>() {
        return Some(peer.ip().into());
    }
    Some(extensions.get::<SocketAddr>()?.ip().into())
}
