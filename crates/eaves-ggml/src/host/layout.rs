//! Checks that ggml's tensors and custom operations are as `abi` declares them. It only compares, and follows no pointer
//! that it has read, so it is safe on any layout.

use std::cell::Cell;
use std::ffi::c_int;
use std::ptr;

use super::abi::{Functions, Opaque, TYPE_F16, TYPE_F32, Tensor, custom_parameters};
use super::context::Context;
use super::memory;

/// A graph of one custom operation, which notes how it is called.
pub struct Trial<'a> {
    pub node: *mut Tensor,
    pub graph: Opaque,
    /// The number of a custom operation.
    pub op: c_int,
    call: Box<Call>,
    _context: Context<'a>,
}

/// The node, the thread and the count of threads.
type Call = Cell<Option<(*mut Tensor, c_int, c_int)>>;

unsafe extern "C" fn note(node: *mut Tensor, thread: c_int, threads: c_int, call: Opaque) {
    // SAFETY: this is the trial's own, which is computed on one thread.
    unsafe { &*call.cast::<Call>() }.set(Some((node, thread, threads)));
}

impl<'a> Trial<'a> {
    /// `None` if ggml has another layout.
    pub fn new(ggml: &'a Functions) -> Option<Self> {
        let holds = |claim: bool| claim.then_some(());
        // SAFETY: any ggml has two types, and the tensors are the context's. It has checked that they can be read.
        unsafe {
            let name = |kind| memory::text((ggml.ggml_type_name)(kind));
            holds(name(TYPE_F32)? == "f32" && name(TYPE_F16)? == "f16")?;
            let (context, call) = (Context::new(ggml)?, Box::<Call>::default());
            let sources = [context.tensor(TYPE_F16, [2, 3, 5, 7])?, context.tensor(TYPE_F32, [1; 4])?];
            let leaf = sources[0].read();
            holds((leaf.kind, leaf.sizes, leaf.strides) == (TYPE_F16, [2, 3, 5, 7], [2, 4, 12, 60]))?;
            holds(!leaf.data.is_null() && leaf.data == (ggml.ggml_get_data)(sources[0]))?;
            holds(leaf.parameters == [0; 16] && leaf.sources == [ptr::null(); 10])?;

            let data = (&raw const *call).cast_mut().cast();
            let node = context.custom(sources, note, data)?;
            let mut custom = node.read();
            // The count of tasks leaves half a word unwritten.
            custom.parameters[3] = 0;
            holds(custom.parameters == custom_parameters(note, data))?;
            holds(custom.sources[..3] == [sources[0].cast_const(), sources[1], ptr::null()])?;

            (*sources[0]).op = custom.op;
            let renamed = memory::text((ggml.ggml_op_desc)(sources[0]));
            (*sources[0]).op = leaf.op;
            holds(renamed? == "CUSTOM")?;

            let graph = context.graph_of(node)?;
            holds((ggml.ggml_graph_n_nodes)(graph) == 1 && (ggml.ggml_graph_node)(graph, 0) == node)?;
            Some(Self { node, graph, op: custom.op, call, _context: context })
        }
    }

    pub fn has_run_on_one_thread(&self) -> bool {
        self.call.get() == Some((self.node, 0, 1))
    }
}
