//! What a response or an error tells an adaptive limit.

use std::error::Error;
use std::io;

use http::{HeaderMap, StatusCode};
use permitbook::Outcome;

/// Returns the status, or its HTTP equivalent for a gRPC call that fails in the response's head.
fn get_effective_status(status: StatusCode, headers: &HeaderMap) -> u16 {
    match headers.get("grpc-status").map(|code| code.as_bytes()) {
        None | Some(b"0") => status.as_u16(),
        Some(b"4") => 504,
        Some(b"8") => 429,
        Some(b"14") => 503,
        Some(_) => 500,
    }
}

/// Classifies a handler's response. One route that fails fast with 503, or an inner limit's 429,
/// must not lower the limit of every route, so no status is `Overload`.
pub(crate) fn classify_server_response(status: StatusCode, headers: &HeaderMap) -> Outcome {
    match get_effective_status(status, headers) {
        ..400 => Outcome::Success,
        408 | 503 | 504 => Outcome::Cancelled,
        _ => Outcome::Ignore,
    }
}

/// Classifies the response that a client received.
pub(crate) fn classify_client_response(status: StatusCode, headers: &HeaderMap) -> Outcome {
    match get_effective_status(status, headers) {
        ..400 => Outcome::Success,
        408 | 429 | 503 | 504 => Outcome::Overload,
        _ => Outcome::Ignore,
    }
}

/// Classifies the error that a client received. A timeout of an unknown type is `Cancelled`, which
/// counts as overload if it is slow and frequent.
pub(crate) fn classify_client_error(error: &(dyn Error + 'static)) -> Outcome {
    if std::iter::successors(Some(error), |&error| error.source()).any(is_timeout) {
        Outcome::Overload
    } else {
        Outcome::Cancelled
    }
}

fn is_timeout(error: &(dyn Error + 'static)) -> bool {
    #[cfg(feature = "reqwest")]
    if error.downcast_ref().is_some_and(reqwest::Error::is_timeout) {
        return true;
    }
    error.is::<tower::timeout::error::Elapsed>()
        || error.is::<tokio::time::error::Elapsed>()
        || error.downcast_ref().is_some_and(hyper::Error::is_timeout)
        || (error.downcast_ref::<io::Error>()).is_some_and(|e| e.kind() == io::ErrorKind::TimedOut)
}
