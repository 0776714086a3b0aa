//! An array whose elements follow from a few conditions, such as "is no padding" and "is in the window".
//!
//! Each condition is small by itself. An element-wise operation changes only the entries of the table, so however a model
//! spells out its mask, nothing of the mask's full size is made.

use smallvec::{SmallVec, smallvec};

use crate::Result;
use crate::array::{Array, Data, Number, Operands, Operation};

/// An index into the entries is a byte.
const MOST_CONDITIONS: usize = 8;

#[derive(Clone)]
pub struct Table<'a, T> {
    /// Bools, each with the shape of the whole.
    pub conditions: Vec<Array<'a>>,
    /// Bit `i` of an entry's index is condition `i`.
    pub entries: Vec<T>,
}

/// The entries' indices, for a row of each condition. All are `len` long.
pub fn indices(conditions: &[Data<'_>], len: usize) -> SmallVec<[u8; 128]> {
    let mut indices: SmallVec<_> = smallvec![0; len];
    for (bit, condition) in conditions.iter().enumerate() {
        let Data::Bools(bytes) = condition else { unreachable!("a condition holds bools") };
        let pairs = <[u8]>::iter_mut(&mut indices).zip(&bytes[..]);
        pairs.for_each(|(index, &byte)| *index |= u8::from(byte != 0) << bit);
    }
    indices
}

impl<'a> Table<'a, Number> {
    /// The table of an array that holds at most two different numbers.
    pub fn of(array: &Array<'a>) -> Result<Option<Self>> {
        let array = array.by_diagonals();
        if let Some(number) = array.uniform() {
            return Ok(Some(Self::constant(number)));
        }
        let first = array.get(0);
        let Some(second) = array.other_than([first; 2]) else {
            return Ok(Some(Self::constant(first)));
        };
        if let Number::Bool(_) = first {
            return Ok(Some(Self {
                conditions: vec![array],
                entries: vec![Number::Bool(false), Number::Bool(true)],
            }));
        }
        if array.other_than([first, second]).is_some() {
            return Ok(None);
        }
        // The higher number is usually that of a visible key.
        let entries = if first.float() < second.float() { vec![first, second] } else { vec![second, first] };
        let (higher, shape) = (Array::full(entries[1], &[]), array.layout.shape.clone());
        Ok(Some(Self {
            conditions: vec![Array::computed(Operation::Equal, &[array, higher], &shape)?],
            entries,
        }))
    }

    pub fn computed(&self, shape: &[usize]) -> Result<Array<'a>> {
        if let Some(number) = self.only() {
            return Ok(Array::full(number, shape));
        }
        Operands::new(&self.conditions, shape)?.map(|rows| {
            Data::of(
                self.entries[0],
                indices(rows, rows[0].len()).iter().map(|&index| self.entries[usize::from(index)]),
            )
        })
    }
}

impl<'a, T: Copy + PartialEq> Table<'a, T> {
    pub fn constant(entry: T) -> Self {
        Self { conditions: Vec::new(), entries: vec![entry] }
    }

    /// The entry, if there is only one.
    pub fn only(&self) -> Option<T> {
        self.conditions.is_empty().then(|| self.entries[0])
    }

    pub fn map<U: Copy + PartialEq>(&self, function: impl Fn(T) -> U) -> Table<'a, U> {
        let entries = self.entries.iter().copied().map(function).collect();
        Table { conditions: self.conditions.clone(), entries }.simplified()
    }

    /// Combines tables of one shape, unless they have too many conditions.
    pub fn combined(tables: &[Self], function: impl Fn(&[T]) -> Result<T>) -> Result<Option<Self>> {
        let mut conditions: Vec<Array<'a>> = Vec::new();
        let mut bit_of = |own: &Array<'a>| {
            let is_same = |other: &Array<'a>| other.layout == own.layout && other.data == own.data;
            conditions.iter().position(is_same).unwrap_or_else(|| {
                conditions.push(own.clone());
                conditions.len() - 1
            })
        };
        let bits: Vec<Vec<usize>> =
            tables.iter().map(|table| table.conditions.iter().map(&mut bit_of).collect()).collect();
        if conditions.len() > MOST_CONDITIONS {
            return Ok(None);
        }
        let entry = |index: usize| {
            let own = |bits: &Vec<usize>| bits.iter().rev().fold(0, |own, bit| 2 * own + (index >> bit & 1));
            function(
                &tables.iter().zip(&bits).map(|(table, bits)| table.entries[own(bits)]).collect::<Vec<_>>(),
            )
        };
        let entries = (0..1 << conditions.len()).map(entry).collect::<Result<_>>()?;
        Ok(Some(Self { conditions, entries }.simplified()))
    }

    /// Drops the conditions that make no difference.
    fn simplified(mut self) -> Self {
        for bit in (0..self.conditions.len()).rev() {
            let halves = || self.entries.chunks(2 << bit).map(|both| both.split_at(1 << bit));
            if halves().all(|(without, with)| without == with) {
                self.entries = halves().flat_map(|(without, _)| without).copied().collect();
                self.conditions.remove(bit);
            }
        }
        self
    }
}
