//! The permits of a request under a concurrency rule, and the progress of its two bodies.
//!
//! A request is stalled if one of its bodies waits on the client, and neither has moved for the
//! stall timeout. While one of its rules is contended, a stalled request loses its permits:
//!
//! - Before the response's head, the request body fails. The handler ends, which releases them.
//! - After it, the request is suspended: they are released, and neither body moves until they have
//!   been acquired again. Failing would free nothing, since the server does not poll or drop a
//!   response body that it cannot write, and a slow reader behind large socket buffers looks the
//!   same as a stalled one.

use std::fmt;
use std::mem::take;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use http::StatusCode;
use permitbook::{Clock, Outcome, Reason, Refusal};
use permitbook_policy::store::{Grant, StoreFuture};
use permitbook_policy::{ConcurrencyClaims, Permit};
use tokio::runtime::Handle;

/// One of a request's two bodies. It is an index into [`State::wakers`].
#[derive(Clone, Copy)]
enum Direction {
    Upload,
    Download,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum UploadStatus {
    /// It has ended, or the handler is not waiting for it.
    #[default]
    Idle,
    Waiting,
    /// It fails when it is next polled, unless data has arrived.
    Expired,
    Failed,
}

pub(crate) struct Transfer {
    claims: ConcurrencyClaims,
    /// A remote store needs a runtime, which the timer thread lacks.
    runtime: Option<Handle>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    permits: Permits,
    /// The request's [`TransferGuard`] and its [`SlotGuard`]s. The last one releases `permits`.
    holder_count: usize,
    is_finished: bool,
    has_response: bool,
    /// What the response's head tells the adaptive rules.
    outcome: Option<Outcome>,
    is_suspended: bool,
    upload: UploadStatus,
    /// Whether the server has yet to ask for the next frame of the response.
    is_download_waiting: bool,
    last_progress: Duration,
    contention_check: Option<StoreFuture<bool>>,
    acquisition: Option<StoreFuture<Result<Grant, Refusal>>>,
    /// The task that waits for data from the client.
    upload_waker: Option<Waker>,
    /// The tasks that wait for the suspension to end.
    wakers: [Option<Waker>; 2],
}

#[derive(Default)]
struct Permits {
    /// Until the response's head.
    permit: Permit,
    /// After the response's head.
    grant: Grant,
    /// After a suspension, in place of the concurrency permits of `grant`.
    reacquired: Option<Grant>,
}

impl Transfer {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn clock(&self) -> &dyn Clock {
        self.claims.clock()
    }

    /// Whether it holds permits of an enforced rule. A shadow rule never interrupts a request.
    pub(super) fn is_enforced(&self) -> bool {
        !self.claims.is_empty()
    }

    /// Applies the stall timeout. Returns false once the response has ended.
    pub(super) fn check_stall(&self, timeout: Duration) -> bool {
        let _context = self.runtime.as_ref().map(Handle::enter);
        let mut state = self.lock();
        if state.is_finished {
            return false;
        }
        let mut wakers = [None, None];
        if state.is_suspended {
            // The woken tasks retry. Without one, nothing would collect the acquisition's permits.
            wakers = take(&mut state.wakers);
            if wakers.iter().all(Option::is_none) {
                state.acquisition = None;
            }
        } else if !state.is_stalled(self.clock().now(), timeout) {
            state.contention_check = None;
        } else if self.poll_contention_locked(&mut state) {
            if state.has_response {
                self.suspend_locked(&mut state);
            } else {
                state.upload = UploadStatus::Expired;
                wakers[0] = state.upload_waker.take();
            }
        }
        drop(state);
        wakers.into_iter().flatten().for_each(Waker::wake);
        true
    }

    /// A remote store's result is collected by a later call.
    fn poll_contention_locked(&self, state: &mut State) -> bool {
        let check = state.contention_check.take();
        let mut check = check.unwrap_or_else(|| self.claims.check_contention());
        let poll = check.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        state.contention_check = poll.is_pending().then_some(check);
        poll == Poll::Ready(true)
    }

    fn suspend_locked(&self, state: &mut State) {
        // Work that holds a slot is still running.
        if state.holder_count > 1 {
            return;
        }
        state.is_suspended = true;
        if state.permits.reacquired.take().is_none() {
            self.claims.release(&mut state.permits.grant);
        }
    }

    /// Ready once the request is not suspended.
    fn poll_resume(&self, direction: Direction, cx: &mut Context<'_>) -> Poll<()> {
        let mut state = self.lock();
        if !state.is_suspended {
            return Poll::Ready(());
        }
        let acquisition = (state.acquisition).get_or_insert_with(|| self.claims.acquire());
        let poll = acquisition.as_mut().poll(cx);
        if poll.is_ready() {
            state.acquisition = None;
        }
        let grant = match poll.map_err(|refusal| refusal.reason()) {
            Poll::Ready(Ok(grant)) => grant,
            // The layer was closed, or the rule changed. Admitted requests continue in both cases.
            Poll::Ready(Err(Reason::Closed | Reason::TooLarge | Reason::InvalidTier)) => {
                Grant::default()
            }
            Poll::Ready(Err(_)) | Poll::Pending => {
                state.wakers[direction as usize] = Some(cx.waker().clone());
                return Poll::Pending;
            }
        };
        state.permits.reacquired = Some(grant);
        state.last_progress = self.clock().now();
        end_suspension(state);
        Poll::Ready(())
    }

