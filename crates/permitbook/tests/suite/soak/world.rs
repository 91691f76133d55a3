//! The limits that a soak uses, and a separate tally of what each of them should show.

use std::fmt;
use std::future::poll_fn;
use std::num::NonZeroU16;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use fastrand::Rng;
use permitbook::{
    Acquire, CancelToken, Chain, Grant, Headroom, Keyed, Limit, Limiter, Order, Reason, Refusal,
    Tenant,
};

use crate::support::*;

/// The highest that a limit on slots is ever set, for the limiter and for each user.
const SLOTS: u64 = 8;
const USERS: usize = 4;
const MAX_VISITORS: usize = 500;
const MAX_WAITERS: usize = 4;

/// More than any soak spends, and never refilled, so that every permit can be accounted for.
const BUDGET: u64 = 1 << 50;

/// The fastest that the pace is ever set.
const PER_MILLI: u64 = 200;
const BURST: u64 = 100;

pub struct World {
    built: Instant,
    slots: Limiter,
    pace: Limiter,
    budget: Limiter,
    /// Changes kind while it is in use.
    shifting: Limiter,
    users: Keyed<u64>,
    /// Sees a new key on most requests.
    visitors: Keyed<String>,
    token: Mutex<CancelToken>,
    tally: Tally,
}

#[derive(Default)]
struct Tally {
    slots_out: AtomicU64,
    users_out: [AtomicU64; USERS],
    paced: AtomicU64,
    spent: AtomicU64,
    requests: AtomicU64,
    refusals: AtomicU64,
    /// One for each link of each granted request.
    grants: AtomicU64,
}

impl Tally {
    fn count<T>(&self, answer: Result<T, Refusal>, links: u64) -> Result<T, Refusal> {
        self.requests.fetch_add(1, SeqCst);
        match answer {
            Ok(_) => self.grants.fetch_add(links, SeqCst),
            Err(_) => self.refusals.fetch_add(1, SeqCst),
        };
        answer
    }
}

/// Counts permits as out for as long as it lives, which is less long than their lease.
struct Out<'a>(&'a AtomicU64, u64);

impl<'a> Out<'a> {
    fn new(gauge: &'a AtomicU64, permits: u64) -> Self {
        let out = gauge.fetch_add(permits, SeqCst) + permits;
        assert!(out <= SLOTS, "{out} are out");
        Self(gauge, permits)
    }
}

impl Drop for Out<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, SeqCst);
    }
}

struct Panicker;

impl Wake for Panicker {
    fn wake(self: Arc<Self>) {
        resume_unwind(Box::new("a waker panics"));
    }
}

impl World {
    pub fn new() -> Arc<Self> {
        let slots = Limiter::builder(Limit::concurrency(SLOTS)).queue(12, Order::NewestFirst);
        let visitors = Keyed::builder(Limit::at_most(4, ms(20))).max_keys(MAX_VISITORS);
        Arc::new(Self {
            built: Instant::now(),
            slots: slots.build().unwrap(),
            pace: Limiter::new(Limit::rate(PER_MILLI, MS, BURST)).unwrap(),
            budget: Limiter::new(Limit::fixed_window(BUDGET, SECOND).manual()).unwrap(),
            shifting: Limiter::new(Limit::at_most(100, MS)).unwrap(),
            users: Keyed::new(Limit::concurrency(SLOTS)).unwrap(),
            visitors: visitors.max_waiters(MAX_WAITERS).build().unwrap(),
            token: Mutex::default(),
            tally: Tally::default(),
        })
    }

