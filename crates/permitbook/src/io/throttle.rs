//! The pacing of one direction of a stream.
//!
//! A stream queues for a whole quantum, makes one call with that reservation, and is charged for
//! what the call transferred. It releases the rest, because it may never be called again. Later
//! calls use the rest of the quantum by barging ahead of the queue for as long as permits are
//! available. Small buffers therefore cause few wake-ups, and get the same share as large ones.
//!
//! Permits accrue while a stream wakes up. If they exceed its first call, releasing the rest would
//! make a whole quantum available, which the limiter would assign to the next waiter. So while
//! others wait, a busy stream keeps half of its quantum as a *margin* until it has used the rest.

use std::sync::Arc;
use std::time::Duration;

use super::expiry::ReservationExpiry;
use crate::{Acquire, Clock, LimitKind, Limiter, Reason, Refusal, Reservation};

/// The quantum of a `rate` is what accrues in this time: a trade of wake-ups against smoothness.
const QUANTUM_DURATION: Duration = Duration::from_millis(50);

/// Where permits refill in steps, each step can leave up to one quantum unused: at most 1%.
const QUANTA_PER_CAPACITY: u64 = 100;

/// A reservation costs more than a small copy. A call for at most this fraction of a rate's burst
/// only checks that the permits are available, and is charged in full when it returns.
const SMALL_CALLS_PER_BURST: u64 = 100;

/// How long a stream may hold its margin.
const MARGIN_TIMEOUT: Duration = Duration::from_millis(5);

type QuantumRequest = Acquire<'static, Reservation<'static>>;

/// Every method must be passed the same `limiter`.
#[derive(Default)]
pub(super) struct Throttle {
    /// The size of the quantum that was requested last.
    quantum: u64,
    /// The unused part of the quantum. It is 0 while `request` is pending.
    remaining: u64,
    /// The largest call that needs no reservation.
    pub(super) small_call_size: u64,
    /// Permits for data that was taken from a source and is not charged yet.
    pub(super) uncharged_permits: u64,
    /// The request for the next quantum, between polls.
    request: Option<QuantumRequest>,
    /// Holds the margin. Dropping it releases the permits.
    pub(super) margin: Option<Arc<ReservationExpiry>>,
    /// `MARGIN_TIMEOUT` after the last grant of a quantum.
    margin_deadline: Duration,
    /// Whether the previous quantum was used up, or ended before `margin_deadline`. Other streams
    /// get no margin, since they would only delay the queue with it.
    is_busy: bool,
}

/// Permission to transfer up to `size` bytes in one call. Dropping it charges nothing.
pub(super) struct IoBudget<'a> {
    limiter: &'a Limiter,
    pub(super) size: u64,
    /// `None` for a small call, and after the reservation has expired.
    pub(super) reservation: Option<Reservation<'a>>,
}

impl Drop for IoBudget<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(reservation) = self.reservation.take() {
            reservation.cancel();
        }
    }
}

