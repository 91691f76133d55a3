//! Converts the user's URLs, credentials and certificates into an [`Endpoint`] for each server,
//! and opens its socket. No error here quotes a URL, since it may contain a password.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use futures_util::future::select_ok;
use permitbook::ConfigError;
use redis::io::tcp::socket2::{SockRef, TcpKeepalive};
use redis::{ConnectionAddr, IntoConnectionInfo};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, lookup_host};

#[cfg(feature = "tls-no-provider")]
use super::tls::{TlsClient, TlsSettings};
use super::{Credentials, Topology};
use crate::Error;

/// Load balancers silently drop a connection that stays idle for a few minutes.
const KEEPALIVE: Duration = Duration::from_secs(30);

/// The builder's authentication settings.
#[derive(Clone, Default)]
pub(crate) struct AuthConfig {
    pub credentials: Option<Credentials>,
    #[cfg(feature = "tls-no-provider")]
    pub tls: TlsSettings,
}

pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// Everything needed to connect to one server.
#[derive(Clone)]
pub(super) struct Endpoint {
    /// `Tcp` or `Unix`, with or without TLS.
    pub address: ConnectionAddr,
    /// Names besides the host of `address` for which the server's certificate may be valid.
    pub alternative_names: Vec<String>,
    pub database: i64,
    pub credentials: Option<Credentials>,
    #[cfg(feature = "tls-no-provider")]
    tls: Option<TlsClient>,
}

#[derive(Clone)]
pub(crate) struct Endpoints {
    /// The server, the sentinels, or some of a cluster's nodes.
    pub(super) listed: Vec<Endpoint>,
    /// The settings of every server that holds data, apart from its address.
    data_server: Endpoint,
}

impl Endpoints {
    pub fn new(
        urls: &[String],
        topology: &Topology,
        auth: AuthConfig,
    ) -> Result<Self, ConfigError> {
        let mut listed = urls
            .iter()
            .map(|url| Endpoint::parse(url, &auth))
            .collect::<Result<Vec<_>, _>>()?;
        let apply_login = |endpoint: &mut Endpoint| {
            if auth.credentials.is_some() {
                endpoint.credentials = auth.credentials.clone();
            }
        };
        let mut data_server = listed
            .first()
            .ok_or_else(|| ConfigError::new("url", "at least one is needed"))?
            .clone();
        apply_login(&mut data_server);
        for endpoint in &mut listed {
            match topology {
                // Sentinels have no databases, and have their own users.
                Topology::Sentinel { .. } => endpoint.database = 0,
                _ => apply_login(endpoint),
            }
        }
        Ok(Self {
            listed,
            data_server,
        })
    }

    /// Returns the endpoint of a data server that Sentinel or the cluster announced.
    ///
    /// Servers announce IP addresses by default, while certificates usually list host names. The
    /// certificate may therefore also be for `announced_name`, or for a host name in the URLs.
    pub(super) fn build_discovered(
        &self,
        host: &str,
        port: u16,
        announced_name: Option<&str>,
    ) -> Endpoint {
        let is_ip_address = |host: &str| host.parse::<IpAddr>().is_ok();
        let listed_names = self
            .listed
            .iter()
            .filter_map(|endpoint| match &endpoint.address {
                ConnectionAddr::Tcp(host, _) if !is_ip_address(host) => Some(host.as_str()),
                _ => None,
            });
        let mut alternative_names = Vec::new();
        for name in announced_name.into_iter().chain(listed_names) {
            if is_ip_address(host) && !alternative_names.iter().any(|known| known == name) {
                alternative_names.push(name.to_owned());
            }
        }
        Endpoint {
            address: ConnectionAddr::Tcp(host.to_owned(), port),
            alternative_names,
            ..self.data_server.clone()
        }
    }
}

