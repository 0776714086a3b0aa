//! Tensors as ggml lays them out, and graphs as it computes them.

use std::ffi::c_int;
use std::ptr;
use std::sync::Barrier;

use eaves::{Compute, DType, Options, View, ViewMut, row_major_strides};

use crate::graph::{self, Outcome};
use crate::host::abi::{CustomFunction, Opaque, STATUS_SUCCESS, Tensor};
use crate::operation::{Node, Operation};
use crate::settings::Settings;

const SETTINGS: Settings = Settings { compute: Some(Compute::F32), min_keys: 0, threads: 2 };
const CUSTOM: c_int = 99;

/// A type's number is its place here.
pub fn dtypes() -> Vec<DType> {
    [&[DType::I32, DType::F32, DType::F16, DType::BF16, DType::F8E4M3], DType::BLOCKS].concat()
}

/// A fixed sequence in -1..1.
pub fn noise(seed: u32) -> impl Fn(usize) -> f32 {
    move |index| {
        let mixed = (index as u32 + seed * 1_000_003).wrapping_mul(0x9E37_79B1);
        ((mixed ^ mixed >> 15).wrapping_mul(0x85EB_CA6B) >> 8) as f32 / (1 << 23) as f32 - 1.0
    }
}

/// A tensor's memory, with the numbers that it stands for.
pub struct Data {
    dtype: DType,
    pub sizes: [usize; 4],
    words: Vec<u32>,
    numbers: Vec<f32>,
}

impl Data {
    pub fn new(dtype: DType, sizes: [usize; 4], number: impl FnMut(usize) -> f32) -> Self {
        let mut numbers: Vec<f32> = (0..sizes.iter().product()).map(number).collect();
        let mut words: Vec<u32> = numbers.iter().map(|&number| number as i32 as u32).collect();
        if dtype != DType::I32 {
            let shape = [numbers.len() / sizes[0], sizes[0]];
            let stored = [shape[0], shape[1] / dtype.numbers()];
            let (origin, strides) = (words.as_mut_ptr().cast(), row_major_strides(&stored));
            // SAFETY: no type takes more than a word for each number, and each view ends with its call.
            unsafe {
                let to = ViewMut::from_raw(origin, dtype, &stored, &strides).unwrap();
                eaves::convert(&View::new(&numbers, &shape).unwrap(), to, &Options::new()).unwrap();
                let from = View::from_raw(origin, dtype, &stored, &strides).unwrap();
                eaves::convert(&from, ViewMut::new(&mut numbers, &shape).unwrap(), &Options::new()).unwrap();
            }
        }
        Self { dtype, sizes, words, numbers }
    }

    pub fn row(&self, [row, head, item]: [usize; 3]) -> &[f32] {
        let [width, rows, heads, _] = self.sizes;
        &self.numbers[((item * heads + head) * rows + row) * width..][..width]
    }

    fn tensor(&mut self) -> Tensor {
        let row = self.sizes[0] / self.dtype.numbers() * self.dtype.size();
        Tensor {
            kind: dtypes().iter().position(|&dtype| dtype == self.dtype).unwrap() as c_int,
            buffer: ptr::null_mut(),
            sizes: self.sizes.map(|size| size as i64),
            strides: [self.dtype.size(), row, row * self.sizes[1], row * self.sizes[1] * self.sizes[2]],
            op: 1,
            parameters: [0; 16],
            flags: 0,
            sources: [ptr::null(); 10],
            view_of: ptr::null_mut(),
            view_offset: 0,
            data: self.words.as_mut_ptr().cast(),
        }
    }
}

/// A graph of one node.
pub struct Graph {
    pub name: &'static str,
    pub sizes: [usize; 4],
    pub parameters: Vec<u32>,
    pub sources: Vec<Option<Data>>,
}

/// Changes a node, and its sources, which have empty tensors where the graph has none.
pub type Edit = fn(&mut Tensor, &mut [Tensor]);

