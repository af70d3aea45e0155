//! The one error type of every sendoff crate.

use std::{fmt, io, path::Path, sync::Arc};

use serde::de::DeserializeOwned;

use crate::{Codec, Failure, JobId, codec, id};

/// A `Result` whose error is sendoff's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in words that name the cause.
///
/// [`failure`](Error::failure) tells a job that failed from a call that failed.
#[derive(Clone)]
pub struct Error(Arc<Inner>);

struct Inner {
    kind: ErrorKind,
    message: String,
    failure: Option<Failure>,
    typed: Option<TypedError>,
    source: Option<io::Error>,
}

/// An error of the user's own type, as a task returned it.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct TypedError {
    /// The type's name without its module, which may differ in the program that reads it.
    name: String,
    /// In MessagePack.
    #[serde(with = "serde_bytes")]
    pub value: Vec<u8>,
}

impl TypedError {
    /// A larger one would no longer be a small part of a failure.
    pub const MAX_BYTES: usize = 1 << 20;

    pub fn of<E: serde::Serialize>(error: &E) -> Result<Self, String> {
        let mut value = Vec::new();
        codec::encode(Codec::MessagePack, error, &mut value)?;
        match value.len() <= Self::MAX_BYTES {
            true => Ok(Self { name: short_name::<E>().into(), value }),
            false => Err("it is over 1 MiB".into()),
        }
    }
}

fn short_name<T>() -> &'static str {
    let path = std::any::type_name::<T>().split('<').next().unwrap_or_default();
    path.rsplit("::").next().unwrap_or(path)
}

/// The broad class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The job ended without a result; [`Error::failure`] says why.
    Failed,
    /// An option, an argument or a call is wrong.
    Invalid,
    /// There is no such job or item.
    NotFound,
    /// The scheduler answered, and said no.
    Refused,
    /// The scheduler is not installed or did not answer.
    Unreachable,
    /// A file could not be read or written.
    Io,
    /// A file is damaged or of a newer format, or a value does not encode or decode.
    Data,
    /// The task is being stopped, and should return this error.
    Stopped,
}

impl Error {
    /// The broad class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Why the job failed, if this error reports a failed job.
    pub fn failure(&self) -> Option<&Failure> {
        self.0.failure.as_ref()
    }

    /// The error that the task returned, if that was an `E` and the task has `fails_with::<E>()`.
    pub fn downcast<E: DeserializeOwned>(&self) -> Option<E> {
        let typed = self.0.typed.as_ref().filter(|typed| typed.name == short_name::<E>())?;
        codec::decode(Codec::MessagePack, &typed.value[..]).ok()
    }

    /// Whether this error only says that its job was pruned.
    pub fn is_pruned(&self) -> bool {
        self.0.failure == Some(Failure::Pruned)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

// `unwrap` and a `main` that returns the error print this, so it is the message too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_ref().map(|source| source as _)
    }
}

/// An [`Error`] on its way to another process. It loses only its source.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct SentError {
    kind: ErrorKind,
    message: String,
    failure: Option<Failure>,
    typed: Option<Box<TypedError>>,
}

#[doc(hidden)]
impl From<Error> for SentError {
    fn from(error: Error) -> Self {
        let (failure, typed) = (error.0.failure.clone(), error.0.typed.clone().map(Box::new));
        Self { kind: error.kind(), message: error.to_string(), failure, typed }
    }
}

#[doc(hidden)]
impl From<SentError> for Error {
    fn from(SentError { kind, message, failure, typed }: SentError) -> Self {
        Self(Arc::new(Inner { kind, message, failure, typed: typed.map(|it| *it), source: None }))
    }
}

impl std::str::FromStr for JobId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        id::parse(text).map_err(invalid)
    }
}

// The constructors are free functions so that they stay out of the public API.

/// An error of any kind.
pub fn new(kind: ErrorKind, message: impl Into<String>) -> Error {
    Error(Arc::new(Inner {
        kind,
        message: message.into(),
        failure: None,
        typed: None,
        source: None,
    }))
}

/// An error with a message as for `format!`. Its kind is `Invalid`, unless another comes first.
#[macro_export]
macro_rules! err {
    ($kind:ident, $($message:tt)+) => { $crate::error::new($crate::ErrorKind::$kind, format!($($message)+)) };
    ($($message:tt)+) => { $crate::error::invalid(format!($($message)+)) };
}

/// Returns such an error.
#[macro_export]
macro_rules! bail {
    ($($error:tt)+) => { return Err($crate::err!($($error)+)) };
}

/// A wrong option, argument or call.
pub fn invalid(message: impl Into<String>) -> Error {
    new(ErrorKind::Invalid, message)
}

/// A job that ended without a result.
pub fn failed(failure: Failure, typed: Option<TypedError>, message: String) -> Error {
    let (kind, failure) = (ErrorKind::Failed, Some(failure));
    Error(Arc::new(Inner { kind, message, failure, typed, source: None }))
}

/// A file whose content is not what was written.
pub fn damaged(path: &Path, detail: impl fmt::Display) -> Error {
    let path = path.display();
    err!(Data, "{path} is damaged ({detail}); restore it from a backup, or submit the job again")
}

/// A file that other files show to have been written, and that is not there.
pub fn missing(path: &Path) -> Error {
    damaged(path, "it is missing")
}

/// A failed system call: "cannot {action} {path}: {cause}".
pub fn io(action: &str, path: &Path, cause: impl Into<io::Error>) -> Error {
    use io::ErrorKind::*;
    let cause = cause.into();
    let cure = match cause.kind() {
        PermissionDenied if action == "start" && is_noexec(path) => {
            "; its file system is mounted with noexec, so choose a folder on another"
        }
        PermissionDenied | ReadOnlyFilesystem => "; check its permissions, or choose another path",
        StorageFull | QuotaExceeded => "; free some space or inodes there",
        _ => "",
    };
    let message = format!("cannot {action} {}: {cause}{cure}", path.display());
    Error(Arc::new(Inner {
        kind: ErrorKind::Io,
        message,
        failure: None,
        typed: None,
        source: Some(cause),
    }))
}

fn is_noexec(path: &Path) -> bool {
    use nix::sys::statvfs::{FsFlags, statvfs};
    statvfs(path).is_ok_and(|mount| mount.flags().contains(FsFlags::ST_NOEXEC))
}

pub fn typed(error: &Error) -> Option<&TypedError> {
    error.0.typed.as_ref()
}

/// The failed system call behind an error, if there is one.
pub fn io_cause(error: &Error) -> Option<&io::Error> {
    error.0.source.as_ref()
}

/// Whether a write failed for want of space or inodes.
pub fn is_full(error: &Error) -> bool {
    use io::ErrorKind::{QuotaExceeded, StorageFull};
    io_cause(error).is_some_and(|cause| matches!(cause.kind(), StorageFull | QuotaExceeded))
}

/// Names the action and the path of a failed system call.
pub trait IoContext<T> {
    fn doing(self, action: &str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn doing(self, action: &str, path: &Path) -> Result<T> {
        self.map_err(|cause| io(action, path, cause))
    }
}
