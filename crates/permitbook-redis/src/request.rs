//! One request for permits, from one limiter or several: the decision that every entry point shares.

mod waiting;

use std::sync::Arc;
use std::time::Duration;

use permitbook::{Lease, Quota, Reason, Refusal};
use permitbook_core::RequestClass;

use crate::counter::{Key, MAX_OVERRIDE_ATTEMPTS, learn_overrides};
use crate::dispatch::Dispatcher;
use crate::hold::{Hold, generate_hold_id};
use crate::lease::{GrantedLink, SharedLease};
use crate::outage::Policy;
use crate::queue::Queues;
use crate::script::{Answer, Call, Operation, Part};
use crate::{Error, Few};

/// What a request asks of one limiter.
pub(crate) struct Link {
    pub key: Key,
    pub permits: u64,
    /// Whether a timed limit holds the permits until they are settled.
    pub reserves: bool,
    pub may_wait: bool,
    pub class: RequestClass,
    queues: Queues,
    /// Set once the permits are held for the request.
    hold: Option<Hold>,
    /// Whether the outage policy has decided this link.
    is_unanswered: bool,
}

impl Link {
    /// A link that is charged when it is granted, and may wait if its request does.
    pub fn new(key: Key, queues: Queues, permits: u64) -> Self {
        Self {
            key,
            permits,
            reserves: false,
            may_wait: true,
            class: RequestClass::default(),
            queues,
            hold: None,
            is_unanswered: false,
        }
    }

    /// Whether the permits stay held after the grant.
    pub fn holds(&self) -> bool {
        self.permits > 0 && (self.reserves || self.key.counter.space.counts_leases)
    }

    fn build_part(&self) -> Result<Part, Reason> {
        let state = self.key.counter.lock_state();
        if state.is_closed {
            return Err(Reason::Closed);
        }
        let mut part = self.key.build_part_locked(&state, self.permits);
        drop(state);
        part.holds = self.holds();
        self.queues.describe_waiters(&mut part, self.class.priority);
        Ok(part)
    }
}

pub(crate) struct Request {
    /// At least one. Each has a limiter of its own, and all have the same dispatcher.
    links: Few<Link>,
    /// Only a chain's refusals name a link.
    is_chain: bool,
    /// What remains for each link, if the caller needs that. It is empty if Redis did not say.
    quotas: Option<Few<Quota>>,
    /// The link against which to count the request as cancelled, if it is dropped now.
    pending_link: Option<usize>,
}

/// Why an attempt did not grant the request.
#[expect(
    clippy::large_enum_variant,
    reason = "a flood of refusals must not allocate"
)]
enum Failure {
    /// No wait could help.
    Final(Refusal),
    /// The answer has a part for each of these links.
    Refused(Few<usize>, Answer),
    Unanswered(Error),
}

impl Request {
    pub fn single(link: Link) -> Self {
        Self::new(Few::from([link]), false)
    }

    pub fn chain(links: impl IntoIterator<Item = Link>) -> Self {
        Self::new(links.into_iter().collect(), true)
    }

    fn new(links: Few<Link>, is_chain: bool) -> Self {
        Self {
            links,
            is_chain,
            quotas: None,
            pending_link: None,
        }
    }

    /// Makes every timed link a reservation.
    pub fn into_reserving(mut self) -> Self {
        self.links.iter_mut().for_each(|link| link.reserves = true);
        self
    }

    pub fn update_classes(&mut self, change: impl Fn(&mut RequestClass)) {
        self.links
            .iter_mut()
            .for_each(|link| change(&mut link.class));
    }

    pub fn request_quotas(&mut self) {
        self.quotas = Some(Few::new());
    }

    pub fn get_quotas(&self) -> &[Quota] {
        self.quotas.as_deref().unwrap_or_default()
    }

    /// Decides, waiting up to `timeout` if there is one.
    pub async fn decide(&mut self, timeout: Option<Duration>) -> Result<SharedLease, Refusal> {
        self.pending_link = Some(0);
        let result = match timeout {
            // Boxed, so that the commoner call has a small future.
            Some(timeout) if self.links.iter().any(|link| link.permits > 0) => {
                Box::pin(self.wait(timeout)).await
            }
            _ => match self.attempt(None).await {
                Ok(()) => Ok(()),
                Err(Failure::Final(refusal)) => Err(refusal),
                Err(Failure::Refused(indices, answer)) => Err(select_refusal(&indices, &answer)),
                Err(Failure::Unanswered(_)) => self.apply_outage_policy(false),
            },
        };
        match result {
            Ok(()) => Ok(self.commit()),
            Err(refusal) => Err(self.refuse(refusal)),
        }
    }

