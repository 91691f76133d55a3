//! A small API behind the server layer, to try with curl or a load generator.
//!
//! ```text
//! cargo run -p permitbook-http --example api_server -- --limit 5/min --concurrency 2
//! curl -i http://127.0.0.1:3000/
//! curl -i 'http://127.0.0.1:3000/stream?ms=5000'
//! ```

use std::convert::Infallible;
use std::error::Error;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::Query;
use axum::routing::get;
use axum::serve::ListenerExt;
use clap::Parser;
use futures_util::{StreamExt, stream};
use permitbook::Limit;
use permitbook_http::{Key, Rule, ServerLimitLayer};
use permitbook_redis::{Redis, RedisStore};
use tokio::net::TcpListener;

/// Serves / and /stream?ms=N, whose headers come at once and whose body lasts that long.
#[derive(Parser)]
#[command(name = "api_server")]
pub(crate) struct Flags {
    /// The address and port to listen on. Port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:3000")]
    listen: String,
    /// The limit for each client address, such as 100/min [default: 100/min, or none if
    /// --concurrency is given]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    limit: Option<Limit>,
    /// The most requests to serve at a time, over all clients
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = count)]
    concurrency: Option<u64>,
    /// A proxy whose X-Forwarded-For is believed, such as 10.0.0.0/8. May be repeated
    #[arg(long, value_name = "CIDR")]
    trusted_proxy: Vec<String>,
    /// Shares the limits with every api_server on this Redis, such as redis://127.0.0.1:6379
    #[arg(long, value_name = "URL")]
    redis: Option<String>,
}

fn count(text: &str) -> Result<u64, &'static str> {
    let count = text.trim().parse().ok().filter(|count| *count > 0);
    count.ok_or("it must be a whole number above zero")
}

impl Flags {
    pub(crate) async fn layer(&self) -> Result<ServerLimitLayer, Box<dyn Error>> {
        let default = Limit::at_most(100, Duration::from_secs(60));
        let limit = (self.limit.clone()).or(self.concurrency.is_none().then_some(default));
        let slots = self.concurrency.map(Limit::concurrency);
        let mut builder = ServerLimitLayer::builder()
            .rules(limit.map(|limit| Rule::new("per-client", Key::address(), limit)))
            .rules(slots.map(|slots| Rule::new("concurrency", Key::overall(), slots)))
            .trusted_proxies(&self.trusted_proxy);
        if let Some(url) = &self.redis {
            let redis = Redis::server(url).build()?;
            // A failure is logged, and requests get 503 until Redis answers.
            _ = redis.check().await;
            builder = builder.store(RedisStore::new(&redis, "api_server"));
        }
        Ok(builder.build()?)
    }

    pub(crate) async fn listener(&self) -> Result<TcpListener, String> {
        let listener = TcpListener::bind(self.listen.trim()).await;
        let form = "It takes an address and a free port, such as 127.0.0.1:3000";
        listener.map_err(|error| format!("cannot use --listen {:?}: {error}. {form}", self.listen))
    }
}

pub(crate) async fn serve(listener: TcpListener, layer: ServerLimitLayer) -> std::io::Result<()> {
    let app = Router::new()
        .route("/", get(async || "hello\n"))
        .route("/stream", get(slow_body))
        .layer(layer);
    // Otherwise the end of a stream can wait for the client to acknowledge its start.
    let listener = listener.tap_io(|socket| _ = socket.set_nodelay(true));
    // This is what gives the layer the peer's address.
    let app = app.into_make_service_with_connect_info::<SocketAddr>();
    axum::serve(listener, app).await
}

#[derive(serde::Deserialize)]
struct Length {
    ms: u64,
}

async fn slow_body(Query(length): Query<Length>) -> Body {
    let start = stream::iter(["start\n"]);
    let end = stream::once(async move {
        tokio::time::sleep(Duration::from_millis(length.ms)).await;
        "end\n"
    });
    Body::from_stream(start.chain(end).map(Ok::<_, Infallible>))
}

async fn run(flags: Flags) -> Result<(), Box<dyn Error>> {
    let layer = flags.layer().await?;
    let listener = flags.listener().await?;
    println!("listening on http://{}", listener.local_addr()?);
    Ok(serve(listener, layer).await?)
}

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .init();
    match run(Flags::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
