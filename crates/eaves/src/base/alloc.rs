//! Allocation that fails with an error, where the standard library would abort the host.

use super::{Error, Result, error};

/// A cache line, so that no vector straddles two.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(crate) struct Line([u8; 64]);

impl Line {
    pub const ZERO: Self = Self([0; 64]);
}

/// Above this, asking for memory costs nothing beside filling it.
const LARGE_BYTES: usize = 64 << 20;

/// A vector of `len` copies of `value`, or an error where `vec!` would abort.
pub(crate) fn filled<T: Clone>(len: usize, value: T) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    reserve(&mut vector, len)?;
    vector.resize(len, value);
    Ok(vector)
}

/// Collects `items`, or gives the first error, or one where `collect` would abort.
pub(crate) fn collected<T>(items: impl Iterator<Item = Result<T>>) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    reserve(&mut vector, items.size_hint().0)?;
    for item in items {
        push(&mut vector, item?)?;
    }
    Ok(vector)
}

/// `to_vec`, or an error where that would abort.
pub(crate) fn copied<T: Clone>(values: &[T]) -> Result<Vec<T>> {
    let mut copy = Vec::new();
    reserve(&mut copy, values.len())?;
    copy.extend_from_slice(values);
    Ok(copy)
}

/// `push`, or an error where that would abort.
#[inline]
pub(crate) fn push<T>(vector: &mut Vec<T>, item: T) -> Result<()> {
    reserve(vector, 1)?;
    vector.push(item);
    Ok(())
}

/// Asks for a large total in one piece and gives it back. A system that overcommits refuses an impossible
/// size only like this: it would grant it bit by bit, and then kill the process.
pub(crate) fn check_room(bytes: usize) -> Result<()> {
    let mut room = Vec::<u8>::new();
    if bytes > LARGE_BYTES {
        reserve(&mut room, bytes)?;
        std::hint::black_box(&room);
    }
    Ok(())
}

/// Makes room for `more` elements, or gives an error.
pub(crate) fn reserve<T>(vector: &mut Vec<T>, more: usize) -> Result<()> {
    let bytes = more.saturating_mul(size_of::<T>());
    vector.try_reserve(more).map_err(|_| out_of_memory(bytes))
}

#[cold]
#[inline(never)]
pub(crate) fn out_of_memory(bytes: usize) -> Error {
    error!(OutOfMemory, "could not allocate {bytes} bytes of memory")
}
