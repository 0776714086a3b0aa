//! ONNX Runtime's C interface, in version 17.

mod context;
mod registration;

use std::ffi::{CStr, CString};
use std::panic::{AssertUnwindSafe, catch_unwind};

pub use context::Context;
use ort_sys::{OrtApi, OrtErrorCode, OrtStatusPtr};

use crate::Result;

/// The functions of the ONNX Runtime that made a node. A process can hold several.
#[derive(Clone, Copy)]
struct Api(&'static OrtApi);

impl Api {
    /// # Safety
    /// The status is fresh from one of these functions.
    unsafe fn check(self, status: OrtStatusPtr) -> Result<()> {
        if status.0.is_null() {
            return Ok(());
        }
        // SAFETY: the status is ours, and its message lives until it is released.
        unsafe {
            let message = CStr::from_ptr((self.0.GetErrorMessage)(status.0)).to_string_lossy().into_owned();
            (self.0.ReleaseStatus)(status.0);
            Err(message.into())
        }
    }

    /// Runs what ONNX Runtime asked for. No panic may unwind through its frames.
    fn status_of(self, work: impl FnOnce() -> Result<()>) -> OrtStatusPtr {
        let message = match catch_unwind(AssertUnwindSafe(work)) {
            Ok(Ok(())) => return OrtStatusPtr::default(),
            Ok(Err(error)) => format!("eaves: {error}"),
            Err(_) => "eaves: an internal error, which standard error describes".into(),
        };
        let message = CString::new(message.replace('\0', " ")).unwrap_or_default();
        // SAFETY: the message ends with a zero, and is copied.
        unsafe { (self.0.CreateStatus)(OrtErrorCode::ORT_FAIL, message.as_ptr()) }
    }
}

/// Calls a function whose last argument receives its result.
macro_rules! get {
    ($api:expr, $function:ident($($argument:expr),*), $empty:expr) => {{
        let mut result = $empty;
        $api.check(($api.0.$function)($($argument,)* &mut result)).map(|()| result)
    }};
}
use get;
