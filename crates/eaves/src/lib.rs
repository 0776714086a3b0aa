//! Exact, fused attention for CPUs.
//!
//! Arrays are borrowed as strided [`View`]s, so nothing is copied. [`Options`] holds masks, variants,
//! precision and threading. The instruction set is chosen at run time.
//!
//! ```
//! use eaves::{Options, View, ViewMut};
//!
//! // [heads, length, width]. Equal keys make each query average the values that it sees.
//! let (q, k, v) = ([0.0_f32; 3], [0.0_f32; 3], [1.0_f32, 3.0, 5.0]);
//! let mut out = [0.0_f32; 3];
//! let shape = [1, 3, 1];
//! eaves::attention(
//!     &View::new(&q, &shape)?,
//!     &View::new(&k, &shape)?,
//!     &View::new(&v, &shape)?,
//!     ViewMut::new(&mut out, &shape)?,
//!     &Options::new().causal(true),
//! )?;
//! assert_eq!(out, [1.0, 2.0, 3.0]);
//! # Ok::<(), eaves::Error>(())
//! ```
//!
//! | to | use |
//! |---|---|
//! | attend over your own arrays or pages | [`attention`], with [`Options::page_table`] or [`Options::varlen`] |
//! | have the keys and values kept for you | [`KvCache`] |
//! | plan once for all layers of a model | [`Prepared`] |
//! | run on your own threads | [`Executor`] |
//! | train | [`backward`] |
//! | join results over parts of the keys | [`merge`] |
//! | store numbers in fewer bits | [`convert`] |
//! | compute linear attention | [`gated_delta_rule`], [`causal_conv1d`] |
//! | see what a call will do | [`explain`] |
//!
//! # Debug builds
//!
//! Unoptimised, its vector code is over a hundred times slower. To optimise only eaves, put this in your workspace's `Cargo.toml`:
//!
//! ```toml
//! [profile.dev.package.eaves]
//! opt-level = 3
//! debug-assertions = false
//! overflow-checks = false
//! ```

#![warn(missing_docs)]

// A call goes: arrays -> spec -> plan -> run. Each layer imports only from those below it, which
// `cargo xtask layers` checks. docs/architecture.md tells the whole way.

// The entry points: attention, backward, merge, the cache, explain and linear attention.
mod api;

// The interpreter of traced score and mask functions. It is for eaves's own bindings, and may change in any release.
#[doc(hidden)]
pub mod program;

// Linear attention: the gated delta rule and its convolution.
mod linear;

// One task's work: prefill, decode and backward, with their products, score operations and softmax state.
mod kernel;

// The choice of kernel, and tasks cut by their cost.
mod plan;

// Which keys each query sees: bands, block masks, and summaries of dense masks.
mod mask;

// The formats of keys and values, and where they lie.
mod kv;

// Executors, the own pool, scratch memory and the floating-point state.
mod exec;

// The kernels and back ends, their detection, and the microkernels as compiled for each.
mod isa;

// The microkernels, written once.
mod micro;

// The vector trait, and the only home of intrinsics.
mod simd;

// What a call means, checked once.
mod spec;

// Types, views, errors, fallible allocation and ranges.
mod base;

// For eaves's own command line and benchmarks; it may change in any release.
#[doc(hidden)]
pub use api::probe;
pub use api::{
    Convolution, DeltaRule, Gradients, Initial, KvCache, Options, Outputs, Plan, Prepared, Saved, Step,
    attention, backward, causal_conv1d, convert, explain, gated_delta_rule, merge, output_shape,
};
pub use base::block::{IQ4_NL, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0};
pub use base::{
    DType, Element, Error, ErrorKind, F8E4M3, F8E5M2, MOST_AXES, Result, SparseSum, View, ViewMut,
    row_major_strides,
};
pub use exec::{Executor, default_threads};
pub use half::{bf16, f16};
pub use isa::{Backend, Kernel, available_kernels, backends, default_backend};
pub use mask::BlockState;
pub use spec::{Compute, MaskFunction, ScoreFunction, TileIndices};
