//! The server layer's decision, without a tower service.

use std::{error, fmt};

use bytes::Bytes;
use http::{HeaderMap, Response};
use permitbook_policy::{Outcome, Permit, Policy};

use super::fields::FieldValues;
use super::service::Server;
use crate::call::LayerRole;
use crate::rejection::Rejection;
use crate::request::RequestHead;

/// A request that the rules admitted.
#[derive(Debug)]
#[must_use = "concurrency permits are released, and reservations charged, when it is dropped"]
#[non_exhaustive]
pub struct Granted {
    /// Keep it while the work runs, and then [finish](Permit::finish) it with the response's status.
    pub permit: Permit,
    /// The rate-limit headers to append to the response, unless it is a redirect.
    pub headers: HeaderMap,
}

/// A request that a rule rejected. With the `axum` feature, a handler can return it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Refused {
    /// Which rule rejected it, and why.
    pub rejection: Box<Rejection>,
    /// The response that the layer would send.
    pub response: Box<Response<Bytes>>,
}

pub(super) async fn decide(
    policy: &Policy<Server>,
    request: RequestHead<'_>,
    attribute: Option<(&str, &str)>,
) -> Result<Granted, Refused> {
    let resolver = policy.load_rules().frontend().address_resolver().cloned();
    let mut request = request.with_resolver(resolver.as_ref());
    request.extra_attribute = attribute.as_ref();
    let Outcome {
        rules,
        mut admission,
    } = match attribute {
        Some((name, _)) => policy.decide_attribute(name, &request).await,
        None => policy.decide(&request).await,
    };
    if let Some(info) = admission.get_rejection(&rules) {
        return Err(Refused {
            rejection: Box::new(admission.build_rejection(&rules, info).into()),
            response: Box::new(Server::on_reject(&rules, &admission, &request, info)),
        });
    }
    let mut fields = FieldValues::default();
    rules.frontend().fields.write(&admission, &mut fields);
    let mut headers = HeaderMap::new();
    fields.move_to(&mut headers);
    let permit = admission.take_permit(&rules);
    Ok(Granted { permit, headers })
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.rejection.fmt(f)
    }
}

impl error::Error for Refused {}

#[cfg(feature = "axum")]
impl axum::response::IntoResponse for Refused {
    fn into_response(self) -> axum::response::Response {
        self.response.map(axum::body::Body::from)
    }
}
