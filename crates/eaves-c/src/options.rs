//! The options of a call as C describes them.

use std::ffi::{c_char, c_void};
use std::mem::offset_of;

use crate::array::{Array, Integers, Reals, list, optional_input};
use crate::executor::Executor;
use crate::mask::{HostMask, MaskFunction};
use crate::pointer::{self, Descriptor};
use crate::status::{EAVES_ERROR_VALUE, Failure, Result};

/// The options of a call. All of them combine, and zero is every field's default.
///
/// A per-item list holds one value for all, or one for each batch item.
#[repr(C)]
pub struct Options {
    /// `sizeof(eaves_options)`.
    pub struct_size: usize,
    /// Non-zero: a query sees only the keys up to its position.
    pub causal: i32,
    /// Non-zero: denormal numbers keep their values instead of counting as zero.
    pub keep_denormals: i32,
    /// Bool; broadcasts to `[..., H, L, S]`. True attends.
    pub mask: *const Array,
    /// Broadcasts to `[..., H, L, S]` and is added to the scores. -inf hides a key.
    pub bias: *const Array,
    /// How far before its position a query sees, inclusive. Null leaves that side open.
    pub window_left: *const i64,
    /// How far after its position a query sees, inclusive. Null leaves that side open.
    pub window_right: *const i64,
    /// Per item: keys from this index on are hidden.
    pub kv_lens: Integers,
    /// Per item: query `i` sits at position `q_offset + i`. The default is `kv_len - L`.
    pub q_offset: Integers,
    /// The factor on each product of a query and a key. Null means `1 / sqrt(E)`.
    pub scale: *const f64,
    /// Replaces each scaled score by `cap * tanh(score / cap)`.
    pub softcap: *const f64,
    /// One per head: subtracts `slope * |key - position|` from each score.
    pub alibi_slopes: Reals,
    /// One per head: an extra logit in the softmax that has no value.
    pub sinks: Reals,
    /// The probability of dropping a weight.
    pub dropout_p: f64,
    /// Fixes the dropout pattern.
    pub seed: u64,
    /// One value, or one per key head: a stored key times its scale is the real one.
    pub k_scale: Reals,
    /// The same for values.
    pub v_scale: Reals,
    /// `[B, pages]`. k and v are then `[page, Hkv, page_size, width]`, and `kv_lens` is required.
    pub page_table: *const Array,
    /// Packed sequences: arrays are `[tokens, H, width]`, and item `i` owns the queries from
    /// `cu_seqlens_q[i]` to `cu_seqlens_q[i + 1]`.
    pub cu_seqlens_q: Integers,
    /// The same for keys; give both or neither.
    pub cu_seqlens_k: Integers,
    /// The type of the multiplications: "auto" (or null), "f32", "bf16", "f16", "int16", "int8", "bf16x2" or "bf16x3".
    pub compute: *const c_char,
    /// A name from `eaves_backend`. Null means `EAVES_BACKEND`, else the best.
    pub backend: *const c_char,
    /// The most threads to use. Zero means all of the executor's.
    pub threads: usize,
    /// The host's thread pool. Null means eaves's own.
    pub executor: *const Executor,
    /// Polled on the calling thread about every 100 ms; a non-zero answer ends the call.
    pub should_stop: Option<unsafe extern "C" fn(context: *mut c_void) -> i32>,
    /// Passed to `should_stop`.
    pub should_stop_context: *mut c_void,
    /// One entry for each block of queries and keys; broadcasts to `[..., H, rows of blocks, columns of blocks]`.
    /// Bool, or i32 with an `EAVES_BLOCK_` state in each. Excludes `mask`.
    pub block_mask: *const Array,
    /// The queries and the keys of a block. The last blocks may be cut short.
    pub block_size: [usize; 2],
    /// Says which keys are visible in the partial blocks. What it says of others is ignored.
    pub mask_function: MaskFunction,
    /// Passed to `mask_function`.
    pub mask_function_context: *mut c_void,
    /// Forces a kernel by its name, such as "avx2-int16", to test or time it. Null means `EAVES_KERNEL`, else eaves's choice.
    pub kernel: *const c_char,
}

// SAFETY: the size comes first, and the rest are numbers and nullable pointers without padding.
unsafe impl Descriptor for Options {
    const SIZES: &[usize] = &[
        offset_of!(Self, block_mask),
        offset_of!(Self, kernel),
        offset_of!(Self, kernel) + size_of::<*const c_char>(),
    ];
}
// SAFETY: the one field used through a shared reference, `should_stop`, is polled on the calling thread.
unsafe impl Sync for Options {}