impl Graph {
    /// Gives `visit` the node and what the plug-in makes of it, and returns what the node then holds.
    pub fn with_node(
        &mut self,
        edit: Edit,
        visit: impl FnOnce(*mut Tensor, Result<Operation, String>),
    ) -> Vec<f32> {
        let (mut out, mut absent) =
            (Data::new(DType::F32, self.sizes, |_| f32::NAN), Data::new(DType::F32, [1; 4], |_| 0.0));
        let mut sources: Vec<_> =
            self.sources.iter_mut().map(|data| data.as_mut().unwrap_or(&mut absent).tensor()).collect();
        let mut node = out.tensor();
        node.parameters[..self.parameters.len()].copy_from_slice(&self.parameters);
        edit(&mut node, &mut sources);
        for (index, _) in self.sources.iter().enumerate().filter(|(_, data)| data.is_some()) {
            node.sources[index] = &sources[index];
        }
        let type_of =
            |tensor: &Tensor| dtypes().get(tensor.kind as usize).copied().ok_or(tensor.kind.to_string());
        // SAFETY: the sources are those above.
        let read = Operation::read(self.name.as_bytes(), &unsafe { Node::new(&node, &type_of) }).unwrap();
        let checked = read.and_then(|it| it.check(&SETTINGS).map(|()| it).map_err(|error| error.to_string()));
        visit(&mut node, checked);
        out.words.into_iter().map(f32::from_bits).collect()
    }

    pub fn refusal(&mut self, edit: Edit) -> String {
        let mut refusal = String::new();
        self.with_node(edit, |_, read| refusal = read.err().unwrap_or("accepted".into()));
        refusal
    }

    /// Computes the node twice, as if the graph listed it so.
    pub fn compute(&mut self, threads: usize) -> (Vec<f32>, Outcome) {
        let mut outcome = None;
        let out = self.with_node(
            |_, _| {},
            // SAFETY: the node and its memory last until this returns.
            |node, read| unsafe {
                let before = ((*node).op, (*node).parameters);
                let stock = || run_twice(node, threads);
                outcome = Some(graph::compute(&[(node, read.unwrap())], CUSTOM, &SETTINGS, stock));
                assert_eq!(((*node).op, (*node).parameters), before);
            },
        );
        (out, outcome.unwrap())
    }

    /// NaN stands for a number that must not be written.
    pub fn check(&mut self, expected: &[f64], what: &dyn std::fmt::Debug) {
        for threads in [1, 3] {
            let (out, Outcome { served, failure, .. }) = self.compute(threads);
            assert_eq!((out.len(), served.attention + served.linear, failure), (expected.len(), 2, None));
            for (index, (&got, want)) in out.iter().zip(expected).enumerate() {
                let is_right = (f64::from(got) - want).abs() < 1e-5 || got.is_nan() && want.is_nan();
                assert!(is_right, "{what:?}: number {index} is {got}, not {want}");
            }
        }
    }
}

/// # Safety
/// The node must be a custom operation, whose tensors have memory.
unsafe fn run_twice(node: *mut Tensor, threads: usize) -> c_int {
    // SAFETY: the caller's promise. The parameters are a function, a count of tasks and its data.
    let (op, [function, _, data]) =
        unsafe { ((*node).op, (&raw const (*node).parameters).cast::<[usize; 3]>().read_unaligned()) };
    assert_eq!(op, CUSTOM);
    // SAFETY: as above.
    let (function, barrier) =
        (unsafe { std::mem::transmute::<usize, CustomFunction>(function) }, &Barrier::new(threads));
    std::thread::scope(|scope| {
        for thread in 0..threads {
            scope.spawn(move || {
                for _ in 0..2 {
                    // SAFETY: as above.
                    unsafe { function(ptr::null_mut(), thread as c_int, threads as c_int, data as Opaque) };
                    barrier.wait();
                }
            });
        }
    });
    STATUS_SUCCESS
}
