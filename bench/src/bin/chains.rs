//! Several limits at once, beside the same limits asked one after another.

use std::borrow::Borrow;
use std::hash::BuildHasher;
use std::hint::black_box;

use governor::DefaultDirectRateLimiter;
use permitbook::{Chain, Keyed, Limit, Limiter, PreparedChain};
use permitbook_bench::Outcome::{Granted, Refused};
use permitbook_bench::subjects::{
    KeyedGovernor, RateConfig, Strings, Traffic, TryAcquire, TryAcquireKey, create_keyed_limiter,
    create_limiter, expect_ready, is_granted,
};
use permitbook_bench::{Bench, Candidate, Row, calls};
use tokio::sync::Semaphore;

const SLOTS: u32 = 1009;

fn main() {
    let mut bench = Bench::from_args(env!("CARGO_BIN_NAME"));
    three_links(&mut bench);
    prepared_chain(&mut bench);
    two_links(&mut bench);
    bench.finish();
}

/// An overall rate, a rate for each user, and a concurrency limit.
struct Links<R, K, C> {
    overall: R,
    per_user: K,
    slots: C,
}

type Ours = Links<Limiter, Keyed<String>, Limiter>;
type SequentialLimiters<S> = Links<DefaultDirectRateLimiter, KeyedGovernor<String, S>, Semaphore>;

impl Ours {
    #[inline]
    fn chain<'a>(&'a self, user: &'a String) -> Chain<'a, 'a> {
        Chain::new()
            .take(&self.overall, 1)
            .take(self.per_user.key(user), 1)
            .take(&self.slots, 1)
    }
}

/// Not all or nothing: a refusal by a later limit leaves the earlier ones charged.
impl<S: BuildHasher + Clone + Send + Sync + 'static> SequentialLimiters<S> {
    #[inline]
    fn try_take(&self, user: &String) -> bool {
        self.per_user.try_take(user, 1) && self.overall.try_take(1) && self.slots.try_take(1)
    }

    #[inline]
    fn acquire_ready(&self, user: &String) -> bool {
        expect_ready(async {
            self.per_user.until_key_ready(user).await;
            self.overall.until_ready().await;
            self.slots.acquire().await.is_ok()
        })
    }
}

/// Which link, if any, has nothing left.
#[derive(Clone, Copy, PartialEq)]
enum ExhaustedLink {
    Nothing,
    User,
    Slots,
}

impl ExhaustedLink {
    fn user_config(self) -> RateConfig {
        if self == Self::User {
            RateConfig::LOW_RATE
        } else {
            RateConfig::LARGE_BURST
        }
    }

