//! Scores on their way to the softmax, and the masks that join them.

use super::{Product, Table};
use crate::Result;
use crate::array::layout::{Layout, Shape, count};
use crate::array::{Array, Data, Number, Operands, Operation, Type};

/// What an element is the sum of.
#[derive(Clone, Copy, PartialEq)]
pub struct Term {
    pub has_product: bool,
    /// One bit for each bias.
    pub biases: u32,
    pub constant: Number,
}

/// An array in which each element is a constant, plus perhaps a product, plus some of a few biases. A mask has only constants.
#[derive(Clone)]
pub struct Sum<'a> {
    /// It has elements.
    pub shape: Shape,
    pub table: Table<'a, Term>,
    pub product: Option<Product<'a>>,
    /// Floats, each with the shape of the whole.
    pub biases: Vec<Array<'a>>,
    /// Whether a sum of -inf is lifted to the lowest float. Nothing can follow that.
    pub is_lifted: bool,
}

impl Term {
    const ZERO: Self = Self::of(Number::Float(0.0));

    const fn of(constant: Number) -> Self {
        Self { has_product: false, biases: 0, constant }
    }
}

impl<'a> Sum<'a> {
    fn new(shape: &[usize], table: Table<'a, Term>) -> Self {
        Self { shape: Shape::from_slice(shape), table, product: None, biases: Vec::new(), is_lifted: false }
    }

    pub fn of_product(product: Product<'a>, shape: &[usize]) -> Self {
        Self {
            product: Some(product),
            ..Self::new(shape, Table::constant(Term { has_product: true, ..Term::ZERO }))
        }
    }

    /// The array as a table or a bias. Integers of many values are neither.
    pub fn of_array(array: &Array<'a>) -> Result<Option<Self>> {
        let are_floats = matches!(*array.data, Data::Floats(_));
        // eaves reads a whole matrix of floats faster than it can be searched here.
        if !(are_floats && array.is_matrix())
            && let Some(table) = Table::of(array)?
        {
            return Ok(Some(Self::new(array.shape(), table.map(Term::of))));
        }
        let table = Table::constant(Term { biases: 1, ..Term::ZERO });
        Ok(are_floats.then(|| Self { biases: vec![array.clone()], ..Self::new(array.shape(), table) }))
    }

    fn is_mask(&self) -> bool {
        self.product.is_none() && self.biases.is_empty()
    }

    fn number(&self) -> Option<f32> {
        self.table.only().filter(|_| self.is_mask()).map(|term| term.constant.float())
    }

    /// Moves all but the product.
    pub fn moved(&self, change: impl Fn(&Layout) -> Option<Layout>) -> Result<Self> {
        let mut moved = self.clone();
        for array in moved.table.conditions.iter_mut().chain(&mut moved.biases) {
            *array = array.moved(&change)?;
        }
        moved.shape = change(&Layout::dense(&self.shape)).ok_or("an array cannot be moved")?.shape;
        Ok(moved)
    }

    pub fn repeated(&self, shape: &[usize]) -> Result<Option<Self>> {
        let mut sum = self.moved(|layout| layout.repeated(shape))?;
        if let Some(product) = self.product.as_ref().filter(|_| count(shape) != count(&self.shape)) {
            sum.product = product.repeated(&self.shape, shape)?;
        }
        Ok((sum.product.is_some() == self.product.is_some()).then_some(sum))
    }

    /// The result of an operation on sums of one shape, if that is a sum too.
    pub fn apply(operation: Operation, operands: &[Self]) -> Result<Option<Self>> {
        use Operation::{Add, Cast, Div, Max, Mul, Sub, Tanh, Where};
        let constant =
            |terms: &[Term]| operation.apply(&terms.iter().map(|term| term.constant).collect::<Vec<_>>());
        let add = |terms: &[Term]| {
            let (has_product, biases) =
                (terms[0].has_product | terms[1].has_product, terms[0].biases | terms[1].biases);
            Ok(Term { has_product, biases, constant: constant(terms)? })
        };
        match (operation, operands) {
            _ if operands.iter().all(Self::is_mask) => {
                Self::combined(operands, |terms| constant(terms).map(Term::of))
            }
            (Cast(Type::Float), [sum]) => Ok(Some(sum.clone())),
            _ if operands.iter().any(|sum| sum.is_lifted) => Ok(None),
            (Add, [_, _]) => Self::combined(operands, add),
            (Sub, [_, mask]) if mask.is_mask() => Self::combined(operands, add),
            (Where, [condition, _, _]) if condition.is_mask() => {
                Self::combined(operands, |terms| Ok(terms[if terms[0].constant.is_true() { 1 } else { 2 }]))
            }
            (Mul | Max, [number, sum]) if number.is_mask() => sum.with_number(operation, number.number()),
            (Mul | Div | Max, [sum, number]) => sum.with_number(operation, number.number()),
            (Tanh, [sum]) => Ok(sum.capped()),
            _ => Ok(None),
        }
    }

