//! The tower service of the server layer.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use permitbook_policy::{
    Admission, CompiledCounter, CompiledRule, Frontend, Permit, Policy, RejectionInfo, RuleSet,
};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::address::ClientAddresses;
use super::fields::{FieldValues, FieldWriter, Fields};
use super::response::{self, RuleTemplates};
use super::slot::Slot;
use super::stall::StallMonitor;
use super::transfer::TransferGuard;
use super::{drain, upload};
use crate::body::ResponseBody;
use crate::call::{BodyHandler, Call, CallError, LayerRole};
use crate::outcome::classify_server_response;
use crate::rejection::{PEER_ADDRESS_HINT, Rejection};
use crate::request::{AddressResolver, Http, RequestHead};
use crate::settlement::Settlement;

type Hook<T> = Box<dyn Fn(&Rejection, &RequestHead<'_>) -> T + Send + Sync>;

#[derive(Default)]
pub(super) struct Settings {
    pub(super) fields: Fields,
    pub(super) report: Option<Hook<()>>,
    pub(super) respond: Option<Hook<Response<Bytes>>>,
}

pub(super) struct Server {
    settings: Arc<Settings>,
    addresses: Arc<dyn AddressResolver>,
    stalls: Arc<StallMonitor>,
    pub(super) fields: FieldWriter,
    /// In the order of the rules.
    templates: Vec<RuleTemplates>,
}

impl Server {
    pub(super) fn new(
        settings: Settings,
        addresses: ClientAddresses,
        stalls: StallMonitor,
    ) -> Self {
        Self {
            fields: FieldWriter::new(settings.fields, &[]),
            settings: Arc::new(settings),
            addresses: Arc::new(addresses),
            stalls: Arc::new(stalls),
            templates: Vec::new(),
        }
    }
}

impl Frontend for Server {
    type Protocol = Http;

    fn for_rules(&self, rules: &[CompiledRule<Http>], counters: &[CompiledCounter]) -> Self {
        Self {
            settings: self.settings.clone(),
            addresses: self.addresses.clone(),
            stalls: self.stalls.clone(),
            fields: FieldWriter::new(self.settings.fields, counters),
            templates: rules.iter().map(|r| RuleTemplates::new(r.rule())).collect(),
        }
    }

    fn missing_address_hint(&self) -> &str {
        PEER_ADDRESS_HINT
    }

    fn report(
        &self,
        build_rejection: impl FnOnce() -> permitbook_policy::Rejection,
        request: &RequestHead<'_>,
    ) {
        if let Some(report) = &self.settings.report {
            report(&build_rejection().into(), request);
        }
    }
}

impl LayerRole for Server {
    /// Under a concurrency rule, the guard has the permit.
    type RequestState = (FieldValues, Permit, Option<TransferGuard>);
    type Rejected = Response<Bytes>;

    #[inline(always)]
    fn address_resolver(&self) -> Option<&Arc<dyn AddressResolver>> {
        Some(&self.addresses)
    }

    #[inline(always)]
    fn on_admit<B>(
        rules: &RuleSet<Self>,
        admission: &mut Admission,
        request: &mut Request<B>,
        (fields, permit, guard): &mut Self::RequestState,
    ) {
        rules.frontend().fields.write(admission, fields);
        let concurrency_claims = admission.select_concurrency_claims(rules);
        *permit = admission.take_permit(rules);
        Settlement::attach(permit, request.extensions_mut());
        if let Some(claims) = concurrency_claims {
            let guard = guard.insert(TransferGuard::new(claims, std::mem::take(permit)));
            rules.frontend().stalls.register(guard.transfer());
            Slot::attach(guard.transfer(), request.extensions_mut());
        }
    }

    fn on_reject(
        rules: &RuleSet<Self>,
        admission: &Admission,
        request: &RequestHead<'_>,
        info: RejectionInfo,
    ) -> Response<Bytes> {
        let server = rules.frontend();
        let templates = &server.templates[info.rule_index];
        let grpc_type = response::grpc_type(request);
        let is_plain = grpc_type.is_none();
        let mut response = match (grpc_type, &server.settings.respond) {
            (Some(content_type), _) => templates.build_grpc_status(info, content_type),
            (None, Some(respond)) => {
                respond(&admission.build_rejection(rules, info).into(), request)
            }
            (None, None) => {
                let others = admission.list_other_violations(rules, info);
                templates.build_problem(info, others.map(|index| &server.templates[index]))
            }
        };
        if is_plain {
            response::complete(&mut response, info, request);
        }
        let mut fields = FieldValues::default();
        server.fields.write(admission, &mut fields);
        fields.move_to_response(&mut response);
        response
    }
}

impl<B: 'static> BodyHandler<B> for Server {
    #[inline]
    fn prepare_body(body: &mut B, (.., guard): &Self::RequestState) {
        if let Some(guard) = guard {
            upload::observe_body(body, guard.transfer());
        }
    }

    fn discard_request(request: Request<B>, policy: &Policy<Self>) {
        drain::drain_request(request, policy);
    }
}

/// A service behind a [`ServerLimitLayer`](super::ServerLimitLayer).
#[derive(Clone, Debug)]
pub struct ServerLimit<S> {
    pub(super) inner: S,
    pub(super) policy: Policy<Server>,
}

impl<S> ServerLimit<S> {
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

impl<S, B, R> Service<Request<B>> for ServerLimit<S>
where
    S: Service<Request<B>, Response = Response<R>> + Clone,
    B: 'static,
    R: Body,
{
    type Response = Response<ResponseBody<R>>;
    type Error = S::Error;
    type Future = ServerFuture<S, B>;

    /// Takes no permits: the key is not known yet, and an idle connection must hold nothing.
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let call = Call::start(&self.policy, &mut self.inner, request);
        ServerFuture { call }
    }
}

#[cfg(feature = "tonic")]
impl<S: tonic::server::NamedService> tonic::server::NamedService for ServerLimit<S> {
    const NAME: &'static str = S::NAME;
}

pin_project! {
    /// The response of a [`ServerLimit`]. Dropping it leaves any queue, and returns any
    /// concurrency permits.
    #[must_use]
    pub struct ServerFuture<S: Service<Request<B>>, B> {
        #[pin]
        call: Call<Server, S, B>,
    }
}

impl<S, B, R> Future for ServerFuture<S, B>
where
    S: Service<Request<B>, Response = Response<R>>,
    B: 'static,
    R: Body,
{
    type Output = Result<Response<ResponseBody<R>>, S::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.project().call.poll(
            cx,
            |mut response, (fields, permit, guard)| {
                fields.move_to_response(&mut response);
                if let Some(guard) = guard.take() {
                    let outcome = classify_server_response(response.status(), response.headers());
                    guard.record_response(response.status_mut(), outcome);
                    return Ok(response.map(|body| ResponseBody::observed(body, guard)));
                }
                let grant = std::mem::take(permit).finish(response.status().as_u16());
                Ok(response.map(|body| ResponseBody::holding(body, grant)))
            },
            |error, _| match error {
                CallError::Rejected(response) => Ok(response.map(ResponseBody::of_rejection)),
                CallError::Failed(error) => Err(error),
            },
        )
    }
}
