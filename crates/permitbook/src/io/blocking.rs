//! `std::io` readers and writers, whose calls may block indefinitely.

use std::io::{self, Read, Write};
use std::time::Duration;

use super::Throttled;
use super::expiry::ReservationExpiry;
use super::throttle::{IoBudget, Throttle};
use crate::{Limiter, Refusal};

/// After a write that blocks for this long, the rest of the quantum is written in small calls, which
/// hold nothing. Otherwise the reservations of many slow writers could add up to the whole burst.
const SLOW_WRITE_DURATION: Duration = Duration::from_millis(5);

impl Throttle {
    #[inline]
    fn wait_until_charged(&mut self, limiter: &Limiter) -> Result<(), Refusal> {
        while self.uncharged_permits > 0 {
            let budget = match self.try_get_budget(limiter, self.uncharged_permits) {
                Some(budget) => budget,
                None => self.wait_for_quantum(limiter, self.uncharged_permits)?,
            };
            self.charge_pending(budget);
        }
        Ok(())
    }

    /// Waits for the next quantum, and keeps only the permits that one write needs. The write may
    /// block, and other streams need the rest meanwhile.
    fn wait_for_write_budget<'a>(
        &mut self,
        limiter: &'a Limiter,
        requested: u64,
    ) -> Result<IoBudget<'a>, Refusal> {
        let mut budget = self.wait_for_quantum(limiter, requested)?;
        // A small call needs no reservation, and so no expiry timer. But cancelling it while
        // another stream waits would assign this whole quantum to that stream.
        let can_cancel = budget.size <= self.small_call_size && limiter.stats().queued == 0;
        if let Some(reservation) = budget.reservation.take_if(|_| can_cancel) {
            reservation.cancel();
        } else if let Some(reservation) = &mut budget.reservation {
            reservation.shrink_to(budget.size);
        }
        Ok(budget)
    }
}

/// Reads first and then waits for the permits, so that it holds none while the source blocks.
impl<T: Read> Read for Throttled<T> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let throttle = &mut self.read_throttle;
        let size = throttle
            .wait_until_charged(&self.limiter)
            .and_then(|()| throttle.max_read_size(&self.limiter, buf.len() as u64))
            .map_err(io::Error::other)?;
        let bytes_read = self.inner.read(&mut buf[..size as usize])?;
        throttle.uncharged_permits = bytes_read as u64;
        // Returning a refusal here would lose the bytes. They stay uncharged, and the next call
        // requests their permits again before it reads.
        let _ = throttle.wait_until_charged(&self.limiter);
        Ok(bytes_read)
    }
}

impl<T: Write> Write for Throttled<T> {
    fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
        if buf.is_empty() {
            return self.inner.write(buf);
        }
        let throttle = &mut self.write_throttle;
        let requested = buf.len().min(self.max_write_size) as u64;
        let barging_size = if self.is_write_slow {
            requested.min(throttle.small_call_size)
        } else {
            requested
        };
        let mut budget = match throttle.try_get_budget(&self.limiter, barging_size) {
            Some(budget) => budget,
            None => {
                self.is_write_slow = false;
                throttle
                    .wait_for_write_budget(&self.limiter, requested)
                    .map_err(io::Error::other)?
            }
        };
        let size = budget.size as usize;
        let written = if budget.reservation.is_some() {
            let (result, duration) = self
                .write_expiry
                .get_or_insert_with(|| ReservationExpiry::new(&self.limiter))
                .run_with_expiry(&mut budget, || self.inner.write(&buf[..size]));
            self.is_write_slow = duration >= SLOW_WRITE_DURATION && throttle.small_call_size > 0;
            result?
        } else {
            self.inner.write(&buf[..size])?
        };
        throttle.charge(budget, written as u64);

        // Reserving more than `inner` accepts, as when it is another `Throttled`, would keep the
        // excess from other streams while it blocks.
        if written < size {
            let min_size = usize::try_from(throttle.small_call_size).unwrap_or(usize::MAX);
            self.max_write_size = written.max(min_size).max(1);
        } else if size == self.max_write_size {
            self.max_write_size = size + size.div_ceil(4);
        }
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
