//! This release beside processes of release 0.1.0, which are played by that release's script.

use permitbook::{Clock, Limit, Reason};
use permitbook_policy::KeyId;
use permitbook_policy::store::{Counter, LimitChoice, Operation, Store, Target};
use permitbook_redis::{Redis, RedisStore};
use permitbook_test_servers::Server;

use crate::support::*;

/// Never edit it: it is what the processes of that release run.
const OLD_SCRIPT: &str = include_str!("../fixtures/script-0.1.0.lua");
/// The hash tag of the key `alice`, and that of [`KeyId::OVERALL`].
const ALICE: &str = "permitbook:{2bd806c97f0e00af1a1fc3328fa763a9}";
const OVERALL: &str = "permitbook:{5ac6a5945f16500911219129984ba8b3}";

/// A limit as that script takes it: kind, size, refill and period.
type OldLimit = (u8, f64, f64, f64);

const fn per_hour(size: f64) -> OldLimit {
    (5, size, 100.0, 3600e6)
}

const fn concurrency(size: f64) -> OldLimit {
    (6, size, 0.0, 15e6)
}

struct Deployment {
    server: Server,
    fixture: TestFixture,
}

impl Deployment {
    fn start() -> Self {
        let server = Server::start();
        let fixture = TestFixture::at(Redis::server(server.url()));
        fixture.clock.advance(secs(1000));
        Self { server, fixture }
    }

    /// Takes `permits` as the old release does. Returns what is left if they are granted.
    fn take_as_old(
        &self,
        key: &str,
        (kind, size, refill, period): OldLimit,
        permits: f64,
    ) -> Option<f64> {
        let encode = |numbers: &[f64]| -> Vec<u8> {
            numbers
                .iter()
                .flat_map(|number| number.to_le_bytes())
                .collect()
        };
        let lease_id = fastrand::u128(..).to_le_bytes();
        let argument = [
            &encode(&[self.fixture.clock.now().as_micros() as f64, 3600e6])[..],
            &[1, 0, kind],
            &encode(&[size, refill, period]),
            &[1, 1, 0, 1, 0, 16],
            &lease_id,
            &[1, 0, 1, 0],
            &encode(&[permits, 0.0]),
        ];
        let mut command = redis::cmd("EVAL");
        command
            .arg(OLD_SCRIPT)
            .arg(1)
            .arg(key)
            .arg(argument.concat());
        let answer: Vec<u8> = command.query(&mut self.server.connect().unwrap()).unwrap();
        assert!(answer[2] <= 1, "the old release cannot read {key}");
        (answer[0] == 1).then(|| f64::from_le_bytes(answer[3..11].try_into().unwrap()))
    }
}

#[tokio::test]
async fn both_releases_share_one_count_and_a_reservation_is_charged_when_it_is_settled() {
    let deployment = Deployment::start();
    let (key, limit) = (format!("{ALICE}:t:limit"), per_hour(10.0));
    let limiter = deployment.fixture.limiter(Limit::per_hour(10));
    assert_eq!(deployment.take_as_old(&key, limit, 2.0), Some(8.0));
    drop(limiter.try_acquire("alice", 1).await.unwrap());
    let reservation = limiter.try_reserve("alice", 5).await.unwrap();
    let waiter = spawn_waiter(&limiter, limiter.acquire("alice", 4)).await;

    // The old release sees neither the reservation nor the waiter.
    assert_eq!(deployment.take_as_old(&key, limit, 1.0), Some(6.0));
    reservation.settle(2).await.unwrap();
    assert!(join_waiter(waiter).await.is_ok());
    assert_eq!(get_remaining(&limiter, "alice").await, 0);
    assert_eq!(deployment.take_as_old(&key, limit, 1.0), None);
}

#[tokio::test]
async fn the_old_release_reads_a_key_that_has_several_limits() {
    let deployment = Deployment::start();
    let key = format!("{ALICE}:t:limit");
    assert_eq!(deployment.take_as_old(&key, per_hour(10.0), 2.0), Some(8.0));
    let limiter = deployment.fixture.limiter(Limit::per_minute(5));
    drop(limiter.try_acquire("alice", 3).await.unwrap());
    assert_eq!(deployment.take_as_old(&key, per_hour(10.0), 1.0), Some(4.0));
}

#[tokio::test]
async fn both_releases_count_each_others_leases() {
    let deployment = Deployment::start();
    let (key, limit) = (format!("{ALICE}:c:limit"), concurrency(3.0));
    let limiter = deployment.fixture.limiter(Limit::concurrency(3));
    let _lease = limiter.try_acquire("alice", 1).await.unwrap();
    assert_eq!(deployment.take_as_old(&key, limit, 1.0), Some(1.0));
    let _waiter = spawn_waiter(&limiter, limiter.acquire("alice", 3)).await;
    assert_eq!(
        get_reason(limiter.try_acquire("alice", 2).await),
        Reason::Exhausted
    );
    assert_eq!(deployment.take_as_old(&key, limit, 1.0), Some(0.0));
    assert_eq!(deployment.take_as_old(&key, limit, 1.0), None);
}

#[tokio::test]
async fn the_usage_and_the_live_leases_of_a_tiers_own_key_are_counted() {
    for (class, old_limit, limits, after_expiry) in [
        ('t', per_hour(20.0), ["10/h", "20/h"], 5),
        ('c', concurrency(20.0), ["10 at a time", "20 at a time"], 20),
    ] {
        let deployment = Deployment::start();
        let tier_key = format!("{OVERALL}:{class}:api/plan/pro");
        assert_eq!(
            deployment.take_as_old(&tier_key, old_limit, 15.0),
            Some(5.0)
        );

        let mut counter = Counter::new("plan", limits[0].parse().unwrap());
        counter
            .tiers
            .push(("pro".into(), limits[1].parse().unwrap()));
        let store = RedisStore::new(&deployment.fixture.redis, "api")
            .with_counters(&[counter])
            .unwrap();
        let mut target = Target::new(0, KeyId::OVERALL);
        target.limit = LimitChoice::Tier(0);
        let apply = async |operation| store.apply(&target, operation).await.unwrap().remaining;
        for _ in 0..2 {
            assert_eq!(apply(Operation::Inspect).await, 5);
        }
        deployment.fixture.clock.advance(secs(15));
        assert_eq!(apply(Operation::Inspect).await, after_expiry);
        assert_eq!(apply(Operation::Reset).await, 20);
    }
}
