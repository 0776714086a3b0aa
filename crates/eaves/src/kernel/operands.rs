//! Prefill's two products, and their operands in the form that each type of multiplication needs.
//!
//! Paired products hold two 16-bit numbers in a lane. For `K Q` those are elements half a row apart, and
//! for `V' P` neighbouring keys, so that every operand is paired by the same lane-wise step.
//!
//! For int16, each row of Q, K and V has its own scale. V's is folded into the weights, which get one scale
//! for each query and tile; so no key affects a query that does not see it.

use std::ops::Range;

use super::{Context, Values};
use crate::micro::{Joining, Lanes, Lookahead, PairedProducts, Product, STRIP};
use crate::plan::{BLOCK_STRIPS, Kernel};
use crate::problem::Sequence;
use crate::profile::Loop;
use crate::real::Real;
use crate::tensor::{Matrix, Rows};
use crate::visibility::{KEY_TILE, Queries, cut};

/// The length of the buffer for paired operands' scales.
pub(super) const SCALES: usize = 2 * KEY_TILE + (BLOCK_STRIPS + 1) * STRIP;
/// Rows further apart than this many times their width crowd into few cache sets, and are copied.
const SPARSE_ROWS: usize = 2;
/// Keys that are converted, scaled and paired together, few enough to stay in L1 meanwhile.
const PAIRING_KEYS: usize = 16;

pub(super) struct Operands<'s, T: 'static> {
    context: &'s Context<'s, T>,
    pairs: Option<&'s PairedProducts<T>>,
    integer: bool,
    /// Whether enough rows use a tile to repay copying it for the cache's sake.
    reused: bool,
    factor: T,
    /// `[strip][element][query]`
    q: &'s mut [T],
    k: Side<'s, T>,
    v: Side<'s, T>,
    /// Rows before they are transposed or paired, and then paired weights.
    work: &'s mut [T],
    first_row: usize,
    query_scales: &'s mut [T],
}

/// The loaded tile's keys or values.
struct Side<'s, T> {
    in_place: Option<Matrix<'s, T>>,
    /// Whether they are in place and have yet to be read.
    unread: bool,
    copy: &'s mut [T],
    /// The copy's rows, columns and stride.
    layout: [usize; 3],
    /// The key in the first row, or in its first half.
    first: usize,
    /// For int16, the size of one step of each key.
    steps: &'s mut [T],
}

impl<'s, T: Real> Side<'s, T> {
    fn new(copy: &'s mut [T], steps: &'s mut [T]) -> Self {
        Self { in_place: None, unread: false, copy, layout: [0; 3], first: 0, steps }
    }

    #[inline]
    fn rows(&self, rows: Range<usize>) -> Matrix<'_, T> {
        let [count, columns, stride] = self.layout;
        self.in_place.unwrap_or_else(|| Matrix::new(self.copy, count, columns, stride)).slice_rows(rows)
    }

    /// Takes floats where they lie if that will do, and else copies them.
    #[inline(never)]
    fn load(
        &mut self,
        context: &Context<'_, T>,
        source: &Sequence<'s>,
        keys: Range<usize>,
        values: Values,
        reused: bool,
    ) {
        let width = source.store.width;
        let will_do = |matrix: &Matrix<'_, T>| {
            values == Values::AsStored
                && (!reused || matrix.strides()[0].unsigned_abs() <= SPARSE_ROWS * width)
        };
        self.in_place = source.matrix(keys.clone()).filter(will_do);
        (self.unread, self.first) = (self.in_place.is_some(), keys.start);
        if self.in_place.is_none() {
            self.layout = [keys.len(), width, context.routines.padded(width)];
            context.stage(source.list(keys, &mut Rows::new()), values, self.copy, self.layout[2]);
        }
    }
}

