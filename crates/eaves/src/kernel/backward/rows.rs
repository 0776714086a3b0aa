//! Each row's saved statistics, and the gradients that follow from those alone.

use super::Backward;
use crate::base::{Real, Result, Rows, TensorMut};
use crate::exec::Scratch;
use crate::kernel::state::relative;
use crate::mask::{Band, Queries};
use crate::micro::{MAX_STRIP, RowStats};

impl<T: Real> Backward<'_, T> {
    /// Reads a strip's statistics, and leaves its rows of dO in `d_out`. `out` is a buffer like that.
    #[inline(never)]
    pub(super) fn row_stats(
        &self,
        item: usize,
        strip: &Queries,
        d_out: &mut [T],
        out: &mut [T],
    ) -> RowStats<T> {
        let (routines, saved, mut list) = (self.isa.routines, self.saved, Rows::new());
        let (stride, zeros) = (self.isa.geometry.padded(saved.out.width()), [T::ZERO; MAX_STRIP]);
        let mut rows = RowStats { max: zeros, inverse: zeros, delta: zeros };
        routines.widen(strip.list(&saved.d_out.item(item), &mut list), T::ONE, d_out, stride);
        routines.widen(strip.list(&saved.out.item(item), &mut list), T::ONE, out, stride);
        routines.dot_rows(d_out, out, stride, &mut rows.delta[..strip.len()]);
        let (stats, d_lse) = (saved.stats.item(item), saved.d_lse.as_ref().map(|d_lse| d_lse.item(item)));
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

    /// Visits each strip of one head's rows, with its statistics and the gradient of the sink from each row. A
    /// sink takes part in the softmax but has no value.
    fn visit_rows(
        &self,
        item: usize,
        head: usize,
        scratch: &mut Scratch,
        visit: &mut Visitor<'_, T>,
    ) -> Result<()> {
        let spec = self.inputs.mask.spec;
        let [d_out, out] = scratch.carve::<T, _>([MAX_STRIP * self.isa.geometry.padded(spec.v.width); 2])?;
        let sink = spec.variant.sinks.map_or(T::HIDDEN, |sinks| T::of(sinks[head]));
        for strip in Queries::new(head, 1, 0..Band::new(spec, item).queries).parts(MAX_STRIP) {
            let (rows, mut d_sink) = (self.row_stats(item, &strip, d_out, out), [T::ZERO; MAX_STRIP]);
            for (row, d_sink) in d_sink[..strip.len()].iter_mut().enumerate() {
                let weight = if sink == T::HIDDEN { T::ZERO } else { relative(sink, rows.max[row]) };
                *d_sink = -(weight * rows.inverse[row] * rows.delta[row]);
            }
            visit(&strip, &rows, &d_sink[..strip.len()]);
        }
        Ok(())
    }

    pub fn sink_gradient(&self, head: usize, scratch: &mut Scratch) -> Result<f64> {
        let (spec, mut total) = (self.inputs.mask.spec, 0.0);
        let has_sink = spec.variant.sinks.is_some_and(|sinks| sinks[head] != f64::NEG_INFINITY);
        for item in (0..spec.busy_items()).filter(|_| has_sink) {
            self.visit_rows(item, head, scratch, &mut |_, _, d_sink| {
                total += d_sink.iter().map(|term| term.to_f64()).sum::<f64>();
            })?;
        }
        Ok(total)
    }

    /// Adds one head's part to the gradient of a bias that is broadcast over the keys. Raising all of a row's
    /// scores and its sink alike moves only its lse, so that gradient is `d_lse` less the sink's.
    ///
    /// # Safety
    /// No other task may use `gradient` meanwhile.
    pub unsafe fn add_row_bias_gradient(
        &self,
        gradient: &TensorMut<'_>,
        (item, head): (usize, usize),
        scratch: &mut Scratch,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let mut plane = unsafe { gradient.claim(item) };
        let d_lse = self.saved.d_lse.as_ref().map(|d_lse| d_lse.item(item));
        self.visit_rows(item, head, scratch, &mut |strip, rows, d_sink| {
            for (row, query) in
                strip.rows.clone().enumerate().filter(|&(row, _)| rows.inverse[row] != T::ZERO)
            {
                let d_lse = d_lse.map_or(T::ZERO, |d_lse| d_lse.get(head, query, 0));
                plane.slice::<T>(head, query, 0..1)[0] += d_lse - d_sink[row];
            }
        })
    }
}

type Visitor<'v, T> = dyn FnMut(&Queries, &RowStats<T>, &[T]) + 'v;
