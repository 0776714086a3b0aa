//! Looking up functions in libraries that the process has already loaded.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use libloading::os::unix::{Library, RTLD_LAZY};

use crate::text;

/// Those whose file name starts so, also if they were opened privately, as Python's ctypes does. They are never closed,
/// so that their functions stay valid.
pub fn loaded(prefix: &str) -> Vec<&'static Library> {
    unsafe extern "C" fn list(info: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid record, whose name is null or a string, and the vector below.
        let (path, paths) = unsafe { (text::trusted((*info).dlpi_name), &mut *paths.cast::<Vec<PathBuf>>()) };
        paths.extend(path.map(|path| OsStr::from_bytes(path.to_bytes()).into()));
        0
    }
    let mut paths = Vec::<PathBuf>::new();
    // SAFETY: `paths` has the type that `list` expects.
    unsafe { libc::dl_iterate_phdr(Some(list), (&raw mut paths).cast()) };
    paths.retain(|path| path.file_name().is_some_and(|name| name.as_bytes().starts_with(prefix.as_bytes())));
    // SAFETY: RTLD_NOLOAD loads nothing, so it runs no code.
    let opened =
        paths.iter().flat_map(|path| unsafe { Library::open(Some(path), RTLD_LAZY | libc::RTLD_NOLOAD) });
    opened.map(|library| &*Box::leak(Box::new(library))).collect()
}

/// Searches the libraries that this one depends on too.
///
/// # Safety
/// `F` must be a pointer to a function of the symbol's type.
pub unsafe fn function<F: Copy>(library: &Library, name: &CStr) -> Option<F> {
    // SAFETY: the caller's promise. A symbol that is null reads as `None`.
    unsafe { *library.get::<Option<F>>(name).ok()? }
}
