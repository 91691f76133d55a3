//! The headers that tell a client about its limits.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response};
use permitbook::{CalendarUnit, Limit, LimitKind, Quota};
use permitbook_policy::store::{Claim, LimitChoice, PerRule};
use permitbook_policy::{Admission, CompiledCounter};

const RATELIMIT: HeaderName = HeaderName::from_static("ratelimit");
const RATELIMIT_POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const X_LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const X_REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const X_RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

const SEPARATOR: &[u8; 2] = b", ";

/// The parameters for the permits that remain, and for the seconds until there are more.
type ParameterPair = (&'static [u8; 3], &'static [u8; 3]);
const REVISION_10: ParameterPair = (b";r=", b";t=");
const REVISION_12: ParameterPair = (b";a=", b";w=");

/// The largest integer that a structured field may hold (RFC 9651).
const MAX_INTEGER: u64 = 999_999_999_999_999;

/// Four parameters of three bytes and 15 digits, and a separator.
const MAX_ITEM_SUFFIX_LENGTH: usize = 4 * (3 + 15) + SEPARATOR.len();
/// Enough for three rules with names of up to 20 bytes.
const STACK_BUFFER_LENGTH: usize = 288;

/// Which headers tell clients about their limits. `Retry-After` is sent whatever the choice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Deserialize),
    serde(rename_all = "kebab-case")
)]
#[non_exhaustive]
pub enum Fields {
    /// `RateLimit-Policy: "name";q=100;w=60` and `RateLimit: "name";r=50;t=30;a=50;w=30` for every
    /// rule. Clients of revisions 10 to 12 of the IETF draft each ignore the other pair.
    #[default]
    Ietf,
    /// The same with only `r` and `t`, as in revisions 10 and 11.
    Ietf10,
    /// The same with only `a` and `w`, as in revision 12.
    Ietf12,
    /// `X-RateLimit-Limit`, `-Remaining` and `-Reset` (seconds from now), for the rule with the
    /// fewest requests left.
    #[cfg_attr(feature = "serde", serde(rename = "x-ratelimit"))]
    XRateLimit,
    /// Both [`Ietf`](Self::Ietf) and [`XRateLimit`](Self::XRateLimit).
    Both,
    /// None of them.
    Off,
}

/// Whole seconds, rounded up so that a client that waits this long is not early.
#[inline]
pub(super) fn seconds_up(duration: Duration) -> u64 {
    let part = u64::from(duration.subsec_nanos() > 0);
    duration.as_secs().saturating_add(part).min(MAX_INTEGER)
}

/// Printable ASCII as a quoted string, which is the same in a structured field and in JSON.
pub(super) fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}

#[inline(always)]
pub(super) fn header_value(text: impl Into<Bytes>) -> HeaderValue {
    HeaderValue::from_maybe_shared(text.into()).expect("rule names are checked to be printable")
}

/// A value of `RateLimit-Policy` that is two words, and so is cheap to keep with a request.
#[derive(Clone)]
enum PolicyValue {
    /// Threads can clone it without a shared reference count.
    Interned(&'static HeaderValue),
    Formatted(Box<HeaderValue>),
}

impl PolicyValue {
    fn new(text: impl Into<Bytes>) -> Self {
        Self::Formatted(Box::new(header_value(text)))
    }

    /// It leaks each distinct `text`, up to a bound on the total.
    fn intern(text: String) -> Self {
        const MAX_LEAKED_BYTES: usize = 256 * 1024;
        static VALUES: Mutex<(BTreeMap<&str, &HeaderValue>, usize)> =
            Mutex::new((BTreeMap::new(), 0));
        let (values, leaked_bytes) = &mut *VALUES.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(value) = values.get(&*text) {
            return Self::Interned(value);
        } else if *leaked_bytes + text.len() > MAX_LEAKED_BYTES {
            return Self::new(text);
        }
        *leaked_bytes += text.len();
        let text = Box::leak(text.into_boxed_str());
        let value = Box::leak(Box::new(HeaderValue::from_static(text)));
        values.insert(text, value);
        Self::Interned(value)
    }

