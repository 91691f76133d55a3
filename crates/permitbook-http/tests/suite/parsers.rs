//! A quick, seeded run of the fuzz targets.

mod properties;

/// Random runs of `pieces`, which are separated by `|`, and of stray bytes.
fn texts(pieces: &str) -> impl Iterator<Item = Vec<u8>> {
    let pieces: Vec<_> = pieces.split('|').collect();
    let mut random = fastrand::Rng::with_seed(1);
    (0..10_000).map(move |_| {
        let mut text = Vec::new();
        for _ in 0..random.usize(..10) {
            match pieces.get(random.usize(..=pieces.len())) {
                Some(piece) => text.extend(piece.bytes()),
                None => text.push(random.u8(32..)),
            }
        }
        text
    })
}

#[test]
fn a_client_cannot_change_its_address() {
    let pieces = "1.2.3.4|10.0.0.3|::1|::ffff:|[|]|:80|:_x|%eth0|for=|FOR=\"|by=|\"|\\|,|;| |\t|é";
    texts(pieces).for_each(|text| properties::a_client_cannot_change_its_address(&text));
}

#[test]
fn no_text_upsets_a_pause() {
    let pieces = "0|1|999999999|18446744073709551615|.|-|e|inf|\"a\"|;r=0|;t=|;a=0|;w=|,| |(|)|\
                  remaining=0|reset=|Sun, 06 Nov |1994|9999| 08:49:37 GMT";
    texts(pieces).for_each(|text| properties::no_text_upsets_a_pause(&text));
}
