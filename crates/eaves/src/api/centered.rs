//! Giving scores back what a cache's key centres took from them.
//!
//! That is one number for each query, which changes no softmax. Only a softcap, a score function, a sink and the
//! results that hold a logit need it.

use super::call::Call;
use crate::base::{Result, Rows, SparseSum, Tensor, View, filled};
use crate::exec::with_float_state;
use crate::isa::Isa;
use crate::kv::PagedRows;
use crate::micro::MAX_STRIP;
use crate::spec::{ScoreFunction, TileIndices};

/// Each query's score against its key head's centre, `[item][head][query]`.
pub(super) struct CenterScores {
    scores: Vec<f32>,
    heads: usize,
    queries: usize,
}

impl CenterScores {
    pub fn of(call: &Call<'_>, q: &View<'_>, keys: &PagedRows, isa: &Isa<f32>) -> Result<Self> {
        let (spec, q, stride) = (&call.spec, Tensor::whole(q), isa.geometry.padded(keys.width));
        let (heads, queries) = (spec.heads, spec.queries);
        let (mut scores, mut query) = (filled(spec.items * heads * queries, 0.0)?, filled(stride, 0.0)?);
        with_float_state(!spec.variant.keep_denormals, &mut || {
            for (index, score) in scores.iter_mut().enumerate() {
                let (item, head, row) = (index / queries / heads, index / queries % heads, index % queries);
                isa.routines.widen(
                    Rows::new().run(&q.item(item), head, row..row + 1),
                    1.0,
                    &mut query,
                    stride,
                );
                let pairs = query.iter().zip(keys.center(item, spec.kv_head(spec.k, head)));
                let product = pairs.map(|(&a, &b)| if b == 0.0 { 0.0 } else { f64::from(a) * f64::from(b) });
                *score = (product.sum::<f64>() * spec.scale) as f32;
            }
        });
        Ok(Self { scores, heads, queries })
    }
}

impl ScoreFunction<f32> for CenterScores {
    fn apply(&self, tile: &TileIndices<'_>, scores: &mut [f32]) {
        let of = |&(head, query): &(usize, usize)| {
            self.scores[(tile.item * self.heads + head) * self.queries + query]
        };
        let [row_step, key_step] = tile.strides;
        if row_step > 1 {
            for (line, term) in scores.chunks_mut(row_step).zip(tile.rows.iter().map(of)) {
                line.iter_mut().for_each(|score| *score += term);
            }
            return;
        }
        let mut terms = [0.0; MAX_STRIP];
        terms.iter_mut().zip(tile.rows).for_each(|(term, row)| *term = of(row));
        for line in scores.chunks_mut(key_step) {
            line.iter_mut().zip(&terms).for_each(|(score, term)| *score += term);
        }
    }

    /// Adding a constant passes a gradient on as it is.
    fn differentiate(&self, _: &TileIndices<'_>, _: &[f32], _: &mut [f32], _: &mut SparseSum) {}

    fn cost(&self) -> usize {
        4
    }
}
