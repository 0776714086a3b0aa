//! `K Q` for transposed keys, whose vectors hold one element of many keys.
//!
//! The scores have the bits of [`keys`](super::keys), which backward relies on: what each lane sums there is summed by
//! itself here, and those sums are added in the same order.

use std::mem::MaybeUninit;

use super::{DECODE_TILE, Keys, PackedQueries, Stream, TOGETHER};
use crate::base::fault;
use crate::micro::lookahead::{LINE, Lookahead};
use crate::simd::{MAX_LANES, Multiply, Simd, opaque};

/// The vectors of keys in a register tile, and so the fewest keys that this takes.
pub(crate) const TRANSPOSED_VECTORS: usize = 4;
/// Each element is a stream of its own, and they are too many for the CPU's prefetcher.
const KEYS_AHEAD: usize = 128;

/// The sums of a register tile, for each query.
type Tile<S> = [[<S as Simd>::Vector; TRANSPOSED_VECTORS]; TOGETHER];

/// The tiles that wait to be added: one for each four lanes that are done, and those of the four at hand.
const WAITING: usize = MAX_LANES / 4 - 1 + 4;

/// See [`super::qk`]. The scores past the last key stay as they are.
///
/// # Safety
/// The CPU must have `O`'s instructions.
#[inline(always)]
pub(super) unsafe fn qk<S: Simd, O: Keys<S>>(
    simd: S,
    keys: &Stream<'_, S::Real>,
    q: &PackedQueries<'_, S::Real>,
    scores: &mut [S::Real],
    ahead: &mut Lookahead<'_>,
) {
    let (rows, queries, span) = (keys.rows, q.factors.len(), TRANSPOSED_VECTORS * S::LANES);
    let (count, depth) = (rows.starts().len(), rows.width() / O::PER_LANE);
    let stride = rows.width().next_multiple_of(S::LANES) / O::PER_LANE;
    let suits = rows.dtype() == O::DTYPE
        && rows.side_by_side(0) == count
        && (span..=DECODE_TILE).contains(&count)
        && depth >= S::LANES
        && queries * stride <= q.data.len()
        && queries * DECODE_TILE <= scores.len();
    if !suits {
        fault();
    }
    let (mut waiting, ahead) = (MaybeUninit::<[Tile<S>; WAITING]>::uninit(), &mut ahead.pace());
    let (waiting, mut next) = (waiting.as_mut_ptr().cast::<Tile<S>>(), 0);
    while next < count {
        // The last tile may overlap the one before.
        let (key, mut first) = (next.min(count - span), 0);
        while first < queries {
            let most = (S::ACCUMULATORS / TRANSPOSED_VECTORS).min(TOGETHER);
            let group = if queries - first >= most { most } else { (queries - first).min(2) };
            // SAFETY: the checks above cover these keys, queries and scores. Each sum that is read was just written.
            unsafe {
                let (from, query) =
                    ((*rows.starts().get_unchecked(key), rows.step()), q.data.as_ptr().add(first * stride));
                for lane in 0..opaque(S::LANES) {
                    let to = waiting.add(lane / 4 + lane % 4);
                    match group {
                        1 => sum_lane::<S, O, 1>(simd, from, (query, stride), [lane, depth], to),
                        2 => sum_lane::<S, O, 2>(simd, from, (query, stride), [lane, depth], to),
                        _ if most == 3 => sum_lane::<S, O, 3>(simd, from, (query, stride), [lane, depth], to),
                        _ => sum_lane::<S, O, 4>(simd, from, (query, stride), [lane, depth], to),
                    }
                    ahead.advance(simd, group * span * rows.width() / S::LANES);
                    if lane % 4 == 3 {
                        add_four_lanes(simd, waiting.add(lane / 4), group * TRANSPOSED_VECTORS);
                    }
                }
                for index in 0..group * TRANSPOSED_VECTORS {
                    let (r, v) = (first + index / TRANSPOSED_VECTORS, index % TRANSPOSED_VECTORS);
                    let dots = add_fours(simd, waiting.cast::<S::Vector>().add(index).cast());
                    let factor = simd.splat(*q.factors.get_unchecked(r) * keys.factor);
                    simd.store(
                        scores.as_mut_ptr().add(r * DECODE_TILE + key + v * S::LANES),
                        simd.mul(dots, factor),
                    );
                }
            }
            first += group;
        }
        next += span;
    }
    ahead.finish();
}

