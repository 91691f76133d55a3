use std::fmt;
use std::sync::Arc;

/// Why Redis could not do what was asked. The text never holds a password or a user's key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    cause: Arc<str>,
    pub(crate) kind: ErrorKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ErrorKind {
    /// Redis is unreachable, or replied with an error. The call did not run.
    Unavailable,
    /// The call was sent and not answered, so it may have run.
    Unanswered,
    /// This process has too many calls waiting, so the call was not sent.
    Overloaded,
    /// Repeating the call would not help.
    Permanent,
}

impl Error {
    pub(crate) fn new(cause: impl Into<Arc<str>>) -> Self {
        Self {
            cause: cause.into(),
            kind: ErrorKind::Unavailable,
        }
    }

    pub(crate) fn permanent(cause: impl Into<Arc<str>>) -> Self {
        Self::new(cause).with_kind(ErrorKind::Permanent)
    }

    pub(crate) fn no_runtime() -> Self {
        Self::permanent("a shared limit must be used inside a tokio runtime that is running")
    }

    pub(crate) fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)
    }
}

impl std::error::Error for Error {}
