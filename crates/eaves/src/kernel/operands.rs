//! Prefill's two products, and their operands in the form that each type of multiplication needs.
//!
//! Paired products hold two 16-bit numbers in a lane. For `K Q` those are elements half a row apart, and
//! for `V' P` neighbouring keys, so that every operand is paired by the same lane-wise step.
//!
//! For int16, each row of Q, K and V has its own scale. V's is folded into the weights, which get one scale
//! for each query and tile; so no key affects a query that does not see it.

use std::ops::Range;

use super::{Context, Values};
use crate::micro::{Joining, Lanes, PairedProducts, Product, STRIP};
use crate::plan::{BLOCK_STRIPS, Kernel};
use crate::problem::Sequence;
use crate::profile::Loop;
use crate::real::Real;
use crate::tensor::{Matrix, Rows};
use crate::visibility::{KEY_TILE, Queries};

/// The length of the buffer for paired operands' scales.
pub(super) const SCALES: usize = 2 * KEY_TILE + BLOCK_STRIPS * STRIP;
/// Rows further apart than this many times their width crowd into few cache sets, and are copied.
const SPARSE_ROWS: usize = 2;

pub(super) struct Operands<'s, T: 'static> {
    context: &'s Context<'s, T>,
    pairs: Option<&'s PairedProducts<T>>,
    integer: bool,
    /// Whether enough rows use a tile to repay copying it for the cache's sake.
    reused: bool,
    factor: T,
    /// `[strip][element][query]`
    q: &'s mut [T],
    k: &'s mut [T],
    v: &'s mut [T],
    /// Rows before they are paired, and then paired weights.
    work: &'s mut [T],
    query_scales: &'s mut [Lanes<T>],
    key_steps: &'s mut [T],
    value_steps: &'s mut [T],
}

/// The operands with one tile of keys and values.
pub(super) struct Loaded<'l, T: 'static> {
    context: &'l Context<'l, T>,
    pairs: Option<&'l PairedProducts<T>>,
    q: &'l [T],
    k: Matrix<'l, T>,
    v: Matrix<'l, T>,
    /// The key in the first row of `k`, and in the first half of the first row of `v`.
    first: (usize, usize),
    work: &'l mut [T],
    query_scales: &'l [Lanes<T>],
    /// Of keys and of values, for int16.
    steps: Option<(&'l [T], &'l [T])>,
    /// Whether `k`, and `v`, lie in the caller's array and have yet to be read.
    unread: [bool; 2],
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
            k,
            v,
            work,
            query_scales: query_scales.as_chunks_mut().0,
            key_steps,
            value_steps,
        }
    }

    pub fn pack_queries(&mut self, strip: usize, queries: &Queries, width: usize) {
        let (routines, elements) = (self.context.routines, self.context.k.store.width);
        let (stride, rows) = (routines.padded(elements), queries.len());
        let packed = &mut self.q[strip * routines.strip * stride..][..width * stride];
        // Paired queries are scaled after the product, so that bf16 ones are not rounded again.
        let factor = if self.pairs.is_some() { T::ONE } else { self.factor };
        routines.widen(Rows::new().pick(&self.context.q, queries.iter()), factor, self.k, stride);
        self.k[rows * stride..width * stride].fill(T::ZERO);
        let Some(pairs) = self.pairs else { return routines.transpose(self.k, width, stride, packed) };
        let scales = &mut self.query_scales[strip];
        scales.fill(T::ONE);
        if self.integer {
            routines.scale_rows(self.k, stride, true, &mut scales[..rows]);
        }
        scales.iter_mut().for_each(|scale| *scale = *scale * self.factor);
        routines.transpose(self.k, width, stride, self.work);
        let half = elements.div_ceil(2);
        pairs.join(
            &Joining { from: self.work, stride: width, apart: half * width, scales: None },
            &mut packed[..half * width],
            width,
        );
    }

    pub fn load(&mut self, keys: Range<usize>, values: Values) -> Loaded<'_, T> {
        let (context, routines, count) = (self.context, self.context.routines, keys.len());
        let (k, v, first_value);
        let mut unread = [false; 2];
        if let Some(pairs) = self.pairs {
            let (mut list, elements) = (Rows::new(), context.k.store.width);
            let (stride, half) = (routines.padded(elements), elements.div_ceil(2));
            context.stage(context.k.list(keys.clone(), &mut list), Values::AsStored, self.work, stride);
            if self.integer {
                routines.scale_rows(self.work, stride, true, &mut self.key_steps[..count]);
            }
            let words = routines.padded(half);
            pairs.join(
                &Joining { from: self.work, stride, apart: half, scales: None },
                &mut self.k[..count * words],
                words,
            );
            k = Matrix::new(self.k, count, half, words);

            // Pairs start at even keys, and a key outside the tile counts as zeros.
            first_value = keys.start & !1;
            let (stride, lead, lines) = (
                routines.padded(context.v.store.width),
                keys.start & 1,
                (keys.end - first_value).div_ceil(2),
            );
            self.work[..lead * stride].fill(T::ZERO);
            context.stage(
                context.v.list(keys.clone(), &mut list),
                values,
                &mut self.work[lead * stride..],
                stride,
            );
            self.work[(lead + count) * stride..2 * lines * stride].fill(T::ZERO);
            if self.integer {
                routines.scale_rows(self.work, stride, false, &mut self.value_steps[..2 * lines]);
            }
            pairs.join(
                &Joining { from: self.work, stride: 2 * stride, apart: stride, scales: None },
                &mut self.v[..lines * stride],
                stride,
            );
            v = Matrix::new(self.v, lines, context.v.store.width, stride);
            context.packed(count, elements + stride, 0);
        } else {
            (k, unread[0]) = floats(context, &context.k, keys.clone(), Values::AsStored, self.reused, self.k);
            (v, unread[1]) = floats(context, &context.v, keys.clone(), values, self.reused, self.v);
            first_value = keys.start;
        }
        Loaded {
            context,
            pairs: self.pairs,
            q: self.q,
            k,
            v,
            first: (keys.start, first_value),
            work: self.work,
            query_scales: self.query_scales,
            steps: self.integer.then_some((self.key_steps, self.value_steps)),
            unread,
        }
    }
}

