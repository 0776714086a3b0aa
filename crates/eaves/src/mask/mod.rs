//! Which keys each query sees.
//!
//! Lengths, causality and a window leave each query one span of keys: the [`Band`]. A dense mask or bias narrows
//! that span through its [`Summary`], and is read again only in tiles where it has holes or real terms. So a dense
//! mask that merely spells out padding or a window costs what the band would. A block mask takes the place of the dense
//! mask, with a summary for each row of blocks.

mod band;
mod blocks;
mod item;
mod queries;
mod strip;
mod summary;

pub(crate) use band::Band;
pub use blocks::BlockState;
pub(crate) use item::ItemMask;
pub(crate) use queries::Queries;
pub(crate) use strip::{StripMask, Tile};
pub(crate) use summary::{Grid, Summary};

use crate::base::Tensor;
use crate::spec::Spec;

/// What all the queries of a call see.
#[derive(Clone, Copy)]
pub(crate) struct Mask<'a> {
    pub spec: &'a Spec<'a>,
    /// The dense mask or block mask, and the bias, and a summary of each.
    pub arrays: &'a [Option<Tensor<'a>>; 2],
    pub summaries: &'a [Option<Summary>; 2],
}

impl<'a> Mask<'a> {
    #[inline]
    pub fn item(&self, index: usize) -> ItemMask<'a> {
        let band = Band::new(self.spec, index);
        if !self.is_dense() {
            return ItemMask { band, dense: [None, None] };
        }
        let dense = |which: usize| {
            let (array, summary) = (self.arrays[which].as_ref()?, self.summaries[which].as_ref()?);
            Some((array.item(index), summary.item(array.distinct_item(index))))
        };
        ItemMask { band, dense: [dense(0), dense(1)] }
    }

    /// Without the dense mask and the bias.
    pub fn band_only(self) -> Self {
        Self { arrays: &[None, None], summaries: &[None, None], ..self }
    }

    pub fn is_dense(&self) -> bool {
        self.arrays.iter().any(Option::is_some)
    }

    pub fn differs_by_item(&self) -> bool {
        Band::differs_by_item(self.spec) || self.summaries.iter().flatten().any(Summary::differs_by_item)
    }

    pub fn differs_by_head(&self) -> bool {
        self.summaries.iter().flatten().any(Summary::differs_by_head)
    }
}
