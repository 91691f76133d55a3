//! A response body that keeps its request's permits until it ends.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use permitbook_policy::store::Grant;
use pin_project_lite::pin_project;

use crate::server::TransferGuard;

/// A server asks for the next frame only when it has written most of the last. Larger frames are
/// split, so that a slow download of one is not taken for a stall.
const MAX_OBSERVED_FRAME_BYTES: usize = 64 * 1024;

pin_project! {
    /// The body of a response that passed through a layer. The request's concurrency permits
    /// return when it ends, fails or is dropped.
    #[derive(Debug)]
    pub struct ResponseBody<B> {
        #[pin]
        inner: Option<B>,
        // The data that precedes `inner`: the layer's own response, or the rest of a split frame.
        buffered: Bytes,
        hold: Hold,
    }
}

#[derive(Debug, Default)]
enum Hold {
    #[default]
    None,
    Grant {
        _grant: Grant,
    },
    /// The permits of a server's request, which are subject to the stall timeout.
    Transfer(TransferGuard),
}

impl<B> ResponseBody<B> {
    pub(crate) fn of_rejection(content: Bytes) -> Self {
        Self {
            inner: None,
            buffered: content,
            hold: Hold::None,
        }
    }
}

impl<B: Body> ResponseBody<B> {
    #[inline]
    pub(crate) fn holding(inner: B, grant: Grant) -> Self {
        if grant.is_empty() {
            Self::with_hold(inner, Hold::None)
        } else {
            Self::with_hold(inner, Hold::Grant { _grant: grant })
        }
    }

    pub(crate) fn observed(inner: B, guard: TransferGuard) -> Self {
        Self::with_hold(inner, Hold::Transfer(guard))
    }

    #[inline]
    fn with_hold(inner: B, mut hold: Hold) -> Self {
        // Nobody polls a body that is known to be empty.
        if !matches!(hold, Hold::None) && inner.is_end_stream() {
            hold = Hold::None;
        }
        Self {
            inner: Some(inner),
            buffered: Bytes::new(),
            hold,
        }
    }
}

/// An empty body.
impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::of_rejection(Bytes::new())
    }
}

impl<B: Body<Data = Bytes>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let this = self.project();
        let Some(mut inner) = this.inner.as_pin_mut() else {
            let content = std::mem::take(this.buffered);
            return Poll::Ready((!content.is_empty()).then(|| Ok(Frame::data(content))));
        };
        let guard = match &*this.hold {
            Hold::Transfer(guard) => Some(guard),
            Hold::None | Hold::Grant { .. } => None,
        };
        if let Some(guard) = guard {
            ready!(guard.poll_download_ready(cx));
        }
        if this.buffered.is_empty() {
            let Poll::Ready(frame) = inner.as_mut().poll_frame(cx) else {
                guard.inspect(|guard| guard.record_download_wait());
                return Poll::Pending;
            };
            match frame {
                Some(Ok(frame)) if frame.is_data() && !inner.is_end_stream() => {
                    *this.buffered = frame.into_data().unwrap_or_default();
                }
                last_frame => {
                    *this.hold = Hold::None;
                    return Poll::Ready(last_frame);
                }
            }
        }
        guard.inspect(|guard| guard.record_download_progress());
        let data = if guard.is_some() && this.buffered.len() > MAX_OBSERVED_FRAME_BYTES {
            this.buffered.split_to(MAX_OBSERVED_FRAME_BYTES)
        } else {
            std::mem::take(this.buffered)
        };
        Poll::Ready(Some(Ok(Frame::data(data))))
    }

    fn is_end_stream(&self) -> bool {
        self.buffered.is_empty() && self.inner.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let buffered = SizeHint::with_exact(self.buffered.len() as u64);
        match &self.inner {
            Some(inner) if self.buffered.is_empty() => inner.size_hint(),
            Some(inner) => buffered + inner.size_hint(),
            None => buffered,
        }
    }
}
