//! Serializes and deserializes a limit as a string.

use core::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::{Limit, LimitKind};

/// Writes the `Display` output. Fails for a custom or invalid limit, which would not deserialize.
impl Serialize for Limit {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if let LimitKind::Custom(_) = self.kind() {
            return Err(ser::Error::custom("a custom limit has no text form"));
        }
        self.check().map_err(ser::Error::custom)?;
        serializer.collect_str(self)
    }
}

/// Reads a string such as `"100/min"`.
impl<'de> Deserialize<'de> for Limit {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(LimitVisitor)
    }
}

struct LimitVisitor;

impl de::Visitor<'_> for LimitVisitor {
    type Value = Limit;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a limit such as \"100/min\"")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Limit, E> {
        text.parse().map_err(E::custom)
    }
}
