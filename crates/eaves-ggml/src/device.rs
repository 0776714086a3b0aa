//! The registry entry that ggml asks of a plug-in, and its device `eaves`.
//!
//! Both are copies of the CPU's, so they fit any layout. The device's back end is a CPU back end that supports only what
//! eaves serves. A program that makes its own with `ggml_backend_cpu_init`, out of the hooks' reach, lists this one before
//! it. llama.cpp and its kin use only the first device of the CPU's type.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use crate::hooks;
use crate::host::abi::{FindFunction, NewBackend, Opaque, Tensor};
use crate::host::cpu::{Cpu, SET_THREADS};
use crate::host::memory;
use crate::plugin::started;

/// The operations that compute nothing.
const VIEWS: [&[u8]; 5] = [b"NONE", b"RESHAPE", b"VIEW", b"PERMUTE", b"TRANSPOSE"];

/// The addresses of objects that are never freed.
pub struct Device {
    registry: usize,
    device: usize,
}

impl Device {
    pub fn new(Cpu { registry, device, .. }: &Cpu) -> Self {
        let name = name as *const () as usize;
        let own_registry = registry.stock.leak_with(&[
            (registry.name, name),
            (registry.device, only_device as *const () as usize),
            (registry.find_function, find_function as FindFunction as usize),
        ]);
        let own_device = device.stock.leak_with(&[
            (device.name, name),
            (device.description, name),
            (device.supports_op, supports_op as *const () as usize),
            (device.new_backend, new_backend as NewBackend as usize),
            (device.registry, own_registry.expose_provenance()),
        ]);
        Self { registry: own_registry.expose_provenance(), device: own_device.expose_provenance() }
    }

    pub fn registry(&self) -> Opaque {
        ptr::with_exposed_provenance_mut(self.registry)
    }
}

extern "C" fn name(_: Opaque) -> *const c_char {
    c"eaves".as_ptr()
}

extern "C" fn only_device(_: Opaque, _index: usize) -> Opaque {
    ptr::with_exposed_provenance_mut(started().device.device)
}

/// # Safety
/// As for the CPU's own function. So too for those below.
unsafe extern "C" fn find_function(_: Opaque, name: *const c_char) -> *const c_void {
    // SAFETY: the caller's promise.
    let is_known = unsafe { memory::trusted(name) } == SET_THREADS.to_bytes();
    if is_known { started().host.cpu.set_threads as *const c_void } else { ptr::null() }
}

unsafe extern "C" fn supports_op(_: Opaque, node: Option<&Tensor>) -> bool {
    let plugin = started();
    // SAFETY: the caller's promise.
    node.is_some_and(|node| unsafe {
        VIEWS.contains(&plugin.host.op_name(node)) || plugin.accept(node, None).is_some()
    })
}

unsafe extern "C-unwind" fn new_backend(_: Opaque, parameters: *const c_char) -> Opaque {
    let plugin = started();
    let cpu = &plugin.host.cpu;
    // SAFETY: the caller's promise. The back end is new, and `Cpu::measure` found these words in one.
    unsafe {
        let backend = hooks::new_backend(cpu.device.address, parameters);
        if !backend.is_null() {
            *cpu.backend.name.within(backend) = name as *const () as usize;
            *cpu.backend.device.within(backend) = plugin.device.device;
            (cpu.set_threads)(backend, plugin.settings.threads as c_int);
        }
        backend
    }
}
