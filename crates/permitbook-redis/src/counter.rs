//! One shared limit's settings in this process, and the calls on one of its keys.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use hashbrown::HashMap;
use permitbook::{
    ConfigError, Headroom, Keyed, Limit, Order, Reason, Refusal, Reservation, WithLimit,
};
use permitbook_core::{LimiterName, QueueConfig};

use crate::dispatch::Dispatcher;
use crate::key::{Digest, KeyHasher, Keyspace, StoredKey};
use crate::outage::Policy;
use crate::script::{Answer, Call, MAX_DURATION, Operation, Part, ScriptLimit, Status};
use crate::stats::Reporter;
use crate::{Error, Few, lock};

/// Clearing the cache at this size costs one more round trip for each overridden key.
const MAX_CACHED_OVERRIDES: usize = 16_384;
/// How often a call is sent, if its key's override turns out to have changed each time.
pub(crate) const MAX_OVERRIDE_ATTEMPTS: usize = 4;

pub(crate) struct Counter {
    pub dispatcher: Arc<Dispatcher>,
    pub name: Arc<str>,
    pub space: Arc<Keyspace>,
    pub reporter: Reporter,
    hasher: KeyHasher,
    /// The digest of the key that an overall limit uses.
    overall_digest: Digest,
    state: Mutex<State>,
    /// Decides in an outage. Each key is given its limit when it is used.
    fallback: OnceLock<Keyed<Digest>>,
}

/// What can change while a limiter is in use.
#[derive(Clone)]
pub(crate) struct Settings {
    pub limit: Arc<ScriptLimit>,
    pub tiers: Vec<(Arc<str>, Arc<ScriptLimit>)>,
    pub queue: QueueConfig,
    pub headroom: Headroom,
    pub policy: Policy,
}

pub(crate) struct State {
    pub settings: Settings,
    pub is_closed: bool,
    /// The overrides that Redis has reported. It checks them on each decision.
    overrides: HashMap<Digest, Arc<ScriptLimit>>,
}

impl Counter {
    pub fn new(
        dispatcher: Arc<Dispatcher>,
        hasher: KeyHasher,
        overall_key: &[u8],
        reporter: Reporter,
        space: Keyspace,
        settings: Settings,
    ) -> Self {
        Self {
            dispatcher,
            name: reporter.name.clone(),
            space: Arc::new(space),
            reporter,
            overall_digest: hasher.digest(overall_key),
            hasher,
            state: Mutex::new(State {
                settings,
                is_closed: false,
                overrides: HashMap::new(),
            }),
            fallback: OnceLock::new(),
        }
    }

    pub fn lock_state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn is_overall(&self, digest: Digest) -> bool {
        digest == self.overall_digest
    }

    pub fn get_key(self: &Arc<Self>, key: &[u8], choice: LimitChoice) -> Key {
        Key {
            counter: self.clone(),
            digest: self.hasher.digest(key),
            choice,
        }
    }

    /// Converts `limit` for this counter.
    ///
    /// # Errors
    /// If Redis cannot count it, or only one of it and the current limit is a concurrency limit.
    pub fn convert_limit(&self, limit: &Limit) -> Result<ScriptLimit, ConfigError> {
        let current = self.lock_state().settings.limit.clone();
        let limit = ScriptLimit::new(limit, current.hold_life)?;
        if limit.counts_leases() != current.counts_leases() {
            let problem = "cannot change between a concurrency limit and a timed one";
            return Err(ConfigError::new("limit", problem));
        }
        Ok(limit)
    }

    /// Adds the limiter's name and the sizes to `refusal`.
    pub fn describe_refusal(&self, refusal: Refusal, permits: u64, capacity: u64) -> Refusal {
        (refusal.with_sizes(permits, capacity)).with_limiter_name(LimiterName::new(&self.name))
    }
}

/// Which limit applies to a key that has no override.
#[derive(Clone)]
#[cfg_attr(not(feature = "http"), expect(dead_code))]
pub(crate) enum LimitChoice {
    Default,
    /// By name, so that a waiter follows a change of rules.
    Tier(Arc<str>),
    Custom(Arc<ScriptLimit>),
}

/// One user's key in one limiter. Its calls are queued at once, not when their futures are polled.
#[derive(Clone)]
pub(crate) struct Key {
    pub counter: Arc<Counter>,
    pub digest: Digest,
    choice: LimitChoice,
}

impl Key {
    pub fn dispatcher(&self) -> &Arc<Dispatcher> {
        &self.counter.dispatcher
    }

    pub fn to_stored(&self) -> StoredKey {
        StoredKey {
            space: self.counter.space.clone(),
            digest: self.digest,
        }
    }

    pub fn get_limit<'a>(&'a self, state: &'a State) -> &'a Arc<ScriptLimit> {
        let Settings { limit, tiers, .. } = &state.settings;
        state
            .overrides
            .get(&self.digest)
            .unwrap_or(match &self.choice {
                LimitChoice::Default => limit,
                LimitChoice::Tier(name) => {
                    (tiers.iter().find(|(tier, _)| tier == name)).map_or(limit, |(_, limit)| limit)
                }
                LimitChoice::Custom(limit) => limit,
            })
    }

    pub fn build_part(&self, amount: u64) -> Part {
        self.build_part_locked(&self.counter.lock_state(), amount)
    }

    pub fn build_part_locked(&self, state: &State, amount: u64) -> Part {
        let limit = self.get_limit(state);
        Part {
            key: self.to_stored(),
            limit: limit.clone(),
            priority: 0,
            kept: state.settings.headroom.count_permits(limit.size),
            amount,
            holds: false,
            order: state.settings.queue.order(),
            ahead: 0,
            queue_id: 0,
        }
    }

