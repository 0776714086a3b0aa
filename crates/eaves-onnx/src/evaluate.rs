//! Goes through a recipe's steps, and puts off all work that it can.

use eaves::Executor;
use smallvec::SmallVec;

use crate::array::layout::{Layout, Shape, broadcast, count};
use crate::array::{Array, Data, Number, Operands, Operation, Type, collected, filled, room_for};
use crate::attend::{Attention, Weights};
use crate::lazy::{Product, Sum};
use crate::moves::{self, Change};
use crate::recipe::{Operator, Recipe, Step};
use crate::{Result, ensure};

const ZERO: Number = Number::Float(0.0);

#[derive(Clone)]
pub enum Value<'a> {
    Array(Array<'a>),
    Sum(Box<Sum<'a>>),
    Weights(Box<Weights<'a>>),
    /// With the layout in which its dense result is seen.
    Attention(Box<Attention<'a>>, Layout),
}

impl<'a> Value<'a> {
    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Array(array) => array.shape(),
            Self::Sum(sum) => &sum.shape,
            Self::Weights(weights) => &weights.scores.shape,
            Self::Attention(_, layout) => &layout.shape,
        }
    }

    /// Writes floats in row-major order.
    pub fn write(&self, out: &mut [f32], threads: &dyn Executor) -> Result<()> {
        match self {
            _ if out.is_empty() => Ok(()),
            Self::Attention(attention, layout) => attention.write(out, layout, threads),
            _ => self.computed(threads)?.copy_to(0, out),
        }
    }

    pub fn computed(&self, threads: &dyn Executor) -> Result<Array<'a>> {
        match self {
            Self::Array(array) => Ok(array.clone()),
            Self::Sum(sum) => sum.computed(),
            Self::Weights(weights) => weights.computed(),
            Self::Attention(..) => {
                let mut out = filled(count(self.shape()), 0.0)?;
                self.write(&mut out, threads)?;
                Ok(Array::new(Data::Floats(out.into()), self.shape()))
            }
        }
    }

    fn uniform(&self) -> Option<Number> {
        if let Self::Array(array) = self { array.uniform() } else { None }
    }

    fn as_sum(&self, shape: &[usize]) -> Result<Option<Sum<'a>>> {
        if let Some(number) = self.uniform() {
            return Ok(Some(Sum::of_number(number, shape)));
        }
        match self {
            Self::Array(array) => Sum::of_array(&array.repeated(shape)?),
            Self::Sum(sum) => sum.repeated(shape),
            Self::Weights(_) | Self::Attention(..) => Ok(None),
        }
    }
}

struct Evaluation<'t> {
    threads: &'t dyn Executor,
    /// Whether all that is wanted is a shape.
    skips_elements: bool,
}

/// The results of a recipe.
pub fn evaluate<'a>(
    recipe: &Recipe,
    inputs: Vec<Array<'a>>,
    threads: &dyn Executor,
) -> Result<Vec<Value<'a>>> {
    let skips_elements = matches!(recipe.steps.last(), Some(Step { operator: Operator::Shape, .. }));
    let (evaluation, mut values) =
        (Evaluation { threads, skips_elements }, room_for(inputs.len() + recipe.steps.len())?);
    values.extend(inputs.into_iter().map(Value::Array));
    for Step { operator, operands } in &recipe.steps {
        let operands: SmallVec<[_; 5]> =
            operands.iter().map(|operand| operand.map(|index| &values[index])).collect();
        let value = evaluation.step(operator, &operands)?;
        drop(operands);
        values.push(value);
    }
    Ok(recipe.results.iter().map(|&index| values[index].clone()).collect())
}

fn integers<'a>(numbers: impl ExactSizeIterator<Item = usize>, shape: &[usize]) -> Result<Value<'a>> {
    let all = collected(numbers.map(|number| number as i64))?;
    Ok(Value::Array(Array::new(Data::Integers(all.into()), shape)))
}

