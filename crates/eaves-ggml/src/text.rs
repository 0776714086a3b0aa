//! Strings from the host, which may be null. Ollama's `ggml_version` returns that.

use std::ffi::{CStr, c_char};
use std::io::{Read, pipe};
use std::os::fd::AsRawFd;

/// More than any version or name of ggml's.
const LONGEST: usize = 64;

/// # Safety
/// `text` must be null, or a string that lasts for `'a`.
pub unsafe fn trusted<'a>(text: *const c_char) -> Option<&'a CStr> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })
}

/// A short string at any address, or `None` if there is none. The bytes go through a pipe, so that the kernel reads
/// them, and fails where this process would crash.
pub fn untrusted(text: *const c_char) -> std::io::Result<Option<String>> {
    let ((mut reader, writer), mut bytes) = (pipe()?, [0; LONGEST]);
    for index in 0..LONGEST {
        // SAFETY: the kernel checks the address.
        if unsafe { libc::write(writer.as_raw_fd(), text.wrapping_add(index).cast(), 1) } != 1 {
            break;
        }
        reader.read_exact(&mut bytes[index..=index])?;
        if bytes[index] == 0 {
            return Ok(Some(String::from_utf8_lossy(&bytes[..index]).into_owned()));
        }
    }
    Ok(None)
}