/// Applies a builder method if there is a value for it.
pub(crate) fn set<B, T>(builder: B, value: Option<T>, method: fn(B, T) -> B) -> B {
    match value {
        Some(value) => method(builder, value),
        None => builder,
    }
}

/// Calls `body` with the Rust form of the options; null means the defaults.
///
/// # Safety
/// `options`, and each pointer in it, is null or valid as the header describes.
#[inline(never)]
pub(crate) unsafe fn with_options(
    options: *const Options,
    body: &mut dyn FnMut(&eaves::Options<'_>) -> Result<()>,
) -> Result<()> {
    use eaves::Options as Rust;
    // SAFETY: the caller's promise covers every pointer that is read here.
    unsafe {
        let Some(c) = pointer::optional("options", options)? else { return body(&Rust::new()) };
        let integers = |name, values: &Integers| list(name, values.data, values.len);
        let reals = |name, values: &Reals| list(name, values.data, values.len);
        let real = |value: *const f64| (!value.is_null()).then(|| value.read_unaligned());
        let side =
            |name, value: *const i64| (!value.is_null()).then(|| distance(name, value.read_unaligned()));
        let (mask, bias) = (optional_input("mask", c.mask)?, optional_input("bias", c.bias)?);
        let page_table = optional_input("page_table", c.page_table)?;
        let block_mask = optional_input("block_mask", c.block_mask)?;
        let mask_function = HostMask::new(c.mask_function, c.mask_function_context);
        let executor = pointer::optional("executor", c.executor)?;
        let should_stop = || Options::poll(&c);

        let left = side("window_left", c.window_left).transpose()?;
        let right = side("window_right", c.window_right).transpose()?;
        let mut o = Rust::new().causal(c.causal != 0).window(left, right).dropout(c.dropout_p, c.seed);
        o = o.flush_denormals(c.keep_denormals == 0);
        o = set(o, mask.as_ref(), Rust::mask);
        o = set(o, bias.as_ref(), Rust::bias);
        o = set(o, page_table.as_ref(), Rust::page_table);
        if let Some(states) = &block_mask {
            o = o.block_mask(states, c.block_size);
        }
        o = set(o, mask_function.as_ref().map(|function| function as _), Rust::mask_function);
        o = set(o, integers("kv_lens", &c.kv_lens)?, Rust::kv_lens);
        o = set(o, integers("q_offset", &c.q_offset)?, Rust::q_offset);
        o = set(o, real(c.scale), Rust::scale);
        o = set(o, real(c.softcap), Rust::softcap);
        o = set(o, reals("alibi_slopes", &c.alibi_slopes)?, Rust::alibi_slopes);
        o = set(o, reals("sinks", &c.sinks)?, Rust::sinks);
        o = set(o, reals("k_scale", &c.k_scale)?, Rust::k_scale);
        o = set(o, reals("v_scale", &c.v_scale)?, Rust::v_scale);
        o = set(o, pointer::parsed(c.compute)?, Rust::compute);
        o = set(o, pointer::parsed(c.backend)?, Rust::backend);
        o = set(o, pointer::parsed(c.kernel)?, Rust::kernel);
        o = set(o, (c.threads > 0).then_some(c.threads), Rust::threads);
        match (integers("cu_seqlens_q", &c.cu_seqlens_q)?, integers("cu_seqlens_k", &c.cu_seqlens_k)?) {
            (Some(queries), Some(keys)) => o = o.varlen(queries, keys),
            (None, None) => {}
            _ => {
                return Err(Failure::new(
                    EAVES_ERROR_VALUE,
                    "cu_seqlens_q, cu_seqlens_k",
                    &"give both or neither",
                ));
            }
        }
        if let Some(executor) = &executor {
            if executor.run.is_none() || executor.threads == 0 {
                return Err(Failure::new(
                    EAVES_ERROR_VALUE,
                    "executor",
                    &"it needs `run` and at least one thread",
                ));
            }
            o = o.executor(executor);
        }
        if c.should_stop.is_some() {
            o = o.interrupt(&should_stop);
        }
        body(&o)
    }
}

impl Options {
    /// # Safety
    /// `should_stop` is null, or a callback that accepts its context.
    unsafe fn poll(&self) -> bool {
        // SAFETY: the caller promises a callback that accepts this context.
        self.should_stop.is_some_and(|should_stop| unsafe { should_stop(self.should_stop_context) } != 0)
    }
}

fn distance(name: &str, value: i64) -> Result<usize> {
    let fault =
        |_| Failure::new(EAVES_ERROR_VALUE, name, &format_args!("{value} is negative; null leaves it open"));
    u64::try_from(value).map(|value| value.try_into().unwrap_or(usize::MAX)).map_err(fault)
}
