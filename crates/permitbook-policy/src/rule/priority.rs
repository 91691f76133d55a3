//! A rule's priorities, fair queueing and headroom.

use std::num::NonZeroU16;
use std::sync::Arc;

use permitbook::{Headroom, Limit, Tenant};

use super::{FieldError, Rule, fail, is_same_name};
use crate::key::{Key, KeyError, RequestReader};
use crate::rejection::Cause;
use crate::request::Protocol;

/// The settings that order a rule's queue, apart from arrival.
#[derive(Clone)]
pub(crate) struct Scheduling<P: Protocol> {
    /// Tier names, highest first.
    pub(crate) priority: Option<Vec<Arc<str>>>,
    pub(crate) fair_by: Option<Key<P>>,
    pub(crate) weights: Vec<(Arc<str>, u16)>,
    pub(crate) headroom: f64,
}

impl<P: Protocol> Default for Scheduling<P> {
    fn default() -> Self {
        Self {
            priority: None,
            fair_by: None,
            weights: Vec::new(),
            headroom: 0.0,
        }
    }
}

impl<P: Protocol> Scheduling<P> {
    /// Whether any request can have a priority or a tenant.
    #[inline]
    pub(crate) fn is_enabled(&self) -> bool {
        self.priority.is_some() || self.fair_by.is_some()
    }
}

/// Priorities and fair queueing. Each of these needs a [`queue`](Self::queue).
impl<P: Protocol> Rule<P> {
    /// Serves requests of these [tiers](Self::tier) first, in the order listed. All others come last.
    ///
    /// A request evicts those of a lower priority from a full queue. Listing a tier here gives it no
    /// limit or pool of its own.
    pub fn priority(mut self, tiers: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let names = tiers.into_iter().map(|name| name.as_ref().trim().into());
        (self.scheduling.priority.get_or_insert_default()).extend(names);
        self
    }

    /// Shares the permits equally among the values of `tenant` that are waiting at one priority.
    ///
    /// A full queue evicts from the tenant that has the most queued. Requests that lack the key, or
    /// have several values for it, count as one tenant.
    pub fn fair_by(mut self, tenant: Key<P>) -> Self {
        self.scheduling.fair_by = Some(tenant);
        self
    }

    /// Under [`fair_by`](Self::fair_by), gives each tenant of the tier `name` a share of `weight`
    /// instead of 1.
    pub fn weight(mut self, name: impl AsRef<str>, weight: u16) -> Self {
        (self.scheduling.weights).push((name.as_ref().trim().into(), weight));
        self
    }

    /// Keeps `share` of each limit, from 0 to below 1, for the tiers that
    /// [`priority`](Self::priority) lists.
    pub fn headroom(mut self, share: f64) -> Self {
        self.scheduling.headroom = share;
        self
    }

    /// Returns the request's priority and tenant. `route` is the rule's pattern that matched.
    #[inline(never)]
    pub(crate) fn classify(
        &self,
        reader: &mut RequestReader<'_, '_, P>,
        route: Option<&str>,
    ) -> Result<(u8, Tenant), Cause> {
        let Scheduling {
            priority,
            fair_by,
            weights,
            ..
        } = &self.scheduling;
        let tier = self.find_tier_name(reader.request).map(str::trim);
        let is_tier = |name: &str| tier.is_some_and(|tier| is_same_name(name, tier));
        let rank = (priority.iter().flatten().rev()).position(|name| is_tier(name));
        let tenant = match fair_by.as_ref().map(|key| key.find(reader, route)) {
            Some(Ok(id)) => Tenant::new(id),
            Some(Err(KeyError::MissingAddress)) => return Err(Cause::NoPeerAddress),
            _ => Tenant::ANONYMOUS,
        };
        let weight = (weights.iter().find(|(name, _)| is_tier(name)))
            .and_then(|(_, weight)| NonZeroU16::new(*weight));
        Ok((
            rank.map_or(0, |rank| rank as u8 + 1),
            weight.map_or(tenant, |weight| tenant.with_weight(weight)),
        ))
    }

    pub(super) fn check_scheduling(&self) -> Result<(), FieldError> {
        let Scheduling {
            priority,
            fair_by,
            weights,
            headroom,
        } = &self.scheduling;
        if self.scheduling.is_enabled() && self.queue.is_none() {
            let field = if priority.is_some() {
                "priority"
            } else {
                "fair_by"
            };
            return fail(field, "it needs a queue, with a size and a timeout");
        }
        match priority {
            Some(names) if !(1..=u8::MAX.into()).contains(&names.len()) => {
                let count = names.len();
                return fail(
                    "priority",
                    format!("it lists {count} tiers, but must list 1 to 255"),
                );
            }
            Some(names) => super::check_tier_names("priority", names.iter())?,
            None if *headroom != 0.0 => {
                return fail(
                    "headroom",
                    "no request could use it; list tiers in `priority`",
                );
            }
            None => {}
        }
        match fair_by {
            Some(key) if key.is_overall() => {
                return fail("fair_by", "`overall` would make all requests one tenant");
            }
            Some(key) => key.check().map_err(|problem| ("fair_by", problem))?,
            None if !weights.is_empty() => return fail("weights", "they need `fair_by`"),
            None => {}
        }
        if let Some((name, _)) = weights.iter().find(|(_, weight)| *weight == 0) {
            return fail(
                "weights",
                format!("tier {name:?} has weight 0, but it must be at least 1"),
            );
        }
        super::check_tier_names("weights", weights.iter().map(|(name, _)| name))?;
        self.counted_limits()
            .try_for_each(|limit| self.check_headroom(limit))
    }

    fn check_headroom(&self, limit: &Limit) -> Result<(), FieldError> {
        let headroom = Headroom::new(self.scheduling.headroom, limit);
        let headroom = headroom.map_err(|error| ("headroom", error.to_string()))?;
        let usable = limit.capacity() - headroom.count_permits(limit.capacity());
        if self.cost_by.is_none() && self.cost > usable {
            let problem = format!(
                "it leaves {usable} permits of `{limit}`, and the cost is {}",
                self.cost
            );
            return fail("headroom", problem);
        }
        Ok(())
    }
}
