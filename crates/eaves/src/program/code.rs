//! The instructions of a traced function.

use super::integer::IntegerOp;
use crate::base::{Reading, Result, ensure, error};
use crate::micro::MapOp;

/// Bounds the registers, of which each takes a few KiB on each thread.
const MOST_INSTRUCTIONS: usize = 1 << 14;

/// The name of an operation, the earlier instructions that give its operands, and a constant's value or a table's number.
pub type Source = (String, Vec<usize>, f64);

/// What a tile gives.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Input {
    Score,
    /// That of the function's result, in its derivative.
    Gradient,
    Item,
    Head,
    Query,
    Key,
    /// The query less the key.
    Distance,
}

#[derive(Clone, Copy)]
pub(super) enum Op {
    Input(Input),
    Constant(f64),
    Vector(MapOp),
    Scalar(fn(f64, f64) -> f64),
    Integer(IntegerOp),
    /// Gives nothing, but reports an operand of zero.
    CheckDivisor,
    /// This table's element at a row and a column.
    Load(usize, Reading),
    /// Adds the third operand to the gradient of such an element.
    Scatter(usize),
}

#[derive(Clone, Copy)]
pub(super) struct Instruction {
    pub op: Op,
    operands: [usize; 3],
    arity: usize,
}

// SAFETY: these functions of C take any double. Rust's own are not stable, or less exact.
unsafe extern "C" {
    safe fn erf(x: f64) -> f64;
    safe fn erfc(x: f64) -> f64;
    safe fn asinh(x: f64) -> f64;
    safe fn acosh(x: f64) -> f64;
    safe fn atanh(x: f64) -> f64;
}

impl Instruction {
    pub fn operands(&self) -> &[usize] {
        &self.operands[..self.arity]
    }

    /// Its operands, with the first in place of any that it lacks.
    pub fn three_operands(&self) -> [usize; 3] {
        self.operands
    }

    /// As [`ScoreFunction::cost`](crate::ScoreFunction::cost), if it runs for each score.
    pub fn cost(&self) -> usize {
        match self.op {
            Op::Input(_) | Op::Constant(_) => 0,
            Op::Vector(MapOp::Exp | MapOp::Tanh | MapOp::Div | MapOp::Remainder | MapOp::Sqrt) => 24,
            Op::Vector(_) => 3,
            Op::Integer(_) | Op::CheckDivisor | Op::Load(..) | Op::Scatter(_) => 64,
            Op::Scalar(_) => 1024,
        }
    }
}

/// The last instruction gives the result, and must be a vector operation.
pub(super) fn parse(code: &[Source], tables: usize) -> Result<Vec<Instruction>> {
    let count = code.len();
    ensure!(
        count <= MOST_INSTRUCTIONS,
        Value,
        "a function has {count} operations, but the limit is {MOST_INSTRUCTIONS}"
    );
    let mut parsed = Vec::<Instruction>::new();
    for (index, (name, given, number)) in code.iter().enumerate() {
        let (op, arity) = operation(name, *number).ok_or_else(|| error!(Value, "{name} is no operation"))?;
        let gives_value = |&operand: &usize| {
            parsed.get(operand).is_some_and(|own| !matches!(own.op, Op::Scatter(_) | Op::CheckDivisor))
        };
        let is_sound = given.len() == arity
            && given.iter().all(gives_value)
            && !matches!(op, Op::Load(table, _) | Op::Scatter(table) if table >= tables)
            && (index + 1 < count || matches!(op, Op::Vector(_)));
        ensure!(is_sound, Value, "instruction {index}, {name}, is malformed");
        let mut operands = [given.first().copied().unwrap_or(index); 3];
        operands[..arity].copy_from_slice(given);
        parsed.push(Instruction { op, operands, arity });
    }
    Ok(parsed)
}

