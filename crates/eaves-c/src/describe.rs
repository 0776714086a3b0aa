//! What the library is, and what a call would do.

use std::ffi::{CString, c_char};
use std::ptr;
use std::sync::OnceLock;

use crate::array::{Array, DType, dtype, input};
use crate::options::{Options, with_options};
use crate::pointer;
use crate::status::{Status, guarded};

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn eaves_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

struct BackendNames {
    backend: CString,
    compute_types: Vec<CString>,
}

fn backend_names() -> &'static [BackendNames] {
    static NAMES: OnceLock<Vec<BackendNames>> = OnceLock::new();
    let c_string = |name: &str| CString::new(name).unwrap_or_default();
    let names = |backend: eaves::Backend| BackendNames {
        backend: c_string(backend.name()),
        compute_types: backend.compute_types().iter().map(|compute| c_string(compute.name())).collect(),
    };
    NAMES.get_or_init(|| eaves::backends().into_iter().map(names).collect())
}

/// The name of a back end that this CPU runs, best first; null past the last.
#[unsafe(no_mangle)]
pub extern "C" fn eaves_backend(index: usize) -> *const c_char {
    backend_names().get(index).map_or(ptr::null(), |names| names.backend.as_ptr())
}

/// A value of `compute` that the back end at `backend_index` has on this CPU; null past the last.
#[unsafe(no_mangle)]
pub extern "C" fn eaves_compute_type(backend_index: usize, index: usize) -> *const c_char {
    let name = backend_names().get(backend_index).and_then(|names| names.compute_types.get(index));
    name.map_or(ptr::null(), |name| name.as_ptr())
}

/// Describes the plan that `eaves_attention` would run, without running it.
///
/// Like `snprintf`, it writes at most `capacity` bytes, the last a NUL, and puts the whole text's length
/// in `length` unless that is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eaves_explain(
    q: *const Array,
    k: *const Array,
    v: *const Array,
    out_dtype: DType,
    options: *const Options,
    text: *mut c_char,
    capacity: usize,
    length: *mut usize,
) -> Status {
    // SAFETY: the header's rule for pointers.
    guarded(|| unsafe {
        let (q, k, v) = (input("q", q)?, input("k", k)?, input("v", v)?);
        with_options(options, &mut |o| {
            let mut plan =
                eaves::explain(&q, &k, &v, dtype("out_dtype", out_dtype)?, o)?.to_string().into_bytes();
            let whole = plan.len();
            if let Some(room) = capacity.checked_sub(1) {
                plan.truncate(room);
                plan.push(0);
                pointer::write("text", &plan, text.cast(), capacity)?;
            }
            if length.is_null() { Ok(()) } else { pointer::write("length", &[whole], length, 1) }
        })
    })
}
