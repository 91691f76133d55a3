//! One client must not fill a rule's table of keys.

use std::ops::Range;

use crate::support::*;

fn create_server() -> Server {
    let fields = "key = 'header:x-api-key or address'; limit = '2/day'; max_keys = 1000";
    Server::with([parse_rule(fields)])
}

fn count_served_keys(server: &Server, peer: &str, keys: Range<u32>) -> usize {
    keys.filter(|key| server.status(from(peer).header("x-api-key", *key)) == 200)
        .count()
}

#[test]
fn made_up_keys_from_one_address_leave_capacity_for_others() {
    let server = create_server();
    assert_eq!(server.passes(3, || bob().header("x-api-key", "real")), 2);
    let served = count_served_keys(&server, "203.0.113.1", 0..5_000);
    assert!((750..800).contains(&served), "{served}");

    for client in 0..100 {
        let keys = 10_000 + client..10_001 + client;
        assert_eq!(
            count_served_keys(&server, &format!("198.51.100.{client}"), keys),
            1
        );
    }
    assert_eq!(server.status(alice()), 200);
    assert_eq!(server.status(bob().header("x-api-key", "real")), 429);
    // The keys that the flooding address has stored keep their counts.
    assert_eq!(count_served_keys(&server, "203.0.113.1", 0..5_000), served);
    assert_eq!(count_served_keys(&server, "203.0.113.1", 0..5_000), 0);

    server.clock.advance(secs(86_400));
    assert_eq!(
        count_served_keys(&server, "203.0.113.1", 20_000..20_010),
        10
    );
}

#[test]
fn a_gateway_is_not_limited_while_a_quarter_of_the_table_is_free() {
    assert_eq!(count_served_keys(&create_server(), "10.0.0.1", 0..750), 750);
}
