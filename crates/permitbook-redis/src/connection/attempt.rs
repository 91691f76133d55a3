//! One try at something slow, such as connecting, shared by everyone who needs its result.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use tokio::task::JoinError;
use tokio::time::{Instant, timeout_at};

use crate::Error;

/// A result stands for this long before another attempt may start, which spares a sick server.
const REST: Duration = Duration::from_millis(100);
/// After a failure, callers wait only this long for the next attempt, so that an outage does not
/// cost each of them the whole timeout.
const PATIENCE: Duration = Duration::from_millis(250);

/// The work runs as a task of its own, so it goes on when an impatient caller leaves.
#[derive(Clone)]
pub(super) struct Attempt<T: Clone> {
    outcome: Shared<BoxFuture<'static, (Result<T, Error>, Instant)>>,
    follows_failure: Option<(Error, Instant)>,
}

impl<T: Clone + Send + Sync + 'static> Attempt<T> {
    pub fn start(
        work: impl Future<Output = Result<T, Error>> + Send + 'static,
        last_failure: Option<Error>,
    ) -> Self {
        let started = Instant::now();
        let task = tokio::spawn(async move { (work.await, Instant::now()) });
        let interrupted = move |error: JoinError| {
            let cause = if error.is_panic() {
                "the task that connects to Redis panicked"
            } else {
                "the tokio runtime shut down"
            };
            (Err(Error::new(cause)), started)
        };
        Self {
            outcome: task
                .map(move |ended| ended.unwrap_or_else(interrupted))
                .boxed()
                .shared(),
            follows_failure: last_failure.map(|error| (error, started + PATIENCE)),
        }
    }

    pub fn success(&self) -> Option<T> {
        self.outcome.clone().now_or_never()?.0.ok()
    }

    /// The result, if the attempt ended long enough ago for another to start.
    pub fn rested(&self) -> Option<Result<T, Error>> {
        let (result, ended) = self.outcome.clone().now_or_never()?;
        (ended.elapsed() >= REST).then_some(result)
    }

    /// The result, or `None` at the deadline.
    pub async fn result(self, deadline: Instant) -> Option<Result<T, Error>> {
        let (error, patience_ends) = self.follows_failure.unzip();
        let deadline = patience_ends.map_or(deadline, |ends| ends.min(deadline));
        match timeout_at(deadline, self.outcome).await {
            Ok((result, _)) => Some(result),
            Err(_) => error.map(Err),
        }
    }
}
