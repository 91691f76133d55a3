//! How a rule tells one client from another.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;

use permitbook::ConfigError;
use smallvec::SmallVec;

use crate::address::Address;
use crate::key_id::KeyId;
use crate::request::{Callback, CustomLimits, Protocol, Request, RequestFn};

/// How a rule tells one client from another.
///
/// A request that lacks its key is rejected. To serve it under another key use [`Key::or`], and to
/// leave it to other rules use [`Rule::when`](crate::Rule::when).
///
/// As text: `address`, `overall`, `host`, `route`, `header:NAME`, `attribute:NAME` or `extension` (a
/// [`KeyId`] among the request's extensions), joined by `and` and `or`. `and` binds tighter.
#[derive(Clone, PartialEq)]
pub struct Key<P: Protocol> {
    /// The first one whose sources are all present gives the key.
    alternatives: Vec<Vec<Source<P>>>,
}

#[derive(Clone, PartialEq)]
enum Source<P: Protocol> {
    Overall,
    Address,
    Host,
    Route,
    Extension,
    Header(Box<str>),
    /// The id of a fallback includes the attribute's name, so that user 7 and team 7 differ.
    Attribute {
        name: Box<str>,
        is_fallback: bool,
    },
    Function(RequestFn<P, Option<KeyId>>),
}

/// What a source reads from a request.
enum Value<'a> {
    Id(KeyId),
    Address(Address),
    Text(&'a [u8]),
}

/// Why a request has no key, in increasing order of severity.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
// A whole word, so that a `Result` with a key is not copied in unaligned pieces.
#[repr(u64)]
pub(crate) enum KeyError {
    /// The rule does not apply.
    MissingAttribute,
    Missing,
    MissingAddress,
    /// A header has several different values.
    Ambiguous,
}

/// A request, with its client address resolved at most once.
pub(crate) struct RequestReader<'r, 'a, P: Protocol> {
    pub(crate) request: &'r P::Request<'a>,
    pub(crate) custom_limits: Option<&'r CustomLimits>,
    pub(crate) ipv6_prefix: u8,
    /// Whether requests without a host count as one host.
    has_default_host: bool,
    address: Option<Option<Address>>,
}

impl<'r, 'a, P: Protocol> RequestReader<'r, 'a, P> {
    #[inline]
    pub(crate) fn new(request: &'r P::Request<'a>, ipv6_prefix: u8, is_client: bool) -> Self {
        Self {
            request,
            custom_limits: request.extension(),
            ipv6_prefix,
            has_default_host: is_client,
            address: None,
        }
    }

    #[inline]
    pub(crate) fn resolve_address(&mut self) -> Option<Address> {
        *self.address.get_or_insert_with(|| self.request.address())
    }
}

impl<P: Protocol> Key<P> {
    fn from_source(source: Source<P>) -> Self {
        Self {
            alternatives: vec![vec![source]],
        }
    }

    /// No key: all requests share one count.
    pub fn overall() -> Self {
        Self::from_source(Source::Overall)
    }

    /// The client's IPv4 address or IPv6 prefix. For servers only.
    pub fn address() -> Self {
        Self::from_source(Source::Address)
    }

    /// The host that the request is for, in any letter case, with its port unless that is 80 or 443.
    ///
    /// On a client, requests that name no host count as one host. Those of a tonic client are such.
    pub fn host() -> Self {
        Self::from_source(Source::Host)
    }

    /// The pattern that matched: one of the rule's [routes](crate::Rule::route), or else that of the
    /// application's router. Requests that match no pattern count as one route.
    pub fn route() -> Self {
        Self::from_source(Source::Route)
    }

    /// A header's value. An empty value counts as missing, and a request with several different
    /// values is rejected. Of `Authorization`, only what follows the scheme is used.
    pub fn header(name: impl AsRef<str>) -> Self {
        let name = name.as_ref().trim().to_ascii_lowercase();
        Self::from_source(Source::Header(name.into()))
    }

    /// One of the request's [attributes](crate::Attributes). The rule does not apply to a request
    /// that lacks it.
    pub fn attribute(name: impl AsRef<str>) -> Self {
        Self::from_source(Source::Attribute {
            name: name.as_ref().trim().into(),
            is_fallback: false,
        })
    }

