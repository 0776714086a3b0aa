//! Decode's products of f16 numbers as they are stored, on Arm. The weights are rounded to f16.

use super::paired::WEIGHT_PAIRS;
use super::{Keys, PACE_KEYS, PackedQueries, Stream, Sums, TOGETHER, Values, Weighing, only};
use crate::base::{DType, fault};
use crate::micro::lookahead::{Lookahead, Pace};
use crate::simd::neon::f16::F16;
use crate::simd::neon::{Neon, Vector};
use crate::simd::{Multiply, Round, Simd, opaque};

/// No weight is above 1. Times this, those down to 2e-9 keep all of their bits.
const WEIGHT_SCALE: f32 = 32768.0;
/// The numbers in a vector.
const STEP: usize = 2 * Neon::LANES;

/// See [`super::qk`]. The keys' rows must be dense.
///
/// # Safety
/// The CPU must have FHM.
#[inline(always)]
pub(crate) unsafe fn qk(
    simd: Neon,
    keys: &Stream<'_, f32>,
    q: &PackedQueries<'_, f32>,
    scores: &mut [f32],
    ahead: &mut Lookahead<'_>,
) {
    // SAFETY: the caller's promise.
    unsafe { super::qk::<Neon, F16>(simd, keys, q, scores, ahead) }
}

/// See [`Weighing`].
///
/// # Safety
/// The CPU must have FHM.
#[inline(always)]
pub(crate) unsafe fn pv(
    simd: Neon,
    values: &Stream<'_, f32>,
    weighing: &mut Weighing<'_, f32>,
    ahead: &mut Lookahead<'_>,
) {
    let (weights, scale) = (&mut *weighing.weights, simd.splat(WEIGHT_SCALE));
    // SAFETY: the caller's promise.
    unsafe {
        for at in (0..weights.len() / STEP).map(|step| step * STEP) {
            let (first, second) = (simd.get(weights, at), simd.get(weights, at + Neon::LANES));
            simd.set(weights, at / 2, F16::round(simd, simd.mul(first, scale), simd.mul(second, scale)));
        }
        super::pv::<Neon, F16>(simd, values, weighing, WEIGHT_PAIRS, ahead)
    }
}

impl Keys<Neon> for F16 {
    type Multiply = Self;
    const DTYPE: DType = DType::F16;
    const PER_LANE: usize = 2;

    #[inline(always)]
    fn keys(_: usize) -> usize {
        TOGETHER
    }

    #[inline(always)]
    unsafe fn qk_step<const QUERIES: usize>(
        simd: Neon,
        sums: &mut [[Vector; TOGETHER]; QUERIES],
        q: [*const f32; QUERIES],
        keys: [*const u8; TOGETHER],
        fresh: Option<<Neon as Simd>::Mask>,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            for k in 0..TOGETHER {
                let key = only(simd, fresh, simd.load(keys[k].cast()));
                for r in 0..QUERIES {
                    sums[r][k] = Self::mul_add(simd, only(simd, fresh, simd.load(q[r])), key, sums[r][k]);
                }
            }
        }
    }

    /// Its lanes do not sum neighbouring numbers, so transposed keys would get other bits.
    #[inline(always)]
    unsafe fn across(_: Neon, _: *const u8, _: isize) -> [Vector; 2] {
        fault()
    }
}

impl Values<Neon> for F16 {
    const NARROWEST: usize = 2;

    #[inline(always)]
    fn reads(_: DType) -> DType {
        DType::F16
    }

    #[inline(always)]
    fn widest(queries: usize) -> usize {
        if queries <= 2 { 8 } else { 4 }
    }

    #[inline(always)]
    unsafe fn pv_tile<const QUERIES: usize, const VECTORS: usize>(
        simd: Neon,
        values: &Stream<'_, f32>,
        to: &Sums<f32>,
        ahead: &mut Pace<'_, '_>,
    ) {
        let (starts, mut sums, mut pair) = (values.rows.starts(), [[[simd.zero(); 2]; 4]; QUERIES], 0);
        // SAFETY: the caller's promise. A query's weights are whole pairs.
        unsafe {
            macro_rules! step {
                ($($which:literal),*) => {{
                    let mut weights = [0.0; QUERIES];
                    for r in 0..QUERIES {
                        weights[r] = *to.weights.add(r * WEIGHT_PAIRS + pair);
                    }
                    $(for part in 0..VECTORS / 2 {
                        let row = starts.get_unchecked(2 * pair + $which).cast::<u16>();
                        let numbers = simd.load(row.add(to.column + part * STEP).cast());
                        for r in 0..QUERIES {
                            sums[r][part] = Self::weigh::<$which>(weights[r], numbers, sums[r][part]);
                        }
                    })*
                }};
            }
            while pair < starts.len() / 2 {
                ahead.advance(simd, 2 * PACE_KEYS * QUERIES * VECTORS * Neon::LANES);
                let end = opaque((starts.len() / 2).min(pair + PACE_KEYS));
                loop {
                    step!(0, 1);
                    pair += 1;
                    if pair == end {
                        break;
                    }
                }
            }
            if starts.len() % 2 == 1 {
                step!(0);
            }
            let factor = simd.splat(values.factor / WEIGHT_SCALE);
            for r in 0..QUERIES {
                for v in 0..VECTORS / 2 * 2 {
                    to.add(simd, (r, v), simd.mul(sums[r][v / 2][v % 2], factor), VECTORS == 2);
                }
            }
        }
    }
}