    #[inline]
    fn as_value(&self) -> &HeaderValue {
        match self {
            Self::Interned(value) => value,
            Self::Formatted(value) => value,
        }
    }
}

/// The parts of the fields that are the same for every request.
pub(super) struct FieldWriter {
    /// Empty if the IETF fields are not sent.
    parameters: &'static [ParameterPair],
    x_ratelimit: bool,
    /// In the order of the counters. It is `None` for one that clients are not told about.
    templates: Vec<Option<HeaderTemplate>>,
    /// The counters of a request that every rule counts by default, and their policies as one value.
    default_policy: (Vec<usize>, PolicyValue),
}

struct HeaderTemplate {
    quoted_name: String,
    /// The capacity and policy of the default limit, and then of each tier.
    policies: Vec<(u64, PolicyValue)>,
}

impl HeaderTemplate {
    #[inline(always)]
    fn get_policy(&self, claim: &Claim, quota: Option<&Quota>) -> PolicyValue {
        let index = match &claim.target.limit {
            LimitChoice::Default => 0,
            LimitChoice::Tier(index) => index + 1,
            LimitChoice::Custom(limit) => return self.format_policy(Some(limit), quota),
        };
        match &self.policies[index] {
            (capacity, policy) if !is_overridden(*capacity, quota) => policy.clone(),
            _ => self.format_policy(None, quota),
        }
    }

    /// Of an override, only the capacity is known.
    #[inline(never)]
    fn format_policy(&self, limit: Option<&Limit>, quota: Option<&Quota>) -> PolicyValue {
        let parameters = match limit {
            Some(limit) if limit.check().is_ok() && !is_overridden(limit.capacity(), quota) => {
                format_policy_parameters(limit)
            }
            _ => format!("q={}", quota.map_or(0, |q| q.limit.min(MAX_INTEGER))),
        };
        PolicyValue::new(format!("{};{parameters}", self.quoted_name))
    }
}

/// A quota's limit is 0 for a key that could not be stored.
#[inline]
fn is_overridden(capacity: u64, quota: Option<&Quota>) -> bool {
    quota.is_some_and(|quota| quota.limit != capacity && quota.limit != 0)
}

impl FieldWriter {
    pub(super) fn new(form: Fields, counters: &[CompiledCounter]) -> Self {
        let parameters: &[_] = match form {
            Fields::Ietf | Fields::Both => &[REVISION_10, REVISION_12],
            Fields::Ietf10 => &[REVISION_10],
            Fields::Ietf12 => &[REVISION_12],
            Fields::XRateLimit | Fields::Off => &[],
        };
        let (mut default_counters, mut default_policies) = (Vec::new(), Vec::new());
        let mut create_template = |index, compiled: &CompiledCounter| {
            let name = quoted(&compiled.counter().rule);
            let format = |limit| format!("{name};{}", format_policy_parameters(limit));
            if compiled.counter().pool.is_none() {
                default_counters.push(index);
                default_policies.push(format(&compiled.counter().limit));
            }
            HeaderTemplate {
                policies: (compiled.list_limits())
                    .map(|(_, limit)| (limit.capacity(), PolicyValue::intern(format(limit))))
                    .collect(),
                quoted_name: name,
            }
        };
        let templates = (counters.iter().enumerate())
            .map(|(index, c)| c.is_visible().then(|| create_template(index, c)))
            .collect();
        let default_policies = PolicyValue::intern(default_policies.join(", "));
        Self {
            parameters,
            x_ratelimit: matches!(form, Fields::XRateLimit | Fields::Both),
            templates,
            default_policy: (default_counters, default_policies),
        }
    }

