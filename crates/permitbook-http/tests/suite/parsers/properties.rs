//! What holds for any bytes in a header. The fuzz targets run these too.

use std::assert_matches;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::LazyLock;
use std::time::Duration;

use futures_util::FutureExt;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode};
use permitbook::Limit;
use permitbook_http::{Key, Rule, ServerLimitLayer, parse_seconds, requested_pause};
use tower::{Layer, ServiceExt, service_fn};

/// Each header, its `trusted_hops`, and what the trusted proxies append to it for one client.
const APPENDED: [(&str, usize, &str); 4] = [
    ("x-forwarded-for", 1, "[2001:db8::7]:80, 10.0.0.2"),
    ("x-forwarded-for", 2, "192.0.2.7, 203.0.113.9"),
    ("cloudfront-viewer-address", 1, "2001:db8::7:46532"),
    (
        "forwarded",
        1,
        r#"for="[2001:db8::7]";host="a,\"b", for=10.0.0.2"#,
    ),
];

fn is_served(layer: &ServerLimitLayer, name: &str, lines: &[&[u8]]) -> Option<impl Sized + use<>> {
    let mut request = Request::builder().extension(SocketAddr::from(([10, 0, 0, 1], 1)));
    for line in lines {
        request = request.header(name, *line);
    }
    let hello = service_fn(async |_| Ok::<_, Infallible>(Response::new(String::from("hello"))));
    let call = layer.layer(hello).oneshot(request.body(()).unwrap());
    let response = call.now_or_never().unwrap().unwrap();
    assert_matches!(response.status().as_u16(), 200 | 429);
    response.status().is_success().then_some(response)
}

/// Whatever a client writes in a forwarding header, it is still the client that the proxy saw.
pub fn a_client_cannot_change_its_address(text: &[u8]) {
    static LAYERS: LazyLock<[ServerLimitLayer; 4]> = LazyLock::new(|| {
        APPENDED.map(|(name, hop_count, _)| {
            let rule = Rule::new("one", Key::address(), Limit::concurrency(1));
            let builder = ServerLimitLayer::builder()
                .rule(rule)
                .forwarding_header(name)
                .trusted_hops(hop_count);
            builder.trusted_proxies(["10.0.0.0/8"]).build().unwrap()
        })
    });
    if HeaderValue::from_bytes(text).is_err() {
        return;
    }
    for (layer, (name, _, appended)) in LAYERS.iter().zip(APPENDED) {
        // A proxy that only passes the text on gives some client, and no panic.
        assert!(is_served(layer, name, &[text]).is_some());

        let appended = appended.as_bytes();
        let _only_slot = is_served(layer, name, &[appended]).unwrap();
        let one_line = [text, b", ", appended].concat();
        assert!(is_served(layer, name, &[&one_line]).is_none());
        assert!(is_served(layer, name, &[text, appended]).is_none());
    }
}

/// Seconds are read as a float parser reads them, and no text hides a well-formed pause.
pub fn no_text_upsets_a_pause(text: &[u8]) {
    let Ok(value) = HeaderValue::from_bytes(text) else {
        return;
    };
    if let Ok(text) = value.to_str()
        && let Some(read) = parse_seconds(text)
    {
        let expected = text.trim().parse::<f64>().unwrap();
        let expected = expected.min(Duration::MAX.as_secs_f64());
        assert!((read.as_secs_f64() - expected).abs() <= 2e-9 + expected * 1e-12);
    }
    let pause = |headers: &[(&'static str, &HeaderValue)]| {
        let mut map = HeaderMap::new();
        for (name, value) in headers {
            map.append(*name, (*value).clone());
        }
        requested_pause(StatusCode::TOO_MANY_REQUESTS, &map)
    };
    let [zero, seven, spent] = ["0", "7", "a;r=0;t=7"].map(HeaderValue::from_static);
    let asked = Some(Duration::from_secs(7));
    assert!(pause(&[("retry-after", &value), ("retry-after", &seven)]) >= asked);
    assert!(pause(&[("ratelimit", &value), ("ratelimit", &spent)]) >= asked);
    for name in ["ratelimit", "date", "age", "grpc-retry-pushback-ms"] {
        assert_eq!(pause(&[(name, &value), ("retry-after", &seven)]), asked);
    }
    let pushback = pause(&[("grpc-retry-pushback-ms", &value)]);
    assert!(pushback <= Some(Duration::from_millis(i32::MAX as u64)));
    let reset = pause(&[("ratelimit-remaining", &zero), ("ratelimit-reset", &value)]);
    assert!(reset <= value.to_str().ok().and_then(parse_seconds));
}
