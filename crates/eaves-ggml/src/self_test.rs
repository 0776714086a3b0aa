//! Before eaves serves a kind of node, it must match ggml's own result for a small one.
//!
//! The sample is modelled on a node that ggml has built, and written out by hand. ggml's functions that build nodes change
//! their arguments and abort on a wrong one, and it cannot be asked which operations and types it has.

use std::ffi::c_int;
use std::sync::{PoisonError, RwLock};

use eaves::{Compute, DType, Options, View};

use crate::graph;
use crate::host::Host;
use crate::host::abi::{STATUS_SUCCESS, Tensor};
use crate::host::context::Context;
use crate::operation::{Array, Fill, Node, Operation, Sample};
use crate::settings::Settings;

/// Of the RMS difference, relative. ggml rounds queries to 8 bits, which leaves a quarter of this. Each parameter and source
/// of a sample moves the result by several times as much.
const TOLERANCE: f32 = 0.02;

#[derive(PartialEq)]
struct Kind {
    op: c_int,
    result_type: c_int,
    source_types: [Option<c_int>; 10],
    sample: Sample,
}

#[derive(Default)]
pub struct Verdicts(RwLock<Vec<(Kind, bool)>>);

impl Verdicts {
    /// # Safety
    /// `node` must be the host's, and `operation` have been read from it.
    pub unsafe fn passes(&self, host: &Host, node: &Node<'_>, operation: &Operation) -> bool {
        let source_types = node.sources.map(|source| source.map(|tensor| tensor.kind));
        let kind = Kind {
            op: node.tensor.op,
            result_type: node.tensor.kind,
            source_types,
            sample: operation.sample(),
        };
        let known = self
            .0
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .iter()
            .find(|(it, _)| *it == kind)
            .map(|it| it.1);
        known.unwrap_or_else(|| {
            // SAFETY: the caller's promise: ggml has built a node of these types and of this form.
            let passes = unsafe { difference(host, &kind) }.is_some_and(|difference| difference < TOLERANCE);
            self.0.write().unwrap_or_else(PoisonError::into_inner).push((kind, passes));
            passes
        })
    }
}

/// # Safety
/// The host must be able to compute this kind.
unsafe fn difference(host: &Host, Kind { op, result_type, source_types, sample }: &Kind) -> Option<f32> {
    let (context, backend) = (Context::new(&host.ggml)?, host.cpu.stock_backend(&host.ggml)?);
    // SAFETY: the caller's promise. The tensors are the context's, and have memory for their sizes.
    unsafe {
        let node = context.tensor(*result_type, sample.sizes)?;
        ((*node).op, (*node).parameters) = (*op, sample.parameters);
        for (index, (source, kind)) in sample.sources.iter().zip(source_types).enumerate() {
            let Some(((sizes, fill), kind)) = source.zip(*kind) else { continue };
            let tensor = context.tensor(kind, sizes)?;
            write(&*tensor, host.dtype(&*tensor).ok()?, fill, index)?;
            (*node).sources[index] = tensor;
        }
        let graph = context.graph_of(node)?;
        let result = std::ptr::slice_from_raw_parts_mut((*node).data.cast::<f32>(), count(&*node));

        (backend.compute(graph) == STATUS_SUCCESS).then_some(())?;
        let theirs = (*result).to_vec();
        (*result).fill(f32::NAN);
        let operation =
            Operation::read(host.op_name(&*node), &Node::new(&*node, &|it| host.dtype(it)))?.ok()?;
        let settings = Settings { compute: Some(Compute::F32), min_keys: 0, threads: 1 };
        graph::compute(&[(node, operation)], host.custom_op, &settings, || backend.compute(graph));

        let errors = theirs.iter().zip(&*result).map(|(theirs, ours)| (theirs - ours).powi(2));
        Some((errors.sum::<f32>() / theirs.iter().map(|x| x * x).sum::<f32>()).sqrt())
    }
}

fn count(tensor: &Tensor) -> usize {
    tensor.sizes.iter().product::<i64>() as usize
}

/// # Safety
/// The tensor must be dense, have memory of this type, and not be in use.
unsafe fn write(tensor: &Tensor, dtype: DType, fill: Fill, seed: usize) -> Option<()> {
    // A fixed sequence in 0..1, by Knuth's multiplicative hash, applied twice.
    let noise = |index: usize| {
        let mixed = ((seed << 24 | index) as u32).wrapping_mul(0x9E37_79B1);
        ((mixed ^ mixed >> 15).wrapping_mul(0x9E37_79B1) >> 8) as f32 / (1 << 24) as f32
    };
    let number = |index| match fill {
        Fill::Between(low, high) => low + (high - low) * noise(index),
        Fill::Mask if index % 7 == 3 => f32::NEG_INFINITY,
        Fill::Mask => 6.0 * noise(index) - 3.0,
    };
    let numbers: Vec<f32> = (0..count(tensor)).map(number).collect();
    let shape = [3, 2, 1, 0].map(|axis| tensor.sizes[axis] as usize);
    if dtype == DType::I32 {
        // SAFETY: the caller's promise.
        let rows = unsafe { std::slice::from_raw_parts_mut(tensor.data.cast::<i32>(), numbers.len()) };
        rows.iter_mut().zip(&numbers).for_each(|(row, &number)| *row = number as i32);
        return Some(());
    }
    // SAFETY: the caller's promise.
    let to = unsafe { Array::new(tensor, dtype).ok()?.view_mut() }.ok()?;
    eaves::convert(&View::new(&numbers, &shape).ok()?, to, &Options::new().threads(1)).ok()
}
