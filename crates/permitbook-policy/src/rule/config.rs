//! Rules as they are written in a configuration file.

use std::collections::BTreeMap;
use std::fmt;

use permitbook::ConfigError;
use serde::{Deserialize, Deserializer, de};

use super::{Rule, RuleLimit};
use crate::key::Key;
use crate::request::Protocol;
use crate::store::OnOutage;

/// Unknown fields are errors: a misspelled `paths` would otherwise widen the rule unnoticed.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RuleConfig {
    name: String,
    key: Option<String>,
    limit: RuleLimit,
    #[serde(default)]
    tiers: BTreeMap<String, RuleLimit>,
    exempt_tiers: Option<Strings>,
    cost: Option<u64>,
    #[serde(default)]
    settle_later: bool,
    methods: Option<Strings>,
    paths: Option<Strings>,
    except_paths: Option<Strings>,
    routes: Option<Strings>,
    addresses: Option<Strings>,
    except_addresses: Option<Strings>,
    count_statuses: Option<Statuses>,
    except_statuses: Option<Statuses>,
    reset_statuses: Option<Statuses>,
    status: Option<u16>,
    queue: Option<QueueConfig>,
    max_keys: Option<usize>,
    on_outage: Option<OutageConfig>,
    #[serde(default)]
    shadow: bool,
    #[serde(default)]
    hidden: bool,
    #[serde(default)]
    local: bool,
    #[serde(default)]
    ignore_pauses: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct QueueConfig {
    size: u64,
    timeout: String,
    #[serde(default)]
    newest_first: bool,
    priority: Option<Strings>,
    fair_by: Option<String>,
    #[serde(default)]
    weights: BTreeMap<String, u16>,
    #[serde(default)]
    headroom: f64,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "expected \"refuse\", \"allow\" or a table such as { local_share = 0.5 }"
)]
enum OutageConfig {
    Word(String),
    Share { local_share: f64 },
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Strings {
    One(String),
    Many(Vec<String>),
}

impl Strings {
    fn into_vec(self) -> Vec<String> {
        match self {
            Self::One(one) => vec![one],
            Self::Many(many) => many,
        }
    }
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "expected a status such as 401, a class such as \"5xx\", or a list of those"
)]
enum Statuses {
    Number(u16),
    Text(String),
    Many(Vec<Statuses>),
}

impl Statuses {
    fn expand(self) -> Result<Vec<u16>, String> {
        match self {
            Self::Number(status) => Ok(vec![status]),
            Self::Text(text) => match text.trim().to_ascii_lowercase().as_bytes() {
                [class @ b'1'..=b'5', b'x', b'x'] => {
                    let first = u16::from(class - b'0') * 100;
                    Ok((first..first + 100).collect())
                }
                _ => (text.trim().parse().map(|status| vec![status]))
                    .map_err(|_| format!("{text:?} is not a status such as 401 or \"5xx\"")),
            },
            Self::Many(many) => {
                let lists: Result<Vec<_>, _> = many.into_iter().map(Self::expand).collect();
                Ok(lists?.concat())
            }
        }
    }
}

impl<'de> Deserialize<'de> for RuleLimit {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;

        impl de::Visitor<'_> for Visitor {
            type Value = RuleLimit;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a limit such as \"100/min\", \"deny\" or \"unlimited\"")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<RuleLimit, E> {
                match &*text.trim().to_ascii_lowercase() {
                    "deny" => Ok(RuleLimit::Deny),
                    "unlimited" => Ok(RuleLimit::Unlimited),
                    _ => text.parse().map(RuleLimit::Counted).map_err(E::custom),
                }
            }
        }

        deserializer.deserialize_str(Visitor)
    }
}

/// Any token is a method to HTTP, but a rule for `POTS` or `ALL` would limit nothing.
fn is_known_method(name: &str) -> bool {
    const METHODS: &str = "GET HEAD POST PUT DELETE CONNECT OPTIONS TRACE PATCH QUERY PURGE \
                           PROPFIND PROPPATCH MKCOL COPY MOVE LOCK UNLOCK REPORT SEARCH";
    (METHODS.split(' ')).any(|method| method.eq_ignore_ascii_case(name.trim()))
}

