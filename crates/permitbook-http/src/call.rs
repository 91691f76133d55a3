//! The future behind both tower services: wait if necessary, then call the inner service.
//!
//! Requests, responses and admissions are large, and moving them was half of a layer's cost. So
//! they are passed by reference and filled in place.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http::Request;
use permitbook_policy::{
    Admission, Frontend, Outcome, PendingAdmission, Policy, RejectionInfo, RuleSet,
};
use pin_project_lite::pin_project;
use tower_service::Service;

use crate::request::{AddressResolver, Http, RequestHead};

/// What the server or the client layer makes of a finished admission.
pub(crate) trait LayerRole: Frontend<Protocol = Http> {
    /// What an admitted request needs when its response comes. The default holds no permits.
    type RequestState: Default;
    /// What a rejected request gets instead.
    type Rejected;

    fn address_resolver(&self) -> Option<&Arc<dyn AddressResolver>> {
        None
    }

    fn on_admit<B>(
        rules: &RuleSet<Self>,
        admission: &mut Admission,
        request: &mut Request<B>,
        state: &mut Self::RequestState,
    );

    fn on_reject(
        rules: &RuleSet<Self>,
        admission: &Admission,
        request: &RequestHead<'_>,
        info: RejectionInfo,
    ) -> Self::Rejected;
}

/// What a layer does with a request whose body has the type `B`.
pub(crate) trait BodyHandler<B>: LayerRole {
    /// Called after [`LayerRole::on_admit`].
    fn prepare_body(_body: &mut B, _state: &Self::RequestState) {}

    /// Takes a request that was rejected.
    fn discard_request(_request: Request<B>, _policy: &Policy<Self>) {}
}

pin_project! {
    pub(crate) struct Call<R: LayerRole, S: Service<Request<B>>, B> {
        #[pin]
        stage: Stage<R, S, B>,
        state: R::RequestState,
    }
}

