//! Attention in which every score gets the model's own numbers, and only -inf hides a key.

use eaves::{ScoreFunction, SparseSum, TileIndices};
use smallvec::SmallVec;

use super::call::{Call, Part, Strided};
use super::is_hidden;
use super::visible::Visible;
use crate::Result;
use crate::array::{Array, Data, Number};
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

/// One query's numbers in an array.
struct Row<'r> {
    data: &'r Data<'r>,
    start: usize,
    step: isize,
}

impl<'r> Row<'r> {
    fn new(array: &'r Array<'_>, at: &Strided, mut item: usize, (head, query): (usize, usize)) -> Self {
        let heads = at.shape.len() - 3;
        let mut steps = head as isize * at.strides[heads] + query as isize * at.strides[heads + 1];
        for axis in (0..heads).rev() {
            steps += (item % at.shape[axis]) as isize * at.strides[axis];
            item /= at.shape[axis];
        }
        Self { data: &array.data, start: at.offset.wrapping_add_signed(steps), step: at.strides[heads + 2] }
    }

    #[inline]
    fn get(&self, key: usize) -> Number {
        self.data.get(self.start.wrapping_add_signed(key as isize * self.step))
    }
}

impl ScoreFunction<f32> for Lookup<'_, '_> {
    fn apply(&self, tile: &TileIndices<'_>, scores: &mut [f32]) {
        let ([row_step, key_step], table) = (tile.strides(), &self.scores.table);
        for (row, &indices) in tile.rows().iter().enumerate() {
            let rows: SmallVec<[_; 4]> =
                self.arrays.iter().map(|(array, at)| Row::new(array, at, tile.item(), indices)).collect();
            let (conditions, biases) = rows.split_at(table.conditions.len());
            for (column, key) in tile.keys().enumerate() {
                let term = table.entry(conditions.iter().map(|condition| condition.get(key).is_true()));
                let score = &mut scores[row * row_step + column * key_step];
                *score = self.scores.element(term, *score, |bias| biases[bias].get(key).float());
            }
        }
    }

    fn differentiate(&self, _: &TileIndices<'_>, _: &[f32], _: &mut [f32], _: &mut SparseSum) {
        unreachable!("no gradient is asked for");
    }

    fn cost(&self) -> usize {
        64 * self.arrays.len().max(1)
    }
}
