//! Working memory that each thread keeps between calls.

use std::cell::Cell;

use crate::Result;
use crate::error::error;
use crate::real::Real;

/// A cache line, so that no vector straddles two.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(crate) struct Line([u8; 64]);

impl Line {
    const ZERO: Self = Self([0; 64]);
}

/// A thread keeps no more than this between calls.
const KEPT_BYTES: usize = 4 << 20;
/// Above this, asking for memory costs nothing beside filling it.
const LARGE_BYTES: usize = 64 << 20;

thread_local! {
    static KEPT: Cell<Vec<Line>> = const { Cell::new(Vec::new()) };
}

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
        reserve(&mut vector, 1)?;
        vector.push(item?);
    }
    Ok(vector)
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
pub(crate) fn out_of_memory(bytes: usize) -> crate::Error {
    error!(OutOfMemory, "could not allocate {bytes} bytes of memory")
}

/// This thread's working memory, on loan. It holds whatever was last left in it.
pub(crate) struct Scratch(Vec<Line>);

impl Scratch {
    pub(super) fn borrow() -> Self {
        Self(KEPT.try_with(Cell::take).unwrap_or_default())
    }

    /// The bytes that [`carve`](Self::carve) needs.
    pub fn bytes<T>(lengths: &[usize]) -> usize {
        lengths.iter().map(|len| (len * size_of::<T>()).next_multiple_of(size_of::<Line>())).sum()
    }

    /// Aligned buffers of these lengths.
    pub fn carve<T: Real, const N: usize>(&mut self, lengths: [usize; N]) -> Result<[&mut [T]; N]> {
        let lines = Self::bytes::<T>(&lengths) / size_of::<Line>();
        if self.0.len() < lines {
            self.0 = Vec::new();
            self.0 = filled(lines, Line::ZERO)?;
        }
        // SAFETY: the lines are initialised and aligned, and any bits are a `Real`.
        let mut rest = unsafe { self.0.align_to_mut::<T>().1 };
        Ok(lengths.map(|len| {
            let (buffer, after) =
                std::mem::take(&mut rest).split_at_mut(Self::bytes::<T>(&[len]) / size_of::<T>());
            rest = after;
            &mut buffer[..len]
        }))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if size_of_val(self.0.as_slice()) <= KEPT_BYTES {
            // This fails only while the thread ends, when the memory is simply freed.
            let _ = KEPT.try_with(|kept| kept.set(std::mem::take(&mut self.0)));
        }
    }
}
