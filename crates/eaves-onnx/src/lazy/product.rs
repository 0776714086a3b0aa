//! A matrix product that has not been computed.

use crate::array::layout::{Shape, broadcast, checked, joined};
use crate::array::{Array, Data, room_for};
use crate::{Result, ensure};

/// `scale * q k'`, or `scale * tanh(inner_scale * q k')`.
///
/// Each row of the result has its own query and keys, the latter by broadcasting. So they follow any reshaping of the rows.
#[derive(Clone)]
pub struct Product<'a> {
    /// `[rows..., E]`.
    pub q: Array<'a>,
    /// `[rows..., S, E]`.
    pub k: Array<'a>,
    pub keys: usize,
    pub width: usize,
    pub scale: f64,
    pub inner_scale: Option<f64>,
}

/// The shape of a product of matrices, or of stacks of them.
fn shape_of(a: &[usize], b: &[usize]) -> Result<Shape> {
    let (Some((a_stack, &[rows, depth])), Some((b_stack, &[other, columns]))) =
        (a.split_last_chunk(), b.split_last_chunk())
    else {
        return Err(format!("shapes {a:?} and {b:?} are not those of matrices").into());
    };
    ensure!(depth == other, "matrices of shapes {a:?} and {b:?} cannot be multiplied");
    checked(joined(&broadcast(a_stack, b_stack)?, &[rows, columns]))
}

impl<'a> Product<'a> {
    /// The shapes of the operands with each vector as a matrix, that of their product, and that of ONNX's `MatMul`.
    pub fn shapes(a: &[usize], b: &[usize]) -> Result<[Shape; 4]> {
        let (row, column): (&[_], &[_]) =
            (&[1][..usize::from(a.len() == 1)], &[1][..usize::from(b.len() == 1)]);
        let (a, b) = (joined(row, a), joined(b, column));
        let product = shape_of(&a, &b)?;
        let mut result = product.clone();
        result.drain(product.len() - 1 - row.len()..product.len() - 1 + column.len());
        Ok([a, b, product, result])
    }

    /// Gives each row of a product its own copy of the right operand, without copying.
    pub fn for_each_row(matrices: &Array<'a>, rows: &[usize]) -> Result<Array<'a>> {
        let (stack, matrix) = matrices.shape().split_at(matrices.shape().len() - 2);
        let matrices = matrices.with_strided_last(2)?.reshaped(&joined(stack, &joined(&[1], matrix)));
        matrices.repeated(&checked(joined(rows, matrix))?)
    }

    /// Of matrices whose product has this shape.
    pub fn new(a: &Array<'a>, b: &Array<'a>, shape: &[usize]) -> Result<Self> {
        let (rank, (rows, keys)) = (b.shape().len(), shape.split_at(shape.len() - 1));
        let (width, order) =
            (b.shape()[rank - 2], (0..rank - 2).chain([rank - 1, rank - 2]).collect::<Shape>());
        let k = Self::for_each_row(&b.moved(|layout| layout.transposed(&order))?, rows)?;
        let q = a.with_strided_last(1)?.repeated(&checked(joined(rows, &[width]))?)?;
        Ok(Self { q, k, keys: keys[0], width, scale: 1.0, inner_scale: None })
    }

    /// Broadcasts the rows, unless the last axis of either shape is not that of the keys.
    pub fn repeated(&self, from: &[usize], to: &[usize]) -> Result<Option<Self>> {
        let (Some((&own, from)), Some((&new, to))) = (from.split_last(), to.split_last()) else {
            return Ok(None);
        };
        if [own, new] != [self.keys; 2] {
            return Ok(None);
        }
        let repeat = |array: &Array<'a>, last| {
            array.reshaped(&joined(from, last)).repeated(&checked(joined(to, last))?)
        };
        let (q, k) = (repeat(&self.q, &[self.width])?, repeat(&self.k, &[self.keys, self.width])?);
        Ok(Some(Self { q, k, ..*self }))
    }

    /// Every element, one by one. Attention never comes here.
    pub fn computed(&self, shape: &[usize]) -> Result<Array<'a>> {
        let (q, k, count) = (self.q.floats()?, self.k.floats()?, shape.iter().product());
        let row = |array: &Array<'_>, index: usize| {
            let step = array.layout.loops().last().map_or(0, |inner| inner.stride);
            let start = array.layout.at(index * self.width);
            (0..self.width as isize).map(move |column| start.wrapping_add_signed(column * step))
        };
        let mut elements = room_for(count)?;
        elements.extend((0..count).map(|index| {
            let pairs = row(&self.q, index / self.keys).zip(row(&self.k, index));
            let dot: f64 = pairs.map(|(a, b)| f64::from(q[a]) * f64::from(k[b])).sum();
            (self.scale * self.inner_scale.map_or(dot, |inner| (inner * dot).tanh())) as f32
        }));
        Ok(Array::new(Data::Floats(elements.into()), shape))
    }
}