/// The operation of this name, and how many operands it takes.
fn operation(name: &str, number: f64) -> Option<(Op, usize)> {
    Some(match name {
        "score" => (Op::Input(Input::Score), 0),
        "gradient" => (Op::Input(Input::Gradient), 0),
        "item" => (Op::Input(Input::Item), 0),
        "head" => (Op::Input(Input::Head), 0),
        "query" => (Op::Input(Input::Query), 0),
        "key" => (Op::Input(Input::Key), 0),
        "distance" => (Op::Input(Input::Distance), 0),
        "constant" => (Op::Constant(number), 0),
        "load" => (Op::Load(number as usize, Reading::Plain), 2),
        "load_u8" => (Op::Load(number as usize, Reading::U8), 2),
        "load_i8" => (Op::Load(number as usize, Reading::I8), 2),
        "load_i16" => (Op::Load(number as usize, Reading::I16), 2),
        "packed_load" => (Op::Load(number as usize, Reading::Bits), 2),
        "check_divisor" => (Op::CheckDivisor, 1),
        "scatter" => (Op::Scatter(number as usize), 3),

        "copy" => (Op::Vector(MapOp::Copy), 1),
        "abs" => (Op::Vector(MapOp::Abs), 1),
        "floor" => (Op::Vector(MapOp::Floor), 1),
        "round" => (Op::Vector(MapOp::Round), 1),
        "to_int" => (Op::Vector(MapOp::ToInteger), 1),
        "to_f32" => (Op::Vector(MapOp::ToSingle), 1),
        "to_bf16" => (Op::Vector(MapOp::ToBf16), 1),
        "to_f16" => (Op::Vector(MapOp::ToHalf), 1),
        "sqrt" => (Op::Vector(MapOp::Sqrt), 1),
        "exp" => (Op::Vector(MapOp::Exp), 1),
        "tanh" => (Op::Vector(MapOp::Tanh), 1),
        "add" => (Op::Vector(MapOp::Add), 2),
        "sub" => (Op::Vector(MapOp::Sub), 2),
        "mul" => (Op::Vector(MapOp::Mul), 2),
        "div" => (Op::Vector(MapOp::Div), 2),
        "remainder" => (Op::Vector(MapOp::Remainder), 2),
        "min" => (Op::Vector(MapOp::Min), 2),
        "max" => (Op::Vector(MapOp::Max), 2),
        "lt" => (Op::Vector(MapOp::Less), 2),
        "le" => (Op::Vector(MapOp::LessOrEqual), 2),
        "eq" => (Op::Vector(MapOp::Equal), 2),
        "wrap" => (Op::Vector(MapOp::Wrap), 2),
        "select" => (Op::Vector(MapOp::Select), 3),

        // These are rounded only once, so that buckets of distances get the edges that torch gives them.
        "exact_exp" => (Op::Scalar(|x, _| x.exp()), 1),
        "exact_tanh" => (Op::Scalar(|x, _| x.tanh()), 1),
        "log" => (Op::Scalar(|x, _| x.ln()), 1),
        "log2" => (Op::Scalar(|x, _| x.log2()), 1),
        "log10" => (Op::Scalar(|x, _| x.log10()), 1),
        "log1p" => (Op::Scalar(|x, _| x.ln_1p()), 1),
        "expm1" => (Op::Scalar(|x, _| x.exp_m1()), 1),
        "sin" => (Op::Scalar(|x, _| x.sin()), 1),
        "cos" => (Op::Scalar(|x, _| x.cos()), 1),
        "tan" => (Op::Scalar(|x, _| x.tan()), 1),
        "asin" => (Op::Scalar(|x, _| x.asin()), 1),
        "acos" => (Op::Scalar(|x, _| x.acos()), 1),
        "sinh" => (Op::Scalar(|x, _| x.sinh()), 1),
        "cosh" => (Op::Scalar(|x, _| x.cosh()), 1),
        "asinh" => (Op::Scalar(|x, _| asinh(x)), 1),
        "acosh" => (Op::Scalar(|x, _| acosh(x)), 1),
        "atanh" => (Op::Scalar(|x, _| atanh(x)), 1),
        "erf" => (Op::Scalar(|x, _| erf(x)), 1),
        "erfc" => (Op::Scalar(|x, _| erfc(x)), 1),
        "hypot" => (Op::Scalar(f64::hypot), 2),
        "fmod" => (Op::Scalar(|a, b| a % b), 2),
        "atan2" => (Op::Scalar(f64::atan2), 2),
        "pow" => (Op::Scalar(f64::powf), 2),
        _ => return IntegerOp::named(name).map(|(op, arity)| (Op::Integer(op), arity)),
    })
}
