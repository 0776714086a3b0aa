//! The gradients from one block of rows against one block of keys, with the scores recomputed.
//!
//! ```text
//! for each strip of queries, and each tile of keys that it sees:
//!     P  = exp(K Q - max) / sum        as in prefill, queries in the lanes
//!     dS = P * (V dO - delta)          delta = dO . O - d_lse
//!     dV += P dO;  dK += dS Q;  dQ += K' dS;  d_bias += dS
//! ```
//!
//! P and dS are exactly zero for a hidden pair. So that zero meets no NaN, the sums for dK and dQ take
//! non-finite elements of Q and K as zero; where those are visible, dS is NaN already.

use std::ops::Range;

use super::scores::{Lying, Scores};
use super::{Context, Values, relative};
use crate::Result;
use crate::exec::Scratch;
use crate::micro::{Finished, Lookahead, Product, Routines, STRIP};
use crate::plan::Block;
use crate::problem::Problem;
use crate::real::Real;
use crate::tensor::{Matrix, Rows, Tensor, TensorMut};
use crate::visibility::{KEY_TILE, Queries, Visibility, cut};

/// The forward call's results, and their gradients.
pub(crate) struct Recorded<'a> {
    pub out: Tensor<'a>,
    pub stats: Tensor<'a>,
    pub d_out: Tensor<'a>,
    pub d_lse: Option<Tensor<'a>>,
}

/// The wanted gradients, as zeroed, dense rows of the type computed in, broadcast like their inputs.
pub(crate) struct Sums<'a> {
    pub q: Option<TensorMut<'a>>,
    pub k: Option<TensorMut<'a>>,
    pub v: Option<TensorMut<'a>>,
    /// One wide if the bias is broadcast over keys.
    pub bias: Option<TensorMut<'a>>,
}

/// A backward call that is ready to run.
pub(crate) struct Backward<'a, T: 'static> {
    pub routines: &'static Routines<T>,
    pub problem: &'a Problem<'a>,
    pub visibility: &'a Visibility<'a>,
    pub recorded: &'a Recorded<'a>,
    pub sums: &'a Sums<'a>,
}

