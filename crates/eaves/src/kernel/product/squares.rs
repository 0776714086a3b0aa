//! bf16 on a matrix unit. It multiplies squares of pairs, and the depth of its left operand must be dense.

use std::ops::Range;

use super::paired::Paired;
use super::{Panel, Sums};
use crate::base::{Matrix, Real};
use crate::kernel::Context;

pub(super) struct Bf16Squares;

impl Paired for Bf16Squares {
    const ON_UNIT: bool = true;

    /// The unit would otherwise pad the last of a row's pairs anew for each strip.
    fn key_pairs<T: Real>(context: &Context<'_, T>, pairs: usize) -> usize {
        context.padded(pairs)
    }

    /// Either the weights or the values must be transposed, so it takes whichever are fewer. A pipeline takes the values.
    fn sums_by_query<T: Real>(context: &Context<'_, T>, rows: usize, _: usize) -> bool {
        rows <= context.spec.v.width && (context.micro.overlap().is_none() || rows <= context.kernel.strip)
    }

    fn operands<'m, T: Real>(
        context: &Context<'_, T>,
        (v, lines): (&'m mut Panel<'_, T>, Range<usize>),
        (weights, width): (&'m [T], usize),
        spare: &'m mut [T],
        sums: &Sums<'_, T>,
    ) -> [Matrix<'m, T>; 2] {
        let (count, padded) = (lines.len(), context.padded(lines.len()));
        match sums {
            Sums::ByElement(_) => {
                v.transpose(context, 1);
                [v.by_columns(context, (0, 1), lines), Matrix::new(weights, count, width, width)]
            }
            Sums::ByQuery(..) => {
                context.routines.transpose(weights, padded, width, spare);
                [v.lines(lines), Matrix::new(spare, width, count, padded).transposed()]
            }
        }
    }
}
