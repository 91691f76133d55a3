//! An `on_reload` hook that panics.

use std::fs;
use std::sync::mpsc;

use permitbook_http::ServerLimitLayer;

use crate::support::*;

#[test]
fn the_file_is_still_watched_after_the_hook_panics() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let write_limit = |limit| {
        let text = format!("[[rules]]\nname = 'api'\nkey = 'address'\nlimit = '{limit}'");
        fs::write(&file, text).unwrap();
    };
    write_limit("2/day");
    let (sender, reports) = mpsc::channel();
    let builder = ServerLimitLayer::builder().rule_file(file.path());
    let server = Server::of(builder.on_reload(move |result| {
        sender.send(result.is_ok()).unwrap();
        result.expect("the hook panics on an invalid file");
    }));
    for (limit, is_applied) in [("invalid", false), ("5/day", true)] {
        write_limit(limit);
        assert_eq!(reports.recv_timeout(secs(120)), Ok(is_applied));
    }
    assert_eq!(server.passes(9, alice), 5);
}
