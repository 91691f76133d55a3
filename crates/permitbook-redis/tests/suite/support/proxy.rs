//! A network that can go wrong, between a test and its server.

use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use permitbook_test_servers::Server;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;

/// What happens to the next reply. The server has run its command by then.
pub enum Fault {
    /// The connection closes instead.
    Lost,
    /// The connection stays open, and is silent for good.
    Stalled,
    /// It arrives when this is notified.
    HeldUntil(Arc<Notify>),
}

pub struct Proxy {
    pub url: String,
    server_port: Arc<AtomicU16>,
    next: Arc<Mutex<Option<Fault>>>,
}

impl Proxy {
    pub async fn to(server: &Server) -> Self {
        Self::with_latency(server, Duration::ZERO).await
    }

    pub async fn with_latency(server: &Server, latency: Duration) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("redis://{}", listener.local_addr().unwrap());
        let proxy = Self {
            url,
            server_port: Arc::new(server.port().into()),
            next: Arc::default(),
        };
        let (port, next) = (proxy.server_port.clone(), proxy.next.clone());
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(
                    client,
                    port.load(Ordering::SeqCst),
                    latency,
                    next.clone(),
                ));
            }
        });
        proxy
    }

    /// Sends new connections to `server`, as a changed DNS record would.
    pub fn set_server(&self, server: &Server) {
        self.server_port.store(server.port(), Ordering::SeqCst);
    }

    pub fn next_reply_is(&self, fault: Fault) {
        *self.next.lock().unwrap() = Some(fault);
    }

    pub fn has_struck(&self) -> bool {
        self.next.lock().unwrap().is_none()
    }
}

async fn relay(
    mut client: TcpStream,
    port: u16,
    latency: Duration,
    next: Arc<Mutex<Option<Fault>>>,
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), server.split());
    let replies = async {
        let mut buffer = [0; 4096];
        while let read @ 1.. = from_server.read(&mut buffer).await? {
            let fault = next.lock().unwrap().take();
            match fault {
                Some(Fault::Lost) => break,
                Some(Fault::Stalled) => std::future::pending().await,
                Some(Fault::HeldUntil(go)) => go.notified().await,
                None => tokio::time::sleep(latency).await,
            }
            to_client.write_all(&buffer[..read]).await?;
        }
        Ok(())
    };
    tokio::select! {
        ended = replies => ended,
        ended = tokio::io::copy(&mut from_client, &mut to_server) => ended.map(drop),
    }
}
