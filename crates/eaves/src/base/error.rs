//! What can go wrong in a call.

use std::fmt;

/// The result of every fallible function in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The class of an [`Error`], for callers that react to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A shape, stride or option has a value that makes no sense.
    Value,
    /// An array has an element type that its role does not allow.
    Type,
    /// This CPU lacks the requested back end or compute type.
    Unsupported,
    /// Memory could not be allocated; the outputs are unspecified.
    OutOfMemory,
    /// The caller's interrupt check ended the call; the outputs are unspecified.
    Interrupted,
}

/// A refused or interrupted call. Its message names the argument, what it got and what it needs.
///
/// ```
/// use eaves::{ErrorKind, Options, View};
///
/// let (q, kv) = (View::new(&[0.0_f32; 4], &[1, 4])?, View::new(&[0.0_f32; 3], &[1, 3])?);
/// let error = eaves::output_shape(&q, &kv, &kv, &Options::new()).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::Value);
/// assert_eq!(error.to_string(), "q has width 4 and k has width 3, but they must match");
/// # Ok::<(), eaves::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    #[cold]
    #[inline(never)]
    pub(crate) fn new(kind: ErrorKind, message: fmt::Arguments<'_>) -> Self {
        let mut text = Text(String::new());
        // Without memory the message stops short, and the kind still tells what happened.
        let _ = fmt::write(&mut text, message);
        Self { kind, message: text.0 }
    }

    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// A string that fails to grow where `String` would abort.
struct Text(String);

impl fmt::Write for Text {
    fn write_str(&mut self, more: &str) -> fmt::Result {
        self.0.try_reserve(more.len()).map_err(|_| fmt::Error)?;
        self.0.push_str(more);
        Ok(())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.message.is_empty() { "could not allocate memory" } else { &self.message })
    }
}

impl std::error::Error for Error {}

/// Builds an [`Error`] of the given kind from a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::base::Error::new($crate::base::ErrorKind::$kind, format_args!($($message)+))
    };
}

/// Returns an [`Error`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::base::error!($kind, $($message)+));
        }
    };
}

pub(crate) use {ensure, error};

/// The choices that a message offers.
pub(crate) fn list(choices: &[impl fmt::Display]) -> String {
    choices.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

/// Ends a call in which a microkernel got operands that do not suit it: a fault in eaves, never in the input.
/// This is the one function that a microkernel may call, since a call that never returns spills no register.
#[cold]
#[inline(never)]
pub(crate) fn fault() -> ! {
    panic!("a microkernel of eaves got operands that do not suit it");
}
