//! Local rules beside rules in another store, which the test answers by hand.

use std::assert_matches;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use permitbook::{ConfigError, Quota, Reason, Refusal};
use permitbook_http::store::{
    Answer, Claim, Counter, CounterStats, Decision, Grant, Held, Operation, PerRule, Store,
    StoreError, StoreFuture, Target,
};
use permitbook_http::{ClientLimitLayer, Rule, ServerLimitLayer, Settlement};
use tokio::sync::oneshot;

use crate::client::{API, Client, per_host};
use crate::support::*;

#[derive(Clone, Default)]
pub struct Remote {
    asked: Arc<Mutex<VecDeque<oneshot::Sender<Decision>>>>,
    told: Arc<Mutex<Vec<String>>>,
}

impl Remote {
    pub fn answer(&self, result: Result<(), Reason>) {
        let result = result.map(|()| Grant::holding(self.clone()));
        let quota = Quota {
            limit: 9,
            remaining: 4,
            more_in: None,
        };
        let decision = Decision {
            result: result.map_err(Refusal::from),
            quotas: [quota].into(),
        };
        let asker = self.asked.lock().unwrap().pop_front().unwrap();
        asker.send(decision).unwrap();
    }

    fn told(&self) -> Vec<String> {
        self.told.lock().unwrap().clone()
    }
}

impl Store for Remote {
    fn with_counters(&self, counters: &[Counter]) -> Result<Arc<dyn Store>, ConfigError> {
        match counters.len() {
            0 | 1 => Ok(Arc::new(self.clone())),
            _ => Err(ConfigError::new("rules", "this store keeps one counter")),
        }
    }

    fn acquire(&self, claims: &[Claim], _: Option<&mut PerRule<Quota>>) -> Answer {
        assert_matches!(
            claims,
            [Claim {
                target: Target { counter: 0, .. },
                ..
            }]
        );
        if self.told().contains(&"close".to_owned()) {
            return Answer::Ready(Err(Reason::Closed.into()));
        }
        let (sender, receiver) = oneshot::channel();
        self.asked.lock().unwrap().push_back(sender);
        Answer::Pending(Box::pin(async { receiver.await.unwrap() }))
    }

    fn apply(
        &self,
        target: &Target,
        operation: Operation,
    ) -> StoreFuture<Result<Quota, StoreError>> {
        let message = format!("{operation:?} on {}", target.counter);
        self.told.lock().unwrap().push(message);
        Box::pin(async { Err(StoreError::new("the store is down")) })
    }

    fn get_stats(&self, _: usize) -> CounterStats {
        CounterStats::default()
    }

    fn close(&self) {
        self.told.lock().unwrap().push("close".to_owned());
    }
}

impl Held for Remote {
    fn settle(&mut self, claim: usize, actual: u64) {
        let message = format!("settle {claim} at {actual}");
        self.told.lock().unwrap().push(message);
    }
}

pub fn mixed(rules: impl IntoIterator<Item = Rule>) -> (Server, Remote) {
    let remote = Remote::default();
    let builder = ServerLimitLayer::builder().store(remote.clone());
    (Server::of(builder.rules(rules)), remote)
}