    /// Something that an earlier layer attached to the request, such as the signed-in user.
    pub fn extension<T, K>(get_id: impl Fn(&T) -> K + Send + Sync + 'static) -> Self
    where
        T: Send + Sync + 'static,
        K: Into<KeyId>,
    {
        Self::from_fn(move |request| request.extension().map(&get_id))
    }

    /// Whatever `find` makes of the request. `None` means that the request has no key.
    /// For text that is borrowed from the request, return [`KeyId::of`] it.
    pub fn from_fn<K: Into<KeyId>>(
        find: impl Fn(&P::Request<'_>) -> Option<K> + Send + Sync + 'static,
    ) -> Self {
        let find: RequestFn<P, _> = Callback(Arc::new(move |request| Some(find(request)?.into())));
        Self::from_source(Source::Function(find))
    }

    /// Uses `fallback` for requests that lack this key.
    #[must_use]
    pub fn or(mut self, mut fallback: Self) -> Self {
        for source in fallback.alternatives.iter_mut().flatten() {
            if let Source::Attribute { is_fallback, .. } = source {
                *is_fallback = true;
            }
        }
        self.alternatives.extend(fallback.alternatives);
        self
    }

    /// Counts each combination of this key and `other` separately.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        let combinations = self.alternatives.iter().flat_map(|first| {
            (other.alternatives.iter()).map(move |second| [&first[..], second].concat())
        });
        Self {
            alternatives: combinations.collect(),
        }
    }

    fn sources(&self) -> impl Iterator<Item = &Source<P>> {
        self.alternatives.iter().flatten()
    }

    pub(crate) fn is_overall(&self) -> bool {
        matches!(self.alternatives[0][..], [Source::Overall])
    }

    pub(crate) fn uses_address(&self) -> bool {
        self.sources().any(|source| *source == Source::Address)
    }

    pub(crate) fn uses_route(&self) -> bool {
        self.sources().any(|source| *source == Source::Route)
    }

    pub(crate) fn uses_attribute(&self, expected: &str) -> bool {
        self.sources().any(|source| {
            matches!(source, Source::Attribute { name, .. } if name.eq_ignore_ascii_case(expected))
        })
    }

    /// Whether one client address can present any number of different keys.
    pub(crate) fn is_unbounded(&self) -> bool {
        (self.sources()).any(|s| !matches!(s, Source::Overall | Source::Address | Source::Route))
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        let is_token = |b: u8| b.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&b);
        let is_attribute = |c: char| c.is_ascii_graphic() || c.is_alphanumeric();
        self.sources().try_for_each(|source| match source {
            Source::Header(name) if name.is_empty() || !name.bytes().all(is_token) => {
                Err(format!("{name:?} is not a header name"))
            }
            Source::Attribute { name, .. }
                if name.is_empty() || !name.chars().all(is_attribute) =>
            {
                Err(format!("{name:?} is not an attribute name"))
            }
            _ => Ok(()),
        })
    }

    /// Returns the request's key. `route` is the rule's pattern that matched, if any.
    #[inline(always)]
    pub(crate) fn find(
        &self,
        reader: &mut RequestReader<'_, '_, P>,
        route: Option<&str>,
    ) -> Result<KeyId, KeyError> {
        match self.alternatives[0][..] {
            [Source::Overall] => Ok(KeyId::OVERALL),
            [Source::Address] if let Some(address) = reader.resolve_address() => {
                Ok(address.to_key(reader.ipv6_prefix))
            }
            _ => self.find_slow(reader, route),
        }
    }

    #[inline(never)]
    fn find_slow(
        &self,
        reader: &mut RequestReader<'_, '_, P>,
        route: Option<&str>,
    ) -> Result<KeyId, KeyError> {
        let mut worst_error = KeyError::MissingAttribute;
        for sources in &self.alternatives {
            let result = match &sources[..] {
                [source] => source.find_id(reader, route),
                _ => combine_ids(sources.iter().map(|source| source.find_id(reader, route))),
            };
            match result {
                Ok(_) | Err(KeyError::Ambiguous) => return result,
                Err(error) => worst_error = worst_error.max(error),
            }
        }
        Err(worst_error)
    }

    /// Returns the request's key in clear, unless a closure or an extension gave it.
    pub(crate) fn find_text(
        &self,
        reader: &mut RequestReader<'_, '_, P>,
        route: Option<&str>,
    ) -> Option<String> {
        let values = self.alternatives.iter().find_map(|sources| {
            let values = sources.iter().map(|source| source.read(reader, route).ok());
            values.collect::<Option<Vec<_>>>()
        })?;
        let texts = values.into_iter().map(|value| match value {
            Value::Id(_) => None,
            Value::Address(address) => Some(address.to_string()),
            Value::Text(text) => Some(String::from_utf8_lossy(text).into_owned()),
        });
        Some(texts.collect::<Option<Vec<_>>>()?.join(" and "))
    }

    /// Returns the id that a request with `value` has.
    pub(crate) fn resolve(&self, value: &KeyValue, ipv6_prefix: u8) -> Result<KeyId, String> {
        let parts = match &value.0 {
            _ if self.is_overall() => return Ok(KeyId::OVERALL),
            KeyValueKind::Id(id) => return Ok(*id),
            KeyValueKind::Parts(parts) => parts,
        };
        let resolve_part = |(source, text): (&Source<P>, &String)| {
            let value = match source {
                Source::Overall => Value::Id(KeyId::OVERALL),
                Source::Address => {
                    let address = text.trim().parse::<IpAddr>();
                    Value::Address(address.map_err(|_| KeyError::Missing)?.into())
                }
                Source::Header(_) | Source::Host => Value::Text(text.as_bytes().trim_ascii()),
                _ => Value::Text(text.as_bytes()),
            };
            Ok(source.compute_id(value, ipv6_prefix))
        };
        // Any text is a valid header or attribute, so alternatives with an address are tried first.
        let mut alternatives: Vec<_> = self.alternatives.iter().collect();
        alternatives.retain(|sources| sources.len() == parts.len());
        alternatives.sort_by_key(|sources| !sources.contains(&Source::Address));
        (alternatives.into_iter())
            .find_map(|sources| combine_ids(sources.iter().zip(parts).map(resolve_part)).ok())
            .ok_or_else(|| format!("the key is {self}, and the given value is not"))
    }
}

