//! What a grant is: its owned forms, its bounds, and running work under it.

use std::error::Error;
use std::fmt::Debug;
use std::future::pending;

use permitbook::{
    Acquire, CancelToken, Chain, ChainLease, ConfigError, Keyed, Lease, Limit, Limiter,
    ManualClock, Reason, Refusal, Reservation,
};

use crate::support::*;

/// Compiling is the test.
const _: () = {
    const fn handle<T: Clone + Debug + Send + Sync + 'static>() {}
    const fn grant<T: Debug + Send + Sync + 'static>() {}
    const fn request<T: Future + Debug + Send + Unpin + 'static>() {}
    const fn error<T: Error + Send + Sync + 'static>() {}
    const fn plain<T: Copy + Eq>() {}

    handle::<Limit>();
    handle::<Limiter>();
    handle::<Keyed<String>>();
    handle::<CancelToken>();
    handle::<ManualClock>();
    grant::<Lease<'static>>();
    grant::<Reservation<'static>>();
    grant::<ChainLease<'static>>();
    request::<Acquire<'static>>();
    request::<Acquire<'static, Reservation<'static>>>();
    request::<Acquire<'static, ChainLease<'static>>>();
    error::<Refusal>();
    error::<ConfigError>();
    plain::<Reason>();
};

#[test]
fn clones_share_one_count() {
    let (limiter, _clock) = limiter(Limit::fixed_window(2, SECOND));
    take(&limiter.clone(), 2);
    assert_eq!(reason(limiter.try_acquire(1)), Reason::Exhausted);
}

#[test]
fn an_owned_lease_is_released_once_when_it_is_dropped() {
    let (limiter, _clock) = limiter(Limit::concurrency(3));
    let lease = limiter.try_acquire(2).unwrap().into_owned().into_owned();
    assert_eq!(available(&limiter), 1);
    drop(lease);
    assert_eq!(available(&limiter), 3);
}

#[test]
fn owned_leases_and_requests_work_after_every_handle_is_gone() {
    let (slots, clock) = limiter(Limit::concurrency(1));
    let window = limiter_on(&clock, Limit::fixed_window(1, SECOND).starting_with(0));
    let lease = slots.try_acquire(1).unwrap().into_owned();
    let chain = Chain::new().take(&slots, 1).take(&window, 1);
    let request = chain.acquire().into_owned();
    drop((slots, window));
    let waiter = queue(request);
    drop(lease);
    assert_eq!(grant_times(&clock, &mut [waiter]), [SECOND]);
}

#[test]
fn a_request_that_becomes_owned_keeps_its_place_its_timeout_and_its_token() {
    let (limiter, clock) = limiter(Limit::concurrency(1));
    let (lease, token) = (limiter.try_acquire(1).unwrap(), CancelToken::new());
    let mut requests = [
        limiter.acquire(1).timeout(SECOND),
        limiter.acquire(1).cancel_on(&token),
        limiter.acquire(1),
    ];
    requests.iter_mut().for_each(|request| drop(queue(request)));
    let mut later = queue(limiter.acquire(1));
    let [mut timed, mut cancelled, mut plain] = requests.map(|request| queue(request.into_owned()));
    clock.advance(SECOND);
    token.cancel();
    drop(lease);
    assert_eq!(timed.reason(), Some(Reason::TimedOut));
    assert_eq!(cancelled.reason(), Some(Reason::Abandoned));
    assert!(later.is_waiting() && plain.is_granted());
}

#[test]
fn run_holds_the_lease_for_just_as_long_as_the_work() {
    let (limiter, _clock) = limiter(Limit::concurrency(2));
    let during = at_once(limiter.acquire(2).run(async { available(&limiter) }));
    assert_eq!((during, available(&limiter)), (Ok(0), 2));
    let unfinished = queue(limiter.acquire(2).run(pending::<()>()));
    assert_eq!(available(&limiter), 0);
    drop(unfinished);
    assert_eq!(available(&limiter), 2);
}

#[test]
fn run_does_not_start_work_that_is_refused() {
    let (limiter, _clock) = limiter(Limit::concurrency(1));
    let answer = at_once(limiter.acquire(2).run(async { unreachable!() }));
    assert_eq!(reason::<()>(answer), Reason::TooLarge);
}

#[tokio::test]
async fn requests_and_grants_can_be_held_across_awaits_in_spawned_tasks() {
    let limiter = Limiter::new(Limit::concurrency(3)).unwrap();
    let users = Keyed::<String>::new(Limit::concurrency(2)).unwrap();
    let task = tokio::spawn(async move {
        let _lease = limiter.acquire(1).await?;
        let _reservation = users.reserve("ann", 1).await?;
        let chain = Chain::new().take(&limiter, 1).take(users.key("ann"), 1);
        let _chain = chain.acquire().await?;
        limiter.acquire(1).run(async { available(&limiter) }).await
    });
    assert_eq!(task.await.unwrap(), Ok(0));
}

#[test]
fn a_refusal_says_why_where_and_when() {
    let (limiter, _clock) = emptied(Limit::fixed_window(1, SECOND));
    let refusal = refusal(Chain::new().take(&limiter, 1).try_acquire());
    let text = "not enough permits are free (link 0); requested 1, capacity 1; retry after 1s";
    assert_eq!(refusal.to_string(), text);
}
