//! A request's settlement, among the extensions of the request or its response.

use http::Extensions;
use permitbook_policy::{Permit, SettleError};

/// Gives the actual cost of a request to the rules that
/// [settle later](permitbook_policy::Rule::settle_later).
///
/// A server's handler finds it among the request's extensions, or takes it as an axum extractor.
/// A client finds it among the response's extensions. It may outlive both. An estimate that is
/// still open when the body and every clone of this are gone is charged in full.
#[derive(Clone, Debug, Default)]
pub struct Settlement {
    own: permitbook_policy::Settlement,
    /// That of the previous layer, where layers are stacked.
    previous: Option<Box<Settlement>>,
}

impl Settlement {
    /// Returns the settlement among a request's or a response's extensions, or one with no rule.
    pub fn of(extensions: &Extensions) -> Self {
        extensions.get().cloned().unwrap_or_default()
    }

    /// Charges `actual` to `rule` in place of its estimate. Less frees the rest at once; more is
    /// charged in full, even past the limit. It does nothing if the rule did not count this request.
    ///
    /// # Errors
    /// If no rule of that name settles later, or if it was settled already.
    pub fn settle(&self, rule: &str, actual: u64) -> Result<(), SettleError> {
        match &self.previous {
            Some(previous) if !self.own.has_rule(rule) => previous.settle(rule, actual),
            _ => self.own.settle(rule, actual),
        }
    }

    /// Adds the settlement of `permit` to `extensions`, if it has one.
    #[inline]
    pub(crate) fn attach(permit: &Permit, extensions: &mut Extensions) {
        if let Some(own) = permit.settlement().cloned() {
            let previous = extensions.remove().map(Box::new);
            extensions.insert(Self { own, previous });
        }
    }
}

#[cfg(feature = "axum")]
impl<S: Sync> axum::extract::FromRequestParts<S> for Settlement {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(
        parts: &mut http::request::Parts,
        _state: &S,
    ) -> Result<Self, Self::Rejection> {
        Ok(Self::of(&parts.extensions))
    }
}
