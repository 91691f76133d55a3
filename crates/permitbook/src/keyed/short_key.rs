//! An exact copy of a short string in two words, which can be compared without following a pointer.

use std::any::Any;
use std::sync::Arc;

/// Two are equal only if their strings are. The default equals that of no string.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct ShortKey([u64; 2]);

impl ShortKey {
    const MAX_LEN: usize = 15;

    /// Returns `None` unless `key` is a standard string type with at most 15 bytes.
    #[inline]
    pub(super) fn from_key(key: &dyn Any) -> Option<Self> {
        if let Some(text) = key.downcast_ref::<String>() {
            Self::from_text(text)
        } else if let Some(text) = key.downcast_ref::<Arc<str>>() {
            Self::from_text(text)
        } else {
            Self::from_text(key.downcast_ref::<Box<str>>()?)
        }
    }

    /// The first and the last bytes, which may overlap, and the length determine the string.
    #[inline(always)]
    pub(super) fn from_text(text: &str) -> Option<Self> {
        let bytes = text.as_bytes();
        let [first, last] = if bytes.len() > Self::MAX_LEN {
            return None;
        } else if let (Some(first), Some(last)) = (bytes.first_chunk(), bytes.last_chunk()) {
            [u64::from_le_bytes(*first), u64::from_le_bytes(*last) >> 8]
        } else if let (Some(first), Some(last)) = (bytes.first_chunk(), bytes.last_chunk()) {
            [first, last].map(|chunk| u32::from_le_bytes(*chunk).into())
        } else {
            [
                bytes
                    .iter()
                    .fold(0, |word, byte| word << 8 | u64::from(*byte)),
                0,
            ]
        };
        Some(Self([first, last | (bytes.len() as u64 + 1) << 56]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A table compares two keys only if their hashes are similar, so its tests cannot show this.
    #[test]
    fn every_byte_and_the_length_affect_the_result() {
        let mut seen = vec![ShortKey::default()];
        for len in 0..=ShortKey::MAX_LEN {
            for index in 0..=len {
                let text: String = (0..len).map(|i| char::from(u8::from(i == index))).collect();
                let short_key = ShortKey::from_text(&text).unwrap();
                assert!(!seen.contains(&short_key), "{text:?}");
                seen.push(short_key);
            }
        }
        assert!(ShortKey::from_text("sixteen bytes ok").is_none());
    }
}
