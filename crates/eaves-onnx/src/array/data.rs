//! Elements of one type, and the loops over them that must be quick.

use std::borrow::Cow;

use super::Number::{self, Bool, Float, Integer};
use super::number::with_plain_operations;
use super::{Operation, Type, room_for};
use crate::Result;

#[derive(PartialEq)]
pub enum Data<'a> {
    Floats(Cow<'a, [f32]>),
    Integers(Cow<'a, [i64]>),
    /// Any byte but zero is true.
    Bools(Cow<'a, [u8]>),
}

/// The same expression for the elements of each type. With `wrap`, that is the variant.
macro_rules! with_elements {
    ($data:expr, |$all:ident $(, $wrap:ident)?| $body:expr) => {
        match $data {
            Data::Floats($all) => { $(let $wrap = Data::Floats;)? $body }
            Data::Integers($all) => { $(let $wrap = Data::Integers;)? $body }
            Data::Bools($all) => { $(let $wrap = Data::Bools;)? $body }
        }
    };
}

pub fn collected<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut all = room_for(items.len())?;
    all.extend(items);
    Ok(all)
}

impl Data<'_> {
    /// They all have the type of `like`.
    #[inline(always)]
    pub fn of(like: Number, numbers: impl ExactSizeIterator<Item = Number>) -> Result<Self> {
        Ok(match like {
            Float(_) => Self::Floats(collected(numbers.map(Number::float))?.into()),
            Integer(_) => Self::Integers(collected(numbers.map(Number::integer))?.into()),
            Bool(_) => Self::Bools(collected(numbers.map(|number| number.is_true().into()))?.into()),
        })
    }

    pub fn len(&self) -> usize {
        with_elements!(self, |all| all.len())
    }

    #[inline]
    pub fn get(&self, place: usize) -> Number {
        match self {
            Self::Floats(all) => Float(all[place]),
            Self::Integers(all) => Integer(all[place]),
            Self::Bools(all) => Bool(all[place] != 0),
        }
    }

    /// `len` elements that lie `step` apart.
    pub fn row(&self, start: usize, step: isize, len: usize) -> Data<'_> {
        with_elements!(self, |all, wrap| wrap(match step {
            0 => vec![all[start]; len].into(),
            1 => all[start..][..len].into(),
            _ => (0..len as isize).map(|index| all[start.wrapping_add_signed(index * step)]).collect(),
        }))
    }

    /// Adds elements of the same type, on the way to `total`.
    pub fn append(&mut self, more: &Data<'_>, total: usize) -> Result<()> {
        fn append<T: Copy>(all: &mut Cow<'_, [T]>, more: &[T], total: usize) -> Result<()> {
            let (missing, all) = (total - all.len(), all.to_mut());
            all.try_reserve_exact(missing).map_err(|_| format!("there is no memory for {total} numbers"))?;
            all.extend_from_slice(more);
            Ok(())
        }
        match (self, more) {
            (Self::Floats(all), Data::Floats(more)) => append(all, more, total),
            (Self::Integers(all), Data::Integers(more)) => append(all, more, total),
            (Self::Bools(all), Data::Bools(more)) => append(all, more, total),
            _ => Err("an array has numbers of two types".into()),
        }
    }

    /// The first element that is none of these. NaN is never one of them.
    pub fn other_than(&self, [a, b]: [Number; 2]) -> Option<Number> {
        fn find<T: Copy>(all: &[T], is_other: impl Fn(T) -> bool) -> Option<T> {
            // The search of a chunk has no early exit, so that it is vectorised.
            let chunk =
                all.chunks(256).find(|chunk| chunk.iter().fold(false, |any, &x| any | is_other(x)))?;
            chunk.iter().copied().find(|&x| is_other(x))
        }
        match self {
            Self::Floats(all) => find(all, |x| (x != a.float()) & (x != b.float())).map(Float),
            Self::Integers(all) => find(all, |x| (x != a.integer()) & (x != b.integer())).map(Integer),
            Self::Bools(all) => {
                let [a, b] = [a, b].map(Number::is_true);
                find(all, |x| ((x != 0) != a) & ((x != 0) != b)).map(|x| Bool(x != 0))
            }
        }
    }
}

impl Operation {
    /// Of operands of one length, which is not zero.
    pub fn apply_to_rows(self, rows: &[Data<'_>]) -> Result<Data<'static>> {
        use Operation::*;
        // Each operation gets loops of its own, in which nothing is left to decide.
        macro_rules! each {
            ($($name:ident $(($to:path))?),*) => {
                match self { $($name $(($to))? => loops(#[inline(always)] |numbers| $name $(($to))?.result(numbers), rows),)* }
            };
        }
        macro_rules! with_casts {
            ($($name:ident),*) => {
                each!(Cast(Type::Bool), Cast(Type::Float), Cast(Type::Int32), Cast(Type::Int64), $($name),*)
            };
        }
        let first: smallvec::SmallVec<[Number; 3]> = rows.iter().map(|row| row.get(0)).collect();
        self.apply(&first)?;
        let data = with_plain_operations!(with_casts);
        data.unwrap_or_else(|| Err(format!("{self:?} cannot take {first:?}").into()))
    }
}

#[inline(always)]
fn loops(function: impl Fn(&[Number]) -> Option<Number>, rows: &[Data<'_>]) -> Option<Result<Data<'static>>> {
    use Data::{Bools, Floats, Integers};
    macro_rules! zipped {
        ($($x:ident: $wrap:expr),*) => {{
            let len = rows[0].len();
            $(let $x = &$x[..len];)*
            let like = function(&[$($wrap($x[0])),*])?;
            Some(Data::of(like, (0..len).map(|index| function(&[$($wrap($x[index])),*]).unwrap_or(like))))
        }};
    }
    let bool = |byte: u8| Bool(byte != 0);
    match rows {
        [Floats(a)] => zipped!(a: Float),
        [Integers(a)] => zipped!(a: Integer),
        [Bools(a)] => zipped!(a: bool),
        [Floats(a), Floats(b)] => zipped!(a: Float, b: Float),
        [Integers(a), Integers(b)] => zipped!(a: Integer, b: Integer),
        [Bools(a), Bools(b)] => zipped!(a: bool, b: bool),
        [Bools(c), Floats(a), Floats(b)] => zipped!(c: bool, a: Float, b: Float),
        [Bools(c), Integers(a), Integers(b)] => zipped!(c: bool, a: Integer, b: Integer),
        [Bools(c), Bools(a), Bools(b)] => zipped!(c: bool, a: bool, b: bool),
        _ => None,
    }
}
