//! Decode's products of two bf16 numbers in each lane, as they are stored.
//!
//! For `K Q` a pair is two neighbouring elements, just as they lie. For `V' P` it is the same element of two
//! neighbouring keys, whose rows are interleaved in registers.

use std::marker::PhantomData;

use super::{DECODE_TILE, Keys, PACE_KEYS, PackedQueries, Stream, Sums, TOGETHER, Values, Weighing, only};
use crate::base::DType;
use crate::micro::lookahead::{Lookahead, Pace};
use crate::micro::pairs::round_in_place;
use crate::simd::{Pairs, Simd, opaque};

/// The lanes that a query's weights take as pairs.
pub(super) const WEIGHT_PAIRS: usize = DECODE_TILE / 2;

/// See [`super::qk`].
///
/// # Safety
/// The CPU must have `P`'s instructions.
#[inline(always)]
pub(crate) unsafe fn qk<S: Simd, P: Pairs<S>>(
    simd: S,
    keys: &Stream<'_, S::Real>,
    q: &PackedQueries<'_, S::Real>,
    scores: &mut [S::Real],
    ahead: &mut Lookahead<'_>,
) {
    // SAFETY: the caller's promise.
    unsafe { super::qk::<S, Halves<P>>(simd, keys, q, scores, ahead) }
}

/// See [`Weighing`].
///
/// # Safety
/// The CPU must have `P`'s instructions.
#[inline(always)]
pub(crate) unsafe fn pv<S: Simd, P: Pairs<S>>(
    simd: S,
    values: &Stream<'_, S::Real>,
    weighing: &mut Weighing<'_, S::Real>,
    ahead: &mut Lookahead<'_>,
) {
    // SAFETY: the caller's promise.
    unsafe {
        round_in_place::<S, P>(simd, weighing.weights);
        super::pv::<S, Halves<P>>(simd, values, weighing, WEIGHT_PAIRS, ahead)
    }
}

/// Weighs the values two keys at a time, into `VECTORS` vectors of sums in their own order.
/// `$load` gives the pairs of `$row` that the `$part`th two vectors come from.
macro_rules! weigh_pairs {
    ($simd:ident, $values:ident, $weights:expr, $vectors:expr, $ahead:ident, |$row:ident, $part:ident| $load:expr) => {{
        let (starts, mut sums) = ($values.rows.starts(), [[$simd.zero(); 4]; QUERIES]);
        let (paired, mut pair, weights) = (starts.len() / 2, 0, $weights);
        macro_rules! step {
            ($even:expr, $odd:expr) => {{
                let (even, odd, mut parts) = ($even, $odd, [$simd.zero(); 4]);
                for $part in 0..$vectors / 2 {
                    let $row = even;
                    let first = $load;
                    let $row = odd;
                    [parts[2 * $part], parts[2 * $part + 1]] = P::interleave($simd, first, $load);
                }
                for r in 0..QUERIES {
                    let weight = $simd.splat_factor(*weights.add(r * WEIGHT_PAIRS + pair));
                    for v in 0..$vectors {
                        sums[r][v] = P::accumulate($simd, weight, parts[v], sums[r][v]);
                    }
                }
            }};
        }
        while pair < paired {
            $ahead.advance($simd, 2 * PACE_KEYS * QUERIES * $vectors * S::LANES);
            let end = opaque(paired.min(pair + PACE_KEYS));
            loop {
                step!(*starts.get_unchecked(2 * pair), *starts.get_unchecked(2 * pair + 1));
                pair += 1;
                if pair == end {
                    break;
                }
            }
        }
        // A last key without a partner stands in for one, whose weight is zero.
        if starts.len() % 2 == 1 {
            step!(*starts.get_unchecked(2 * pair), *starts.get_unchecked(2 * pair));
        }
        for r in 0..QUERIES {
            for v in (0..$vectors / 2).map(|part| 2 * part) {
                [sums[r][v], sums[r][v + 1]] =
                    P::in_order($simd, P::total($simd, sums[r][v]), P::total($simd, sums[r][v + 1]));
            }
        }
        sums
    }};
}
pub(super) use weigh_pairs;

/// bf16 under its own product.
struct Halves<P>(PhantomData<P>);

impl<S: Simd, P: Pairs<S>> Keys<S> for Halves<P> {
    type Multiply = P;
    const DTYPE: DType = DType::BF16;
    const PER_LANE: usize = 2;

    #[inline(always)]
    fn keys(_: usize) -> usize {
        TOGETHER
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
            for k in 0..TOGETHER {
                let key = only(simd, fresh, simd.load(keys[k].cast()));
                for r in 0..QUERIES {
                    sums[r][k] = P::dot(simd, only(simd, fresh, simd.load(q[r])), key, sums[r][k]);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn across(simd: S, from: *const u8, step: isize) -> [S::Vector; 2] {
        // SAFETY: the caller's promise.
        let (even, odd) = unsafe { (simd.load(from.cast()), simd.load(from.offset(step).cast())) };
        let [low, high] = P::interleave(simd, even, odd);
        P::in_order(simd, low, high)
    }
}

impl<S: Simd, P: Pairs<S>> Values<S> for Halves<P> {
    const NARROWEST: usize = 2;

    #[inline(always)]
    fn reads(_: DType) -> DType {
        DType::BF16
    }

    #[inline(always)]
    fn widest(_: usize) -> usize {
        4
    }

    #[inline(always)]
    unsafe fn pv_tile<const QUERIES: usize, const VECTORS: usize>(
        simd: S,
        values: &Stream<'_, S::Real>,
        to: &Sums<S::Real>,
        ahead: &mut Pace<'_, '_>,
    ) {
        let at = (to.column * DType::BF16.size()) as isize;
        // SAFETY: the caller's promise.
        unsafe {
            let sums = weigh_pairs!(simd, values, to.weights, VECTORS, ahead, |row, part| simd
                .load(row.offset(at).cast::<S::Real>().add(part * S::LANES)));
            for r in 0..QUERIES {
                for v in 0..VECTORS {
                    to.add(simd, (r, v), simd.mul(sums[r][v], simd.splat(values.factor)), VECTORS == 2);
                }
            }
        }
    }
}