    /// Shadow rules are left out, since a well-behaved client would obey them.
    #[inline(always)]
    pub(super) fn write(&self, admission: &Admission, values: &mut FieldValues) {
        let quotas = admission.quotas();
        let visible = (admission.claims().iter().enumerate()).filter_map(|(index, claim)| {
            let template = self.templates[claim.target.counter].as_ref()?;
            Some((template, claim, quotas.get(index)))
        });
        if !self.parameters.is_empty() {
            values.policy = self.select_policy(visible.clone());
            values.remaining =
                self.format_remaining(visible.clone().filter_map(|(t, _, q)| Some((t, q?))));
        }
        if self.x_ratelimit {
            let known = visible.filter_map(|(_, claim, quota)| Some((claim, quota?)));
            let tightest = known.min_by_key(|(claim, quota)| {
                let requests_left = quota.remaining / claim.cost.max(1);
                (requests_left, std::cmp::Reverse(quota.more_in))
            });
            values.tightest = tightest.map(|(_, quota)| Box::new(*quota));
        }
    }

    #[inline(always)]
    fn select_policy<'a>(
        &self,
        visible: impl Iterator<Item = (&'a HeaderTemplate, &'a Claim, Option<&'a Quota>)> + Clone,
    ) -> Option<PolicyValue> {
        let mut rest = visible.clone();
        let (template, claim, quota) = rest.next()?;
        if rest.next().is_none() {
            return Some(template.get_policy(claim, quota));
        }
        let default_counters = visible.clone().map(|(template, claim, quota)| {
            let is_default = matches!(claim.target.limit, LimitChoice::Default)
                && !is_overridden(template.policies[0].0, quota);
            is_default.then_some(&claim.target.counter)
        });
        if default_counters.eq(self.default_policy.0.iter().map(Some)) {
            return Some(self.default_policy.1.clone());
        }
        let policies: PerRule<_> = visible.map(|(t, c, q)| t.get_policy(c, q)).collect();
        let texts: PerRule<_> = policies
            .iter()
            .map(|policy| policy.as_value().as_bytes())
            .collect();
        Some(PolicyValue::new(texts.join(&SEPARATOR[..])))
    }

    /// The text is written on the stack and then copied, which takes one allocation of the exact size.
    #[inline(always)]
    fn format_remaining<'a>(
        &self,
        known: impl Iterator<Item = (&'a HeaderTemplate, &'a Quota)> + Clone,
    ) -> Option<HeaderValue> {
        let max_length = (known.clone())
            .map(|(template, _)| template.quoted_name.len() + MAX_ITEM_SUFFIX_LENGTH)
            .sum();
        let (mut stack_buffer, mut heap_buffer);
        let text: &mut [u8] = if max_length <= STACK_BUFFER_LENGTH {
            stack_buffer = [0; STACK_BUFFER_LENGTH];
            &mut stack_buffer
        } else {
            heap_buffer = vec![0; max_length];
            &mut heap_buffer
        };
        let mut length = 0;
        for (template, quota) in known {
            length += write_bytes(&mut text[length..], template.quoted_name.as_bytes());
            let seconds = quota.more_in.map(seconds_up);
            for &(remaining_name, seconds_name) in self.parameters {
                length += write_parameter(&mut text[length..], remaining_name, quota.remaining);
                if let Some(seconds) = seconds {
                    length += write_parameter(&mut text[length..], seconds_name, seconds);
                }
            }
            length += write_bytes(&mut text[length..], SEPARATOR);
        }
        HeaderValue::from_bytes(&text[..length.checked_sub(SEPARATOR.len())?]).ok()
    }
}

/// Writes `bytes` at the start of `buffer`, and returns their length.
#[inline(always)]
fn write_bytes(buffer: &mut [u8], bytes: &[u8]) -> usize {
    buffer[..bytes.len()].copy_from_slice(bytes);
    bytes.len()
}

