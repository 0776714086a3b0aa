//! Looking up functions in libraries that the process has already loaded.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::NonNull;

use crate::text;

/// Never closed, so that its functions stay valid.
#[derive(Clone, Copy)]
pub struct Library(*mut c_void);

impl Library {
    /// The program, and the libraries that it linked or opened for all to see.
    pub const GLOBAL: Self = Self(libc::RTLD_DEFAULT);

    /// Those whose file name starts so, also if they were opened privately, as Python's ctypes does.
    pub fn loaded(prefix: &str) -> Vec<Self> {
        unsafe extern "C" fn list(info: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
            // SAFETY: the loader passes a valid record, whose name is null or a string, and the vector below.
            unsafe {
                (*paths.cast::<Vec<CString>>()).extend(text::trusted((*info).dlpi_name).map(CString::from))
            };
            0
        }
        let mut paths = Vec::<CString>::new();
        // SAFETY: `paths` has the type that `list` expects.
        unsafe { libc::dl_iterate_phdr(Some(list), (&raw mut paths).cast()) };
        let is_wanted = |path: &&CString| {
            let name = path.as_bytes().rsplit(|&byte| byte == b'/').next();
            name.is_some_and(|name| name.starts_with(prefix.as_bytes()))
        };
        // SAFETY: RTLD_NOLOAD loads nothing, so it runs no code.
        let open =
            |path: &CString| unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        paths.iter().filter(is_wanted).map(open).filter(|handle| !handle.is_null()).map(Self).collect()
    }

    /// Searches the libraries that this one depends on too.
    ///
    /// # Safety
    /// `F` must be a pointer to a function of the symbol's type.
    pub unsafe fn function<F: Copy>(self, name: &CStr) -> Option<F> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        // SAFETY: the handle is open, and the caller vouches for the type.
        unsafe {
            NonNull::new(libc::dlsym(self.0, name.as_ptr())).map(|found| std::mem::transmute_copy(&found))
        }
    }
}
