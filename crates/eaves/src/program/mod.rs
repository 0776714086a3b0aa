//! Score and mask functions as lists of element-wise instructions, which Python traces from FlexAttention's `score_mod`
//! and `mask_mod`.
//!
//! Each instruction runs over many scores, so interpreting it costs little. A value that is the same along a tile's rows,
//! keys or diagonals is computed once for each. Truth values are held as floats, and so are integers that fit.

mod code;
mod integer;
mod registers;
mod run;

use std::cell::Cell;
use std::sync::OnceLock;

pub use code::Source;
use code::{Instruction, parse};
use registers::{Class, Heads, Registers};
use run::Run;

use crate::base::{Error, Plane, Real, Reals, Result, SparseSum, Tensor, View, ensure};
use crate::exec::{Scratch, with_float_state};
use crate::isa::{DOUBLE_MAPS, Maps, default_backend, maps};
use crate::spec::{MaskFunction, ScoreFunction, TileIndices};

/// A function, with its derivative if it is on scores, bound to the tables that it reads.
pub struct Program<'a> {
    /// The loops for f32. Without them, it computes in f64.
    single: Option<&'static Maps<f32>>,
    keeps_denormals: bool,
    function: Code,
    derivative: Code,
    tables: Vec<Table<'a>>,
    stray: OnceLock<Stray>,
    failure: OnceLock<Error>,
}

/// How exactly a function must compute.
#[derive(Clone, Copy)]
pub struct Precision {
    /// In f64, as floats of that type and integers from 2^23 on need.
    pub double: bool,
    /// A function that compares or rounds floats must tell a denormal number from zero.
    pub keeps_denormals: bool,
}

/// An index that was out of range for a visible key, or an integer that was divided by zero.
#[derive(Clone, Copy, Debug)]
pub struct Stray {
    /// The number of the table that was indexed.
    pub table: Option<usize>,
    /// The item, head, query and key.
    pub place: [usize; 4],
}

struct Table<'a> {
    plane: Plane<'a>,
    first_parameter: usize,
}

/// Empty for a function that changes nothing.
struct Code {
    instructions: Vec<Instruction>,
    /// One set for each kind of [`Heads`].
    registers: [Registers; 3],
}

impl Code {
    fn new(source: &[Source], tables: usize) -> Result<Self> {
        let instructions = parse(source, tables)?;
        Ok(Self { registers: Heads::ALL.map(|heads| Registers::new(&instructions, heads)), instructions })
    }
}

/// What a run takes, and where its result goes.
enum Job<'j> {
    Apply(Reals<'j>),
    /// With a function that copies the scores, in either type.
    Differentiate(&'j dyn Fn(Reals<'_>), Reals<'j>, &'j mut SparseSum),
    Mask(&'j mut [bool]),
}