    fn ours(self, acquire: impl Fn(&Ours, &String) -> bool + Sync + 'static) -> Candidate<'static> {
        let slots = create_limiter(Limit::concurrency(SLOTS.into()));
        self.build_candidate(
            create_limiter(RateConfig::HIGH_RATE.rate()),
            create_keyed_limiter(self.user_config().rate()),
            slots,
            acquire,
        )
    }

    fn build_sequential<S: BuildHasher + Clone + Send + Sync + 'static>(
        self,
        per_user: fn(RateConfig) -> KeyedGovernor<String, S>,
        acquire: impl Fn(&SequentialLimiters<S>, &String) -> bool + Sync + 'static,
    ) -> Candidate<'static> {
        let slots = Semaphore::new(SLOTS as usize);
        self.build_candidate(
            RateConfig::HIGH_RATE.governor(),
            per_user(self.user_config()),
            slots,
            acquire,
        )
    }

    fn build_candidate<R: Sync + 'static, K: TryAcquireKey<String>, C: TryAcquire + 'static>(
        self,
        overall: R,
        per_user: K,
        slots: C,
        acquire: impl Fn(&Links<R, K, C>, &String) -> bool + Sync + 'static,
    ) -> Candidate<'static> {
        let users = Strings::short(10_007);
        for number in 0..users.count() {
            per_user.consume_permits(
                users.key(number).borrow(),
                RateConfig::LOW_RATE.burst as u32,
            );
        }
        if self == Self::Slots {
            slots.consume_permits(SLOTS);
        }
        let outcome = if self == Self::Nothing {
            Granted
        } else {
            Refused
        };
        let links = Links {
            overall,
            per_user,
            slots,
        };
        calls(outcome, move |call| {
            acquire(&links, users.key(users.pick(call)).borrow())
        })
    }

    fn row(self, acquire: impl Fn(&Ours, &String) -> bool + Sync + 'static) -> Row<'static> {
        self.compare_with_peers(self.ours(acquire))
    }

    fn compare_with_peers(self, ours: Candidate<'static>) -> Row<'static> {
        Row::new(ours)
            .peer(
                "governor and tokio",
                self.build_sequential(RateConfig::keyed_governor, SequentialLimiters::try_take),
            )
            .peer(
                "the same with aHash",
                self.build_sequential(
                    RateConfig::keyed_governor_ahash,
                    SequentialLimiters::try_take,
                ),
            )
    }
}

fn compare_with_awaited_peers(ours: Candidate<'static>) -> Row<'static> {
    let exhausted = ExhaustedLink::Nothing;
    Row::new(ours)
        .peer(
            "governor and tokio",
            exhausted.build_sequential(
                RateConfig::keyed_governor,
                SequentialLimiters::acquire_ready,
            ),
        )
        .peer(
            "the same with aHash",
            exhausted.build_sequential(
                RateConfig::keyed_governor_ahash,
                SequentialLimiters::acquire_ready,
            ),
        )
}

fn three_links(bench: &mut Bench) {
    bench.section("A chain of a rate, one of 10,007 string keys and a concurrency limit");
    let acquire = |ours: &Ours, user: &String| is_granted(ours.chain(user).try_acquire());
    for (threads, target) in [(1, 1.0), (2, 1.5)] {
        bench.row("grant", threads, || {
            ExhaustedLink::Nothing.row(acquire).target(target)
        });
    }
    bench.on_1_and_2("refusal by the key", || ExhaustedLink::User.row(acquire));
    bench.on_1_and_2("refusal by concurrency", || {
        ExhaustedLink::Slots.row(acquire)
    });
    for (threads, target) in [(1, 1.0), (2, 1.5)] {
        bench.row("grant: await", threads, || {
            let ours = ExhaustedLink::Nothing.ours(|ours, user| {
                expect_ready(async { is_granted(ours.chain(user).acquire().await) })
            });
            compare_with_awaited_peers(ours).target(target)
        });
    }
    bench.on_1_and_2("grant: wait", || {
        ExhaustedLink::Nothing.row(|ours, user| is_granted(ours.chain(user).acquire().wait()))
    });
    bench.on_1_and_2("grant: owned lease", || {
        let owned = ExhaustedLink::Nothing.ours(|ours, user| {
            is_granted(
                ours.chain(user)
                    .try_acquire()
                    .map(|lease| black_box(lease.into_owned())),
            )
        });
        Row::new(owned).baseline("ours borrowed", ExhaustedLink::Nothing.ours(acquire))
    });
}

/// A candidate that calls `acquire` on a prepared chain of the same three limits as [`Ours`].
fn build_prepared(
    acquire: impl Fn(&PreparedChain<String>, &String) -> bool + Sync + 'static,
) -> Candidate<'static> {
    let exhausted = ExhaustedLink::Nothing;
    let overall = create_limiter(RateConfig::HIGH_RATE.rate());
    let per_user = create_keyed_limiter::<String>(exhausted.user_config().rate());
    let slots = create_limiter(Limit::concurrency(SLOTS.into()));
    let chain = PreparedChain::<String>::builder()
        .take(&overall)
        .take(&per_user)
        .take(&slots)
        .build()
        .expect("the chain is valid");
    exhausted.build_candidate(overall, per_user, slots, move |_, user| {
        acquire(&chain, user)
    })
}

fn prepared_chain(bench: &mut Bench) {
    bench.section("A prepared chain of the same three limits");
    for (threads, target) in [(1, 1.25), (2, 1.5)] {
        bench.row("grant", threads, || {
            let ours =
                build_prepared(|chain, user| is_granted(chain.try_acquire(&[user], &[1, 1, 1])));
            ExhaustedLink::Nothing
                .compare_with_peers(ours)
                .target(target)
        });
        bench.row("grant: await", threads, || {
            let ours = build_prepared(|chain, user| {
                expect_ready(async { is_granted(chain.acquire(&[user], &[1, 1, 1]).await) })
            });
            compare_with_awaited_peers(ours).target(target)
        });
    }
}

fn two_links(bench: &mut Bench) {
    bench.section("A chain of two token buckets");
    let create_bucket = |config: RateConfig| create_limiter(config.token_bucket());
    bench.on_1_and_2("grant", || {
        let ours = call_pair(create_bucket, |first, second| {
            is_granted(Chain::new().take(first, 1).take(second, 1).try_acquire())
        });
        Row::new(ours)
            .peer("governor", call_pair(RateConfig::governor, take_from_both))
            .peer("gardal", call_pair(RateConfig::gardal, take_from_both))
    });
    bench.on_1_and_2("take 1, reserve 3 and settle 1", || {
        let ours = call_pair(create_bucket, |first, second| {
            let lease = Chain::new().take(first, 1).reserve(second, 3).try_acquire();
            lease.is_ok_and(|mut lease| lease.settle(second, 1).is_ok())
        });
        let throttle_net = call_pair(RateConfig::throttle_net, |first, second| {
            (first.try_take(1) && second.try_take(3))
                .then(|| second.refund(2))
                .is_some()
        });
        let gardal = call_pair(RateConfig::gardal, |first, second| {
            (first.try_take(1) && second.try_take(3))
                .then(|| second.add_tokens(2))
                .is_some()
        });
        Row::new(ours)
            .peer("throttle-net", throttle_net)
            .peer("gardal", gardal)
            .target(1.5)
    });
}

/// A candidate that passes two limiters from `build` to `call`, which must be granted.
fn call_pair<S: Sync + 'static>(
    build: fn(RateConfig) -> S,
    call: impl Fn(&S, &S) -> bool + Sync + 'static,
) -> Candidate<'static> {
    let first = build(RateConfig::HIGH_RATE);
    let second = build(RateConfig::HIGH_RATE);
    calls(Granted, move |_| call(&first, &second))
}

#[inline]
fn take_from_both<S: TryAcquire>(first: &S, second: &S) -> bool {
    first.try_take(1) && second.try_take(1)
}
