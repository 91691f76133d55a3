//! The example server in two processes, with `--redis`.

use std::process::Stdio;

use permitbook_test_servers::Server as RedisServer;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};

use crate::support::*;

const TEST: &str = "replicas::two_processes_share_their_limits_and_say_503_without_redis";
/// Makes a copy of the test a server on this Redis.
const REPLICA_OF: &str = "PERMITBOOK_TEST_REPLICA_OF";

async fn start_replica(redis: &RedisServer) -> (Child, String) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args(["--exact", TEST, "--nocapture"])
        .env(REPLICA_OF, redis.url());
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
    loop {
        let line = lines.next_line().await.unwrap().unwrap();
        if let Some((_, address)) = line.split_once("listening on ") {
            return (child, address.to_owned());
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn two_processes_share_their_limits_and_say_503_without_redis() {
    if let Ok(url) = std::env::var(REPLICA_OF) {
        let flags = ["--redis", &url, "--limit", "5/h", "--concurrency", "1"];
        println!("listening on {}", start_api_server(&flags).await);
        std::io::stdin().read_line(&mut String::new()).unwrap();
        return;
    }
    let mut redis = RedisServer::start();
    let replicas = [start_replica(&redis).await, start_replica(&redis).await];
    let get = async |replica: usize| curl(&[&format!("http://{}/", replicas[replica].1)]).await;
    let slot_is_taken = || redis.keys().iter().any(|key| key.ends_with("/concurrency"));

    let stream = TcpStream::connect(&replicas[0].1).await.unwrap();
    stream.writable().await.unwrap();
    stream
        .try_write(b"GET /stream?ms=86400000 HTTP/1.1\r\nhost: x\r\n\r\n")
        .unwrap();
    until(async || slot_is_taken()).await;
    let refused = get(1).await;
    assert!(
        refused.contains(" 429 ") && refused.contains(r#"["concurrency"]"#),
        "{refused}"
    );
    drop(stream);

    for left in [3, 2, 1, 0] {
        until(async || !slot_is_taken()).await;
        let served = get(left % 2).await;
        assert!(
            served.contains(" 200 ") && served.contains(&format!(r#""per-client";r={left}"#)),
            "{served}"
        );
    }
    for replica in 0..2 {
        let refused = get(replica).await;
        assert!(
            refused.contains(" 429 ") && refused.contains("retry-after: 36"),
            "{refused}"
        );
    }

    redis.stop();
    until(async || get(0).await.contains(" 503 ")).await;
    redis.restart();
    until(async || get(0).await.contains(" 200 ")).await;
}
