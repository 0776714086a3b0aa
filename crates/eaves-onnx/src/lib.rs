//! Custom operators for ONNX Runtime. docs/onnx.md is the manual.
//!
//! Each node carries a recipe: the piece of the graph that it replaces, from the reshaping of the heads and the making of the
//! mask to the last transpose. The recipe is evaluated lazily, when the shapes are known. Moves of data become strides, a mask
//! becomes a table over a few small conditions, and the two products with their softmax become one call of eaves. Whatever
//! does not fit is computed element by element, so a node means exactly what its recipe does, for any shapes.

// What ONNX Runtime calls, and what it hands over. All `unsafe` but that of `Array::view` is here.
mod host;

// The kinds of node.
mod operators;

// Reading a recipe, and going through its steps.
mod evaluate;
mod moves;
mod recipe;

// The calls of eaves.
mod attend;

// Values that are not computed yet: masks, scores and weights.
mod lazy;

// Strided arrays, and element-wise operations that keep them small.
mod array;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// An error's text, which ONNX Runtime shows after the node's name.
type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

macro_rules! ensure {
    ($holds:expr, $($message:tt)+) => {{
        let holds: bool = $holds;
        if !holds {
            return Err(format!($($message)+).into());
        }
    }};
}
use ensure;

static SERVED: AtomicU64 = AtomicU64::new(0);
static NANOSECONDS: AtomicU64 = AtomicU64::new(0);

/// How often this process has computed a node with eaves's fused kernel.
#[unsafe(no_mangle)]
extern "C" fn eaves_onnx_served() -> u64 {
    SERVED.load(Relaxed)
}

/// The time that this process has spent in these operators.
#[unsafe(no_mangle)]
extern "C" fn eaves_onnx_nanoseconds() -> u64 {
    NANOSECONDS.load(Relaxed)
}
