//! An API with three plans, monthly quotas, a per-route limit, `/usage` and login protection. Its
//! limits are in `rules.toml`, which is reloaded when it changes.
//!
//! ```text
//! cargo run -p permitbook-http --example paid_api
//! curl -i -H 'x-api-key: pro-key' http://127.0.0.1:3000/v1/users/7/export
//! curl -H 'x-api-key: pro-key' http://127.0.0.1:3000/usage
//! curl -i -d 'user=ada&password=wrong' http://127.0.0.1:3000/login
//! ```
//!
//! For replicas that share their counts, start each with its own `--listen` and the same `--redis`.

use std::error::Error;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::routing::{get, post};
use axum::{Form, Json, Router, middleware};
use clap::Parser;
use permitbook::Limit;
use permitbook_http::{
    Attributes, CustomLimits, Refused, ServerLimitBuilder, ServerLimitLayer, TierName,
};
use permitbook_redis::{Redis, RedisStore};
use serde_json::{Value, json};
use tokio::net::TcpListener;

const DEFAULT_RULES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/paid_api/rules.toml");

/// Serves a paid API. Its keys are free-key, pro-key, enterprise-key and negotiated-key.
#[derive(Parser)]
#[command(name = "paid_api")]
pub(crate) struct Flags {
    /// The address and port to listen on
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:3000")]
    listen: SocketAddr,
    /// The rule file
    #[arg(long, value_name = "FILE", default_value = DEFAULT_RULES)]
    rules: PathBuf,
    /// Shares the counts with every replica on this Redis, such as redis://127.0.0.1:6379
    #[arg(long, value_name = "URL")]
    redis: Option<String>,
    /// Keeps the counts in this file across restarts
    #[arg(long, value_name = "FILE", conflicts_with = "redis")]
    state: Option<PathBuf>,
}

impl Flags {
    pub(crate) fn create_builder(&self) -> Result<ServerLimitBuilder, Box<dyn Error>> {
        let mut builder = ServerLimitLayer::builder().rule_file(&self.rules);
        if let Some(url) = &self.redis {
            builder =
                builder.store(RedisStore::new(&Redis::server(url).build()?, "paid_api").pin());
        }
        if let Some(path) = &self.state {
            builder = builder.persist(path);
        }
        Ok(builder)
    }
}

struct Account {
    id: u64,
    plan: &'static str,
    negotiated_monthly_limit: Option<Limit>,
}

/// A real API would query its database here.
fn find_account(api_key: &[u8]) -> Option<Account> {
    let (id, plan, negotiated) = match api_key {
        b"free-key" => (1, "free", None),
        b"pro-key" => (2, "pro", None),
        b"enterprise-key" => (3, "enterprise", None),
        b"negotiated-key" => (4, "pro", Some("250k/calendar month in Asia/Tokyo")),
        _ => return None,
    };
    Some(Account {
        id,
        plan,
        negotiated_monthly_limit: negotiated.map(|text| text.parse().expect("a valid limit")),
    })
}

/// Runs before the limits, and tells them the request's account, plan and negotiated limit.
async fn authenticate(mut request: Request) -> Result<Request, StatusCode> {
    let api_key = request.headers().get("x-api-key");
    let account = api_key.and_then(|key| find_account(key.as_bytes()));
    let account = account.ok_or(StatusCode::UNAUTHORIZED)?;
    let extensions = request.extensions_mut();
    extensions.insert(Attributes::new().with("account", account.id));
    extensions.insert(TierName::new(account.plan));
    if let Some(limit) = account.negotiated_monthly_limit {
        extensions.insert(CustomLimits::new().with("monthly", limit));
    }
    Ok(request)
}

async fn get_usage(
    State(limits): State<ServerLimitLayer>,
    request: Parts,
) -> Result<Json<Value>, StatusCode> {
    let usages = limits.usage(&request).await;
    let usages = usages.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
    let members = usages.into_iter().map(|usage| {
        let quota = json!({"limit": usage.quota.limit, "remaining": usage.quota.remaining});
        (usage.rule, quota)
    });
    Ok(Json(members.collect()))
}

#[derive(serde::Deserialize)]
struct Login {
    user: String,
    password: String,
}

async fn log_in(
    State(limits): State<ServerLimitLayer>,
    request: Parts,
    Form(login): Form<Login>,
) -> Result<StatusCode, Refused> {
    // Normalized as the account lookup does, so that another spelling gets no more attempts.
    let user = login.user.trim().to_lowercase();
    let attempt = limits.decide_attribute(&request, "user", &user).await?;
    let status = if user == "ada" && login.password == "correct horse" {
        StatusCode::OK
    } else {
        StatusCode::UNAUTHORIZED
    };
    attempt.permit.finish(status.as_u16());
    Ok(status)
}

pub(crate) async fn serve(listener: TcpListener, limits: ServerLimitLayer) -> std::io::Result<()> {
    let public = Router::new().route("/login", post(log_in));
    let app = Router::new()
        .route("/v1/search", get(async || "results\n"))
        .route("/v1/users/{id}/export", get(async || "user\n"))
        .route("/v1/teams/{id}/export", get(async || "team\n"))
        .route("/usage", get(get_usage))
        .route_layer(limits.clone())
        .route_layer(middleware::map_request(authenticate))
        .merge(public.route_layer(limits.clone()))
        .with_state(limits);
    axum::serve(
        listener,
        app.into_make_service_with_connect_info::<SocketAddr>(),
    )
    .await
}

async fn run(flags: Flags) -> Result<(), Box<dyn Error>> {
    let limits = flags.create_builder()?.build()?;
    let listener = TcpListener::bind(flags.listen).await;
    let listener =
        listener.map_err(|error| format!("cannot listen on {}: {error}", flags.listen))?;
    println!("listening on http://{}", listener.local_addr()?);
    tokio::select! {
        result = serve(listener, limits.clone()) => result?,
        result = tokio::signal::ctrl_c() => result?,
    }
    // With --state, this saves the counts.
    limits.close();
    Ok(())
}

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt().init();
    let result = run(Flags::parse()).await;
    result.map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
