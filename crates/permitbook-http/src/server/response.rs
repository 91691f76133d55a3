//! What a rejected request is answered: problem details (RFC 9457), or a gRPC status.

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderName, HeaderValue, Method, Response, StatusCode};
use permitbook::Reason;
use permitbook_policy::{Cause, RejectionInfo};

use super::fields::{header_value, quoted, seconds_up};
use crate::rejection::{PEER_ADDRESS_HINT, to_status_code};
use crate::request::{RequestHead, Rule};

const PROBLEM_JSON: HeaderValue = HeaderValue::from_static("application/problem+json");
const PROBLEM_TYPES: &str = "https://iana.org/assignments/http-problem-types";
const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
const GRPC_MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
const GRPC_PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");

/// One rule's responses, formatted in advance so that a flood costs no formatting.
pub(super) struct RuleTemplates {
    quoted_name: String,
    over_limit: ResponseTemplate,
    too_large: ResponseTemplate,
    unavailable: ResponseTemplate,
    invalid_limit: ResponseTemplate,
    denied: ResponseTemplate,
    no_key: ResponseTemplate,
    no_peer_address: ResponseTemplate,
}

struct ResponseTemplate {
    status: StatusCode,
    /// If it has `violated-policies`, that list is its last member.
    problem: Bytes,
    grpc_status: HeaderValue,
    grpc_message: HeaderValue,
}

impl ResponseTemplate {
    fn new(rule: &Rule, cause: Cause, detail: &str) -> Self {
        let status = to_status_code(rule.get_status(cause));
        let (problem_type, grpc_status) = match (cause, status.as_u16()) {
            (Cause::Denied, _) => (None, "7"),
            (Cause::NoKey, _) => (None, "3"),
            (Cause::NoPeerAddress | Cause::Refused(Reason::InvalidTier), _) => (None, "13"),
            (_, 503) => (Some("temporary-reduced-capacity"), "14"),
            _ => (Some("quota-exceeded"), "8"),
        };
        let detail = format!("Rule '{}' {detail}", rule.name());
        let (kind, policies) = problem_type.map_or_else(Default::default, |name| {
            let kind = format!(r#""type":"{PROBLEM_TYPES}#{name}","#);
            let policies = format!(r#","violated-policies":[{}]"#, quoted(rule.name()));
            (kind, policies)
        });
        let problem = format!(
            r#"{{{kind}"title":"{}","status":{},"detail":{}{policies}}}"#,
            status.canonical_reason().unwrap_or("Request Refused"),
            status.as_u16(),
            quoted(&detail),
        );
        Self {
            status,
            problem: problem.into(),
            grpc_status: HeaderValue::from_static(grpc_status),
            grpc_message: header_value(detail.replace('%', "%25")),
        }
    }
}

impl RuleTemplates {
    pub(super) fn new(rule: &Rule) -> Self {
        let create = |cause, detail: &str| ResponseTemplate::new(rule, cause, detail);
        let refused = |reason, detail| create(Cause::Refused(reason), detail);
        let no_address = format!("needs the peer's address, and has none. {PEER_ADDRESS_HINT}");
        Self {
            quoted_name: quoted(rule.name()),
            over_limit: refused(Reason::Exhausted, "allows no more requests for now."),
            too_large: refused(Reason::TooLarge, "never allows a request of this cost."),
            unavailable: refused(Reason::Unavailable, "cannot count requests for now."),
            invalid_limit: refused(Reason::InvalidTier, "cannot apply this client's limit."),
            denied: create(Cause::Denied, "denies this request."),
            no_key: create(Cause::NoKey, &format!("needs {}.", rule.describe_key())),
            no_peer_address: create(Cause::NoPeerAddress, &no_address),
        }
    }

    fn select_template(&self, cause: Cause) -> &ResponseTemplate {
        match cause {
            _ if cause.is_over_limit() => &self.over_limit,
            Cause::Denied => &self.denied,
            Cause::NoKey => &self.no_key,
            Cause::NoPeerAddress => &self.no_peer_address,
            Cause::Refused(Reason::TooLarge) => &self.too_large,
            Cause::Refused(Reason::InvalidTier | Reason::Unsupported) => &self.invalid_limit,
            _ => &self.unavailable,
        }
    }

    /// `others` are the other rules that are exhausted.
    #[inline]
    pub(super) fn build_problem<'a>(
        &self,
        info: RejectionInfo,
        others: impl Iterator<Item = &'a Self>,
    ) -> Response<Bytes> {
        let template = self.select_template(info.cause);
        let others = String::from_iter(others.flat_map(|other| [",", &other.quoted_name]));
        let body = match template.problem.strip_suffix(b"]}") {
            Some(start) if !others.is_empty() => [start, others.as_bytes(), b"]}"].concat().into(),
            _ => template.problem.clone(),
        };
        let mut response = Response::new(body);
        *response.status_mut() = template.status;
        response.headers_mut().insert(CONTENT_TYPE, PROBLEM_JSON);
        response
    }

    /// A Trailers-Only response. A plain 429 would reach the caller as UNAVAILABLE.
    pub(super) fn build_grpc_status(
        &self,
        info: RejectionInfo,
        content_type: HeaderValue,
    ) -> Response<Bytes> {
        let template = self.select_template(info.cause);
        let mut response = Response::new(Bytes::new());
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, content_type);
        headers.insert(GRPC_STATUS, template.grpc_status.clone());
        headers.insert(GRPC_MESSAGE, template.grpc_message.clone());
        if info.cause == Cause::Refused(Reason::TooLarge) {
            // A negative pushback means "do not retry".
            headers.insert(GRPC_PUSHBACK, HeaderValue::from_static("-1"));
        } else if let Some(wait) = info.retry_after {
            let millis = i32::try_from(wait.as_nanos().div_ceil(1_000_000));
            headers.insert(GRPC_PUSHBACK, millis.unwrap_or(i32::MAX).into());
        }
        response
    }
}

/// Adds what any refusal over plain HTTP needs, whoever wrote it.
#[inline]
pub(super) fn complete(
    response: &mut Response<Bytes>,
    info: RejectionInfo,
    request: &RequestHead<'_>,
) {
    // On HTTP/2, hyper would send the body, which the client takes for a protocol error.
    if request.method == Method::HEAD {
        let length = std::mem::take(response.body_mut()).len();
        response.headers_mut().insert(CONTENT_LENGTH, length.into());
    }
    if let Some(wait) = info.retry_after {
        let entry = response.headers_mut().entry(RETRY_AFTER);
        entry.or_insert_with(|| seconds_up(wait).into());
    }
}

/// The content type to answer with, if the request is a gRPC or gRPC-Web call.
#[inline]
pub(super) fn grpc_type(request: &RequestHead<'_>) -> Option<HeaderValue> {
    let content_type = request.headers.get(CONTENT_TYPE)?.as_bytes();
    let answer = match content_type.strip_prefix(b"application/grpc")? {
        [] | [b'+' | b';', ..] => "application/grpc",
        rest if rest.starts_with(b"-web-text") => "application/grpc-web-text",
        rest if rest.starts_with(b"-web") => "application/grpc-web",
        _ => return None,
    };
    Some(HeaderValue::from_static(answer))
}
