//! The one Lua script, what is sent to it and what it answers.

mod limit;
mod source;

use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use permitbook::{Order, Quota, Reason};
use smallvec::SmallVec;

pub(crate) use self::limit::{MAX_DURATION, ScriptLimit};
pub(crate) use self::source::SCRIPT_SHA;
pub use self::source::SCRIPT_SOURCE;
use crate::key::{KeyId, StoredKey};
use crate::time::Time;
use crate::{Error, Few};

/// A key outlives its state by this much, since expiry and scripts read the clock separately.
const EXPIRY_MARGIN: Duration = Duration::from_secs(1);
/// Keys expire in real time, however slowly a test moves its clock.
const MANUAL_EXPIRY_MARGIN: Duration = Duration::from_secs(3600);
const ANSWER_BYTES: usize = 43;

pub(crate) type HoldId = [u8; 16];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    /// Charges or holds every part's amount, or nothing. The data is the id of the holds.
    Take = 1,
    /// Answers as a refused `Take` would.
    Look,
    /// Holds permits for waiters, and updates this process's entry in the key's queue. The data is
    /// from [`encode_waiters`]. In the answer, `more_in` is the time until the next call is due, and
    /// `wait_alone` is `None` if a settlement or another process's waiter could shorten `wait`.
    Serve,
    Charge,
    /// The amount is in microseconds.
    Pause,
    Resume,
    Reset,
    /// The data is the hold's id.
    Renew,
    /// Removes the hold whose id is the data. It charges `amount`, or `ahead` if there is none.
    Settle,
    /// The data is the limit as text, or empty.
    Override,
}

/// One atomic step.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Call {
    pub operation: Operation,
    /// If false, the answer to a grant has no figures.
    pub needs_quotas: bool,
    pub data: SmallVec<u8, 16>,
    pub parts: Few<Part>,
}

#[derive(Clone, Debug)]
pub(crate) struct Part {
    pub key: StoredKey,
    pub limit: Arc<ScriptLimit>,
    pub amount: u64,
    /// Whether a grant is held instead of charged.
    pub holds: bool,
    pub order: Order,
    pub priority: u8,
    /// The permits that a request or waiter of priority 0 must leave available.
    pub kept: u64,
    /// The permits of this process's waiters who come first: they must be left over.
    pub ahead: u64,
    /// The id of this process's entry in the key's queue, which `ahead` replaces, or 0.
    pub queue_id: u64,
}

impl Part {
    /// Returns the most permits that a request of `priority` can ever be granted.
    pub fn compute_max_request(&self, priority: u8) -> u64 {
        self.limit.size - self.kept * u64::from(priority == 0)
    }
}

impl PartialEq for Part {
    fn eq(&self, other: &Self) -> bool {
        let get_numbers = |part: &Self| {
            (
                part.amount,
                part.holds,
                part.order,
                part.priority,
                part.kept,
                part.ahead,
                part.queue_id,
            )
        };
        self.key == other.key
            && self.limit == other.limit
            && get_numbers(self) == get_numbers(other)
    }
}

impl Call {
    pub fn new(operation: Operation, data: &[u8], parts: Few<Part>) -> Self {
        Self {
            operation,
            needs_quotas: true,
            data: data.into(),
            parts,
        }
    }

    /// Whether `next` can be sent by adding one to this call's count.
    pub fn is_repeated_by(&self, next: &Call) -> bool {
        self.operation == Operation::Take
            && self == next
            && self.parts.iter().all(|part| part.amount > 0)
    }
}

/// All the waiters of one priority in a [`Operation::Serve`].
pub(crate) struct LevelRecord {
    pub priority: u8,
    pub permits: u64,
    pub first_permits: u64,
    pub first_age: Duration,
    pub last_age: Duration,
}

/// One waiter in a [`Operation::Serve`].
pub(crate) struct WaiterRecord {
    /// The index of its priority's [`LevelRecord`].
    pub level_index: u8,
    pub age: Duration,
    pub permits: u64,
    pub hold_id: HoldId,
}

/// Where the script sends a queue's notifications: the channel's id, and the message.
pub(crate) type QueueAddress = (u64, KeyId);

