//! A call's arguments, checked once. All validation is in this module, and none of it is generic.

mod arrays;
mod gradients;
mod options;
mod outputs;
mod store;

use std::ops::Range;

pub(crate) use options::check_scales;
pub(crate) use outputs::{check_apart, check_like, check_per_row_type};
pub(crate) use store::{PageList, Sequence, Store};

use crate::exec::Team;
use crate::micro::compiled::{DOUBLE, Tables};
use crate::tensor::{Layout, Tensor};
use crate::view::Shape;
use crate::{Backend, Compute, DType, Options, View};

/// The most heads, queries or keys in an item. Positions then stay far from overflow, and a list of an
/// item's chunks is soon made.
pub(crate) const LONGEST: usize = 1 << 32;
/// The most queries of a call, over all items and heads.
const MOST_QUERIES: usize = 1 << 40;
/// The widest head, which keeps the sizes of tiles far from overflow.
pub(crate) const WIDEST: usize = 1 << 20;
/// Offsets and windows are clamped to this, which changes nothing that a query sees.
const FARTHEST: i64 = 1 << 60;

/// A valid call, apart from its outputs.
pub(crate) struct Problem<'a> {
    pub options: &'a Options<'a>,
    pub batch: Shape,
    pub q: Tensor<'a>,
    pub k: Store<'a>,
    pub v: Store<'a>,
    pub mask: Option<Tensor<'a>>,
    pub bias: Option<Tensor<'a>>,
    /// S, the keys of an item before `kv_lens`; of all items when they are packed.
    pub keys: usize,
    /// How many neighbouring query heads share both a key head and a value head.
    pub group: usize,
    pub backend: Backend,
    pub tables: Tables,
    pub team: Team<'a>,
    scale: f64,
    /// Whether the arrays have a head axis.
    has_heads: bool,
    inputs: [Option<(&'static str, &'a View<'a>)>; 6],
}

/// The lengths and position of one batch item.
#[derive(Clone, Copy)]
pub(crate) struct Item {
    pub index: usize,
    pub queries: usize,
    /// The keys before its `kv_len`.
    pub keys: usize,
    /// The position of its first query.
    pub offset: i64,
}

/// One value for all, or one each.
pub(crate) fn each<T: Copy>(values: Option<&[T]>, index: usize) -> Option<T> {
    values.map(|values| values[if values.len() == 1 { 0 } else { index }])
}

impl<'a> Problem<'a> {
    pub fn items(&self) -> usize {
        self.q.items()
    }

    pub fn heads(&self) -> usize {
        self.q.heads()
    }

    pub fn groups(&self) -> usize {
        self.heads() / self.group
    }

    /// The items, or none if they have no queries; a broadcast batch of those may be too long to count through.
    pub fn busy_items(&self) -> usize {
        if self.heads() == 0 || self.q.rows() == 0 { 0 } else { self.items() }
    }

    pub fn is_double(&self) -> bool {
        self.q.dtype() == DType::F64
    }

    /// The lanes in a vector of the type computed in.
    pub fn lanes(&self) -> usize {
        if self.is_double() { DOUBLE.lanes } else { self.tables.routines.lanes }
    }

    /// Rounds up to whole vectors.
    #[inline]
    pub fn padded(&self, width: usize) -> usize {
        if self.is_double() { DOUBLE.padded(width) } else { self.tables.routines.padded(width) }
    }

    /// The queries that go through a tile of keys together.
    pub fn strip(&self) -> usize {
        match self.tables.int16 {
            _ if self.is_double() => DOUBLE.floats.strip,
            Some(int16) if self.options.compute == Compute::Int16 => int16.products.strip,
            _ => self.tables.routines.floats.strip,
        }
    }

    pub fn item(&self, index: usize) -> Item {
        let (queries, keys) = match self.options.varlen {
            Some((q, k)) => ((q[index + 1] - q[index]) as usize, (k[index + 1] - k[index]) as usize),
            None => (self.q.rows(), each(self.options.kv_lens, index).map_or(self.keys, |len| len as usize)),
        };
        let offset = each(self.options.q_offset, index).unwrap_or(keys as i64 - queries as i64);
        Item { index, queries, keys, offset: offset.clamp(-FARTHEST, FARTHEST) }
    }

    /// The keys that length, causality and window leave to a query. Both ends rise with the query.
    #[inline]
    pub fn reach(&self, item: &Item, query: usize) -> Range<usize> {
        let position = item.offset + query as i64;
        let side = |distance: Option<usize>| {
            distance.map_or(i64::MAX, |d| d.try_into().unwrap_or(i64::MAX)).min(2 * FARTHEST)
        };
        let (left, right) = self.options.window;
        let right = if self.options.causal { 0 } else { side(right) };
        let within = |key: i64| key.clamp(0, item.keys as i64) as usize;
        within(position - side(left))..within(position + right + 1)
    }

    /// The keys, and the values, that a query head uses.
    #[inline(always)]
    pub fn sequences(&self, item: usize, head: usize) -> (Sequence<'_>, Sequence<'_>) {
        (
            self.k.head(item, self.shared_head(&self.k, head)),
            self.v.head(item, self.shared_head(&self.v, head)),
        )
    }

    pub fn shared_head(&self, store: &Store<'_>, head: usize) -> usize {
        if store.heads == self.heads() { head } else { head / (self.heads() / store.heads) }
    }

    /// The factor on a query head's products with stored keys.
    pub fn score_factor(&self, head: usize) -> f64 {
        self.scale * self.stored_scale(self.options.k_scale, &self.k, head)
    }

    /// The factor on a query head's weighted sum of stored values.
    pub fn value_factor(&self, head: usize) -> f64 {
        let kept = 1.0 - self.options.dropout.0;
        let scale = self.stored_scale(self.options.v_scale, &self.v, head);
        match kept {
            0.0 => 0.0,
            1.0 => scale,
            _ => scale / kept,
        }
    }

    #[inline]
    fn stored_scale(&self, scales: Option<&[f64]>, store: &Store<'_>, head: usize) -> f64 {
        scales.and_then(|_| each(scales, self.shared_head(store, head))).unwrap_or(1.0)
    }

    pub fn query_layout(&self) -> Layout<'a> {
        self.options.varlen.map_or(Layout::Batched, |(q, _)| Layout::Packed(q))
    }

    pub fn key_layout(&self) -> Layout<'a> {
        self.options.varlen.map_or(Layout::Batched, |(_, k)| Layout::Packed(k))
    }

    /// The shape of an array with a row for each query: `width` wide, or without that axis.
    pub fn shape_per_query(&self, width: Option<usize>) -> Shape {
        let [outer, inner, _] = self.query_layout().order(self.heads(), self.q.rows(), 0);
        let mut shape = self.batch.clone();
        shape.extend(self.has_heads.then_some(outer).into_iter().chain([inner]).chain(width));
        shape
    }
}
