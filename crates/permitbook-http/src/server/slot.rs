//! A handler's hold on its request's concurrency permits.

use std::fmt;
use std::sync::Arc;

use http::Extensions;

use super::transfer::{SlotGuard, Transfer};

/// Keeps a request's concurrency permits until it is dropped, even if the client has gone.
///
/// Move it into work that outlives a cancelled handler, such as `spawn_blocking`. Otherwise a client
/// that resets its requests can start any number of those. It is an axum extractor. Under no
/// concurrency rule, it holds nothing.
///
/// ```
/// use permitbook_http::Slot;
///
/// async fn render(slot: Slot) -> String {
///     let job = tokio::task::spawn_blocking(move || {
///         let _slot = slot;
///         "a long computation".to_owned()
///     });
///     job.await.expect("the job does not panic")
/// }
/// # let _: axum::Router = axum::Router::new().route("/", axum::routing::get(render));
/// ```
#[derive(Clone, Default)]
#[must_use = "it holds the permits only until it is dropped"]
pub struct Slot {
    /// One for each layer, where layers are stacked.
    guards: Vec<SlotGuard>,
}

/// The extension that a [`Slot`] is made from. It holds no permits, since extensions may be kept
/// for long after their request.
#[derive(Clone)]
struct SlotSource {
    transfer: Arc<Transfer>,
    previous: Option<Box<SlotSource>>,
}

impl Slot {
    /// Returns the slot of the request that has these `extensions`. Call it in the handler, before
    /// spawning: permits that a cancelled request has released are not acquired again.
    pub fn of(extensions: &Extensions) -> Self {
        let sources = std::iter::successors(extensions.get(), |source: &&SlotSource| {
            source.previous.as_deref()
        });
        let guards = sources.map(|s| SlotGuard::new(&s.transfer)).collect();
        Self { guards }
    }

    pub(super) fn attach(transfer: &Arc<Transfer>, extensions: &mut Extensions) {
        let transfer = transfer.clone();
        let previous = extensions.remove().map(Box::new);
        extensions.insert(SlotSource { transfer, previous });
    }
}

impl fmt::Debug for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let layer_count = self.guards.len();
        (f.debug_struct("Slot").field("layer_count", &layer_count)).finish()
    }
}

#[cfg(feature = "axum")]
impl<S: Sync> axum::extract::FromRequestParts<S> for Slot {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(
        parts: &mut http::request::Parts,
        _state: &S,
    ) -> Result<Self, Self::Rejection> {
        Ok(Self::of(&parts.extensions))
    }
}