impl<'a> Program<'a> {
    /// Each table is a matrix, with the index of its first element among the parameters. It must run on the default
    /// back end.
    pub fn new(
        [function, derivative]: [&[Source]; 2],
        tables: &[(View<'a>, usize)],
        Precision { double, keeps_denormals }: Precision,
    ) -> Result<Self> {
        let table = |(view, first_parameter): &(View<'a>, usize)| {
            let (shape, dtype) = (view.shape(), view.dtype());
            ensure!(
                shape.len() == 2 && !dtype.is_block(),
                Value,
                "a table of {shape:?} in {dtype} is no matrix"
            );
            Ok(Table { plane: Tensor::whole(view).item(0), first_parameter: *first_parameter })
        };
        Ok(Self {
            single: Some(maps(default_backend()?)?).filter(|_| !double),
            keeps_denormals,
            function: Code::new(function, tables.len())?,
            derivative: Code::new(derivative, tables.len())?,
            tables: tables.iter().map(table).collect::<Result<_>>()?,
            stray: OnceLock::new(),
            failure: OnceLock::new(),
        })
    }

    /// What went wrong in the calls that used it. Their results are then unspecified.
    pub fn outcome(self) -> Result<Option<Stray>> {
        self.failure.into_inner().map_or(Ok(self.stray.into_inner()), Err)
    }

    fn run(&self, code: &Code, tile: &TileIndices<'_>, job: Job<'_>) {
        let mut job = Some(job).filter(|_| !code.instructions.is_empty());
        let mut work = || {
            let outcome = job.take().map(|job| match self.single {
                Some(maps) => self.run_in(maps, code, tile, job),
                None => self.run_in(DOUBLE_MAPS, code, tile, job),
            });
            if let Some(Err(failure)) = outcome {
                self.failure.get_or_init(|| failure);
            }
        };
        if self.keeps_denormals { with_float_state(false, &mut work) } else { work() }
    }

    fn run_in<T: Real>(
        &self,
        maps: &Maps<T>,
        code: &Code,
        tile: &TileIndices<'_>,
        job: Job<'_>,
    ) -> Result<()> {
        let [rows, keys] = tile.strides;
        let len = if rows == 1 { keys * tile.keys.len() } else { rows * tile.rows.len() };
        ensure!(rows.max(keys).is_multiple_of(maps.geometry.lanes), Value, "the function is for other tiles");
        let (registers, mut scratch) = (&code.registers[Heads::of(tile) as usize], Scratch::borrow());
        let [memory, own_scores, own_result] = scratch.carve::<T, _>([registers.len, len, len])?;
        let mut run = |scores: Option<&mut [T]>, result: &mut [T], parameters| {
            let (memory, result) = (cells(memory), cells(result));
            let (code, scores) = (&code.instructions, scores.map_or(result, cells));
            Run { program: self, maps, tile, code, registers, memory, scores, result }.all(parameters);
        };
        let (scores, mut result, parameters) = match job {
            Job::Apply(scores) => (None, scores, None),
            Job::Differentiate(copy_scores, gradient, parameters) => {
                copy_scores(T::tagged(own_scores));
                (Some(own_scores), gradient, Some(parameters))
            }
            Job::Mask(visible) => {
                run(None, own_result, None);
                maps.nonzero(own_result, visible);
                return Ok(());
            }
        };
        match T::untagged(&mut result) {
            Some(result) => run(scores, result, parameters),
            None => {
                match &result {
                    Reals::Single(given) => convert(given, T::tagged(own_result)),
                    Reals::Double(given) => convert(given, T::tagged(own_result)),
                }
                run(scores, own_result, parameters);
                convert(own_result, result);
            }
        }
        Ok(())
    }

    fn cost_per_score(&self) -> usize {
        let Code { instructions, registers: [registers, ..] } = &self.function;
        let on_pairs = instructions.iter().zip(&registers.each).filter(|(_, own)| own.class == Class::Pair);
        on_pairs.map(|(instruction, _)| instruction.cost()).sum()
    }
}

fn cells<T>(data: &mut [T]) -> &[Cell<T>] {
    Cell::from_mut(data).as_slice_of_cells()
}

fn convert<T: Real>(from: &[T], to: Reals<'_>) {
    match to {
        Reals::Single(to) => to.iter_mut().zip(from).for_each(|(to, from)| *to = from.to_f32()),
        Reals::Double(to) => to.iter_mut().zip(from).for_each(|(to, from)| *to = from.to_f64()),
    }
}

impl<T: Real> ScoreFunction<T> for Program<'_> {
    fn apply(&self, tile: &TileIndices<'_>, scores: &mut [T]) {
        self.run(&self.function, tile, Job::Apply(T::tagged(scores)));
    }

    fn differentiate(
        &self,
        tile: &TileIndices<'_>,
        scores: &[T],
        gradient: &mut [T],
        parameters: &mut SparseSum,
    ) {
        let job = Job::Differentiate(&|to| convert(scores, to), T::tagged(gradient), parameters);
        self.run(&self.derivative, tile, job);
    }

    fn cost(&self) -> usize {
        self.cost_per_score()
    }
}

impl MaskFunction for Program<'_> {
    fn fill(&self, tile: &TileIndices<'_>, visible: &mut [bool]) {
        self.run(&self.function, tile, Job::Mask(visible));
    }
}
