//! The libraries that the process has loaded, also privately, as Python's ctypes does.

use std::ffi::CStr;
use std::ops::Range;
use std::path::PathBuf;

use findshlibs::{Segment as _, SharedLibrary, TargetSharedLibrary};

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
    #[cfg(unix)]
    fn open(&self) -> Option<libloading::Library> {
        use libloading::os::unix::{Library as Handle, RTLD_LAZY};

        // SAFETY: RTLD_NOLOAD loads nothing, so it runs no code.
        unsafe { Handle::open(self.path.as_ref(), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok().map(Into::into)
    }

    #[cfg(windows)]
    fn open(&self) -> Option<libloading::Library> {
        use libloading::os::windows::Library as Handle;

        self.path.as_ref().map_or_else(Handle::this, Handle::open_already_loaded).ok().map(Into::into)
    }

    fn is_ggml_base(&self) -> bool {
        let name = self.path.as_ref().and_then(|path| path.file_name());
        name.is_some_and(|name| name.to_string_lossy().contains("ggml-base"))
    }

    fn segment_at(&self, address: usize) -> Option<&Segment> {
        self.segments.iter().find(|segment| segment.addresses.contains(&address))
    }
}

pub struct Process(Vec<Library>);

impl Process {
    pub fn now() -> Self {
        let mut libraries = Vec::new();
        TargetSharedLibrary::each(|library| {
            let segments = library.segments().filter(|segment| segment.is_load()).map(|segment| {
                let start = segment.actual_virtual_memory_address(library).0;
                Segment { addresses: start..start + segment.len(), is_code: segment.is_code() }
            });
            let path = (!libraries.is_empty()).then(|| library.name().into());
            libraries.push(Library { path, segments: segments.collect() });
        });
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
        // Windows does not look in those that it depends on, but finds them by name alone, so there is one ggml-base.
        let base = self.libraries().filter(|other| cfg!(windows) && other.is_ggml_base());
        [library].into_iter().chain(base).find_map(|library| self.look_up(library, name))
    }

    fn look_up(&self, library: &Library, name: &str) -> Option<*const ()> {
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
