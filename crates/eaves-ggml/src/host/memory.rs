//! Memory that may not be there. The system touches it for us, and fails where this process would crash.

#[cfg_attr(unix, path = "memory/unix.rs")]
#[cfg_attr(windows, path = "memory/windows.rs")]
mod system;

use std::ffi::{CStr, c_char, c_void};
use std::io::Result;

pub use system::is_writable;

/// No page is smaller.
const PAGE: usize = 4096;
/// More than any version or name of ggml's.
const LONGEST_TEXT: usize = 64;

/// As many of these bytes as can be read.
fn bytes(address: *const c_void, count: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while bytes.len() < count {
        let (done, from) = (bytes.len(), address.wrapping_byte_add(bytes.len()));
        bytes.resize(done + (PAGE - from.addr() % PAGE).min(count - done), 0);
        if !system::read(from, &mut bytes[done..])? {
            bytes.truncate(done);
            break;
        }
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

/// For the strings of a ggml that has passed its checks. Null gives an empty one.
///
/// # Safety
/// `text` must be null, or a string that lasts for `'a`.
pub unsafe fn trusted<'a>(text: *const c_char) -> &'a [u8] {
    // SAFETY: the caller's promise.
    if text.is_null() { &[] } else { unsafe { CStr::from_ptr(text) }.to_bytes() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_that_is_missing_or_constant_is_found_out() {
        static CONSTANT: usize = 7;
        let mut word = 5_usize;
        assert_eq!(words((&raw const word).cast(), 1).unwrap(), [5]);
        assert_eq!(words(std::ptr::without_provenance(8), 1).unwrap(), []);
        assert_eq!((text(c"ggml".as_ptr()).as_deref(), text(std::ptr::null())), (Some("ggml"), None));
        // SAFETY: no other thread has either.
        let can =
            [&raw mut word, (&raw const CONSTANT).cast_mut()].map(|at| unsafe { is_writable(at) }.unwrap());
        assert_eq!((can, word), ([true, false], 5));
    }
}