    /// Records the key's override, if `status` reports one that the call lacked. Returns whether
    /// it does, and the call must be sent again.
    ///
    /// # Errors
    /// If this process cannot apply the override.
    pub fn learn_override(&self, status: &Status) -> Result<bool, Error> {
        let Status::Overridden(text) = status else {
            return Ok(false);
        };
        if text.is_empty() {
            self.counter.lock_state().overrides.remove(&self.digest);
            return Ok(true);
        }
        let limit = text
            .parse()
            .and_then(|limit| self.counter.convert_limit(&limit));
        let mut limit = limit
            .map_err(|error| {
                Error::permanent(format!(
                    "a key's override, {text:?}, cannot be applied: {error}"
                ))
            })
            .inspect_err(|error| self.dispatcher().health.record_error(error))?;
        (limit.override_text, limit.changed_at) = (Some(text.clone()), Some(Duration::MAX));
        let overrides = &mut self.counter.lock_state().overrides;
        if overrides.len() >= MAX_CACHED_OVERRIDES {
            overrides.clear();
        }
        overrides.insert(self.digest, Arc::new(limit));
        Ok(true)
    }

    /// If Redis does not answer, the fallback is charged instead.
    pub fn charge(&self, permits: u64) -> impl Future<Output = Result<(), Error>> + use<> {
        let (key, result) = (self.clone(), self.send(Operation::Charge, permits, &[]));
        async move { result.await.inspect_err(|_| key.charge_fallback(permits)) }
    }

    /// The fallback is paused too, or an outage would end the pause.
    pub fn pause(&self, duration: Duration) -> impl Future<Output = Result<(), Error>> + use<> {
        self.with_fallback(|fallback, key| fallback.pause_key_for(key, duration));
        let micros = duration.min(MAX_DURATION).as_nanos().div_ceil(1000);
        self.send(Operation::Pause, micros as u64, &[])
    }

    pub fn resume(&self) -> impl Future<Output = Result<(), Error>> + use<> {
        self.with_fallback(|fallback, key| fallback.resume_key(key));
        self.send_and_notify(Operation::Resume, &[])
    }

    pub fn reset(&self) -> impl Future<Output = Result<(), Error>> + use<> {
        self.with_fallback(|fallback, key| fallback.reset(key));
        self.send_and_notify(Operation::Reset, &[])
    }

    pub fn set_override(
        &self,
        limit: Option<&Limit>,
    ) -> impl Future<Output = Result<(), Error>> + use<> {
        let to_text = |limit: &Limit| self.counter.convert_limit(limit).map(|_| limit.to_string());
        let result = limit.map(to_text).transpose().map(|text| {
            self.send_and_notify(Operation::Override, text.unwrap_or_default().as_bytes())
        });
        async {
            result
                .map_err(|error| Error::permanent(error.to_string()))?
                .await
        }
    }

    /// Has this process's waiters call again. That call queues behind whatever freed the permits.
    pub fn notify_waiters(&self) {
        self.dispatcher()
            .connection
            .notify_waiters(self.to_stored().id());
    }

    pub fn charge_fallback(&self, permits: u64) {
        self.with_fallback(|fallback, key| fallback.charge(key, permits));
    }

    /// Holds `permits` under the outage policy's local limit.
    ///
    /// # Errors
    /// Its refusal. That is `Unavailable` if there is no such limit, or if Redis might have granted
    /// what it never can.
    pub fn reserve_fallback(&self, permits: u64) -> Result<Reservation<'static>, Refusal> {
        let result = self
            .with_fallback(|fallback, key| Ok(fallback.try_reserve(key, permits)?.into_owned()));
        let is_temporary =
            |refusal: &Refusal| matches!(refusal.reason(), Reason::Exhausted | Reason::Paused);
        match result {
            Some(Ok(reservation)) => Ok(reservation),
            Some(Err(refusal)) if is_temporary(&refusal) => Err(refusal),
            _ => Err(Reason::Unavailable.into()),
        }
    }

    fn with_fallback<T>(
        &self,
        operation: impl FnOnce(&Keyed<Digest>, &WithLimit<'_, Digest>) -> T,
    ) -> Option<T> {
        let state = self.counter.lock_state();
        let limit = state
            .settings
            .policy
            .get_local_limit(&self.get_limit(&state).source)?;
        drop(state);
        let fallback = self.counter.fallback.get_or_init(|| {
            let mut builder = Keyed::builder(limit.clone())
                .queue(0, Order::OldestFirst)
                .silent();
            if let Some(clock) = &self.dispatcher().time.manual {
                builder = builder.clock(clock.clone());
            }
            builder.build().expect("the local limit was validated")
        });
        Some(operation(fallback, &WithLimit::new(&self.digest, &limit)))
    }

    fn send_and_notify(
        &self,
        operation: Operation,
        data: &[u8],
    ) -> impl Future<Output = Result<(), Error>> + use<> {
        let result = self.send(operation, 0, data);
        self.notify_waiters();
        result
    }

    fn send(
        &self,
        operation: Operation,
        amount: u64,
        data: &[u8],
    ) -> impl Future<Output = Result<(), Error>> + use<> {
        let call = Call::new(operation, data, Few::from([self.build_part(amount)]));
        let answer = self.dispatcher().send(call);
        async { answer.await.map(drop) }
    }
}

/// Passes each part of `answer` to its key's [`learn_override`](Key::learn_override).
pub(crate) fn learn_overrides<'a>(
    keys: impl IntoIterator<Item = &'a Key>,
    answer: &Answer,
) -> Result<bool, Error> {
    let mut must_resend = false;
    for (key, part) in keys.into_iter().zip(&answer.parts) {
        must_resend |= key.learn_override(&part.status)?;
    }
    Ok(must_resend)
}
