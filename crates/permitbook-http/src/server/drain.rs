//! Reads and discards the body of a refused HTTP/1 request.
//!
//! A server that drops an unread body closes the connection. A client that writes its whole request
//! before it reads then gets a broken pipe, and never sees the refusal. The body is read in a task
//! of its own, so that a client that does read gets the refusal at once.

use std::any::Any;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use http::header::EXPECT;
use http::{Request, Version};
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use permitbook_policy::{Policy, RuleSet};
use tokio::runtime::Handle;

use super::service::Server;
use super::upload::RequestBody;

/// Beyond either bound, the body is dropped.
const MAX_DRAINED_BYTES: u64 = 64 * 1024 * 1024;
const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) fn drain_request<B: 'static>(request: Request<B>, policy: &Policy<Server>) {
    // HTTP/2 resets only the stream. A client that expects 100 Continue has not sent its body, and
    // polling the body would ask for it.
    if request.version() > Version::HTTP_11 || request.headers().contains_key(EXPECT) {
        return;
    }
    let body: &mut dyn Any = &mut Some(request.into_body());
    #[cfg(feature = "axum")]
    spawn_drain::<axum::body::Body>(body, policy);
    #[cfg(feature = "tonic")]
    spawn_drain::<tonic::body::Body>(body, policy);
    spawn_drain::<RequestBody>(body, policy);
    spawn_drain::<Incoming>(body, policy);
}

/// Does nothing unless `body` is an `Option<B>`.
#[inline]
fn spawn_drain<B>(body: &mut dyn Any, policy: &Policy<Server>)
where
    B: Body<Data = Bytes> + Send + Unpin + 'static,
{
    if let Some(body) = body.downcast_mut().and_then(Option::<B>::take)
        && !body.is_end_stream()
        && body.size_hint().lower() <= MAX_DRAINED_BYTES
        && let Ok(runtime) = Handle::try_current()
    {
        let rules = policy.load_rules().clone();
        let deadline = rules.clock().now().saturating_add(DRAIN_TIMEOUT);
        runtime.spawn(drain_until(body, deadline, rules));
    }
}

async fn drain_until<B>(mut body: B, deadline: Duration, rules: Arc<RuleSet<Server>>)
where
    B: Body<Data = Bytes> + Unpin,
{
    let mut drain = pin!(async {
        let mut drained_bytes = 0;
        while drained_bytes <= MAX_DRAINED_BYTES
            && let Some(Ok(frame)) = body.frame().await
        {
            drained_bytes += frame.data_ref().map_or(0, Bytes::len) as u64;
        }
    });
    // A task's waker stays the same, so one timer is enough.
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let _timer = rules.clock().wake_at(deadline, waker);
    poll_fn(|cx| {
        if rules.clock().now() >= deadline {
            return Poll::Ready(());
        }
        drain.as_mut().poll(cx)
    })
    .await;
}
