//! A library that ggml loads from `GGML_BACKEND_PATH`. It adds a device named `eaves`, to which ggml's scheduler
//! gives each flash attention that the device accepts. docs/llama-cpp.md is the manual.

#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

// The functions that ggml calls.
mod device;
mod stream;

// Keeping `-fa auto` from turning flash attention off.
mod probe;

// Running an operation.
mod attend;
mod bias;
mod key_rows;
mod threads;

// What a node asks for, or why it stays with ggml.
mod operation;

// What the user sets and is told.
mod report;
mod settings;

// The ggml of this process.
mod host;
mod library;
mod text;
mod version;

// ggml's types.
mod abi;

#[cfg(test)]
mod tests;

use std::ffi::c_int;
use std::ptr;

/// ggml asks this first, and unloads a plug-in that answers 0.
#[unsafe(no_mangle)]
extern "C" fn ggml_backend_score() -> c_int {
    device::plugin().is_some().into()
}

#[unsafe(no_mangle)]
extern "C" fn ggml_backend_init() -> *const abi::Registry {
    device::plugin().map_or(ptr::null(), |plugin| plugin.registry())
}
