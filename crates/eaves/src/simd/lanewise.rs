//! Conversions of a vector lane by lane, for the compiler to vectorise.

use super::{MAX_LANES, Simd};
use crate::base::scalar::{read, write};
use crate::base::{DType, Real};

/// # Safety
/// As for [`Simd::load_as`].
#[inline(always)]
pub(super) unsafe fn load<S: Simd>(simd: S, dtype: DType, from: *const u8) -> S::Vector {
    if S::Real::is(dtype) {
        // SAFETY: the caller's promise.
        return unsafe { simd.load(from.cast()) };
    }
    let mut lanes = [S::Real::ZERO; MAX_LANES];
    for (index, lane) in lanes[..S::LANES].iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        *lane = unsafe { read(dtype, from.add(index * dtype.size())) };
    }
    simd.get(&lanes, 0)
}

/// # Safety
/// As for [`Simd::store_as`].
#[inline(always)]
pub(super) unsafe fn store<S: Simd>(simd: S, dtype: DType, to: *mut u8, vector: S::Vector) {
    if S::Real::is(dtype) {
        // SAFETY: the caller's promise.
        return unsafe { simd.store(to.cast(), vector) };
    }
    for (index, &lane) in simd.to_array(vector)[..S::LANES].iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe { write(dtype, to.add(index * dtype.size()), lane) };
    }
}

/// A vector of small integers.
#[inline(always)]
pub(super) fn from_fn<S: Simd>(simd: S, integer: impl Fn(usize) -> i8) -> S::Vector {
    let mut lanes = [S::Real::ZERO; MAX_LANES];
    for (index, lane) in lanes[..S::LANES].iter_mut().enumerate() {
        *lane = S::Real::of_f32(integer(index).into());
    }
    simd.get(&lanes, 0)
}
