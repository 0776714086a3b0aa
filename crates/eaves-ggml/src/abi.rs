//! The part of ggml's binary interface that the plug-in uses. `tests/headers.rs` holds it to the real headers.

use std::ffi::{CStr, c_char, c_int, c_void};

use eaves::DType;

pub const TYPE_F32: c_int = 0;
pub const TYPE_F16: c_int = 1;
pub const TYPE_Q4_0: c_int = 2;
pub const TYPE_Q8_0: c_int = 8;
pub const TYPE_I32: c_int = 26;
pub const TYPE_BF16: c_int = 30;

pub const DEVICE_ACCELERATOR: c_int = 3;
pub const FLAG_COMPUTE: i32 = 16;
pub const STATUS_SUCCESS: c_int = 0;
pub const STATUS_FAILED: c_int = -1;

/// The operations are known by name, because their numbers change.
pub const ATTENTION: &CStr = c"FLASH_ATTN_EXT";
/// Those that compute nothing.
pub const VIEWS: [&CStr; 5] = [c"NONE", c"RESHAPE", c"VIEW", c"PERMUTE", c"TRANSPOSE"];

/// A function that the plug-in leaves out.
pub type Unused = Option<extern "C" fn()>;
/// A graph, a buffer type or another object that only ggml looks into.
pub type Opaque = *mut c_void;

/// `ggml_tensor`. Axes are listed innermost first, with sizes in numbers and strides in bytes.
#[repr(C)]
pub struct Tensor<'a> {
    pub kind: c_int,
    pub buffer: Opaque,
    pub sizes: [i64; 4],
    pub strides: [usize; 4],
    pub op: c_int,
    pub parameters: [u32; 16],
    pub flags: i32,
    pub sources: [Option<&'a Tensor<'a>>; 10],
    pub view_of: Opaque,
    pub view_offset: usize,
    pub data: *mut u8,
    pub name: [u8; 64],
    pub rest: [usize; 2],
}

impl Tensor<'_> {
    pub fn dtype(&self) -> Option<DType> {
        match self.kind {
            TYPE_F32 => Some(DType::F32),
            TYPE_F16 => Some(DType::F16),
            TYPE_BF16 => Some(DType::BF16),
            TYPE_Q8_0 => Some(DType::Q8_0),
            TYPE_Q4_0 => Some(DType::Q4_0),
            TYPE_I32 => Some(DType::I32),
            _ => None,
        }
    }
}

/// `ggml_backend_reg`
#[repr(C)]
pub struct Registry {
    pub api_version: c_int,
    pub name: extern "C" fn(*const Registry) -> *const c_char,
    pub device_count: extern "C" fn(*const Registry) -> usize,
    pub device: extern "C" fn(*const Registry, usize) -> *const Device,
    pub function: unsafe extern "C" fn(*const Registry, *const c_char) -> *const c_void,
    pub context: Opaque,
}

/// `ggml_backend_device`
#[repr(C)]
pub struct Device {
    pub name: extern "C" fn(*const Device) -> *const c_char,
    pub description: extern "C" fn(*const Device) -> *const c_char,
    pub memory: extern "C" fn(*const Device, Option<&mut usize>, Option<&mut usize>),
    pub kind: extern "C" fn(*const Device) -> c_int,
    pub properties: extern "C" fn(*const Device, Option<&mut Properties>),
    pub new_backend: extern "C" fn(*const Device, *const c_char) -> Opaque,
    pub buffer_type: extern "C" fn(*const Device) -> Opaque,
    pub host_buffers: [Unused; 2],
    pub supports_op: extern "C" fn(*const Device, Option<&Tensor<'_>>) -> bool,
    pub supports_buffer_type: unsafe extern "C" fn(*const Device, Opaque) -> bool,
    pub offload_and_events: [Unused; 4],
    pub registry: *const Registry,
    pub context: Opaque,
}

/// The start of `ggml_backend_dev_props`, all of which ggml zeroes first.
#[repr(C)]
pub struct Properties {
    pub name: *const c_char,
    pub description: *const c_char,
    pub memory: [usize; 2],
    pub kind: c_int,
}

/// `ggml_backend`, with this many functions for asynchronous copies.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Backend<const COPIES: usize> {
    pub guid: &'static [u8; 16],
    pub name: extern "C" fn(Opaque) -> *const c_char,
    pub free: unsafe extern "C" fn(Opaque),
    pub copies: [Unused; COPIES],
    pub synchronize_and_plans: [Unused; 5],
    pub compute: unsafe extern "C" fn(Opaque, Opaque) -> c_int,
    pub events_and_optimize: [Unused; 3],
    pub device: *const Device,
    pub context: Opaque,
}

/// As ggml 0.9.5 has it.
pub type ShortBackend = Backend<3>;
/// With the two-dimensional copies, which came without a new API version.
pub type LongBackend = Backend<5>;