    /// Ready once the request body may be polled.
    pub(super) fn poll_upload_ready(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.poll_resume(Direction::Upload, cx)
    }

    /// Records that the request body has no data. Returns true if it must fail.
    pub(super) fn record_upload_wait(&self, waker: &Waker) -> bool {
        let mut state = self.lock();
        match state.upload {
            UploadStatus::Idle => {
                state.upload = UploadStatus::Waiting;
                state.last_progress = self.clock().now();
            }
            UploadStatus::Waiting => {}
            UploadStatus::Expired | UploadStatus::Failed => {
                state.upload = UploadStatus::Failed;
                return true;
            }
        }
        state.upload_waker = Some(waker.clone());
        false
    }

    /// Records that the request body yielded data, ended or was dropped.
    pub(super) fn record_upload_progress(&self) {
        let mut state = self.lock();
        if state.upload != UploadStatus::Failed {
            state.upload = UploadStatus::Idle;
            state.last_progress = self.clock().now();
        }
    }

    fn remove_holder(&self, mut state: MutexGuard<'_, State>) {
        state.holder_count -= 1;
        state.report_if_work_ended();
        let permits = (state.holder_count == 0).then(|| take(&mut state.permits));
        drop(state);
        drop(permits);
    }
}

impl State {
    /// Releases the adaptive permits once the handler has ended and no slot is held. A response
    /// body does not hold them: its duration depends on the client, and would pass for latency.
    fn report_if_work_ended(&mut self) {
        if self.holder_count == usize::from(!self.is_finished)
            && (self.is_finished || self.has_response)
        {
            let outcome = self.outcome.unwrap_or(Outcome::Cancelled);
            self.permits.permit.report(outcome);
            self.permits.grant.report(outcome);
        }
    }

    fn is_stalled(&self, now: Duration, timeout: Duration) -> bool {
        let is_upload_waiting = match self.upload {
            UploadStatus::Waiting => true,
            UploadStatus::Expired => self.has_response,
            UploadStatus::Idle | UploadStatus::Failed => false,
        };
        (is_upload_waiting || self.is_download_waiting)
            && now.saturating_sub(self.last_progress) >= timeout
    }
}

fn end_suspension(mut state: MutexGuard<'_, State>) {
    state.is_suspended = false;
    let (acquisition, wakers) = (state.acquisition.take(), take(&mut state.wakers));
    drop(state);
    drop(acquisition);
    wakers.into_iter().flatten().for_each(Waker::wake);
}

/// The request's own hold on its permits. The response future has it, and then the response body.
pub(crate) struct TransferGuard(Arc<Transfer>);

impl TransferGuard {
    pub(super) fn new(claims: ConcurrencyClaims, permit: Permit) -> Self {
        let mut state = State::default();
        state.permits.permit = permit;
        state.holder_count = 1;
        Self(Arc::new(Transfer {
            claims,
            runtime: Handle::try_current().ok(),
            state: Mutex::new(state),
        }))
    }

    pub(super) fn transfer(&self) -> &Arc<Transfer> {
        &self.0
    }

    /// Applies the response's `status` to the rules. If the upload timed out, a 400 becomes a 408.
    pub(super) fn record_response(&self, status: &mut StatusCode, outcome: Outcome) {
        let mut state = self.0.lock();
        if state.upload == UploadStatus::Failed && *status == StatusCode::BAD_REQUEST {
            *status = StatusCode::REQUEST_TIMEOUT;
        }
        state.permits.grant = take(&mut state.permits.permit).finish(status.as_u16());
        state.has_response = true;
        state.outcome = Some(outcome);
        state.report_if_work_ended();
        state.is_download_waiting = true;
        state.last_progress = self.0.clock().now();
    }

    /// Ready once the response body may be polled.
    pub(crate) fn poll_download_ready(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.0.poll_resume(Direction::Download, cx)
    }

    /// Records that the response body waits on the handler.
    pub(crate) fn record_download_wait(&self) {
        let mut state = self.0.lock();
        if take(&mut state.is_download_waiting) {
            state.last_progress = self.0.clock().now();
        }
    }

    /// Records that the response body yielded data, and has more.
    pub(crate) fn record_download_progress(&self) {
        let mut state = self.0.lock();
        state.is_download_waiting = true;
        state.last_progress = self.0.clock().now();
    }
}

impl Drop for TransferGuard {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.is_finished = true;
        if state.is_suspended {
            end_suspension(state);
            state = self.0.lock();
        }
        self.0.remove_holder(state);
    }
}

impl fmt::Debug for TransferGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TransferGuard").finish_non_exhaustive()
    }
}

/// Another hold on a request's permits, for work that may outlive the request.
pub(super) struct SlotGuard(Arc<Transfer>);

impl SlotGuard {
    pub(super) fn new(transfer: &Arc<Transfer>) -> Self {
        transfer.lock().holder_count += 1;
        Self(transfer.clone())
    }
}

impl Clone for SlotGuard {
    fn clone(&self) -> Self {
        Self::new(&self.0)
    }
}

impl Drop for SlotGuard {
    fn drop(&mut self) {
        self.0.remove_holder(self.0.lock());
    }
}
