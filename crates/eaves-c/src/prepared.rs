//! A plan that is made once and run on many inputs.

use std::ptr;

use crate::array::{Array, input};
use crate::backward::{Gradients, Saved, run_backward};
use crate::forward::{Outputs, output_views};
use crate::options::{Options, with_options};
use crate::pointer;
use crate::status::{Failure, Result, Status, guarded};

/// A call's tasks and the summaries of its mask and bias. Any number of threads may run one at the same time.
pub struct Prepared(eaves::Prepared<'static>);

/// Checks and plans a call, for `eaves_prepared_attention` and `eaves_prepared_backward`. Of q, k and v, only the
/// shapes and types are used. The plan keeps no pointer, but the elements of the mask and the bias must not
/// change while it is in use, or results are wrong. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eaves_prepare(
    q: *const Array,
    k: *const Array,
    v: *const Array,
    options: *const Options,
    prepared: *mut *mut Prepared,
) -> Status {
    // SAFETY: the header's rule for pointers.
    guarded(|| unsafe {
        pointer::write("prepared", &[ptr::null_mut()], prepared, 1)?;
        let (q, k, v) = (input("q", q)?, input("k", k)?, input("v", v)?);
        with_options(options, &mut |o| {
            // A plan holds no reference: its lifetime only keeps Rust callers from changing the mask.
            let plan = std::mem::transmute::<eaves::Prepared<'_>, eaves::Prepared<'static>>(
                eaves::Prepared::new(&q, &k, &v, o)?,
            );
            pointer::hand_out("prepared", Prepared(plan), prepared)
        })
    })
}

/// `eaves_attention` by a plan, with the same bits. The shapes, types, mask, bias, causality, window, lengths,
/// offsets, compute type, denormal handling and back end must be as prepared; all else may differ.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eaves_prepared_attention(
    prepared: Option<&Prepared>,
    q: *const Array,
    k: *const Array,
    v: *const Array,
    outputs: *const Outputs,
    options: *const Options,
) -> Status {
    // SAFETY: the header's rule for pointers.
    guarded(|| unsafe {
        let plan = present(prepared)?;
        let (q, k, v) = (input("q", q)?, input("k", k)?, input("v", v)?);
        with_options(options, &mut |o| Ok(plan.attention(&q, &k, &v, output_views(outputs)?, o)?))
    })
}

/// `eaves_backward` by a plan, under the same rules.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eaves_prepared_backward(
    prepared: Option<&Prepared>,
    saved: *const Saved,
    gradients: *const Gradients,
    options: *const Options,
) -> Status {
    // SAFETY: the header's rule for pointers.
    guarded(|| unsafe { run_backward(Some(present(prepared)?), saved, gradients, options) })
}

fn present(prepared: Option<&Prepared>) -> Result<&eaves::Prepared<'static>> {
    prepared.map(|prepared| &prepared.0).ok_or_else(|| Failure::null("prepared"))
}

/// Frees a plan. Null is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eaves_prepared_free(prepared: *mut Prepared) {
    if !prepared.is_null() {
        // SAFETY: the header's rule for pointers: it came from `eaves_prepare`, and is not used again.
        drop(unsafe { Box::from_raw(prepared) });
    }
}
