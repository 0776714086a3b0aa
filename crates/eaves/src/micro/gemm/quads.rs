//! `K Q` in bytes, for keys in blocks. Each block of a query is rounded to eight bits with a scale of its own, as ggml does.
//!
//! ```text
//! for each tile of keys, and of vectors of queries:
//!     for each block:
//!         sums = -128 Σq
//!         for each four numbers: sums += splat(levels + 128) · q
//!         scores += sums * the key's scale * the query's
//!     for each block: scores += the key's minimum * Σq * the query's scale
//! ```
//!
//! The instruction wants one operand unsigned, hence the 128. A block takes [`STEPS`] steps of depth in both operands.

use super::{Gemm, finish, raise_max};
use crate::base::block::{BLOCK, BlockFormat, with_block_format};
use crate::base::{DType, Real, Rows, fault};
use crate::micro::across;
use crate::micro::decode::unpack;
use crate::micro::lookahead::{Lookahead, Pace};
use crate::micro::pairs::SMALLEST_SCALED;
use crate::simd::{Integers, Quads, Simd, opaque};

/// After a block's bytes come: the sums' start, which a key leaves unused; its scale; and a key's minimum or a query's sum.
const START: usize = BLOCK / 4;
const SCALE: usize = START + 1;
const TERM: usize = START + 2;
pub(crate) const STEPS: usize = START + 3;

/// Packs rows of blocks, one after the other. A scale or minimum that is not finite becomes NaN, as a number of its block would.
#[inline(always)]
pub(crate) fn pack_keys<S: Simd, Q: Quads<S>>(simd: S, rows: &Rows<'_>, to: &mut [S::Real]) {
    if size_of::<S::Real>() != 4 || rows.starts().len().saturating_mul(rows.width()) > to.len() / STEPS {
        fault();
    }
    let mut to = to.as_mut_ptr();
    with_block_format!(rows.dtype(), |B| for &start in rows.starts() {
        for index in 0..rows.width() {
            // SAFETY: `Rows` holds readable blocks, each field lies within its block, and `to` was checked to hold them all.
            unsafe {
                let block = start.offset(index as isize * rows.step());
                for first in (0..BLOCK / 2 / S::LANES).map(|vector| 2 * vector * S::LANES) {
                    let levels = unpack::along::<S, Q::Wide, B>(simd, block, first);
                    let unsigned = Q::Wide::add(simd, levels, Q::Wide::splat(simd, [128; 2]));
                    Q::store_bytes(simd, to.cast::<u8>().add(first), unsigned);
                }
                *to.add(SCALE) = finite_or_nan(simd, block);
                *to.add(TERM) = match B::LAYOUT.minimum {
                    Some(at) => finite_or_nan(simd, block.add(at)),
                    None => S::Real::ZERO,
                };
                to = to.add(STEPS);
            }
        }
    }, _ => fault())
}

/// # Safety
/// An f16 must be readable.
#[inline(always)]
unsafe fn finite_or_nan<S: Simd>(simd: S, from: *const u8) -> S::Real {
    // SAFETY: the caller's promise.
    let number = unsafe { simd.splat_f16(from) };
    simd.to_array(simd.mul_add(number, simd.zero(), number))[0]
}

/// Packs queries where they lie, as `[element][query]` in whole blocks. A block that is not finite gets NaN for its scale.
///
/// # Safety
/// The CPU must have `Q`'s instructions.
#[inline(always)]
pub(crate) unsafe fn pack_queries<S: Simd, Q: Quads<S>>(simd: S, data: &mut [S::Real], width: usize) {
    let (of, ones) = (S::Real::of, Q::Wide::splat(simd, [0x0101; 2]));
    for block in 0..data.len() / BLOCK.saturating_mul(width.max(1)) {
        across!(lane in width, {
            let (from, to) = (block * BLOCK * width + lane, block * STEPS * width + lane);
            let (mut peak, mut residue, mut sum) = (simd.splat(of(SMALLEST_SCALED)), simd.zero(), simd.zero());
            for line in 0..opaque(BLOCK) {
                let numbers = simd.get(data, from + line * width);
                (peak, residue) = (simd.max(simd.abs(numbers), peak), simd.mul_add(numbers, simd.zero(), residue));
            }
            let factor = simd.div(simd.splat(of(127.0)), peak);
            for step in 0..opaque(START) {
                let mut bytes = simd.zero();
                for byte in 0..4 {
                    let level = Q::round(simd, simd.mul(simd.get(data, from + (4 * step + byte) * width), factor));
                    let low = Q::Wide::and(simd, level, Q::Wide::splat(simd, [0xff, 0]));
                    bytes = Q::Wide::xor(simd, bytes, Q::Wide::shift_lanes(simd, low, 8 * byte as i32));
                }
                // No line is written before it has been read.
                simd.set(data, to + step * width, bytes);
                // SAFETY: the caller's promise.
                sum = unsafe { Q::mul_add(simd, ones, bytes, sum) };
            }
            // SAFETY: the caller's promise.
            let (sum, scale) = (unsafe { Q::total(simd, sum) }, simd.mul_add(peak, simd.splat(of(1.0 / 127.0)), residue));
            simd.set(data, to + START * width, Q::round(simd, simd.mul(sum, simd.splat(of(-128.0)))));
            simd.set(data, to + SCALE * width, scale);
            simd.set(data, to + TERM * width, simd.mul(sum, scale));
        });
    }
}

