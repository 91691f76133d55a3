//! Requests that wait, leave, time out and settle in a random order, while the rules change.

use permitbook::Limit;
use permitbook_http::{Key, Rule, Settlement};

use crate::support::*;

const PLENTY: u64 = 1_000_000;
const SLOTS: u64 = 4;
const ESTIMATE: u64 = 10;

fn rules(newest_first: bool) -> [Rule; 5] {
    let daily = |name, key| Rule::new(name, key, Limit::fixed_window(PLENTY, secs(86_400)));
    let load = slots(SLOTS).queue(3, secs(2));
    [
        daily("requests", Key::overall()),
        (daily("tokens", Key::overall()).cost(ESTIMATE)).settle_later(),
        Rule::new("each", Key::address(), Limit::concurrency(2)).queue(3, secs(5)),
        Rule::new("trial", Key::address(), Limit::concurrency(1)).shadow(),
        if newest_first {
            load.newest_first()
        } else {
            load
        },
    ]
}

fn take_any<T>(list: &mut Vec<T>, random: &mut fastrand::Rng) -> Option<T> {
    (!list.is_empty()).then(|| list.swap_remove(random.usize(..list.len())))
}

#[test]
fn exactly_what_was_served_is_charged_and_every_slot_returns() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let server = Server::with(rules(false));
        let (mut waiting, mut running, mut estimates) = (Vec::new(), Vec::new(), Vec::new());
        let (mut served, mut refused, mut tokens) = (0, 0, 0);
        for _ in 0..1_000 {
            match random.u8(..20) {
                0..6 => waiting.push(server.start(from(&format!("192.0.2.{}", random.u8(..4))))),
                6..13 => {
                    let Some(mut call) = take_any(&mut waiting, &mut random) else {
                        continue;
                    };
                    match poll(&mut call) {
                        None => waiting.push(call),
                        Some(reply) if reply.status() == 200 => {
                            (served, tokens) = (served + 1, tokens + ESTIMATE);
                            estimates.push(Settlement::of(reply.extensions()));
                            running.push(reply);
                        }
                        Some(_) => refused += 1,
                    }
                }
                13 => drop(take_any(&mut waiting, &mut random)),
                14..16 => drop(take_any(&mut running, &mut random)),
                16 => drop(take_any(&mut estimates, &mut random)),
                17 => {
                    if let Some(estimate) = take_any(&mut estimates, &mut random) {
                        let actual = random.u64(..3 * ESTIMATE);
                        estimate.settle("tokens", actual).unwrap();
                        tokens = tokens - ESTIMATE + actual;
                    }
                }
                18 => server.clock.advance(millis(random.u64(..1_000))),
                _ => _ = server.layer.set_rules(rules(random.bool())).unwrap(),
            }
            assert!(running.len() as u64 <= SLOTS, "seed {seed}");
        }
        assert!(served > 20 && refused > 20, "{served} and {refused}");
        drop((waiting, running, estimates));

        let fields = header(&server.send(alice()), "ratelimit");
        for left in [
            format!(r#""requests";r={};"#, PLENTY - served - 1),
            format!(r#""tokens";r={};"#, PLENTY - tokens - ESTIMATE),
            format!(r#""each";r=1;a=1, "slots";r={0};a={0}"#, SLOTS - 1),
        ] {
            assert!(fields.contains(&left), "seed {seed}: {left} in {fields}");
        }
    }
}