/// Returns the id of a combination, or the least severe error of its parts.
fn combine_ids(ids: impl Iterator<Item = Result<KeyId, KeyError>>) -> Result<KeyId, KeyError> {
    let results: SmallVec<_, 3> = ids.collect();
    if let Some(error) = results.iter().filter_map(|result| result.err()).min() {
        return Err(error);
    }
    if let [only] = results[..] {
        return only;
    }
    let bytes: SmallVec<_, 3> = results.iter().flatten().map(|id| id.to_bytes()).collect();
    Ok(KeyId::of(bytes.as_flattened()))
}

impl<P: Protocol> Source<P> {
    #[inline(always)]
    fn find_id(
        &self,
        reader: &mut RequestReader<'_, '_, P>,
        route: Option<&str>,
    ) -> Result<KeyId, KeyError> {
        let value = self.read(reader, route)?;
        Ok(self.compute_id(value, reader.ipv6_prefix))
    }

    #[inline(always)]
    fn read<'v, 'r: 'v>(
        &self,
        reader: &mut RequestReader<'r, '_, P>,
        route: Option<&'v str>,
    ) -> Result<Value<'v>, KeyError> {
        let request = reader.request;
        let from_text = |text: &'v str| Value::Text(text.as_bytes());
        let from_id = |id: Option<KeyId>| id.map(Value::Id).ok_or(KeyError::Missing);
        match self {
            Self::Overall => Ok(Value::Id(KeyId::OVERALL)),
            Self::Address => {
                (reader.resolve_address().map(Value::Address)).ok_or(KeyError::MissingAddress)
            }
            Self::Host if let Some(authority) = request.authority() => Ok(from_text(authority)),
            Self::Host => match get_unique_header(request, "host") {
                Err(KeyError::Missing) if reader.has_default_host => Ok(Value::Id(KeyId::OVERALL)),
                result => result.map(Value::Text),
            },
            Self::Route => Ok(from_text(route.or(request.route()).unwrap_or_default())),
            Self::Extension => from_id(request.extension().copied()),
            Self::Header(name) => get_unique_header(request, name).map(Value::Text),
            Self::Attribute { name, .. } => {
                (request.attribute(name).map(from_text)).ok_or(KeyError::MissingAttribute)
            }
            Self::Function(find) => from_id(find(request)),
        }
    }

    #[inline(always)]
    fn compute_id(&self, value: Value<'_>, ipv6_prefix: u8) -> KeyId {
        match value {
            Value::Id(id) => id,
            Value::Address(address) => address.to_key(ipv6_prefix),
            Value::Text(text) => self.hash_text(text),
        }
    }

    fn hash_text(&self, text: &[u8]) -> KeyId {
        match self {
            Self::Host => hash_authority(text),
            Self::Header(name) => {
                // `Bearer x` and `bEARER  x` are one credential, and must share one count.
                let scheme_length = (&**name == "authorization")
                    .then(|| text.iter().position(u8::is_ascii_whitespace))
                    .flatten();
                let id = KeyId::of(text[scheme_length.unwrap_or(0)..].trim_ascii());
                // A client chooses its headers, so one must never have a signed-in user's id.
                KeyId::from_bits(u128::from_be_bytes(id.to_bytes()) ^ 1)
            }
            Self::Attribute { name, is_fallback } if *is_fallback => {
                let ids = [KeyId::of(name.as_bytes()), KeyId::of(text)];
                KeyId::of(ids.map(KeyId::to_bytes).as_flattened())
            }
            _ => KeyId::of(text),
        }
    }
}

