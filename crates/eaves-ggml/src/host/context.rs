//! Tensors and graphs of the plug-in's own, for its checks. ggml makes them, in memory that the plug-in owns.

use std::ffi::c_int;

use super::abi::{ALL_THREADS, Arena, CustomFunction, Functions, Opaque, TYPE_F32, Tensor};

/// Several times what any check needs, since ggml aborts when it runs out.
const TENSOR_BYTES: usize = 2 << 20;

#[derive(Clone)]
#[repr(C, align(64))]
struct Line([u8; 64]);

pub struct Context<'a> {
    ggml: &'a Functions,
    context: Opaque,
    memory: Vec<Line>,
}

impl<'a> Context<'a> {
    pub fn new(ggml: &'a Functions) -> Option<Self> {
        // SAFETY: it takes no argument.
        let bytes = unsafe { (ggml.ggml_graph_overhead)() }.min(64 << 20) + TENSOR_BYTES;
        let mut memory = vec![Line([0; 64]); bytes.div_ceil(size_of::<Line>())];
        let arena = Arena {
            bytes: size_of_val(&*memory),
            memory: memory.as_mut_ptr().cast(),
            leaves_out_data: false,
        };
        // SAFETY: the memory lives until `drop` has freed the context.
        let context = unsafe { (ggml.ggml_init)(arena) };
        (!context.is_null()).then(|| Self { ggml, context, memory })
    }

    /// Whatever ggml's layout, a `Tensor` can be read and written at the result.
    fn checked(&self, tensor: *mut Tensor) -> Option<*mut Tensor> {
        let offset = tensor.addr().checked_sub(self.memory.as_ptr().addr())?;
        (tensor.is_aligned() && offset <= size_of_val(&*self.memory) - size_of::<Tensor>()).then_some(tensor)
    }

    /// # Safety
    /// `kind` must be one of ggml's types, and the sizes positive, small and in whole blocks.
    pub unsafe fn tensor(&self, kind: c_int, [a, b, c, d]: [i64; 4]) -> Option<*mut Tensor> {
        // SAFETY: the caller's promise.
        self.checked(unsafe { (self.ggml.ggml_new_tensor_4d)(self.context, kind, a, b, c, d) })
    }

    /// # Safety
    /// `sources` must be this context's.
    pub unsafe fn custom(
        &self,
        sources: [*mut Tensor; 2],
        function: CustomFunction,
        data: Opaque,
    ) -> Option<*mut Tensor> {
        let new = self.ggml.ggml_custom_4d;
        // SAFETY: the caller's promise.
        self.checked(unsafe {
            new(self.context, TYPE_F32, 1, 1, 1, 1, sources.as_ptr(), 2, function, ALL_THREADS, data)
        })
    }

    /// # Safety
    /// `node` must be this context's, and the context must have no graph yet.
    pub unsafe fn graph_of(&self, node: *mut Tensor) -> Option<Opaque> {
        // SAFETY: the caller's promise.
        unsafe {
            let graph = Some((self.ggml.ggml_new_graph)(self.context)).filter(|graph| !graph.is_null())?;
            (self.ggml.ggml_build_forward_expand)(graph, node);
            Some(graph)
        }
    }
}

impl Drop for Context<'_> {
    fn drop(&mut self) {
        // SAFETY: `new` made it.
        unsafe { (self.ggml.ggml_free)(self.context) };
    }
}
