//! The client's address behind each kind of proxy, and behind TLS.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::routing::get;
use futures_util::TryStreamExt;
use http::Request;
use hyper_util::rt::TokioIo;
use permitbook_http::{ServerLimitBuilder, ServerLimitLayer};
use tokio::net::TcpStream;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tonic::transport::Endpoint;
use tonic::transport::server::TcpIncoming;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::addresses::behind_proxies;
use crate::support::*;
use crate::wire::*;

fn allow_one_request() -> ServerLimitBuilder {
    ServerLimitLayer::builder().rule(per_client(1))
}

/// Sends a request with each value of the header `name`, and checks its status.
async fn assert_statuses(builder: ServerLimitBuilder, name: &str, cases: &[(&str, u16)]) {
    let app = Router::new().route("/", get(async || ""));
    let address: SocketAddr = serve_router(app, &Server::of(builder).layer);
    for (value, expected) in cases {
        let status = get_status(address, &[&format!("{name}: {value}")]).await;
        assert_eq!(status, *expected, "{value}");
    }
}

#[tokio::test]
async fn cloudfronts_header_is_an_unbracketed_address_and_a_port() {
    let name = "CloudFront-Viewer-Address";
    let builder = allow_one_request().trusted_proxies(["127.0.0.1"]);
    let cases = [
        ("2001:db8:1::7:46532", 200),
        ("2001:db8:1::8:46532", 200),
        ("2001:db8:1::7:443", 429),
        ("2001:db8:1:0:0:0:0:7:1024", 429),
        ("[2001:db8:1::7]:46532", 429),
        ("2001:db8:1:::46532", 200),
        ("198.51.100.10:46532", 200),
        ("198.51.100.10:80", 429),
    ];
    let builder = builder.forwarding_header(name).ipv6_prefix(128);
    assert_statuses(builder, name, &cases).await;
}

#[tokio::test]
async fn any_address_list_may_have_an_unbracketed_address_and_a_port() {
    let builder = allow_one_request().trusted_proxies(["127.0.0.1"]);
    let cases = [
        ("2001:db8:1::7:46532", 200),
        ("2001:db8:2::7:46532", 200),
        ("2001:db8:1::7", 429),
    ];
    assert_statuses(builder, "x-forwarded-for", &cases).await;
}

#[tokio::test]
async fn a_hop_count_selects_the_entry_before_google_clouds_balancer() {
    let cases = [
        ("192.0.2.1, 203.0.113.9", 200),
        ("192.0.2.2, 203.0.113.9", 200),
        ("198.51.100.1, 192.0.2.1, 203.0.113.9", 429),
        ("\", 192.0.2.2,203.0.113.10", 429),
        // Too few entries: both count against the peer.
        ("192.0.2.3", 200),
        ("192.0.2.4", 429),
    ];
    let builder = || allow_one_request().trusted_hops(2);
    for builder in [builder(), builder().trusted_proxies(["127.0.0.1"])] {
        assert_statuses(builder, "x-forwarded-for", &cases).await;
    }
}

#[tokio::test]
async fn a_hop_count_beside_trusted_proxies_applies_only_to_those_peers() {
    let cases = [
        ("192.0.2.1, 203.0.113.9", 200),
        ("192.0.2.2, 203.0.113.9", 429),
    ];
    assert_statuses(behind_proxies().trusted_hops(2), "x-forwarded-for", &cases).await;
}

#[test]
fn a_hop_count_needs_no_peer_address_and_is_at_least_one() {
    let server = Server::of(allow_one_request().trusted_hops(1));
    let request = || Request::builder().header("x-forwarded-for", "192.0.2.1");
    assert_eq!(server.passes(2, request), 1);
    assert_eq!(server.status(Request::builder()), 500);
    let error = allow_one_request().trusted_hops(0).build().unwrap_err();
    assert_eq!(error.field(), "trusted_hops");
}

#[test]
fn clients_that_share_a_balancers_key_cause_one_warning_that_names_the_fix() {
    let collect_logs = |builder, format_header: fn(u8) -> String| {
        let server = Server::of(builder);
        logs_of(|| {
            for client in 0..10 {
                server.send(from("10.0.0.1").header("x-forwarded-for", format_header(client)));
            }
        })
    };
    let google_cloud = |client| format!("192.0.2.{client}, 203.0.113.9");
    let logs = collect_logs(behind_proxies(), google_cloud);
    assert_eq!(logs.matches("WARN").count(), 1, "{logs}");
    assert!(logs.contains("203.0.113.9") && logs.contains("trusted_hops"));

    assert!(!collect_logs(behind_proxies().trusted_hops(2), google_cloud).contains("WARN"));
    assert!(!collect_logs(behind_proxies(), |_| "192.0.2.1".into()).contains("WARN"));
    let distinct_clients = |client| format!("198.51.100.{client}, 192.0.2.{client}");
    assert!(!collect_logs(behind_proxies(), distinct_clients).contains("WARN"));
}

#[test]
fn a_proxy_that_appears_later_is_noticed_by_sampling() {
    let server = Server::of(allow_one_request());
    server.passes(2_000, alice);
    let logs = logs_of(|| _ = server.passes(127, || bob().header("x-real-ip", "192.0.2.9")));
    assert_eq!(logs.matches("trusted_proxies").count(), 1, "{logs}");
}

#[tokio::test]
async fn tonic_finds_the_peer_of_a_tls_stream_that_it_did_not_accept() {
    let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let certificate = identity.cert.der().clone();
    let provider = Arc::new(tokio_rustls::rustls::crypto::aws_lc_rs::default_provider());
    let server_config = (ServerConfig::builder_with_provider(provider.clone()))
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate.clone()], identity.signing_key.into());
    let acceptor = TlsAcceptor::from(Arc::new(server_config.unwrap()));
    let mut roots = RootCertStore::empty();
    roots.add(certificate).unwrap();
    let client_config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots);
    let connector = TlsConnector::from(Arc::new(client_config.with_no_client_auth()));

    let server = Server::of(allow_one_request());
    let (listener, address) = listen().await;
    let (_reporter, health) = tonic_health::server::health_reporter();
    let incoming = TcpIncoming::from(listener).and_then(move |stream| acceptor.accept(stream));
    let mut builder = tonic::transport::Server::builder().layer(server.layer.clone());
    tokio::spawn(builder.add_service(health).serve_with_incoming(incoming));

    let connect = tower::service_fn(move |_| {
        let connector = connector.clone();
        async move {
            let stream = TcpStream::connect(address).await?;
            let stream = connector.connect("localhost".try_into().unwrap(), stream);
            stream.await.map(TokioIo::new)
        }
    });
    let endpoint = Endpoint::from_static("http://localhost");
    let mut client = HealthClient::new(endpoint.connect_with_connector(connect).await.unwrap());
    client.check(HealthCheckRequest::default()).await.unwrap();
    assert_eq!(server.status(from("127.0.0.1")), 429);
}
