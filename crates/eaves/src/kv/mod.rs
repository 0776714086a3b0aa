//! Keys and values: the formats that store them, and the places where they lie.

mod center;
mod format;
mod page;
mod paged;
mod rotation;
mod source;

pub(crate) use format::{Format, Streaming};
pub(crate) use paged::{Counts, PagedRows};
pub(crate) use rotation::rotate;
pub(crate) use source::{Sequence, Source, check_pages};
