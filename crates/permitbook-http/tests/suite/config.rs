//! Rules read from a file.

use permitbook_http::{Rule, TierName};

use crate::support::*;

#[derive(Debug, serde::Deserialize)]
struct Config {
    rules: Vec<Rule>,
}

const FILE: &str = r#"
[[rules]]
name = "api"
key = "Header: X-Api-Key or address"
limit = "4/min"
cost = 2
tiers = { pro = "8/min" }
exempt_tiers = ["staff"]
methods = ["post"]
paths = ["/api"]
except_paths = ["/api/health"]

[[rules]]
name = "slow"
key = "overall"
limit = "1/min"
paths = ["/slow"]
queue = { size = 1, timeout = "2 Min", newest_first = true }
"#;

#[test]
fn a_file_gives_the_same_rules_however_it_was_typed_or_saved() {
    for file in [
        FILE.to_owned(),
        (FILE.replace("[\"", "\"").replace("\"]", "\"")).replace("overall", "Global"),
        format!("\u{feff}{}", FILE.replace('\n', "\r\n")),
    ] {
        let server = Server::with(toml::from_str::<Config>(&file).unwrap().rules);
        let post = || alice().method("POST").uri("/api/x");
        assert_eq!(server.passes(9, post), 2);
        assert_eq!(server.passes(9, || post().header("x-api-key", "k")), 2);
        // The address has used 4 of the tier's 8 permits.
        assert_eq!(
            server.passes(9, || post().extension(TierName::new("pro"))),
            2
        );
        assert_eq!(
            server.passes(9, || post().extension(TierName::new("staff"))),
            9
        );
        assert_eq!(server.passes(9, || post().uri("/api/health")), 9);
        assert_eq!(server.passes(9, || post().method("GET")), 9);

        let slow = || alice().uri("/slow");
        server.send(slow());
        let (mut older, _newer) = (server.queue(slow()), server.queue(slow()));
        assert_eq!(poll(&mut older).unwrap().status(), 429);
    }
}

#[test]
fn json_works_too() {
    let rule = r#"{"name": "a", "key": "address", "limit": "1/s", "shadow": true}"#;
    let server = Server::with([serde_json::from_str(rule).unwrap()]);
    assert_eq!(server.passes(3, alice), 3);
    assert_eq!(server.layer.stats("a").unwrap().would_reject, 2);
}

#[test]
fn a_mistake_in_a_file_is_an_error_that_names_it() {
    for (right, wrong, expected) in [
        (
            "paths = [\"/api\"]",
            "path = [\"/api\"]",
            "unknown field `path`",
        ),
        ("\"overall\"", "\"everyone\"", "\"everyone\" is not a key"),
        ("key = \"overall\"", "", "missing field `key`"),
        ("4/min", "4/moon", "moon"),
        ("\"post\"", "\"get, post\"", "is not a method"),
        ("\"post\"", "\"pots\"", "is not a method"),
        ("\"post\"", "\"ALL\"", "leave `methods` out"),
        ("[\"post\"]", "true", "a string or a list"),
        ("2 Min", "2", "is not a time"),
        ("\"/slow\"", "\"slow\"", "not a path prefix"),
    ] {
        let error = toml::from_str::<Config>(&FILE.replace(right, wrong)).unwrap_err();
        assert!(error.message().contains(expected), "{error}");
    }
}
