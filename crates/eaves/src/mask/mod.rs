//! Which keys each query sees.
//!
//! Lengths, causality and a window leave each query one span of keys: the [`Band`]. A dense mask or bias narrows
//! that span through its [`Summary`], and is read again only in tiles where it has holes or real terms. So a dense
//! mask that merely spells out padding or a window costs what the band would. A block mask takes the place of the dense
//! mask, with a summary for each row of blocks.

#![forbid(unsafe_code)]

mod band;
mod blocks;
mod gathered;
mod item;
mod queries;
mod strip;
mod summary;
mod terms;

pub(crate) use band::Band;
pub use blocks::BlockState;
pub(crate) use gathered::{Gathered, groups};
pub(crate) use item::ItemMask;
pub(crate) use queries::Queries;
pub(crate) use strip::{StripMask, Tile};
pub(crate) use summary::{Summary, SummaryShape};
pub(crate) use terms::Terms;

use crate::base::Tensor;
use crate::spec::Spec;

/// What all the queries of a call see.
#[derive(Clone, Copy)]
pub(crate) struct Mask<'a> {
    pub spec: &'a Spec<'a>,
    pub arrays: &'a Terms<Option<Tensor<'a>>>,
    pub summaries: &'a Terms<Option<Summary>>,
    /// For each item, or one for all. Empty where no keys are listed, as in backward.
    pub gathered: &'a [Option<Gathered>],
}

impl<'a> Mask<'a> {
    #[inline]
    pub fn item(&self, index: usize) -> ItemMask<'a> {
        let band = Band::new(self.spec, index);
        if !self.is_dense() {
            return ItemMask { band, dense: Terms::NONE };
        }
        if let Some(gathered) = self.gathered(index) {
            return gathered.mask(self.spec);
        }
        let dense = |array: &'a Option<Tensor<'a>>, summary: &'a Option<Summary>| {
            let (array, summary) = (array.as_ref()?, summary.as_ref()?);
            Some((array.item(index), summary.item(array.distinct_item(index))))
        };
        let (mask, bias) =
            (dense(&self.arrays.mask, &self.summaries.mask), dense(&self.arrays.bias, &self.summaries.bias));
        ItemMask { band, dense: Terms { mask, bias } }
    }

    #[inline]
    pub fn gathered(&self, item: usize) -> Option<&'a Gathered> {
        self.gathered.get(item).or(self.gathered.first())?.as_ref()
    }

    /// The same call without its dense mask and bias.
    pub fn band_only(self) -> Self {
        Self { arrays: &Terms::NONE, summaries: &Terms::NONE, ..self }
    }

    pub fn is_dense(&self) -> bool {
        self.arrays.mask.is_some() || self.arrays.bias.is_some()
    }

    pub fn differs_by_item(&self) -> bool {
        Band::differs_by_item(self.spec) || self.summaries.present().any(Summary::differs_by_item)
    }

    pub fn differs_by_head(&self) -> bool {
        self.summaries.present().any(Summary::differs_by_head)
    }
}
