//! What `eaves run` reads for its report.

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use crate::{plugin, report};

#[unsafe(no_mangle)]
extern "C" fn eaves_ggml_served() -> u64 {
    plugin::tally().map(|tally| tally.served()).map_or(0, |served| served.attention + served.linear)
}

#[unsafe(no_mangle)]
extern "C" fn eaves_ggml_nanoseconds() -> u64 {
    plugin::tally().map_or(0, |tally| tally.served().time.as_nanos() as u64)
}

/// From now on, only failures are printed.
#[unsafe(no_mangle)]
extern "C" fn eaves_ggml_keep_remarks() {
    report::IS_QUIET.store(true, Relaxed);
}

/// Why some attention is not served, or null after the last reason.
#[unsafe(no_mangle)]
extern "C" fn eaves_ggml_remark(index: usize) -> *const c_char {
    report::said(index).map_or(ptr::null(), CStr::as_ptr)
}

/// Adds the reason, if nothing has been served.
#[unsafe(no_mangle)]
extern "C" fn eaves_ggml_summarise() {
    plugin::summarise();
}