    /// Ends the request with `refusal`, counts that, and drops its holds.
    pub fn refuse(&mut self, refusal: Refusal) -> Refusal {
        let index = refusal.link().or(self.pending_link).unwrap_or(0);
        self.pending_link = None;
        let Link {
            key,
            permits,
            class,
            ..
        } = &self.links[index];
        let capacity = match refusal.reason() {
            Reason::TooLarge => key.build_part(0).compute_max_request(class.priority),
            _ => key.get_limit(&key.counter.lock_state()).size,
        };
        let refusal = Refusal::new(refusal.reason(), refusal.retry_after());
        let refusal = key.counter.describe_refusal(refusal, *permits, capacity);
        key.counter.reporter.record_refusal(&refusal);
        for link in self.links.drain(..).filter(|link| link.is_unanswered) {
            link.key.counter.reporter.record_unanswered(false);
        }
        if self.is_chain {
            refusal.at_link(index)
        } else {
            refusal
        }
    }

    fn commit(&mut self) -> SharedLease {
        self.pending_link = None;
        let commit_link = |link: Link| {
            let reporter = &link.key.counter.reporter;
            reporter.record_grant(link.permits);
            if link.is_unanswered {
                reporter.record_unanswered(true);
            }
            let keeps_hold = link.holds();
            GrantedLink::new(link.key, link.permits, link.hold, keeps_hold)
        };
        SharedLease::new(self.links.drain(..).map(commit_link).collect())
    }

    /// Asks Redis once for all the links that have no hold. `admission` is that of a waiter.
    #[expect(clippy::result_large_err, reason = "as for `Failure`")]
    async fn attempt(&mut self, mut admission: Option<Lease<'static>>) -> Result<(), Failure> {
        let indices: Few<usize> = (0..self.links.len())
            .filter(|&index| self.links[index].hold.is_none())
            .collect();
        let dispatcher = self.links[0].key.dispatcher();
        for _ in 0..MAX_OVERRIDE_ATTEMPTS {
            let mut parts = Few::new();
            for &index in &indices {
                let part = self.links[index].build_part();
                parts.push(
                    part.map_err(|reason| Failure::Final(Refusal::from(reason).at_link(index)))?,
                );
            }
            // Redis is asked even then, since the key may have an override with a higher capacity.
            let too_large = parts
                .iter()
                .position(|part| part.amount > part.compute_max_request(part.priority));
            let hold_id = parts.iter().any(|part| part.holds).then(generate_hold_id);
            let sent_at = hold_id.map(|_| dispatcher.time.now()).unwrap_or_default();
            let create_holds = |links: &[Link]| -> Few<_> {
                let holding = indices.iter().filter(|&&index| links[index].holds());
                holding
                    .map(|&index| (index, links[index].key.clone(), links[index].permits))
                    .collect()
            };

            let result = match dispatcher
                .refusal_cache
                .get(&parts, || dispatcher.time.now())
            {
                Some(answer) => {
                    // A flood of refusals would otherwise never yield its thread.
                    tokio::task::coop::consume_budget().await;
                    Ok(answer)
                }
                None => {
                    let mut call = Call::new(
                        Operation::Take,
                        hold_id.as_ref().map_or(&[], |id| id),
                        parts,
                    );
                    call.needs_quotas = self.quotas.is_some();
                    let undo = hold_id.map(|id| {
                        let holds = create_holds(&self.links);
                        let cancel =
                            move |(_, key, permits)| drop(Hold::remote(key, id, permits, sent_at));
                        Box::new(move || holds.into_iter().for_each(cancel)) as _
                    });
                    dispatcher.send_with(call, undo, admission.take()).await
                }
            };
            let keys = indices.iter().map(|&index| &self.links[index].key);
            let result = result.and_then(|answer| Ok((learn_overrides(keys, &answer)?, answer)));
            let answer = match (result, too_large) {
                (Ok((true, _)), _) => continue,
                (_, Some(part)) => {
                    return Err(Failure::Final(
                        Refusal::from(Reason::TooLarge).at_link(indices[part]),
                    ));
                }
                (Ok((false, answer)), None) => answer,
                (Err(error), None) => {
                    self.set_quotas(None);
                    return Err(Failure::Unanswered(error));
                }
            };
            if answer.granted_count == 0 {
                self.set_quotas(Some(&answer));
                return Err(Failure::Refused(indices, answer));
            }
            if let Some(id) = hold_id {
                for (index, key, permits) in create_holds(&self.links) {
                    self.links[index].hold = Some(Hold::remote(key, id, permits, sent_at));
                }
            }
            self.set_quotas(Some(&answer));
            return Ok(());
        }
        Err(Failure::Unanswered(Error::new(
            "the key's override changed during each attempt",
        )))
    }

