//! The libraries that the process has loaded, also privately, as Python's ctypes does.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use libloading::os::unix::{Library as Handle, RTLD_LAZY};

use super::memory;

pub struct Library {
    /// `None` for the program itself.
    path: Option<PathBuf>,
    segments: Vec<Segment>,
}

struct Segment {
    addresses: Range<usize>,
    is_code: bool,
}

impl Library {
    fn open(&self) -> Option<Handle> {
        // SAFETY: RTLD_NOLOAD loads nothing, so it runs no code.
        unsafe { Handle::open(self.path.as_ref(), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok()
    }

    fn segment_at(&self, address: usize) -> Option<&Segment> {
        self.segments.iter().find(|segment| segment.addresses.contains(&address))
    }
}

pub struct Process(Vec<Library>);

impl Process {
    pub fn now() -> Self {
        unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, libraries: *mut c_void) -> c_int {
            // SAFETY: the loader passes a valid record, and the vector below.
            let (info, libraries) = unsafe { (&*info, &mut *libraries.cast::<Vec<Library>>()) };
            // SAFETY: the record has a name and this many headers.
            let (name, headers) = unsafe {
                (
                    memory::trusted(info.dlpi_name),
                    std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()),
                )
            };
            let segments = headers.iter().filter(|header| header.p_type == libc::PT_LOAD).map(|header| {
                let start = info.dlpi_addr.wrapping_add(header.p_vaddr) as usize;
                Segment {
                    addresses: start..start + header.p_memsz as usize,
                    is_code: header.p_flags & libc::PF_X != 0,
                }
            });
            let path = (!name.is_empty()).then(|| OsStr::from_bytes(name).into());
            libraries.push(Library { path, segments: segments.collect() });
            0
        }
        let mut libraries = Vec::<Library>::new();
        // SAFETY: `libraries` has the type that `add` expects.
        unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut libraries).cast()) };
        Self(libraries)
    }

    pub fn libraries(&self) -> impl DoubleEndedIterator<Item = &Library> {
        self.0.iter()
    }

    pub fn holding(&self, address: usize) -> Option<&Library> {
        self.libraries().find(|library| library.segment_at(address).is_some())
    }

    pub fn is_code(&self, address: usize) -> bool {
        self.libraries()
            .find_map(|library| library.segment_at(address))
            .is_some_and(|segment| segment.is_code)
    }

    fn plugin(&self) -> Option<&Library> {
        self.holding(Self::now as fn() -> Self as usize)
    }

    /// Keeps the plug-in loaded, whatever the program unloads.
    pub fn pin_plugin(&self) {
        std::mem::forget(self.plugin().and_then(Library::open));
    }

    /// A function of this library or of one that it depends on, but never the plug-in's own. The library then stays loaded.
    pub fn address_of(&self, library: &Library, name: &str) -> Option<*const ()> {
        let handle = library.open()?;
        // SAFETY: the symbol is only taken as an address.
        let address = *unsafe { handle.get::<*const ()>(name) }.ok()?;
        if address.is_null() || self.plugin()?.segment_at(address.addr()).is_some() {
            return None;
        }
        std::mem::forget(handle);
        Some(address)
    }

    /// # Safety
    /// `F` must be a pointer to a function of the symbol's type.
    pub unsafe fn function<F: Copy>(&self, library: &Library, name: &CStr) -> Option<F> {
        // SAFETY: the caller's promise.
        self.address_of(library, name.to_str().ok()?)
            .map(|address| unsafe { std::mem::transmute_copy(&address) })
    }
}
