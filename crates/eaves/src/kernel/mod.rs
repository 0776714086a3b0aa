//! One task's work: loops over tiles, around the microkernels. Nothing here knows an instruction set.

mod backward;
mod blocks;
mod context;
mod counters;
mod decode;
mod dropout;
mod forward;
mod masking;
mod merge;
mod prefetch;
mod prefill;
mod product;
mod profile;
mod repair;
mod score;
mod state;
mod tile;
mod tree;
mod write;

pub(crate) use backward::{Backward, GradientBuffers, SavedTensors};
pub(crate) use context::Inputs;
use context::{Context, Filter};
pub(crate) use forward::{Forward, scratch_bytes};
pub(crate) use merge::Merge;
pub use profile::{LoopTotal, Profile};
pub(crate) use write::Targets;
