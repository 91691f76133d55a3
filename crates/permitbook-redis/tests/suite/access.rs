//! Passwords, ACLs and TLS.

use std::io::{Read, Seek};
use std::sync::{Arc, Mutex};

use permitbook::Reason;
use permitbook_redis::{Redis, SharedLimiter};
use permitbook_test_servers::Server;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use crate::support::*;

/// The rights that docs/share-a-limit.md says a user needs.
pub const RIGHTS: &str =
    "~permitbook:* +eval +evalsha +time +get +set +del +hget +hgetall +hset +hdel +pexpire";
/// The further rights for notifications.
pub const NOTIFICATION_RIGHTS: &str = "&permitbook:* +publish +subscribe";

#[tokio::test]
async fn a_password_works_in_the_url_or_beside_it() {
    let server = Server::with("requirepass \"p@ss/w#rd\"");
    let in_url = format!("redis://:p%40ss%2Fw%23rd@127.0.0.1:{}/3", server.port());
    build_with_long_timeout(Redis::server(in_url))
        .check()
        .await
        .unwrap();
    build_with_long_timeout(Redis::server(server.url()).login("default", "p@ss/w#rd"))
        .check()
        .await
        .unwrap();
    let error = build_with_long_timeout(Redis::server(server.url()))
        .check()
        .await
        .unwrap_err();
    assert!(
        error.to_string().contains("password is missing or wrong"),
        "{error}"
    );
}

#[tokio::test]
async fn the_documented_rights_are_enough_and_a_missing_one_is_an_error() {
    assert!(include_str!("../../../../docs/share-a-limit.md").contains(RIGHTS));
    assert!(include_str!("../../../../docs/share-a-limit.md").contains(NOTIFICATION_RIGHTS));
    let server = Server::with(&format!("user default off\nuser app on >secret {RIGHTS}"));
    let fixture = TestFixture::at(Redis::server(server.url()).login("app", "secret"));
    for limit in every_kind(2) {
        let limiter = SharedLimiter::new(&fixture.redis, &limit.to_string(), limit).unwrap();
        let _lease = limiter.try_acquire("k", 1).await.unwrap();
        fixture.clock.advance(secs(20));
        limiter
            .try_acquire("k", 1)
            .await
            .unwrap()
            .release()
            .await
            .unwrap();
        limiter.reset("k").await.unwrap();
    }
    let on_the_servers_clock =
        build_with_long_timeout(Redis::server(server.url()).login("app", "secret"));
    on_the_servers_clock.check().await.unwrap();
    assert_eq!(fixture.redis.last_error(), None);

    server.command::<()>(&["ACL", "SETUSER", "app", "-get"]);
    let error = fixture.redis.check().await.unwrap_err().to_string();
    assert!(
        error.contains("ACL") || error.contains("can't run this command"),
        "{error}"
    );
}

#[tokio::test]
async fn a_provider_supplies_the_credentials_of_each_new_connection() {
    let server = Server::with(&format!("user default off\nuser app on >first {RIGHTS}"));
    let token = Arc::new(Mutex::new(Ok("first")));
    let provider_token = token.clone();
    let redis =
        build_with_long_timeout(Redis::server(server.url()).credentials_provider(move || {
            let token: Result<&str, &str> = *provider_token.lock().unwrap();
            async move { token.map(|token| ("app".to_owned(), token.to_owned())) }
        }));
    let limiter = create_hourly_limiter(&redis, 10);
    assert!(limiter.try_acquire("k", 4).await.is_ok());

    // The token expires while the token service is down. The open connection does not need it.
    *token.lock().unwrap() = Err("no token service");
    server.command::<()>(&["ACL", "SETUSER", "app", "resetpass", ">second"]);
    assert!(limiter.quota("k").await.is_ok());
    server.command::<()>(&["CLIENT", "KILL", "USER", "app"]);
    wait_until("the provider's error is reported", async || {
        let error = limiter.quota("k").await.unwrap_err().to_string();
        error.contains("`credentials_provider` failed: no token service")
    })
    .await;

    *token.lock().unwrap() = Ok("second");
    assert_eq!(get_remaining(&limiter, "k").await, 6);
}

#[tokio::test]
async fn a_provider_that_panics_is_an_error() {
    async fn fetch_credentials() -> Result<(String, String), String> {
        panic!("expected by the test")
    }
    let redis = build_with_long_timeout(
        Redis::server(SERVER.url()).credentials_provider(fetch_credentials),
    );
    let error = redis.check().await.unwrap_err().to_string();
    assert!(error.contains("panicked"), "{error}");
}

