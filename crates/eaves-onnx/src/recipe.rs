//! The text in which a node carries its piece of the graph.
//!
//! Each line is a step: an operator, its operands and its attributes, as in `Transpose 4 0,2,1,3`. An operand counts the
//! node's inputs and then the steps, and `_` leaves one out. The last line names the results. The version of the operator
//! set is that of this format. Operators that ONNX has mean the same here; the others are described below.

use std::str::FromStr;

use crate::array::layout::Shape;
use crate::array::{Array, Data, Number, Operation, Type};
use crate::moves::Move;
use crate::{Result, ensure};

pub enum Operator {
    /// `Float`, `Integer` and `Integers`, with their numbers as attributes.
    Constant(Array<'static>),
    Elementwise(Operation),
    Move(Move),
    MatMul,
    /// The integers from zero up to the operand.
    Range,
    Shape,
    /// The size of one axis.
    Size(i64),
    /// With `flattens`, the later axes count as part of `axis`, as before opset 13. With `empty_is_zero`, a row in which
    /// no score is above the lowest float gives zeros.
    Softmax {
        axis: i64,
        flattens: bool,
        empty_is_zero: bool,
    },
    Trilu {
        upper: bool,
    },
}

pub struct Step {
    pub operator: Operator,
    pub operands: Vec<Option<usize>>,
}

pub struct Recipe {
    pub steps: Vec<Step>,
    pub results: Vec<usize>,
}

fn list<T: FromStr<Err: std::error::Error + 'static>>(text: &str) -> Result<Vec<T>> {
    Ok(text.split_terminator(',').map(str::parse).collect::<std::result::Result<_, _>>()?)
}

fn elementwise(name: &str, attributes: &[i64]) -> Option<Operation> {
    // The codes of ONNX's `TensorProto.DataType`.
    let types = [(1, Type::Float), (6, Type::Int32), (7, Type::Int64), (9, Type::Bool)];
    match (name, attributes) {
        ("Cast", &[to]) => types.into_iter().find(|(code, _)| *code == to).map(|(_, to)| Operation::Cast(to)),
        (_, []) => Operation::plain(name),
        _ => None,
    }
}

fn operator(name: &str, attributes: &str) -> Result<Operator> {
    if name == "Float" {
        return Ok(Operator::Constant(Array::full(Number::Float(attributes.parse()?), &[])));
    }
    let numbers: Vec<i64> = list(attributes)?;
    Ok(match (name, &numbers[..]) {
        ("Integer", &[number]) => Operator::Constant(Array::full(Number::Integer(number), &[])),
        ("Integers", all) => {
            Operator::Constant(Array::new(Data::Integers(all.to_vec().into()), &[all.len()]))
        }
        ("Expand", []) => Operator::Move(Move::Expand),
        ("Gather", &[axis]) => Operator::Move(Move::Gather { axis }),
        ("Groups", []) => Operator::Move(Move::Groups),
        ("Reshape", &[allow_zero]) => Operator::Move(Move::Reshape { allow_zero: allow_zero != 0 }),
        ("Slice", []) => Operator::Move(Move::Slice),
        ("Split", &[axis, part @ (0..), parts]) if part < parts => {
            Operator::Move(Move::Split { axis, part: part.try_into()?, parts: parts.try_into()? })
        }
        ("Squeeze", []) => Operator::Move(Move::Squeeze),
        ("Transpose", order) => {
            let order =
                order.iter().map(|&axis| axis.try_into()).collect::<std::result::Result<Shape, _>>()?;
            ensure!((0..order.len()).all(|axis| order.contains(&axis)), "that is no order of axes");
            Operator::Move(Move::Transpose { order })
        }
        ("Unsqueeze", []) => Operator::Move(Move::Unsqueeze),
        ("MatMul", []) => Operator::MatMul,
        ("Range", []) => Operator::Range,
        ("Shape", []) => Operator::Shape,
        ("Size", &[axis]) => Operator::Size(axis),
        ("Softmax", &[axis, flattens, zero]) => {
            Operator::Softmax { axis, flattens: flattens != 0, empty_is_zero: zero != 0 }
        }
        ("Trilu", &[upper]) => Operator::Trilu { upper: upper != 0 },
        _ => Operator::Elementwise(elementwise(name, &numbers).ok_or("there is no such operator")?),
    })
}

fn step(line: &str, known: usize) -> Result<Step> {
    let mut words = line.split(' ').chain([""; 2]);
    let [name, operands, attributes] = std::array::from_fn(|_| words.next().unwrap_or_default());
    let operand = |text: &str| (text != "_").then(|| text.parse()).transpose();
    let operands: Vec<_> =
        operands.split_terminator(',').map(operand).collect::<std::result::Result<_, _>>()?;
    ensure!(
        operands.iter().flatten().all(|&operand: &usize| operand < known),
        "an operand does not exist yet"
    );
    Ok(Step { operator: operator(name, attributes)?, operands })
}

impl Recipe {
    /// For a node with this many inputs.
    pub fn parse(text: &str, inputs: usize) -> Result<Self> {
        let (steps, results) = text.rsplit_once("Return ").ok_or("the node's recipe has no result")?;
        let parse = |(index, line)| {
            step(line, inputs + index)
                .map_err(|why| format!("the node's recipe has the line {line:?}, but {why}").into())
        };
        let (steps, results) =
            (steps.lines().enumerate().map(parse).collect::<Result<Vec<_>>>()?, list(results)?);
        ensure!(
            results.iter().all(|&result| result < inputs + steps.len()),
            "a result of the node's recipe does not exist"
        );
        Ok(Self { steps, results })
    }
}
