//! The error for an invalid setting. A request that is not granted gets a `Refusal` instead.

use alloc::borrow::Cow;
use core::error::Error;
use core::fmt;

/// An invalid setting. It names the field at fault.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConfigError {
    kind: ConfigErrorKind,
    field: &'static str,
    problem: Cow<'static, str>,
}

/// The category of a [`ConfigError`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ConfigErrorKind {
    /// The text is not a limit.
    Syntax,
    /// A value is zero, out of range, or not supported by this kind of limit.
    InvalidValue,
    /// The change is valid by itself, but cannot be applied to the current limit.
    Incompatible,
    /// The key is new, and the table already holds `max_keys` keys.
    TooManyKeys,
}

impl ConfigError {
    /// Creates an [`InvalidValue`](ConfigErrorKind::InvalidValue) error about `field`.
    pub fn new(field: &'static str, problem: impl Into<Cow<'static, str>>) -> Self {
        Self {
            kind: ConfigErrorKind::InvalidValue,
            field,
            problem: problem.into(),
        }
    }

    /// Returns the same error with another kind.
    #[must_use]
    pub fn with_kind(self, kind: ConfigErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// The category of the error.
    pub fn kind(&self) -> ConfigErrorKind {
        self.kind
    }

    /// The name of the argument or setting at fault, such as `"period"`.
    pub fn field(&self) -> &'static str {
        self.field
    }

    pub(crate) fn problem(&self) -> &str {
        &self.problem
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "invalid `{}`: {}", self.field, self.problem)
    }
}

impl Error for ConfigError {}
