//! The functions that take the place of three of the CPU back end's own. Each calls the one that it replaces.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::host::abi::{Compute, FindFunction, NewBackend, Opaque};
use crate::host::cpu::Cpu;
use crate::host::memory;
use crate::plugin::started;

/// test-backend-ops marks its reference with this function. That back end must be stock, or eaves would be compared with itself.
const SET_REFERENCE: &CStr = c"ggml_backend_cpu_set_use_ref";

pub fn install(cpu: &Cpu) {
    let changes = [
        (cpu.registry.find_function.within(cpu.registry.address), find_function as FindFunction as usize),
        (cpu.device.new_backend.within(cpu.device.address), new_backend as NewBackend as usize),
    ];
    for (word, hook) in changes {
        // SAFETY: `Cpu::measure` found a function of the hook's type there, and that it can be written.
        unsafe { AtomicUsize::from_ptr(word) }.store(hook, Relaxed);
    }
}

/// # Safety
/// `backend` must be one of the CPU's, and not in use.
unsafe fn set_serving(backend: Opaque, serves: bool) {
    let cpu = &started().host.cpu;
    let [stock, ours] = [cpu.compute, compute].map(|function: Compute| function as usize);
    // SAFETY: the caller's promise, and `Cpu::measure` found the function there.
    let function = unsafe { &mut *cpu.backend.compute.within(backend) };
    if [stock, ours].contains(function) {
        *function = if serves { ours } else { stock };
    }
}

/// # Safety
/// As for ggml's own function. So too for those below.
pub unsafe extern "C-unwind" fn new_backend(device: Opaque, parameters: *const c_char) -> Opaque {
    let plugin = started();
    plugin.tally.has_backend.store(true, Relaxed);
    // SAFETY: the caller's promise, and the back end is new.
    unsafe {
        let backend = (plugin.host.cpu.new_backend)(device, parameters);
        if !backend.is_null() {
            set_serving(backend, true);
        }
        backend
    }
}

unsafe extern "C-unwind" fn compute(backend: Opaque, graph: Opaque, third: usize) -> c_int {
    let plugin = started();
    // SAFETY: the caller's promise.
    unsafe {
        let stock = || (plugin.host.cpu.compute)(backend, graph, third);
        if graph.is_null() { stock() } else { plugin.compute(graph, stock) }
    }
}

unsafe extern "C" fn find_function(registry: Opaque, name: *const c_char) -> *const c_void {
    // SAFETY: the caller's promise.
    let (stock, name) =
        unsafe { ((started().host.cpu.find_function)(registry, name), memory::trusted(name)) };
    if !stock.is_null() && name == SET_REFERENCE.to_bytes() { set_reference as *const c_void } else { stock }
}

unsafe extern "C" fn set_reference(backend: Opaque, is_reference: bool) {
    let cpu = &started().host.cpu;
    // SAFETY: the caller's promise, and `find_function` has seen that ggml has this function.
    unsafe {
        let stock = (cpu.find_function)(cpu.registry.address, SET_REFERENCE.as_ptr());
        std::mem::transmute::<*const c_void, unsafe extern "C" fn(Opaque, bool)>(stock)(
            backend,
            is_reference,
        );
        set_serving(backend, !is_reference);
    }
}
