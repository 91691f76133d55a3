//! What admits requests to the simulated service.

use permitbook_core::{AdaptiveController, Limit, LimitKind, Nanos, Outcome};

/// A limiter under test. Requests are identified by small integers, which are reused.
pub trait Gate {
    /// Returns false if the request is refused. Otherwise the gate adds it to `admitted`, now or
    /// in a later call.
    fn offer(&mut self, now: Nanos, id: usize, admitted: &mut Vec<usize>) -> bool;

    /// Ends a request that was admitted.
    fn finish(&mut self, now: Nanos, id: usize, outcome: Outcome, admitted: &mut Vec<usize>);

    /// The current concurrency limit.
    fn limit(&self) -> u64;
}

/// Creates the gate of the client with the given index.
pub type GateFactory<'a> = &'a dyn Fn(usize) -> Box<dyn Gate>;

/// A constant limit.
pub struct Fixed {
    limit: u64,
    in_use: u64,
}

impl Fixed {
    /// Creates a gate that admits `limit` requests at a time.
    pub fn create(limit: u64) -> Box<dyn Gate> {
        Box::new(Self { limit, in_use: 0 })
    }
}

impl Gate for Fixed {
    fn offer(&mut self, _: Nanos, id: usize, admitted: &mut Vec<usize>) -> bool {
        let fits = self.in_use < self.limit;
        self.in_use += u64::from(fits);
        admitted.extend(fits.then_some(id));
        fits
    }

    fn finish(&mut self, _: Nanos, _: usize, _: Outcome, _: &mut Vec<usize>) {
        self.in_use -= 1;
    }

    fn limit(&self) -> u64 {
        self.limit
    }
}

/// Creates permitbook's `adaptive`. Each client's wall clock is 2 ms ahead of the previous one's.
pub fn create_adaptive(client: usize) -> Box<dyn Gate> {
    let LimitKind::Adaptive { min, max } = *Limit::adaptive().kind() else {
        unreachable!("`Limit::adaptive` has the kind `Adaptive`");
    };
    let unix_origin = 1_800_000_000_000_000_000 + 2_000_000 * client as u64;
    Box::new(AdaptiveController::new(min, max, unix_origin))
}

impl Gate for AdaptiveController {
    fn offer(&mut self, now: Nanos, id: usize, admitted: &mut Vec<usize>) -> bool {
        let fits = self.in_use() < self.limit();
        if fits {
            self.record_grant(now, 1);
            admitted.push(id);
        }
        fits
    }

    fn finish(&mut self, now: Nanos, _: usize, outcome: Outcome, _: &mut Vec<usize>) {
        self.record_release(now, 1, outcome);
    }

    fn limit(&self) -> u64 {
        self.limit()
    }
}
