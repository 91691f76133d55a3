//! A cluster of three nodes.

use futures_util::future::join_all;
use permitbook::{Limit, Reason};
use permitbook_redis::{Redis, RedisBuilder, SameKeyChain, SharedChain, SharedLimiter};
use permitbook_test_servers::Cluster;

use crate::access::RIGHTS;
use crate::support::*;

/// The node that holds the only stored key, and that key's name.
fn sole_key(cluster: &Cluster) -> (usize, String) {
    let keys = cluster
        .nodes
        .iter()
        .enumerate()
        .flat_map(|(n, node)| node.keys().into_iter().map(move |key| (n, key)));
    let [sole] = keys.collect::<Vec<_>>().try_into().unwrap();
    sole
}

#[tokio::test]
async fn any_key_works_and_keys_spread_over_the_nodes() {
    let cluster = Cluster::start();
    let redis = build_with_long_timeout(Redis::cluster([cluster.nodes[1].url()]));
    let limiter = SharedLimiter::new(&redis, "odd {name}", Limit::fixed_window(1, HOUR)).unwrap();
    let odd = ["a{b}c", "{}", "}", "", "\r\n*1"].map(String::from);
    let keys: Vec<_> = odd
        .into_iter()
        .chain((0..300).map(|n| format!("{{same tag}}{n}")))
        .collect();
    for expected in [None, Some(Reason::Exhausted)] {
        for result in join_all(keys.iter().map(|key| limiter.try_acquire(key, 1))).await {
            assert_eq!(result.err().map(|refusal| refusal.reason()), expected);
        }
    }
    for node in &cluster.nodes {
        assert!(node.keys().len() > 70);
        assert_eq!(node.info("errorstat_MOVED"), None);
    }

    let mistaken = create_hourly_limiter(
        &build_with_long_timeout(Redis::server(cluster.nodes[0].url())),
        1,
    );
    let errors = join_all(keys.iter().map(|key| mistaken.quota(key))).await;
    assert!(
        errors[0]
            .as_ref()
            .unwrap_err()
            .to_string()
            .contains("Redis::cluster")
    );
}

#[tokio::test]
async fn one_keys_rules_lie_together_and_other_chains_need_a_pin() {
    let cluster = Cluster::start();
    let redis = build_with_long_timeout(Redis::cluster(cluster.urls()));
    let limiter =
        |name, size| SharedLimiter::builder(&redis, name, Limit::fixed_window(size, HOUR));
    let (user, site) = (
        limiter("user", 1).build().unwrap(),
        limiter("site", 20).build().unwrap(),
    );
    let error = SharedChain::new([&user, &site]).unwrap_err();
    assert!(error.to_string().contains("call `pin`"), "{error}");

    let same_key = SameKeyChain::new([&user, &site]).unwrap();
    let results = join_all((0..30).map(|n| same_key.try_acquire([n], [1, 1]))).await;
    assert!(results.iter().all(Result::is_ok));

    let pinned = |name, size| limiter(name, size).pin("api").build().unwrap();
    assert!(SameKeyChain::new([&user, &pinned("site", 20)]).is_err());
    let both = SharedChain::new([&pinned("user", 1), &pinned("site", 20)]).unwrap();
    let results = join_all((0..30).map(|n| both.try_acquire([([n], 1), ([0], 1)]))).await;
    assert_eq!(results.iter().flatten().count(), 20);
}

#[tokio::test]
async fn a_count_follows_its_slot_through_a_migration_with_only_the_documented_rights() {
    let cluster = Cluster::start();
    let user = format!("ACL SETUSER app on >secret {RIGHTS} +cluster|slots +asking");
    for node in &cluster.nodes {
        node.command::<()>(&user.split(' ').collect::<Vec<_>>());
    }
    let redis = build_with_long_timeout(Redis::cluster(cluster.urls()).login("app", "secret"));
    let limiter = create_hourly_limiter(&redis, 10);
    assert!(limiter.try_acquire("k", 1).await.is_ok());
    let (from, key) = sole_key(&cluster);
    let to = (from + 1) % 3;
    let (source, target) = (&cluster.nodes[from], &cluster.nodes[to]);
    let slot = source
        .command::<u16>(&["CLUSTER", "KEYSLOT", &key])
        .to_string();

    target.command::<()>(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &cluster.id(from)]);
    source.command::<()>(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &cluster.id(to)]);
    assert!(limiter.try_acquire("k", 1).await.is_ok());
    source.command::<()>(&[
        "MIGRATE",
        "127.0.0.1",
        &target.port().to_string(),
        &key,
        "0",
        "60000",
    ]);
    assert!(limiter.try_acquire("k", 1).await.is_ok());

    // A call on several keys, not all of which exist, has to wait for the migration to end.
    let other = SharedLimiter::new(&redis, "other", Limit::concurrency(1)).unwrap();
    let both = tokio::spawn(
        SameKeyChain::new([&limiter, &other])
            .unwrap()
            .acquire("k", [1, 1]),
    );
    wait_until("it is put off", async || {
        target.info("errorstat_TRYAGAIN").is_some()
    })
    .await;
    for node in [target, source, &cluster.nodes[3 - from - to]] {
        node.command::<()>(&["CLUSTER", "SETSLOT", &slot, "NODE", &cluster.id(to)]);
    }
    assert!(join_waiter(both).await.is_ok());
    assert_eq!(get_remaining(&limiter, "k").await, 6);
    assert_eq!(redis.last_error(), None);
}

