//! The sections of a state file, one for each counter.

use std::time::Duration;

use permitbook::SnapshotSet;

use crate::store::Counter;

/// The section of a rule that no longer exists is kept this long, in case the rule is restored.
const MAX_UNUSED_AGE: Duration = Duration::from_hours(24 * 32);

/// Two counters have the same name if one [continues](Counter::continues) the other.
pub(super) fn format_name(counter: &Counter) -> String {
    let scope = if counter.is_keyed { "keyed" } else { "overall" };
    let kind = if counter.limit.counts_leases() {
        "concurrency"
    } else {
        "timed"
    };
    // A rule's name has no tab.
    let pool = counter.pool.as_deref().unwrap_or_default();
    format!("{scope}\t{kind}\t{}\t{pool}", counter.rule)
}

pub(super) fn remove_used(sections: &SnapshotSet, counters: &[Counter]) -> SnapshotSet {
    let used_names: Vec<_> = counters.iter().map(format_name).collect();
    filter_sections(sections, |name, _| {
        !used_names.iter().any(|used| used == name)
    })
}

pub(super) fn remove_stale(sections: &SnapshotSet, unix_time: Duration) -> SnapshotSet {
    filter_sections(sections, |_, saved_at| {
        unix_time.saturating_sub(saved_at) <= MAX_UNUSED_AGE
    })
}

fn filter_sections(sections: &SnapshotSet, keeps: impl Fn(&str, Duration) -> bool) -> SnapshotSet {
    let mut kept = SnapshotSet::new();
    for (name, snapshot) in sections.iter().filter(|(n, s)| keeps(n, s.unix_time())) {
        kept.insert(name, snapshot.clone());
    }
    kept
}