/// Keys or values where they lie if that will do, and else a copy; and whether it is the former.
fn floats<'m, T: Real>(
    context: &Context<'_, T>,
    source: &Sequence<'m>,
    keys: Range<usize>,
    values: Values,
    reused: bool,
    copy: &'m mut [T],
) -> (Matrix<'m, T>, bool) {
    let width = source.store.width;
    let will_do = |matrix: &Matrix<'_, T>| {
        values == Values::AsStored && (!reused || matrix.strides()[0].unsigned_abs() <= SPARSE_ROWS * width)
    };
    source.matrix(keys.clone()).filter(will_do).map(|matrix| (matrix, true)).unwrap_or_else(|| {
        let stride = context.routines.padded(width);
        context.stage(source.list(keys.clone(), &mut Rows::new()), values, copy, stride);
        (Matrix::new(copy, keys.len(), width, stride), false)
    })
}

impl<T: Real> Loaded<'_, T> {
    /// `scores[key][query] = K Q`, raising `max` to the largest of each lane.
    pub fn score(
        &mut self,
        strip: usize,
        keys: &Range<usize>,
        scores: &mut [T],
        width: usize,
        max: Option<&mut Lanes<T>>,
    ) {
        let routines = self.context.routines;
        let rows = keys.start - self.first.0..keys.end - self.first.0;
        let q = &self.q[strip * routines.strip * routines.padded(self.context.k.store.width)..];
        let mut product = Product::new(self.k.slice_rows(rows.clone()), q, scores, width);
        product.max = max;
        product.lane_scale = self.pairs.map(|_| &self.query_scales[strip]);
        product.row_scale = self.steps.map(|(key_steps, _)| &key_steps[rows]);
        self.pairs.map_or(&routines.floats, |pairs| &pairs.products).multiply(&mut product);
        self.multiplied(Loop::Qk, width, keys);
    }

    /// `sums[element][query] = sums * keep + V' weights`. The weights start at the second line.
    pub fn weigh(
        &mut self,
        keys: &Range<usize>,
        weights: &mut [T],
        width: usize,
        keep: Option<&Lanes<T>>,
        sums: &mut [T],
    ) {
        let routines = self.context.routines;
        let rows = keys.start - self.first.1..keys.end - self.first.1;
        let Some(pairs) = self.pairs else {
            let mut product =
                Product::new(self.v.slice_rows(rows).transposed(), &weights[width..], sums, width);
            product.keep = keep;
            routines.floats.multiply(&mut product);
            return self.multiplied(Loop::Pv, width, keys);
        };
        let lines = rows.start / 2..rows.end.div_ceil(2);
        weights[..width].fill(T::ZERO);
        weights[(1 + rows.len()) * width..][..width].fill(T::ZERO);
        let weights = &weights[(1 - rows.start % 2) * width..];
        let mut factors = [[T::ZERO; STRIP]; 2];
        let steps = self.steps.map(|(_, value_steps)| &value_steps[2 * lines.start..2 * lines.end]);
        if let Some(steps) = steps {
            routines.scale_weights(weights, width, steps, &mut factors);
        }
        let joining = Joining {
            from: weights,
            stride: 2 * width,
            apart: width,
            scales: steps.map(|steps| (steps, &factors[0])),
        };
        pairs.join(&joining, &mut self.work[..lines.len() * width], width);
        let mut product = Product::new(self.v.slice_rows(lines).transposed(), self.work, sums, width);
        (product.keep, product.lane_scale) = (keep, steps.map(|_| &factors[1]));
        pairs.products.multiply(&mut product);
        self.multiplied(Loop::Pv, width, keys);
    }

    #[inline(always)]
    fn multiplied(&mut self, product: Loop, rows: usize, keys: &Range<usize>) {
        let (which, source) =
            if matches!(product, Loop::Qk) { (0, &self.context.k) } else { (1, &self.context.v) };
        let fetched = usize::from(std::mem::take(&mut self.unread[which])) * keys.len();
        self.context.multiplied(product, source.store, [rows, keys.len(), fetched]);
    }
}
