//! The gradients of attention.

use crate::array::{Array, input, optional_input, optional_output};
use crate::options::{Options, set, with_options};
use crate::pointer::{self, Descriptor};
use crate::status::{Result, Status, guarded};

/// A forward call's arrays, and the gradients of the loss with respect to its outputs.
#[repr(C)]
pub struct Saved {
    /// `sizeof(eaves_saved)`.
    pub struct_size: usize,
    /// The forward call's q.
    pub q: *const Array,
    /// The forward call's k.
    pub k: *const Array,
    /// The forward call's v.
    pub v: *const Array,
    /// The forward call's `out`.
    pub out: *const Array,
    /// The forward call's `stats`.
    pub stats: *const Array,
    /// The gradient of `out`.
    pub d_out: *const Array,
    /// Optional: the gradient of `lse`.
    pub d_lse: *const Array,
}

/// The gradients to compute. Each is optional, is shaped like its input, and is overwritten.
#[repr(C)]
pub struct Gradients {
    /// `sizeof(eaves_gradients)`.
    pub struct_size: usize,
    /// The gradient of q.
    pub q: *const Array,
    /// The gradient of k.
    pub k: *const Array,
    /// The gradient of v.
    pub v: *const Array,
    /// The gradient of the bias.
    pub bias: *const Array,
    /// The gradient of the sinks: `sinks_len` values, one per head.
    pub sinks: *mut f64,
    /// The length of `sinks`.
    pub sinks_len: usize,
}

// SAFETY: the size comes first, and the rest are raw pointers.
unsafe impl Descriptor for Saved {}
// SAFETY: the size comes first, and the rest are raw pointers and a size.
unsafe impl Descriptor for Gradients {}

/// The backward pass of `eaves_attention`. `options` must be those of the forward call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eaves_backward(
    saved: *const Saved,
    gradients: *const Gradients,
    options: *const Options,
) -> Status {
    // SAFETY: the header's rule for pointers.
    guarded(|| unsafe { run_backward(None, saved, gradients, options) })
}

/// # Safety
/// Each pointer, and each in what it points to, is null or valid as the header describes.
pub(crate) unsafe fn run_backward(
    plan: Option<&eaves::Prepared<'_>>,
    saved: *const Saved,
    gradients: *const Gradients,
    options: *const Options,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        let (from, to) = (pointer::required("saved", saved)?, pointer::required("gradients", gradients)?);
        let (q, k, v) = (input("q", from.q)?, input("k", from.k)?, input("v", from.v)?);
        let (out, stats) = (input("out", from.out)?, input("stats", from.stats)?);
        let (d_out, d_lse) = (input("d_out", from.d_out)?, optional_input("d_lse", from.d_lse)?);
        let saved = eaves::Saved::new(&q, &k, &v, &out, &stats, &d_out);
        let saved = set(saved, d_lse.as_ref(), eaves::Saved::d_lse);

        // Rust may not borrow C's buffer, which could be uninitialised or be the sinks themselves.
        let mut d_sinks = pointer::zeros_for("the gradient of sinks", to.sinks, to.sinks_len)?;
        with_options(options, &mut |o| {
            let mut wanted = eaves::Gradients::new();
            wanted = set(wanted, optional_output("the gradient of q", to.q)?, eaves::Gradients::q);
            wanted = set(wanted, optional_output("the gradient of k", to.k)?, eaves::Gradients::k);
            wanted = set(wanted, optional_output("the gradient of v", to.v)?, eaves::Gradients::v);
            wanted = set(wanted, optional_output("the gradient of bias", to.bias)?, eaves::Gradients::bias);
            wanted = set(wanted, (!to.sinks.is_null()).then_some(&mut d_sinks[..]), eaves::Gradients::sinks);
            Ok(match plan {
                Some(plan) => plan.backward(&saved, wanted, o),
                None => eaves::backward(&saved, wanted, o),
            }?)
        })?;
        pointer::write("the gradient of sinks", &d_sinks, to.sinks, to.sinks_len)
    }
}
