//! Linear attention, whose state has one size at any length. It shares the vector trait, the threads and the
//! floating-point state with softmax attention, and nothing else.

mod conv;
mod delta;

pub(crate) use conv::Conv;
pub(crate) use delta::Delta;