    /// Records the quotas of `answer`, if it covers every link.
    fn set_quotas(&mut self, answer: Option<&Answer>) {
        if let Some(quotas) = &mut self.quotas {
            let answer = answer.filter(|answer| answer.parts.len() == self.links.len());
            *quotas = answer
                .iter()
                .flat_map(|answer| &answer.parts)
                .map(|part| part.to_quota())
                .collect();
        }
    }

    /// Decides the links that have no hold by their outage policies, without waiting. If the request
    /// `has_waited`, `Allow` grants at the limit's pace.
    fn apply_outage_policy(&mut self, has_waited: bool) -> Result<(), Refusal> {
        let mut reported: Option<Refusal> = None;
        for (index, link) in self
            .links
            .iter_mut()
            .enumerate()
            .filter(|(_, link)| link.hold.is_none())
        {
            link.is_unanswered = true;
            let allows = matches!(link.key.counter.lock_state().settings.policy, Policy::Allow);
            let result = if allows && !(has_waited && link.may_wait) {
                Ok(Hold::unchecked())
            } else {
                (link.key.reserve_fallback(link.permits))
                    .map(|reservation| Hold::local(link.key.clone(), reservation))
            };
            match result.map_err(|refusal| refusal.at_link(index)) {
                Ok(hold) => link.hold = Some(hold),
                Err(refusal) if refusal.reason() == Reason::Unavailable => return Err(refusal),
                Err(refusal) => reported = Some(prefer(reported, refusal)),
            }
        }
        reported.map_or(Ok(()), Err)
    }

    fn dispatcher(&self) -> &Arc<Dispatcher> {
        self.links[0].key.dispatcher()
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if self.pending_link.is_some() {
            self.refuse(Reason::Abandoned.into());
        }
    }
}

fn prefer(reported: Option<Refusal>, refusal: Refusal) -> Refusal {
    reported
        .filter(|reported| reported.has_priority_over(&refusal))
        .unwrap_or(refusal)
}

/// Returns the refusal to report for `answer`, whose parts are those of the links at `indices`.
fn select_refusal(indices: &[usize], answer: &Answer) -> Refusal {
    let refusing = indices
        .iter()
        .zip(&answer.parts)
        .filter(|(_, part)| part.is_refused());
    let refusals =
        refusing.map(|(&index, part)| Refusal::new(part.get_reason(), part.wait).at_link(index));
    let reported = refusals.fold(None, |reported, refusal| Some(prefer(reported, refusal)));
    reported.unwrap_or(Reason::Exhausted.into())
}

/// Returns what remains for each of `links` and when it would be granted, without spending.
///
/// # Errors
/// If Redis does not answer.
pub(crate) async fn look_up(
    links: &[Link],
    mut admission: Option<Lease<'static>>,
) -> Result<Answer, Error> {
    let dispatcher = links[0].key.dispatcher();
    for _ in 0..MAX_OVERRIDE_ATTEMPTS {
        let build_part = |link: &Link| {
            let mut part = link.key.build_part(link.permits);
            link.queues.describe_waiters(&mut part, link.class.priority);
            part
        };
        let call = Call::new(Operation::Look, &[], links.iter().map(build_part).collect());
        let answer = dispatcher.send_with(call, None, admission.take()).await?;
        if !learn_overrides(links.iter().map(|link| &link.key), &answer)? {
            return Ok(answer);
        }
    }
    Err(Error::new("the key's override changed during each attempt"))
}
