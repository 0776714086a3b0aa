//! The table through which kernels reach the microkernels of one instruction set.

use super::Geometry;
use crate::base::{DType, Matrix, MatrixMut, Rows, RowsMut};
use crate::micro::linear::Tokens;
use crate::micro::overlap::Both;
use crate::micro::{
    Column, DropoutPattern, Gemm, Lanes, Lookahead, MapOp, OnlineSoftmax, PackedQueries, Pairing, Ramp,
    RowStats, RowSummary, Slopes, Split, State, Stream, Weighing,
};
use crate::simd::UnitConfig;

/// Hands the list of loops, with `T` for the real type, to another macro.
macro_rules! with_routines {
    ($receiver:ident! { $($context:tt)* }) => {
        $receiver! {
            $($context)*;
            convert::widen(rows: &Rows<'_>, factor: T, to: &mut [T], stride: usize);
            convert::fp8_to_f16(rows: &Rows<'_>, to: &mut [T]) -> T;
            convert::narrow(from: &[T], stride: usize, factors: &[T], to: &RowsMut<'_>);
            convert::transpose(from: &[T], lines: usize, width: usize, to: &mut [T]);
            convert::transpose_rows(rows: &Rows<'_>, factor: Option<T>, to: &mut [T], width: usize);
            convert::axpby(sum: &mut [T], rescale: T, part: &[T], weight: T);
            convert::dot_rows(a: &[T], b: &[T], stride: usize, dots: &mut [T]);
            convert::all_finite(data: &[T]) -> bool;
            linear::delta_rule(tokens: &Tokens<'_, T>, state: (Option<Matrix<'_, T>>, MatrixMut<'_, T>), values: (&mut [T], usize), ahead: &mut [Lookahead<'_>; 2]);
            linear::decay(g: &mut [T], k: &[T], decayed_k: &mut [T]);
            linear::convolve(inputs: &[T], weights: &[T], width: usize, silu: bool, out: &mut [T]);
            pairs::quantise_rows(rows: &mut [T], stride: usize, for_dot: bool, steps: &mut [T]);
            pairs::weight_scales(weights: &[T], width: usize, value_steps: &[T], factors: &mut [Lanes<T>; 2]);
            probe::read_through(a: &Rows<'_>, b: &Rows<'_>, passes: u64) -> T;
            probe::scalar_burst(rounds: u64) -> f64;
            scan::clear_hidden(rows: &Rows<'_>, bits: &mut [u64]);
            scan::summarise(rows: &Rows<'_>, granule: usize, hides_low_bias: bool, summaries: &mut [RowSummary]) -> bool;
            score::hide_outside(scores: &mut [T], width: usize, first: &Lanes<i32>, end: &Lanes<i32>);
            score::add_bias(scores: &mut [T], bias: &[T]);
            score::hide_unless(scores: &mut [T], visible: &[bool]);
            score::softcap(scores: &mut [T], cap: T);
            score::alibi(scores: &mut [T], width: usize, slopes: &Lanes<T>, distance: &Ramp<T>);
            score::dropout(weights: &mut [T], width: usize, pattern: &DropoutPattern);
            score::softcap_backward(gradient: &mut [T], capped: &[T], cap: T);
            softmax::column_max(scores: &[T], width: usize, max: &mut Lanes<T>);
            softmax::exponentiate(scores: &mut [T], width: usize, state: &mut OnlineSoftmax<T>, max_then_rescale: &mut Lanes<T>);
            softmax::exponentiate_rows(scores: &mut [T], keys: usize, max: &mut [T], sum: &mut [T]);
            softmax::merge(into: &mut State<'_, T>, other: &State<'_, T>, rows: usize);
            softmax::softmax_backward(scores: &mut [T], gradient: &mut [T], width: usize, rows: &RowStats<T>, factors: [T; 2]);
        }
    };
}
pub(super) use with_routines;

macro_rules! declare_table {
    (; $($module:ident::$name:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)?;)*) => {
        /// The loops of one instruction set. `detect` hands a table out only if the CPU can run it.
        pub(crate) struct Routines<T> {
            /// Whether decode's loops read every stored type, and not only `T`.
            pub converts_on_load: bool,
            $(pub(super) $name: unsafe fn($($kind),*) $(-> $result)?,)*
        }

        impl<T> Routines<T> {$(
            #[inline(always)]
            pub fn $name(&self, $($argument: $kind),*) $(-> $result)? {
                // SAFETY: the loop is a safe function but for its instructions, which `detect` found.
                unsafe { (self.$name)($($argument),*) }
            }
        )*}
    };
}

with_routines!(declare_table! {});

type Map<T> = unsafe fn(MapOp, &[Column<'_, T>; 3], &Column<'_, T>, usize);

/// The loops of traced functions. Their table is apart, so that a library without the interpreter is without them.
pub(crate) struct Maps<T> {
    pub geometry: Geometry,
    pub(super) map: Map<T>,
    pub(super) nonzero: unsafe fn(&[T], &mut [bool]),
}

impl<T> Maps<T> {
    #[inline(always)]
    pub fn map(&self, op: MapOp, operands: &[Column<'_, T>; 3], to: &Column<'_, T>, count: usize) {
        // SAFETY: `detect` found the instructions.
        unsafe { (self.map)(op, operands, to, count) }
    }

    #[inline(always)]
    pub fn nonzero(&self, from: &[T], to: &mut [bool]) {
        // SAFETY: `detect` found the instructions.
        unsafe { (self.nonzero)(from, to) }
    }
}

type GemvQk<T> = unsafe fn(&Stream<'_, T>, &PackedQueries<'_, T>, &mut [T], &mut Lookahead<'_>);

/// The microkernels of one [`Kernel`](super::Kernel). `detect` hands them out only if the CPU can run them.
pub(crate) struct Microkernels<T: 'static> {
    pub(super) multiply: unsafe fn(&mut Gemm<'_, T>, &mut Lookahead<'_>),
    pub(super) gemv_qk: GemvQk<T>,
    pub(super) gemv_pv: unsafe fn(&Stream<'_, T>, &mut Weighing<'_, T>, &mut Lookahead<'_>),
    pub(super) burst: unsafe fn(u64) -> f64,
    /// Rounds to its type, if it holds two numbers in a lane.
    pub(super) round_in_place: Option<unsafe fn(&mut [T])>,
    /// The other loops that pack the operands of its GEMM, if those are pairs.
    pub(super) pairs: Option<PairRoutines<T>>,
    /// How its matrix unit is set up, if it has one.
    pub(super) unit: Option<UnitSetup>,
    /// The loops that keep that unit and the vector units busy at once, if it does.
    pub(super) overlap: Option<&'static OverlapRoutines<T>>,
    /// The loops of `K Q` in bytes, if that is its way.
    pub(super) quads: Option<&'static QuadRoutines<T>>,
}

/// See [`micro::overlap`](crate::micro::overlap) and [`micro::parts`](crate::micro::parts).
pub(crate) struct OverlapRoutines<T> {
    pub(super) run: unsafe fn(Both<'_, '_, '_, T>, &mut Lookahead<'_>),
    pub(super) with_slopes: unsafe fn(&mut Gemm<'_, T>, &mut Slopes<'_, T>, &mut Lookahead<'_>),
    pub(super) split: SplitLoop<T>,
}

type SplitLoop<T> = unsafe fn(&Pairing<'_, T>, T, &mut Split<'_, T>, [usize; 2]) -> T;

impl<T> OverlapRoutines<T> {
    #[inline(always)]
    pub fn run(&self, both: Both<'_, '_, '_, T>, ahead: &mut Lookahead<'_>) {
        // SAFETY: `detect` found the instructions.
        unsafe { (self.run)(both, ahead) }
    }

    #[inline(always)]
    pub fn with_slopes(&self, gemm: &mut Gemm<'_, T>, slopes: &mut Slopes<'_, T>, ahead: &mut Lookahead<'_>) {
        // SAFETY: `detect` found the instructions.
        unsafe { (self.with_slopes)(gemm, slopes, ahead) }
    }

    #[inline(always)]
    pub fn split(&self, pairing: &Pairing<'_, T>, factor: T, to: &mut Split<'_, T>, shape: [usize; 2]) -> T {
        // SAFETY: `detect` found the instructions.
        unsafe { (self.split)(pairing, factor, to, shape) }
    }
}

/// See [`micro::gemm::quads`](crate::micro::gemm::quads).
pub(crate) struct QuadRoutines<T> {
    pub(super) pack_keys: unsafe fn(&Rows<'_>, &mut [T]),
    pub(super) pack_queries: unsafe fn(&mut [T], usize),
    pub(super) multiply: unsafe fn(&mut Gemm<'_, T>, DType, &mut Lookahead<'_>),
}

impl<T> QuadRoutines<T> {
    #[inline(always)]
    pub fn pack_keys(&self, rows: &Rows<'_>, to: &mut [T]) {
        // SAFETY: `detect` found the instructions.
        unsafe { (self.pack_keys)(rows, to) }
    }

    #[inline(always)]
    pub fn pack_queries(&self, data: &mut [T], width: usize) {
        // SAFETY: `detect` found the instructions.
        unsafe { (self.pack_queries)(data, width) }
    }

    #[inline(always)]
    pub fn multiply(&self, gemm: &mut Gemm<'_, T>, format: DType, ahead: &mut Lookahead<'_>) {
        // SAFETY: `detect` found the instructions.
        unsafe { (self.multiply)(gemm, format, ahead) }
    }
}

/// See [`MatrixUnit`](crate::simd::MatrixUnit).
#[derive(Clone, Copy)]
pub(super) struct UnitSetup {
    pub configure: unsafe fn(&UnitConfig) -> UnitConfig,
    pub config: &'static UnitConfig,
}

/// Gives the thread its former configuration back when it is dropped.
pub(crate) struct Configured(UnitSetup, UnitConfig);

impl Drop for Configured {
    fn drop(&mut self) {
        // SAFETY: `detect` found the unit, and the configuration came from it.
        unsafe { (self.0.configure)(&self.1) };
    }
}

/// See [`micro::pairs`](crate::micro::pairs).
#[derive(Clone, Copy)]
pub(super) struct PairRoutines<T> {
    pub pack_pairs: unsafe fn(&Pairing<'_, T>, &mut [T], usize),
    pub pair_rows: unsafe fn(&Rows<'_>, usize, &mut [T]),
    pub exponentiate: unsafe fn(&mut [T], usize, &mut OnlineSoftmax<T>, &mut Lanes<T>),
}

impl<T> Microkernels<T> {
    /// Configures its matrix unit, if it has one, which saves each [`multiply`](Self::multiply) from doing so.
    #[inline]
    pub fn configure(&self) -> Option<Configured> {
        // SAFETY: `detect` found the unit.
        self.unit.map(|unit| Configured(unit, unsafe { (unit.configure)(unit.config) }))
    }

    #[inline(always)]
    pub fn multiply(&self, gemm: &mut Gemm<'_, T>, ahead: &mut Lookahead<'_>) {
        // SAFETY: `detect` found the instructions.
        unsafe { (self.multiply)(gemm, ahead) }
    }

    /// Decode's `scores[query][key] = q[query] · key`.
    #[inline(always)]
    pub fn gemv_qk(
        &self,
        keys: &Stream<'_, T>,
        q: &PackedQueries<'_, T>,
        scores: &mut [T],
        ahead: &mut Lookahead<'_>,
    ) {
        // SAFETY: `detect` found the instructions.
        unsafe { (self.gemv_qk)(keys, q, scores, ahead) }
    }

    #[inline(always)]
    pub fn gemv_pv(&self, values: &Stream<'_, T>, weighing: &mut Weighing<'_, T>, ahead: &mut Lookahead<'_>) {
        // SAFETY: `detect` found the instructions.
        unsafe { (self.gemv_pv)(values, weighing, ahead) }
    }

    /// See [`micro::probe::burst`](crate::micro::probe::burst).
    pub fn burst(&self, rounds: u64) -> f64 {
        // SAFETY: `detect` found the instructions.
        unsafe { (self.burst)(rounds) }
    }

    #[inline(always)]
    pub fn pack_pairs(&self, pairing: &Pairing<'_, T>, to: &mut [T], width: usize) {
        // SAFETY: `detect` found the instructions.
        unsafe { (self.pairs().pack_pairs)(pairing, to, width) }
    }

    #[inline(always)]
    pub fn pair_rows(&self, rows: &Rows<'_>, lead: usize, to: &mut [T]) {
        // SAFETY: `detect` found the instructions.
        unsafe { (self.pairs().pair_rows)(rows, lead, to) }
    }

    #[inline(always)]
    pub fn round_in_place(&self, data: &mut [T]) {
        // SAFETY: `detect` found the instructions.
        unsafe { self.round_in_place.expect("a product of 16 bits")(data) }
    }

    /// See [`micro::softmax::exponentiate_pairs`](crate::micro::softmax::exponentiate_pairs).
    #[inline(always)]
    pub fn exponentiate(
        &self,
        scores: &mut [T],
        width: usize,
        state: &mut OnlineSoftmax<T>,
        rescale: &mut Lanes<T>,
    ) {
        // SAFETY: `detect` found the instructions.
        unsafe { (self.pairs().exponentiate)(scores, width, state, rescale) }
    }

    #[inline(always)]
    pub fn overlap(&self) -> Option<&'static OverlapRoutines<T>> {
        self.overlap
    }

    #[inline(always)]
    pub fn quads(&self) -> &'static QuadRoutines<T> {
        self.quads.expect("a product of bytes")
    }

    #[inline(always)]
    fn pairs(&self) -> &PairRoutines<T> {
        self.pairs.as_ref().expect("a paired product")
    }
}
