//! A table of the keys that each query sees, in eaves's terms.

use std::ops::RangeInclusive;

use super::call::{Call, Strided};
use crate::Result;
use crate::array::{Array, Number, Operation};
use crate::lazy::Table;

/// A key is visible if all of these say so.
#[derive(Default)]
pub struct Visible<'a> {
    /// The differences of a key's index from the query's.
    pub band: Option<RangeInclusive<i64>>,
    pub mask: Option<Array<'a>>,
    /// A mask that is the same for all keys.
    queries: Option<Array<'a>>,
}

/// Arrays that are all true just where the table is. The usual mask is true for only one choice of its conditions.
fn factors<'a>(table: &Table<'a, bool>, shape: &[usize]) -> Result<Vec<Array<'a>>> {
    let mut chosen = (0..table.entries.len()).filter(|&index| table.entries[index]);
    let (Some(index), None) = (chosen.next(), chosen.next()) else {
        return Ok(vec![table.map(Number::Bool).computed(shape)?]);
    };
    let factor = |(bit, condition): (usize, &Array<'a>)| match index >> bit & 1 {
        1 => Ok(condition.clone()),
        _ => Array::computed(Operation::Not, std::slice::from_ref(condition), shape),
    };
    table.conditions.iter().enumerate().map(factor).collect()
}

impl<'a> Visible<'a> {
    pub fn new(call: &Call<'_, 'a>, table: &Table<'a, bool>) -> Result<Self> {
        let (mut visible, shape, keys) = (Self::default(), &call.scores.shape, call.product.keys);
        for factor in factors(table, shape)? {
            let Strided { offset, strides, .. } = call.strided(&factor.layout, &[keys], &call.whole())?;
            let (outer, last) = strides.split_at(strides.len() - 2);
            if last == [-1, 1] && outer.iter().all(|&stride| stride == 0) {
                let holds = |distance: &i64| {
                    factor.data.get(offset.wrapping_add_signed(*distance as isize)).is_true()
                };
                let all = visible.band.clone().unwrap_or(1 - call.queries() as i64..=keys as i64 - 1);
                if let (Some(first), Some(last)) = (all.clone().find(holds), all.clone().rfind(holds))
                    && (first..last).all(|distance| holds(&distance))
                {
                    visible.band = Some(first..=last);
                    continue;
                }
            }
            let kind = if last[1] == 0 && last[0] != 0 { &mut visible.queries } else { &mut visible.mask };
            *kind = Some(match kind.take() {
                Some(other) => Array::computed(Operation::And, &[other, factor], shape)?,
                None => factor,
            });
        }
        Ok(visible)
    }

    /// Gives such rows the lse of one that has seen no key.
    pub fn mark_hidden_queries(&self, call: &Call<'_, 'a>, lse: &mut [f32]) {
        for (row, lse) in lse.iter_mut().enumerate().take_while(|_| self.queries.is_some()) {
            if self.queries.as_ref().is_some_and(|queries| !queries.get(row * call.product.keys).is_true()) {
                *lse = f32::NEG_INFINITY;
            }
        }
    }
}