impl Endpoint {
    #[cfg_attr(not(feature = "tls-no-provider"), expect(unused_variables))]
    fn parse(url: &str, auth: &AuthConfig) -> Result<Self, ConfigError> {
        let url = url.trim_start_matches('\u{feff}').trim();
        let (scheme, after_scheme) = url.split_once("://").unwrap_or_default();
        // A URL parser would read part of such a password as the host, which appears in errors.
        let has_unescaped_delimiter =
            |(login, _): (&str, &str)| login.contains(['/', '?', '#']) && !login.starts_with('/');
        if after_scheme
            .rsplit_once('@')
            .is_some_and(has_unescaped_delimiter)
        {
            return Err(ConfigError::new(
                "url",
                "write `/`, `?` and `#` in a password as %2F, %3F and %23",
            ));
        }
        let uses_tls = matches!(&*scheme.to_lowercase(), "rediss" | "valkeys");
        if uses_tls && !cfg!(feature = "tls-no-provider") {
            return Err(ConfigError::new(
                "url",
                "TLS needs permitbook-redis's `tls` feature",
            ));
        }
        if uses_tls && after_scheme.contains('#') {
            return Err(ConfigError::new(
                "url",
                "a fragment such as `#insecure` is not supported; use `root_certificates`",
            ));
        }
        let parsed = if uses_tls {
            format!("redis://{after_scheme}").into_connection_info()
        } else {
            url.into_connection_info()
        };
        let parsed = parsed.map_err(|_| {
            ConfigError::new(
                "url",
                "expected redis://[user:password@]host[:port][/database], or rediss:// for TLS",
            )
        })?;
        #[cfg(feature = "tls-no-provider")]
        if !uses_tls && auth.tls != TlsSettings::default() {
            return Err(ConfigError::new(
                "tls",
                "`root_certificates` and `client_certificate` require rediss:// URLs",
            ));
        }
        let settings = parsed.redis_settings();
        let user = settings.username().unwrap_or("default");
        Ok(Self {
            address: parsed.addr().clone(),
            alternative_names: Vec::new(),
            database: settings.db(),
            credentials: settings
                .password()
                .map(|password| Credentials::Fixed((user.to_owned(), password.to_owned()))),
            #[cfg(feature = "tls-no-provider")]
            tls: uses_tls.then(|| TlsClient::new(&auth.tls)).transpose()?,
        })
    }

    /// Connects the socket, and completes the TLS handshake if there is one.
    pub async fn open_stream(&self) -> io::Result<Box<dyn Stream>> {
        match &self.address {
            ConnectionAddr::Tcp(host, port) => {
                #[cfg(feature = "tls-no-provider")]
                if let Some(tls) = &self.tls {
                    return self.open_tls_stream(tls, host, *port).await;
                }
                Ok(Box::new(connect_tcp(host, *port).await?))
            }
            #[cfg(unix)]
            ConnectionAddr::Unix(path) => {
                Ok(Box::new(tokio::net::UnixStream::connect(path).await?))
            }
            _ => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    /// Repeats a failed handshake with each alternative name. If all fail, returns the first error.
    #[cfg(feature = "tls-no-provider")]
    async fn open_tls_stream(
        &self,
        tls: &TlsClient,
        host: &str,
        port: u16,
    ) -> io::Result<Box<dyn Stream>> {
        let error = match tls.connect(host, connect_tcp(host, port).await?).await {
            Ok(stream) => return Ok(Box::new(stream)),
            Err(error) => error,
        };
        for name in &self.alternative_names {
            if let Ok(stream) = tls.connect(name, connect_tcp(host, port).await?).await {
                return Ok(Box::new(stream));
            }
        }
        Err(error)
    }

    pub fn build_error(&self, cause: impl std::fmt::Display) -> Error {
        Error::new(format!("Redis at {}: {cause}", self.address))
    }
}

/// Tries all of the host's addresses concurrently, so that an unreachable one adds no delay.
async fn connect_tcp(host: &str, port: u16) -> io::Result<TcpStream> {
    let attempts: Vec<_> = lookup_host((host, port))
        .await?
        .map(|address| Box::pin(TcpStream::connect(address)))
        .collect();
    if attempts.is_empty() {
        return Err(io::Error::other("the host name resolves to no address"));
    }
    let (stream, _) = select_ok(attempts).await?;
    // Nagle's algorithm would delay a batch until the previous one was acknowledged.
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    Ok(stream)
}