/// Writes a parameter such as `;r=50` at the start of `buffer`, and returns its length.
#[inline(always)]
fn write_parameter(buffer: &mut [u8], name: &[u8; 3], number: u64) -> usize {
    let mut number = number.min(MAX_INTEGER);
    let start = write_bytes(buffer, name);
    let end = start + number.max(1).ilog10() as usize + 1;
    for digit in buffer[start..end].iter_mut().rev() {
        *digit = b'0' + (number % 10) as u8;
        number /= 10;
    }
    end
}

fn format_policy_parameters(limit: &Limit) -> String {
    let size = limit.capacity().min(MAX_INTEGER);
    let (permits, period) = match *limit.kind() {
        LimitKind::Concurrency { .. } | LimitKind::Adaptive { .. } => {
            return format!("q={size};qu=\"concurrent-requests\"");
        }
        _ if limit.is_manual() => return format!("q={size}"),
        LimitKind::TokenBucket {
            limit,
            per_period,
            period,
        } => (per_period.min(limit), period),
        LimitKind::FixedWindow { limit, window }
        | LimitKind::SlidingWindow { limit, window, .. } => (limit, window),
        LimitKind::Rate { permits, per, .. } => (permits, per),
        LimitKind::AtMost { limit, span } => (limit, span),
        // A month or a year has no fixed length.
        LimitKind::Calendar { limit, ref window } => match window.unit() {
            CalendarUnit::Hour => (limit, Duration::from_hours(1)),
            CalendarUnit::Day => (limit, Duration::from_hours(24)),
            CalendarUnit::Week => (limit, Duration::from_hours(24 * 7)),
            _ => return format!("q={size}"),
        },
        _ => return format!("q={size}"),
    };
    // A window is whole seconds, and long enough for a burst: what is left never exceeds `q`.
    let (permits, period) = (u128::from(permits), period.as_nanos());
    let refill = period.saturating_mul(size.into()).div_ceil(permits);
    let window = (refill.max(period).div_ceil(NANOS)).min(MAX_INTEGER.into());
    let quota = (permits.saturating_mul(window * NANOS) / period).min(MAX_INTEGER.into());
    format!("q={};w={window}", quota.max(size.into()))
}

const NANOS: u128 = 1_000_000_000;

/// One request's fields, as they stood when it was decided.
#[derive(Default)]
pub(super) struct FieldValues {
    policy: Option<PolicyValue>,
    remaining: Option<HeaderValue>,
    tightest: Option<Box<Quota>>,
}

impl FieldValues {
    /// A redirect gets no fields: with nothing left, a client would wait before it followed it.
    #[inline(always)]
    pub(super) fn move_to_response<B>(&mut self, response: &mut Response<B>) {
        if !response.status().is_redirection() {
            self.move_to(response.headers_mut());
        }
    }

    #[inline(always)]
    pub(super) fn move_to(&mut self, headers: &mut HeaderMap) {
        // Both are lists, so those of an inner layer or an upstream server stay.
        if let Some(policy) = self.policy.take() {
            headers.append(RATELIMIT_POLICY, policy.as_value().clone());
        }
        if let Some(remaining) = self.remaining.take() {
            headers.append(RATELIMIT, remaining);
        }
        if let Some(quota) = self.tightest.take() {
            add_x_ratelimit(&quota, headers);
        }
    }
}

fn add_x_ratelimit(quota: &Quota, headers: &mut HeaderMap) {
    let inner = headers.get(X_REMAINING).and_then(|v| v.to_str().ok());
    if inner.is_some_and(|left| left.parse().is_ok_and(|n: u64| n <= quota.remaining)) {
        return;
    }
    headers.insert(X_LIMIT, quota.limit.into());
    headers.insert(X_REMAINING, quota.remaining.into());
    match quota.more_in {
        Some(more_in) => headers.insert(X_RESET, seconds_up(more_in).into()),
        None => headers.remove(X_RESET),
    };
}
