//! The public interface against a plain f64 reference, with every kernel of this CPU.
//!
//! One program, so that an emulator boots once.

mod case;
mod formats;
mod functions;
mod guarded;
mod reference;
mod strategy;
mod tensor;

mod accuracy;
mod backward;
mod blocks;
mod cache;
mod emulated;
mod errors;
mod forward;
mod kernels;
mod known_answers;
#[cfg(target_pointer_width = "64")]
mod limits;
mod linear;
mod low_bias;
mod parts;
mod prepared;
mod scattered;
mod stack;
mod threads;
mod wild;