#[tokio::test]
async fn a_server_without_hello_works() {
    let server = Server::with("rename-command HELLO \"\"\nrequirepass secret");
    let url = format!("redis://:secret@127.0.0.1:{}/2", server.port());
    build_with_long_timeout(Redis::server(url))
        .check()
        .await
        .unwrap();
    assert!(server.info("cmdstat_select").is_some());
}

#[tokio::test]
async fn a_password_is_ignored_by_a_server_that_has_none() {
    let builder = Redis::server(SERVER.url()).login("default", "unnecessary");
    build_with_long_timeout(builder).check().await.unwrap();
}

/// Returns the port of a server that rejects the first command and quotes it, as Redis does with
/// an unknown one.
async fn start_server_that_quotes_commands() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let mut command = Vec::new();
            client.read_buf(&mut command).await.unwrap();
            let reply = format!("-ERR unknown command {}\r\n", command.escape_ascii());
            client.write_all(reply.as_bytes()).await.unwrap();
        }
    });
    port
}

#[tokio::test]
async fn credentials_and_keys_appear_in_no_error_log_or_debug_output() {
    let mut log = tempfile::tempfile().unwrap();
    let subscriber = tracing_subscriber::fmt()
        .with_writer(log.try_clone().unwrap())
        .finish();
    tracing::subscriber::set_global_default(subscriber).unwrap();

    let server = Server::with("requirepass right");
    let without_auth = start_server_that_quotes_commands().await;
    let mut shown = String::new();
    for port in [server.port(), without_auth] {
        let builder = Redis::server(format!("redis://hush-user:hush-password@127.0.0.1:{port}"))
            .secret("hush-secret");
        let redis = build_with_long_timeout(builder.clone());
        let limiter = create_hourly_limiter(&redis, 1);
        assert_eq!(
            get_reason(limiter.try_acquire("hush-key", 1).await),
            Reason::Unavailable
        );
        let (error, request) = (redis.last_error().unwrap(), limiter.acquire("hush-key", 1));
        shown += &format!("{builder:?} {redis:?} {limiter:?} {request:?} {error} {error:?}");
    }
    for url in [
        "redis://:hush/x@127.0.0.1",
        "redis://:1#hush@127.0.0.1",
        "http://:hush@127.0.0.1",
        "redis://:hush@127.0.0.1/x",
        ":hush@127.0.0.1",
    ] {
        shown += &Redis::server(url).build().unwrap_err().to_string();
    }
    log.rewind().unwrap();
    log.read_to_string(&mut shown).unwrap();
    assert!(shown.contains("a shared limit is unavailable"));
    assert!(shown.contains("rejected AUTH with ERR"), "{shown}");
    assert!(!shown.contains("hush"), "{shown}");
}

#[tokio::test]
async fn tls_checks_the_server_and_presents_a_client_certificate() {
    let [ours, theirs, stranger] =
        [(); 3].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap());
    let directory = tempfile::tempdir().unwrap();
    let mut configuration = "port 0\ntls-port {port}\ntls-auth-clients yes\n".to_owned();
    for (setting, pem) in [
        ("tls-cert-file", theirs.cert.pem()),
        ("tls-key-file", theirs.signing_key.serialize_pem()),
        ("tls-ca-cert-file", ours.cert.pem()),
    ] {
        let path = directory.path().join(setting);
        std::fs::write(&path, pem).unwrap();
        configuration += &format!("{setting} {path:?}\n");
    }
    let server = Server::with(&configuration);

    let anonymous = Redis::server(format!("rediss://127.0.0.1:{}", server.port()))
        .root_certificates(theirs.cert.pem());
    let known = anonymous
        .clone()
        .client_certificate(ours.cert.pem(), ours.signing_key.serialize_pem());
    build_with_long_timeout(known.clone())
        .check()
        .await
        .unwrap();
    let saved_on_windows = format!("\u{feff}{}", theirs.cert.pem().replace('\n', "\r\n"));
    build_with_long_timeout(known.clone().root_certificates(saved_on_windows))
        .check()
        .await
        .unwrap();

    assert!(rustls::crypto::CryptoProvider::get_default().is_none());

    assert!(build_with_long_timeout(anonymous).check().await.is_err());
    let error = build_with_long_timeout(known.clone().root_certificates(stranger.cert.pem()))
        .check()
        .await
        .unwrap_err();
    assert!(error.to_string().contains("certificate"), "{error}");
    assert_eq!(
        known
            .root_certificates("not a certificate")
            .build()
            .unwrap_err()
            .field(),
        "root_certificates"
    );
}
