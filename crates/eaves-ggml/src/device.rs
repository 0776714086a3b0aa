//! The registry entry and its one device, which tells ggml's scheduler what to send.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use crate::abi::{ATTENTION, DEVICE_ACCELERATOR, Device, Opaque, Properties, Registry, Tensor, VIEWS};
use crate::host::Host;
use crate::operation::{Operation, Refusal};
use crate::report::{self, Tally};
use crate::settings::Settings;
use crate::threads::{Parallel, find_openmp};
use crate::{attend, probe, stream, text};

pub const NAME: &CStr = c"eaves";

pub struct Plugin {
    pub host: Host,
    pub settings: Settings,
    pub tally: Tally,
    pub default_threads: usize,
    backend: eaves::Backend,
    openmp: OnceLock<Option<Parallel>>,
    tables: Tables,
}

struct Tables {
    registry: &'static Registry,
    device: &'static Device,
}

// SAFETY: the tables are never written, and point only at each other and at functions.
unsafe impl Sync for Tables {}
// SAFETY: as above.
unsafe impl Send for Tables {}

/// None where it cannot serve this process, which has then been said.
pub fn plugin() -> Option<&'static Plugin> {
    static PLUGIN: OnceLock<Option<Plugin>> = OnceLock::new();
    let start =
        || Plugin::new().inspect_err(|why| report::print(&format!("the plug-in is off, because {why}"))).ok();
    PLUGIN.get_or_init(start).as_ref()
}

impl Plugin {
    fn new() -> Result<Self, String> {
        let (host, settings) = (Host::find()?, Settings::read()?);
        let backend = eaves::default_backend().map_err(|error| error.to_string())?;
        let default_threads = eaves::default_threads().map_err(|error| error.to_string())?;
        // SAFETY: the library is never unloaded, so the function is there at exit.
        unsafe { libc::atexit(summarise) };
        let tables = Tables::new(host.api_version);
        Ok(Self {
            host,
            settings,
            tally: Tally::default(),
            default_threads,
            backend,
            openmp: OnceLock::new(),
            tables,
        })
    }

    pub fn registry(&self) -> *const Registry {
        self.tables.registry
    }

    pub fn device(&self) -> *const Device {
        self.tables.device
    }

    /// Looked up at first use, because ggml may load its CPU back end after the plug-in.
    pub fn openmp(&self) -> Option<Parallel> {
        *self.openmp.get_or_init(find_openmp)
    }

    /// Reads a flash attention node, or says in words why it stays with ggml.
    pub fn operation<'a>(&self, node: &'a Tensor<'a>) -> Result<Operation<'a>, String> {
        Operation::new(node).map_err(|refusal| match refusal {
            Refusal::Type(name, tensor) => {
                format!("eaves reads no {name} of type {}", self.host.type_name(tensor))
            }
            Refusal::Other(why) => why,
        })
    }

    fn accepts(&self, node: &Tensor<'_>) -> bool {
        let checked = self.operation(node).and_then(|operation| {
            attend::check(&operation, &self.settings).map(|()| operation).map_err(|error| error.to_string())
        });
        let (outcome, accepts) = match checked {
            Err(why) => {
                report::say(&format!("some attention stays with ggml, because {why}"));
                (&self.tally.declined, false)
            }
            Ok(operation) if probe::is_trial(&operation) => return false,
            Ok(operation) if self.is_too_short(&operation) => (&self.tally.too_short, false),
            Ok(_) => (&self.tally.accepted, true),
        };
        outcome.store(true, Relaxed);
        accepts
    }

    fn is_too_short(&self, operation: &Operation<'_>) -> bool {
        operation.items() * operation.queries() == 1 && operation.keys() < self.settings.min_keys
    }
}

extern "C" fn summarise() {
    let Some(plugin) = plugin() else { return };
    let threads = match plugin.openmp.get() {
        Some(Some(_)) => "ggml's threads",
        _ => "its own threads; this ggml has no OpenMP, so pass --poll 0",
    };
    plugin.tally.summarise(&format!("ggml {}, {}, {threads}", plugin.host.version, plugin.backend));
}

impl Tables {
    fn new(api_version: c_int) -> Self {
        let registry = Box::leak(Box::new(Registry {
            api_version,
            name,
            device_count,
            device,
            function,
            context: ptr::null_mut(),
        }));
        let device = Box::leak(Box::new(Device {
            name,
            description: name,
            memory,
            kind,
            properties,
            new_backend: stream::new,
            buffer_type,
            host_buffers: [None; 2],
            supports_op,
            supports_buffer_type,
            offload_and_events: [None; 4],
            registry: &*registry,
            context: ptr::null_mut(),
        }));
        Self { registry, device }
    }
}

extern "C" fn name<T>(_: *const T) -> *const c_char {
    NAME.as_ptr()
}

extern "C" fn device_count(_: *const Registry) -> usize {
    1
}

extern "C" fn device(_: *const Registry, index: usize) -> *const Device {
    plugin().filter(|_| index == 0).map_or(ptr::null(), Plugin::device)
}

/// # Safety
/// `name` must be null or a string.
unsafe extern "C" fn function(_: *const Registry, name: *const c_char) -> *const c_void {
    // SAFETY: the caller's promise.
    let is_known = unsafe { text::trusted(name) } == Some(c"ggml_backend_set_n_threads");
    if is_known { stream::set_threads as *const c_void } else { ptr::null() }
}

/// The device has no memory of its own.
extern "C" fn memory(_: *const Device, free: Option<&mut usize>, total: Option<&mut usize>) {
    [free, total].into_iter().flatten().for_each(|bytes| *bytes = 0);
}

extern "C" fn kind(_: *const Device) -> c_int {
    DEVICE_ACCELERATOR
}

extern "C" fn properties(_: *const Device, properties: Option<&mut Properties>) {
    let Some(properties) = properties else { return };
    (properties.name, properties.description) = (NAME.as_ptr(), NAME.as_ptr());
    properties.kind = DEVICE_ACCELERATOR;
}

/// With the CPU's own type, the scheduler moves nodes here without copying their tensors.
extern "C" fn buffer_type(_: *const Device) -> Opaque {
    plugin().map_or(ptr::null_mut(), |plugin| (plugin.host.cpu_buffer_type)())
}

/// # Safety
/// `buffer_type` must be null or one of ggml's.
unsafe extern "C" fn supports_buffer_type(_: *const Device, buffer_type: Opaque) -> bool {
    // SAFETY: the caller's promise.
    !buffer_type.is_null()
        && plugin().is_some_and(|plugin| unsafe { (plugin.host.is_host_memory)(buffer_type) })
}

extern "C" fn supports_op(_: *const Device, node: Option<&Tensor<'_>>) -> bool {
    plugin().zip(node).is_some_and(|(plugin, node)| match plugin.host.op_name(node) {
        name if name == ATTENTION => catch_unwind(AssertUnwindSafe(|| plugin.accepts(node))).unwrap_or(false),
        name => VIEWS.contains(&name),
    })
}
