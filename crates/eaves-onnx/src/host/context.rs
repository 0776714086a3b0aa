//! One run of a node: its tensors, and the session's threads.

use std::any::Any;
use std::borrow::Cow;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use eaves::Executor;
use ort_sys::ONNXTensorElementDataType::{self as ElementType, *};
use ort_sys::{OrtKernelContext, OrtValue};

use super::{Api, get};
use crate::array::layout::{Shape, checked, count};
use crate::array::{Array, Data, Number, collected};
use crate::{Result, ensure};

pub struct Context<'a> {
    api: Api,
    raw: *mut OrtKernelContext,
    inputs: Vec<Tensor>,
    /// Whether their elements have been lent.
    first_input_lent: AtomicBool,
    output_lent: AtomicBool,
    threads: usize,
    run: PhantomData<&'a ()>,
}

// SAFETY: other threads only start work on the session's pool, which any may do.
unsafe impl Sync for Context<'_> {}

struct Tensor {
    data: *mut c_void,
    shape: Shape,
    /// ONNX's code, of which newer runtimes have more than the bindings.
    code: u32,
}

/// A type for which any bits are a value.
pub trait Element: Copy {
    const TYPE: ElementType;
}
impl Element for f32 {
    const TYPE: ElementType = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
}
impl Element for i64 {
    const TYPE: ElementType = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;
}
impl Element for i32 {
    const TYPE: ElementType = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32;
}
impl Element for u8 {
    const TYPE: ElementType = ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL;
}

impl Tensor {
    /// # Safety
    /// The value is null or valid.
    unsafe fn new(api: Api, value: *const OrtValue) -> Result<Self> {
        ensure!(!value.is_null(), "a tensor of the node is missing");
        // SAFETY: the sizes are written into as many integers as there are axes. A value that is no tensor gives an error.
        unsafe {
            let (info, mut code) = (get!(api, GetTensorTypeAndShape(value), ptr::null_mut())?, 0_u32);
            let sizes = get!(api, GetDimensionsCount(info), 0).and_then(|rank| {
                let mut sizes = vec![0; rank];
                api.check((api.0.GetDimensions)(info, sizes.as_mut_ptr(), rank))?;
                api.check((api.0.GetTensorElementType)(info, (&raw mut code).cast())).map(|()| sizes)
            });
            (api.0.ReleaseTensorTypeAndShapeInfo)(info);
            let shape = checked(sizes?.into_iter().map(|size| size as usize).collect())?;
            Ok(Self {
                data: get!(api, GetTensorMutableData(value.cast_mut()), ptr::null_mut())?,
                shape,
                code,
            })
        }
    }

    fn elements<T: Element>(&self) -> Option<*mut [T]> {
        let (len, data) = (count(&self.shape), self.data.cast::<T>());
        let data = if len == 0 { NonNull::dangling().as_ptr() } else { data };
        (self.code == T::TYPE as u32 && !data.is_null()).then(|| ptr::slice_from_raw_parts_mut(data, len))
    }

    fn overlaps(&self, other: &Self) -> bool {
        let size = |tensor: &Self| {
            [tensor.elements::<u8>().map(|_| 1), tensor.elements::<i64>().map(|_| 8)]
                .into_iter()
                .flatten()
                .next()
                .unwrap_or(4)
        };
        let [a, b] = [self, other]
            .map(|tensor| tensor.data.addr()..tensor.data.addr() + count(&tensor.shape) * size(tensor));
        a.start.max(b.start) < a.end.min(b.end)
    }
}

impl<'a> Context<'a> {
    /// # Safety
    /// The context is valid for `'a`.
    pub(super) unsafe fn new(api: Api, raw: *mut OrtKernelContext, threads: usize) -> Result<Self> {
        // SAFETY: the caller's promise, and each index is below the count.
        let inputs = unsafe {
            let input = |index| Tensor::new(api, get!(api, KernelContext_GetInput(raw, index), ptr::null())?);
            (0..get!(api, KernelContext_GetInputCount(raw), 0)?).map(input).collect::<Result<_>>()?
        };
        let (first_input_lent, output_lent) = Default::default();
        Ok(Self { api, raw, inputs, first_input_lent, output_lent, threads, run: PhantomData })
    }

