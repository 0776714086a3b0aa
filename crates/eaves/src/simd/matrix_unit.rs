//! A unit that multiplies small matrices, as Intel's AMX does.

use super::Simd;

/// The shapes of a unit's registers, which are part of a thread's state.
pub(crate) type UnitConfig = [u64; 8];

/// Squares of `LANES` lines of `LANES` elements, one below or beside the other.
#[derive(Clone, Copy)]
pub(crate) struct Squares<T> {
    pub origin: *const T,
    /// Elements from one line to the next.
    pub stride: isize,
}

/// Holds 2 x 2 squares of sums. Each element of an operand is two bf16 numbers, as in [`Pairs`](super::Pairs).
///
/// Every method needs the CPU to have the unit, and the process to be allowed to use it. Those that take `self` also
/// need the thread to be configured with [`CONFIG`](Self::CONFIG).
pub(crate) trait MatrixUnit<S: Simd>: Default {
    const CONFIG: UnitConfig;

    /// Returns the configuration that this one replaces. A host may count on finding its own again.
    ///
    /// # Safety
    /// The trait's conditions, and it must be `CONFIG` or one that this returned.
    unsafe fn configure(config: &UnitConfig) -> UnitConfig;

    /// # Safety
    /// The trait's conditions.
    unsafe fn clear(&mut self);

    /// `sums += a b`. `two` says whether `a` has a second square below, and whether `b` has one beside.
    ///
    /// # Safety
    /// The trait's conditions, and those squares must be readable.
    unsafe fn accumulate(&mut self, a: Squares<S::Real>, b: Squares<S::Real>, two: [bool; 2]);

    /// [`accumulate`](Self::accumulate) with the same `a` as last time, which is not read again.
    ///
    /// # Safety
    /// The trait's conditions, `b` must be readable, and `two` as it was then.
    unsafe fn accumulate_again(&mut self, b: Squares<S::Real>, two: [bool; 2]);

    /// Adds the last four products again, without reading memory.
    ///
    /// # Safety
    /// The trait's conditions.
    unsafe fn repeat(&mut self);

    /// Stores the sums, in lines of two vectors.
    ///
    /// # Safety
    /// The trait's conditions, and all four squares must be writable.
    unsafe fn store(&mut self, to: *mut S::Real);

    /// A vector of `count` elements and then zeros, for the edge of a square.
    ///
    /// # Safety
    /// Those elements must be readable, and fit a vector.
    unsafe fn load_first(simd: S, from: *const S::Real, count: usize) -> S::Vector;
}
