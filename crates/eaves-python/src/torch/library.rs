//! torch's stable C interface (`torch/csrc/stable/c/shim.h`), found at run time and never linked.

use std::ffi::{CStr, c_void};
use std::path::Path;
use std::ptr::NonNull;

/// The library behind an imported torch. It is never closed.
pub struct Library(#[cfg_attr(not(unix), allow(dead_code))] NonNull<c_void>);

#[cfg(unix)]
impl Library {
    /// Finds the loaded library beside torch's `__init__.py`, or wherever else its packager put it.
    pub fn find(torch_init: &Path) -> Option<Self> {
        use std::os::unix::ffi::OsStrExt;

        let file = format!("libtorch_cpu{}", std::env::consts::DLL_SUFFIX);
        [torch_init.with_file_name("lib").join(&file), file.into()].iter().find_map(|path| {
            let path = std::ffi::CString::new(path.as_os_str().as_bytes()).ok()?;
            // SAFETY: the path is a C string, and RTLD_NOLOAD runs no library's code.
            NonNull::new(unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOLOAD | libc::RTLD_LAZY) })
                .map(Self)
        })
    }

    /// # Safety
    /// - `F` is the function pointer type that torch's header declares for `name`.
    pub unsafe fn function<F: Copy>(&self, name: &CStr) -> Option<F> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        // SAFETY: the handle is open, and the caller vouches for the type of the address.
        unsafe {
            NonNull::new(libc::dlsym(self.0.as_ptr(), name.as_ptr())).map(|f| std::mem::transmute_copy(&f))
        }
    }
}

#[cfg(not(unix))]
impl Library {
    pub fn find(_: &Path) -> Option<Self> {
        None
    }

    /// # Safety
    /// - `F` is the function pointer type that torch's header declares for the name.
    pub unsafe fn function<F: Copy>(&self, _: &CStr) -> Option<F> {
        None
    }
}