/// Encodes the first `waiters` of a queue, of which `offered_count` may be granted.
/// `levels` describe the whole queue, highest priority first.
pub(crate) fn encode_waiters(
    (channel_id, key_id): QueueAddress,
    levels: &[LevelRecord],
    waiters: &[WaiterRecord],
    offered_count: usize,
) -> Vec<u8> {
    let mut data = Vec::with_capacity(28 + 33 * (levels.len() + waiters.len()));
    data.extend(channel_id.to_be_bytes());
    data.extend(key_id.to_le_bytes());
    data.extend((offered_count as u16).to_le_bytes());
    data.extend((levels.len() as u16).to_le_bytes());
    for level in levels {
        data.push(level.priority);
        write_number(&mut data, level.permits);
        write_number(&mut data, level.first_permits);
        write_duration(&mut data, level.first_age);
        write_duration(&mut data, level.last_age);
    }
    for waiter in waiters {
        data.push(waiter.level_index);
        write_duration(&mut data, waiter.age);
        write_number(&mut data, waiter.permits);
        data.extend(waiter.hold_id);
    }
    data
}

fn write_number(buffer: &mut Vec<u8>, number: u64) {
    buffer.extend((number as f64).to_le_bytes());
}

fn write_duration(buffer: &mut Vec<u8>, duration: Duration) {
    write_number(buffer, duration.as_micros() as u64);
}

fn write_bytes(buffer: &mut Vec<u8>, bytes: &[u8]) {
    buffer.extend((bytes.len() as u16).to_le_bytes());
    buffer.extend_from_slice(bytes);
}

#[derive(Clone, Debug)]
pub(crate) struct Answer {
    /// How many of the call's repeats or waiters were granted: the first so many.
    pub granted_count: u16,
    /// When it was decided, or a little after, on this process's clock. Its waits count from then.
    pub decided_at: Duration,
    pub parts: Few<PartAnswer>,
}

#[derive(Clone, Debug)]
pub(crate) struct PartAnswer {
    pub status: Status,
    /// The capacity of the limit that was applied.
    pub capacity: u64,
    pub remaining: u64,
    pub more_in: Option<Duration>,
    /// The retry time of a part that refuses, if time will make room.
    pub wait: Option<Duration>,
    /// The same with no waiter and no hold.
    pub wait_alone: Option<Duration>,
    pub paused_for: Option<Duration>,
}

impl PartAnswer {
    pub fn is_refused(&self) -> bool {
        self.status == Status::Refused
    }

    /// Returns the reason of a part that refuses.
    pub fn get_reason(&self) -> Reason {
        self.paused_for
            .map_or(Reason::Exhausted, |_| Reason::Paused)
    }

