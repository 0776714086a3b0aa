//! ggml's CPU back end: its registry entry, its device, and where they and a back end keep what the plug-in replaces.

use std::ffi::{CStr, c_int};
use std::mem::transmute;
use std::ptr;

use super::abi::{Compute, FindFunction, Functions, NewBackend, Opaque};
use super::layout::Trial;
use super::library::Process;
use super::memory;
use super::slots::{Object, Slot};

pub const SET_THREADS: &CStr = c"ggml_backend_set_n_threads";

/// `ggml_backend_reg`
pub struct Registry {
    pub address: Opaque,
    pub stock: Object,
    pub name: Slot,
    pub device: Slot,
    pub find_function: Slot,
}

/// `ggml_backend_device`
pub struct Device {
    pub address: Opaque,
    pub stock: Object,
    pub name: Slot,
    pub description: Slot,
    pub supports_op: Slot,
    pub new_backend: Slot,
    pub registry: Slot,
}

/// `ggml_backend`
pub struct BackendSlots {
    pub name: Slot,
    pub compute: Slot,
    pub device: Slot,
}

pub struct Cpu {
    pub registry: Registry,
    pub device: Device,
    pub backend: BackendSlots,
    // ggml's own functions.
    pub find_function: FindFunction,
    pub new_backend: NewBackend,
    pub compute: Compute,
    pub set_threads: unsafe extern "C" fn(Opaque, c_int),
}

// SAFETY: the addresses are of ggml's static objects, which any thread may use.
unsafe impl Sync for Cpu {}
// SAFETY: as above.
unsafe impl Send for Cpu {}

/// A back end that the plug-in has not wrapped, with one thread.
pub struct StockBackend<'a> {
    ggml: &'a Functions,
    address: Opaque,
}

impl<'a> StockBackend<'a> {
    /// # Safety
    /// `address` must be null, or a new CPU back end, and `set_threads` its function.
    unsafe fn new(
        ggml: &'a Functions,
        address: Opaque,
        set_threads: unsafe extern "C" fn(Opaque, c_int),
    ) -> Option<Self> {
        let backend = (!address.is_null()).then(|| Self { ggml, address })?;
        // SAFETY: the caller's promise.
        unsafe { set_threads(address, 1) };
        Some(backend)
    }

    /// # Safety
    /// `graph` must be ggml's, with memory for all its tensors.
    pub unsafe fn compute(&self, graph: Opaque) -> c_int {
        // SAFETY: the caller's promise.
        unsafe { (self.ggml.ggml_backend_graph_compute)(self.address, graph) }
    }
}

impl Drop for StockBackend<'_> {
    fn drop(&mut self) {
        // SAFETY: it is ours.
        unsafe { (self.ggml.ggml_backend_free)(self.address) };
    }
}

impl Cpu {
    /// `None` if the objects are not writable tables of functions, or the trial does not run.
    pub fn measure(process: &Process, ggml: &Functions, trial: &Trial<'_>) -> Option<Self> {
        let present = |address: Opaque| (!address.is_null()).then_some(address);
        // SAFETY: each function gets an object of its kind, or a far longer copy in which only the functions differ. A
        // device's or a back end's copy is used only once a field that follows the functions has been found in it.
        unsafe {
            let address = present((ggml.ggml_backend_cpu_reg)())?;
            let stock = Object::copy_of(address).ok()?;
            let slot =
                |argument, dispatch: &dyn Fn(Opaque)| stock.slot_called_by(process, argument, dispatch);
            let name = SET_THREADS.as_ptr();
            let registry = Registry {
                name: slot(None, &|copy| _ = (ggml.ggml_backend_reg_name)(copy))?,
                device: slot(Some(0), &|copy| _ = (ggml.ggml_backend_reg_dev_get)(copy, 0))?,
                find_function: slot(Some(name.addr()), &|copy| {
                    _ = (ggml.ggml_backend_reg_get_proc_address)(copy, name)
                })?,
                address,
                stock,
            };
            let set_threads = present((ggml.ggml_backend_reg_get_proc_address)(address, name).cast_mut())?;
            let set_threads = transmute::<Opaque, unsafe extern "C" fn(Opaque, c_int)>(set_threads);

            let address = present((ggml.ggml_backend_reg_dev_get)(address, 0))?;
            let stock = Object::copy_of(address).ok()?;
            let slot =
                |argument, dispatch: &dyn Fn(Opaque)| stock.slot_called_by(process, argument, dispatch);
            let node = trial.node;
            let device = Device {
                registry: stock.slot_holding(registry.address)?,
                name: slot(None, &|copy| _ = (ggml.ggml_backend_dev_name)(copy))?,
                description: slot(None, &|copy| _ = (ggml.ggml_backend_dev_description)(copy))?,
                supports_op: slot(Some(node.addr()), &|copy| {
                    _ = (ggml.ggml_backend_dev_supports_op)(copy, node)
                })?,
                new_backend: slot(Some(0), &|copy| _ = (ggml.ggml_backend_dev_init)(copy, ptr::null()))?,
                address,
                stock,
            };

            let own =
                StockBackend::new(ggml, (ggml.ggml_backend_dev_init)(address, ptr::null()), set_threads)?;
            let stock = Object::copy_of(own.address).ok()?;
            let slot =
                |argument, dispatch: &dyn Fn(Opaque)| stock.slot_called_by(process, argument, dispatch);
            let graph = trial.graph;
            let backend = BackendSlots {
                device: stock.slot_holding(device.address)?,
                name: slot(None, &|copy| _ = (ggml.ggml_backend_name)(copy))?,
                compute: slot(Some(graph.addr()), &|copy| {
                    _ = (ggml.ggml_backend_graph_compute)(copy, graph)
                })?,
            };

            let replaced = [
                registry.find_function.within(registry.address),
                device.new_backend.within(device.address),
                backend.compute.within(own.address),
            ];
            own.compute(graph);
            let is_writable = |word| memory::is_writable(word).unwrap_or(false);
            (trial.has_run_on_one_thread() && replaced.into_iter().all(is_writable)).then(|| Self {
                find_function: transmute::<usize, FindFunction>(registry.stock.get(registry.find_function)),
                new_backend: transmute::<usize, NewBackend>(device.stock.get(device.new_backend)),
                compute: transmute::<usize, Compute>(stock.get(backend.compute)),
                set_threads,
                registry,
                device,
                backend,
            })
        }
    }

    pub fn stock_backend<'a>(&self, ggml: &'a Functions) -> Option<StockBackend<'a>> {
        // SAFETY: these are the device's own functions.
        unsafe {
            StockBackend::new(ggml, (self.new_backend)(self.device.address, ptr::null()), self.set_threads)
        }
    }
}
