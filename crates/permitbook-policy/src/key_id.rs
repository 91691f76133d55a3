//! The fixed-size identity of a key.

use std::fmt;

use sha2::{Digest, Sha256};

/// One client, user or host, in 16 bytes.
///
/// Text becomes a SHA-256 digest, so a long value takes no more memory than a short one and an
/// API key is never kept. The same input gives the same id in every process.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
// Packed, so that a table of keys needs no padding.
#[repr(Rust, packed(8))]
pub struct KeyId(u128);

impl KeyId {
    /// The only key of an overall rule.
    pub const OVERALL: Self = Self(u128::MAX);

    /// The id of any text or bytes.
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        let mut id = [0; 16];
        id.copy_from_slice(&Sha256::digest(bytes)[..16]);
        // No client has a multicast address, so text and addresses can share a rule.
        id[0] = 0xff;
        Self(u128::from_be_bytes(id))
    }

    /// The id with these 128 bits, such as an IPv6 address cut to its prefix.
    #[inline]
    pub fn from_bits(bits: u128) -> Self {
        Self(bits)
    }

    /// The id as bytes. Those of a client address are the address: hash them before storing them.
    pub fn to_bytes(self) -> [u8; 16] {
        self.0.to_be_bytes()
    }
}

/// The form in a state file: the result of [`KeyId::to_bytes`].
#[cfg(feature = "persist")]
impl serde::Serialize for KeyId {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_bytes().serialize(serializer)
    }
}

#[cfg(feature = "persist")]
impl<'de> serde::Deserialize<'de> for KeyId {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        serde::Deserialize::deserialize(deserializer).map(|bytes| Self(u128::from_be_bytes(bytes)))
    }
}

impl fmt::Debug for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("KeyId(..)")
    }
}

macro_rules! from_integers {
    ($($integer:ty),*) => {$(
        /// The id of the number's decimal text.
        impl From<$integer> for KeyId {
            fn from(number: $integer) -> Self {
                Self::of(itoa::Buffer::new().format(number))
            }
        }
    )*};
}

from_integers!(i32, i64, u32, u64, u128, usize);

impl From<&str> for KeyId {
    fn from(text: &str) -> Self {
        Self::of(text)
    }
}

impl From<String> for KeyId {
    fn from(text: String) -> Self {
        Self::of(text)
    }
}
