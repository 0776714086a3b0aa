//! Loops that do one thing as fast as the machine can.

use std::hint::black_box;

use crate::base::{Real, Rows, fault};
use crate::simd::{Multiply, Simd};

/// Reads two rows `passes` times, in four streams, to measure a cache or memory.
#[inline(always)]
pub(crate) fn read_through<S: Simd>(simd: S, a: &Rows<'_>, b: &Rows<'_>, passes: u64) -> S::Real {
    let mut sums = [simd.zero(); 8];
    let ([first], [second], true) = (a.starts(), b.starts(), a.is_dense() && b.is_dense()) else { fault() };
    let bytes = (a.width() * a.dtype().size()).min(b.width() * b.dtype().size());
    let half = bytes / size_of::<S::Vector>() / 4 * 2;
    for _ in 0..passes {
        let streams = black_box([(*first, 0), (*first, half), (*second, 0), (*second, half)]);
        for vector in (0..half / 2).map(|pair| 2 * pair) {
            for (index, sum) in sums.iter_mut().enumerate() {
                let (start, skip) = streams[index / 2];
                let offset = (skip + vector + index % 2) * size_of::<S::Vector>();
                // SAFETY: both rows are dense and at least `bytes` long.
                *sum = simd.max(*sum, unsafe { simd.load(start.add(offset).cast()) });
            }
        }
    }
    let mut total = simd.zero();
    for sum in sums {
        total = simd.add(total, sum);
    }
    simd.sum(total)
}

/// [`burst`] on single numbers; returns how many were multiplied.
#[inline(always)]
pub(crate) fn scalar_burst<S: Simd>(_: S, rounds: u64) -> f64 {
    let factor = black_box(S::Real::of(if S::FUSED { -1e-20 } else { 1.0 }));
    let mut sums = black_box([S::Real::of(0.7); 12]);
    for _ in 0..rounds {
        for (index, sum) in sums.iter_mut().enumerate() {
            let apart = sum.in_register();
            *sum = match (S::FUSED, index % 2) {
                (true, _) => apart.mul_add(factor, apart),
                // As in `unfused_burst`. The compiler would gather the results into vectors.
                (false, 0) => (apart * factor).in_register(),
                (false, _) => (apart + factor).in_register(),
            };
        }
    }
    black_box(sums);
    rounds as f64 * (sums.len() / if S::FUSED { 1 } else { 2 }) as f64
}

/// Independent chains of multiplications that touch no memory; returns how many lanes were multiplied.
///
/// # Safety
/// The CPU must have `M`'s instructions.
#[inline(always)]
pub(crate) unsafe fn burst<S: Simd, M: Multiply<S>>(simd: S, rounds: u64) -> f64 {
    if !S::FUSED {
        return unfused_burst(simd, rounds);
    }
    let factor = black_box(simd.splat(S::Real::of(-1e-20)));
    let mut sums = [simd.zero(); 24];
    for sum in &mut sums[..S::ACCUMULATORS] {
        *sum = black_box(simd.splat(S::Real::of(0.7)));
    }
    for _ in 0..rounds {
        for sum in &mut sums[..S::ACCUMULATORS] {
            // SAFETY: the caller's promise.
            *sum = unsafe { M::mul_add(simd, *sum, factor, *sum) };
        }
    }
    for &sum in &sums[..S::ACCUMULATORS] {
        black_box(sum);
    }
    rounds as f64 * (S::ACCUMULATORS * S::LANES * M::DEPTH) as f64
}

/// Products and sums have chains of their own. Given both in one, the compiler keeps two copies of each, and spills.
#[inline(always)]
fn unfused_burst<S: Simd>(simd: S, rounds: u64) -> f64 {
    // With the factor, they fill 15 of SSE2's 16 registers.
    const CHAINS: usize = 7;
    let one = black_box(simd.splat(S::Real::of(1.0)));
    let mut chains = [[one; 2]; CHAINS];
    for chain in chains.as_flattened_mut() {
        *chain = black_box(one);
    }
    for _ in 0..rounds {
        for [product, sum] in &mut chains {
            (*product, *sum) = (simd.mul(*product, one), simd.add(*sum, one));
        }
    }
    for &chain in chains.as_flattened() {
        black_box(chain);
    }
    rounds as f64 * (CHAINS * S::LANES) as f64
}
