//! A ggml back end: one context's use of the device, which computes the nodes that the scheduler sends.

use std::ffi::{c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;

use crate::abi::{
    ATTENTION, Backend, Device, LongBackend, Opaque, STATUS_FAILED, STATUS_SUCCESS, ShortBackend, VIEWS,
};
use crate::attend::{self, Scratch};
use crate::device::{NAME, Plugin, plugin};
use crate::threads::Threads;
use crate::{probe, report};

/// `GGML_MAX_N_THREADS`. OpenMP ends the process if it cannot start all that it is asked for.
const MOST_THREADS: usize = 512;

/// ggml holds a pointer to this, and sees only its start.
#[repr(C)]
struct Stream {
    table: Table,
    plugin: &'static Plugin,
    threads: Threads,
    scratch: Scratch,
}

#[repr(C)]
union Table {
    short: ShortBackend,
    long: LongBackend,
}

fn table<const COPIES: usize>(device: *const Device) -> Backend<COPIES> {
    Backend {
        guid: b"eaves attention.",
        name,
        free,
        copies: [None; COPIES],
        synchronize_and_plans: [None; 5],
        compute,
        events_and_optimize: [None; 3],
        device,
        context: ptr::null_mut(),
    }
}

pub extern "C" fn new(_: *const Device, _parameters: *const c_char) -> Opaque {
    let Some(plugin) = plugin() else { return ptr::null_mut() };
    plugin.tally.has_backend.store(true, Relaxed);
    probe::begin();
    let table = if plugin.host.has_long_backends {
        Table { long: table(plugin.device()) }
    } else {
        Table { short: table(plugin.device()) }
    };
    let threads = Threads { count: plugin.default_threads, openmp: plugin.openmp() };
    Box::into_raw(Box::new(Stream { table, plugin, threads, scratch: Scratch::default() })).cast()
}

extern "C" fn name(_: Opaque) -> *const c_char {
    NAME.as_ptr()
}

/// # Safety
/// `stream` must be null or come from [`new`], and no other thread may be using it. So too for the functions below.
unsafe extern "C" fn free(stream: Opaque) {
    if !stream.is_null() {
        // SAFETY: the caller's promise.
        drop(unsafe { Box::from_raw(stream.cast::<Stream>()) });
    }
}

/// llama.cpp and whisper.cpp call this before each graph.
pub unsafe extern "C" fn set_threads(stream: Opaque, count: c_int) {
    // SAFETY: the caller's promise.
    let Some(stream) = (unsafe { stream.cast::<Stream>().as_mut() }) else { return };
    stream.threads.count =
        if count > 0 { (count as usize).min(MOST_THREADS) } else { stream.plugin.default_threads };
    stream.plugin.tally.count_graph();
    probe::end();
}

unsafe extern "C" fn compute(stream: Opaque, graph: Opaque) -> c_int {
    // SAFETY: the caller's promise, and ggml leaves the graph alone meanwhile.
    let outcome = catch_unwind(AssertUnwindSafe(|| unsafe {
        let stream = stream.cast::<Stream>().as_mut().ok_or("ggml passed a null back end")?;
        stream.compute(NonNull::new(graph).ok_or("ggml passed a null graph")?)
    }));
    match outcome.unwrap_or_else(|_| Err("a bug in eaves".into())) {
        Ok(()) => STATUS_SUCCESS,
        Err(why) => {
            report::print(&format!("attention failed: {why}"));
            STATUS_FAILED
        }
    }
}

impl Stream {
    /// # Safety
    /// `graph` must be ggml's, with its tensors left alone until this returns.
    unsafe fn compute(&mut self, graph: NonNull<c_void>) -> Result<(), String> {
        let Plugin { host, settings, tally, .. } = self.plugin;
        // SAFETY: the caller's promise.
        for node in unsafe { host.nodes(graph) } {
            let node = node.ok_or("the graph has a null node")?;
            let name = host.op_name(node);
            if name == ATTENTION {
                let operation = self.plugin.operation(node)?;
                if [node].into_iter().chain(node.sources.into_iter().flatten()).any(|it| it.data.is_null()) {
                    return Err("a tensor has no memory".into());
                }
                // SAFETY: likewise, and each has memory.
                unsafe { attend::run(operation, settings, &self.threads, &mut self.scratch) }
                    .map_err(|error| error.to_string())?;
                tally.served.fetch_add(1, Relaxed);
            } else if !VIEWS.contains(&name) {
                return Err(format!("the device was given {name:?}, which it does not support"));
            }
        }
        Ok(())
    }
}
