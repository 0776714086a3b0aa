//! Planning: which kernel an item takes, and how the work that the mask leaves is cut into tasks.
//!
//! A plan reads the spec, the mask and a back end's geometry, and never q, k or v. So it can be made once and
//! run on many inputs, as in FlashInfer's `plan` and `run` (Ye et al., 2025).

#![forbid(unsafe_code)]

mod backward;
mod cost;
mod forward;
mod gather;
mod grid;
mod method;
mod stages;
mod summarise;
#[cfg(test)]
mod tests;

pub(crate) use backward::{Block, Rounds, Sharing};
pub(crate) use forward::{Branch, Schedule, Storage, Task};
pub(crate) use gather::gather;
pub(crate) use method::{Method, Phase};
pub(crate) use stages::Stages;
pub(crate) use summarise::{summarise, summarise_blocks};