/// Sums the products of the elements that one lane has in a dense row.
///
/// # Safety
/// - The CPU must have `O`'s instructions.
/// - A tile of keys must be readable at `from`, and `depth` lanes of each query, which are at least a vector.
/// - `to` must be writable.
#[inline(always)]
unsafe fn sum_lane<S: Simd, O: Keys<S>, const QUERIES: usize>(
    simd: S,
    (from, step): (*const u8, isize),
    (q, stride): (*const S::Real, usize),
    [lane, depth]: [usize; 2],
    to: *mut Tile<S>,
) {
    let (mut sums, bytes) = ([[simd.zero(); TRANSPOSED_VECTORS]; QUERIES], S::LANES * O::DTYPE.size());
    // A last vector overlaps the one before, and only its fresh lanes count.
    let (whole, mut element) = (depth - depth % S::LANES, lane);
    // SAFETY: the caller's promise, and each element is below `depth`.
    unsafe {
        loop {
            let (from, mut keys) =
                (from.offset((element * O::PER_LANE) as isize * step), [simd.zero(); TRANSPOSED_VECTORS]);
            for half in 0..O::PER_LANE as isize {
                for line in 0..(TRANSPOSED_VECTORS * bytes).div_ceil(LINE) {
                    simd.prefetch(
                        from.wrapping_offset(half * step)
                            .wrapping_add(KEYS_AHEAD * O::DTYPE.size() + line * LINE),
                    );
                }
            }
            for v in [0, 2] {
                [keys[v], keys[v + 1]] = O::across(simd, from.add(v * bytes), step);
            }
            for r in 0..QUERIES {
                let query = simd.splat_factor(*q.add(r * stride + element));
                for v in 0..TRANSPOSED_VECTORS {
                    sums[r][v] = O::Multiply::accumulate(simd, query, keys[v], sums[r][v]);
                }
            }
            if element + S::LANES < whole {
                element += S::LANES;
            } else if element < whole && depth - S::LANES + lane >= whole {
                element = depth - S::LANES + lane;
            } else {
                break;
            }
        }
        to.cast::<[[S::Vector; TRANSPOSED_VECTORS]; QUERIES]>().write(sums);
    }
}

/// Adds four tiles into the first, as [`Simd::sum_fours`] adds lanes.
///
/// # Safety
/// This many vectors of each must be initialised.
#[inline(always)]
unsafe fn add_four_lanes<S: Simd>(simd: S, tiles: *mut Tile<S>, vectors: usize) {
    for vector in 0..vectors {
        let mut lanes = [simd.zero(); 4];
        // SAFETY: the caller's promise.
        unsafe {
            for index in 0..4 {
                lanes[index] = tiles.add(S::FOURS[index]).cast::<S::Vector>().add(vector).read();
            }
            let sum = simd.add(simd.add(lanes[0], lanes[1]), simd.add(lanes[2], lanes[3]));
            tiles.cast::<S::Vector>().add(vector).write(sum);
        }
    }
}

/// Adds the first vector of `LANES / 4` tiles, as [`Simd::sum_rest`] adds lanes.
///
/// # Safety
/// Those vectors must be initialised.
#[inline(always)]
unsafe fn add_fours<S: Simd>(simd: S, tiles: *const Tile<S>) -> S::Vector {
    let mut fours = [simd.zero(); MAX_LANES / 4];
    for four in 0..S::LANES / 4 {
        // SAFETY: the caller's promise.
        fours[four] = unsafe { tiles.add(four).cast::<S::Vector>().read() };
    }
    match S::LANES / 4 {
        1 => fours[0],
        2 => simd.add(fours[0], fours[1]),
        _ => simd.add(simd.add(fours[0], fours[1]), simd.add(fours[2], fours[3])),
    }
}
