//! Clients that control every byte on a loopback socket, and servers for them.

use std::net::SocketAddr;

use axum::Router;
use axum::body::Body;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use permitbook_http::ServerLimitLayer;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};

use crate::support::*;

/// Small, so that an unread download fills the buffers quickly.
const SOCKET_BUFFER_BYTES: u32 = 64 * 1024;

/// Serves `app` behind `layer` until the test's runtime ends.
pub fn serve_router(app: Router, layer: &ServerLimitLayer) -> SocketAddr {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_send_buffer_size(SOCKET_BUFFER_BYTES).unwrap();
    socket.set_nodelay(true).unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = socket.local_addr().unwrap();
    let app = (app.layer(layer.clone())).into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(axum::serve(socket.listen(256).unwrap(), app).into_future());
    address
}

/// Serves `service` over HTTP/1.1 with plain hyper, until the test's runtime ends.
pub async fn serve_hyper<S, B>(service: S) -> SocketAddr
where
    S: tower::Service<Request<Incoming>, Response = Response<B>, Future: Send>,
    S: Clone + Send + 'static,
    S::Error: std::error::Error + Send + Sync,
    B: http_body::Body<Data = bytes::Bytes, Error = axum::Error> + Send + 'static,
{
    let (listener, address) = listen().await;
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let service = TowerToHyperService::new(service.clone());
            let http1 = hyper::server::conn::http1::Builder::new();
            tokio::spawn(http1.serve_connection(TokioIo::new(socket), service));
        }
    });
    address
}

/// Connects, and writes the head of an HTTP/1.1 request. Each of `headers` is a whole line.
pub async fn send_head(address: SocketAddr, method_and_path: &str, headers: &[&str]) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(SOCKET_BUFFER_BYTES).unwrap();
    socket.set_nodelay(true).unwrap();
    let mut stream = socket.connect(address).await.unwrap();
    let headers = String::from_iter(headers.iter().flat_map(|line| [line, "\r\n"]));
    let head = format!("{method_and_path} HTTP/1.1\r\nhost: localhost\r\n{headers}\r\n");
    stream.write_all(head.as_bytes()).await.unwrap();
    stream
}

/// Reads the head of a response, and no more.
pub async fn read_head(stream: &mut TcpStream) -> String {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(with_timeout(stream.read_u8()).await.unwrap().into());
    }
    head
}

pub async fn read_status(stream: &mut TcpStream) -> u16 {
    read_head(stream).await[9..12].parse().unwrap()
}

/// Returns the status of `GET /`, on a new connection.
pub async fn get_status(address: SocketAddr, headers: &[&str]) -> u16 {
    read_status(&mut send_head(address, "GET /", headers).await).await
}

/// Opens an HTTP/2 connection whose streams each accept `window` unread bytes.
pub async fn connect_http2(address: SocketAddr, window: u32) -> SendRequest<Body> {
    let stream = TcpStream::connect(address).await.unwrap();
    stream.set_nodelay(true).unwrap();
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder.initial_stream_window_size(window);
    let (sender, connection) = builder.handshake(TokioIo::new(stream)).await.unwrap();
    tokio::spawn(connection);
    sender
}

pub fn build_request(method: &str, path: &str, body: Body) -> Request<Body> {
    let uri = format!("http://localhost{path}");
    let request = Request::builder().method(method).uri(uri);
    request.body(body).unwrap()
}

/// Fails the test if `future` hangs.
pub async fn with_timeout<T>(future: impl Future<Output = T>) -> T {
    let result = tokio::time::timeout(secs(60), future).await;
    result.expect("no result within 60 s")
}