pin_project! {
    #[project = StageProjection]
    enum Stage<R: LayerRole, S: Service<Request<B>>, B> {
        Running { #[pin] future: S::Future },
        Rejected { rejected: Option<Box<R::Rejected>> },
        Queued { queued: Box<QueuedRequest<R, S, B>> },
    }
}

struct QueuedRequest<R: LayerRole, S, B> {
    /// `None` once the request is admitted, and waits only for the inner service.
    admission: Option<Box<PendingAdmission<R>>>,
    policy: Policy<R>,
    resolver: Option<Arc<dyn AddressResolver>>,
    service: S,
    request: Option<Request<B>>,
}

/// Why a call has no response from the inner service.
pub(crate) enum CallError<R: LayerRole, E> {
    Rejected(Box<R::Rejected>),
    Failed(E),
}

/// The inner service's future, once a queued request has been admitted.
type QueuedResult<R, F, E> = Result<F, CallError<R, E>>;

enum AdmissionResult<R: LayerRole> {
    Admit,
    Pending(Box<PendingAdmission<R>>),
    Reject(Box<R::Rejected>),
}

const POLLED_TWICE: &str = "future polled after completion";

#[inline(never)]
fn admit_request<R: BodyHandler<B>, B>(
    policy: &Policy<R>,
    request: &mut Request<B>,
    state: &mut R::RequestState,
) -> AdmissionResult<R> {
    let rules = policy.load_rules();
    let head = RequestHead::from(&*request).with_resolver(rules.frontend().address_resolver());
    let mut admission = Admission::default();
    if let Some(pending) = policy.start(&rules, &mut admission, &head) {
        return AdmissionResult::Pending(pending);
    }
    finalize_admission(&rules, &mut admission, request, state)
        .map_or(AdmissionResult::Admit, AdmissionResult::Reject)
}

/// Readiness may reserve capacity in `service`, which a clone does not inherit.
fn release_readiness<S: Clone>(service: &mut S) {
    *service = service.clone();
}

/// Fills `state`, or returns the rejection.
#[inline(always)]
fn finalize_admission<R: BodyHandler<B>, B>(
    rules: &RuleSet<R>,
    admission: &mut Admission,
    request: &mut Request<B>,
    state: &mut R::RequestState,
) -> Option<Box<R::Rejected>> {
    if let Some(info) = admission.get_rejection(rules) {
        let head = RequestHead::from(&*request).with_resolver(rules.frontend().address_resolver());
        return Some(Box::new(R::on_reject(rules, admission, &head, info)));
    }
    R::on_admit(rules, admission, request, state);
    R::prepare_body(request.body_mut(), state);
    None
}

impl<R: BodyHandler<B>, S: Service<Request<B>>, B> Call<R, S, B> {
    #[inline(always)]
    pub(crate) fn start(policy: &Policy<R>, service: &mut S, mut request: Request<B>) -> Self
    where
        S: Clone,
    {
        let mut state = R::RequestState::default();
        let stage = match admit_request(policy, &mut request, &mut state) {
            AdmissionResult::Admit => Stage::Running {
                future: service.call(request),
            },
            AdmissionResult::Reject(rejected) => {
                release_readiness(service);
                R::discard_request(request, policy);
                Stage::Rejected {
                    rejected: Some(rejected),
                }
            }
            AdmissionResult::Pending(admission) => {
                // A queued request polls for readiness again once it is admitted.
                release_readiness(service);
                let queued = Box::new(QueuedRequest {
                    admission: Some(admission),
                    policy: policy.clone(),
                    resolver: policy.load_rules().frontend().address_resolver().cloned(),
                    service: service.clone(),
                    request: Some(request),
                });
                Stage::Queued { queued }
            }
        };
        Self { stage, state }
    }

    /// Gives the inner service's response to `on_response`, with the request's state.
    #[inline(always)]
    pub(crate) fn poll<T>(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        on_response: impl FnOnce(S::Response, &mut R::RequestState) -> T,
        on_error: impl FnOnce(CallError<R, S::Error>, R::RequestState) -> T,
    ) -> Poll<T> {
        let mut this = self.project();
        let error = loop {
            match this.stage.as_mut().project() {
                StageProjection::Running { future } => match ready!(future.poll(cx)) {
                    Ok(response) => return Poll::Ready(on_response(response, this.state)),
                    Err(error) => break CallError::Failed(error),
                },
                StageProjection::Rejected { rejected } => {
                    break CallError::Rejected(rejected.take().expect(POLLED_TWICE));
                }
                StageProjection::Queued { queued } => match ready!(queued.poll(cx, this.state)) {
                    Ok(future) => this.stage.set(Stage::Running { future }),
                    Err(error) => break error,
                },
            }
        };
        // A finished future may be kept for long, and must hold no permits.
        Poll::Ready(on_error(error, std::mem::take(this.state)))
    }
}

impl<R: BodyHandler<B>, S: Service<Request<B>>, B> QueuedRequest<R, S, B> {
    #[inline(never)]
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        state: &mut R::RequestState,
    ) -> Poll<QueuedResult<R, S::Future, S::Error>> {
        let request = self.request.as_mut().expect(POLLED_TWICE);
        if let Some(pending) = &mut self.admission {
            let head = RequestHead::from(&*request).with_resolver(self.resolver.as_ref());
            ready!(pending.poll(cx, &head));
        }
        if let Some(pending) = self.admission.take() {
            let Outcome {
                rules,
                mut admission,
            } = pending.into_outcome();
            if let Some(rejected) = finalize_admission(&rules, &mut admission, request, state) {
                R::discard_request(self.request.take().expect(POLLED_TWICE), &self.policy);
                return Poll::Ready(Err(CallError::Rejected(rejected)));
            }
        }
        let readiness = ready!(self.service.poll_ready(cx));
        let request = self.request.take().expect(POLLED_TWICE);
        readiness.map_err(CallError::Failed)?;
        Poll::Ready(Ok(self.service.call(request)))
    }
}
