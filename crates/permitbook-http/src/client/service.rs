//! The tower service of the client layer.

use std::error::Error;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::{HeaderMap, Request, Response, StatusCode};
use http_body::Body;
use permitbook::Outcome;
use permitbook_policy::{
    Admission, CompiledCounter, CompiledRule, Frontend, Permit, Policy, RejectionInfo, RuleSet,
};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::requested_pause;
use crate::body::ResponseBody;
use crate::call::{BodyHandler, Call, CallError, LayerRole};
use crate::outcome::{classify_client_error, classify_client_response};
use crate::rejection::Rejection;
use crate::request::{Http, RequestHead};
use crate::settlement::Settlement;

type BoxError = Box<dyn Error + Send + Sync>;
type ReadPause = dyn Fn(StatusCode, &HeaderMap) -> Option<Duration> + Send + Sync;

/// Outlasts per-minute quotas and most penalties, while one wrong header cannot stop a client for
/// a day. A longer wait costs one refused request each time this passes.
const DEFAULT_MAX_PAUSE: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub(super) struct Client {
    pub(super) max_pause: Duration,
    pub(super) read_pause: Option<Arc<ReadPause>>,
}

impl Default for Client {
    fn default() -> Self {
        Self {
            max_pause: DEFAULT_MAX_PAUSE,
            read_pause: None,
        }
    }
}

impl Client {
    /// Pauses the request's keys if the response asks for that. Call it before the permit is
    /// finished, so that no waiter is granted the permits that this frees.
    pub(super) fn apply_backoff(&self, permit: &Permit, status: StatusCode, headers: &HeaderMap) {
        let pause = (self.read_pause.as_ref())
            .and_then(|read| read(status, headers))
            .or_else(|| requested_pause(status, headers))
            .map_or(Duration::ZERO, |pause| pause.min(self.max_pause));
        if !pause.is_zero() {
            permit.pause_for(pause);
        }
    }
}

/// The permit of a request that has no response yet. Dropping it reports a cancellation.
#[derive(Default)]
pub(super) struct SentRequest(pub(super) Permit);

impl SentRequest {
    /// Reports the response's head to the adaptive rules, so that its body does not hold them.
    pub(super) fn take_permit(&mut self, status: StatusCode, headers: &HeaderMap) -> Permit {
        if self.0.holds_permits() {
            self.0.report(classify_client_response(status, headers));
        }
        std::mem::take(&mut self.0)
    }

    pub(super) fn report_error(&mut self, error: &(dyn Error + 'static)) {
        self.0.report(classify_client_error(error));
    }
}

impl Drop for SentRequest {
    fn drop(&mut self) {
        self.0.report(Outcome::Cancelled);
    }
}

impl Frontend for Client {
    type Protocol = Http;

    const IS_CLIENT: bool = true;

    fn for_rules(&self, _: &[CompiledRule<Http>], _: &[CompiledCounter]) -> Self {
        self.clone()
    }
}

impl LayerRole for Client {
    /// If the request fails or is dropped, its permits are charged: the server may have counted it.
    type RequestState = (Client, SentRequest);
    type Rejected = Rejection;

    fn on_admit<B>(
        rules: &RuleSet<Self>,
        admission: &mut Admission,
        _: &mut Request<B>,
        state: &mut Self::RequestState,
    ) {
        *state = (
            rules.frontend().clone(),
            SentRequest(admission.take_permit(rules)),
        );
    }

    fn on_reject(
        rules: &RuleSet<Self>,
        admission: &Admission,
        _: &RequestHead<'_>,
        info: RejectionInfo,
    ) -> Rejection {
        admission.build_rejection(rules, info).into()
    }
}

impl<B> BodyHandler<B> for Client {}

/// A service behind a [`ClientLimitLayer`](super::ClientLimitLayer).
///
/// Its error is the inner service's, or a [`Rejection`] for a request that was never sent.
#[derive(Clone, Debug)]
pub struct ClientLimit<S> {
    pub(super) inner: S,
    pub(super) policy: Policy<Client>,
}

impl<S> ClientLimit<S> {
    /// Returns a reference to the inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// Returns a mutable reference to the inner service. Requests made through it are not limited.
    pub fn get_mut(&mut self) -> &mut S {
        &mut self.inner
    }

    /// Consumes `self` and returns the inner service.
    pub fn into_inner(self) -> S {
        self.inner
    }
}

impl<S, B, R> Service<Request<B>> for ClientLimit<S>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>> + Clone,
    R: Body,
{
    type Response = Response<ResponseBody<R>>;
    type Error = BoxError;
    type Future = ClientFuture<S, B>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let call = Call::start(&self.policy, &mut self.inner, request);
        ClientFuture { call }
    }
}

pin_project! {
    /// The response of a [`ClientLimit`]. Dropped while it waits, it spends nothing.
    #[must_use]
    pub struct ClientFuture<S: Service<Request<B>>, B> {
        #[pin]
        call: Call<Client, S, B>,
    }
}

impl<S, B, R> Future for ClientFuture<S, B>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>>,
    R: Body,
{
    type Output = Result<Response<ResponseBody<R>>, BoxError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.project().call.poll(
            cx,
            |mut response, (client, sent)| {
                client.apply_backoff(&sent.0, response.status(), response.headers());
                let permit = sent.take_permit(response.status(), response.headers());
                Settlement::attach(&permit, response.extensions_mut());
                let grant = permit.finish(response.status().as_u16());
                Ok(response.map(|body| ResponseBody::holding(body, grant)))
            },
            |error, (_, mut sent)| match error {
                CallError::Rejected(rejection) => Err(rejection as BoxError),
                CallError::Failed(error) => {
                    let error = error.into();
                    sent.report_error(&*error);
                    Err(error)
                }
            },
        )
    }
}
