//! Decode's products in floats. Each stored number is converted exactly as it is loaded, into the lane that it would
//! have in a widened copy, so the stored type does not change a bit of the result.

use std::marker::PhantomData;

use half::{bf16, f16};

use super::{DECODE_TILE, Keys, PACE_KEYS, PackedQueries, Stream, Sums, TOGETHER, Values, Weighing, only};
use crate::base::block::any_block;
use crate::base::{DType, Element, Real, fault};
use crate::micro::lookahead::{LINE, Lookahead, Pace};
use crate::simd::{Floats, Simd, opaque};

/// Calls one of the loops over a tile with the operand that reads a stream.
macro_rules! for_stored_type {
    ($stream:ident, $loop:ident($($argument:expr),*)) => {
        match $stream.rows.dtype() {
            _ if !S::CONVERTS_ON_LOAD => super::$loop::<S, Widened<S::Real>>($($argument),*),
            DType::F32 => super::$loop::<S, Widened<f32>>($($argument),*),
            DType::BF16 => super::$loop::<S, Widened<bf16>>($($argument),*),
            DType::F16 => super::$loop::<S, Widened<f16>>($($argument),*),
            DType::F64 | DType::F8E4M3 | DType::F8E5M2 | any_block!() => fault(),
            DType::Bool | DType::I32 | DType::I64 => fault(),
        }
    };
}

/// See [`super::qk`].
#[inline(always)]
pub(crate) fn qk<S: Simd>(
    simd: S,
    keys: &Stream<'_, S::Real>,
    q: &PackedQueries<'_, S::Real>,
    scores: &mut [S::Real],
    ahead: &mut Lookahead<'_>,
) {
    // SAFETY: `simd` proves the instructions.
    unsafe { for_stored_type!(keys, qk(simd, keys, q, scores, ahead)) }
}

/// See [`Weighing`].
#[inline(always)]
pub(crate) fn pv<S: Simd>(
    simd: S,
    values: &Stream<'_, S::Real>,
    weighing: &mut Weighing<'_, S::Real>,
    ahead: &mut Lookahead<'_>,
) {
    // SAFETY: `simd` proves the instructions.
    unsafe { for_stored_type!(values, pv(simd, values, weighing, DECODE_TILE, ahead)) }
}

/// `$sums[r][c] += $of_query * $of_part`, holding the shorter side in registers.
macro_rules! outer_product {
    ($simd:ident, $sums:ident, $r:ident in $queries:expr => $of_query:expr, $c:ident in $parts:expr => $of_part:expr) => {{
        let mut held = [$simd.zero(); TOGETHER];
        if $queries <= $parts {
            for $r in 0..$queries {
                held[$r] = $of_query;
            }
            for $c in 0..$parts {
                let part = $of_part;
                for $r in 0..$queries {
                    // A part that is used once, as it is, can be loaded by the multiplication itself.
                    let sum = $sums[$r][$c];
                    $sums[$r][$c] = if $queries == 1 && S::Real::is(E::DTYPE) {
                        $simd.mul_add(held[$r], part, sum)
                    } else {
                        $simd.accumulate(held[$r], part, sum)
                    };
                }
            }
        } else {
            for $c in 0..$parts {
                held[$c] = $of_part;
            }
            for $r in 0..$queries {
                let query = $of_query;
                for $c in 0..$parts {
                    $sums[$r][$c] = $simd.accumulate(query, held[$c], $sums[$r][$c]);
                }
            }
        }
    }};
}

struct Widened<E>(PhantomData<E>);

impl<S: Simd, E: Element> Keys<S> for Widened<E> {
    type Multiply = Floats;
    const DTYPE: DType = E::DTYPE;
    const PER_LANE: usize = 1;

    #[inline(always)]
    fn keys(queries: usize) -> usize {
        (S::ACCUMULATORS / queries).min(TOGETHER)
    }

