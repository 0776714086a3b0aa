//! Arrays and short lists as C describes them.

use std::ffi::c_void;

use eaves::{MOST_AXES, View, ViewMut, row_major_strides};

use crate::pointer::{self, Descriptor};
use crate::status::{EAVES_ERROR_TYPE, EAVES_ERROR_VALUE, Failure, Result};

/// The type of an array's elements.
pub type DType = i32;

/// IEEE single precision.
pub const EAVES_F32: DType = 0;
/// IEEE double precision.
pub const EAVES_F64: DType = 1;
/// bfloat16.
pub const EAVES_BF16: DType = 2;
/// IEEE half precision.
pub const EAVES_F16: DType = 3;
/// fp8 e4m3fn, for keys and values.
pub const EAVES_F8_E4M3: DType = 4;
/// fp8 e5m2, for keys and values.
pub const EAVES_F8_E5M2: DType = 5;
/// One byte, true unless zero, for masks.
pub const EAVES_BOOL: DType = 6;
/// `int32_t`, for page tables.
pub const EAVES_I32: DType = 7;
/// `int64_t`, for page tables.
pub const EAVES_I64: DType = 8;
/// ggml's `q8_0`, for keys and values. An element is a block of 32 numbers in 34 bytes: shapes and strides count blocks.
pub const EAVES_Q8_0: DType = 9;
/// ggml's `q4_0`, likewise, in 18 bytes.
pub const EAVES_Q4_0: DType = 10;
/// ggml's `q4_1`, likewise, in 20 bytes.
pub const EAVES_Q4_1: DType = 11;
/// ggml's `q5_0`, likewise, in 22 bytes.
pub const EAVES_Q5_0: DType = 12;
/// ggml's `q5_1`, likewise, in 24 bytes.
pub const EAVES_Q5_1: DType = 13;
/// ggml's `iq4_nl`, likewise, in 18 bytes.
pub const EAVES_IQ4_NL: DType = 14;

pub(crate) fn dtype(name: &str, code: DType) -> Result<eaves::DType> {
    Ok(match code {
        EAVES_F32 => eaves::DType::F32,
        EAVES_F64 => eaves::DType::F64,
        EAVES_BF16 => eaves::DType::BF16,
        EAVES_F16 => eaves::DType::F16,
        EAVES_F8_E4M3 => eaves::DType::F8E4M3,
        EAVES_F8_E5M2 => eaves::DType::F8E5M2,
        EAVES_BOOL => eaves::DType::Bool,
        EAVES_I32 => eaves::DType::I32,
        EAVES_I64 => eaves::DType::I64,
        EAVES_Q8_0 => eaves::DType::Q8_0,
        EAVES_Q4_0 => eaves::DType::Q4_0,
        EAVES_Q4_1 => eaves::DType::Q4_1,
        EAVES_Q5_0 => eaves::DType::Q5_0,
        EAVES_Q5_1 => eaves::DType::Q5_1,
        EAVES_IQ4_NL => eaves::DType::IQ4_NL,
        _ => return Err(Failure::new(EAVES_ERROR_TYPE, name, &format_args!("{code} is not an eaves_dtype"))),
    })
}

/// A strided array in the caller's memory.
#[repr(C)]
pub struct Array {
    /// `sizeof(eaves_array)`.
    pub struct_size: usize,
    /// The element at index zero of every axis. It is written through only where the array is an output.
    pub data: *const c_void,
    /// One of the `eaves_dtype` constants.
    pub dtype: DType,
    /// The number of axes.
    pub rank: u32,
    /// The size of each axis.
    pub shape: *const usize,
    /// The step along each axis, in elements; zero and negative ones are allowed. Null means row-major.
    pub strides: *const isize,
}

// SAFETY: the size comes first, and the rest are integers and raw pointers without padding.
unsafe impl Descriptor for Array {}

type Constructor<T> = unsafe fn(*mut u8, eaves::DType, &[usize], &[isize]) -> eaves::Result<T>;

/// # Safety
/// `array` is null, or a valid descriptor whose elements `construct` may be given.
unsafe fn describe<T>(name: &str, array: *const Array, construct: Constructor<T>) -> Result<T> {
    // SAFETY: the caller promises a valid descriptor, whose shape and strides have `rank` entries.
    unsafe {
        let array = pointer::required(name, array)?;
        // Checked here too, so that no more of a shape is read than any array can have.
        if array.rank as usize > MOST_AXES {
            let fault = format_args!("rank is {}, but the limit is {MOST_AXES}", array.rank);
            return Err(Failure::new(EAVES_ERROR_VALUE, name, &fault));
        }
        let shape = pointer::elements(name, array.shape, array.rank as usize)?;
        let dense = array.strides.is_null().then(|| row_major_strides(shape));
        let strides = match &dense {
            Some(dense) => dense,
            None => pointer::elements(name, array.strides, shape.len())?,
        };
        construct(array.data.cast_mut().cast(), dtype(name, array.dtype)?, shape, strides)
            .map_err(|error| Failure::about(name, error))
    }
}

/// # Safety
/// `array` is null, or describes elements that can be read, and that nothing writes, during `'a`.
#[inline(never)]
pub(crate) unsafe fn input<'a>(name: &str, array: *const Array) -> Result<View<'a>> {
    // SAFETY: the caller's promise.
    unsafe {
        describe(name, array, |data, dtype, shape, strides| View::from_raw(data, dtype, shape, strides))
    }
}

/// # Safety
/// `array` is null, or describes elements that only this call uses during `'a`.
#[inline(never)]
pub(crate) unsafe fn output<'a>(name: &str, array: *const Array) -> Result<ViewMut<'a>> {
    // SAFETY: the caller's promise.
    unsafe { describe(name, array, ViewMut::from_raw) }
}

/// # Safety
/// As for [`input`].
pub(crate) unsafe fn optional_input<'a>(name: &str, array: *const Array) -> Result<Option<View<'a>>> {
    // SAFETY: the caller's promise.
    (!array.is_null()).then(|| unsafe { input(name, array) }).transpose()
}

/// # Safety
/// As for [`output`].
pub(crate) unsafe fn optional_output<'a>(name: &str, array: *const Array) -> Result<Option<ViewMut<'a>>> {
    // SAFETY: the caller's promise.
    (!array.is_null()).then(|| unsafe { output(name, array) }).transpose()
}

/// A list of integers. All zeros means absent.
#[repr(C)]
pub struct Integers {
    /// The first of `len` values.
    pub data: *const i64,
    /// The number of values.
    pub len: usize,
}

/// A list of real numbers. All zeros means absent.
#[repr(C)]
pub struct Reals {
    /// The first of `len` values.
    pub data: *const f64,
    /// The number of values.
    pub len: usize,
}

/// # Safety
/// As for [`pointer::elements`].
pub(crate) unsafe fn list<'a, T>(name: &str, data: *const T, len: usize) -> Result<Option<&'a [T]>> {
    // SAFETY: the caller's promise.
    (!data.is_null() || len > 0).then(|| unsafe { pointer::elements(name, data, len) }).transpose()
}
