//! A proxy that shards keys over servers, and routes a script by its first key.

use std::fs;
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::server::{GUARD, find_program};
use crate::{Server, free_port, wait_until};

/// twemproxy (`nutcracker`) in front of three servers.
pub struct Twemproxy {
    /// The servers that hold the keys.
    pub shards: [Server; 3],
    port: u16,
    guard: Child,
    _directory: TempDir,
}

impl Twemproxy {
    /// Starts a proxy that hashes only the hash tag of each key.
    pub fn start_with_hash_tags() -> Self {
        Self::start(r#"hash_tag: "{}""#)
    }

    /// Starts a proxy that hashes whole keys, which is twemproxy's default.
    pub fn start_without_hash_tags() -> Self {
        Self::start("")
    }

    fn start(pool_setting: &str) -> Self {
        let shards = [(); 3].map(|()| Server::start());
        let directory = TempDir::new().expect("create a directory for the proxy");
        let port = free_port();
        let mut configuration = format!(
            "pool:\n  listen: 127.0.0.1:{port}\n  redis: true\n  distribution: modula\n  \
             {pool_setting}\n  servers:\n"
        );
        for shard in &shards {
            configuration += &format!("    - 127.0.0.1:{}:1\n", shard.port());
        }
        let path = directory.path().join("conf.yml");
        fs::write(&path, configuration).expect("write the configuration");
        let mut guard = Command::new("sh")
            .args(["-c", GUARD, "sh"])
            .arg(find_program("nutcracker"))
            .args([
                "--stats-addr=127.0.0.1",
                &format!("--stats-port={}", free_port()),
            ])
            .arg("--output")
            .arg(directory.path().join("log"))
            .arg("--pid-file")
            .arg(directory.path().join("pid"))
            .arg("--conf-file")
            .arg(path)
            .stdin(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .expect("run sh");
        wait_until("the proxy listens", || {
            assert!(
                matches!(guard.try_wait(), Ok(None)),
                "nutcracker did not start. Run scripts/fetch-redis if it is missing."
            );
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
        Self {
            shards,
            port,
            guard,
            _directory: directory,
        }
    }

    /// Its `redis://` URL.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }
}

impl Drop for Twemproxy {
    fn drop(&mut self) {
        drop(self.guard.stdin.take());
        let _ = self.guard.wait();
    }
}
