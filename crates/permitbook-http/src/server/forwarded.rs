//! Reads the addresses in a forwarding header, from the right.
//!
//! The left part is the client's own text, and may be anything. Reading bytes from the right
//! means that nothing in it, an open quote included, changes how the proxies' entries are read.

use std::net::IpAddr;

use http::{HeaderMap, HeaderName, header};

const CLOUDFRONT_VIEWER_ADDRESS: &str = "cloudfront-viewer-address";

/// Each entry's address, or `None` for an entry that has none. All lines count as one list.
pub(super) fn hops_from_the_right<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = Option<IpAddr>> + 'a {
    let has_parameters = name == header::FORWARDED;
    // Its port is always there, and `2001:db8::7:443` would also parse as an address without one.
    let has_port = name.as_str() == CLOUDFRONT_VIEWER_ADDRESS;
    (headers.get_all(name).into_iter().rev())
        .flat_map(|line| split_from_the_right(line.as_bytes(), b','))
        .map(move |entry| {
            if has_parameters {
                parse_node(for_parameter(entry)?)
            } else if has_port {
                parse_unbracketed_with_port(entry).or_else(|| parse_node(entry))
            } else {
                parse_node(entry).or_else(|| parse_unbracketed_with_port(entry))
            }
        })
}

/// The non-empty parts between separators that are not inside quotes, trimmed.
fn split_from_the_right(text: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut rest = text;
    let parts = std::iter::from_fn(move || {
        if rest.is_empty() {
            return None;
        }
        let mut quoted = false;
        let found = (0..rest.len()).rev().find(|&at| {
            // Read backwards, a quote inside a string ends it unless it follows a backslash.
            quoted ^= rest[at] == b'"' && !(quoted && rest[..at].ends_with(b"\\"));
            rest[at] == separator && !quoted
        });
        let part = &rest[found.map_or(0, |at| at + 1)..];
        rest = &rest[..found.unwrap_or(0)];
        Some(part.trim_ascii())
    });
    parts.filter(|part| !part.is_empty())
}

fn for_parameter(element: &[u8]) -> Option<&[u8]> {
    let mut values = split_from_the_right(element, b';').filter_map(|pair| {
        let (name, value) = pair.split_at_checked(4)?;
        name.eq_ignore_ascii_case(b"for=").then_some(value)
    });
    let value = values.next()?;
    values.next().is_none().then_some(value)
}

fn parse_unbracketed_with_port(node: &[u8]) -> Option<IpAddr> {
    let (address, port) = str::from_utf8(node).ok()?.rsplit_once(':')?;
    port.parse::<u16>().ok()?;
    address.parse().ok()
}

/// An address, with or without quotes, brackets, a zone or a port.
fn parse_node(node: &[u8]) -> Option<IpAddr> {
    let node = str::from_utf8(node).ok()?;
    if let Ok(plain) = node.parse() {
        return Some(plain);
    }
    let unquoted = node.strip_prefix('"').and_then(|n| n.strip_suffix('"'));
    let node = unquoted.unwrap_or(node);
    let (host, port) = match (node.strip_prefix('['), node.split_once(':')) {
        (Some(bracketed), _) => match bracketed.split_once(']')? {
            (host, "") => (host, None),
            (host, rest) => (host, Some(rest.strip_prefix(':')?)),
        },
        (None, Some((host, port))) if !port.contains(':') => (host, Some(port)),
        _ => (node, None),
    };
    // RFC 7239 lets a proxy hide the port behind a name that starts with an underscore.
    if port.is_some_and(|port| port.parse::<u16>().is_err() && !port.starts_with('_')) {
        return None;
    }
    match host.split_once('%') {
        Some((address, _zone)) => address.parse().ok().map(IpAddr::V6),
        None => host.parse().ok(),
    }
}
