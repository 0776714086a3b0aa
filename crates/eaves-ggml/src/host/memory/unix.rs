//! The bytes go through a pipe, which holds any page.

use std::ffi::c_void;
use std::io::{Read, Result, pipe};
use std::os::fd::AsRawFd;

/// Whether these bytes, which lie within a page, could be read.
pub fn read(from: *const c_void, bytes: &mut [u8]) -> Result<bool> {
    let (mut reader, writer) = pipe()?;
    // SAFETY: the kernel checks the address.
    if unsafe { libc::write(writer.as_raw_fd(), from, bytes.len()) } != bytes.len() as isize {
        return Ok(false);
    }
    reader.read_exact(bytes).map(|()| true)
}

/// Whether a word can be written. It is tried with its own value.
///
/// # Safety
/// No other thread may write it meanwhile.
pub unsafe fn is_writable(address: *mut usize) -> Result<bool> {
    let ((reader, writer), size) = (pipe()?, size_of::<usize>());
    // SAFETY: the kernel checks the address, and the caller's promise.
    Ok(unsafe {
        libc::write(writer.as_raw_fd(), address.cast(), size) == size as isize
            && libc::read(reader.as_raw_fd(), address.cast(), size) == size as isize
    })
}
