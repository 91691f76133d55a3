//! The names of stored keys, as docs/redis-format.md gives them.

use std::sync::Arc;

use sha2::{Digest as _, Sha256};

const CLUSTER_SLOTS: u16 = 16_384;

/// The first 128 bits of the SHA-256 of the secret followed by a user's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(Rust, packed(8))]
pub(crate) struct Digest(u128);

impl Digest {
    fn hex(self) -> [u8; 32] {
        let bytes = self.0.to_be_bytes();
        let digit = |i: usize| (bytes[i / 2] >> (4 - i % 2 * 4)) & 0xf;
        std::array::from_fn(|i| b"0123456789abcdef"[usize::from(digit(i))])
    }
}

impl From<Digest> for u128 {
    fn from(digest: Digest) -> Self {
        digest.0
    }
}

#[derive(Clone, Default)]
pub(crate) struct KeyHasher(Sha256);

impl KeyHasher {
    pub fn new(secret: &[u8]) -> Self {
        Self(Sha256::new_with_prefix(secret))
    }

    pub fn digest(&self, key: &[u8]) -> Digest {
        let hash = self.0.clone().chain_update(key).finalize();
        Digest(u128::from_be_bytes(std::array::from_fn(|i| hash[i])))
    }
}

/// All the keys of one limiter.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Keyspace {
    pub counts_leases: bool,
    before_digest: String,
    after_digest: String,
    /// The hash tag that every key shares, if the limiter is pinned.
    pub pin: Option<Digest>,
    /// Equal for limiters that count in the same keys.
    pub id: Digest,
}

impl Keyspace {
    pub fn new(prefix: &str, name: &str, counts_leases: bool, group: Option<&str>) -> Self {
        let class = if counts_leases { 'c' } else { 't' };
        let digest = |text: &str| KeyHasher::default().digest(text.as_bytes());
        let pin = group.map(digest);
        let (before_digest, after_digest) = match pin {
            Some(Digest(pin)) => (
                format!("{prefix}:{{{pin:032x}}}:"),
                format!(":{class}:{name}"),
            ),
            None => (format!("{prefix}:{{"), format!("}}:{class}:{name}")),
        };
        let id = digest(&format!("{before_digest}{after_digest}"));
        Self {
            counts_leases,
            before_digest,
            after_digest,
            pin,
            id,
        }
    }
}

/// Where one limiter counts one user's key.
#[derive(Clone, Debug)]
pub(crate) struct StoredKey {
    pub space: Arc<Keyspace>,
    pub digest: Digest,
}

/// Stands for a [`StoredKey`] in this process's tables.
pub(crate) type KeyId = u128;

impl StoredKey {
    pub fn id(&self) -> KeyId {
        self.space.id.0.rotate_left(1) ^ self.digest.0
    }

    pub fn name(&self) -> Vec<u8> {
        let Keyspace {
            before_digest,
            after_digest,
            ..
        } = &*self.space;
        [
            before_digest.as_bytes(),
            &self.digest.hex(),
            after_digest.as_bytes(),
        ]
        .concat()
    }

    /// The part of the name between braces.
    pub fn hash_tag(&self) -> Digest {
        self.space.pin.unwrap_or(self.digest)
    }

    pub fn slot(&self) -> u16 {
        crc16::State::<crc16::XMODEM>::calculate(&self.hash_tag().hex()) % CLUSTER_SLOTS
    }
}

impl PartialEq for StoredKey {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}
