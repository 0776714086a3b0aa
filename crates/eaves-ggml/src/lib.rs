//! A plug-in that computes attention inside ggml's own CPU back end, on its threads. docs/llama-cpp.md is the manual.
//!
//! It wraps the function with which each new CPU back end computes a graph. For the time of that graph, the nodes that
//! eaves serves become custom operations, which ggml calls on all of its threads. It knows no version of ggml: it measures
//! where those functions lie, checks the layout of a tensor, and compares each kind of node with ggml's own result once.

#![cfg(all(any(target_os = "linux", target_os = "macos", windows), target_pointer_width = "64"))]

// The functions that ggml calls, and those that `eaves run` does.
mod device;
mod hooks;
mod meters;

// Starting, and choosing the nodes to serve.
mod plugin;
mod self_test;

// Computing a graph with those nodes replaced.
mod graph;

// What a node asks for and how eaves computes it, or why it stays with ggml.
mod operation;
mod team;

// What the user sets and is told.
mod report;
mod settings;

// The ggml of this process.
mod host;

#[cfg(test)]
mod tests;

use std::ffi::c_int;
use std::ptr;

use host::abi::Opaque;
use host::library::Process;

/// ggml asks this of the library that `GGML_BACKEND_PATH` names, and unloads it if it answers 0.
#[unsafe(no_mangle)]
extern "C" fn ggml_backend_score() -> c_int {
    (!ggml_backend_init().is_null()).into()
}

#[unsafe(no_mangle)]
extern "C" fn ggml_backend_init() -> Opaque {
    plugin::start(&Process::now()).map_or(ptr::null_mut(), |plugin| plugin.device.registry())
}

/// Under `LD_PRELOAD`, this stands in for ggml's function, and so starts the plug-in in a program that looks for none.
///
/// # Safety
/// As for ggml's.
#[cfg(target_os = "linux")]
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn ggml_backend_dev_init(
    device: Opaque,
    parameters: *const std::ffi::c_char,
) -> Opaque {
    use host::abi::NewBackend;

    let process = Process::now();
    plugin::start(&process);
    // A process may hold several copies of ggml. A device lies in, or points into, a library that links its own.
    let addresses = [device.addr()].into_iter().chain(host::memory::words(device, 16).unwrap_or_default());
    let mut libraries = addresses.filter_map(|address| process.holding(address)).chain(process.libraries());
    // SAFETY: the function has this one's type, and the caller's promise.
    unsafe {
        let stock =
            libraries.find_map(|library| process.function::<NewBackend>(library, c"ggml_backend_dev_init"));
        stock.map_or(ptr::null_mut(), |stock| stock(device, parameters))
    }
}
