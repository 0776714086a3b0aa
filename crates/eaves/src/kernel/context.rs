//! What a task reads.

use std::ops::Range;

use super::profile::Stopwatch;
use crate::base::{Plane, Real, Rows, Tensor, overlap};
use crate::isa::{Geometry, Isa, KEY_TILE, Kernel, Microkernels, Routines};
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
    pub kernel: &'static Kernel,
    /// The kernel's own microkernels, and those of the floats that it may fall back on.
    pub micro: &'static Microkernels<T>,
    pub floats: &'static Microkernels<T>,
    pub routines: &'static Routines<T>,
    pub geometry: &'static Geometry,
    pub spec: &'a Spec<'a>,
    pub item: usize,
    pub mask: ItemMask<'a>,
    pub q: Plane<'a>,
    pub k: Sequence<'a>,
    pub v: Sequence<'a>,
    /// `None` where it would not pay.
    pub prefetch: Option<Prefetch<'a>>,
    pub watch: &'a Stopwatch<'a>,
}

/// What a task prefetches, beside its queries and its mask.
pub(super) struct Prefetch<'a> {
    pub out: Plane<'a>,
    /// The task's.
    pub keys: Range<usize>,
    /// Its next group of heads, which has the same rows and keys. In decode, the last is followed by the next task's.
    pub next: Option<Operands<'a>>,
    /// That task's keys.
    pub other_keys: Option<Range<usize>>,
}

/// Where one group's queries, keys and values are.
#[derive(Clone, Copy)]
pub(super) struct Operands<'a> {
    pub first_head: usize,
    pub q: Plane<'a>,
    pub k: Sequence<'a>,
    pub v: Sequence<'a>,
}

impl<'a> Inputs<'a> {
    #[inline(always)]
    pub(super) fn operands(&self, item: usize, first_head: usize) -> Operands<'a> {
        let spec = self.mask.spec;
        let picks = self.mask.gathered(item).map(|gathered| gathered.keys(spec, first_head));
        Operands {
            first_head,
            q: self.q.item(item),
            k: self.k.head(item, spec.kv_head(spec.k, first_head)).picking(picks),
            v: self.v.head(item, spec.kv_head(spec.v, first_head)).picking(picks),
        }
    }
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
    pub fn new(
        (isa, kernel): (&'static Isa<T>, &'static Kernel),
        inputs: &Inputs<'a>,
        item: usize,
        operands: Operands<'a>,
        watch: &'a Stopwatch<'a>,
    ) -> Self {
        let (spec, Operands { q, k, v, .. }) = (inputs.mask.spec, operands);
        Self {
            kernel,
            micro: isa.microkernels(kernel),
            floats: isa.floats,
            routines: isa.routines,
            geometry: &isa.geometry,
            spec,
            item,
            mask: inputs.mask.item(item),
            q,
            k,
            v,
            prefetch: None,
            watch,
        }
    }

    /// Rounds up to whole vectors.
    #[inline]
    pub fn padded(&self, width: usize) -> usize {
        self.geometry.padded(width)
    }

    /// The keys and values to prefetch after these, and which of them: up to a tile. `seen` are all that the rows see.
    #[inline]
    pub fn after(
        &self,
        keys: &Range<usize>,
        seen: &Range<usize>,
    ) -> Option<([&Sequence<'a>; 2], Range<usize>)> {
        let prefetch = self.prefetch.as_ref()?;
        let seen = overlap(seen, &prefetch.keys);
        let (sequences, later) = match keys.end < seen.end {
            true => ([&self.k, &self.v], keys.end..seen.end),
            false => (
                prefetch.next.as_ref().map(|next| [&next.k, &next.v])?,
                prefetch.other_keys.clone().unwrap_or(seen),
            ),
        };
        Some((sequences, later.start..later.end.min(later.start + KEY_TILE)))
    }

    /// Copies rows into `copy` as `T`, padded with zeros to `stride`.
    #[inline(never)]
    pub fn stage(&self, rows: &Rows<'_>, filter: Filter<T>, copy: &mut [T], stride: usize) {
        self.routines.widen(rows, T::ONE, copy, stride);
        filter.apply(self.routines, &mut copy[..rows.starts().len() * stride]);
        self.packed(rows.starts().len(), rows.numbers(), rows.width() * rows.dtype().size());
    }
}
