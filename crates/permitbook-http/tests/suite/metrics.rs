//! What the layer reports to the `metrics` recorder.

use metrics_exporter_prometheus::PrometheusBuilder;
use permitbook::Reason;
use permitbook_http::Settlement;

use crate::stores::mixed;
use crate::support::*;

/// Asserts that `run` leaves each of the `expected` lines in the exporter's output.
#[track_caller]
fn assert_metrics(run: impl FnOnce(), expected: &[&str]) {
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, run);
    let output = recorder.handle().render();
    for line in expected {
        let line = format!("permitbook_rule_{}", line.replace('\'', "\""));
        assert!(
            output.lines().any(|other| other == line),
            "{line} is not in\n{output}"
        );
    }
    assert!(!output.contains("permitbook_granted_total"), "{output}");
}

#[test]
fn only_served_requests_count_as_granted_and_an_outage_has_its_own_outcome() {
    let run = || {
        let (server, remote) = mixed([per_client(9), site(99).local()]);
        let answers = [
            (Ok(()), 3),
            (Err(Reason::Exhausted), 5),
            (Err(Reason::Unavailable), 2),
        ];
        for answer in answers
            .into_iter()
            .flat_map(|(answer, count)| vec![answer; count])
        {
            let mut pending = server.queue(alice());
            remote.answer(answer);
            poll(&mut pending).unwrap();
        }
    };
    assert_metrics(
        run,
        &[
            "requests_total{rule='site',tier='default',outcome='granted',shadow='false'} 3",
            "requests_total{rule='client',tier='default',outcome='granted',shadow='false'} 3",
            "requests_total{rule='client',tier='default',outcome='exhausted',shadow='false'} 5",
            "requests_total{rule='client',tier='default',outcome='unavailable',shadow='false'} 2",
        ],
    );
}

#[test]
fn tiers_shadow_rules_keys_and_reloads_are_reported() {
    let run = || {
        let plan = per_client(1).tier("pro", per_minute(3)).deny_tier("banned");
        let server = Server::with([plan, site(2).shadow()]);
        server.passes(5, in_tier("PRO"));
        server.passes(1, in_tier("banned"));
        server.passes(1, bob);
        server.layer.set_limit("client", per_minute(2)).unwrap();
        server.layer.set_rules([]).unwrap_err();
        server.layer.record_gauges();
    };
    assert_metrics(
        run,
        &[
            "requests_total{rule='client',tier='pro',outcome='granted',shadow='false'} 3",
            "requests_total{rule='client',tier='pro',outcome='exhausted',shadow='false'} 2",
            "requests_total{rule='client',tier='banned',outcome='denied',shadow='false'} 1",
            "requests_total{rule='site',tier='default',outcome='granted',shadow='true'} 2",
            "requests_total{rule='site',tier='default',outcome='exhausted',shadow='true'} 2",
            "limit{rule='client',tier='default'} 2",
            "limit{rule='client',tier='pro'} 3",
            "keys{rule='client'} 2",
            "reloads_total{outcome='applied'} 1",
            "reloads_total{outcome='failed'} 1",
        ],
    );
}

#[test]
fn permits_in_use_follow_the_response_bodies() {
    let run = || {
        let server = Server::with([slots(2).queue(5, MINUTE), site(99).settle_later()]);
        let [first, second] = [alice(), bob()].map(|request| server.send(request));
        let (mut third, _fourth) = (server.queue(alice()), server.queue(alice()));
        let _open_estimate = Settlement::of(first.extensions());
        drop(first);
        let _third = poll(&mut third).unwrap();
        server.layer.record_gauges();
        drop(second);
    };
    assert_metrics(
        run,
        &[
            "permits_in_use{rule='slots'} 2",
            "permits_queued{rule='slots'} 1",
            "wait_seconds_count{rule='slots'} 1",
        ],
    );
}
