//! The store contract: each case runs on the local store and on Redis.

mod differential;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use permitbook::{Limit, ManualClock, Order, Quota, Reason, Refusal, Tenant};
use permitbook_policy::store::{
    Answer, Claim, Counter, Decision, Grant, LimitChoice, Operation, PerRule, Store, Target,
};
use permitbook_policy::{KeyId, LocalStore};
use permitbook_redis::RedisStore;
use tokio::task::JoinHandle;

use crate::support::*;

struct Subject {
    store: Arc<dyn Store>,
    clock: ManualClock,
}

impl Subject {
    fn local(counters: &[Counter]) -> Self {
        Self::local_on(ManualClock::new(), counters)
    }

    fn local_on(clock: ManualClock, counters: &[Counter]) -> Self {
        let store = LocalStore::new().with_clock(clock.clone());
        let store = store.with_counters(counters).unwrap();
        Self { store, clock }
    }

    fn redis(counters: &[Counter]) -> Self {
        let TestFixture { redis, clock, .. } = TestFixture::new();
        let store = RedisStore::new(&redis, "api").lease_life(HOUR * 24);
        let store = store.with_counters(counters).unwrap();
        Self { store, clock }
    }

    fn reconfigure(&mut self, counters: &[Counter]) {
        self.store = self.store.with_counters(counters).unwrap();
    }

    fn request(&self, claims: &[Claim]) -> BoxFuture<'static, Decision> {
        let mut quotas = PerRule::new();
        match self.store.acquire(claims, Some(&mut quotas)) {
            Answer::Ready(result) => Box::pin(std::future::ready(Decision { result, quotas })),
            Answer::Pending(decision) => decision,
        }
    }

    async fn acquire(&self, claim: Claim) -> Result<Grant, Refusal> {
        self.request(&[claim]).await.result
    }

    /// Starts a request, and returns once it has changed the queue of the counter at `counter`.
    async fn spawn_waiter(&self, counter: usize, claims: &[Claim]) -> JoinHandle<Decision> {
        let queued = self.count_queued(counter);
        let waiter = tokio::spawn(self.request(claims));
        wait_until("the request waits", async || {
            self.count_queued(counter) != queued
        })
        .await;
        waiter
    }

    fn count_queued(&self, counter: usize) -> u64 {
        self.store.get_stats(counter).queued
    }

    async fn apply(&self, operation: Operation) -> Quota {
        self.store
            .apply(&create_target(0, "k"), operation)
            .await
            .unwrap()
    }

    async fn get_remaining(&self) -> u64 {
        self.apply(Operation::Inspect).await.remaining
    }
}

fn create_counter(name: &str, limit: &str) -> Counter {
    let mut counter = Counter::new(name, limit.parse().unwrap());
    counter.queue_limit = u64::MAX;
    counter
}

fn create_target(counter: usize, key: &str) -> Target {
    Target::new(counter, KeyId::of(key))
}

fn take(cost: u64) -> Claim {
    Claim::new(create_target(0, "k"), cost)
}

fn reserve(cost: u64) -> Claim {
    let mut claim = take(cost);
    claim.reserves = true;
    claim
}

fn with_timeout(mut claim: Claim, timeout: Duration) -> Claim {
    claim.timeout = timeout;
    claim
}

fn wait_for(cost: u64) -> Claim {
    with_timeout(take(cost), Duration::MAX)
}

fn on_counter(counter: usize, mut claim: Claim) -> Claim {
    claim.target.counter = counter;
    claim
}

fn under(limit: LimitChoice, mut claim: Claim) -> Claim {
    claim.target.limit = limit;
    claim
}

fn at_priority(priority: u8, mut claim: Claim) -> Claim {
    claim.priority = priority;
    claim
}

fn for_tenant(name: &str, mut claim: Claim) -> Claim {
    claim.tenant = Tenant::new(name);
    claim
}

/// Queues `claims` behind a lease of the only permit, and asserts the order of their grants.
async fn assert_served_in_order(subject: &Subject, claims: &[Claim], expected: &[usize]) {
    let mut lease = subject.acquire(take(1)).await.unwrap();
    let mut waiters = Vec::new();
    for claim in claims.chunks(1) {
        waiters.push(Some(subject.spawn_waiter(0, claim).await));
    }
    // A call that offers an earlier head may still be in flight. This one is answered after it.
    subject.get_remaining().await;
    for &index in expected {
        drop(lease);
        lease = join(waiters[index].take().unwrap()).await.unwrap();
    }
}

async fn join(waiter: JoinHandle<Decision>) -> Result<Grant, Refusal> {
    let decision = tokio::time::timeout(TEST_TIMEOUT, waiter).await;
    decision.expect("the waiter gets an answer").unwrap().result
}

