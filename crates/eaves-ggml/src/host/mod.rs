//! The ggml of this process. Programs ship altered copies, so nothing is assumed of it that has not been checked.

pub mod abi;
pub mod context;
pub mod cpu;
mod layout;
pub mod library;
pub mod memory;
pub mod slots;

use std::ffi::{c_char, c_int};

use eaves::DType;

use abi::{Functions, Opaque, Tensor};
use cpu::Cpu;
use layout::Trial;
use library::{Library, Process};

pub struct Host {
    /// "ggml", with its version if it has one.
    pub name: String,
    pub ggml: Functions,
    pub cpu: Cpu,
    /// The number of a custom operation.
    pub custom_op: c_int,
}

/// The library with ggml's CPU back end. Of the variants for several CPUs, ggml takes that with the best score.
pub fn cpu_library(process: &Process) -> Option<&Library> {
    let defining = |library| process.holding(process.address_of(library, "ggml_backend_cpu_reg")?.addr());
    // SAFETY: that is the function's type.
    let score =
        |library| unsafe { process.function::<extern "C" fn() -> c_int>(library, c"ggml_backend_score") };
    let scored =
        process.libraries().rev().filter_map(defining).map(|it| (score(it).map_or(1, |score| score()), it));
    scored.filter(|&(score, _)| score > 0).max_by_key(|&(score, _)| score).map(|(_, library)| library)
}

impl Host {
    /// The error says why the plug-in cannot serve this ggml.
    pub fn check(process: &Process, library: &Library) -> Result<Self, String> {
        // SAFETY: that is the function's type.
        let version =
            unsafe { process.function::<extern "C" fn() -> *const c_char>(library, c"ggml_version") };
        let name = match version.and_then(|version| memory::text(version())) {
            Some(version) => format!("ggml {}", version.escape_debug()),
            None => "ggml".into(),
        };
        let address_of = |function: &str| {
            process.address_of(library, function).ok_or_else(|| format!("{name} has no {function}"))
        };
        // SAFETY: these are ggml's functions.
        let ggml = unsafe { Functions::find(address_of) }?;
        let trial =
            Trial::new(&ggml).ok_or_else(|| format!("the tensors of {name} are not as it knows them"))?;
        let cpu = Cpu::measure(process, &ggml, &trial)
            .ok_or_else(|| format!("the CPU back end of {name} is not as it knows it"))?;
        let custom_op = trial.op;
        drop(trial);
        Ok(Self { name, ggml, cpu, custom_op })
    }

    /// # Safety
    /// `node` must be ggml's.
    pub unsafe fn op_name(&self, node: &Tensor) -> &'static [u8] {
        // SAFETY: the caller's promise, and ggml's names are constants.
        unsafe { memory::trusted((self.ggml.ggml_op_desc)(node)) }
    }

    /// By its name, since forks give the same number to other types. The error has the name.
    ///
    /// # Safety
    /// `tensor` must be ggml's.
    pub unsafe fn dtype(&self, tensor: &Tensor) -> Result<DType, String> {
        // SAFETY: the caller's promise, and ggml's names are constants.
        let (name, numbers) = unsafe {
            (
                memory::trusted((self.ggml.ggml_type_name)(tensor.kind)),
                (self.ggml.ggml_blck_size)(tensor.kind),
            )
        };
        let dtype = match name {
            b"f32" => Some(DType::F32),
            b"f16" => Some(DType::F16),
            b"bf16" => Some(DType::BF16),
            b"f8_e4m3" => Some(DType::F8E4M3),
            b"i32" => Some(DType::I32),
            _ => DType::BLOCKS.iter().copied().find(|dtype| dtype.name().as_bytes() == name),
        };
        dtype.filter(|dtype| dtype.numbers() as i64 == numbers).ok_or_else(|| match name {
            [] => tensor.kind.to_string(),
            _ => name.escape_ascii().to_string(),
        })
    }

    /// # Safety
    /// `graph` must be ggml's, and stay as it is meanwhile.
    pub unsafe fn nodes(&self, graph: Opaque) -> impl Iterator<Item = *mut Tensor> {
        let Functions { ggml_graph_n_nodes: count, ggml_graph_node: node, .. } = self.ggml;
        // SAFETY: the caller's promise, and each index is below the count.
        unsafe { (0..count(graph)).map(move |index| node(graph, index)) }.filter(|node| !node.is_null())
    }
}