/// A is from [`pack_keys`] for this format, and B from [`pack_queries`].
///
/// # Safety
/// The CPU must have `Q`'s instructions.
#[inline(always)]
pub(crate) unsafe fn multiply<S: Simd, Q: Quads<S>>(
    simd: S,
    gemm: &mut Gemm<'_, S::Real>,
    format: DType,
    ahead: &mut Lookahead<'_>,
) {
    simd.align_stack();
    if gemm.a.strides()[1] != 1 || !gemm.a.shape()[1].is_multiple_of(STEPS) {
        fault();
    }
    let has_minimum = with_block_format!(format, |B| B::LAYOUT.minimum.is_some(), _ => fault());
    let (mut lane, ahead) = (0, &mut ahead.pace());
    loop {
        // SAFETY: the caller's promise, and each arm takes no more vectors than the width has left.
        lane += unsafe {
            match (gemm.width - lane) / S::LANES {
                0 => return ahead.finish(),
                1 => columns::<S, Q, 1>(simd, gemm, lane, has_minimum, ahead),
                _ => columns::<S, Q, 2>(simd, gemm, lane, has_minimum, ahead),
            }
        };
    }
}

/// All rows of `VECTORS` vectors from `lane` on; returns how many lanes that was.
///
/// # Safety
/// As for [`tile`], but for the rows.
#[inline(always)]
unsafe fn columns<S: Simd, Q: Quads<S>, const VECTORS: usize>(
    simd: S,
    gemm: &mut Gemm<'_, S::Real>,
    lane: usize,
    has_minimum: bool,
    ahead: &mut Pace<'_, '_>,
) -> usize {
    let ([rows, depth], mut row) = (gemm.a.shape(), 0);
    while row < rows {
        // SAFETY: the caller's promise, and each arm takes no more rows than A has left.
        let height = unsafe {
            match rows - row {
                6.. => tile::<S, Q, VECTORS, 6>(simd, gemm, [row, lane], has_minimum),
                _ => tile::<S, Q, VECTORS, 1>(simd, gemm, [row, lane], has_minimum),
            }
        };
        row += height;
        // In pairs, as its other product counts.
        ahead.advance(simd, height * VECTORS * S::LANES * (depth / STEPS * BLOCK / 2));
    }
    VECTORS * S::LANES
}

/// One register tile; returns its height.
///
/// # Safety
/// - The CPU must have `Q`'s instructions, and the rows of A must be dense, and whole blocks.
/// - `VECTORS` vectors from `lane` must lie within the width, and `ROWS` rows from `row` within A.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "indices mirror the pseudocode, and unroll into registers")]
unsafe fn tile<S: Simd, Q: Quads<S>, const VECTORS: usize, const ROWS: usize>(
    simd: S,
    gemm: &mut Gemm<'_, S::Real>,
    [row, lane]: [usize; 2],
    has_minimum: bool,
) -> usize {
    let (a, b, mut scores) = (gemm.a, gemm.b, [[simd.zero(); VECTORS]; ROWS]);
    // SAFETY: the caller's promise, and `Gemm::strided` checked that B and C are long enough.
    unsafe {
        macro_rules! key {
            ($r:expr, $step:expr) => {
                simd.splat_factor(*a.origin().offset((row + $r) as isize * a.strides()[0]).add($step))
            };
        }
        macro_rules! queries {
            ($step:expr) => {{
                let (line, mut vectors) =
                    (b.origin().offset(($step) as isize * b.strides()[0]), [simd.zero(); VECTORS]);
                for v in 0..VECTORS {
                    vectors[v] = simd.load(line.add(lane + v * S::LANES));
                }
                vectors
            }};
        }
        let blocks = (0..a.shape()[1] / STEPS).map(|block| block * STEPS);
        for first in blocks.clone() {
            let mut sums = [queries!(first + START); ROWS];
            for step in (0..START).map(|step| first + step) {
                let queries = queries!(step);
                for r in 0..ROWS {
                    let key = key!(r, step);
                    for v in 0..VECTORS {
                        sums[r][v] = Q::mul_add(simd, key, queries[v], sums[r][v]);
                    }
                }
            }
            let scales = queries!(first + SCALE);
            for r in 0..ROWS {
                let scale = key!(r, first + SCALE);
                for v in 0..VECTORS {
                    scores[r][v] =
                        simd.mul_add(simd.mul(Q::total(simd, sums[r][v]), scale), scales[v], scores[r][v]);
                }
            }
        }
        for first in blocks.take(if has_minimum { usize::MAX } else { 0 }) {
            let sums = queries!(first + TERM);
            for r in 0..ROWS {
                for v in 0..VECTORS {
                    scores[r][v] = simd.mul_add(key!(r, first + TERM), sums[v], scores[r][v]);
                }
            }
        }
        let mut largest = [simd.splat(S::Real::HIDDEN); VECTORS];
        finish(simd, gemm, scores, false, [row, lane], &mut largest);
        raise_max(simd, gemm, lane, &largest);
    }
    ROWS
}
