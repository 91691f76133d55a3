//! Routes, paths, address lists and combined keys.

use axum::Router;
use axum::routing::get;
use http::Request;
use permitbook_http::{Attributes, Key, Rule, ServerLimitLayer};

use crate::support::*;

fn is_counted(rule: Rule, path: &str) -> bool {
    let reply = Server::with([rule]).send(alice().uri(path));
    reply.headers().contains_key("ratelimit")
}

fn get_build_error(rule: Rule) -> String {
    let builder = ServerLimitLayer::builder().rule(rule);
    builder.build().unwrap_err().to_string()
}

#[test]
fn a_route_matches_whole_paths_however_they_are_written() {
    let rule = || {
        site(1)
            .route("/users/{id}/Export")
            .route("/files/{*rest}")
            .except_path("/files/public")
    };
    for path in [
        "/users/7/export",
        "/USERS/7/export/",
        "/users/7/%65xport?x",
        "/users/a%2Fb/export",
        "//users/7/../8/export",
        "/files/a/b",
        "/files/public/../secret",
    ] {
        assert!(is_counted(rule(), path), "{path}");
    }
    for path in [
        "/",
        "/users/7",
        "/users/7/export/csv",
        "/files",
        "/files/public/a",
    ] {
        assert!(!is_counted(rule(), path), "{path}");
    }
    assert!(is_counted(site(1).route("/"), "/"));
    assert!(is_counted(rule().path("/admin"), "/admin/users"));
    assert!(is_counted(rule().path("/admin"), "/files/a"));
}

#[test]
fn every_rule_whose_route_matches_applies() {
    let routes = [
        "/users/{id}",
        "/users/me",
        "/{section}/me",
        "/{*all}",
        "/users/{name}",
        "/teams/{id}",
    ];
    let create_rule = |(index, route): (usize, &&str)| {
        Rule::new(index.to_string(), Key::overall(), per_minute(9)).route(route)
    };
    let server = Server::with(routes.iter().enumerate().map(create_rule));
    let list_rules = |path| {
        let policies = header(&server.send(alice().uri(path)), "ratelimit-policy");
        String::from_iter(policies.split(", ").map(|policy| &policy[1..2]))
    };
    assert_eq!(
        ["/users/me", "/users/7", "/teams/me", "/x"].map(list_rules),
        ["01234", "034", "235", "3"]
    );
}

#[test]
fn five_hundred_routes_each_find_their_rule() {
    let create_rule = |n| {
        Rule::new(format!("r{n}"), Key::overall(), per_minute(1)).route(format!("/v{n}/{{id}}"))
    };
    let server = Server::with((0..500).map(create_rule));
    for n in 0..500 {
        let policy = header(
            &server.send(alice().uri(format!("/v{n}/x"))),
            "ratelimit-policy",
        );
        assert_eq!(policy, format!("\"r{n}\";q=1;w=60"));
    }
}

#[test]
fn a_combined_key_counts_each_combination() {
    let routes = "routes = ['/users/{id}', '/users/me', '/teams/{id}']";
    let rule = parse_rule(&format!(
        "key = 'header:x-api-key AND route or address'; limit = '1/min'; {routes}"
    ));
    let server = Server::with([rule]);
    let send = |key, path| server.status(alice().uri(path).header("x-api-key", key));
    let requests = [
        ("a", "/users/1"),
        ("a", "/users/2"),
        ("a", "/users/me"),
        ("a", "/teams/1"),
        ("b", "/users/1"),
    ];
    assert_eq!(
        requests.map(|(key, path)| send(key, path)),
        [200, 429, 200, 200, 200]
    );
    assert_eq!([send("", "/users/1"), send("", "/teams/1")], [200, 429]);
}

#[test]
fn a_rule_without_routes_is_keyed_by_the_routers_pattern() {
    let layer = Server::with([site(1).key(Key::address().and(Key::route()))]).layer;
    let router = Router::new()
        .route("/a/{id}", get(async || ()))
        .route("/b", get(async || ()));
    let router = router.layer(layer);
    let statuses = ["/a/1", "/a/2", "/b", "/x", "/y"]
        .map(|path| get_router_status(&router, alice().uri(path)));
    assert_eq!(statuses, [200, 429, 200, 404, 429]);
}

#[test]
fn a_rule_keyed_by_an_attribute_applies_only_if_it_is_given() {
    let server = Server::with([parse_rule(
        "key = 'attribute:user or attribute:team'; limit = '1/min'",
    )]);
    let with_attribute =
        |name: &'static str| move || alice().extension(Attributes::new().with(name, 7));
    assert_eq!(server.passes(3, alice), 3);
    assert_eq!(server.passes(3, with_attribute("User")), 1);
    assert_eq!(server.passes(3, with_attribute("team")), 1);
}

