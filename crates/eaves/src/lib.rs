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

#![warn(missing_docs)]

mod attention;
mod backend;
mod backward;
mod cache;
mod copy;
mod dtype;
mod error;
mod exec;
mod kernel;
mod merge;
mod micro;
mod options;
mod plan;
// For the roofline of eaves's own command line; it may change in any release.
#[doc(hidden)]
pub mod probe;
mod problem;
mod profile;
mod real;
mod simd;
mod tensor;
mod view;
mod visibility;

pub use attention::{Outputs, attention, output_shape};
pub use backend::{Backend, backends, default_backend};
pub use backward::{Gradients, Saved, backward};
pub use cache::KvCache;
pub use dtype::{DType, Element, F8E4M3, F8E5M2};
pub use error::{Error, ErrorKind, Result};
pub use exec::{Executor, default_threads};
pub use half::{bf16, f16};
pub use merge::merge;
pub use options::{Compute, Options};
pub use plan::{Plan, Step, explain};
pub use view::{View, ViewMut};
