//! The report of a change of rules.

use std::fmt;

use crate::request::Protocol;
use crate::rule::Rule;

/// What a change of rules did. Its `Display` form is one line, for a log.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RuleChanges {
    /// The names of the new rules.
    pub added: Vec<String>,
    /// The names of the rules that no longer exist.
    pub removed: Vec<String>,
    /// The name of each changed rule, with the names of its changed fields.
    pub changed: Vec<(String, Vec<&'static str>)>,
}

impl RuleChanges {
    pub(crate) fn between<P: Protocol>(old: &[&Rule<P>], new: &[&Rule<P>]) -> Self {
        let mut changes = Self::default();
        for rule in new {
            let earlier = old.iter().find(|earlier| earlier.name == rule.name);
            match earlier.map(|earlier| rule.list_changed_fields(earlier)) {
                None => changes.added.push(rule.name().to_owned()),
                Some(fields) if fields.is_empty() => {}
                Some(fields) => changes.changed.push((rule.name().to_owned(), fields)),
            }
        }
        let removed = (old.iter()).filter(|earlier| new.iter().all(|r| r.name != earlier.name));
        changes.removed = removed.map(|rule| rule.name().to_owned()).collect();
        changes
    }

    /// Whether the rules are the same as before.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl fmt::Display for RuleChanges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            return f.write_str("no change");
        }
        let added = self.added.iter().map(|name| format!("added {name:?}"));
        let removed = self.removed.iter().map(|name| format!("removed {name:?}"));
        let changed = (self.changed.iter())
            .map(|(name, fields)| format!("changed {} of {name:?}", fields.join(", ")));
        f.write_str(&Vec::from_iter(added.chain(removed).chain(changed)).join("; "))
    }
}
