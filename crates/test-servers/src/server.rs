//! One server process.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{env, fs};

use redis::{FromRedisValue, RedisResult};
use tempfile::TempDir;

use crate::wait_until;

/// Runs the server until standard input closes, so that it cannot outlive a test that is killed.
pub(crate) const GUARD: &str =
    r#"exec 3<&0; "$@" & server=$!; (read _ <&3; kill -9 $server) & wait $server"#;

/// The password of the user that this crate's own commands run as, whatever a test does to the rest.
const ADMIN: &str = "admin";

/// A loopback port that is free now. It lies below those that the system gives to outgoing
/// connections, so it stays free while its server restarts.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let first = std::process::id().wrapping_mul(211);
    loop {
        let port =
            12_000 + (first.wrapping_add(TAKEN.fetch_add(1, Ordering::SeqCst)) % 20_000) as u16;
        if TcpListener::bind(("127.0.0.1", port)).is_ok() {
            return port;
        }
    }
}

/// A running server, or one that was stopped and can start again on the same port.
pub struct Server {
    port: u16,
    directory: TempDir,
    is_sentinel: bool,
    guard: Option<Child>,
}

impl Server {
    /// A server that keeps nothing on disk.
    pub fn start() -> Self {
        Self::with("")
    }

    /// A server with these further lines of configuration, in which `{port}` stands for its port.
    pub fn with(configuration: &str) -> Self {
        Self::launch(&format!("save \"\"\n{configuration}"), false)
    }

    pub(crate) fn launch(configuration: &str, is_sentinel: bool) -> Self {
        let mut log = String::new();
        // Another process can take a port between our finding it and the server's binding it.
        for _ in 0..5 {
            let directory = TempDir::new().expect("make a directory for the server");
            let mut server = Self {
                port: free_port(),
                directory,
                is_sentinel,
                guard: None,
            };
            let settings = format!(
                "bind 127.0.0.1\nport {{port}}\ndir {:?}\nunixsocket {:?}\nlogfile log\n\
                 user {ADMIN} on >{ADMIN} ~* &* +@all\n{configuration}\n",
                server.directory.path(),
                server.path("socket"),
            );
            let settings = (settings.replace("{port}", &server.port.to_string()))
                .replace("{other port}", &free_port().to_string());
            fs::write(server.path("conf"), settings).expect("write the configuration");
            if server.run() {
                return server;
            }
            log = fs::read_to_string(server.path("log")).unwrap_or_default();
        }
        panic!(
            "{} did not start. Run scripts/fetch-redis if it is missing.\n{log}",
            program().display()
        );
    }

    fn run(&mut self) -> bool {
        let mut command = Command::new("sh");
        command
            .args(["-c", GUARD, "sh"])
            .arg(program())
            .arg(self.path("conf"));
        command.args(self.is_sentinel.then_some("--sentinel"));
        let log = fs::File::options()
            .create(true)
            .append(true)
            .open(self.path("log"));
        let command = command
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(log.expect("open the log"));
        let mut guard = command.spawn().expect("run sh");
        let mut is_up = false;
        wait_until("the server starts or fails", || {
            is_up = self.try_command::<String>(&["PING"]).is_ok();
            is_up || guard.try_wait().is_ok_and(|status| status.is_some())
        });
        self.guard = Some(guard);
        is_up
    }

    /// Kills the server, as a crash would.
    pub fn stop(&mut self) {
        if let Some(mut guard) = self.guard.take() {
            drop(guard.stdin.take());
            let _ = guard.wait();
        }
    }

    /// Starts the server again on its port, after killing it if it runs.
    pub fn restart(&mut self) {
        self.stop();
        assert!(self.run(), "the server did not start again");
    }

    /// Its port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Its `redis://` URL.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Runs a command with every right.
    pub fn command<T: FromRedisValue>(&self, words: &[&str]) -> T {
        self.try_command(words)
            .unwrap_or_else(|error| panic!("{words:?}: {error}"))
    }

    /// Runs a command that may fail.
    pub fn try_command<T: FromRedisValue>(&self, words: &[&str]) -> RedisResult<T> {
        redis::Cmd::new().arg(words).query(&mut self.connect()?)
    }

    /// A connection with every right, through the server's own Unix socket.
    pub fn connect(&self) -> RedisResult<redis::Connection> {
        let url = format!(
            "redis+unix://{}?user={ADMIN}&pass={ADMIN}",
            self.path("socket").display()
        );
        redis::Client::open(url)?.get_connection()
    }

    /// The names of all stored keys.
    pub fn keys(&self) -> Vec<String> {
        self.command(&["KEYS", "*"])
    }

    /// One field of `INFO`.
    pub fn info(&self, field: &str) -> Option<String> {
        let mut all = String::new();
        // Sentinel disconnects a server's clients when it changes that server's role.
        wait_until("the server answers INFO", || {
            let reply = self.try_command(&["INFO", "everything"]);
            reply.map(|reply| all = reply).is_ok()
        });
        let value = all
            .lines()
            .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        value.map(str::to_owned)
    }

    /// How often a script has been asked for by its hash.
    pub fn script_calls(&self) -> u64 {
        let stats = self.info("cmdstat_evalsha");
        let calls = stats.and_then(|stats| {
            stats
                .strip_prefix("calls=")?
                .split(',')
                .next()?
                .parse()
                .ok()
        });
        calls.unwrap_or(0)
    }

    fn path(&self, file: &str) -> PathBuf {
        self.directory.path().join(file)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
    }
}

fn program() -> PathBuf {
    match env::var_os("PERMITBOOK_REDIS_SERVER").filter(|name| !name.is_empty()) {
        Some(name) => name.into(),
        None => find_program("redis-server"),
    }
}

/// Returns the launcher that scripts/fetch-package wrote, or else `name`, to be found on `PATH`.
pub(crate) fn find_program(name: &str) -> PathBuf {
    let fetched = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../target/servers/bin")
        .join(name);
    if fetched.exists() {
        fetched
    } else {
        name.into()
    }
}