#[test]
fn a_path_that_would_limit_nothing_is_an_error_that_names_the_cause() {
    for (path, expected) in [
        ("/users/<id>/x", "`<` is not supported"),
        ("/users/[id]", "`[` is not supported"),
        ("/api/.+", "`.+` is not supported"),
        ("/login$", "`$` is not supported"),
        ("/users/:id", "`/:` is not supported"),
        ("/login /reset", "several paths"),
        ("/login;/reset", "several paths"),
        ("/login\n/reset", "U+000A"),
        ("/login\u{200b}", "U+200B"),
        ("/login?next=1", "a query"),
    ] {
        for rule in [
            site(1).path(path),
            site(1).except_path(path),
            site(1).route(path),
        ] {
            let error = get_build_error(rule);
            assert!(error.contains(expected), "{error}");
        }
    }
    assert!(get_build_error(site(1).path("/users/{id}")).contains("in `routes`"));
    assert!(get_build_error(site(1).except_path("/")).contains("would limit nothing"));
    for route in ["/users/{id", "/users/{}", "/{*rest}/x", "/{a}{b}", "/a}"] {
        assert!(
            get_build_error(site(1).route(route)).contains("is not a route"),
            "{route}"
        );
    }
    assert!(is_counted(site(1).path("/%24metadata"), "/$metadata"));
    assert!(is_counted(site(1).path("/café"), "/caf%C3%A9"));
}

#[test]
fn a_path_is_included_in_any_case_and_exempt_only_in_its_own() {
    assert!(is_counted(site(1).path("/login"), "/LOGIN"));
    assert!(is_counted(site(1).except_path("/health"), "/HEALTH"));
    assert!(!is_counted(site(1).except_path("/health"), "/health"));
}

#[test]
fn a_nested_router_is_matched_by_the_requests_whole_path() {
    let count_served = |nest, rule, path: &'static str| {
        let inner = Router::new().route("/{page}", get(async || ()));
        let router = Router::new().nest(nest, inner.layer(Server::with([rule]).layer));
        (0..3)
            .filter(|_| get_router_status(&router, alice().uri(path)) == 200)
            .count()
    };
    assert_eq!(
        count_served("/{tenant}", site(1).path("/acme/login"), "/acme/login"),
        1
    );
    assert_eq!(
        count_served("/{tenant}", site(1).path("/acme/login"), "/other/login"),
        3
    );
    assert_eq!(
        count_served("/{tenant}", site(1).route("/{t}/login"), "/acme/login"),
        1
    );
    assert_eq!(
        count_served(
            "/patients",
            site(1).except_path("/health"),
            "/patients/health"
        ),
        1
    );
}

#[test]
fn address_lists_select_clients_behind_a_proxy() {
    let blocked =
        Rule::deny("blocked").addresses(["198.51.100.0/24, 198.51.0.0/16", "2001:db8::/32"]);
    let rules = [
        blocked.except_addresses(["198.51.100.7"]),
        per_client(1).except_addresses(["192.0.2.1"]),
    ];
    let server = Server::of(
        ServerLimitLayer::builder()
            .rules(rules)
            .trusted_proxies(["10.0.0.1"]),
    );
    let send = |client| server.status(from("10.0.0.1").header("x-forwarded-for", client));
    for client in [
        "198.51.100.1",
        "198.51.200.1",
        "2001:db8::1",
        "64:ff9b::c633:6401",
    ] {
        assert_eq!(send(client), 403, "{client}");
    }
    assert_eq!(
        ["198.51.100.7", "198.52.0.0", "198.50.255.255"].map(send),
        [200; 3]
    );
    assert_eq!([server.passes(3, alice), server.passes(3, bob)], [3, 1]);
    assert_eq!(server.status(Request::builder()), 500);
}

#[test]
fn an_empty_block_list_denies_nobody_and_a_malformed_one_is_an_error() {
    let server = Server::with([parse_rule("limit = 'deny'; addresses = []")]);
    assert_eq!(server.status(alice()), 200);
    let error = try_parse_rule("limit = 'deny'; addresses = '10.0.0.*'").unwrap_err();
    assert!(
        error.message().contains("\"10.0.0.*\" is not an address"),
        "{error}"
    );
}

#[test]
fn closures_and_handlers_read_the_resolved_client_address() {
    let client = "203.0.113.7".parse().ok();
    let rule = site(1).when(move |request| request.client_address() == client);
    let server = Server::of(
        ServerLimitLayer::builder()
            .rule(rule)
            .trusted_proxies(["10.0.0.1"]),
    );
    let forwarded = || from("10.0.0.1").header("x-forwarded-for", "1.1.1.1, 203.0.113.7");
    assert_eq!(
        [server.passes(3, forwarded), server.passes(3, alice)],
        [1, 3]
    );
    let (parts, ()) = forwarded().body(()).unwrap().into_parts();
    assert_eq!(server.layer.client_address(&parts), client);
}

#[test]
fn a_cors_preflight_passes_a_rule_whose_header_it_cannot_send() {
    let keyed = Rule::new("keyed", Key::header("x-api-key"), per_minute(1));
    let server = Server::with([keyed, per_client(3)]);
    let options = || {
        alice()
            .method("OPTIONS")
            .header("origin", "https://app.example")
    };
    assert_eq!(server.status(options()), 400);
    assert_eq!(
        server.passes(9, || options()
            .header("access-control-request-method", "POST")),
        3
    );
}

#[test]
fn a_header_with_two_values_does_not_fall_back_to_the_address() {
    let server = Server::with([parse_rule("key = 'header:x or address'; limit = '9/min'")]);
    let send = |first, second| server.status(alice().header("x", first).header("x", second));
    assert_eq!(
        [send("a", "b"), send("", "b"), send("a", "a")],
        [400, 400, 200]
    );
}
