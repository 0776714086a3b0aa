//! Turns weights times values into calls of eaves.
//!
//! Models hide a key by giving it a very low score, which is often finite. Where that is sure to leave a weight of zero, the
//! key is skipped. A row that is left with no key then gets what the model's own numbers give it, in a second call.

mod bounds;
mod call;
mod exact;
mod visible;

use std::sync::atomic::Ordering::Relaxed;

use call::Call;
use eaves::Executor;
use visible::Visible;

use crate::array::layout::{Layout, joined};
use crate::array::{Array, Operation, filled};
use crate::lazy::{Product, Sum, Term};
use crate::{Result, SERVED};

/// With fewer queries for each key, a look at the inputs costs more than the keys that it saves.
const QUERIES_WORTH_A_LOOK: usize = 16;

/// The softmax of scores that hold a product, along its keys.
#[derive(Clone)]
pub struct Weights<'a> {
    pub scores: Sum<'a>,
    /// Else a row in which every score is -inf is NaN.
    pub nan_is_zero: bool,
    /// For a row in which no score is above the lowest float.
    pub empty_is_zero: bool,
}

#[derive(Clone)]
pub struct Attention<'a> {
    weights: Weights<'a>,
    /// `[rows..., S, Ev]`.
    v: Array<'a>,
}

impl<'a> Weights<'a> {
    pub fn computed(&self) -> Result<Array<'a>> {
        let shape = &self.scores.shape;
        let weights = self.scores.computed()?.softmax(shape[shape.len() - 1], 1, self.empty_is_zero)?;
        if self.nan_is_zero { Array::computed(Operation::NanToZero, &[weights], shape) } else { Ok(weights) }
    }
}

fn is_hidden(term: Term) -> bool {
    term.constant.float() == f32::NEG_INFINITY
}

impl<'a> Attention<'a> {
    /// `shape` is that of the result.
    pub fn new(weights: &Weights<'a>, v: &Array<'a>, shape: &[usize]) -> Result<Option<Self>> {
        let (rows, keys) = (&shape[..shape.len() - 1], v.shape()[v.shape().len() - 2]);
        let Some(mut scores) = weights.scores.repeated(&joined(rows, &[keys]))? else {
            return Ok(None);
        };
        for array in scores.table.conditions.iter_mut().chain(&mut scores.biases) {
            *array = array.with_strided_last(1)?;
        }
        Ok(Some(Self { weights: Weights { scores, ..*weights }, v: Product::for_each_row(v, rows)? }))
    }

    /// Writes the result as `seen` through that layout.
    pub fn write(&self, out: &mut [f32], seen: &Layout, threads: &dyn Executor) -> Result<()> {
        let (scores, v) = (&self.weights.scores, &self.v);
        let shape = joined(&v.shape()[..v.shape().len() - 2], &v.shape()[v.shape().len() - 1..]);
        if let Some(call) = Call::new(scores, v, &seen.inverse(&shape), threads) {
            self.run(&call, out)?;
            SERVED.fetch_add(1, Relaxed);
            return Ok(());
        }
        // No strides describe all of the arrays together, so each row of weights is a matrix of its own.
        let (rows, last) = scores.shape.split_at(scores.shape.len() - 1);
        let weights = self.weights.computed()?.reshaped(&joined(rows, &[1, last[0]]));
        let [.., product, _] = Product::shapes(weights.shape(), v.shape())?;
        Product::new(&weights, v, &product)?.computed(&shape)?.with_layout(seen.clone()).copy_to(0, out)
    }

    fn run(&self, call: &Call<'_, 'a>, out: &mut [f32]) -> Result<()> {
        let (scores, whole) = (&self.weights.scores, call.whole());
        let all_biases = (1 << scores.biases.len()) - 1;
        let is_open = |term: Term| term.has_product && term.biases == all_biases && !term.constant.is_true();
        let low: Vec<Term> =
            scores.table.entries.iter().copied().filter(|&term| !is_open(term) && !is_hidden(term)).collect();
        let mut lse = filled(whole.rows(call), 0.0)?;

        let needs_look = !low.is_empty() || (scores.is_lifted && !scores.biases.is_empty());
        let limits = match scores.biases.len() {
            0 | 1 if !needs_look => Some(bounds::Verdict::default()),
            0 | 1 if call.queries_per_key() >= QUERIES_WORTH_A_LOOK => bounds::look(call, &low)?,
            _ => None,
        };
        let Some(verdict) = limits else {
            exact::run(call, &whole, out, &mut lse)?;
            return self.fill_undefined(call, out, &lse);
        };

        let visible = Visible::new(call, &scores.table.map(is_open))?;
        call.run(&whole, &visible, scores.biases.first(), None, out, &mut lse)?;
        visible.mark_hidden_queries(call, &mut lse);
        if !low.is_empty() && lse.contains(&f32::NEG_INFINITY) {
            let are_alike = low.iter().all(|term| term.constant == low[0].constant)
                && !scores.table.entries.iter().copied().any(is_hidden)
                && (verdict.scores_vanish || low.iter().all(|term| !term.has_product && term.biases == 0));
            if are_alike {
                call.average_empty_rows(low[0].constant.float(), out, &mut lse)?;
            } else {
                for part in call.parts_with_empty_rows(&lse) {
                    exact::run(call, &part, out, &mut lse)?;
                }
            }
        }
        self.fill_undefined(call, out, &lse)
    }

    /// A softmax of nothing but -inf is NaN, as is one that meets NaN or +inf.
    fn fill_undefined(&self, call: &Call<'_, 'a>, out: &mut [f32], lse: &[f32]) -> Result<()> {
        let Weights { nan_is_zero, empty_is_zero, .. } = self.weights;
        for (row, &lse) in lse.iter().enumerate() {
            let is_empty = empty_is_zero && lse <= f32::MIN;
            if is_empty || !lse.is_finite() {
                let number = if is_empty || nan_is_zero { 0.0 } else { f32::NAN };
                call.places_of_row(row).for_each(|place| out[place] = number);
            }
        }
        Ok(())
    }
}
