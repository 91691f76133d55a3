//! A request that waits.
//!
//! It waits in the queue of the link that refused it, and gets a hold there. It then asks for its
//! other links in one step, and waits again if one refuses. It waits only while holding links of a
//! lower [rank](Link::compute_rank), so chains cannot deadlock, in one process or across several.

use std::time::Duration;

use permitbook::{Reason, Refusal};

use super::{Failure, Link, Request, look_up, select_refusal};
use crate::error::ErrorKind;
use crate::hold::Hold;
use crate::key::KeyId;
use crate::queue::{Arrival, ChainHolds, LastAttempt, Rejection};
use crate::script::{Answer, Part};

impl Link {
    /// As in a local chain: a user's keys come before overall limits, and timed limits before
    /// concurrency, so that a request which waits for its own quota holds nothing that others need.
    fn compute_rank(&self) -> (bool, bool, KeyId) {
        let counter = &self.key.counter;
        (
            counter.is_overall(self.key.digest),
            counter.space.counts_leases,
            self.key.to_stored().id(),
        )
    }

    fn set_hold(&mut self, hold: Hold) {
        self.is_unanswered = !hold.is_remote();
        self.hold = Some(hold);
    }

    /// A probe never waits.
    fn can_wait(&self) -> bool {
        self.may_wait && self.permits > 0
    }
}

impl Request {
    pub(super) async fn wait(&mut self, timeout: Duration) -> Result<(), Refusal> {
        let started_at = self.dispatcher().time.now();
        let (arrival, deadline) = (Arrival::new(started_at), started_at.saturating_add(timeout));
        loop {
            let admission = self.dispatcher().try_admit_waiter();
            // With no admission, the queue's task waits for one instead.
            let skips_attempt = admission.is_none() && !timeout.is_zero()
                || timeout == Duration::MAX && self.is_behind_waiters();
            let joinable = skips_attempt
                .then(|| self.select_waitable())
                .flatten()
                .filter(|&index| {
                    let Link {
                        key,
                        permits,
                        queues,
                        ..
                    } = &self.links[index];
                    queues.can_join(key, *permits)
                });
            let (index, last_attempt) = if let Some(index) = joinable {
                drop(admission);
                (index, LastAttempt::None)
            } else {
                match self.attempt(admission).await {
                    Ok(()) if self.get_quotas().is_empty() => break,
                    Ok(()) => return Ok(()),
                    Err(Failure::Final(refusal)) => return Err(refusal),
                    Err(Failure::Refused(indices, answer)) => {
                        let refusal = self.select_blocker(&indices, &answer, deadline)?;
                        let ready_at = refusal.retry_after().map(|wait| answer.decided_at + wait);
                        (refusal.link().unwrap_or(0), LastAttempt::Refused(ready_at))
                    }
                    Err(Failure::Unanswered(error)) => match self.select_waitable() {
                        Some(index) if error.kind != ErrorKind::Permanent => {
                            let dispatcher = self.dispatcher();
                            let is_outage =
                                dispatcher.health.is_outage(&error, dispatcher.time.now());
                            (
                                index,
                                if is_outage {
                                    LastAttempt::Failed
                                } else {
                                    LastAttempt::None
                                },
                            )
                        }
                        _ => return self.apply_outage_policy(true),
                    },
                }
            };

            let mut chain_holds = self.take_holds(index, last_attempt, started_at);
            self.pending_link = Some(index);
            let Link {
                key,
                permits,
                queues,
                ..
            } = &self.links[index];
            let result = queues
                .wait(
                    key,
                    *permits,
                    arrival,
                    deadline,
                    last_attempt,
                    &mut chain_holds,
                )
                .await;
            self.restore_holds(chain_holds);
            match result {
                Ok(hold) => self.links[index].set_hold(hold),
                Err(rejection) => return self.end_wait(index, rejection).await,
            }
            if self.links.iter().all(|link| link.hold.is_some()) {
                break;
            }
        }
        self.set_quotas(None);
        if self.quotas.is_some() && !self.links.iter().any(|link| link.is_unanswered) {
            // The holds already count as used.
            self.look_up().await;
        }
        Ok(())
    }

    /// Returns the index of the link with the lowest rank that can still be waited for.
    fn select_waitable(&self) -> Option<usize> {
        let links = self.links.iter().enumerate();
        let waitable = links.filter(|(_, link)| link.hold.is_none() && link.can_wait());
        waitable
            .min_by_key(|(_, link)| link.compute_rank())
            .map(|(index, _)| index)
    }

