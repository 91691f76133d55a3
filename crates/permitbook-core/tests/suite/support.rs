//! Helpers that build and query states, and algorithms whose results are constant.

use std::time::Duration;

use permitbook_core::{
    Algorithm, AnyAlgorithm, Limit, LimiterState, Nanos, PermitRequest, WaiterId, WaiterStatus,
};

pub const MS: Nanos = 1_000_000;
pub const SECOND: Nanos = 1000 * MS;

/// A state whose wakers are numbers.
pub type State = LimiterState<u32>;

pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub const fn nanos(count: u64) -> Duration {
    Duration::from_nanos(count)
}

/// Returns a state that has granted `used_permits` at 1 ms.
pub fn create_state(limit: &Limit, used_permits: u64) -> State {
    let mut state = State::new(limit).unwrap();
    state.at(MS).grant(PermitRequest::take(used_permits));
    state
}

/// Returns the wakers that are due, in order.
pub fn take_woken(state: &mut State) -> Vec<u32> {
    state.shared.take_woken().into_iter().collect()
}

pub fn list_timed_limits() -> [Limit; 6] {
    [
        Limit::token_bucket(9, 2, nanos(1003)),
        Limit::fixed_window(9, nanos(1003)),
        Limit::sliding_window(9, nanos(1003), 7),
        Limit::rate(7, nanos(1003), 9),
        Limit::at_most(9, nanos(1003)),
        Limit::at_most(150, nanos(1003)),
    ]
}

/// Returns a state whose `capacity` is used up until 1 s.
pub fn create_exhausted_window(capacity: u64) -> State {
    create_state(&Limit::fixed_window(capacity, millis(1000)), capacity)
}

pub fn get_statuses<const N: usize>(state: &mut State, ids: [WaiterId; N]) -> [WaiterStatus; N] {
    ids.map(|id| state.view().waiter_status(id))
}

/// Replaces the limit at the state's current time.
pub fn set_limit(state: &mut State, limit: &Limit) {
    let algorithm = AnyAlgorithm::new(limit).unwrap();
    state.set_algorithm(0, algorithm).unwrap();
}

/// Returns the retry time of a request for `permits`, or 0 if it fits now.
pub fn get_retry_delay(state: &mut State, permits: u64) -> Nanos {
    let refusal = state.view().check(permits).err();
    refusal.map_or(0, |refusal| refusal.retry_after_nanos().unwrap())
}

/// Defines an algorithm that always has 500 permits, with the given optional methods.
macro_rules! constant_algorithm {
    ($name:ident { $($optional_methods:item)* }) => {
        pub struct $name;

        impl Algorithm for $name {
            type State = ();

            fn capacity(&self) -> u64 { 500 }
            fn start(&self, _: Nanos) {}
            fn advance(&self, (): &mut (), _: Nanos) {}
            fn available(&self, (): &(), _: Nanos) -> u64 { 500 }
            fn charge(&self, (): &mut (), _: Nanos, _: u64) {}
            fn ready_at(&self, (): &(), _: u64) -> Option<Nanos> { Some(0) }
            $($optional_methods)*
        }
    };
}

constant_algorithm!(MinimalAlgorithm {});
constant_algorithm!(CacheableAlgorithm {
    fn steady_until(&self, (): &(), now: Nanos) -> Nanos { now + 6 * MS }
    fn leeway(&self) -> u64 { 8 }
    fn tolerated_delay(&self) -> Nanos { 9 }
});
constant_algorithm!(PermanentAlgorithm {
    fn fresh_at(&self, (): &()) -> Option<Nanos> { None }
});