macro_rules! on_both_stores {
    ($(async fn $name:ident($start:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            async fn run($start: fn(&[Counter]) -> Subject) $body

            #[tokio::test]
            async fn local() {
                run(Subject::local).await;
            }

            #[tokio::test]
            async fn redis() {
                run(Subject::redis).await;
            }
        }
    )*};
}

on_both_stores! {
    async fn claims_are_taken_together_or_not_at_all(start) {
        let subject = start(&[create_counter("a", "10/min"), create_counter("b", "1/h")]);
        let claims = [take(4), on_counter(1, take(1))];
        assert!(subject.request(&claims).await.result.is_ok());
        let Decision { result, quotas } = subject.request(&claims).await;
        let refusal = result.unwrap_err();
        assert_eq!((refusal.reason(), refusal.link(), refusal.retry_after()), (Reason::Exhausted, Some(1), Some(HOUR)));
        assert_eq!(quotas.iter().map(|quota| quota.remaining).collect::<Vec<_>>(), [6, 0]);
    }

    async fn estimates_that_settle_low_leave_the_quota_to_others(start) {
        let subject = start(&[create_counter("tokens", "90k/min")]);
        for _ in 0..50 {
            subject.acquire(reserve(4000)).await.unwrap().settle(0, 9);
        }
        assert_eq!(subject.get_remaining().await, 90_000 - 450);
    }

    async fn a_dropped_reservation_is_charged_its_estimate_when_it_is_dropped(start) {
        let subject = start(&[create_counter("tokens", "10/min")]);
        let grant = subject.acquire(reserve(10)).await.unwrap();
        subject.clock.advance(secs(90));
        drop(grant);
        assert_eq!(get_refusal(subject.acquire(take(1)).await), (Reason::Exhausted, Some(secs(60))));
    }

    async fn waiters_are_served_in_order_and_a_cancelled_one_takes_nothing(start) {
        let subject = start(&[create_counter("a", "2/10s")]);
        subject.acquire(take(2)).await.unwrap();
        let cancelled = subject.spawn_waiter(0, &[wait_for(2)]).await;
        let first = subject.spawn_waiter(0, &[wait_for(1)]).await;
        let second = subject.spawn_waiter(0, &[wait_for(2)]).await;
        cancelled.abort();
        assert!(cancelled.await.is_err());
        subject.clock.advance(secs(10));
        assert!(join(first).await.is_ok());
        assert_eq!((subject.get_remaining().await, subject.count_queued(0)), (0, 2));
        subject.clock.advance(secs(10));
        assert!(join(second).await.is_ok());
    }

    async fn a_full_queue_refuses_or_evicts(start) {
        for order in [Order::OldestFirst, Order::NewestFirst] {
            let mut counter = create_counter("a", "2 at a time");
            (counter.queue_limit, counter.order) = (2, order);
            let subject = start(&[counter]);
            let _lease = subject.acquire(take(2)).await.unwrap();
            let older = subject.spawn_waiter(0, &[wait_for(1)]).await;
            let newer = tokio::spawn(subject.request(&[wait_for(2)]));
            match order {
                Order::OldestFirst => assert_eq!(get_reason(join(newer).await), Reason::QueueFull),
                Order::NewestFirst => assert_eq!(get_reason(join(older).await), Reason::Evicted),
            }
        }
    }

    async fn priorities_go_first_and_tenants_take_turns(start) {
        let subject = start(&[create_counter("a", "1 at a time")]);
        let claims = [(0, "a"), (0, "a"), (0, "a"), (0, "b"), (0, "b"), (1, "a"), (2, "a")]
            .map(|(priority, tenant)| at_priority(priority, for_tenant(tenant, wait_for(1))));
        assert_served_in_order(&subject, &claims, &[6, 5, 0, 3, 1, 4, 2]).await;
    }

    async fn an_incoming_claim_passes_only_lower_priorities(start) {
        let subject = start(&[create_counter("a", "4/h")]);
        subject.acquire(take(1)).await.unwrap();
        let _large = subject.spawn_waiter(0, &[at_priority(1, wait_for(4))]).await;
        for (priority, expected) in [(0, (false, 0)), (1, (false, 0)), (2, (true, 2))] {
            let Decision { result, quotas } = subject.request(&[at_priority(priority, take(1))]).await;
            assert_eq!((result.is_ok(), quotas[0].remaining), expected);
        }
    }

    async fn a_full_queue_evicts_for_a_higher_priority_or_a_smaller_tenant(start) {
        for incoming in [at_priority(1, wait_for(1)), for_tenant("quiet", wait_for(1))] {
            let mut counter = create_counter("a", "1 at a time");
            counter.queue_limit = 2;
            let subject = start(&[counter]);
            let _lease = subject.acquire(take(1)).await.unwrap();
            let noisy = [for_tenant("noisy", wait_for(1))];
            let _older = subject.spawn_waiter(0, &noisy).await;
            let newer = subject.spawn_waiter(0, &noisy).await;
            assert_eq!(get_reason(subject.request(&noisy).await.result), Reason::QueueFull);
            let _admitted = tokio::spawn(subject.request(&[incoming]));
            assert_eq!(get_reason(join(newer).await), Reason::Evicted);
        }
    }

    async fn priority_0_leaves_the_headroom(start) {
        let mut counter = create_counter("a", "10/10s");
        counter.headroom = 0.3;
        let mut subject = start(&[counter]);
        assert_eq!(subject.apply(Operation::Inspect).await, Quota { limit: 10, remaining: 7, more_in: None });
        assert_eq!(subject.acquire(take(8)).await.unwrap_err().capacity(), Some(7));
        subject.acquire(take(7)).await.unwrap();
        for cost in [0, 1] {
            assert_eq!(get_refusal(subject.acquire(take(cost)).await), (Reason::Exhausted, Some(secs(10))));
        }
        let batch = subject.spawn_waiter(0, &[wait_for(7)]).await;
        subject.acquire(at_priority(1, take(3))).await.unwrap();
        let next_batch = subject.spawn_waiter(0, &[wait_for(1)]).await;
        subject.clock.advance(secs(10));
        assert!(join(batch).await.is_ok());
        subject.acquire(at_priority(1, take(2))).await.unwrap();
        assert_eq!(subject.count_queued(0), 1);
        subject.reconfigure(&[create_counter("a", "10/10s")]);
        assert!(join(next_batch).await.is_ok());
    }

    async fn a_claim_that_may_not_wait_refuses_beside_one_that_may(start) {
        let subject = start(&[create_counter("a", "1/h"), create_counter("b", "1/min")]);
        let claims = [wait_for(1), on_counter(1, take(1))];
        assert!(subject.request(&claims).await.result.is_ok());
        let refusal = subject.request(&claims).await.result.unwrap_err();
        assert_eq!((refusal.reason(), refusal.link()), (Reason::Exhausted, Some(1)));
    }

    async fn a_request_that_waits_for_its_key_holds_nothing_of_an_overall_limit(start) {
        let mut overall = create_counter("site", "1 at a time");
        overall.is_keyed = false;
        let subject = start(&[overall, create_counter("user", "1/10s")]);
        let create_claims = |user| {
            [Target::new(0, KeyId::OVERALL), create_target(1, user)].map(|target| with_timeout(Claim::new(target, 1), HOUR))
        };
        drop(subject.request(&create_claims("ann")).await.result.unwrap());
        let waiter = subject.spawn_waiter(1, &create_claims("ann")).await;
        let other = subject.request(&create_claims("bob")).await.result.unwrap();
        subject.clock.advance(secs(10));
        wait_until("it waits for the site", async || subject.count_queued(0) == 1).await;
        drop(other);
        assert!(join(waiter).await.is_ok());
    }

    async fn a_pause_holds_waiters_until_it_is_resumed(start) {
        let subject = start(&[create_counter("a", "5/s")]);
        assert_eq!(subject.apply(Operation::Pause(HOUR)).await.more_in, Some(HOUR));
        assert_eq!(get_refusal(subject.acquire(take(1)).await), (Reason::Paused, Some(HOUR)));
        let waiter = subject.spawn_waiter(0, &[wait_for(1)]).await;
        subject.apply(Operation::Resume).await;
        assert!(join(waiter).await.is_ok());
    }

    async fn a_key_has_one_count_whatever_its_tier(start) {
        let mut counter = create_counter("plan", "10/day");
        counter.tiers.push(("pro".into(), "20/day".parse().unwrap()));
        let subject = start(&[counter]);
        subject.acquire(take(10)).await.unwrap();
        let pro = |cost| under(LimitChoice::Tier(0), take(cost));
        assert_eq!(get_reason(subject.acquire(pro(11)).await), Reason::Exhausted);
        subject.acquire(pro(10)).await.unwrap();

        let custom = |limit: &str, cost| under(LimitChoice::Custom(Arc::new(limit.parse().unwrap())), take(cost));
        assert_eq!(get_reason(subject.acquire(custom("25/calendar month", 6)).await), Reason::Exhausted);
        subject.acquire(custom("25/calendar month", 5)).await.unwrap();
        assert_eq!(get_reason(subject.acquire(custom("5 at a time", 1)).await), Reason::InvalidTier);
    }

    async fn an_override_takes_precedence_over_a_tier(start) {
        let mut counter = create_counter("plan", "10/day");
        counter.tiers.push(("pro".into(), "20/day".parse().unwrap()));
        let subject = start(&[counter]);
        subject.apply(Operation::Override(Some(Limit::per_day(2)))).await;
        let pro = |cost| under(LimitChoice::Tier(0), take(cost));
        assert_eq!(get_reason(subject.acquire(pro(3)).await), Reason::TooLarge);
        subject.acquire(pro(2)).await.unwrap();
        assert_eq!(subject.apply(Operation::Override(None)).await.remaining, 8);
    }

    async fn a_calendar_window_ends_at_midnight_in_its_zone(start) {
        // The clock starts at the Unix epoch, which is 09:00 in Tokyo.
        let subject = start(&[create_counter("a", "3/calendar day in Asia/Tokyo")]);
        assert_eq!(subject.apply(Operation::Charge(50)).await.more_in, Some(HOUR * 15));
        subject.clock.advance(HOUR * 15 - secs(1));
        let waiter = subject.spawn_waiter(0, &[wait_for(3)]).await;
        subject.clock.advance(secs(1));
        assert!(join(waiter).await.is_ok());
        assert_eq!(get_refusal(subject.acquire(take(1)).await), (Reason::Exhausted, Some(HOUR * 24)));
    }

    async fn lockouts_double_until_a_reset_or_a_quiet_period(start) {
        let subject = start(&[create_counter("login", "5/min, lockout 15min, doubling to 1h")]);
        let exhaust = async || {
            subject.acquire(take(5)).await.unwrap();
            get_refusal(subject.acquire(take(1)).await).1.unwrap()
        };
        for (minutes, quiet_for) in [(15, secs(0)), (30, HOUR - secs(1)), (60, secs(0)), (60, HOUR), (15, secs(0))] {
            assert_eq!(exhaust().await, secs(60 * minutes));
            subject.clock.advance(secs(60 * minutes) + quiet_for);
        }
        assert_eq!(exhaust().await, secs(1800));
        subject.apply(Operation::Reset).await;
        assert_eq!(exhaust().await, secs(900));
    }

    async fn concurrent_reservations_never_exceed_the_limit_and_start_no_lockout(start) {
        let subject = start(&[create_counter("login", "5/15min, lockout 1h")]);
        let results = futures_util::future::join_all((0..50).map(|_| subject.acquire(reserve(1)))).await;
        let grants: Vec<_> = results.into_iter().flatten().collect();
        assert_eq!(grants.len(), 5);
        grants.into_iter().for_each(|mut grant| grant.settle(0, 0));
        assert_eq!(subject.get_remaining().await, 5);
    }

    async fn a_change_of_limit_keeps_usage_and_waiters_and_a_rollback_restores_usage(start) {
        let mut subject = start(&[create_counter("a", "100/day")]);
        subject.acquire(take(80)).await.unwrap();
        let waiter = subject.spawn_waiter(0, &[wait_for(30)]).await;
        subject.reconfigure(&[create_counter("a", "120/day")]);
        assert!(join(waiter).await.is_ok());
        assert_eq!(subject.get_remaining().await, 10);

        subject.reconfigure(&[create_counter("a", "7/s")]);
        subject.clock.advance(secs(120));
        assert_eq!(subject.get_remaining().await, 7);
        subject.reconfigure(&[create_counter("a", "120/day")]);
        assert_eq!(subject.get_remaining().await, 10);
    }

    async fn removing_a_counter_ends_its_waiters_and_restoring_it_restores_its_usage(start) {
        let counters = [create_counter("a", "2/h"), create_counter("b", "2/h")];
        let mut subject = start(&counters);
        subject.acquire(take(1)).await.unwrap();
        let waiter = subject.spawn_waiter(0, &[wait_for(2)]).await;
        subject.reconfigure(&counters[1..]);
        assert_eq!(get_reason(join(waiter).await), Reason::Closed);
        subject.reconfigure(&counters);
        wait_until("the waiter has left", async || subject.get_remaining().await == 1).await;
    }

    async fn closing_ends_waiters_and_later_requests_and_keeps_grants(start) {
        let counters = [create_counter("a", "3/h")];
        let mut subject = start(&counters);
        let mut grant = subject.acquire(reserve(3)).await.unwrap();
        let waiter = subject.spawn_waiter(0, &[wait_for(1)]).await;
        let earlier_store = subject.store.clone();
        subject.reconfigure(&counters);
        earlier_store.close();
        assert_eq!(get_reason(join(waiter).await), Reason::Closed);
        grant.settle(0, 1);
        assert_eq!(get_reason(subject.acquire(take(1)).await), Reason::Closed);
    }
}
