//! Real processes. Each test starts copies of itself, and tells them their part by `CHILD`.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use permitbook::{Limit, Reason};
use permitbook_redis::{Redis, SharedLimiter};
use permitbook_test_servers::Server;

use crate::support::*;

/// Holds the server's URL in a child.
const CHILD: &str = "PERMITBOOK_TEST_CHILD";
const SAYS: &str = "the child says ";

struct Process(Child, BufReader<std::process::ChildStdout>);

impl Process {
    fn start(test: &str, server: &Server) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args(["--exact", test, "--nocapture"])
            .env(CHILD, server.url());
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        Self(child, output)
    }

    fn hear(&mut self) -> String {
        let mut lines = self.1.by_ref().lines().map(Result::unwrap);
        lines
            .find_map(|line| Some(line.split_once(SAYS)?.1.to_owned()))
            .expect("the child speaks")
    }

    fn go_on(&mut self) {
        writeln!(self.0.stdin.as_ref().unwrap()).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn say_and_wait(news: impl std::fmt::Display) {
    println!("{SAYS}{news}");
    std::io::stdin().read_line(&mut String::new()).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn four_processes_get_exactly_the_limit_of_every_kind() {
    if let Ok(url) = std::env::var(CHILD) {
        return race(&build_with_long_timeout(Redis::server(url))).await;
    }
    let server = Server::start();
    let test = "processes::four_processes_get_exactly_the_limit_of_every_kind";
    let mut racers = [(); 4].map(|()| Process::start(test, &server));
    assert!(racers.iter_mut().all(|racer| racer.hear() == "ready"));
    for limit in every_kind(1000) {
        racers.iter_mut().for_each(Process::go_on);
        let grants = racers
            .each_mut()
            .map(|racer| racer.hear().parse::<u64>().unwrap());
        assert_eq!(grants.iter().sum::<u64>(), 1000, "{limit}: {grants:?}");
    }
}

async fn race(redis: &Redis) {
    redis.check().await.unwrap();
    say_and_wait("ready");
    for limit in every_kind(1000) {
        let limiter = SharedLimiter::builder(redis, &limit.to_string(), limit)
            .lease_life(HOUR)
            .build()
            .unwrap();
        let mut callers = tokio::task::JoinSet::new();
        for limiter in std::iter::repeat_n(limiter, 16) {
            callers.spawn(async move {
                let mut leases = Vec::new();
                for _ in 0..50 {
                    match limiter.try_acquire("k", 1).await {
                        Ok(lease) => leases.push(lease),
                        Err(refusal) => assert_eq!(refusal.reason(), Reason::Exhausted),
                    }
                }
                leases
            });
        }
        let leases = callers.join_all().await;
        say_and_wait(leases.iter().map(Vec::len).sum::<usize>());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_killed_holders_leases_expire_and_a_living_ones_do_not() {
    let slots = |url: String| {
        SharedLimiter::builder(
            &build_with_long_timeout(Redis::server(url)),
            "slots",
            Limit::concurrency(2),
        )
        .lease_life(secs(5))
        .build()
        .unwrap()
    };
    if let Ok(url) = std::env::var(CHILD) {
        let slots = slots(url);
        let _leases = [
            slots.acquire("k", 1).await.unwrap(),
            slots.acquire("k", 1).await.unwrap(),
        ];
        return say_and_wait("holding");
    }
    let server = Server::start();
    let slots = slots(server.url());
    let living = slots.acquire("other", 2).await.unwrap();
    let started = Instant::now();
    let mut holder = Process::start(
        "processes::a_killed_holders_leases_expire_and_a_living_ones_do_not",
        &server,
    );
    assert_eq!(holder.hear(), "holding");
    drop(holder);

    assert!(slots.acquire("k", 2).timeout(TEST_TIMEOUT).await.is_ok());
    assert!(started.elapsed() >= secs(5));
    assert_eq!(
        (living.is_lost(), get_remaining(&slots, "other").await),
        (false, 0)
    );
}