impl RuleConfig {
    fn into_rule<P: Protocol>(self) -> Result<Rule<P>, ConfigError> {
        let list = |strings: Option<Strings>| strings.into_iter().flat_map(Strings::into_vec);
        let mut rule = Rule::with_rule_limit(&self.name, Key::overall(), self.limit);
        for (name, limit) in self.tiers {
            rule = rule.add_tier(&name, limit);
        }
        match self.key {
            Some(text) => rule.key = text.parse()?,
            None if rule.counted_limits().next().is_none() => {}
            None => return Err(rule.build_error("key", "missing field `key`")),
        }
        if matches!(&self.routes, Some(Strings::Many(routes)) if routes.is_empty()) {
            let problem = "the list is empty; leave `routes` out for all";
            return Err(rule.build_error("routes", problem));
        }
        rule = list(self.exempt_tiers).fold(rule, Rule::exempt_tier);
        rule = list(self.paths).fold(rule, Rule::path);
        rule = list(self.except_paths).fold(rule, Rule::except_path);
        rule = list(self.routes).fold(rule, Rule::route);
        for name in list(self.methods) {
            if !is_known_method(&name) {
                let problem = format!("{name:?} is not a method; leave `methods` out for all");
                return Err(rule.build_error("methods", problem));
            }
            rule = rule.method(name);
        }
        rule.conditions.addresses = self.addresses.map(Strings::into_vec);
        rule.conditions.except_addresses = self.except_addresses.map(Strings::into_vec);

        let expand = |field, statuses: Option<Statuses>| {
            let statuses = statuses.map(Statuses::expand).transpose();
            statuses.map_err(|problem| rule.build_error(field, problem))
        };
        rule.statuses = super::StatusRules {
            count: expand("count_statuses", self.count_statuses)?,
            except: expand("except_statuses", self.except_statuses)?,
            reset: expand("reset_statuses", self.reset_statuses)?,
        };
        if let Some(queue) = self.queue {
            let text = queue.timeout;
            let timeout = humantime::parse_duration(&text.trim().to_lowercase()).map_err(|_| {
                rule.build_error("queue", format!("{text:?} is not a time such as \"500ms\""))
            })?;
            rule = rule.queue(queue.size, timeout);
            if queue.newest_first {
                rule = rule.newest_first();
            }
            if let Some(tiers) = queue.priority {
                rule = rule.priority(tiers.into_vec());
            }
            if let Some(text) = queue.fair_by {
                let key = text
                    .parse()
                    .map_err(|error| rule.build_error("fair_by", error))?;
                rule = rule.fair_by(key);
            }
            for (tier, weight) in queue.weights {
                rule = rule.weight(tier, weight);
            }
            rule = rule.headroom(queue.headroom);
        }
        rule.on_outage = match self.on_outage {
            None => None,
            Some(OutageConfig::Share { local_share }) => Some(OnOutage::LocalShare(local_share)),
            Some(OutageConfig::Word(word)) => match &*word.trim().to_ascii_lowercase() {
                "refuse" => Some(OnOutage::Refuse),
                "allow" => Some(OnOutage::Allow),
                _ => {
                    let forms = "\"refuse\", \"allow\" or a table such as { local_share = 0.5 }";
                    return Err(rule.build_error("on_outage", format!("{word:?} is not {forms}")));
                }
            },
        };
        rule.cost = self.cost.unwrap_or(1);
        rule.status = self.status;
        rule.max_keys = self.max_keys;
        rule.settles_later = self.settle_later;
        rule.is_shadow = self.shadow;
        rule.is_hidden = self.hidden;
        rule.is_local = self.local;
        rule.ignores_pauses = self.ignore_pauses;
        rule.validate()?;
        Ok(rule)
    }
}

impl<'de, P: Protocol> Deserialize<'de> for Rule<P> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // A format adds the position of this rule only to errors that a visitor returns.
        struct Visitor<P>(std::marker::PhantomData<P>);

        impl<'de, P: Protocol> de::Visitor<'de> for Visitor<P> {
            type Value = Rule<P>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a rule, with a name, a key and a limit")
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Rule<P>, A::Error> {
                let config = RuleConfig::deserialize(de::value::MapAccessDeserializer::new(map))?;
                config.into_rule().map_err(de::Error::custom)
            }
        }

        deserializer.deserialize_map(Visitor(std::marker::PhantomData))
    }
}
