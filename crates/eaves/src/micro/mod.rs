//! The innermost loops. Each is written once over [`Simd`](crate::simd::Simd), compiled for each
//! instruction set in [`compiled`], and reached through a table. None of them calls anything.

pub(crate) mod compiled;
mod convert;
mod decode;
mod lookahead;
mod pairs;
mod probe;
mod product;
mod scan;
mod softmax;

pub(crate) use decode::{DECODE_TILE, Stream};
pub(crate) use lookahead::Lookahead;
pub(crate) use pairs::Joining;
pub(crate) use product::Product;
pub(crate) use scan::Sight;
pub(crate) use softmax::{Finished, Pattern, Ramp, Running};

use crate::tensor::{Rows, RowsMut};

/// The most queries that go through a tile of keys together.
pub(crate) const STRIP: usize = 64;

/// One value for each query of a strip.
pub(crate) type Lanes<T> = [T; STRIP];

/// Hands the list of loops, with `T` for the real type, to another macro.
macro_rules! with_routines {
    ($receiver:ident! { $($context:tt)* }) => {
        $receiver! {
            $($context)*;
            convert::widen(rows: &Rows<'_>, factor: T, to: &mut [T], stride: usize);
            convert::fp8_to_f16(rows: &Rows<'_>, to: &mut [T]) -> T;
            convert::narrow(from: &[T], stride: usize, factors: &[T], to: &RowsMut<'_>);
            convert::transpose(from: &[T], lines: usize, width: usize, to: &mut [T]);
            convert::blend(sum: &mut [T], keep: T, part: &[T], weight: T);
            convert::dot_rows(a: &[T], b: &[T], stride: usize, dots: &mut [T]);
            convert::all_finite(data: &[T]) -> bool;
            decode::dot_keys(keys: &Stream<'_, T>, queries: usize, q: &[T], scores: &mut [T], ahead: &mut Lookahead<'_>);
            decode::weigh_values(values: &Stream<'_, T>, weights: &[T], keep: &[T], out: &mut [T], ahead: &mut Lookahead<'_>);
            pairs::scale_rows(rows: &mut [T], stride: usize, for_dot: bool, steps: &mut [T]);
            pairs::scale_weights(weights: &[T], width: usize, value_steps: &[T], factors: &mut [Lanes<T>; 2]);
            probe::read_through(a: &Rows<'_>, b: &Rows<'_>, passes: u64) -> T;
            probe::scalar_burst(rounds: u64) -> f64;
            scan::summarise(rows: &Rows<'_>, granule: usize, sights: &mut [Sight]);
            softmax::column_max(scores: &[T], width: usize, max: &mut Lanes<T>);
            softmax::exponentiate(scores: &mut [T], width: usize, running: &mut Running<T>, max_then_keep: &mut Lanes<T>);
            softmax::exponentiate_rows(scores: &mut [T], keys: usize, running: &mut Running<T>, keep: &mut Lanes<T>);
            softmax::hide_outside(scores: &mut [T], width: usize, first: &Lanes<i32>, end: &Lanes<i32>);
            softmax::add_bias(scores: &mut [T], bias: &[T]);
            softmax::soft_cap(scores: &mut [T], cap: T);
            softmax::alibi(scores: &mut [T], width: usize, slopes: &Lanes<T>, distance: &Ramp<T>);
            softmax::drop_out(weights: &mut [T], width: usize, pattern: &Pattern);
            softmax::differentiate(scores: &mut [T], gradient: &mut [T], width: usize, rows: &Finished<T>);
            softmax::uncap(gradient: &mut [T], capped: &[T], cap: T);
        }
    };
}
use with_routines;

macro_rules! declare_table {
    (; $($module:ident::$name:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)?;)*) => {
        /// The loops of one instruction set. [`compiled`] hands a table out only if the CPU can run it.
        pub(crate) struct Routines<T> {
            pub lanes: usize,

            /// Whether decode's loops read every stored type, and not only `T`.
            pub converts_on_load: bool,
            pub floats: Products<T>,
            $($name: unsafe fn($($kind),*) $(-> $result)?,)*
        }

        impl<T> Routines<T> {$(
            #[inline(always)]
            pub fn $name(&self, $($argument: $kind),*) $(-> $result)? {
                // SAFETY: the loop is a safe function but for its instructions, which `compiled` detected.
                unsafe { (self.$name)($($argument),*) }
            }
        )*}
    };
}

with_routines!(declare_table! {});

impl<T> Routines<T> {
    /// Rounds up to whole vectors.
    #[inline]
    pub fn padded(&self, width: usize) -> usize {
        (width + self.lanes - 1) & !(self.lanes - 1)
    }
}

/// The matrix product in one type of multiplication.
pub(crate) struct Products<T> {
    /// The queries that go through a tile of keys together.
    pub strip: usize,
    multiply: unsafe fn(&mut Product<'_, T>, &mut Lookahead<'_>),
    burst: unsafe fn(u64) -> f64,
}

impl<T> Products<T> {
    #[inline(always)]
    pub fn multiply(&self, product: &mut Product<'_, T>, ahead: &mut Lookahead<'_>) {
        // SAFETY: `compiled` detected the instructions.
        unsafe { (self.multiply)(product, ahead) }
    }

    /// See [`probe::burst`].
    pub fn burst(&self, rounds: u64) -> f64 {
        // SAFETY: `compiled` detected the instructions.
        unsafe { (self.burst)(rounds) }
    }
}

/// A product of paired 16-bit numbers, and the way to pair them.
pub(crate) struct PairedProducts<T> {
    pub products: Products<T>,
    join: unsafe fn(&Joining<'_, T>, &mut [T], usize),
}

impl<T> PairedProducts<T> {
    #[inline(always)]
    pub fn join(&self, joining: &Joining<'_, T>, to: &mut [T], width: usize) {
        // SAFETY: `compiled` detected the instructions.
        unsafe { (self.join)(joining, to, width) }
    }
}
