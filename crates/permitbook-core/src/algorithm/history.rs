//! The entries of a sliding window before its newest one, oldest first.
//!
//! An entry is two base-128 varints: its permits, and the time from its expiration to the next
//! entry's. That is about 5 bytes, and the first 15 bytes need no second allocation.

use alloc::vec::Vec;

use crate::time::{NEVER, Nanos};

const INLINE_BYTES: usize = 15;
const DIGIT_BITS: u32 = 7;
const CONTINUATION_BIT: u8 = 1 << DIGIT_BITS;

/// Permits that stop counting at the same time.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) permits: u64,
    pub(super) expires_at: Nanos,
}

#[derive(Clone)]
pub(super) struct History {
    /// When the oldest entry expires. `NEVER` if there is none.
    first_expiration: Nanos,
    /// The sum of the entries' permits.
    permits: u64,
    bytes: Bytes,
}

/// Unlike a `SmallVec`, this has a niche, which saves each key with a history 8 bytes.
#[derive(Clone)]
enum Bytes {
    Inline { len: u8, array: [u8; INLINE_BYTES] },
    Heap(Vec<u8>),
}

impl History {
    pub(super) fn new() -> Self {
        Self {
            first_expiration: NEVER,
            permits: 0,
            bytes: Bytes::Inline {
                len: 0,
                array: [0; INLINE_BYTES],
            },
        }
    }

    /// Returns the number of bytes that `entry_count` entries of average size take.
    pub(super) fn estimate_size(entry_count: u64, total_permits: u64, span: Nanos) -> u64 {
        let count_digits = |total: u64| (total / entry_count).max(1).ilog2() / DIGIT_BITS + 1;
        entry_count * u64::from(count_digits(total_permits) + count_digits(span))
    }

    #[inline]
    pub(super) fn first_expiration(&self) -> Nanos {
        self.first_expiration
    }

    pub(super) fn permits(&self) -> u64 {
        self.permits
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Entry> {
        let mut unread = self.bytes.as_slice();
        let mut expires_at = self.first_expiration;
        core::iter::from_fn(move || {
            let permits = read_varint(&mut unread)?;
            let entry = Entry {
                permits,
                expires_at,
            };
            expires_at += read_varint(&mut unread)?;
            Some(entry)
        })
    }

    /// Appends `entry`. The entry after it, which is not stored here, expires at `next_expiration`.
    pub(super) fn push(&mut self, entry: Entry, next_expiration: Nanos) {
        self.first_expiration = self.first_expiration.min(entry.expires_at);
        self.permits += entry.permits;
        self.push_varint(entry.permits);
        self.push_varint(next_expiration - entry.expires_at);
    }

    /// Records that the entry after the last one expires `delay` later.
    pub(super) fn postpone_next(&mut self, delay: Nanos) {
        let bytes = self.bytes.as_slice();
        // Only the last byte of a varint lacks the continuation bit.
        let earlier = &bytes[..bytes.len().saturating_sub(1)];
        if let Some(end) = earlier.iter().rposition(|byte| *byte < CONTINUATION_BIT)
            && let Some(interval) = read_varint(&mut &bytes[end + 1..])
        {
            self.bytes.truncate(end + 1);
            self.push_varint(interval + delay);
        }
    }

    fn push_varint(&mut self, mut number: u64) {
        while number >= CONTINUATION_BIT.into() {
            self.bytes.push(number as u8 | CONTINUATION_BIT);
            number >>= DIGIT_BITS;
        }
        self.bytes.push(number as u8);
    }

    /// Removes the entries that have expired at `now`, and returns their permits.
    pub(super) fn remove_expired(&mut self, now: Nanos) -> u64 {
        let mut unread = self.bytes.as_slice();
        let mut expired_permits = 0;
        while self.first_expiration <= now
            && let Some(permits) = read_varint(&mut unread)
            && let Some(interval) = read_varint(&mut unread)
        {
            expired_permits += permits;
            self.first_expiration += interval;
        }
        if unread.is_empty() {
            self.first_expiration = NEVER;
        }
        self.bytes.keep_last(unread.len());
        self.permits -= expired_permits;
        expired_permits
    }

    pub(super) fn reserve(&mut self, byte_count: usize) {
        if byte_count > INLINE_BYTES {
            self.bytes.move_to_heap(byte_count);
        }
    }
}

impl Bytes {
    fn as_slice(&self) -> &[u8] {
        match self {
            Self::Inline { len, array } => &array[..usize::from(*len)],
            Self::Heap(vector) => vector,
        }
    }

    fn push(&mut self, byte: u8) {
        match self {
            Self::Heap(vector) => vector.push(byte),
            Self::Inline { len, array } if usize::from(*len) < INLINE_BYTES => {
                array[usize::from(*len)] = byte;
                *len += 1;
            }
            Self::Inline { .. } => {
                self.move_to_heap(4 * INLINE_BYTES);
                self.push(byte);
            }
        }
    }

    fn move_to_heap(&mut self, capacity: usize) {
        let mut vector = Vec::with_capacity(capacity);
        vector.extend_from_slice(self.as_slice());
        *self = Self::Heap(vector);
    }

    fn truncate(&mut self, byte_count: usize) {
        match self {
            Self::Heap(vector) => vector.truncate(byte_count),
            Self::Inline { len, .. } => *len = byte_count as u8,
        }
    }

    fn keep_last(&mut self, byte_count: usize) {
        let start = self.as_slice().len() - byte_count;
        match self {
            Self::Heap(vector) => drop(vector.drain(..start)),
            Self::Inline { len, array } => {
                array.copy_within(start.., 0);
                *len = byte_count as u8;
            }
        }
    }
}

fn read_varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut number = 0;
    let mut shift = 0;
    loop {
        let byte = *bytes.split_off_first()?;
        number |= u64::from(byte % CONTINUATION_BIT) << shift;
        if byte < CONTINUATION_BIT {
            return Some(number);
        }
        shift += DIGIT_BITS;
    }
}