impl Evaluation<'_> {
    fn step<'a>(&self, operator: &Operator, operands: &[Option<&Value<'a>>]) -> Result<Value<'a>> {
        let operand = |place: usize| operands.get(place).copied().flatten().ok_or("an operand is missing");
        match *operator {
            Operator::Constant(ref array) => Ok(Value::Array(array.clone())),
            Operator::Elementwise(operation) => {
                let operands =
                    (0..operands.len()).map(operand).collect::<std::result::Result<SmallVec<[_; 3]>, _>>()?;
                self.elementwise(operation, &operands)
            }
            Operator::Move(ref kind) => {
                let list = |operand: &Option<&Value<'_>>| operand.map(|value| self.list(value)).transpose();
                let lists = operands.iter().skip(1).map(list).collect::<Result<Vec<_>>>()?;
                self.moved(operand(0)?, &kind.change(operand(0)?.shape(), &lists)?)
            }
            Operator::MatMul => self.product(operand(0)?, operand(1)?),
            Operator::Range => match self.list(operand(0)?)?[..] {
                [end @ (0..)] => integers(0..end as usize, &[end as usize]),
                ref ends => Err(format!("{ends:?} is no length").into()),
            },
            Operator::Shape => integers(operand(0)?.shape().iter().copied(), &[operand(0)?.shape().len()]),
            Operator::Size(axis) => {
                let shape = operand(0)?.shape();
                integers([shape[moves::index(axis, shape.len())?]].into_iter(), &[])
            }
            Operator::Softmax { axis, flattens, empty_is_zero } => {
                self.softmax(operand(0)?, axis, flattens, empty_is_zero)
            }
            Operator::Trilu { upper } => self.triangle(operand(0)?, operand(1).ok(), upper),
        }
    }

    fn list(&self, value: &Value<'_>) -> Result<Vec<i64>> {
        collected(value.computed(self.threads)?.numbers().map(Number::integer))
    }

    /// A stand-in for a result whose elements nobody will read.
    fn unread<'a>(&self, shape: &[usize]) -> Option<Value<'a>> {
        (self.skips_elements || count(shape) == 0).then(|| Value::Array(Array::full(ZERO, shape)))
    }

    fn elementwise<'a>(&self, operation: Operation, operands: &[&Value<'a>]) -> Result<Value<'a>> {
        let shape =
            operands.iter().try_fold(Shape::new(), |shape, value| broadcast(&shape, value.shape()))?;
        if let Some(value) = self.unread(&shape) {
            return Ok(value);
        }
        if let Some(numbers) =
            operands.iter().map(|value| value.uniform()).collect::<Option<SmallVec<[_; 3]>>>()
        {
            return Ok(Value::Array(Array::full(operation.apply(&numbers)?, &shape)));
        }
        let arrays = || operands.iter().map(|value| value.computed(self.threads)).collect::<Result<Vec<_>>>();
        match (operation, operands) {
            (Operation::NanToZero, [Value::Weights(weights)]) => {
                return Ok(Value::Weights(Box::new(Weights { nan_is_zero: true, ..*weights.clone() })));
            }
            (Operation::Cast(Type::Float), [value @ (Value::Weights(_) | Value::Attention(..))]) => {
                return Ok((*value).clone());
            }
            (Operation::Cast(Type::Float), [value @ Value::Array(array)]) if array.floats().is_ok() => {
                return Ok((*value).clone());
            }
            _ if operands.iter().all(|value| matches!(value, Value::Array(_))) => {
                let arrays = Operands::for_operation(&arrays()?, &shape, operation)?;
                let can_wait = arrays.widens() || (operands.len() > 1 && arrays.has_matrix_of_floats());
                if !can_wait {
                    return arrays.apply(operation).map(Value::Array);
                }
            }
            _ => {}
        }
        let sums = operands.iter().map(|value| value.as_sum(&shape)).collect::<Result<Option<Vec<_>>>>()?;
        match sums.map(|sums| Sum::apply(operation, &sums)).transpose()?.flatten() {
            Some(sum) => Ok(Value::Sum(Box::new(sum))),
            None => Array::computed(operation, &arrays()?, &shape).map(Value::Array),
        }
    }

    fn moved<'a>(&self, value: &Value<'a>, change: &Change) -> Result<Value<'a>> {
        let apply = |layout: &Layout| change.apply(layout);
        if let Value::Array(array) = value
            && let Some(layout) = apply(&array.layout)
        {
            return Ok(Value::Array(array.with_layout(layout)));
        }
        let moved = apply(&Layout::dense(value.shape())).ok_or("an array cannot be moved")?;
        if let Some(value) = self.unread(&moved.shape) {
            return Ok(value);
        }
        let (keeps_order, sum) =
            (moved == Layout::dense(&moved.shape) && moved.count() == count(value.shape()), |sum| {
                Value::Sum(Box::new(sum))
            });
        let lazily = match value {
            Value::Sum(own) if keeps_order || own.product.is_none() => Some(sum(own.moved(apply)?)),
            Value::Weights(own) if keeps_order && moved.shape.last() == value.shape().last() => {
                Some(Value::Weights(Box::new(Weights { scores: own.scores.moved(apply)?, ..**own })))
            }
            Value::Attention(attention, layout) if moved.count() == layout.count() => {
                let is_permutation = keeps_order || matches!(change, Change::Transpose(_));
                apply(layout)
                    .filter(|_| is_permutation)
                    .map(|layout| Value::Attention(attention.clone(), layout))
            }
            _ => None,
        };
        lazily.map_or_else(|| value.computed(self.threads)?.moved(apply).map(Value::Array), Ok)
    }

    fn product<'a>(&self, left: &Value<'a>, right: &Value<'a>) -> Result<Value<'a>> {
        let [a, b, product, result] = Product::shapes(left.shape(), right.shape())?;
        if let Some(value) = self.unread(&result) {
            return Ok(value);
        }
        if count(&a) == 0 {
            return Ok(Value::Array(Array::full(ZERO, &result)));
        }
        let right = right.computed(self.threads)?.reshaped(&b);
        if let Value::Weights(weights) = left
            && let Some(attention) = Attention::new(weights, &right, &product)?
        {
            return Ok(Value::Attention(Box::new(attention), Layout::dense(&result)));
        }
        let product = Product::new(&left.computed(self.threads)?.reshaped(&a), &right, &product)?;
        Ok(Value::Sum(Box::new(Sum::of_product(product, &result))))
    }

    fn softmax<'a>(
        &self,
        value: &Value<'a>,
        axis: i64,
        flattens: bool,
        empty_is_zero: bool,
    ) -> Result<Value<'a>> {
        let (shape, axis) = (value.shape(), moves::index(axis, value.shape().len())?);
        if let Some(value) = self.unread(shape) {
            return Ok(value);
        }
        let (size, inner) =
            if flattens { (count(&shape[axis..]), 1) } else { (shape[axis], count(&shape[axis + 1..])) };
        match value {
            Value::Sum(scores)
                if (Some(&size), inner) == (shape.last(), 1)
                    && scores.product.as_ref().is_some_and(|product| product.keys == size) =>
            {
                Ok(Value::Weights(Box::new(Weights {
                    scores: *scores.clone(),
                    nan_is_zero: false,
                    empty_is_zero,
                })))
            }
            _ => value.computed(self.threads)?.softmax(size, inner, empty_is_zero).map(Value::Array),
        }
    }

    fn triangle<'a>(
        &self,
        value: &Value<'a>,
        diagonal: Option<&Value<'a>>,
        upper: bool,
    ) -> Result<Value<'a>> {
        let &[.., rows, columns] = value.shape() else {
            return Err(format!("an array of shape {:?} has no triangle", value.shape()).into());
        };
        if let Some(value) = self.unread(value.shape()) {
            return Ok(value);
        }
        let diagonal = diagonal.map_or(Ok(vec![0]), |diagonal| self.list(diagonal))?;
        ensure!(diagonal.len() == 1, "{diagonal:?} is no diagonal");
        let (rows, columns) = (integers(0..rows, &[rows, 1])?, integers(0..columns, &[columns])?);
        let constant = |number| Value::Array(Array::full(number, &[]));
        let side = if upper { Operation::GreaterOrEqual } else { Operation::LessOrEqual };
        let distance = self.elementwise(Operation::Sub, &[&columns, &rows])?;
        let kept = self.elementwise(side, &[&distance, &constant(Number::Integer(diagonal[0]))])?;
        let like = match value {
            Value::Sum(sum) => sum.table.entries[0].constant,
            Value::Array(array) => array.get(0),
            Value::Weights(_) | Value::Attention(..) => ZERO,
        };
        self.elementwise(Operation::Where, &[&kept, value, &constant(like.zero())])
    }
}
