//! The C interface of eaves. `include/eaves.h` is generated from these declarations.
//!
//! # Safety
//! Every exported function has the header's rule for pointers: each is null, or is valid for the whole
//! call as its description says. Everything else is checked.

#![expect(clippy::missing_safety_doc, reason = "one rule, stated above, covers all exported functions")]

pub mod array;
pub mod backward;
pub mod cache;
pub mod convert;
pub mod describe;
pub mod executor;
pub mod forward;
pub mod linear;
pub mod mask;
mod options;
mod pointer;
pub mod prepared;
pub mod status;
