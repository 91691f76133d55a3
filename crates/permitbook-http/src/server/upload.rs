//! Observes the body of an admitted request.
//!
//! The inner service expects the body type that the layer was given, so only a type that can wrap
//! another body can be observed. Those are found by downcasting.

use std::any::Any;
use std::error::Error;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Once};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use http_body_util::combinators::BoxBody;
use hyper::body::Incoming;

use super::transfer::Transfer;

type BoxError = Box<dyn Error + Send + Sync>;

const TIMEOUT_MESSAGE: &str = "the request body stalled for longer than the server's stall_timeout";

/// A hyper request body that the server layer can apply its
/// [stall timeout](crate::ServerLimitBuilder::stall_timeout) to.
///
/// Nothing can wrap an [`Incoming`] and keep its type, so a plain hyper server calls
/// `request.map(RequestBody::new)` before the layer. The bodies of axum and tonic need no conversion.
#[derive(Debug)]
pub struct RequestBody(BoxBody<Bytes, BoxError>);

impl RequestBody {
    /// Wraps `body`.
    pub fn new(body: Incoming) -> Self {
        Self(body.map_err(BoxError::from).boxed())
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        Pin::new(&mut self.0).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}

/// Makes `body` report its progress to `transfer`, unless it is empty.
pub(super) fn observe_body(body: &mut dyn Any, transfer: &Arc<Transfer>) {
    static INCOMING_WARNING: Once = Once::new();

    #[cfg(feature = "axum")]
    if let Some(body) = body.downcast_mut() {
        return wrap_body(body, transfer, create_io_error, axum::body::Body::new);
    }
    #[cfg(feature = "tonic")]
    if let Some(body) = body.downcast_mut() {
        let create_error = || tonic::Status::deadline_exceeded(TIMEOUT_MESSAGE).into();
        return wrap_body(body, transfer, create_error, tonic::body::Body::new);
    }
    if let Some(RequestBody(body)) = body.downcast_mut() {
        wrap_body(body, transfer, create_io_error, BoxBody::new);
    } else if (body.downcast_ref::<Incoming>()).is_some_and(|body| !body.is_end_stream()) {
        INCOMING_WARNING.call_once(|| {
            tracing::warn!(
                "the layer cannot observe hyper's Incoming body, so a stalled upload keeps its \
                 concurrency permits. Call request.map(RequestBody::new) before the layer."
            );
        });
    }
}

fn wrap_body<B: Body + Default>(
    body: &mut B,
    transfer: &Arc<Transfer>,
    create_error: fn() -> BoxError,
    erase_type: fn(ObservedBody<B>) -> B,
) {
    if !body.is_end_stream() {
        *body = erase_type(ObservedBody {
            inner: Some(std::mem::take(body)),
            transfer: transfer.clone(),
            create_error,
        });
    }
}

fn create_io_error() -> BoxError {
    io::Error::new(io::ErrorKind::TimedOut, TIMEOUT_MESSAGE).into()
}

struct ObservedBody<B> {
    /// `None` after the timeout.
    inner: Option<B>,
    transfer: Arc<Transfer>,
    create_error: fn() -> BoxError,
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin> Body for ObservedBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let this = self.get_mut();
        let Some(inner) = &mut this.inner else {
            return Poll::Ready(None);
        };
        let transfer = &this.transfer;
        ready!(transfer.poll_upload_ready(cx));
        match Pin::new(inner).poll_frame(cx) {
            Poll::Pending if transfer.record_upload_wait(cx.waker()) => {
                this.inner = None;
                Poll::Ready(Some(Err((this.create_error)())))
            }
            Poll::Pending => Poll::Pending,
            // An HTTP/2 client can send empty frames, which are not progress.
            Poll::Ready(Some(Ok(frame))) if frame.data_ref().is_some_and(Bytes::is_empty) => {
                Poll::Ready(Some(Ok(frame)))
            }
            poll @ Poll::Ready(_) => {
                transfer.record_upload_progress();
                poll.map_err(Into::into)
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.inner.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        (self.inner.as_ref()).map_or_else(|| SizeHint::with_exact(0), Body::size_hint)
    }
}

impl<B> Drop for ObservedBody<B> {
    fn drop(&mut self) {
        self.transfer.record_upload_progress();
    }
}
