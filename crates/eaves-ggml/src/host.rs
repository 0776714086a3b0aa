//! The ggml that loaded the plug-in: its public functions, and a check that its types are those of `abi`.

use std::ffi::{CStr, c_char, c_int};
use std::mem::offset_of;

use crate::abi::{Device, FLAG_COMPUTE, LongBackend, Opaque, ShortBackend, Tensor};
use crate::library::Library;
use crate::version::{KNOWN_IN_WORDS, api_version};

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
        let private = Library::loaded("libggml-base");
        if private.len() > 1 {
            return Err("this process holds more than one copy of ggml".into());
        }
        let libraries = [&[Library::GLOBAL], &private[..]].concat();
        // SAFETY: the types are those of ggml's public headers. Only `ggml_version` is called before the version is
        // known. Each getter reads one word, well within the ruler, and follows no pointer.
        unsafe {
            let version: extern "C" fn() -> *const c_char = function(&libraries, c"ggml_version")?;
            let version = CStr::from_ptr(version()).to_string_lossy().into_owned();
            let api_version = api_version(&version).ok_or_else(|| {
                format!("this is ggml {}, and the plug-in knows {KNOWN_IN_WORDS}", version.escape_debug())
            })?;

            // ggml changes its types between releases too. Where each word holds its own offset, a getter
            // tells where its field lies.
            let ruler: [usize; 256] = std::array::from_fn(|word| word * size_of::<usize>());
            let offset = |getter| function::<Getter>(&libraries, getter).map(|get| get(ruler.as_ptr()));
            let backend = offset(c"ggml_backend_get_device")?;
            if ![offset_of!(ShortBackend, device), offset_of!(LongBackend, device)].contains(&backend)
                || offset(c"ggml_backend_dev_backend_reg")? != offset_of!(Device, registry)
                || offset(c"ggml_get_data")? != offset_of!(Tensor<'_>, data)
            {
                return Err(format!("this build of ggml {version} has another interface than the release"));
            }
            Ok(Self {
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
            })
        }
    }

    pub fn op_name(&self, node: &Tensor<'_>) -> &'static CStr {
        // SAFETY: tensors come only from ggml, which has a constant name for each of its operations.
        unsafe { CStr::from_ptr((self.op_name)(node.op)) }
    }

    pub fn type_name(&self, tensor: &Tensor<'_>) -> String {
        // SAFETY: likewise for its types.
        unsafe { CStr::from_ptr((self.type_name)(tensor.kind)) }.to_string_lossy().into_owned()
    }

    /// The nodes that are to be computed, in order.
    ///
    /// # Safety
    /// `graph` must be ggml's, and stay as it is for `'a`.
    pub unsafe fn nodes<'a>(&'a self, graph: Opaque) -> impl Iterator<Item = &'a Tensor<'a>> {
        // SAFETY: the caller's promise, and each index is below the count.
        let all = unsafe { (0..(self.node_count)(graph)).map(move |index| &*(self.node)(graph, index)) };
        all.filter(|node| !self.marks_nodes || node.flags & FLAG_COMPUTE != 0)
    }
}

/// # Safety
/// As for [`Library::function`].
unsafe fn function<F: Copy>(libraries: &[Library], name: &CStr) -> Result<F, String> {
    // SAFETY: the caller's promise.
    libraries.iter().find_map(|library| unsafe { library.function(name) }).ok_or_else(|| {
        let name = name.to_string_lossy();
        format!("the program exports no {name}, so its ggml is linked statically or is not one of {KNOWN_IN_WORDS}")
    })
}