    pub async fn one_operation(&self, rng: &mut Rng, may_block: bool) {
        let (permits, user) = (rng.u64(1..=3), rng.u64(..USERS as u64));
        let visitor = [rng.u64(..3), rng.u64(..)][rng.usize(..2)].to_string();
        let Self { tally, .. } = self;
        let user_out = || Out::new(&tally.users_out[user as usize], permits);
        // Asks in one of all the ways there are, and goes on only if that is granted.
        macro_rules! granted {
            ($links:expr, $try:expr, $wait:expr) => {{
                let answer = match rng.bool() {
                    true => $try,
                    false => self.wait($wait, rng, may_block).await,
                };
                let Ok(grant) = tally.count(answer, $links) else {
                    return;
                };
                grant
            }};
        }
        match rng.u8(..8) {
            0 => {
                let slots = &self.slots;
                let lease = granted!(1, slots.try_acquire(permits), slots.acquire(permits));
                hold(
                    (Out::new(&tally.slots_out, permits), lease.into_owned()),
                    rng,
                )
                .await;
            }
            1 => {
                let users = &self.users;
                let lease = granted!(
                    1,
                    users.try_acquire(&user, permits),
                    users.acquire(&user, permits)
                );
                hold((user_out(), lease), rng).await;
            }
            2 => {
                let _ = granted!(
                    1,
                    self.pace.try_acquire(permits),
                    self.pace.acquire(permits)
                );
                self.count_paced(permits);
            }
            3 => {
                let _ = granted!(
                    1,
                    self.budget.try_acquire(permits),
                    self.budget.acquire(permits)
                );
                self.budget.charge(user);
                tally.spent.fetch_add(permits + user, SeqCst);
            }
            4 => {
                let shifting = &self.shifting;
                let held = granted!(1, shifting.try_reserve(permits), shifting.reserve(permits));
                hold((), rng).await;
                held.settle(rng.u64(..6));
            }
            5 => {
                let (visitors, key) = (&self.visitors, visitor.as_str());
                let held = granted!(
                    1,
                    visitors.try_reserve(key, permits),
                    visitors.reserve(key, permits)
                );
                hold(held, rng).await;
            }
            6 => {
                let chain = || {
                    let chain = Chain::new()
                        .take(&self.slots, permits)
                        .reserve(&self.budget, 5);
                    chain
                        .take(self.users.key(&user), permits)
                        .take(&self.pace, 1)
                };
                let mut lease = granted!(4, chain().try_acquire(), chain().acquire());
                self.count_paced(1);
                let actual = rng.u64(..10);
                if actual != 5 {
                    lease.settle(&self.budget, actual).unwrap();
                }
                tally.spent.fetch_add(actual, SeqCst);
                hold(
                    (Out::new(&tally.slots_out, permits), user_out(), lease),
                    rng,
                )
                .await;
            }
            _ => {
                let chain = || {
                    let chain = Chain::new().take(self.users.key(&user), permits);
                    let chain = chain.take(self.visitors.key(visitor.as_str()), 1);
                    chain
                        .take(&self.shifting, 1)
                        .take(&self.budget, 1)
                        .take(&self.slots, 1)
                };
                let lease = granted!(5, chain().try_acquire(), chain().acquire());
                tally.spent.fetch_add(1, SeqCst);
                hold((Out::new(&tally.slots_out, 1), user_out(), lease), rng).await;
            }
        }
    }

    async fn wait<G: Grant>(
        &self,
        mut request: Acquire<'_, G>,
        rng: &mut Rng,
        may_block: bool,
    ) -> Result<G, Refusal> {
        if rng.u8(..4) == 0 {
            request = request.timeout(Duration::from_micros(rng.u64(..2000)));
        }
        if rng.u8(..4) == 0 {
            request = request.cancel_on(&*self.token.lock().unwrap());
        }
        if rng.u8(..4) == 0 {
            request = request.priority(rng.u8(..3));
        }
        if rng.u8(..4) == 0 {
            // Most tenants are never seen again, so a record that is kept shows as growing memory.
            let tenant = Tenant::new([rng.u64(..2), rng.u64(..)][rng.usize(..2)]);
            request = request.tenant(tenant.with_weight(NonZeroU16::new(rng.u16(1..4)).unwrap()));
        }
        match rng.u8(..8) {
            0..3 if may_block => request.wait(),
            3 => {
                let waker = Waker::from(Arc::new(Panicker));
                let first = Pin::new(&mut request).poll(&mut Context::from_waker(&waker));
                if let Poll::Ready(answer) = first {
                    return answer;
                }
                give_way().await;
                match rng.bool() {
                    true => request.await,
                    false => Err(Reason::Abandoned.into()),
                }
            }
            _ => request.await,
        }
    }

    fn count_paced(&self, permits: u64) {
        let paced = self.tally.paced.fetch_add(permits, SeqCst) + permits;
        let accrued = self.built.elapsed().as_micros() as u64 * PER_MILLI / 1000;
        assert!(paced <= BURST + accrued + 1, "the pace is passed");
    }

