//! Attention, and the joining of its partial results.

use eaves::View;

use crate::array::{Array, input, optional_output, output};
use crate::options::{Options, set, with_options};
use crate::pointer::{self, Descriptor};
use crate::status::{EAVES_ERROR_OUT_OF_MEMORY, Failure, Result, Status, guarded};

/// Where a forward call writes. No array may overlap itself, another or an input.
#[repr(C)]
pub struct Outputs {
    /// `sizeof(eaves_outputs)`.
    pub struct_size: usize,
    /// `[..., H, L, Ev]`, in f32, bf16, f16 or f64.
    pub out: *const Array,
    /// Optional: each row's log-sum-exp, `[..., H, L]`, in f32 (f64 if q is).
    pub lse: *const Array,
    /// Optional: what `eaves_backward` needs, `[..., H, L, 2]`, in f32 (f64 if q is).
    pub stats: *const Array,
}

// SAFETY: the size comes first, and the rest are raw pointers.
unsafe impl Descriptor for Outputs {}

/// # Safety
/// `outputs`, and each pointer in it, is null or valid as the header describes.
pub(crate) unsafe fn output_views<'a>(outputs: *const Outputs) -> Result<eaves::Outputs<'a>> {
    // SAFETY: the caller's promise.
    unsafe {
        let c = pointer::required("outputs", outputs)?;
        let views = eaves::Outputs::new(output("out", c.out)?);
        let views = set(views, optional_output("lse", c.lse)?, eaves::Outputs::lse);
        Ok(set(views, optional_output("stats", c.stats)?, eaves::Outputs::stats))
    }
}

/// Attention of q `[..., H, L, E]` over k `[..., Hkv, S, E]` and v `[..., Hkv, S, Ev]`.
///
/// `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eaves_attention(
    q: *const Array,
    k: *const Array,
    v: *const Array,
    outputs: *const Outputs,
    options: *const Options,
) -> Status {
    // SAFETY: the header's rule for pointers.
    guarded(|| unsafe {
        let (q, k, v) = (input("q", q)?, input("k", k)?, input("v", v)?);
        with_options(options, &mut |o| Ok(eaves::attention(&q, &k, &v, output_views(outputs)?, o)?))
    })
}

/// Joins `parts` results over disjoint sets of keys. Set sinks in these options, and not in the parts'.
///
/// `outs` and `lses` each hold `parts` pointers, to `[..., H, L, Ev]` and `[..., H, L]` arrays.
/// `options` may be null. Beside the sinks, only those from `backend` on and `keep_denormals` apply.
/// A row is refused if its leading lses are too large to tell their parts' weights: from 2^20 in f32.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eaves_merge(
    parts: usize,
    outs: *const *const Array,
    lses: *const *const Array,
    out: *const Array,
    lse: *const Array,
    options: *const Options,
) -> Status {
    // SAFETY: the header's rule for pointers.
    guarded(|| unsafe {
        let inputs = |name, arrays| -> Result<Vec<View<'_>>> {
            let (arrays, mut views) = (pointer::elements(name, arrays, parts)?, Vec::new());
            views
                .try_reserve_exact(parts)
                .map_err(|error| Failure::new(EAVES_ERROR_OUT_OF_MEMORY, name, &error))?;
            for &array in arrays {
                views.push(input(name, array)?);
            }
            Ok(views)
        };
        let (outs, lses) = (inputs("outs", outs)?, inputs("lses", lses)?);
        with_options(options, &mut |o| {
            Ok(eaves::merge(&outs, &lses, output("out", out)?, output("lse", lse)?, o)?)
        })
    })
}
