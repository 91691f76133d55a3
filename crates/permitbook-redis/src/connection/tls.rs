//! The TLS client configuration and handshake.
//!
//! The `redis` crate's own TLS support calls `ClientConfig::builder`, which installs a process-wide
//! crypto provider if there is none, or panics if rustls's features do not select exactly one.

use std::io;
use std::sync::Arc;

use permitbook::ConfigError;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

/// The builder's TLS settings, in PEM.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct TlsSettings {
    pub root_certificates: Option<Vec<u8>>,
    /// The certificate chain and its private key.
    pub client_certificate: Option<(Vec<u8>, Vec<u8>)>,
}

#[derive(Clone)]
pub(super) struct TlsClient(TlsConnector);

impl TlsClient {
    pub fn new(settings: &TlsSettings) -> Result<Self, ConfigError> {
        let builder = ClientConfig::builder_with_provider(select_provider()?)
            .with_safe_default_protocol_versions()
            .map_err(|error| {
                ConfigError::new("tls", format!("unusable rustls crypto provider: {error}"))
            })?
            .with_root_certificates(load_roots(settings.root_certificates.as_deref())?);
        let config = match &settings.client_certificate {
            None => builder.with_no_client_auth(),
            Some((chain, key)) => {
                let field = "client_certificate";
                let key = PrivateKeyDer::from_pem_slice(key)
                    .map_err(|_| ConfigError::new(field, "`key_pem` holds no PEM private key"))?;
                builder
                    .with_client_auth_cert(parse_certificates(field, chain)?, key)
                    .map_err(|error| ConfigError::new(field, error.to_string()))?
            }
        };
        Ok(Self(Arc::new(config).into()))
    }

    /// Performs the handshake, and verifies that the server's certificate is valid for `host`.
    pub async fn connect(&self, host: &str, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let server_name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        self.0.connect(server_name, stream).await
    }
}

/// Returns the process's default provider, or else the one that the `tls` feature includes.
fn select_provider() -> Result<Arc<CryptoProvider>, ConfigError> {
    match CryptoProvider::get_default() {
        Some(provider) => Ok(provider.clone()),
        #[cfg(feature = "tls")]
        None => Ok(Arc::new(rustls::crypto::aws_lc_rs::default_provider())),
        #[cfg(not(feature = "tls"))]
        None => Err(ConfigError::new(
            "tls",
            "rustls has no default crypto provider: call `CryptoProvider::install_default` \
             before `build`, or enable permitbook-redis's `tls` feature",
        )),
    }
}

fn load_roots(pem: Option<&[u8]>) -> Result<RootCertStore, ConfigError> {
    let mut roots = RootCertStore::empty();
    let Some(pem) = pem else {
        let system = rustls_native_certs::load_native_certs();
        for error in system.errors {
            tracing::warn!(%error, "failed to load a system root certificate");
        }
        roots.add_parsable_certificates(system.certs);
        return Ok(roots);
    };
    for certificate in parse_certificates("root_certificates", pem)? {
        roots
            .add(certificate)
            .map_err(|error| ConfigError::new("root_certificates", error.to_string()))?;
    }
    Ok(roots)
}

fn parse_certificates(
    field: &'static str,
    pem: &[u8],
) -> Result<Vec<CertificateDer<'static>>, ConfigError> {
    match CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => Err(ConfigError::new(field, "holds no valid PEM certificate")),
    }
}
