//! A flash attention node, checked, with its tensors in eaves's order of axes.

use std::ops::Range;

use eaves::{DType, View, ViewMut};

use crate::abi::Tensor;

/// Why a node stays with ggml.
pub enum Refusal<'a> {
    Type(&'static str, &'a Tensor<'a>),
    Other(String),
}

impl From<eaves::Error> for Refusal<'_> {
    fn from(error: eaves::Error) -> Self {
        Self::Other(error.to_string())
    }
}

fn require(holds: bool, otherwise: &str) -> Result<(), Refusal<'static>> {
    if holds { Ok(()) } else { Err(Refusal::Other(otherwise.into())) }
}

/// A part of a tensor, outermost axis first. An element of a block type is a block.
#[derive(Clone, Copy)]
pub struct Array<'a> {
    pub tensor: &'a Tensor<'a>,
    pub dtype: DType,
    pub shape: [usize; 4],
    strides: [isize; 4],
    /// Of the first element from the tensor's, in elements.
    offset: isize,
}

impl<'a> Array<'a> {
    fn new(name: &'static str, tensor: &'a Tensor<'a>, dtypes: &[DType]) -> Result<Self, Refusal<'a>> {
        let dtype =
            tensor.dtype().filter(|dtype| dtypes.contains(dtype)).ok_or(Refusal::Type(name, tensor))?;
        require(tensor.sizes.iter().all(|&size| size > 0), "a tensor is empty")?;
        let [width, rows, heads, items] = tensor.sizes.map(|size| size as usize);
        let is_whole = width.is_multiple_of(dtype.numbers())
            && tensor.strides.iter().all(|stride| stride.is_multiple_of(dtype.size()))
            && tensor.strides[0] == dtype.size();
        require(is_whole, "a tensor's rows are not runs of whole elements")?;
        let strides = [3, 2, 1, 0].map(|axis| (tensor.strides[axis] / dtype.size()) as isize);
        Ok(Self { tensor, dtype, shape: [items, heads, rows, width / dtype.numbers()], strides, offset: 0 })
    }

    /// Panics if the range is not within the axis.
    pub fn slice(mut self, axis: usize, range: Range<usize>) -> Self {
        assert!(range.start < range.end && range.end <= self.shape[axis]);
        self.offset += range.start as isize * self.strides[axis];
        self.shape[axis] = range.len();
        self
    }

    pub fn swap(mut self, a: usize, b: usize) -> Self {
        self.shape.swap(a, b);
        self.strides.swap(a, b);
        self
    }

    fn origin(&self) -> *mut u8 {
        self.tensor.data.wrapping_offset(self.offset * self.dtype.size() as isize)
    }

    /// The same shape and type over one zero, for checks before ggml has allocated anything.
    pub fn placeholder(&self) -> eaves::Result<View<'static>> {
        static ZERO: [u64; 8] = [0; 8];
        // SAFETY: with strides of zero, only the first element is reached, and none is larger than `ZERO`.
        unsafe { View::from_raw(ZERO.as_ptr().cast(), self.dtype, &self.shape, &[0; 4]) }
    }

    /// # Safety
    /// ggml must be computing the node that this is a source of, for all of `'a`.
    pub unsafe fn view(&self) -> eaves::Result<View<'a>> {
        // SAFETY: the tensor is then allocated and not written, and `slice` keeps within it.
        unsafe { View::from_raw(self.origin(), self.dtype, &self.shape, &self.strides) }
    }

    /// # Safety
    /// ggml must be computing this node for all of `'a`, and no other view of it may be in use.
    pub unsafe fn view_mut(&self) -> eaves::Result<ViewMut<'a>> {
        // SAFETY: the tensor is then allocated and ours to write, and `slice` keeps within it.
        unsafe { ViewMut::from_raw(self.origin(), self.dtype, &self.shape, &self.strides) }
    }

    /// One row's elements. Panics if there is no such row, or if it is not aligned elements of `T`.
    ///
    /// # Safety
    /// As for [`view`](Self::view).
    pub unsafe fn row<T: eaves::Element>(&self, index: [usize; 3]) -> &'a [T] {
        let row = (0..3).fold(*self, |array, axis| array.slice(axis, index[axis]..index[axis] + 1));
        let first = row.origin().cast::<T>();
        assert!(
            T::DTYPE == self.dtype
                && self.strides[3] == 1
                && first.is_aligned()
                && !self.tensor.data.is_null()
        );
        // SAFETY: as in `view`, with the checks above.
        unsafe { std::slice::from_raw_parts(first, self.shape[3]) }
    }
}