    /// Whether the request has one link, which Redis would refuse because of this process's waiters.
    fn is_behind_waiters(&self) -> bool {
        let is_behind = |part: Part| part.ahead > 0 && part.amount <= part.limit.size;
        matches!(&self.links[..], [link] if link.build_part().is_ok_and(is_behind))
    }

    /// Asks Redis what remains, unless it is busy with other waiters.
    async fn look_up(&mut self) -> Option<Answer> {
        let admission = self.dispatcher().try_admit_waiter()?;
        let answer = look_up(&self.links, Some(admission)).await.ok()?;
        self.set_quotas(Some(&answer));
        Some(answer)
    }

    /// Returns the refusal of the link to wait for: the slowest.
    ///
    /// # Errors
    /// If a link that refuses cannot be waited for until `deadline`.
    fn select_blocker(
        &self,
        indices: &[usize],
        answer: &Answer,
        deadline: Duration,
    ) -> Result<Refusal, Refusal> {
        let slowest = select_refusal(indices, answer);
        let time_left = deadline.saturating_sub(answer.decided_at);
        let refusing = indices
            .iter()
            .zip(&answer.parts)
            .filter(|(_, part)| part.is_refused());
        let final_reasons = refusing.filter_map(|(&index, part)| {
            let link = &self.links[index];
            let reason = if !link.can_wait() {
                part.get_reason()
            } else if time_left.is_zero() || part.wait_alone > Some(time_left) {
                Reason::TimedOut
            } else if !link.queues.can_join(&link.key, link.permits) {
                Reason::QueueFull
            } else {
                return None;
            };
            Some(Refusal::new(reason, part.wait).at_link(index))
        });
        match final_reasons.fold(None, |reported, refusal| {
            Some(super::prefer(reported, refusal))
        }) {
            // A caller that comes back earlier would be refused by the slowest link.
            Some(refusal) => Err(Refusal::new(refusal.reason(), slowest.retry_after())
                .at_link(refusal.link().unwrap_or(0))),
            None => Ok(slowest),
        }
    }

    /// Removes every hold, and returns those that are kept during a wait for the link at `index`.
    ///
    /// It drops those of a higher rank, or all of them if the wait is longer than the request has
    /// waited so far. Each wait raises that bound, so a chain is not passed over for ever.
    fn take_holds(
        &mut self,
        index: usize,
        last_attempt: LastAttempt,
        started_at: Duration,
    ) -> ChainHolds {
        let now = self.dispatcher().time.now();
        let is_long_wait = matches!(last_attempt, LastAttempt::Refused(Some(ready_at))
            if ready_at.saturating_sub(now) > now.saturating_sub(started_at));
        let rank = self.links[index].compute_rank();
        let mut chain_holds = ChainHolds::new();
        for (link_index, link) in self.links.iter_mut().enumerate() {
            link.is_unanswered = false;
            if let Some(mut hold) = link.hold.take()
                && !is_long_wait
                && link.compute_rank() < rank
            {
                hold.keep_alive();
                chain_holds.push((link_index, hold));
            }
        }
        chain_holds
    }

    /// Returns to their links the holds that were not lost during a wait. They are no longer
    /// renewed, so they expire if the request is not polled during its next call.
    fn restore_holds(&mut self, chain_holds: ChainHolds) {
        for (index, mut hold) in chain_holds {
            if !hold.is_lost() {
                hold.stop_renewal();
                self.links[index].set_hold(hold);
            }
        }
    }

    /// Returns the result of a request that left the queue of the link at `index` without permits.
    async fn end_wait(
        &mut self,
        index: usize,
        Rejection {
            reason,
            is_in_outage,
        }: Rejection,
    ) -> Result<(), Refusal> {
        self.set_quotas(None);
        let refusal = Refusal::from(reason).at_link(index);
        match reason {
            Reason::TimedOut | Reason::QueueFull if is_in_outage => {
                let result = self.apply_outage_policy(true);
                result.map_err(|by_policy| match by_policy.link() {
                    Some(link)
                        if by_policy.reason() != Reason::Unavailable
                            && self.links[link].can_wait() =>
                    {
                        Refusal::new(reason, by_policy.retry_after()).at_link(link)
                    }
                    _ => by_policy,
                })
            }
            Reason::TimedOut | Reason::QueueFull | Reason::Evicted if !is_in_outage => {
                self.links.iter_mut().for_each(|link| link.hold = None);
                let answer = self.look_up().await;
                let wait = answer
                    .and_then(|answer| answer.parts.iter().filter_map(|part| part.wait).max());
                Err(Refusal::new(reason, wait).at_link(index))
            }
            _ => {
                self.links[index].is_unanswered = reason == Reason::Unavailable;
                Err(refusal)
            }
        }
    }
}
