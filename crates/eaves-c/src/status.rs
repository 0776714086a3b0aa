//! Turns errors and panics into a status code and a message.

use std::cell::RefCell;
use std::ffi::c_char;
use std::fmt::{self, Display};
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use eaves::ErrorKind;

/// `EAVES_OK`, or an `EAVES_ERROR_` code that `eaves_last_error` explains.
pub type Status = i32;

/// The call succeeded.
pub const EAVES_OK: Status = 0;
/// A pointer, shape, stride or option makes no sense. Nothing was written.
pub const EAVES_ERROR_VALUE: Status = 1;
/// An array's element type does not suit its role. Nothing was written.
pub const EAVES_ERROR_TYPE: Status = 2;
/// This CPU, or this version of the library, lacks what was asked for. Nothing was written.
pub const EAVES_ERROR_UNSUPPORTED: Status = 3;
/// Memory could not be allocated. The outputs are unspecified.
pub const EAVES_ERROR_OUT_OF_MEMORY: Status = 4;
/// `should_stop` ended the call. The outputs are unspecified.
pub const EAVES_ERROR_INTERRUPTED: Status = 5;
/// A fault in eaves itself. The outputs are unspecified.
pub const EAVES_ERROR_INTERNAL: Status = 6;

pub(crate) type Result<T> = std::result::Result<T, Failure>;

/// A status whose message has been left for `eaves_last_error`.
pub(crate) struct Failure(Status);

impl Failure {
    #[cold]
    #[inline(never)]
    fn record(status: Status, message: fmt::Arguments<'_>) -> Self {
        LAST_ERROR.with_borrow_mut(|text| {
            let mut room = &mut text[..MESSAGE_BYTES];
            // A message that does not fit is cut short.
            let _ = room.write_fmt(message);
            let end = MESSAGE_BYTES - room.len();
            text[end] = 0;
        });
        Self(status)
    }

    /// A fault in the argument called `name`.
    #[cold]
    #[inline(never)]
    pub fn new(status: Status, name: &str, fault: &dyn Display) -> Self {
        Self::record(status, format_args!("{name}: {fault}"))
    }

    #[cold]
    pub fn null(name: &str) -> Self {
        Self::new(EAVES_ERROR_VALUE, name, &"the pointer is null or misaligned")
    }

    pub fn about(name: &str, error: eaves::Error) -> Self {
        Self::new(status_of(error.kind()), name, &error)
    }
}

impl From<eaves::Error> for Failure {
    #[cold]
    #[inline(never)]
    fn from(error: eaves::Error) -> Self {
        Self::record(status_of(error.kind()), format_args!("{error}"))
    }
}

fn status_of(kind: ErrorKind) -> Status {
    match kind {
        ErrorKind::Value => EAVES_ERROR_VALUE,
        ErrorKind::Type => EAVES_ERROR_TYPE,
        ErrorKind::Unsupported => EAVES_ERROR_UNSUPPORTED,
        ErrorKind::OutOfMemory => EAVES_ERROR_OUT_OF_MEMORY,
        ErrorKind::Interrupted => EAVES_ERROR_INTERRUPTED,
        _ => EAVES_ERROR_INTERNAL,
    }
}

const MESSAGE_BYTES: usize = 511;

thread_local! {
    /// Not on the heap, so that a lack of memory can be reported.
    static LAST_ERROR: RefCell<[u8; MESSAGE_BYTES + 1]> = const { RefCell::new([0; MESSAGE_BYTES + 1]) };
}

/// Runs the body of an exported function, so that nothing unwinds into C.
pub(crate) fn guarded(body: impl FnOnce() -> Result<()>) -> Status {
    report(catch_unwind(AssertUnwindSafe(body)))
}

#[inline(never)]
fn report(outcome: std::thread::Result<Result<()>>) -> Status {
    let failure = match outcome {
        Ok(Ok(())) => return EAVES_OK,
        Ok(Err(failure)) => failure,
        Err(panic) => {
            let formatted = panic.downcast_ref::<String>().map(String::as_str);
            let text = formatted.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            Failure::new(EAVES_ERROR_INTERNAL, "internal error", &text)
        }
    };
    failure.0
}

/// The message of this thread's latest failure, or "". It is valid until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn eaves_last_error() -> *const c_char {
    LAST_ERROR.with(|text| text.as_ptr().cast_const().cast())
}
