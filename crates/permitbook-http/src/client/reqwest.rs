//! The client layer as middleware for reqwest.

use http::{Extensions, Uri};
use permitbook_policy::store::Grant;
use reqwest::{Body, Request, Response, ResponseBuilderExt};
use reqwest_middleware::{Error, Middleware, Next, Result};

use super::ClientLimitLayer;
use super::service::SentRequest;
use crate::body::ResponseBody;
use crate::rejection::Rejection;
use crate::request::RequestHead;
use crate::settlement::Settlement;

const DEFAULT_HEADERS_HINT: &str =
    "Set it on the request: middleware cannot see a client's default_headers.";

#[async_trait::async_trait]
impl Middleware for ClientLimitLayer {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response> {
        let uri: Uri = request.url().as_str().parse().map_err(Error::middleware)?;
        let head = RequestHead::new(request.method(), &uri, request.headers(), extensions);
        let outcome = self.policy.decide(&head).await;
        let client = outcome.rules.frontend().clone();
        let permit = outcome.into_result().map_err(|rejection| {
            Error::middleware(Rejection::from(rejection).with_key_hint(DEFAULT_HEADERS_HINT))
        })?;

        let mut sent = SentRequest(permit);
        let mut response =
            (next.run(request, extensions).await).inspect_err(|error| match error {
                Error::Reqwest(error) => sent.report_error(error),
                Error::Middleware(error) => sent.report_error(error.as_ref()),
            })?;
        client.apply_backoff(&sent.0, response.status(), response.headers());
        let permit = sent.take_permit(response.status(), response.headers());
        Settlement::attach(&permit, response.extensions_mut());
        // reqwest follows redirects below the middleware, and shows only where they ended.
        let end = response.url();
        let was_redirected = end.host_str() == uri.host() && end.path() != uri.path();
        let request_count = 1 + u64::from(was_redirected);
        let grant = permit.finish_repeated(response.status().as_u16(), request_count);
        if grant.is_empty() {
            return Ok(response);
        }
        hold_until_read(response, grant).map_err(Error::middleware)
    }
}

/// reqwest cannot wrap a body in place, and forgets the URL when a response is taken apart.
fn hold_until_read(response: Response, grant: Grant) -> http::Result<Response> {
    let (with_url, ()) = http::Response::builder()
        .url(response.url().clone())
        .body(())?
        .into_parts();
    let mut response = http::Response::from(response)
        .map(|body: Body| Body::wrap(ResponseBody::holding(body, grant)));
    response.extensions_mut().extend(with_url.extensions);
    Ok(response.into())
}
