//! The encoding of snapshots, as `docs/snapshot-format.md` specifies it. The order and the types of
//! the fields here are part of the format.

use std::collections::BTreeMap;

use permitbook_core::time::{MAX_PERIOD, Nanos};
use permitbook_core::{
    Accounting, AlgorithmState, AnyAlgorithm, Limit, LimitKind, SavedProgress, SavedUsage,
};
use serde::{Deserialize, Serialize};

use super::{Snapshot, SnapshotError, SnapshotErrorKind};
use crate::clock::{AlgorithmFactory, TimeSource};

const MAGIC: &[u8; 8] = b"PERMITBK";
const VERSION: u32 = 1;

/// A limiter that is restored at a later time would have less than 73 years left to run.
const MAX_SAVED_TIME: Nanos = MAX_PERIOD / 2 * 3;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Header {
    pub(crate) has_keys: bool,
    /// The limiter's time. No state in the snapshot has been advanced further.
    pub(crate) time: Nanos,
    pub(crate) unix_time: Nanos,
    pub(crate) paused_until: Nanos,
    pub(crate) replenish_count: u64,
    /// The first is a `Limiter`'s limit, or a `Keyed`'s default.
    pub(crate) limits: Vec<SavedLimit>,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct SavedLimit {
    pub(crate) source: u8,
    /// `None` for a key that is exempt.
    text: Option<String>,
    manual_steps: u64,
    reduction: Option<(Nanos, u64)>,
    pub(crate) initial_usage: Option<Usage>,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Usage {
    used: u64,
    timestamp: Nanos,
    history: Vec<(u64, Nanos)>,
    lockout: Option<(Nanos, u64)>,
}

/// One key, or the state of a `Limiter`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Entry<'a> {
    pub(crate) key: &'a [u8],
    pub(crate) limit_index: usize,
    pub(crate) paused_until: Nanos,
    pub(crate) usage: Usage,
}

impl Header {
    /// Call it after every state has been copied. `copied_at` is the latest of their times.
    pub(crate) fn new(
        clock: &TimeSource,
        copied_at: Nanos,
        limits: Vec<SavedLimit>,
    ) -> Result<Self, SnapshotError> {
        let build_error = || {
            SnapshotError::new(
                SnapshotErrorKind::Unsupported,
                "`Clock::unix_time` panicked",
            )
        };
        Ok(Self {
            has_keys: false,
            time: clock.now().max(copied_at),
            unix_time: clock.read_unix_time().ok_or_else(build_error)?,
            paused_until: 0,
            replenish_count: 0,
            limits,
        })
    }

    /// Checks that this is the header of a `Keyed` if `has_keys`, and otherwise of a `Limiter`.
    pub(crate) fn check(&self, has_keys: bool) -> Result<(), SnapshotError> {
        if self.has_keys != has_keys {
            let name = |has_keys| if has_keys { "Keyed" } else { "Limiter" };
            let (found, expected) = (name(self.has_keys), name(has_keys));
            let message = format!("expected the snapshot of a `{expected}`, found a `{found}`");
            return Err(SnapshotError::new(SnapshotErrorKind::Mismatch, message));
        }
        if self.limits.is_empty() || self.time > MAX_SAVED_TIME || self.replenish_count > MAX_PERIOD
        {
            return Err(SnapshotError::corrupt("its header is out of range"));
        }
        Ok(())
    }
}

impl SavedLimit {
    pub(crate) fn new(algorithm: &AnyAlgorithm) -> Result<Self, SnapshotError> {
        let limit = algorithm.to_limit();
        Self::check_supported(&limit)?;
        let progress = algorithm.save_progress();
        Ok(Self {
            source: 0,
            text: (algorithm.accounting() != Accounting::Unlimited).then(|| limit.to_string()),
            manual_steps: progress.manual_steps,
            reduction: progress.reduction,
            initial_usage: None,
        })
    }

    pub(crate) fn check_supported(limit: &Limit) -> Result<(), SnapshotError> {
        if matches!(limit.kind(), LimitKind::Custom(_)) {
            let message = "the state of a custom limit cannot be saved";
            return Err(SnapshotError::new(SnapshotErrorKind::Unsupported, message));
        }
        Ok(())
    }

    pub(crate) fn to_algorithm(
        &self,
        factory: &AlgorithmFactory,
    ) -> Result<AnyAlgorithm, SnapshotError> {
        let Some(text) = &self.text else {
            return Ok(AnyAlgorithm::unlimited());
        };
        let algorithm = (text.parse()).and_then(|limit| factory.create_algorithm(&limit));
        let algorithm = algorithm.map_err(|error| {
            let message = format!("a saved limit cannot be restored: {error}");
            SnapshotError::new(SnapshotErrorKind::Mismatch, message)
        })?;
        let progress = SavedProgress {
            manual_steps: self.manual_steps,
            reduction: self.reduction,
        };
        let build_error = || SnapshotError::corrupt(format!("the limit `{text}` is out of range"));
        algorithm.restore_progress(progress).ok_or_else(build_error)
    }
}

impl Usage {
    pub(crate) fn new(state: &AlgorithmState) -> Self {
        let saved = SavedUsage::new(state);
        Self {
            used: saved.used,
            timestamp: saved.timestamp,
            history: saved.history,
            lockout: saved.lockout,
        }
    }

    pub(crate) fn into_state(
        self,
        algorithm: &AnyAlgorithm,
        saved_at: Nanos,
    ) -> Result<AlgorithmState, SnapshotError> {
        let saved = SavedUsage {
            used: self.used,
            timestamp: self.timestamp,
            history: self.history,
            lockout: self.lockout,
        };
        algorithm.restore_usage(&saved, saved_at).ok_or_else(|| {
            let limit = algorithm.to_limit();
            SnapshotError::corrupt(format!("a usage is not possible under `{limit}`"))
        })
    }
}

impl<'a> Entry<'a> {
    pub(crate) fn write_to(&self, bytes: &mut Vec<u8>) {
        append(self, bytes);
    }

    pub(crate) fn read_from(bytes: &mut &'a [u8]) -> Result<Self, SnapshotError> {
        take(bytes)
    }
}

fn append(value: &impl Serialize, bytes: &mut Vec<u8>) {
    postcard::to_extend(value, bytes).expect("the format's own types always serialize");
}

fn take<'a, T: Deserialize<'a>>(bytes: &mut &'a [u8]) -> Result<T, SnapshotError> {
    let (value, rest) = postcard::take_from_bytes(bytes).map_err(SnapshotError::corrupt)?;
    *bytes = rest;
    Ok(value)
}

pub(super) fn encode_file<'a>(
    sections: impl ExactSizeIterator<Item = (&'a str, &'a Snapshot)>,
) -> Vec<u8> {
    let mut bytes = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
    append(&sections.len(), &mut bytes);
    for (name, snapshot) in sections {
        append(
            &(name, &snapshot.header, snapshot.entries.len()),
            &mut bytes,
        );
        bytes.reserve(snapshot.entries.len() + size_of::<u32>());
        bytes.extend_from_slice(&snapshot.entries);
    }
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

pub(super) fn decode_file(bytes: &[u8]) -> Result<BTreeMap<String, Snapshot>, SnapshotError> {
    let mut body = check_envelope(bytes)?;
    let mut sections = BTreeMap::new();
    for _ in 0..take::<usize>(&mut body)? {
        let (name, header, entries): (&str, Header, &[u8]) = take(&mut body)?;
        let entries = entries.to_vec();
        if (sections.insert(name.to_owned(), Snapshot { header, entries })).is_some() {
            let cause = format!("it has the section {name:?} twice");
            return Err(SnapshotError::corrupt(cause));
        }
    }
    if !body.is_empty() {
        return Err(SnapshotError::corrupt("bytes follow its last section"));
    }
    Ok(sections)
}

/// Checks the magic number, the checksum and the version, and returns the bytes between them.
fn check_envelope(bytes: &[u8]) -> Result<&[u8], SnapshotError> {
    if !MAGIC.starts_with(&bytes[..bytes.len().min(MAGIC.len())]) {
        let message = "the data is not a snapshot: it does not start with `PERMITBK`";
        return Err(SnapshotError::new(SnapshotErrorKind::Corrupt, message));
    }
    let build_length_error =
        || SnapshotError::corrupt(format!("it has only {} bytes", bytes.len()));
    let (covered, checksum) = bytes.split_last_chunk().ok_or_else(build_length_error)?;
    let (version, body) = (covered.get(MAGIC.len()..))
        .and_then(<[u8]>::split_first_chunk)
        .ok_or_else(build_length_error)?;
    if crc32fast::hash(covered) != u32::from_le_bytes(*checksum) {
        let cause = "its checksum does not match, so it was truncated, edited or copied as text";
        return Err(SnapshotError::corrupt(cause));
    }
    match u32::from_le_bytes(*version) {
        VERSION => Ok(body),
        version => Err(SnapshotError::new(
            SnapshotErrorKind::UnsupportedVersion,
            format!("the snapshot has format version {version}, but this release reads {VERSION}"),
        )),
    }
}
