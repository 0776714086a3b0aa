//! Scores on their way to the softmax, and the masks that join them.

use smallvec::SmallVec;

use super::table::indices;
use super::{Product, Table};
use crate::Result;
use crate::array::layout::{Layout, Shape, count};
use crate::array::{Array, Data, Number, Operands, Operation, Type, collected};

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

    pub fn of_number(number: Number, shape: &[usize]) -> Self {
        Self::new(shape, Table::constant(Term::of(number)))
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
        if self.shape[..] == *shape {
            return Ok(Some(self.clone()));
        }
        let mut sum = self.moved(|layout| layout.repeated(shape))?;
        if let Some(product) = self.product.as_ref().filter(|_| count(shape) != count(&self.shape)) {
            sum.product = product.repeated(&self.shape, shape)?;
        }
        Ok((sum.product.is_some() == self.product.is_some()).then_some(sum))
    }

    /// The result of an operation on sums of one shape, if that is a sum too.
    pub fn apply(operation: Operation, operands: &[Self]) -> Result<Option<Self>> {
        use Operation::{Add, Cast, Div, Max, Mul, Sub, Tanh, Where};
        let constant = |terms: &[Term]| {
            operation.apply(&terms.iter().map(|term| term.constant).collect::<SmallVec<[_; 3]>>())
        };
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

    /// Turns a row of products into one of sums. `arrays` are those rows of the conditions and then of the biases.
    pub fn complete(&self, row: &mut [f32], arrays: &[Data<'_>]) {
        let (conditions, biases) = arrays.split_at(self.table.conditions.len());
        let (indices, entries) = (indices(conditions, row.len()), &self.table.entries[..]);
        let terms = || indices.iter().map(|&index| &entries[usize::from(index)]);
        if !entries.iter().all(|term| term.has_product) {
            row.iter_mut()
                .zip(terms())
                .for_each(|(sum, term)| *sum = if term.has_product { *sum } else { 0.0 });
        }
        for (index, bias) in biases.iter().enumerate() {
            let Data::Floats(bias) = bias else { unreachable!("a bias holds floats") };
            let (pairs, has_it) =
                (row.iter_mut().zip(&bias[..]), |term: &Term| term.biases >> index & 1 == 1);
            match entries.iter().all(has_it) {
                true => pairs.for_each(|(sum, bias)| *sum += bias),
                false => pairs
                    .zip(terms())
                    .filter(|(_, term)| has_it(term))
                    .for_each(|((sum, bias), _)| *sum += bias),
            }
        }
        if entries.iter().any(|term| term.constant.is_true()) {
            row.iter_mut().zip(terms()).for_each(|(sum, term)| *sum += term.constant.float());
        }
        if self.is_lifted {
            row.iter_mut().for_each(|sum| *sum = if *sum < f32::MIN { f32::MIN } else { *sum });
        }
    }

    pub fn computed(&self) -> Result<Array<'a>> {
        if self.is_mask() {
            return self.table.map(|term| term.constant).computed(&self.shape);
        }
        let product = match &self.product {
            Some(product) => product.computed(&self.shape)?,
            None => Array::full(Number::Float(0.0), &[]),
        };
        let arrays = [&[product], &self.table.conditions[..], &self.biases].concat();
        Operands::new(&arrays, &self.shape)?.map(|rows| {
            let mut sums = collected((0..rows[0].len()).map(|index| rows[0].get(index).float()))?;
            self.complete(&mut sums, &rows[1..]);
            Ok(Data::Floats(sums.into()))
        })
    }
}
