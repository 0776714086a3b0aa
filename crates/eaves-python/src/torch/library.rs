//! torch's stable C interface (`torch/csrc/stable/c/shim.h`), found at run time and never linked.

use std::path::Path;

use libloading::Library;

/// The library that torch has loaded: beside its `__init__.py`, or wherever else its packager put it.
///
/// The handle is never closed, so function pointers that are copied from it stay valid.
#[cfg(unix)]
pub fn find(torch_init: &Path) -> Option<&'static Library> {
    use libloading::os::unix;

    let file = libloading::library_filename("torch_cpu");
    [torch_init.with_file_name("lib").join(&file), file.into()].iter().find_map(|path| {
        // SAFETY: with RTLD_NOLOAD nothing is loaded, so no initialiser runs; nor does a finaliser, as the
        // handle is leaked.
        let library = unsafe { unix::Library::open(Some(path), libc::RTLD_NOLOAD | unix::RTLD_LAZY) }.ok()?;
        Some(&*Box::leak(Box::new(library.into())))
    })
}

#[cfg(windows)]
pub fn find(_torch_init: &Path) -> Option<&'static Library> {
    let library = libloading::os::windows::Library::open_already_loaded("torch_cpu.dll").ok()?;
    Some(Box::leak(Box::new(library.into())))
}
