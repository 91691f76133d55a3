//! A rule's rejection in HTTP's terms.

use std::ops::Deref;
use std::{error, fmt};

use http::StatusCode;
use permitbook_policy::Cause;

pub(crate) const PEER_ADDRESS_HINT: &str = "With axum, serve \
    app.into_make_service_with_connect_info::<SocketAddr>(). With tonic, turn on the tonic \
    feature of permitbook-http. Otherwise put the peer's SocketAddr in the request's extensions, \
    or set peer_address on the layer's builder.";

pub(crate) fn to_status_code(status: u16) -> StatusCode {
    StatusCode::from_u16(status).expect("a rule's status is from 400 to 599")
}

/// A request that a rule stopped, or that a shadow rule would have stopped. It is the error of
/// the client layer, and is shown to the server layer's hooks. It never contains the key.
#[derive(Clone, Debug)]
pub struct Rejection {
    inner: permitbook_policy::Rejection,
    hint: Option<&'static str>,
}

impl Rejection {
    /// The status that a server answers with.
    pub fn status(&self) -> StatusCode {
        to_status_code(self.inner.status())
    }

    /// Adds `hint` to the message, if the request lacks its key.
    #[cfg(feature = "reqwest")]
    pub(crate) fn with_key_hint(mut self, hint: &'static str) -> Self {
        self.hint = self.hint.or((self.cause() == Cause::NoKey).then_some(hint));
        self
    }
}

impl From<permitbook_policy::Rejection> for Rejection {
    fn from(inner: permitbook_policy::Rejection) -> Self {
        let hint = (inner.cause() == Cause::NoPeerAddress).then_some(PEER_ADDRESS_HINT);
        Self { inner, hint }
    }
}

impl Deref for Rejection {
    type Target = permitbook_policy::Rejection;

    fn deref(&self) -> &Self::Target {
        &self.inner
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)?;
        self.hint.map_or(Ok(()), |hint| write!(f, " {hint}"))
    }
}

impl error::Error for Rejection {}