    #[inline(always)]
    unsafe fn qk_step<const QUERIES: usize>(
        simd: S,
        sums: &mut [[S::Vector; TOGETHER]; QUERIES],
        q: [*const S::Real; QUERIES],
        keys: [*const u8; TOGETHER],
        fresh: Option<S::Mask>,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            outer_product!(simd, sums,
                r in QUERIES => only(simd, fresh, simd.load(q[r])),
                k in <Self as Keys<S>>::keys(QUERIES) => only(simd, fresh, simd.load_as(E::DTYPE, keys[k])));
        }
    }

    #[inline(always)]
    unsafe fn across(simd: S, from: *const u8, _: isize) -> [S::Vector; 2] {
        // SAFETY: the caller's promise.
        unsafe { [simd.load_as(E::DTYPE, from), simd.load_as(E::DTYPE, from.add(S::LANES * size_of::<E>()))] }
    }
}

impl<S: Simd, E: Element> Values<S> for Widened<E> {
    const NARROWEST: usize = 1;

    #[inline(always)]
    fn reads(_: DType) -> DType {
        E::DTYPE
    }

    #[inline(always)]
    fn widest(queries: usize) -> usize {
        // A single query is bound by memory, which it reads best in long runs.
        (S::ACCUMULATORS / queries).min(if queries == 1 { 8 } else { 4 })
    }

    #[inline(always)]
    fn keys_together(queries: usize, width: usize) -> usize {
        // Tiles that are not whole lines come back to each line, which must still be in L1. The stored type has no
        // say, because this changes the bits.
        let is_split = S::UNROLL > 1 && queries > 2 && width > 64;
        if is_split { DECODE_TILE / 4 } else { DECODE_TILE }
    }

    #[inline(always)]
    unsafe fn pv_tile<const QUERIES: usize, const VECTORS: usize>(
        simd: S,
        values: &Stream<'_, S::Real>,
        to: &Sums<S::Real>,
        ahead: &mut Pace<'_, '_>,
    ) {
        let (at, mut sums) = ((to.column * E::DTYPE.size()) as isize, [[simd.zero(); VECTORS]; QUERIES]);
        let (last, moves_back) =
            (to.last_vector::<S>(VECTORS, values.rows.numbers()), matches!(VECTORS, 5 | 9));
        let column =
            |v: usize| if moves_back && v == VECTORS - 1 { last.column - to.column } else { v * S::LANES };
        // SAFETY: the caller's promise.
        unsafe {
            let (starts, mut key) = (values.rows.starts().get_unchecked(..to.keys.end), to.keys.start);
            macro_rules! step {
                () => {{
                    let row = starts.get_unchecked(key).offset(at);
                    outer_product!(simd, sums,
                        r in QUERIES => simd.splat_factor(*to.weights.add(r * DECODE_TILE + key)),
                        v in VECTORS => simd.load_as(E::DTYPE, row.add(column(v) * size_of::<E>())));
                    key += 1;
                }};
            }
            if S::UNROLL > 1 && QUERIES * VECTORS >= 8 {
                let unroll = (4 * LINE / (VECTORS * S::LANES * size_of::<E>())).clamp(1, S::UNROLL);
                ahead.begin_steady_loop(unroll * QUERIES * VECTORS * S::LANES);
                let end = starts.len() - (starts.len() - key) % unroll;
                while key != end {
                    for _ in 0..unroll {
                        step!();
                    }
                    ahead.prefetch_steadily(simd);
                }
                ahead.end_steady_loop();
            }
            while key < starts.len() {
                ahead.advance(simd, PACE_KEYS * QUERIES * VECTORS * S::LANES);
                let end = opaque(starts.len().min(key + PACE_KEYS));
                loop {
                    step!();
                    if key == end {
                        break;
                    }
                }
            }
            for r in 0..QUERIES {
                for v in 0..VECTORS {
                    let sum = simd.mul(sums[r][v], simd.splat(values.factor));
                    match moves_back && v == VECTORS - 1 {
                        true => last.add(simd, (r, 0), sum, true),
                        false => to.add(simd, (r, v), sum, VECTORS == 1),
                    }
                }
            }
        }
    }
}
