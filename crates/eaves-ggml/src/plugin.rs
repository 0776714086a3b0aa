//! The plug-in's state in a process: starting it, and choosing the nodes that it serves.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::device::Device;
use crate::host::abi::{Opaque, STATUS_FAILED, Tensor};
use crate::host::library::{Library, Process};
use crate::host::{self, Host};
use crate::operation::{Node, Operation};
use crate::report::{self, Tally};
use crate::self_test::Verdicts;
use crate::settings::Settings;
use crate::{graph, hooks};

pub struct Plugin {
    pub host: Host,
    pub device: Device,
    pub tally: Tally,
    pub settings: Settings,
    verdicts: Verdicts,
    /// By an operation's number, whether it is known to be none of ours. That spares most nodes a look at their name.
    is_foreign: [AtomicBool; 256],
}

static PLUGIN: OnceLock<Option<Box<Plugin>>> = OnceLock::new();

/// `None` where it cannot serve this process, which has then been said.
pub fn start(process: &Process) -> Option<&'static Plugin> {
    if let Some(started) = PLUGIN.get() {
        return started.as_deref();
    }
    let say_off = |why: &str| report::say(&format!("the plug-in is off, because {why}"));
    let Some(library) = host::cpu_library(process) else {
        say_off("the program has loaded no CPU back end of ggml's, or links it statically");
        return None;
    };
    PLUGIN.get_or_init(|| Plugin::new(process, library).inspect_err(|why| say_off(why)).ok()).as_deref()
}

/// For the functions that the plug-in has handed to ggml, which it does only once nothing can fail.
pub fn started() -> &'static Plugin {
    PLUGIN.wait().as_deref().expect("the plug-in has started")
}

/// The tally, if the plug-in is running.
pub fn tally() -> Option<&'static Tally> {
    Some(&PLUGIN.get()?.as_deref()?.tally)
}

pub extern "C" fn summarise() {
    tally().inspect(|tally| tally.summarise());
}

impl Plugin {
    fn new(process: &Process, library: &Library) -> Result<Box<Self>, String> {
        let settings = Settings::read()?;
        let backend = eaves::default_backend().map_err(|error| error.to_string())?;
        let host = Host::check(process, library)?;

        process.pin_plugin();
        hooks::install(&host.cpu);
        // SAFETY: the library stays loaded, so the function is there at exit.
        unsafe { libc::atexit(summarise) };
        Ok(Box::new(Self {
            device: Device::new(&host.cpu),
            tally: Tally::new(format!("{}, {backend}", host.name)),
            host,
            settings,
            verdicts: Verdicts::default(),
            is_foreign: [const { AtomicBool::new(false) }; _],
        }))
    }

    /// The operation, if eaves is to compute this node. It reads none of the tensors' data. A model's layers are
    /// alike, so one that is like the node `accepted` is not checked again.
    ///
    /// # Safety
    /// The tensors must be ggml's.
    pub unsafe fn accept(&self, tensor: &Tensor, accepted: Option<&Tensor>) -> Option<Operation> {
        let is_foreign =
            self.is_foreign.get(tensor.op as usize).filter(|is_foreign| !is_foreign.load(Relaxed))?;
        // SAFETY: the caller's promise, which holds for a node's sources too.
        let judge = || unsafe {
            let dtype_of = |source: &Tensor| self.host.dtype(source);
            let node = Node::new(tensor, &dtype_of);
            let Some(read) = Operation::read(self.host.op_name(tensor), &node) else {
                is_foreign.store(true, Relaxed);
                return Ok(None);
            };
            let operation = read?;
            if accepted.is_some_and(|other| node.is_like(&Node::new(other, &dtype_of))) {
                return Ok(Some(operation));
            }
            if operation.is_linear_step() {
                return Ok(None);
            }
            operation.check(&self.settings).map_err(|error| error.to_string())?;
            if operation.is_shorter_than(self.settings.min_keys) {
                self.tally.too_short.store(true, Relaxed);
                return Ok(None);
            }
            match self.verdicts.passes(&self.host, &node, &operation) {
                true => Ok(Some(operation)),
                false => Err(format!("{} gives another result for {operation}", self.host.name)),
            }
        };
        catch_unwind(AssertUnwindSafe(judge))
            .unwrap_or_else(|_| Err("of a bug in eaves".into()))
            .unwrap_or_else(|why| {
                self.tally.decline(&why);
                None
            })
    }

    /// # Safety
    /// `graph` must be ggml's, and not otherwise in use. `stock` must compute it.
    pub unsafe fn compute(&self, graph: Opaque, stock: impl FnOnce() -> c_int) -> c_int {
        let mut nodes: Vec<(*mut Tensor, Operation)> = Vec::new();
        // SAFETY: the caller's promise.
        unsafe {
            for node in self.host.nodes(graph) {
                let operation = self.accept(&*node, nodes.last().map(|(last, _)| &**last));
                nodes.extend(operation.filter(|_| has_memory(&*node)).map(|operation| (node, operation)));
            }
        }
        self.tally.begin_graph(!nodes.is_empty());
        if nodes.is_empty() {
            return stock();
        }
        // SAFETY: likewise, and each node has memory.
        let outcome = unsafe { graph::compute(&nodes, self.host.custom_op, &self.settings, stock) };
        self.tally.add(outcome.served);
        outcome.failure.map_or(outcome.status, |why| {
            report::print(&format!("attention failed: {why}"));
            STATUS_FAILED
        })
    }
}

/// A node that ggml is not going to compute may have none.
///
/// # Safety
/// `node` must be ggml's.
unsafe fn has_memory(node: &Tensor) -> bool {
    // SAFETY: the caller's promise.
    let sources = node.sources.iter().filter_map(|source| unsafe { source.as_ref() });
    sources.chain([node]).all(|tensor| !tensor.data.is_null())
}
