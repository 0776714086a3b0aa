//! Checked reads and writes through pointers from C.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::{ptr, slice};

use crate::status::{EAVES_ERROR_OUT_OF_MEMORY, EAVES_ERROR_UNSUPPORTED, EAVES_ERROR_VALUE, Failure, Result};

/// A struct that later versions may lengthen.
///
/// # Safety
/// It starts with its `struct_size`, ends without padding, and is valid for any bytes, zeros included. `SIZES` rise.
pub(crate) unsafe trait Descriptor: Sized {
    /// Its size in each version of the header, oldest first. Fields that came together count only if all are there.
    const SIZES: &[usize] = &[size_of::<Self>()];
}

/// Copies a descriptor from a caller built against any version of the header.
///
/// # Safety
/// `from` is null, or points to as many bytes as its `struct_size` says.
pub(crate) unsafe fn optional<T: Descriptor>(name: &str, from: *const T) -> Result<Option<T>> {
    if from.is_null() {
        return Ok(None);
    }
    const { assert!(T::SIZES[T::SIZES.len() - 1] == size_of::<T>(), "a longer struct adds its size to `SIZES`") };
    let mut copy = MaybeUninit::<T>::zeroed();
    // SAFETY: the caller's promise; `copy` has room for the last size, and any bytes are a valid `Descriptor`.
    unsafe {
        copy_descriptor(name, from.cast(), copy.as_mut_ptr().cast(), T::SIZES)?;
        Ok(Some(copy.assume_init()))
    }
}

/// # Safety
/// As for [`optional`].
pub(crate) unsafe fn required<T: Descriptor>(name: &str, from: *const T) -> Result<T> {
    // SAFETY: the caller's promise.
    unsafe { optional(name, from) }?.ok_or_else(|| Failure::null(name))
}

/// Fields that an older caller lacks stay zero; fields that this version lacks must be zero.
///
/// # Safety
/// - `from` points to as many bytes as its `struct_size` says.
/// - `to` has room for each of `sizes`.
#[inline(never)]
unsafe fn copy_descriptor(name: &str, from: *const u8, to: *mut u8, sizes: &[usize]) -> Result<()> {
    /// Anything longer is taken for an uninitialised `struct_size`.
    const LONGEST: usize = 4096;
    // SAFETY: every descriptor starts with its size.
    let size = unsafe { from.cast::<usize>().read_unaligned() };
    if size == 0 || size > LONGEST || !size.is_multiple_of(size_of::<usize>()) {
        let fault = format_args!("struct_size is {size}; set it to the sizeof of the struct");
        return Err(Failure::new(EAVES_ERROR_VALUE, name, &fault));
    }
    let known = sizes.iter().copied().rfind(|&known| known <= size).unwrap_or(size);
    // SAFETY: `from` has `size` bytes and `to` has `known`, which is no more.
    let unknown = unsafe {
        ptr::copy_nonoverlapping(from, to, known);
        slice::from_raw_parts(from.add(known), size - known)
    };
    if unknown.iter().any(|&byte| byte != 0) {
        return Err(Failure::new(EAVES_ERROR_UNSUPPORTED, name, &"a field that this version lacks is set"));
    }
    Ok(())
}

fn check_elements<T>(name: &str, data: *const T, len: usize) -> Result<()> {
    if data.is_null() || !data.is_aligned() {
        return Err(Failure::null(name));
    }
    if len > isize::MAX as usize / size_of::<T>() {
        return Err(Failure::new(
            EAVES_ERROR_VALUE,
            name,
            &format_args!("{len} elements cannot fit in memory"),
        ));
    }
    Ok(())
}

/// # Safety
/// `data` is null, or points to `len` elements that nothing writes during `'a`.
pub(crate) unsafe fn elements<'a, T>(name: &str, data: *const T, len: usize) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    check_elements(name, data, len)?;
    // SAFETY: the caller's promise, and the check above.
    Ok(unsafe { slice::from_raw_parts(data, len) })
}

/// Writes `values` to the start of a buffer that need not be initialised.
///
/// # Safety
/// `to` is null, or points to `capacity` writable elements apart from `values`.
pub(crate) unsafe fn write<T: Copy>(name: &str, values: &[T], to: *mut T, capacity: usize) -> Result<()> {
    if capacity < values.len() {
        let fault = format_args!("there is room for {capacity} elements, but {} are needed", values.len());
        return Err(Failure::new(EAVES_ERROR_VALUE, name, &fault));
    }
    if !values.is_empty() {
        check_elements(name, to, capacity)?;
        // SAFETY: the caller's promise, and the checks above.
        unsafe { ptr::copy_nonoverlapping(values.as_ptr(), to, values.len()) };
    }
    Ok(())
}

/// Moves `value` to the heap, and gives C its address, which `Box::from_raw` takes back.
///
/// # Safety
/// `to` must be writable.
pub(crate) unsafe fn hand_out<T>(name: &str, value: T, to: *mut *mut T) -> Result<()> {
    let mut boxed = Vec::new();
    // `Box::new` would abort where this fails.
    boxed.try_reserve_exact(1).map_err(|error| Failure::new(EAVES_ERROR_OUT_OF_MEMORY, name, &error))?;
    boxed.push(value);
    // SAFETY: the caller's promise.
    unsafe { to.write(Box::into_raw(boxed.into_boxed_slice()).cast()) };
    Ok(())
}

/// Parses a name such as "avx2"; null gives `None`.
///
/// # Safety
/// `text` is null, or a C string.
pub(crate) unsafe fn parsed<T: std::str::FromStr<Err = eaves::Error>>(
    text: *const c_char,
) -> Result<Option<T>> {
    // SAFETY: the caller's promise.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy());
    Ok(text.map(|text| text.parse()).transpose()?)
}

/// Zeros to fill and then [`write`] to the buffer `to`, which is checked now.
pub(crate) fn zeros_for<T: Copy + Default>(name: &str, to: *mut T, len: usize) -> Result<Vec<T>> {
    let mut zeros = Vec::new();
    if len > 0 {
        check_elements(name, to, len)?;
        zeros
            .try_reserve_exact(len)
            .map_err(|error| Failure::new(EAVES_ERROR_OUT_OF_MEMORY, name, &error))?;
        zeros.resize(len, T::default());
    }
    Ok(zeros)
}
