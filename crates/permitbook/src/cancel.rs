//! Ways to call a request off from elsewhere.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Poll, Waker};

use slab::Slab;

use crate::sync::{AtomicBool, Mutex, catch_panic};

/// Cancels every request that was given it, or a clone of it, by
/// [`cancel_on`](crate::Acquire::cancel_on).
#[derive(Debug, Clone, Default)]
pub struct CancelToken(Arc<Signal>);

#[derive(Debug, Default)]
struct Signal {
    /// Written under the lock of `listeners`, so that nobody starts listening too late.
    fired: AtomicBool,
    listeners: Mutex<Slab<Waker>>,
}

impl CancelToken {
    /// A token that has not fired.
    pub fn new() -> Self {
        Self::default()
    }

    /// Withdraws the requests that wait under this token before it returns, and refuses later
    /// ones. Permits that were already granted stay granted.
    pub fn cancel(&self) {
        let mut listeners = self.0.listeners.lock();
        self.0.fired.store(true, SeqCst);
        let woken = std::mem::take(&mut *listeners);
        drop(listeners);
        for (_, waker) in woken {
            catch_panic(|| waker.wake());
        }
    }

    /// Whether [`cancel`](Self::cancel) has been called.
    pub fn is_cancelled(&self) -> bool {
        self.0.fired.load(SeqCst)
    }

    /// Ends when the token fires.
    pub async fn cancelled(&self) {
        let mut listener = Listener {
            signal: &self.0,
            slot: None,
        };
        poll_fn(|cx| listener.listen(Some(cx.waker().clone()))).await;
    }
}

struct Listener<'a> {
    signal: &'a Signal,
    slot: Option<usize>,
}

impl Listener<'_> {
    /// Replaces this listener's waker, unless the token has fired.
    fn listen(&mut self, waker: Option<Waker>) -> Poll<()> {
        let mut listeners = self.signal.listeners.lock();
        if self.signal.fired.load(SeqCst) {
            return Poll::Ready(());
        }
        let replaced = self.slot.map(|slot| listeners.remove(slot));
        self.slot = waker.map(|waker| listeners.insert(waker));
        drop(listeners);
        drop(replaced);
        Poll::Pending
    }
}

impl Drop for Listener<'_> {
    fn drop(&mut self) {
        let _ = self.listen(None);
    }
}

/// Any token that [`cancel_on`](crate::Acquire::cancel_on) takes: a [`&CancelToken`](CancelToken)
/// or, with the `tokio` feature, tokio-util's `&CancellationToken`.
#[derive(Debug, Clone)]
pub struct Cancellation(Token);

#[derive(Debug, Clone)]
enum Token {
    Own(CancelToken),
    #[cfg(feature = "tokio")]
    Tokio(tokio_util::sync::CancellationToken),
}

impl Cancellation {
    /// Whether the token has fired.
    pub fn is_cancelled(&self) -> bool {
        match &self.0 {
            Token::Own(token) => token.is_cancelled(),
            #[cfg(feature = "tokio")]
            Token::Tokio(token) => token.is_cancelled(),
        }
    }

    /// Ends when the token fires.
    pub async fn cancelled(&self) {
        match &self.0 {
            Token::Own(token) => token.cancelled().await,
            #[cfg(feature = "tokio")]
            Token::Tokio(token) => token.cancelled().await,
        }
    }
}

impl From<&CancelToken> for Cancellation {
    fn from(token: &CancelToken) -> Self {
        Self(Token::Own(token.clone()))
    }
}

#[cfg(feature = "tokio")]
impl From<&tokio_util::sync::CancellationToken> for Cancellation {
    fn from(token: &tokio_util::sync::CancellationToken) -> Self {
        Self(Token::Tokio(token.clone()))
    }
}