/// With two different values, a client could show one to the rule and the other to the handler.
fn get_unique_header<'r>(request: &'r impl Request, name: &str) -> Result<&'r [u8], KeyError> {
    let mut values = request.header_values(name).map(<[u8]>::trim_ascii);
    let first = values.next().unwrap_or_default();
    if values.any(|other| other != first) {
        Err(KeyError::Ambiguous)
    } else if first.is_empty() {
        Err(KeyError::Missing)
    } else {
        Ok(first)
    }
}

/// Ignores user information, letter case, a trailing dot and the ports 80 and 443.
fn hash_authority(authority: &[u8]) -> KeyId {
    let authority = String::from_utf8_lossy(authority);
    let host_and_port = authority.rsplit('@').next().unwrap_or_default();
    let (host, port) = match host_and_port.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => (host, port.parse::<u16>().ok()),
        _ => (host_and_port, None),
    };
    let mut text = SmallVec::<u8, 64>::from(host.trim_end_matches('.').as_bytes());
    text.make_ascii_lowercase();
    if let Some(port) = port.filter(|port| !matches!(port, 80 | 443)) {
        text.push(b':');
        text.extend(itoa::Buffer::new().format(port).as_bytes());
    }
    KeyId::of(text)
}

impl<P: Protocol> FromStr for Key<P> {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let parse_source = |words: &[&str]| {
            let (kind, arguments) = words.split_first()?;
            Some(match (&*kind.to_ascii_lowercase(), arguments) {
                ("address" | "ip", []) => Self::address(),
                ("overall" | "global" | "none", []) => Self::overall(),
                ("host", []) => Self::host(),
                ("route", []) => Self::route(),
                ("extension", []) => Self::from_source(Source::Extension),
                ("header", [name]) => Self::header(name),
                ("attribute", [name]) => Self::attribute(name),
                _ => return None,
            })
        };
        let parse_combination = |words: &[&str]| {
            let parts = words.split(|word| word.eq_ignore_ascii_case("and"));
            parts.map(parse_source).reduce(|a, b| Some(a?.and(b?)))?
        };
        let spaced = text.replace(':', " ");
        let words: Vec<_> = spaced.split_whitespace().collect();
        let alternatives = words.split(|word| word.eq_ignore_ascii_case("or"));
        let key = (alternatives.map(parse_combination)).reduce(|a, b| Some(a?.or(b?)));
        let key = key.flatten().ok_or_else(|| {
            format!(
                "{text:?} is not a key; write address, overall, host, route, extension, header:NAME \
                 or attribute:NAME, as in \"header:x-api-key and route or address\""
            )
        });
        (key.and_then(|key| key.check().map(|()| key))).map_err(|e| ConfigError::new("key", e))
    }
}

/// Says what a request must have, for error messages. It shows no values.
impl<P: Protocol> fmt::Display for Key<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |source: &Source<P>| match source {
            Source::Overall => "no key".to_owned(),
            Source::Address => "a client address".to_owned(),
            Source::Host => "a host".to_owned(),
            Source::Route => "a route".to_owned(),
            Source::Header(name) => format!("one {name} header"),
            Source::Attribute { name, .. } => format!("the attribute {name}"),
            Source::Extension | Source::Function(_) => "the caller's identity".to_owned(),
        };
        let alternatives = (self.alternatives.iter())
            .map(|sources| Vec::from_iter(sources.iter().map(describe)).join(" and "));
        f.write_str(&Vec::from_iter(alternatives).join(" or "))
    }
}

impl<P: Protocol> fmt::Debug for Key<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Key({self})")
    }
}

/// One key of a rule, as an operator names it: the text, number or address that a request would
/// have, an array of those for a combined key, or a [`KeyId`].
///
/// Under a key with fallbacks, an IP address names the `address` alternative, and any other value
/// the first alternative with as many parts.
#[derive(Clone)]
pub struct KeyValue(KeyValueKind);

#[derive(Clone)]
enum KeyValueKind {
    Id(KeyId),
    Parts(Vec<String>),
}

impl From<KeyId> for KeyValue {
    fn from(id: KeyId) -> Self {
        Self(KeyValueKind::Id(id))
    }
}

impl<T: ToString> From<&[T]> for KeyValue {
    fn from(parts: &[T]) -> Self {
        Self(KeyValueKind::Parts(
            parts.iter().map(T::to_string).collect(),
        ))
    }
}

impl<T: ToString, const N: usize> From<[T; N]> for KeyValue {
    fn from(parts: [T; N]) -> Self {
        parts[..].into()
    }
}

macro_rules! from_single_parts {
    ($($part:ty),*) => {$(
        impl From<$part> for KeyValue {
            fn from(part: $part) -> Self {
                [part].into()
            }
        }
    )*};
}

from_single_parts!(
    &str, &String, String, IpAddr, i32, i64, u32, u64, u128, usize
);

impl fmt::Debug for KeyValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("KeyValue(..)")
    }
}