#[test]
fn local_permits_are_charged_only_if_the_other_store_agrees() {
    let (server, remote) = mixed([per_client(9), site(1).local(), slots(1).local()]);
    drop(server.start(alice()));
    drop(server.queue(alice()));
    remote.asked.lock().unwrap().clear();
    for (answer, status, left) in [
        (
            Err(Reason::Exhausted),
            429,
            r#""site";r=1;a=1, "slots";r=1;a=1"#,
        ),
        (
            Err(Reason::Unavailable),
            503,
            r#""site";r=1;a=1, "slots";r=1;a=1"#,
        ),
        (Ok(()), 200, r#""site";r=0;t=60;a=0;w=60, "slots";r=0;a=0"#),
    ] {
        let mut pending = server.queue(alice());
        remote.answer(answer);
        let reply = poll(&mut pending).unwrap();
        assert_eq!(reply.status(), status);
        assert_eq!(
            header(&reply, "ratelimit"),
            format!(r#"{left}, "client";r=4;a=4"#)
        );
    }
    assert_eq!(server.layer.stats("client").unwrap().rejected, 2);
    // A local refusal costs no round trip.
    assert_eq!(server.status(alice()), 429);
    assert!(remote.asked.lock().unwrap().is_empty());
}

#[test]
fn a_settlement_reaches_the_store_of_its_rule() {
    let (server, remote) = mixed([per_client(9).settle_later(), slots(1).local()]);
    let mut pending = server.queue(alice());
    remote.answer(Ok(()));
    let reply = poll(&mut pending).unwrap();
    let cost = Settlement::of(reply.extensions());
    cost.settle("client", 7).unwrap();
    assert_eq!(remote.told(), ["settle 0 at 7"]);
    assert_eq!(server.status(bob()), 429);
}

#[test]
fn rules_that_the_store_cannot_keep_change_no_local_limit() {
    let (server, _) = mixed([site(1).local()]);
    let rules = [site(5).local(), per_client(1), slots(1)];
    assert!(server.layer.set_rules(rules).is_err());
    assert_eq!(server.passes(5, alice), 1);
}

#[test]
fn closing_a_layer_closes_its_store() {
    let (server, remote) = mixed([per_client(9)]);
    server.layer.close();
    assert_eq!(remote.told(), ["close"]);
    assert_eq!(server.status(alice()), 503);
}

#[test]
fn a_clients_pause_reaches_the_store() {
    let remote = Remote::default();
    let builder = ClientLimitLayer::builder().store(remote.clone());
    let client = Client::of(builder.rules([per_host(per_minute(9)), site(9).local()]));
    let mut exchange = client.waiting(API);
    remote.answer(Ok(()));
    assert!(exchange.is_sent());
    exchange.answer(429, &[("retry-after", "3")]);
    assert_eq!(remote.told(), ["Pause(3s) on 0", "settle 0 at 1"]);
}

#[test]
fn a_local_slot_returns_with_the_body_while_the_stores_estimate_is_open() {
    let per_client_slot = slots(1).key(permitbook_http::Key::address()).local();
    let (server, remote) = mixed([site(9).settle_later(), per_client_slot]);
    let mut pending = server.queue(alice());
    remote.answer(Ok(()));
    let _open = Settlement::of(poll(&mut pending).unwrap().extensions());
    drop(server.queue(alice()));
}

#[test]
fn a_request_that_waits_in_the_other_store_holds_no_local_permit() {
    let (server, remote) = mixed([per_client(9).queue(9, MINUTE), site(1).local()]);
    let (mut first, mut second) = (server.queue(alice()), server.queue(bob()));
    remote.answer(Ok(()));
    remote.answer(Ok(()));
    assert_eq!(poll(&mut second).unwrap().status(), 200);
    let refused = poll(&mut first).unwrap();
    assert!(header(&refused, "ratelimit").contains(r#""client";r=5;a=5"#));
    assert_eq!(problem(refused)["violated-policies"][0], "site");
    // The granted request's reservation was dropped, which charges it.
    assert_eq!(remote.told(), ["settle 0 at 0"]);

    assert_eq!(server.status(alice()), 429);
    assert!(remote.asked.lock().unwrap().is_empty());
}

#[test]
fn the_waits_in_both_stores_share_one_deadline() {
    let rules = [
        per_client(9).queue(9, secs(10)),
        slots(1).queue(9, MINUTE).local(),
    ];
    let (server, remote) = mixed(rules);
    let (mut first, mut second) = (server.queue(alice()), server.queue(bob()));
    remote.answer(Ok(()));
    let _running = poll(&mut first).unwrap();
    server.clock.advance(secs(7));
    remote.answer(Ok(()));
    assert!(poll(&mut second).is_none());
    server.clock.advance(secs(3));
    assert_eq!(poll(&mut second).unwrap().status(), 429);
    assert_eq!(remote.told(), ["settle 0 at 0"]);
}

#[test]
fn an_outage_is_not_a_would_be_rejection_of_a_shadow_rule() {
    let (server, remote) = mixed([per_client(9).shadow()]);
    let mut pending = server.queue(alice());
    remote.answer(Err(Reason::Unavailable));
    assert_eq!(poll(&mut pending).unwrap().status(), 200);
    let stats = server.layer.stats("client").unwrap();
    assert_eq!((stats.would_reject, stats.unavailable), (0, 1));
}