#[tokio::test]
async fn a_count_survives_the_death_of_its_node() {
    let mut cluster = Cluster::start();
    let limiter =
        create_hourly_limiter(&build_with_long_timeout(Redis::cluster(cluster.urls())), 10);
    assert!(limiter.try_acquire("k", 4).await.is_ok());
    let (owner, _) = sole_key(&cluster);
    let replica = cluster.add_replica(owner);
    permitbook_test_servers::wait_until("the count is replicated", || !replica.keys().is_empty());

    cluster.nodes[owner].stop();
    assert!(limiter.quota("k").await.is_err());
    replica.command::<()>(&["CLUSTER", "FAILOVER", "TAKEOVER"]);
    assert_eq!(get_remaining(&limiter, "k").await, 6);
}

/// Starts a TLS cluster whose certificate is valid only for `names`, and returns that certificate.
fn start_tls_cluster(names: &[&str], configuration: &str) -> (Cluster, String) {
    let names: Vec<_> = names.iter().map(|&name| name.to_owned()).collect();
    let identity = rcgen::generate_simple_self_signed(names).unwrap();
    let directory = tempfile::tempdir().unwrap();
    let mut configuration = format!(
        "port 0\ntls-port {{port}}\ntls-cluster yes\ntls-auth-clients no\n{configuration}\n"
    );
    for (setting, pem) in [
        ("tls-cert-file", identity.cert.pem()),
        ("tls-key-file", identity.signing_key.serialize_pem()),
        ("tls-ca-cert-file", identity.cert.pem()),
    ] {
        let path = directory.path().join(setting);
        std::fs::write(&path, pem).unwrap();
        configuration += &format!("{setting} {path:?}\n");
    }
    (Cluster::start_with(&configuration), identity.cert.pem())
}

async fn assert_every_node_is_used(cluster: &Cluster, builder: RedisBuilder) {
    let limiter = create_hourly_limiter(&build_with_long_timeout(builder), 1);
    for result in join_all((0..50).map(|n| limiter.charge([n], 1))).await {
        result.unwrap();
    }
    assert!(cluster.nodes.iter().all(|node| !node.keys().is_empty()));
}

#[tokio::test]
async fn a_tls_cluster_that_announces_ip_addresses_is_verified_by_the_host_name_in_the_url() {
    let (cluster, certificate) = start_tls_cluster(&["localhost"], "");
    let create_builder = |host| {
        Redis::cluster([format!("rediss://{host}:{}", cluster.nodes[0].port())])
            .root_certificates(&certificate)
    };
    assert_every_node_is_used(&cluster, create_builder("localhost")).await;
    let error = build_with_long_timeout(create_builder("127.0.0.1"))
        .check()
        .await
        .unwrap_err();
    assert!(error.to_string().contains("certificate"), "{error}");
}

#[tokio::test]
async fn a_tls_node_is_verified_by_the_host_name_that_it_announces() {
    // Only the first node has a certificate for the URL's host. `node.test` is never resolved.
    let (cluster, certificate) =
        start_tls_cluster(&["localhost"], "cluster-announce-hostname node.test");
    let identity = rcgen::generate_simple_self_signed(["node.test".to_owned()]).unwrap();
    let directory = tempfile::tempdir().unwrap();
    let [certificate_path, key_path] = [
        ("cert", identity.cert.pem()),
        ("key", identity.signing_key.serialize_pem()),
    ]
    .map(|(name, pem)| {
        let path = directory.path().join(name);
        std::fs::write(&path, pem).unwrap();
        path.display().to_string()
    });
    for node in &cluster.nodes[1..] {
        node.command::<()>(&[
            "CONFIG",
            "SET",
            "tls-cert-file",
            &certificate_path,
            "tls-key-file",
            &key_path,
            "tls-ca-cert-file",
            &certificate_path,
        ]);
    }
    let builder = Redis::cluster([format!("rediss://localhost:{}", cluster.nodes[0].port())])
        .root_certificates(certificate + &identity.cert.pem());
    assert_every_node_is_used(&cluster, builder.clone()).await;

    for node in &cluster.nodes {
        node.command::<()>(&["CONFIG", "SET", "cluster-announce-hostname", "other.test"]);
    }
    permitbook_test_servers::wait_until("the new host name is announced", || {
        !cluster.nodes[0]
            .command::<String>(&["CLUSTER", "NODES"])
            .contains("node.test")
    });
    let error = build_with_long_timeout(builder).check().await.unwrap_err();
    assert!(error.to_string().contains("certificate"), "{error}");
}

#[tokio::test]
async fn nodes_without_a_preferred_host_name_are_reached_by_ip_address() {
    let cluster = Cluster::start_with("cluster-preferred-endpoint-type hostname");
    assert_every_node_is_used(&cluster, Redis::cluster(cluster.urls())).await;
}