    /// Weights that are mapped from a file can lie at any address, and are then copied.
    fn read<T: Element>(&self, tensor: &Tensor) -> Result<Option<Cow<'a, [T]>>> {
        let Some(elements) = tensor.elements::<T>() else { return Ok(None) };
        let (first, len) = (elements.cast::<T>(), elements.len());
        // SAFETY: inputs stay as they are while a node runs, and an output that overlaps a lent one is refused.
        Ok(Some(unsafe {
            match first.is_aligned() {
                true => slice::from_raw_parts(first, len).into(),
                false => collected((0..len).map(|index| first.add(index).read_unaligned()))?.into(),
            }
        }))
    }

    /// If the first is a cache, zeros stand in for its elements.
    pub fn inputs(&self, first_is_cache: bool) -> Result<Vec<Array<'a>>> {
        ensure!(!self.output_lent.load(Relaxed), "the inputs are read after the output is made");
        self.first_input_lent.fetch_or(!first_is_cache, Relaxed);
        let array = |(index, tensor): (usize, &Tensor)| {
            if first_is_cache && index == 0 {
                return Ok(Array::full(Number::Float(0.0), &tensor.shape));
            }
            let data = if let Some(all) = self.read(tensor)? {
                Data::Floats(all)
            } else if let Some(all) = self.read(tensor)? {
                Data::Integers(all)
            } else if let Some(all) = self.read::<i32>(tensor)? {
                Data::Integers(collected(all.iter().map(|&number| number.into()))?.into())
            } else {
                Data::Bools(
                    self.read(tensor)?
                        .ok_or_else(|| format!("input {index} is not of float, int64, int32 or bool"))?,
                )
            };
            Ok(Array::new(data, &tensor.shape))
        };
        self.inputs.iter().enumerate().map(array).collect()
    }

    pub fn output<T: Element>(&self, shape: &[usize]) -> Result<&'a mut [T]> {
        self.made(shape, false).map(|(out, _)| out)
    }

    /// The shape of the first input, its elements unless it is the output itself, and the output.
    #[allow(clippy::type_complexity)]
    pub fn continued_output(
        &self,
        shape: &[usize],
    ) -> Result<(&[usize], Option<Cow<'a, [f32]>>, &'a mut [f32])> {
        let (past, (out, is_same)) =
            (self.inputs.first().ok_or("there is no cache")?, self.made(shape, true)?);
        let elements =
            if is_same { None } else { Some(self.read(past)?.ok_or("the cache holds no floats")?) };
        Ok((&past.shape, elements, out))
    }

    /// The output, and whether it is the first input.
    fn made<T: Element>(&self, shape: &[usize], may_be_first: bool) -> Result<(&'a mut [T], bool)> {
        ensure!(!self.output_lent.swap(true, Relaxed), "the output is made twice");
        let sizes: Vec<i64> = shape.iter().map(|&size| size as i64).collect();
        // SAFETY: the context is valid, and the sizes are as many as is said.
        let out = unsafe {
            Tensor::new(
                self.api,
                get!(
                    self.api,
                    KernelContext_GetOutput(self.raw, 0, sizes.as_ptr(), sizes.len()),
                    ptr::null_mut()
                )?,
            )?
        };
        let is_first =
            self.inputs.first().is_some_and(|first| (first.data, &first.shape) == (out.data, &out.shape));
        let is_same = may_be_first && is_first && !self.first_input_lent.load(Relaxed);
        ensure!(
            !self.inputs.iter().skip(is_same.into()).any(|input| input.overlaps(&out)),
            "the output overlaps an input"
        );
        let elements = out
            .elements()
            .filter(|elements| elements.cast::<T>().is_aligned() && out.shape[..] == *shape)
            .ok_or("the output has another type or shape, or is not aligned")?;
        // SAFETY: it is lent only once, and overlaps no input that is lent.
        Ok((unsafe { &mut *elements }, is_same))
    }
}

struct Job<'w> {
    work: &'w (dyn Fn(usize) + Sync),
    /// Carried past the host's frames, which cannot be unwound. Unlike eaves's work, this crate's own may panic.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

unsafe extern "system" fn do_share(job: *mut c_void, worker: usize) {
    // SAFETY: the host passes back the pointer that `run` gave it, before `run` returns.
    let job = unsafe { &*job.cast::<Job<'_>>() };
    if let Err(panic) = catch_unwind(AssertUnwindSafe(|| (job.work)(worker))) {
        *job.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
    }
}

impl Executor for Context<'_> {
    fn threads(&self) -> usize {
        self.threads
    }

    fn run(&self, workers: usize, work: &(dyn Fn(usize) + Sync)) {
        if workers <= 1 {
            return (0..workers).for_each(work);
        }
        let job = Job { work, panic: Mutex::new(None) };
        // SAFETY: the call returns when every worker has.
        let outcome = unsafe {
            self.api.check((self.api.0.KernelContext_ParallelFor)(
                self.raw,
                do_share,
                workers,
                0,
                (&raw const job).cast_mut().cast(),
            ))
        };
        if let Ok(Some(panic)) = job.panic.into_inner() {
            resume_unwind(panic);
        }
        outcome.expect("the session's threads take work");
    }
}
