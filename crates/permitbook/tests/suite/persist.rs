//! Limiters that are kept in a file.

use std::fs;
use std::io::{BufRead, BufReader, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use permitbook::SnapshotErrorKind::{Closed, Config, Corrupt, Io, Locked, Mismatch};
use permitbook::{
    Keyed, Limit, Limiter, PersistOptions, Persistent, Reason, Snapshot, SnapshotError,
    SnapshotSet, StateFile,
};
use tempfile::TempDir;

use crate::support::*;

const LIMIT: Limit = Limit::per_day(10);

fn create_path() -> (TempDir, PathBuf) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("quota.state");
    (directory, path)
}

fn open_limiter(options: impl Into<PersistOptions>) -> Result<Persistent<Limiter>, SnapshotError> {
    Limiter::builder(LIMIT).persist(options)
}

fn read_available(path: &Path) -> u64 {
    let snapshot = Snapshot::from_bytes(&fs::read(path).unwrap()).unwrap();
    available(&Limiter::builder(LIMIT).restore(&snapshot).unwrap())
}

#[test]
fn dropping_the_last_clone_closes_the_limiter_and_saves() {
    let (_directory, path) = create_path();
    let open_keyed = || Keyed::<String>::builder(LIMIT).persist(&path).unwrap();
    let keyed = open_keyed();
    let (clone, inner) = (keyed.clone(), Keyed::clone(&keyed));
    drop(keyed);
    clone.try_consume("ada", 4).unwrap();
    drop(clone);
    assert_eq!(reason(inner.try_consume("ada", 1)), Reason::Closed);
    assert_eq!(open_keyed().quota("ada").remaining, 6);
}

#[test]
fn save_and_shutdown_write_before_they_return() {
    let (_directory, path) = create_path();
    let limiter = open_limiter(&path).unwrap();
    take(&limiter, 1);
    limiter.save().unwrap();
    assert_eq!(read_available(&path), 9);
    take(&limiter, 1);
    limiter.shutdown().unwrap();
    assert_eq!(limiter.save().unwrap_err().kind(), Closed);
    assert_eq!(available(&open_limiter(&path).unwrap()), 8);
}

const CHILD_PATH_VARIABLE: &str = "PERMITBOOK_TEST_STATE_FILE";

#[test]
fn a_killed_process_leaves_its_last_save_and_no_lock() {
    if let Some(path) = std::env::var_os(CHILD_PATH_VARIABLE) {
        let limiter = open_limiter(PersistOptions::new(path).interval(MS)).unwrap();
        take(&limiter, 7);
        println!("\nconsumed");
        // The parent kills this process, or closes its input by failing.
        std::io::stdin().lines().for_each(drop);
        return;
    }
    let (_directory, path) = create_path();
    let mut child = Command::new(std::env::current_exe().unwrap())
        .args([
            "--nocapture",
            "a_killed_process_leaves_its_last_save_and_no_lock",
        ])
        .env(CHILD_PATH_VARIABLE, &path)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap() == "consumed"));
    eventually(|| read_available(&path) == 3);

    let error = open_limiter(PersistOptions::new(&path).lock_timeout(Duration::ZERO)).unwrap_err();
    assert_eq!(error.kind(), Locked);
    assert!(error.to_string().contains("quota.state"), "{error}");
    std::thread::scope(|scope| {
        let waiter =
            scope.spawn(|| open_limiter(PersistOptions::new(&path).lock_timeout(PATIENCE)));
        child.kill().unwrap();
        child.wait().unwrap();
        assert_eq!(available(&waiter.join().unwrap().unwrap()), 3);
    });
}

#[test]
fn a_file_that_cannot_be_restored_is_an_error_and_is_unchanged() {
    let (_directory, path) = create_path();
    let valid = limiter(LIMIT).0.snapshot().unwrap().to_bytes();
    let of_keys = keyed(LIMIT).0.snapshot().unwrap().to_bytes();
    for (contents, kind) in [
        (&b""[..], Corrupt),
        (b"limit = \"10/day\"\n", Corrupt),
        (&valid[..valid.len() - 1], Corrupt),
        (&of_keys, Mismatch),
        (include_bytes!("../data/snapshot-1.bin"), Mismatch),
    ] {
        fs::write(&path, contents).unwrap();
        let error = open_limiter(&path).unwrap_err();
        assert_eq!(error.kind(), kind);
        assert!(error.to_string().contains("quota.state"), "{error}");
        assert_eq!(fs::read(&path).unwrap(), contents);
    }
}

#[test]
fn invalid_options_are_rejected() {
    let (directory, path) = create_path();
    for (options, kind) in [
        (PersistOptions::new(&path).interval(Duration::ZERO), Config),
        (PersistOptions::new(""), Config),
        (PersistOptions::new(directory.path()), Config),
        (
            PersistOptions::new(path.join("state")),
            Io(ErrorKind::NotFound),
        ),
    ] {
        assert_eq!(open_limiter(options).unwrap_err().kind(), kind);
    }
}

#[test]
fn a_failed_save_is_reported_and_keeps_the_previous_one() {
    let (_directory, path) = create_path();
    let (sender, errors) = mpsc::channel();
    let options = PersistOptions::new(&path).interval(5 * MS);
    let limiter = open_limiter(options.on_error(move |error| _ = sender.send(error.kind())));
    let limiter = limiter.unwrap();
    let obstacle = path.with_added_extension("tmp");
    eventually(|| fs::create_dir(&obstacle).is_ok());
    assert!(matches!(errors.recv_timeout(PATIENCE), Ok(Io(_))));
    take(&limiter, 1);
    assert!(matches!(limiter.save().unwrap_err().kind(), Io(_)));
    assert_eq!(read_available(&path), 10);

    fs::remove_dir(&obstacle).unwrap();
    eventually(|| read_available(&path) == 9);
}

#[test]
#[cfg(unix)]
fn a_new_file_is_private_and_saves_keep_permissions_and_symbolic_links() {
    use std::os::unix::fs::PermissionsExt;

    let (directory, path) = create_path();
    let get_mode = || fs::metadata(&path).unwrap().permissions().mode() & 0o777;
    let link = directory.path().join("link");
    std::os::unix::fs::symlink("quota.state", &link).unwrap();
    drop(open_limiter(&link).unwrap());
    assert_eq!(get_mode(), 0o600);

    fs::set_permissions(&path, PermissionsExt::from_mode(0o640)).unwrap();
    take(&open_limiter(&link).unwrap(), 2);
    assert_eq!((read_available(&path), get_mode()), (8, 0o640));
}

#[test]
fn one_file_has_a_section_for_each_limiter() {
    let (_directory, path) = create_path();
    for expected in [10, 7, 4] {
        let file = StateFile::open(&path).unwrap();
        let keyeds = ["api", "login"].map(|name| {
            let builder = Keyed::<[u8; 16]>::builder(LIMIT).name(name);
            match file.snapshots().get(name) {
                Some(snapshot) => builder.restore(snapshot).unwrap(),
                None => builder.build().unwrap(),
            }
        });
        let saved = keyeds.clone();
        let take_snapshots = move || {
            let mut set = SnapshotSet::new();
            for keyed in &saved {
                set.insert(keyed.name(), keyed.snapshot()?);
            }
            Ok(set)
        };
        let _autosave = file.start_saving(take_snapshots).unwrap();
        let remaining = keyeds.each_ref().map(|k| k.quota(&[7; 16]).remaining);
        assert_eq!(remaining, [expected, 10]);
        keyeds[0].try_consume(&[7; 16], 3).unwrap();
    }
}