/// Each score is `softcap(scale * q·k) + slope * mask`, with a slope for each head that is 1 without ALiBi.
#[derive(Clone, Copy)]
pub struct Operation<'a> {
    /// `[B, H, L, E]`
    pub q: Array<'a>,
    /// `[B, Hk, S, E]`, or with `key_rows` one item of any length.
    pub k: Array<'a>,
    pub v: Array<'a>,
    /// `[B, H, L, Ev]`
    pub out: Array<'a>,
    /// `[items, heads, L, S]`, whose items and heads are used in a cycle.
    pub mask: Option<Array<'a>>,
    /// `[1, 1, 1, H]`
    pub sinks: Option<Array<'a>>,
    /// `[1, 1, B, S]`: the row of k and v that each key is. A negative one is padding, which the mask hides.
    pub key_rows: Option<Array<'a>>,
    pub scale: f32,
    /// What ALiBi's slopes follow from.
    pub max_bias: Option<f32>,
    pub softcap: Option<f32>,
}

impl<'a> Operation<'a> {
    /// Reads no tensor's data. What eaves checks itself is left to it.
    pub fn new(node: &'a Tensor<'a>) -> Result<Self, Refusal<'a>> {
        const STORED: &[DType] = &[DType::F32, DType::F16, DType::BF16, DType::Q8_0, DType::Q4_0];
        let [Some(q), Some(k), Some(v), mask, sinks, key_rows, None, None, None, None] = node.sources else {
            return Err(Refusal::Other("it has a source that the plug-in does not know".into()));
        };
        // The sums are f32 whatever precision is asked for. The bound on a row's visible keys is only a hint.
        let [scale, max_bias, softcap, _precision, _most_keys, ref unknown @ ..] = node.parameters;
        require(unknown.iter().all(|&word| word == 0), "it has a parameter that the plug-in does not know")?;
        let [scale, max_bias, softcap] = [scale, max_bias, softcap].map(f32::from_bits);
        require([scale, max_bias, softcap].iter().all(|x| x.is_finite()), "a parameter is not finite")?;

        let optional =
            |name, tensor: Option<_>, dtype| tensor.map(|it| Array::new(name, it, &[dtype])).transpose();
        let mut operation = Self {
            q: Array::new("queries", q, &[DType::F32])?,
            k: Array::new("keys", k, STORED)?,
            v: Array::new("values", v, STORED)?,
            out: Array::new("results", node, &[DType::F32])?.swap(1, 2),
            mask: optional("masks", mask, DType::F16)?,
            sinks: optional("sinks", sinks, DType::F32)?,
            key_rows: optional("key rows", key_rows, DType::I32)?,
            scale,
            max_bias: (max_bias > 0.0).then_some(max_bias),
            // A cap and its negative do the same.
            softcap: (softcap != 0.0).then_some(softcap.abs()),
        };
        require(operation.shapes_agree(), "its shapes do not agree")?;
        let divides = |array: &Array<'_>| operation.heads().is_multiple_of(array.shape[1]);
        require(
            [operation.k, operation.v].iter().all(divides),
            "the heads of k and v must divide those of q",
        )?;
        // ggml may pad the mask.
        let (queries, keys) = (operation.queries(), operation.keys());
        operation.mask = operation.mask.map(|mask| mask.slice(2, 0..queries).slice(3, 0..keys));
        Ok(operation)
    }

    fn shapes_agree(&self) -> bool {
        let (items, heads, queries, keys) = (self.items(), self.heads(), self.queries(), self.keys());
        let stored_items = if self.key_rows.is_some() { 1 } else { items };
        self.out.shape == [items, heads, queries, self.v.shape[3] * self.v.dtype.numbers()]
            && [self.k, self.v].iter().all(|array| array.shape[0] == stored_items)
            && self.k.shape[2] == self.v.shape[2]
            && self.mask.is_none_or(|mask| mask.shape[2] >= queries && mask.shape[3] >= keys)
            && self.sinks.is_none_or(|sinks| sinks.shape == [1, 1, 1, heads])
            && self.key_rows.is_none_or(|rows| rows.shape == [1, 1, items, keys] && self.mask.is_some())
    }

    pub fn items(&self) -> usize {
        self.q.shape[0]
    }

    pub fn heads(&self) -> usize {
        self.q.shape[1]
    }

    pub fn queries(&self) -> usize {
        self.q.shape[2]
    }

    pub fn keys(&self) -> usize {
        self.key_rows.map_or(self.k.shape[2], |rows| rows.shape[3])
    }
}
