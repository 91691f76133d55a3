//! Which client a request comes from, with and without proxies.

use std::net::{Ipv4Addr, SocketAddr};

use axum::extract::connect_info::MockConnectInfo;
use http::{Request, request};
use permitbook_http::{ServerLimitBuilder, ServerLimitLayer};

use crate::support::*;

pub fn behind_proxies() -> ServerLimitBuilder {
    let builder = ServerLimitLayer::builder().rule(per_client(1));
    builder.trusted_proxies(["10.0.0.0/8"])
}

fn forwarded_for(lines: &[&str]) -> request::Builder {
    let add = |request: request::Builder, line: &&str| request.header("x-forwarded-for", *line);
    lines.iter().fold(from("10.0.0.1"), add)
}

#[test]
fn behind_a_trusted_proxy_the_client_is_the_last_untrusted_entry() {
    let server = Server::of(behind_proxies());
    assert_eq!(server.status(from("203.0.113.7")), 200);
    let same_client: [&[&str]; 8] = [
        &["1.1.1.1, 203.0.113.7"],
        &["2.2.2.2,203.0.113.7:4711"],
        &["3.3.3.3", "203.0.113.7"],
        &["203.0.113.7", "10.0.0.9"],
        &["nonsense \", 203.0.113.7 , 10.2.3.4:80"],
        &["[::ffff:203.0.113.7]:443"],
        &["10.0.0.5, 203.0.113.7"],
        &["203.0.113.7,", ""],
    ];
    for lines in same_client {
        assert_eq!(server.status(forwarded_for(lines)), 429, "{lines:?}");
    }
    assert_eq!(server.status(forwarded_for(&["203.0.113.8"])), 200);
}

#[test]
fn nothing_left_of_a_malformed_entry_is_believed() {
    let server = Server::of(behind_proxies());
    let logs = logs_of(|| {
        // The warning that this stranger causes must not stand in for the one about the proxy.
        server.send(alice().header("x-forwarded-for", "1.1.1.1"));
        assert_eq!(server.status(forwarded_for(&["1.1.1.1, unknown"])), 200);
        assert_eq!(server.status(forwarded_for(&["2.2.2.2, unknown"])), 429);
        assert_eq!(server.status(forwarded_for(&[])), 429);
    });
    assert_eq!(logs.matches("forwarding_header").count(), 1, "{logs}");
}

#[test]
fn an_untrusted_peers_header_is_ignored_with_one_warning_that_names_the_fix() {
    let server = Server::with([per_client(1)]);
    assert!(!logs_of(|| _ = server.send(bob())).contains("WARN"));
    let logs = logs_of(|| {
        let statuses = ["1.1.1.1", "2.2.2.2", "3.3.3.3"]
            .map(|claimed| server.status(forwarded_for(&[claimed])));
        assert_eq!(statuses, [200, 429, 429]);
    });
    assert_eq!(logs.matches("WARN").count(), 1, "{logs}");
    assert!(logs.contains("trusted_proxies"));
}

#[test]
fn only_the_chosen_forwarding_header_is_read() {
    let server = Server::of(behind_proxies().forwarding_header("Forwarded"));
    let send = |forwarded, other| {
        let request = forwarded_for(&[other]).header("x-real-ip", other);
        server.status(request.header("forwarded", forwarded))
    };
    assert_eq!(send(r#"for="[2001:db8::1]:80""#, "1.1.1.1"), 200);
    let same = r#"for="x, For="[2001:db8::2]";host="a,b;for=9.9.9.9", for=10.0.0.2"#;
    assert_eq!(send(same, "2.2.2.2"), 429);
    assert_eq!(send("proto=https;for=192.0.2.60", "2.2.2.2"), 200);
}

#[test]
fn an_ipv4_address_is_one_key_in_every_form() {
    let server = Server::with([per_client(1)]);
    assert_eq!(server.status(from("192.0.2.1")), 200);
    for same in ["::ffff:192.0.2.1", "::ffff:c000:201", "64:ff9b::c000:201"] {
        assert_eq!(server.status(from(same)), 429, "{same}");
    }
    assert_eq!(server.status(from("::ffff:192.0.2.2")), 200);
}

#[test]
fn ipv6_is_keyed_by_prefix() {
    let peers = ["2001:db8::1", "2001:db8:0:ff::9", "2001:db8:0:100::1"];
    let by_default = Server::with([per_client(1)]);
    let statuses = peers.map(|peer| by_default.status(from(peer)));
    assert_eq!(statuses, [200, 429, 200]);
    let by_64 = Server::of(behind_proxies().ipv6_prefix(64));
    assert_eq!(peers.map(|peer| by_64.status(from(peer))), [200; 3]);
}

#[test]
fn without_a_peer_address_every_request_is_an_error_that_names_the_fix() {
    let server = Server::of(behind_proxies());
    let logs = logs_of(|| {
        for _ in 0..3 {
            let request = Request::builder().header("x-forwarded-for", "1.1.1.1");
            let problem = problem(server.send(request));
            assert_eq!(problem["status"], 500);
            assert!(problem.to_string().contains("with_connect_info"));
        }
    });
    assert_eq!(logs.matches("with_connect_info").count(), 1, "{logs}");
}

#[test]
fn the_peer_can_come_from_a_closure_or_from_axums_mock() {
    let proxy = Ipv4Addr::new(10, 0, 0, 1);
    let server = Server::of(behind_proxies().peer_address(move |_| Some(proxy.into())));
    let over_a_socket = || Request::builder().header("x-forwarded-for", "1.1.1.1");
    assert_eq!(server.passes(2, over_a_socket), 1);

    let mock = MockConnectInfo(SocketAddr::from((proxy, 1)));
    let server = Server::with([per_client(1)]);
    assert_eq!(server.passes(2, || Request::builder().extension(mock)), 1);
}

#[test]
fn proxies_may_be_listed_as_people_write_them() {
    for list in [
        " 172.16.0.9 ",
        "::1, 172.16.5.5/12\r\n",
        "::ffff:172.16.0.0/108",
    ] {
        let server = Server::of(behind_proxies().trusted_proxies([list]));
        let via = |client| from("::ffff:172.16.0.9").header("x-forwarded-for", client);
        let statuses = ["1.1.1.1", "2.2.2.2"].map(|client| server.status(via(client)));
        assert_eq!(statuses, [200, 200], "{list:?}");
    }
}

#[test]
fn an_address_setting_that_cannot_work_is_an_error() {
    let field = |builder: ServerLimitBuilder| builder.build().unwrap_err().field();
    for list in ["10.0.0.0/33", "proxy.internal", "0.0.0.0/0", "::/0"] {
        let builder = behind_proxies().trusted_proxies([list]);
        assert_eq!(field(builder), "trusted_proxies");
    }
    assert_eq!(field(behind_proxies().ipv6_prefix(129)), "ipv6_prefix");
    let builder = behind_proxies().forwarding_header("a b");
    assert_eq!(field(builder), "forwarding_header");
}
