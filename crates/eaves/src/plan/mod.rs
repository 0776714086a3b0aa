//! Planning: which kernel an item takes, and how the work that the mask leaves is cut into tasks.
//!
//! A plan reads the spec, the mask and a back end's geometry, and never q, k or v. So it can be made once and
//! run on many inputs, as in FlashInfer's `plan` and `run` (Ye et al., 2025).

#![forbid(unsafe_code)]

mod backward;
mod cost;
mod cutter;
mod forward;
mod gather;
mod grid;
mod groups;
mod method;
mod schedule;
mod stages;
mod summarise;
#[cfg(test)]
mod tests;

pub(crate) use backward::{Block, Rounds, Sharing};
pub(crate) use forward::Storage;
pub(crate) use gather::gather;
pub(crate) use method::{Method, Phase};
pub(crate) use schedule::{Branch, Schedule, Task};
pub(crate) use stages::Stages;
pub(crate) use summarise::{summarise, summarise_blocks};
