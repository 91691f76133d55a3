//! A tonic service and client, over real loopback sockets.

use permitbook_http::ServerLimitLayer;
use tonic::Code;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower::Layer;

use crate::client::{Client, per_host};
use crate::support::*;

async fn health_service(layer: ServerLimitLayer) -> Channel {
    let (listener, address) = listen().await;
    let (reporter, health) = tonic_health::server::health_reporter();
    let router = tonic::transport::Server::builder()
        .layer(layer)
        .add_service(health);
    tokio::spawn(async move {
        let _keeps_watches_open = reporter;
        router
            .serve_with_incoming(TcpIncoming::from(listener))
            .await
    });
    let endpoint = Endpoint::from_shared(format!("http://{address}"));
    endpoint.unwrap().connect().await.unwrap()
}

fn check() -> HealthCheckRequest {
    HealthCheckRequest::default()
}

#[tokio::test]
async fn a_refused_call_is_resource_exhausted_with_pushback() {
    let server = Server::with([per_client(1)]);
    let mut client = HealthClient::new(health_service(server.layer.clone()).await);
    let served = client.check(check()).await.unwrap();
    let left = served.metadata().get("ratelimit").unwrap();
    assert_eq!(left, r#""client";r=0;t=60;a=0;w=60"#);

    server
        .clock
        .advance(std::time::Duration::from_micros(58_500_500));
    let status = client.check(check()).await.unwrap_err();
    assert_eq!(status.code(), Code::ResourceExhausted);
    assert!(status.message().contains("'client'"));
    let pushback = status.metadata().get("grpc-retry-pushback-ms");
    assert_eq!(pushback.unwrap(), "1500");

    server.layer.close();
    let status = client.check(check()).await.unwrap_err();
    assert_eq!(status.code(), Code::Unavailable);
}

#[tokio::test]
async fn a_streaming_call_keeps_its_slot_and_a_unary_one_returns_it() {
    let channel = health_service(Server::with([slots(1)]).layer).await;
    let mut client = HealthClient::new(channel);
    client.check(check()).await.unwrap();
    let stream = client.watch(check()).await.unwrap();
    let status = client.check(check()).await.unwrap_err();
    assert_eq!(status.code(), Code::ResourceExhausted);
    drop(stream);
    until(async || client.check(check()).await.is_ok()).await;
}

#[tokio::test]
async fn a_tonic_channel_is_one_host_and_waits_out_the_pushback() {
    let server = Server::with([site(1)]);
    server.send(alice());
    let channel = health_service(server.layer.clone()).await;
    let limit = Client::with([per_host(per_minute(9))]);
    let mut client = HealthClient::new(limit.layer.layer(channel));
    let status = client.check(check()).await.unwrap_err();
    assert_eq!(status.code(), Code::ResourceExhausted);
    let retry = tokio::spawn(async move { client.check(check()).await });
    until(async || limit.layer.stats("host").unwrap().queued == 1).await;
    server.clock.advance(MINUTE);
    limit.clock.advance(MINUTE);
    retry.await.unwrap().unwrap();
}

#[test]
fn a_call_that_never_fits_is_told_not_to_retry_in_trailers_only() {
    let server = Server::with([site(1).cost_by(|_| 2)]);
    let reply = server.send(alice().header("content-type", "application/grpc+proto"));
    assert_eq!(reply.status(), 200);
    assert_eq!(header(&reply, "grpc-status"), "8");
    assert_eq!(header(&reply, "grpc-retry-pushback-ms"), "-1");
    assert!(http_body::Body::is_end_stream(reply.body()));
}

#[test]
fn one_service_of_a_tonic_server_can_have_its_own_layer() {
    let (_, health) = tonic_health::server::health_reporter();
    let server = Server::with([site(1)]);
    let routes = tonic::service::Routes::new(server.layer.layer(health));
    server.send(alice());
    let request = alice().uri("/grpc.health.v1.Health/Check");
    let request = request.body(tonic::body::Body::empty()).unwrap();
    let call = tower::ServiceExt::oneshot(routes, request);
    let reply = futures_util::FutureExt::now_or_never(call)
        .unwrap()
        .unwrap();
    assert_eq!(reply.status(), 429);
}