    pub fn change_something(&self, rng: &mut Rng) {
        let (user, pause) = (rng.u64(..USERS as u64), MS / 10 * rng.u32(..5));
        let max_slots = rng.u64(2..=SLOTS);
        let slots = if rng.bool() {
            Limit::concurrency(max_slots)
        } else {
            Limit::adaptive_between(1, max_slots)
        };
        let kind = rng.usize(..5);
        let timed = |size, span| timed_kinds(size, span)[kind].clone();
        match rng.u8(..16) {
            0 => self.slots.set_limit(slots).unwrap(),
            1 => self.users.set_limit(slots).unwrap(),
            2 => self.users.set_key_limit(&user, slots).unwrap(),
            3 => _ = self.users.remove_key_limit(&user),
            4 => self.users.pause_key_for(&user, pause).unwrap(),
            5 => [&self.slots, &self.pace, &self.budget][rng.usize(..3)].pause_for(pause),
            6 => {
                let (per_milli, burst) = (rng.u64(20..=PER_MILLI), rng.u64(2..=BURST));
                self.pace
                    .set_limit(Limit::rate(per_milli, MS, burst))
                    .unwrap();
            }
            7 => {
                let size = BUDGET + rng.u64(..1000);
                self.budget
                    .set_limit(Limit::fixed_window(size, SECOND).manual())
                    .unwrap();
            }
            8 => self.shifting.set_limit(timed(rng.u64(2..200), MS)).unwrap(),
            9 => self
                .visitors
                .set_limit(timed(rng.u64(2..20), ms(20)))
                .unwrap(),
            10 => {
                self.shifting.reset();
                self.users.reset(&user);
                self.visitors.reset(user.to_string().as_str());
            }
            11 => {
                assert!(self.visitors.len() <= MAX_VISITORS);
                let queued = self.visitors.stats_of(user.to_string().as_str()).queued;
                assert!(queued <= 3 * MAX_WAITERS as u64, "{queued} are queued");
            }
            12 => {
                let order = [Order::OldestFirst, Order::NewestFirst][rng.usize(..2)];
                self.slots.set_queue(rng.u64(..40), order);
                self.users.set_queue(rng.u64(..40), order);
            }
            13 => {
                let headroom = Headroom::new([0.0, 0.25][rng.usize(..2)], &slots).unwrap();
                self.users.set_headroom(headroom);
                [&self.slots, &self.pace, &self.shifting][rng.usize(..3)].set_headroom(headroom);
            }
            _ => std::mem::take(&mut *self.token.lock().unwrap()).cancel(),
        }
    }

    /// Call this when no worker is running.
    pub fn audit(&self) {
        let limiters = [&self.slots, &self.pace, &self.budget, &self.shifting];
        let mut stats = limiters.map(Limiter::stats).to_vec();
        stats.extend([self.users.stats(), self.visitors.stats()]);
        assert!(stats.iter().all(|stats| stats.queued == 0), "{stats:?}");
        let granted: u64 = stats.iter().map(|stats| stats.granted).sum();
        let refused: u64 = stats.iter().map(|stats| stats.refused).sum();
        assert_eq!(granted, self.tally.grants.load(SeqCst));
        assert_eq!(refused, self.tally.refusals.load(SeqCst));

        let spent = self.budget.quota().limit - available(&self.budget);
        assert_eq!(spent, self.tally.spent.load(SeqCst));
        for limiter in [&self.slots, &self.pace, &self.shifting] {
            eventually(|| available(limiter) == limiter.quota().limit);
        }
        for key in 0..USERS as u64 {
            assert_eq!(
                self.users.stats_of(&key).available,
                self.users.quota(&key).limit
            );
            let (visitors, key) = (&self.visitors, key.to_string());
            eventually(|| visitors.stats_of(&key).available == visitors.quota(&key).limit);
        }
        self.audit_room_for_waiters();
    }

    /// No place for a waiter was lost or made: exactly so many fit, on different keys.
    fn audit_room_for_waiters(&self) {
        let (visitors, tally) = (&self.visitors, &self.tally);
        let keys: Vec<_> = (0..=MAX_WAITERS).map(|n| format!("audit {n}")).collect();
        let mut held = Vec::new();
        for key in &keys {
            eventually(|| {
                let all = tally.count(visitors.try_reserve(key, visitors.quota(key).limit), 1);
                all.map(|all| held.push(all)).is_ok()
            });
        }
        let wait = |key| queue(visitors.acquire(key, 1));
        let waiters: Vec<_> = keys[..MAX_WAITERS].iter().map(wait).collect();
        let one_too_many = at_once(visitors.acquire(&keys[MAX_WAITERS], 1));
        assert_eq!(reason(tally.count(one_too_many, 1)), Reason::QueueFull);
        assert_eq!(visitors.stats().queued, MAX_WAITERS as u64);
        for _withdrawn in waiters {
            _ = tally.count::<()>(Err(Reason::Abandoned.into()), 1);
        }
    }
}

impl fmt::Display for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (requests, refusals) = (&self.tally.requests, &self.tally.refusals);
        let keys = self.visitors.len();
        write!(
            f,
            "{keys} keys; so far {refusals:?} of {requests:?} refused"
        )
    }
}

/// Keeps `held` while others run, and now and then drops it in a panic.
async fn hold<T>(held: T, rng: &mut Rng) {
    for _ in 0..rng.u8(..3) {
        give_way().await;
    }
    if rng.u8(..50) == 0 {
        let holder = move || {
            let _held = held;
            resume_unwind(Box::new("a holder panics"))
        };
        assert!(catch_unwind::<_, ()>(AssertUnwindSafe(holder)).is_err());
    }
}

async fn give_way() {
    let mut has_yielded = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
