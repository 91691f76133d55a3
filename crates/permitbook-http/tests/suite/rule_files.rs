//! A rule file that is read at start, and reloaded when it changes.

use std::fs;
use std::sync::mpsc;

use permitbook_http::{Rule, ServerLimitLayer, read_rules};

use crate::support::*;

const FILE: &str = "# Limité\n[[rules]]\nname = 'api'\nkey = 'address'\nlimit = '2/day'\n";

#[test]
fn a_changed_file_is_applied_and_an_invalid_one_changes_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("rules.toml");
    fs::write(&path, FILE).unwrap();
    let (sender, reports) = mpsc::channel();
    let builder = ServerLimitLayer::builder().rule(site(99)).rule_file(&path);
    let server = Server::of(builder.on_reload(move |result| sender.send(result).unwrap()));
    let wait_for_report = || reports.recv_timeout(secs(120)).unwrap();
    assert_eq!(server.passes(9, alice), 2);

    for (content, expected) in [
        (&FILE[..FILE.len() - 4], "rules.toml: line 5"),
        ("", "missing field `rules`"),
    ] {
        fs::write(&path, content).unwrap();
        let error = wait_for_report().unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    fs::remove_file(&path).unwrap();
    assert_eq!(wait_for_report().unwrap_err().field(), "rule_file");
    assert_eq!(server.status(alice()), 429);

    let replacement = directory.path().join("new.toml");
    fs::write(&replacement, FILE.replace("2/day", "5/day")).unwrap();
    fs::rename(&replacement, &path).unwrap();
    assert_eq!(
        wait_for_report().unwrap().to_string(),
        r#"changed limit of "api""#
    );
    assert_eq!(server.passes(9, alice), 3);

    drop(server);
    assert_eq!(
        reports.recv_timeout(secs(120)),
        Err(mpsc::RecvTimeoutError::Disconnected)
    );
}

#[test]
fn a_file_is_read_in_the_encodings_that_editors_save() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let windows_text = format!("\u{feff}{}", FILE.replace('\n', "\r\n"));
    let utf16 = windows_text
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let latin1 = FILE.chars().map(|c| c as u8).collect();
    for bytes in [windows_text.into_bytes(), utf16, latin1] {
        fs::write(&file, bytes).unwrap();
        let rules: Vec<Rule> = read_rules(&file).unwrap();
        assert_eq!(Server::with(rules).passes(9, alice), 2);
    }
}

#[test]
fn an_error_in_a_file_fails_the_build_and_names_its_line() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (addition, expected) in [
        (
            "[[rules]]\nname = 'b'\nlimit = '1/s'",
            "line 6: invalid `key`: in rule \"b\"",
        ),
        ("route = '/x'", "line 6: unknown field `route`"),
        ("[[rule]]\nname = 'b'", "line 6: unknown field `rule`"),
    ] {
        fs::write(&file, format!("{FILE}{addition}")).unwrap();
        let error = ServerLimitLayer::builder()
            .rule_file(file.path())
            .build()
            .unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}