    pub fn to_quota(&self) -> Quota {
        Quota {
            limit: self.capacity,
            remaining: self.remaining,
            more_in: self.more_in,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    Ok,
    Refused,
    HoldMissing,
    Unreadable,
    /// The call did nothing, because the key's override is not the one that the call had. This is
    /// its limit as text, or empty if it has none.
    Overridden(Arc<str>),
    /// The server's time is in none of the calendar windows that the call listed.
    ClockSkew,
}

impl Answer {
    /// Returns the answer that repeat number `index` of `call` would have had on its own.
    pub fn select_repeat(&self, index: u16, call: &Call) -> Answer {
        let mut answer = self.clone();
        if call.operation != Operation::Take {
            return answer;
        }
        answer.granted_count = u16::from(index < self.granted_count);
        if let Some(granted_later) = self.granted_count.checked_sub(index + 1) {
            for (part_answer, part) in answer.parts.iter_mut().zip(&call.parts) {
                part_answer.remaining += u64::from(granted_later) * part.amount;
            }
        }
        answer
    }
}

/// The keys and the argument of one run of the script.
pub(crate) struct Invocation {
    pub keys: Vec<Vec<u8>>,
    pub argument: Vec<u8>,
}

impl Invocation {
    /// Packs calls, each with its count. The server's clock decides unless `time` is manual.
    pub fn new(calls: &[(&Call, u16)], time: &Time, now: Duration) -> Self {
        let mut keys = Vec::with_capacity(calls.len());
        let mut key_numbers = HashMap::with_capacity(calls.len());
        let mut get_key_number = |key: &StoredKey| {
            *key_numbers.entry(key.id()).or_insert_with(|| {
                keys.push(key.name());
                keys.len() as u16
            })
        };
        let mut limits: Few<&Arc<ScriptLimit>> = Few::new();
        let mut body = Vec::with_capacity(49 * calls.len());
        for &(call, repeats) in calls {
            body.extend([call.operation as u8, call.needs_quotas.into()]);
            body.extend(repeats.to_le_bytes());
            body.push(call.parts.len() as u8);
            write_bytes(&mut body, &call.data);
            for part in &call.parts {
                let limit_index = (limits.iter())
                    .position(|limit| **limit == part.limit)
                    .unwrap_or_else(|| {
                        limits.push(&part.limit);
                        limits.len() - 1
                    });
                let tier_key = part.limit.tier_space.clone().map(|space| StoredKey {
                    space,
                    digest: part.key.digest,
                });
                body.extend(get_key_number(&part.key).to_le_bytes());
                body.extend(tier_key.map_or(0, |key| get_key_number(&key)).to_le_bytes());
                body.extend((limit_index as u16 + 1).to_le_bytes());
                let direction: i8 = if part.order == Order::OldestFirst {
                    1
                } else {
                    -1
                };
                body.extend([direction.cast_unsigned(), part.holds.into(), part.priority]);
                for number in [part.amount, part.ahead, part.queue_id, part.kept] {
                    write_number(&mut body, number);
                }
            }
        }

        let mut argument = Vec::with_capacity(18 + 35 * limits.len() + body.len());
        if time.manual.is_some() {
            write_duration(&mut argument, time.get_unix_time());
            write_duration(&mut argument, MANUAL_EXPIRY_MARGIN);
        } else {
            argument.extend((-1f64).to_le_bytes());
            write_duration(&mut argument, EXPIRY_MARGIN);
        }
        argument.extend((limits.len() as u16).to_le_bytes());
        for limit in limits {
            limit.encode(&mut argument, time, now);
        }
        argument.extend(body);
        Self { keys, argument }
    }
}

/// Splits the script's reply into one answer for each of `calls`.
pub(crate) fn decode_answers(
    reply: &[u8],
    calls: &[(&Call, u16)],
    decided_at: Duration,
) -> Result<Vec<Answer>, Error> {
    let malformed = || Error::new("the reply from Redis is not the limiter script's");
    let part_count: usize = calls.iter().map(|(call, _)| call.parts.len()).sum();
    let (records, mut overrides) =
        (reply.split_at_checked(part_count * ANSWER_BYTES)).ok_or_else(malformed)?;
    let mut records = records.as_chunks::<ANSWER_BYTES>().0;
    let mut answers = Vec::with_capacity(calls.len());
    for (call, _) in calls {
        let call_records;
        (call_records, records) = records.split_at(call.parts.len());
        let parts = (call_records.iter().zip(&call.parts))
            .map(|(record, part)| decode_part(record, part.limit.size, &mut overrides));
        answers.push(Answer {
            granted_count: u16::from_le_bytes([call_records[0][0], call_records[0][1]]),
            decided_at,
            parts: parts.collect::<Option<_>>().ok_or_else(malformed)?,
        });
    }
    Ok(answers)
}

fn decode_part(
    record: &[u8; ANSWER_BYTES],
    capacity: u64,
    overrides: &mut &[u8],
) -> Option<PartAnswer> {
    let numbers = record[3..].as_chunks::<8>().0;
    let [remaining, more_in, wait, wait_alone, pause] =
        [0, 1, 2, 3, 4].map(|index| f64::from_le_bytes(numbers[index]));
    let to_duration = |micros: f64| (micros > 0.0).then(|| Duration::from_micros(micros as u64));
    let status = match record[2] {
        0 => Status::Ok,
        1 => Status::Refused,
        2 => Status::HoldMissing,
        3 => Status::Unreadable,
        4 => {
            let length = u16::from_le_bytes(overrides.split_off(..2)?.try_into().ok()?);
            Status::Overridden(
                str::from_utf8(overrides.split_off(..length.into())?)
                    .ok()?
                    .into(),
            )
        }
        5 => Status::ClockSkew,
        _ => return None,
    };
    Some(PartAnswer {
        status,
        capacity,
        remaining: remaining as u64,
        more_in: to_duration(more_in),
        wait: to_duration(wait),
        wait_alone: to_duration(wait_alone),
        paused_for: to_duration(pause),
    })
}
