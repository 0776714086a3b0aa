//! Memory that may not be there. The bytes go through a pipe, so that the kernel touches them, and fails where this
//! process would crash.

use std::ffi::{CStr, c_char, c_void};
use std::io::{Read, Result, Write, pipe};
use std::os::fd::AsRawFd;

/// No page is smaller, and any pipe holds this much.
const PAGE: usize = 4096;
/// More than any version or name of ggml's.
const LONGEST_TEXT: usize = 64;

/// As many of these bytes as can be read.
fn bytes(address: *const c_void, count: usize) -> Result<Vec<u8>> {
    let ((mut reader, writer), mut bytes) = (pipe()?, Vec::new());
    while bytes.len() < count {
        let (done, from) = (bytes.len(), address.wrapping_byte_add(bytes.len()));
        let length = (PAGE - from.addr() % PAGE).min(count - done);
        // SAFETY: the kernel checks the address.
        if unsafe { libc::write(writer.as_raw_fd(), from, length) } != length as isize {
            break;
        }
        bytes.resize(done + length, 0);
        reader.read_exact(&mut bytes[done..])?;
    }
    Ok(bytes)
}

/// As many of these words as can be read.
pub fn words(address: *const c_void, count: usize) -> Result<Vec<usize>> {
    let bytes = bytes(address, count * size_of::<usize>())?;
    Ok(bytes.as_chunks().0.iter().copied().map(usize::from_ne_bytes).collect())
}

/// A short string, or `None` if there is none. Ollama's `ggml_version` returns null.
pub fn text(address: *const c_char) -> Option<String> {
    let bytes = bytes(address.cast(), LONGEST_TEXT).ok()?;
    Some(CStr::from_bytes_until_nul(&bytes).ok()?.to_string_lossy().into_owned())
}

/// Whether a word can be written. It is tried with its own value.
///
/// # Safety
/// No other thread may write it meanwhile.
pub unsafe fn is_writable(address: *mut usize) -> Result<bool> {
    let ((reader, mut writer), word) = (pipe()?, bytes(address.cast(), size_of::<usize>())?);
    writer.write_all(&word)?;
    // SAFETY: the kernel checks the address, and the caller's promise.
    Ok(unsafe { libc::read(reader.as_raw_fd(), address.cast(), word.len()) } == size_of::<usize>() as isize)
}

/// For the strings of a ggml that has passed its checks. Null gives an empty one.
///
/// # Safety
/// `text` must be null, or a string that lasts for `'a`.
pub unsafe fn trusted<'a>(text: *const c_char) -> &'a [u8] {
    // SAFETY: the caller's promise.
    if text.is_null() { &[] } else { unsafe { CStr::from_ptr(text) }.to_bytes() }
}