impl<T: Real> Backward<'_, T> {
    /// # Safety
    /// Only blocks of one round may run at the same time, each once.
    pub unsafe fn run(&self, block: &Block, scratch: &mut Scratch) -> Result<()> {
        for (item, group) in
            block.items.clone().flat_map(|item| block.groups.clone().map(move |group| (item, group)))
        {
            let queries = Queries {
                first_head: group * self.problem.group,
                group: self.problem.group,
                rows: block.rows.clone(),
            };
            let context = Context::new(self.routines, self.visibility, item, queries.first_head);
            if let Some(keys) = context.scene.outlook(&queries).narrow(&block.keys) {
                // SAFETY: the caller's promise.
                unsafe { self.differentiate(&context, &queries, keys, scratch) }?;
            }
        }
        Ok(())
    }

    /// The gradient of one head's sink, which takes part in each row's softmax but has no value.
    pub fn sink_gradient(&self, head: usize, sink: f64, scratch: &mut Scratch) -> Result<f64> {
        let [d_out, out] = scratch.carve::<T, _>([STRIP * self.routines.padded(self.problem.v.width); 2])?;
        let mut total = 0.0;
        for item in (0..self.problem.items()).filter(|_| sink != f64::NEG_INFINITY) {
            let all = Queries { first_head: head, group: 1, rows: 0..self.problem.item(item).queries };
            for strip in all.parts(STRIP) {
                let rows = self.finished(item, &strip, d_out, out);
                let terms = (0..strip.len())
                    .map(|row| relative(T::of(sink), rows.max[row]) * rows.inverse[row] * rows.delta[row]);
                total -= terms.map(T::to_f64).sum::<f64>();
            }
        }
        Ok(total)
    }

    /// Reads a strip's statistics, and leaves its rows of dO in `d_out`.
    fn finished(&self, item: usize, strip: &Queries, d_out: &mut [T], out: &mut [T]) -> Finished<T> {
        let (routines, recorded, mut list) = (self.routines, self.recorded, Rows::new());
        let stride = routines.padded(self.problem.v.width);
        let mut rows = Finished { max: [T::ZERO; STRIP], inverse: [T::ZERO; STRIP], delta: [T::ZERO; STRIP] };
        routines.widen(strip.list(&recorded.d_out.item(item), &mut list), T::ONE, d_out, stride);
        routines.widen(strip.list(&recorded.out.item(item), &mut list), T::ONE, out, stride);
        routines.dot_rows(d_out, out, stride, &mut rows.delta[..strip.len()]);
        let (stats, d_lse) =
            (recorded.stats.item(item), recorded.d_lse.as_ref().map(|d_lse| d_lse.item(item)));
        for (row, (head, query)) in strip.iter().enumerate() {
            let sum: T = stats.get(head, query, 1);
            if sum == T::ZERO {
                d_out[row * stride..][..stride].fill(T::ZERO);
                rows.delta[row] = T::ZERO;
            } else {
                (rows.max[row], rows.inverse[row]) = (stats.get(head, query, 0), T::ONE / sum);
                rows.delta[row] = rows.delta[row] - d_lse.map_or(T::ZERO, |d_lse| d_lse.get(head, query, 0));
            }
        }
        rows
    }

    /// # Safety
    /// No other task may use the gradients of these queries or these keys meanwhile.
    unsafe fn differentiate(
        &self,
        context: &Context<'_, T>,
        queries: &Queries,
        keys: Range<usize>,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let (routines, problem, item, head) =
            (self.routines, self.problem, context.scene.item.index, queries.first_head);
        let (k_width, v_width) = (problem.k.width, problem.v.width);
        let (k_stride, v_stride) = (routines.padded(k_width), routines.padded(v_width));
        let (area, k_block, v_block) =
            (KEY_TILE * context.strip, keys.len() * k_stride, keys.len() * v_stride);
        let (k_strip, v_strip) = (context.strip * k_stride, context.strip * v_stride);
        let lengths = [
            area, area, area, area, area, k_block, k_block, k_block, v_block, v_block, k_strip, k_strip,
            k_strip, v_strip, v_strip,
        ];
        let [
            scores,
            slopes,
            capped,
            by_query,
            by_key,
            k,
            finite_k,
            d_k,
            v,
            d_v,
            q,
            q_lanes,
            d_q,
            d_out,
            d_out_lanes,
        ] = scratch.carve::<T, _>(lengths)?;
        let mut spare = [by_query, by_key];
        let (score_factor, value_factor) =
            (T::of(problem.score_factor(head)), T::of(problem.value_factor(head)));
        let ones = [T::ONE; STRIP];
        let multiply = |a: Matrix<'_, T>, b: &[T], c: &mut [T], width: usize, accumulate: bool| {
            let mut product = Product::new(a, b, c, width);
            product.keep = accumulate.then_some(&ones);
            routines.floats.multiply(&mut product, &mut Lookahead::none());
        };

        let mut list = Rows::new();
        context.stage(context.v.list(keys.clone(), &mut list), Values::AsStored, v, v_stride);
        context.stage(context.k.list(keys.clone(), &mut list), Values::AsStored, k, k_stride);
        let finite_k = if routines.all_finite(k) {
            &*k
        } else {
            context.stage(&list, Values::Finite, finite_k, k_stride);
            finite_k
        };
        let [k, finite_k] = [&*k, finite_k].map(|k| Matrix::new(k, keys.len(), k_width, k_stride));
        let v = Matrix::new(v, keys.len(), v_width, v_stride);
        d_k.fill(T::ZERO);
        d_v.fill(T::ZERO);

        for strip in queries.strips(context.strip, routines.lanes) {
            let (outlook, count, width) =
                (context.scene.outlook(&strip), strip.len(), routines.padded(strip.len()));
            if outlook.narrow(&keys).is_none() {
                continue;
            }
            let rows = self.finished(item, &strip, d_out, d_out_lanes);
            if value_factor != T::ONE {
                d_out.iter_mut().for_each(|value| *value = *value * value_factor);
            }
            routines.widen(strip.list(&context.q, &mut list), score_factor, q, k_stride);
            for (by_row, lanes, stride) in
                [(&mut *q, &mut *q_lanes, k_stride), (&mut *d_out, &mut *d_out_lanes, v_stride)]
            {
                by_row[count * stride..width * stride].fill(T::ZERO);
                routines.transpose(by_row, width, stride, lanes);
            }
            if !routines.all_finite(&q[..count * k_stride]) {
                Values::Finite.zero_the_rest(q);
            }
            d_q.fill(T::ZERO);

            for tile in cut(keys.clone(), KEY_TILE).filter_map(|keys| outlook.tile(&keys)) {
                let (lines, length) =
                    (tile.keys.start - keys.start..tile.keys.end - keys.start, tile.keys.len() * width);
                let (scores, slopes) = (&mut scores[..length], &mut slopes[..length]);
                let shaping =
                    Scores { context, queries: &strip, tile: &tile, lying: Lying::QueriesInLanes(width) };
                multiply(k.slice_rows(lines.clone()), q_lanes, scores, width, false);
                if problem.options.softcap.is_some() {
                    shaping.cap(scores);
                    capped[..length].copy_from_slice(scores);
                }
                shaping.shape(scores, &mut spare);
                multiply(v.slice_rows(lines.clone()), d_out_lanes, slopes, width, false);
                shaping.drop_out(slopes);
                routines.differentiate(scores, slopes, width, &rows);
                if self.sums.v.is_some() {
                    shaping.drop_out(scores);
                    multiply(
                        Matrix::new(scores, lines.len(), count, width),
                        d_out,
                        &mut d_v[lines.start * v_stride..],
                        v_stride,
                        true,
                    );
                }
                // SAFETY: the caller's promise.
                unsafe { self.add_bias_gradient(item, &strip, &tile.keys, slopes, &mut spare) };
                if let Some(cap) = problem.options.softcap {
                    routines.uncap(slopes, capped, T::of(cap));
                }
                if self.sums.k.is_some() {
                    multiply(
                        Matrix::new(slopes, lines.len(), count, width),
                        q,
                        &mut d_k[lines.start * k_stride..],
                        k_stride,
                        true,
                    );
                }
                if self.sums.q.is_some() {
                    multiply(finite_k.slice_rows(lines).transposed(), slopes, d_q, width, true);
                }
            }
            routines.transpose(d_q, k_stride, width, q);
            // SAFETY: the caller's promise.
            unsafe { self.add_rows(&self.sums.q, item, &mut strip.iter(), q, score_factor) };
        }
        for (sum, store, part) in [(&self.sums.k, &problem.k, d_k), (&self.sums.v, &problem.v, d_v)] {
            let head = problem.shared_head(store, head);
            // SAFETY: the caller's promise.
            unsafe { self.add_rows(sum, item, &mut keys.clone().map(|key| (head, key)), part, T::ONE) };
        }
        Ok(())
    }

    /// # Safety
    /// No other task may use these rows of `sum` meanwhile.
    #[inline(never)]
    unsafe fn add_rows(
        &self,
        sum: &Option<TensorMut<'_>>,
        item: usize,
        rows: &mut dyn Iterator<Item = (usize, usize)>,
        part: &[T],
        factor: T,
    ) {
        let Some(sum) = sum else { return };
        // SAFETY: the caller's promise.
        let (mut plane, width) = (unsafe { sum.claim(item) }, sum.layout().width());
        for ((head, row), part) in rows.zip(part.chunks(self.routines.padded(width))) {
            self.routines.blend(plane.slice(head, row, 0..width), T::ONE, part, factor);
        }
    }

    /// # Safety
    /// No other task may use the bias's gradient at these queries and keys meanwhile.
    unsafe fn add_bias_gradient(
        &self,
        item: usize,
        strip: &Queries,
        keys: &Range<usize>,
        slopes: &[T],
        [by_query, by_key]: &mut [&mut [T]; 2],
    ) {
        let Some(sum) = &self.sums.bias else { return };
        let (width, stride) = (self.routines.padded(strip.len()), self.routines.padded(keys.len()));
        by_key[..slopes.len()].copy_from_slice(slopes);
        self.routines.transpose(by_key, stride, width, by_query);
        // SAFETY: the caller's promise.
        let mut plane = unsafe { sum.claim(item) };
        for ((head, query), row) in strip.iter().zip(by_query.chunks(stride)) {
            if sum.layout().width() == 1 {
                plane.slice::<T>(head, query, 0..1)[0] +=
                    row[..keys.len()].iter().fold(T::ZERO, |sum, &slope| sum + slope);
            } else {
                self.routines.blend(plane.slice(head, query, keys.clone()), T::ONE, row, T::ONE);
            }
        }
    }
}
