//! The example server behind a real nginx. Linux lets the clients use any 127.x.x.x address.

#![cfg(target_os = "linux")]

use std::net::SocketAddr;
use std::path::Path;
use std::process::Stdio;

use tokio::net::TcpStream;
use tokio::process::{Child, Command};

use crate::support::*;

/// An address that no other test listens on, so that a port found free there stays free.
const PROXY: &str = "127.0.0.77";

fn start_nginx(directory: &Path, listen: SocketAddr, upstream: SocketAddr) -> Child {
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {kind};"))
        .concat();
    let config = format!(
        "daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
            access_log off; {temporary}
            server {{
                listen {listen};
                location / {{
                    proxy_pass http://{upstream};
                    proxy_bind {PROXY};
                    proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
                }}
            }}
        }}"
    );
    std::fs::write(directory.join("nginx.conf"), config).unwrap();
    let fetched = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/servers/bin/nginx");
    let program = if fetched.exists() {
        fetched
    } else {
        "nginx".into()
    };
    Command::new(program)
        .args(["-e", "stderr", "-c", "nginx.conf", "-p"])
        .arg(directory)
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .expect("this test needs nginx: run scripts/fetch-nginx, or install the package 'nginx'")
}

#[tokio::test]
async fn clients_of_nginx_have_their_own_limits_and_cannot_forge_another() {
    let upstream = start_api_server(&["--limit", "2/day", "--trusted-proxy", PROXY]).await;
    let free_port = std::net::TcpListener::bind((PROXY, 0)).and_then(|port| port.local_addr());
    let (proxy, directory) = (free_port.unwrap(), tempfile::tempdir().unwrap());
    let mut nginx = start_nginx(directory.path(), proxy, upstream);
    until(async || {
        assert_eq!(nginx.try_wait().unwrap(), None, "nginx stopped");
        TcpStream::connect(proxy).await.is_ok()
    })
    .await;

    let status = async |client, server: SocketAddr, forged: &str| {
        let (forged, url) = (
            format!("X-Forwarded-For: {forged}"),
            format!("http://{server}/"),
        );
        let response = curl(&["--interface", client, "-H", &forged, &url]).await;
        assert!(response.contains("ratelimit: \"per-client\""), "{response}");
        response[9..12].to_owned()
    };
    assert_eq!(status("127.0.0.2", proxy, "192.0.2.1").await, "200");
    assert_eq!(status("127.0.0.2", proxy, "127.0.0.3").await, "200");
    assert_eq!(status("127.0.0.2", proxy, PROXY).await, "429");
    assert_eq!(status("127.0.0.2", upstream, "192.0.2.2").await, "429");
    assert_eq!(status("127.0.0.3", proxy, "127.0.0.2").await, "200");
    nginx.kill().await.unwrap();
}
