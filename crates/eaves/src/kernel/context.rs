//! What a task reads.

use std::ops::Range;

use super::profile::Stopwatch;
use crate::base::{Plane, Real, Rows, Tensor};
use crate::isa::{Geometry, Isa, Routines};
use crate::kv::{Sequence, Source};
use crate::mask::{ItemMask, Mask};
use crate::spec::Spec;

/// The inputs of a call.
#[derive(Clone, Copy)]
pub(crate) struct Inputs<'a> {
    pub q: &'a Tensor<'a>,
    pub k: &'a Source<'a>,
    pub v: &'a Source<'a>,
    pub mask: Mask<'a>,
}

/// The inputs of one item's group of heads, and the microkernels to run on them.
pub(super) struct Context<'a, T: 'static> {
    pub isa: &'static Isa<T>,
    pub routines: &'static Routines<T>,
    pub geometry: Geometry,
    pub spec: &'a Spec<'a>,
    pub item: usize,
    pub mask: ItemMask<'a>,
    pub q: Plane<'a>,
    pub k: Sequence<'a>,
    pub v: Sequence<'a>,
    /// `None` where it would not pay.
    pub prefetch: Option<Prefetch<'a>>,
    pub watch: Stopwatch<'a>,
}

/// What a task prefetches, beside its queries and its mask.
pub(super) struct Prefetch<'a> {
    pub out: Plane<'a>,
    pub keys_end: usize,
}

/// Which stored numbers go into a product. The others are taken as zero; see [`repair`](super::repair).
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Filter<T> {
    All,
    /// Those of a smaller magnitude than this, which leaves out NaN.
    Below(T),
}

impl<T: Real> Filter<T> {
    pub const FINITE: Self = Self::Below(T::INFINITY);

    pub fn admits(self, value: T) -> bool {
        match self {
            Self::All => true,
            Self::Below(limit) => value.abs() < limit,
        }
    }

    #[inline]
    pub fn apply(self, routines: &Routines<T>, data: &mut [T]) {
        if !(self == Self::All || self == Self::FINITE && routines.all_finite(data)) {
            self.zero_the_rest(data);
        }
    }

    #[cold]
    fn zero_the_rest(self, data: &mut [T]) {
        data.iter_mut().for_each(|value| *value = if self.admits(*value) { *value } else { T::ZERO });
    }
}

impl<'a, T: Real> Context<'a, T> {
    #[inline(always)]
    pub fn new(isa: &'static Isa<T>, inputs: &Inputs<'a>, item: usize, first_head: usize) -> Self {
        let spec = inputs.mask.spec;
        Self {
            isa,
            routines: isa.routines,
            geometry: isa.geometry,
            spec,
            item,
            mask: inputs.mask.item(item),
            q: inputs.q.item(item),
            k: inputs.k.head(item, spec.kv_head(spec.k, first_head)),
            v: inputs.v.head(item, spec.kv_head(spec.v, first_head)),
            prefetch: None,
            watch: Stopwatch::start(None),
        }
    }

    /// Rounds up to whole vectors.
    #[inline]
    pub fn padded(&self, width: usize) -> usize {
        self.geometry.padded(width)
    }

    /// The tile to prefetch after these keys.
    pub fn after(&self, keys: &Range<usize>, tile: usize) -> Range<usize> {
        keys.end..self.prefetch.as_ref().map_or(0, |prefetch| prefetch.keys_end.min(keys.end + tile))
    }

    /// Lists these keys' rows, and their values'.
    pub fn list(&self, keys: Range<usize>, [key_rows, value_rows]: &mut [Rows<'a>; 2]) {
        self.k.list(keys.clone(), key_rows);
        self.v.list(keys, value_rows);
    }

    /// Copies rows into `copy` as `T`, padded with zeros to `stride`.
    #[inline(never)]
    pub fn stage(&self, rows: &Rows<'_>, filter: Filter<T>, copy: &mut [T], stride: usize) {
        self.routines.widen(rows, T::ONE, copy, stride);
        filter.apply(self.routines, &mut copy[..rows.starts().len() * stride]);
        self.packed(rows.starts().len(), rows.numbers(), rows.width() * rows.dtype().size());
    }
}