impl Throttle {
    /// Returns a budget of up to `requested` from the current quantum, if the permits are available.
    #[inline]
    pub(super) fn try_get_budget<'a>(
        &self,
        limiter: &'a Limiter,
        requested: u64,
    ) -> Option<IoBudget<'a>> {
        let size = requested.min(self.remaining);
        let reservation = if size > self.small_call_size {
            Some(limiter.try_reserve_barging(size)?)
        } else if size > 0 && limiter.has_available(size) {
            None
        } else {
            return None;
        };
        Some(IoBudget {
            limiter,
            size,
            reservation,
        })
    }

    /// Blocks until the next quantum is granted, and returns a budget of up to `requested` from it.
    pub(super) fn wait_for_quantum<'a>(
        &mut self,
        limiter: &'a Limiter,
        requested: u64,
    ) -> Result<IoBudget<'a>, Refusal> {
        if let Some(budget) = self.release_margin(limiter, requested) {
            return Ok(budget);
        }
        loop {
            let result = self.take_request(limiter).wait();
            if let Some(budget) = self.start_quantum(limiter, result, requested)? {
                return Ok(budget);
            }
        }
    }

    /// The async form of [`wait_for_quantum`](Self::wait_for_quantum).
    #[cfg(any(feature = "stream", feature = "tokio"))]
    pub(super) fn poll_quantum<'a>(
        &mut self,
        cx: &mut std::task::Context<'_>,
        limiter: &'a Limiter,
        requested: u64,
    ) -> std::task::Poll<Result<IoBudget<'a>, Refusal>> {
        use std::pin::Pin;
        use std::task::Poll;

        if let Some(budget) = self.release_margin(limiter, requested) {
            return Poll::Ready(Ok(budget));
        }
        loop {
            let mut request = self.take_request(limiter);
            let Poll::Ready(result) = Pin::new(&mut request).poll(cx) else {
                self.request = Some(request);
                return Poll::Pending;
            };
            if let Some(budget) = self.start_quantum(limiter, result, requested)? {
                return Poll::Ready(Ok(budget));
            }
        }
    }

    /// Releases the margin, if any, and continues the current quantum with its permits.
    fn release_margin<'a>(&mut self, limiter: &'a Limiter, requested: u64) -> Option<IoBudget<'a>> {
        drop(self.margin.take()?);
        self.try_get_budget(limiter, requested)
    }

    /// Moves half of the quantum from `reservation` into the margin, if a call of `size` needs one.
    fn hold_margin<'a>(
        &mut self,
        limiter: &'a Limiter,
        reservation: &mut Reservation<'a>,
        size: u64,
    ) {
        self.margin_deadline = limiter.clock().now().saturating_add(MARGIN_TIMEOUT);
        if self.is_busy && size <= self.quantum / 2 && limiter.stats().queued > 0 {
            reservation.shrink_to(self.quantum / 2);
            if let Some(call_reservation) = limiter.try_reserve_barging(size) {
                let margin = std::mem::replace(reservation, call_reservation);
                let expiry = self.margin.insert(ReservationExpiry::new(limiter));
                expiry.hold_until(margin, self.margin_deadline);
            }
        }
    }

    /// Takes the pending request, or ends the current quantum and creates a request for the next.
    fn take_request(&mut self, limiter: &Limiter) -> QuantumRequest {
        self.request.take().unwrap_or_else(|| {
            self.is_busy = self.small_call_size > 0
                && (self.remaining == 0 || limiter.clock().now() < self.margin_deadline);
            self.remaining = 0;
            (self.quantum, self.small_call_size) = compute_quantum(limiter);
            limiter.reserve(self.quantum).into_owned()
        })
    }

    /// Applies the `result` of a request. Returns `None` if the limit was lowered below the
    /// quantum, so that the caller must request a smaller one.
    fn start_quantum<'a>(
        &mut self,
        limiter: &'a Limiter,
        result: Result<Reservation<'a>, Refusal>,
        requested: u64,
    ) -> Result<Option<IoBudget<'a>>, Refusal> {
        let mut reservation = match result {
            Err(refusal) if refusal.reason() == Reason::TooLarge && self.quantum > 1 => {
                return Ok(None);
            }
            result => result?,
        };
        self.remaining = self.quantum;
        let size = requested.min(self.quantum);
        // Only a `rate` has small calls. Other limits refill in steps too large for a margin.
        if self.small_call_size > 0 {
            self.hold_margin(limiter, &mut reservation, size);
        }
        Ok(Some(IoBudget {
            limiter,
            size,
            reservation: Some(reservation),
        }))
    }

    /// Charges the `transferred` bytes of the call that used `budget`.
    #[inline]
    pub(super) fn charge(&mut self, mut budget: IoBudget<'_>, transferred: u64) {
        self.remaining = self.remaining.saturating_sub(transferred);
        match budget.reservation.take() {
            Some(reservation) => reservation.settle(transferred),
            None => budget.limiter.charge(transferred),
        }
    }

    /// Charges all of `budget`, and subtracts it from `uncharged_permits`.
    #[inline]
    pub(super) fn charge_pending(&mut self, budget: IoBudget<'_>) {
        let size = budget.size;
        self.uncharged_permits -= size;
        self.charge(budget, size);
    }

    /// Returns how many of the `requested` bytes may be read before they are charged.
    #[inline]
    pub(super) fn max_read_size(&self, limiter: &Limiter, requested: u64) -> Result<u64, Refusal> {
        let size = requested.min(self.remaining);
        if size > 0 && limiter.has_available(size) {
            Ok(size)
        } else if limiter.is_closed() {
            Err(Reason::Closed.into())
        } else {
            let (quantum, _) = compute_quantum(limiter);
            Ok(requested.min(quantum))
        }
    }
}

/// Returns the quantum and the small call size for the current limit of `limiter`.
fn compute_quantum(limiter: &Limiter) -> (u64, u64) {
    let limit = limiter.limit();
    let capacity = limit.capacity().saturating_sub(limiter.kept_permits());
    let LimitKind::Rate { permits, per, .. } = *limit.kind() else {
        return ((capacity / QUANTA_PER_CAPACITY).max(1), 0);
    };
    let accrued = u128::from(permits) * QUANTUM_DURATION.as_nanos() / per.as_nanos();
    // The other half of the burst stores the permits that accrue while a stream wakes up.
    let quantum = accrued.min(u128::from(capacity / 2)) as u64;
    (quantum.max(1), capacity / SMALL_CALLS_PER_BURST)
}