    fn combined(operands: &[Self], function: impl Fn(&[Term]) -> Result<Term>) -> Result<Option<Self>> {
        let mut products = operands.iter().filter_map(|sum| sum.product.clone());
        let (product, biases) = (products.next(), operands.iter().flat_map(|sum| sum.biases.clone()));
        let (biases, mut before): (Vec<_>, _) = (biases.collect(), 0);
        if products.next().is_some() || biases.len() >= u32::BITS as usize {
            return Ok(None);
        }
        let renumbered = |sum: &Self| {
            let table = sum.table.map(|term| Term { biases: term.biases << before, ..term });
            before += sum.biases.len();
            table
        };
        let table = Table::combined(&operands.iter().map(renumbered).collect::<Vec<_>>(), function)?;
        Ok(table.map(|table| Self {
            shape: operands[0].shape.clone(),
            table,
            product,
            biases,
            is_lifted: false,
        }))
    }

    fn with_number(&self, operation: Operation, number: Option<f32>) -> Result<Option<Self>> {
        let mut sum = self.clone();
        let (number, factor) = match (operation, number) {
            (Operation::Mul, Some(number)) if number.is_normal() => (number, f64::from(number)),
            (Operation::Div, Some(number)) if number.is_normal() => (number, f64::from(number).recip()),
            (Operation::Max, Some(f32::MIN)) => (f32::MIN, 1.0),
            _ => return Ok(None),
        };
        let number = Number::Float(number);
        for term in &mut sum.table.entries {
            term.constant = operation.apply(&[term.constant, number])?;
        }
        if operation == Operation::Max {
            return Ok(Some(Self { is_lifted: true, ..sum }));
        }
        sum.product.iter_mut().for_each(|product| product.scale *= factor);
        for bias in &mut sum.biases {
            *bias = Array::computed(operation, &[bias.clone(), Array::full(number, &[])], &self.shape)?;
        }
        Ok(Some(sum))
    }

    fn capped(&self) -> Option<Self> {
        let term =
            self.table.only().filter(|term| term.has_product && term.biases == 0 && !term.constant.is_true());
        let product = term.and(self.product.clone()).filter(|product| product.inner_scale.is_none())?;
        Some(Self::of_product(
            Product { inner_scale: Some(product.scale), scale: 1.0, ..product },
            &self.shape,
        ))
    }

    #[inline]
    pub fn element(&self, term: Term, product: f32, bias: impl Fn(usize) -> f32) -> f32 {
        let biases = (0..self.biases.len()).filter(|index| term.biases >> index & 1 == 1).map(bias);
        let sum = biases.fold(if term.has_product { product } else { 0.0 }, |sum, bias| sum + bias);
        let sum = sum + term.constant.float();
        if self.is_lifted && sum < f32::MIN { f32::MIN } else { sum }
    }

    pub fn computed(&self) -> Result<Array<'a>> {
        if self.is_mask() {
            return self.table.map(|term| term.constant).computed(&self.shape);
        }
        let product = match &self.product {
            Some(product) => product.computed(&self.shape)?,
            None => Array::full(Number::Float(0.0), &[]),
        };
        let arrays = [&self.table.conditions[..], &self.biases, &[product]].concat();
        Operands::new(&arrays, &self.shape)?.map(|numbers| {
            let (conditions, parts) = numbers.split_at(self.table.conditions.len());
            let term = self.table.entry(conditions.iter().map(|bit| bit.is_true()));
            Ok(Number::Float(
                self.element(term, parts[self.biases.len()].float(), |bias| parts[bias].float()),
            ))
        })
    }
}
