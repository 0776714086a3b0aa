//! Quantising, and other changes of type.

use crate::array::{Array, input, output};
use crate::options::{Options, with_options};
use crate::status::{Status, guarded};

/// Copies an array into one of another type that stores keys and values. A row of E numbers is E / 32 blocks, which
/// are quantised as ggml does it. A finite number beyond the range of that type is an error. `options` may be null;
/// only those from `backend` on apply.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eaves_convert(
    from: *const Array,
    to: *const Array,
    options: *const Options,
) -> Status {
    // SAFETY: the header's rule for pointers.
    guarded(|| unsafe {
        let from = input("from", from)?;
        with_options(options, &mut |o| Ok(eaves::convert(&from, output("to", to)?, o)?))
    })
}
