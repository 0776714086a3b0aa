//! Four lanes in plain Rust, for the compiler to vectorise. It also serves f64 on every CPU.

use std::marker::PhantomData;

use super::Simd;
use crate::base::Real;

#[derive(Clone, Copy)]
pub(crate) struct Portable<T>(PhantomData<T>);

impl<T> Default for Portable<T> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

macro_rules! lanewise {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty = |$lane:ident| $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $kind),*) -> $result {
            [{ let $lane = 0; $body }, { let $lane = 1; $body }, { let $lane = 2; $body }, { let $lane = 3; $body }]
        }
    )*};
}

impl<T: Real> Simd for Portable<T> {
    type Real = T;
    type Vector = [T; 4];
    type Mask = [bool; 4];
    const LANES: usize = 4;
    // Sized for SSE2's 16 registers, where a product needs a temporary and four f64 take two.
    const TILE_VECTORS: usize = 8 / size_of::<T>();
    const ACCUMULATORS: usize = 32 / size_of::<T>();
    const CONVERTS_ON_LOAD: bool = false;
    const FUSED: bool = false;

    #[inline(always)]
    unsafe fn new() -> Self {
        Self::default()
    }

    lanewise! {
        fn splat(value: T) -> [T; 4] = |_i| value;
        fn add(a: [T; 4], b: [T; 4]) -> [T; 4] = |i| a[i] + b[i];
        fn sub(a: [T; 4], b: [T; 4]) -> [T; 4] = |i| a[i] - b[i];
        fn mul(a: [T; 4], b: [T; 4]) -> [T; 4] = |i| a[i] * b[i];
        fn div(a: [T; 4], b: [T; 4]) -> [T; 4] = |i| a[i] / b[i];
        // Unfused: without the instruction, `mul_add` would call a slow software routine.
        fn mul_add(a: [T; 4], b: [T; 4], c: [T; 4]) -> [T; 4] = |i| a[i] * b[i] + c[i];
        fn max(a: [T; 4], b: [T; 4]) -> [T; 4] = |i| a[i].max(b[i]);
        fn min(a: [T; 4], b: [T; 4]) -> [T; 4] = |i| if a[i] < b[i] { a[i] } else { b[i] };
        fn abs(a: [T; 4]) -> [T; 4] = |i| a[i].abs();
        fn less(a: [T; 4], b: [T; 4]) -> [bool; 4] = |i| a[i] < b[i];
        fn equal(a: [T; 4], b: [T; 4]) -> [bool; 4] = |i| a[i] == b[i];
        fn select(mask: [bool; 4], yes: [T; 4], no: [T; 4]) -> [T; 4] = |i| if mask[i] { yes[i] } else { no[i] };
        fn times_pow2(x: [T; 4], whole: [T; 4]) -> [T; 4] = |i| x[i] * whole[i].low_bits_as_exponent();
    }

    #[inline(always)]
    fn largest(self, [a, b, c, d]: [T; 4]) -> T {
        a.max(c).max(b.max(d))
    }

    #[inline(always)]
    fn sum(self, vector: [T; 4]) -> T {
        let [a, b, c, d] = std::hint::black_box(vector);
        (a + c) + (b + d)
    }

    #[inline(always)]
    fn sum_fours(self, vectors: [[T; 4]; 4]) -> [T; 4] {
        // In plain sight, these sums lead the compiler to vectorise their callers across the four vectors.
        let [a, b, c, d] = std::hint::black_box(vectors);
        let sum = |v: [T; 4]| (v[0] + v[2]) + (v[1] + v[3]);
        [sum(a), sum(b), sum(c), sum(d)]
    }

    #[inline(always)]
    unsafe fn columns(self, mut row: impl FnMut(usize) -> *const T) -> [[T; 4]; 4] {
        // SAFETY: the caller's promise covers the rows.
        let [a, b, c, d] =
            unsafe { [self.load(row(0)), self.load(row(1)), self.load(row(2)), self.load(row(3))] };
        let column = |at: usize| [a[at], b[at], c[at], d[at]];
        [column(0), column(1), column(2), column(3)]
    }
}
