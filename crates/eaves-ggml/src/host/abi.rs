//! The part of ggml's public interface that the plug-in uses. `layout` checks it in the running program, and
//! `tests/headers.rs` against the headers.

use std::ffi::{c_char, c_int, c_void};

pub const TYPE_F32: c_int = 0;
pub const TYPE_F16: c_int = 1;
pub const STATUS_SUCCESS: c_int = 0;
pub const STATUS_FAILED: c_int = -1;
pub const ALL_THREADS: c_int = -1;

/// A graph, a back end or another object that only ggml looks into.
pub type Opaque = *mut c_void;

// ggml's C++ throws when memory runs out, and the program may catch that.
pub type NewBackend = unsafe extern "C-unwind" fn(device: Opaque, parameters: *const c_char) -> Opaque;
/// Ollama's ggml has a third argument, which is passed on unread.
pub type Compute = unsafe extern "C-unwind" fn(backend: Opaque, graph: Opaque, third: usize) -> c_int;
pub type FindFunction = unsafe extern "C" fn(registry: Opaque, name: *const c_char) -> *const c_void;

/// `ggml_tensor`. Axes are listed innermost first, with sizes in numbers and strides in bytes. Any bits are a value.
#[repr(C)]
pub struct Tensor {
    pub kind: c_int,
    pub buffer: Opaque,
    pub sizes: [i64; 4],
    pub strides: [usize; 4],
    pub op: c_int,
    pub parameters: [u32; 16],
    pub flags: i32,
    pub sources: [*const Tensor; 10],
    pub view_of: Opaque,
    pub view_offset: usize,
    pub data: *mut u8,
}

/// ggml calls it on each of its threads.
pub type CustomFunction =
    unsafe extern "C" fn(node: *mut Tensor, thread: c_int, threads: c_int, data: Opaque);

/// The parameters of a custom operation that calls `function` with `data`.
pub fn custom_parameters(function: CustomFunction, data: Opaque) -> [u32; 16] {
    let words = [function as usize, ALL_THREADS as u32 as usize, data.expose_provenance()];
    std::array::from_fn(|half| words.get(half / 2).map_or(0, |word| (word >> (half % 2 * 32)) as u32))
}

/// `ggml_init_params`
#[repr(C)]
pub struct Arena {
    pub bytes: usize,
    pub memory: Opaque,
    pub leaves_out_data: bool,
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// Each has its name in ggml.
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Functions {
            /// # Safety
            /// `address_of` must give the function of each name, or an error.
            pub unsafe fn find(address_of: impl Fn(&str) -> Result<*const (), String>) -> Result<Self, String> {
                // SAFETY: the caller's promise, and the types are those of ggml's public headers.
                Ok(unsafe { Self { $($name: std::mem::transmute::<*const (), unsafe extern "C" fn($($argument),*) $(-> $result)?>(address_of(stringify!($name))?),)* } })
            }
        }
    };
}

functions! {
    ggml_type_name(c_int) -> *const c_char;
    ggml_blck_size(c_int) -> i64;
    ggml_op_desc(*const Tensor) -> *const c_char;
    ggml_get_data(*const Tensor) -> *mut u8;
    ggml_graph_n_nodes(Opaque) -> c_int;
    ggml_graph_node(Opaque, c_int) -> *mut Tensor;

    ggml_graph_overhead() -> usize;
    ggml_init(Arena) -> Opaque;
    ggml_free(Opaque);
    ggml_new_tensor_4d(Opaque, c_int, i64, i64, i64, i64) -> *mut Tensor;
    ggml_custom_4d(Opaque, c_int, i64, i64, i64, i64, *const *mut Tensor, c_int, CustomFunction, c_int, Opaque) -> *mut Tensor;
    ggml_new_graph(Opaque) -> Opaque;
    ggml_build_forward_expand(Opaque, *mut Tensor);

    ggml_backend_cpu_reg() -> Opaque;
    ggml_backend_reg_name(Opaque) -> *const c_char;
    ggml_backend_reg_dev_get(Opaque, usize) -> Opaque;
    ggml_backend_reg_get_proc_address(Opaque, *const c_char) -> *const c_void;
    ggml_backend_dev_name(Opaque) -> *const c_char;
    ggml_backend_dev_description(Opaque) -> *const c_char;
    ggml_backend_dev_supports_op(Opaque, *const Tensor) -> bool;
    ggml_backend_dev_init(Opaque, *const c_char) -> Opaque;
    ggml_backend_name(Opaque) -> *const c_char;
    ggml_backend_graph_compute(Opaque, Opaque) -> c_int;
    ggml_backend_free(Opaque);
}
