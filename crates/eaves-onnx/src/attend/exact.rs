//! Attention in which every score gets the model's own numbers, and only -inf hides a key.

use eaves::{ScoreFunction, SparseSum, TileIndices};
use smallvec::{SmallVec, smallvec};

use super::call::{Call, Part, Strided};
use super::is_hidden;
use super::visible::Visible;
use crate::Result;
use crate::array::Array;
use crate::lazy::Sum;

/// Looks each score's term up.
struct Lookup<'c, 'a> {
    scores: &'c Sum<'a>,
    /// The conditions, and then the biases.
    arrays: Vec<(&'c Array<'a>, Strided)>,
}

pub fn run<'c, 'a>(call: &Call<'c, 'a>, part: &Part, out: &mut [f32], lse: &mut [f32]) -> Result<()> {
    let (scores, table) = (call.scores, &call.scores.table);
    if scores.biases.is_empty()
        && table.conditions.len() <= 1
        && table.entries.iter().all(|term| term.has_product)
    {
        let bias = table.map(|term| term.constant).computed(&scores.shape)?;
        return call.run(part, &Visible::default(), Some(&bias), None, out, lse);
    }
    let visible = Visible::new(call, &table.map(|term| !is_hidden(term)))?;
    let strided =
        |array: &'c Array<'a>| Ok((array, call.strided(&array.layout, &[call.product.keys], part)?));
    let arrays = table.conditions.iter().chain(&scores.biases).map(strided).collect::<Result<_>>()?;
    call.run(part, &visible, None, Some(&Lookup { scores, arrays }), out, lse)
}

/// Where a query's numbers start in an array, and their stride.
fn place(at: &Strided, mut item: usize, (head, query): (usize, usize)) -> (usize, isize) {
    let heads = at.shape.len() - 3;
    let mut steps = head as isize * at.strides[heads] + query as isize * at.strides[heads + 1];
    for axis in (0..heads).rev() {
        steps += (item % at.shape[axis]) as isize * at.strides[axis];
        item /= at.shape[axis];
    }
    (at.offset.wrapping_add_signed(steps), at.strides[heads + 2])
}

impl ScoreFunction<f32> for Lookup<'_, '_> {
    fn apply(&self, tile: &TileIndices<'_>, scores: &mut [f32]) {
        let ([row_step, key_step], keys) = (tile.strides(), tile.keys());
        let mut sums: SmallVec<[f32; 128]> = smallvec![0.0; keys.len()];
        for (row, &indices) in tile.rows().iter().enumerate() {
            let rows = self.arrays.iter().map(|(array, at)| {
                let (start, step) = place(at, tile.item(), indices);
                array.data.row(start.wrapping_add_signed(keys.start as isize * step), step, keys.len())
            });
            let scores = &mut scores[row * row_step..];
            sums.iter_mut()
                .zip(scores.iter().step_by(key_step.max(1)))
                .for_each(|(sum, score)| *sum = *score);
            self.scores.complete(&mut sums, &rows.collect::<SmallVec<[_; 4]>>());
            scores.iter_mut().step_by(key_step.max(1)).zip(&sums).for_each(|(score, sum)| *score = *sum);
        }
    }

    fn differentiate(&self, _: &TileIndices<'_>, _: &[f32], _: &mut [f32], _: &mut SparseSum) {
        unreachable!("no gradient is asked for");
    }

    fn cost(&self) -> usize {
        64 * self.arrays.len().max(1)
    }
}
