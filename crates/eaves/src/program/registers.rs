//! What each value of a function varies by, and where it is kept.

use super::code::{Input, Instruction, Op};
use crate::isa::KEY_TILE;
use crate::micro::MAX_STRIP;
use crate::simd::MAX_LANES;
use crate::spec::TileIndices;

/// A register for pairs holds one vector for each key, so that a few of them stay in L1.
const PAIRS: usize = KEY_TILE * MAX_LANES;
/// With more heads in a group, a tile has nearly as many diagonals as pairs.
const MOST_DIAGONAL_HEADS: usize = 16;
/// Where a register of rows or keys has its values again, each spread over a vector.
pub(super) const SPREAD: usize = KEY_TILE + MAX_LANES;

/// The part of a tile over which a value stays the same, which is computed only once.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Class {
    Uniform,
    Row,
    Key,
    /// It follows from the head and the distance. One key further on, the rows have those of a group of rows before.
    Diagonal,
    Pair,
}

/// How the heads lie in a tile.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Heads {
    /// One, with its queries in the lanes.
    One,
    /// A few are interleaved in the lanes.
    Interleaved,
    Any,
}

impl Heads {
    pub const ALL: [Self; 3] = [Self::One, Self::Interleaved, Self::Any];

    pub fn of(tile: &TileIndices<'_>) -> Self {
        match (tile.strides[0], tile.group) {
            (1, 1) => Self::One,
            (1, ..=MOST_DIAGONAL_HEADS) => Self::Interleaved,
            _ => Self::Any,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Register {
    /// For a scatter, that of its indices: it sums over the rest first.
    pub class: Class,
    pub start: usize,
    /// Whether an instruction on pairs reads it.
    pub meets_pairs: bool,
}

/// A register for each instruction.
pub(super) struct Registers {
    pub each: Vec<Register>,
    /// The elements of all.
    pub len: usize,
}

const HEAD: u8 = 1;
const QUERY: u8 = 2;
const KEY: u8 = 4;
const DISTANCE: u8 = 8;

impl Registers {
    pub fn new(code: &[Instruction], heads: Heads) -> Self {
        let mut each = classes(code, heads);
        let mut last_use: Vec<_> = (0..code.len()).collect();
        for (index, instruction) in code.iter().enumerate() {
            for &operand in instruction.operands() {
                last_use[operand] = index;
                each[operand].meets_pairs |= each[index].class == Class::Pair;
            }
        }
        let (mut len, mut free) = (0, Vec::new());
        for (index, instruction) in code.iter().enumerate() {
            let Register { class, meets_pairs, .. } = each[index];
            let release = |free: &mut Vec<usize>, each: &[Register]| {
                for &operand in instruction.operands() {
                    let Register { class, start, .. } = each[operand];
                    if class == Class::Pair && last_use[operand] == index && !free.contains(&start) {
                        free.push(start);
                    }
                }
            };
            // A load keeps its indices, to find the one that was out of range.
            let in_place = !matches!(instruction.op, Op::Load(..));
            if in_place {
                release(&mut free, &each);
            }
            let size = match class {
                Class::Uniform => MAX_LANES,
                Class::Row | Class::Key if meets_pairs || matches!(instruction.op, Op::Scatter(_)) => {
                    SPREAD + PAIRS
                }
                Class::Row | Class::Key => SPREAD,
                Class::Diagonal => MAX_STRIP + KEY_TILE * MOST_DIAGONAL_HEADS,
                Class::Pair => PAIRS + MAX_LANES,
            };
            let reused = if class == Class::Pair { free.pop() } else { None };
            each[index].start = reused.unwrap_or_else(|| {
                len += size;
                len - size
            });
            if !in_place {
                release(&mut free, &each);
            }
        }
        Self { each, len }
    }
}

fn classes(code: &[Instruction], heads: Heads) -> Vec<Register> {
    let mut varies = Vec::<u8>::new();
    for (index, instruction) in code.iter().enumerate() {
        let of = |operands: &[usize]| operands.iter().fold(0, |all, &operand| all | varies[operand]);
        varies.push(match instruction.op {
            _ if index + 1 == code.len() => QUERY | KEY,
            Op::Input(Input::Score | Input::Gradient) => QUERY | KEY,
            Op::Input(Input::Head) if heads != Heads::One => HEAD,
            Op::Input(Input::Head | Input::Item) | Op::Constant(_) => 0,
            Op::Input(Input::Query) => QUERY,
            Op::Input(Input::Key) => KEY,
            Op::Input(Input::Distance) => DISTANCE,
            Op::Scatter(_) => of(&instruction.operands()[..2]),
            Op::Vector(_) | Op::Scalar(_) | Op::Integer(_) | Op::CheckDivisor | Op::Load(..) => {
                of(instruction.operands())
            }
        });
    }
    // A value of the head alone repeats along the diagonals, so its register serves the rows too.
    let class = |varies: u8| match varies {
        0 => Class::Uniform,
        _ if varies & !(HEAD | DISTANCE) == 0 && heads != Heads::Any => Class::Diagonal,
        _ if varies & !(HEAD | QUERY) == 0 => Class::Row,
        KEY => Class::Key,
        _ => Class::Pair,
    };
    varies.into_iter().map(|varies| Register { class: class(varies), start: 0, meets_pairs: false }).collect()
}
