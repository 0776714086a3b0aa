//! What a call means: its shapes, types and options, checked once.
//!
//! Nothing here knows of pointers, instruction sets or threads, and nothing is generic, so each check is in
//! the binary once. Dense, varlen, paged and cached calls all become one [`Spec`].

#![forbid(unsafe_code)]

mod arrays;
mod compute;
mod function;
mod linear;
mod results;
mod score;
mod variant;

pub(crate) use arrays::Forms;
pub use compute::Compute;
pub(crate) use function::AnyScoreFunction;
pub use function::{MaskFunction, ScoreFunction, TileIndices};
pub(crate) use linear::{ConvSpec, DeltaSpec};
pub(crate) use results::{check_conversion, check_like, check_merge, check_per_row_type};
pub(crate) use score::{ScoreOp, ScoreOps};
pub(crate) use variant::{Variant, check_scales, each};

use crate::base::{DType, Layout, Shape};

const IS_64_BIT: bool = usize::BITS >= 64;
/// The most heads, queries or keys in an item. Positions then stay far from overflow, and a list of an
/// item's chunks is soon made.
pub(crate) const LONGEST: usize = 1 << if IS_64_BIT { 32 } else { 28 };
/// The most queries of a call, over all items and heads.
const MOST_QUERIES: usize = 1 << if IS_64_BIT { 40 } else { 30 };
/// The widest head, which keeps the sizes of tiles far from overflow.
pub(crate) const WIDEST: usize = 1 << if IS_64_BIT { 20 } else { 16 };

/// A valid call.
pub(crate) struct Spec<'a> {
    pub variant: &'a Variant<'a>,
    /// The leading axes, broadcast. Varlen arrays have none.
    pub batch: Shape,
    pub items: usize,
    pub heads: usize,
    /// L, the queries of an item; in the varlen layout, of all items.
    pub queries: usize,
    /// S, the keys of an item before `kv_lens`; in the varlen layout, of all items.
    pub keys: usize,
    pub k: KvShape,
    pub v: KvShape,
    /// How many neighbouring query heads share both a key head and a value head, as in grouped-query
    /// attention (GQA).
    pub group: usize,
    pub q_dtype: DType,
    /// Whether the arrays have a head axis.
    has_heads: bool,
    pub scale: f64,
}

/// The heads, width and type of the keys, or of the values.
#[derive(Clone, Copy)]
pub(crate) struct KvShape {
    pub heads: usize,
    /// In numbers, whether or not they are stored in blocks.
    pub width: usize,
    pub dtype: DType,
}

impl<'a> Spec<'a> {
    pub fn groups(&self) -> usize {
        self.heads / self.group
    }

    /// The items, or none if they have no queries; a broadcast batch of those may be too long to count through.
    pub fn busy_items(&self) -> usize {
        if self.heads == 0 || self.queries == 0 { 0 } else { self.items }
    }

    /// Whether each group of heads has a key head and a value head of its own, under the same scales.
    pub fn groups_differ_only_in_data(&self) -> bool {
        let scales = [self.variant.k_scale, self.variant.v_scale];
        self.k.heads == self.v.heads && scales.iter().flatten().all(|scales| scales.len() == 1)
    }

    /// The last three axes of the mask, or of the block mask.
    pub fn mask_shape(&self) -> [usize; 3] {
        let [rows, keys] = self.variant.block_size.unwrap_or([1, 1]);
        [self.heads, self.queries.div_ceil(rows), self.keys.div_ceil(keys)]
    }

    /// The type that is computed in.
    pub fn real_dtype(&self) -> DType {
        if self.is_double() { DType::F64 } else { DType::F32 }
    }

    pub fn is_double(&self) -> bool {
        self.q_dtype == DType::F64
    }

    /// The key or value head that a query head uses.
    pub fn kv_head(&self, kv: KvShape, head: usize) -> usize {
        if kv.heads == self.heads { head } else { head / (self.heads / kv.heads) }
    }

    /// The factor on a query head's products with stored keys.
    pub fn score_factor(&self, head: usize) -> f64 {
        self.scale * self.stored_scale(self.variant.k_scale, self.k, head)
    }

    /// The factor on a query head's weighted sum of stored values.
    pub fn value_factor(&self, head: usize) -> f64 {
        let kept = 1.0 - self.variant.dropout.0;
        let scale = self.stored_scale(self.variant.v_scale, self.v, head);
        match kept {
            0.0 => 0.0,
            1.0 => scale,
            _ => scale / kept,
        }
    }

    #[inline]
    fn stored_scale(&self, scales: Option<&[f64]>, kv: KvShape, head: usize) -> f64 {
        scales.and_then(|_| each(scales, self.kv_head(kv, head))).unwrap_or(1.0)
    }

    pub fn query_layout(&self) -> Layout<'a> {
        self.variant.varlen.map_or(Layout::Batched, |(q, _)| Layout::Varlen(q))
    }

    pub fn key_layout(&self) -> Layout<'a> {
        self.variant.varlen.map_or(Layout::Batched, |(_, k)| Layout::Varlen(k))
    }

    /// The shape of an array with a row for each query: `width` wide, or without that axis.
    pub fn shape_per_query(&self, width: Option<usize>) -> Shape {
        let [outer, inner, _] = self.query_layout().order(self.heads, self.queries, 0);
        let mut shape = self.batch.clone();
        shape.extend(self.has_heads.then_some(outer).into_iter().chain([inner]).chain(width));
        shape
    }
}
