//! The ggml that loaded the plug-in: its public functions, and a check that its types are those of `abi`.
//!
//! Programs ship altered copies of ggml, so any pointer that it returns or passes may be null.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::offset_of;
use std::ptr::NonNull;

use libloading::os::unix::Library;

use crate::abi::{Device, FLAG_COMPUTE, LongBackend, Opaque, ShortBackend, TYPE_F32, Tensor};
use crate::version::{KNOWN_IN_WORDS, api_version};
use crate::{library, text};

type Name = unsafe extern "C" fn(c_int) -> *const c_char;
/// A function that returns one pointer from the object that it is given.
type Getter = unsafe extern "C" fn(*const usize) -> usize;

pub struct Host {
    pub version: String,
    pub api_version: c_int,
    pub has_long_backends: bool,
    /// Whether a graph may hold nodes that are not to be computed.
    marks_nodes: bool,
    op_name: Name,
    type_name: Name,
    node_count: unsafe extern "C" fn(Opaque) -> c_int,
    node: unsafe extern "C" fn(Opaque, c_int) -> *const Tensor<'static>,
    pub cpu_buffer_type: extern "C" fn() -> Opaque,
    pub is_host_memory: unsafe extern "C" fn(Opaque) -> bool,
}

impl Host {
    /// The error says why the plug-in cannot serve this ggml.
    pub fn find() -> Result<Self, String> {
        let private = library::loaded("libggml-base");
        if private.len() > 1 {
            return Err("this process holds more than one copy of ggml".into());
        }
        let program = Library::this();
        let libraries = [&[&program], &private[..]].concat();
        // SAFETY: the types are those of ggml's public headers. Only `ggml_version` is called before the version is
        // known, and the names that are asked for are the first of their kinds.
        unsafe {
            let version: extern "C" fn() -> *const c_char = function(&libraries, c"ggml_version")?;
            let version = readable(version(), "version")?;
            let api_version = api_version(&version).ok_or_else(|| {
                format!("this is ggml {}, and the plug-in knows {KNOWN_IN_WORDS}", version.escape_debug())
            })?;
            let version = version.escape_debug().to_string();

            let offset = |getter| function(&libraries, getter).map(|getter| offset_read_by(getter));
            let backend = offset(c"ggml_backend_get_device")?;
            if ![offset_of!(ShortBackend, device), offset_of!(LongBackend, device)].contains(&backend)
                || offset(c"ggml_backend_dev_backend_reg")? != offset_of!(Device, registry)
                || offset(c"ggml_get_data")? != offset_of!(Tensor<'_>, data)
            {
                return Err(format!("this build of ggml {version} has another interface than the release"));
            }
            let host = Self {
                version,
                api_version,
                has_long_backends: backend == offset_of!(LongBackend, device),
                marks_nodes: function::<Opaque>(&libraries, c"ggml_build_forward_select").is_ok(),
                op_name: function(&libraries, c"ggml_op_name")?,
                type_name: function(&libraries, c"ggml_type_name")?,
                node_count: function(&libraries, c"ggml_graph_n_nodes")?,
                node: function(&libraries, c"ggml_graph_node")?,
                cpu_buffer_type: function(&libraries, c"ggml_backend_cpu_buffer_type")?,
                is_host_memory: function(&libraries, c"ggml_backend_buft_is_host")?,
            };
            readable((host.op_name)(0), "names for its operations")?;
            readable((host.type_name)(TYPE_F32), "names for its types")?;
            if (host.cpu_buffer_type)().is_null() {
                return Err("this ggml has no buffer type for the CPU".into());
            }
            Ok(host)
        }
    }

    /// Empty where ggml has none.
    pub fn op_name(&self, node: &Tensor<'_>) -> &'static CStr {
        // SAFETY: tensors come only from ggml, whose names are constants, as `find` tried.
        unsafe { text::trusted((self.op_name)(node.op)) }.unwrap_or_default()
    }

    /// Its number where ggml has no name, as for the types that it has dropped.
    pub fn type_name(&self, tensor: &Tensor<'_>) -> String {
        // SAFETY: likewise for its types.
        let name = unsafe { text::trusted((self.type_name)(tensor.kind)) };
        name.map_or_else(|| tensor.kind.to_string(), |name| name.to_string_lossy().into_owned())
    }

    /// The nodes that are to be computed, in order, with `None` for a null one.
    ///
    /// # Safety
    /// `graph` must be ggml's, and stay as it is for `'a`.
    pub unsafe fn nodes<'a>(
        &'a self,
        graph: NonNull<c_void>,
    ) -> impl Iterator<Item = Option<&'a Tensor<'a>>> {
        let graph = graph.as_ptr();
        // SAFETY: the caller's promise, and each index is below the count.
        let all =
            unsafe { (0..(self.node_count)(graph)).map(move |index| (self.node)(graph, index).as_ref()) };
        all.filter(|node| !self.marks_nodes || node.is_none_or(|node| node.flags & FLAG_COMPUTE != 0))
    }
}

/// A string that ggml returned. The error says that it has no such thing.
fn readable(string: *const c_char, what: &str) -> Result<String, String> {
    let text = text::untrusted(string).map_err(|error| format!("it cannot read ggml's {what}: {error}"))?;
    text.ok_or_else(|| format!("this ggml has no {what}"))
}

/// Where the field lies that a getter returns: ggml changes its types between releases too. Each word of the getter's
/// object points into zeros, as far in as the word itself lies, so a getter that follows one finds null.
///
/// # Safety
/// The getter must only read, within 2 KB of its object and of a pointer in that.
unsafe fn offset_read_by(getter: Getter) -> usize {
    const WORDS: usize = 256;
    static ZEROS: [usize; 2 * WORDS] = [0; 2 * WORDS];
    let object: [usize; WORDS] = std::array::from_fn(|word| ZEROS[word..].as_ptr().expose_provenance());
    // SAFETY: the caller's promise.
    unsafe { getter(object.as_ptr()) }.wrapping_sub(object[0])
}

/// # Safety
/// As for [`library::function`].
unsafe fn function<F: Copy>(libraries: &[&Library], name: &CStr) -> Result<F, String> {
    // SAFETY: the caller's promise.
    libraries.iter().find_map(|library| unsafe { library::function(library, name) }).ok_or_else(|| {
        let name = name.to_string_lossy();
        format!("the program exports no {name}, so its ggml is linked statically or is not one of {KNOWN_IN_WORDS}")
    })
}
