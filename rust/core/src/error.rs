//! The one error type. Low layers say what went wrong; callers add where.

use std::fmt::Display;

/// The class of an [`Error`]. Most are TensorFlow's status codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// A bad value, shape, name or handle.
    InvalidArgument,
    /// An invalid argument whose fault is its dtype.
    InvalidType,
    /// A missing file.
    NotFound,
    /// A file that may not be read.
    PermissionDenied,
    /// A variable without a value, or something that had to stay as it was and has changed.
    FailedPrecondition,
    /// A dequeue from a closed queue that has too few elements.
    OutOfRange,
    /// A damaged file of variables.
    DataLoss,
    /// Valid input that Hilt cannot run.
    Unimplemented,
    /// A device that is not there.
    Unavailable,
    /// Memory that could not be allocated.
    ResourceExhausted,
    /// A run that passed its timeout.
    DeadlineExceeded,
    /// A run that was stopped from outside.
    Cancelled,
    /// Use of a session after it was closed.
    Closed,
    /// An op needs a rank or a value that is known only at run time. The planner handles this.
    NotStatic,
    /// A fault in Hilt itself.
    Internal,
}

/// A failure: its class, and a message that names the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: Box<str>,
}

/// `Result` with Hilt's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// An error of class `kind`.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<Box<str>>) -> Self {
        Self { kind, message: message.into() }
    }

    /// The error's class.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether it only says that the work was stopped from outside.
    pub fn is_stop(&self) -> bool {
        matches!(self.kind, ErrorKind::Cancelled | ErrorKind::DeadlineExceeded | ErrorKind::Closed)
    }

    /// Puts `subject: ` before the message.
    pub fn about(self, subject: impl Display) -> Self {
        Self::new(self.kind, format!("{subject}: {}", self.message))
    }

    /// Adds an indented line below the message.
    pub fn note(self, line: impl Display) -> Self {
        Self::new(self.kind, format!("{}\n  {line}", self.message))
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        let kind = match error.kind() {
            std::io::ErrorKind::NotFound => ErrorKind::NotFound,
            std::io::ErrorKind::PermissionDenied => ErrorKind::PermissionDenied,
            std::io::ErrorKind::OutOfMemory => ErrorKind::ResourceExhausted,
            _ => ErrorKind::InvalidArgument,
        };
        Self::new(kind, error.to_string())
    }
}

/// Builds an [`Error`] from an [`ErrorKind`] variant and a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($format:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($format)+))
    };
}

/// Returns an error unless the condition holds. The class is `InvalidArgument` unless one is named.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($format:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error!($kind, $($format)+).into());
        }
    }};
    ($condition:expr, $($format:tt)+) => {
        $crate::ensure!($condition, InvalidArgument, $($format)+)
    };
}