impl<'s, T: Real> Operands<'s, T> {
    pub fn new(
        context: &'s Context<'s, T>,
        kernel: Kernel,
        queries: &Queries,
        [q, k, v, work, scales]: [&'s mut [T]; 5],
    ) -> Self {
        let (steps, query_scales) = scales.split_at_mut(scales.len().min(2 * KEY_TILE));
        let (key_steps, value_steps) = steps.split_at_mut(steps.len() / 2);
        Self {
            context,
            pairs: context.pairs.filter(|_| kernel != Kernel::Prefill),
            integer: kernel == Kernel::PrefillInt16,
            reused: queries.len() >= STRIP,
            factor: T::of(context.problem().score_factor(queries.first_head)),
            q,
            k: Side::new(k, key_steps),
            v: Side::new(v, value_steps),
            work,
            first_row: queries.rows.start,
            query_scales,
        }
    }

    pub fn pack_queries(&mut self, queries: &Queries, width: usize) {
        let (context, routines, elements) = (self.context, self.context.routines, self.context.k.store.width);
        let (stride, rows, first) =
            (routines.padded(elements), queries.len(), queries.rows.start - self.first_row);
        let packed = &mut self.q[first * stride..][..width * stride];
        let (by_row, rest) = self.work.split_at_mut(width * stride);
        // Paired queries are scaled after the product, so that bf16 ones are not rounded again.
        let factor = if self.pairs.is_some() { T::ONE } else { self.factor };
        routines.widen(queries.list(&context.q, &mut Rows::new()), factor, by_row, stride);
        by_row[rows * stride..].fill(T::ZERO);
        if let Some(pairs) = self.pairs {
            let (scales, half) = (&mut self.query_scales[first..first + width], elements.div_ceil(2));
            scales.fill(T::ONE);
            if self.integer {
                routines.scale_rows(by_row, stride, true, &mut scales[..rows]);
            }
            scales.iter_mut().for_each(|scale| *scale = *scale * self.factor);
            routines.transpose(by_row, width, stride, rest);
            let joining = Joining { from: rest, stride: width, apart: half * width, scales: None };
            pairs.join(&joining, &mut packed[..half * width], width);
        } else {
            routines.transpose(by_row, width, stride, packed);
        }
        context.packed(rows, elements, context.problem().q.dtype().size());
    }

    /// Readies one tile of keys and values.
    pub fn load(&mut self, keys: Range<usize>, values: Values) {
        let context = self.context;
        if let Some(pairs) = self.pairs {
            self.pair_keys(pairs, keys.clone());
            self.pair_values(pairs, keys, values);
        } else {
            self.k.load(context, &context.k, keys.clone(), Values::AsStored, self.reused);
            self.v.load(context, &context.v, keys, values, self.reused);
        }
    }

    #[inline(never)]
    fn pair_keys(&mut self, pairs: &PairedProducts<T>, keys: Range<usize>) {
        let (context, routines, elements) = (self.context, self.context.routines, self.context.k.store.width);
        let (stride, half, mut list) = (routines.padded(elements), elements.div_ceil(2), Rows::new());
        let words = routines.padded(half);
        (self.k.first, self.k.layout) = (keys.start, [keys.len(), half, words]);
        for part in cut(keys.clone(), PAIRING_KEYS) {
            let rows = part.start - keys.start..part.end - keys.start;
            context.stage(context.k.list(part, &mut list), Values::AsStored, self.work, stride);
            if self.integer {
                routines.scale_rows(self.work, stride, true, &mut self.k.steps[rows.clone()]);
            }
            let joining = Joining { from: self.work, stride, apart: half, scales: None };
            pairs.join(&joining, &mut self.k.copy[rows.start * words..rows.end * words], words);
            context.packed(rows.len(), elements, 0);
        }
    }

    /// Pairs start at even keys, and a key outside the tile counts as zeros.
    #[inline(never)]
    fn pair_values(&mut self, pairs: &PairedProducts<T>, keys: Range<usize>, values: Values) {
        let (context, routines, width) = (self.context, self.context.routines, self.context.v.store.width);
        let (stride, first, mut list) = (routines.padded(width), keys.start & !1, Rows::new());
        (self.v.first, self.v.layout) = (first, [(keys.end - first).div_ceil(2), width, stride]);
        for part in cut(keys, PAIRING_KEYS) {
            let (lead, lines) = (part.start & 1, (part.start - first) / 2..(part.end - first).div_ceil(2));
            self.work[..lead * stride].fill(T::ZERO);
            context.stage(
                context.v.list(part.clone(), &mut list),
                values,
                &mut self.work[lead * stride..],
                stride,
            );
            self.work[(lead + part.len()) * stride..2 * lines.len() * stride].fill(T::ZERO);
            if self.integer {
                routines.scale_rows(
                    self.work,
                    stride,
                    false,
                    &mut self.v.steps[2 * lines.start..2 * lines.end],
                );
            }
            let joining = Joining { from: self.work, stride: 2 * stride, apart: stride, scales: None };
            pairs.join(&joining, &mut self.v.copy[lines.start * stride..lines.end * stride], stride);
            context.packed(part.len(), width, 0);
        }
    }

    /// `scores[key][query] = K Q`, raising `max` to the largest of each lane.
    #[inline(never)]
    pub fn score(
        &mut self,
        queries: &Queries,
        keys: &Range<usize>,
        scores: &mut [T],
        width: usize,
        max: Option<&mut Lanes<T>>,
        ahead: &mut Lookahead<'_>,
    ) {
        let (context, routines) = (self.context, self.context.routines);
        let rows = keys.start - self.k.first..keys.end - self.k.first;
        let first = queries.rows.start - self.first_row;
        let q = &self.q[first * routines.padded(context.k.store.width)..];
        let mut product = Product::new(self.k.rows(rows.clone()), q, scores, width);
        product.max = max;
        product.lane_scale = self.pairs.and_then(|_| self.query_scales[first..].first_chunk());
        product.row_scale = self.integer.then(|| &self.k.steps[rows]);
        self.pairs.map_or(&routines.floats, |pairs| &pairs.products).multiply(&mut product, ahead);
        let fetched = usize::from(std::mem::take(&mut self.k.unread)) * keys.len();
        context.multiplied(Loop::Qk, context.k.store, [width, keys.len(), fetched]);
    }

    /// `sums[element][query] = sums * keep + V' weights`. The weights start at the second line.
    pub fn weigh(
        &mut self,
        keys: &Range<usize>,
        weights: &mut [T],
        width: usize,
        keep: Option<&Lanes<T>>,
        sums: &mut [T],
        ahead: &mut Lookahead<'_>,
    ) {
        let (context, routines) = (self.context, self.context.routines);
        let rows = keys.start - self.v.first..keys.end - self.v.first;
        if let Some(pairs) = self.pairs {
            let lines = rows.start / 2..rows.end.div_ceil(2);
            weights[..width].fill(T::ZERO);
            weights[(1 + rows.len()) * width..][..width].fill(T::ZERO);
            let weights = &weights[(1 - rows.start % 2) * width..];
            let mut factors = [[T::ZERO; STRIP]; 2];
            let steps = self.integer.then(|| &self.v.steps[2 * lines.start..2 * lines.end]);
            if let Some(steps) = steps {
                routines.scale_weights(weights, width, steps, &mut factors);
            }
            let scales = steps.map(|steps| (steps, &factors[0]));
            let joining = Joining { from: weights, stride: 2 * width, apart: width, scales };
            pairs.join(&joining, &mut self.work[..lines.len() * width], width);
            let mut product = Product::new(self.v.rows(lines).transposed(), self.work, sums, width);
            (product.keep, product.lane_scale) = (keep, steps.map(|_| &factors[1]));
            pairs.products.multiply(&mut product, ahead);
        } else {
            let mut product = Product::new(self.v.rows(rows).transposed(), &weights[width..], sums, width);
            product.keep = keep;
            routines.floats.multiply(&mut product, ahead);
        }
        let fetched = usize::from(std::mem::take(&mut self.v.unread)) * keys.len();
        context.multiplied(Loop::Pv, context.v.store, [width, keys.len(), fetched]);
    }
}
