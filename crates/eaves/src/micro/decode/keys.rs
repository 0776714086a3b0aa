//! The loops of `K Q` over a tile.

use std::mem::MaybeUninit;

use super::{DECODE_TILE, PackedQueries, Stream, TOGETHER, in_groups, lanes_from, transposed};
use crate::base::{DType, fault};
use crate::micro::lookahead::{LINE, Lookahead, Pace};
use crate::simd::{MAX_LANES, Multiply, Simd, opaque};

/// The most vectors for each query that wait to be added across: a tile's fours, and one for keys past its end.
const WAITING: usize = DECODE_TILE / TOGETHER + 1;

/// One stored type under one product, as keys.
pub(super) trait Keys<S: Simd> {
    type Multiply: Multiply<S>;
    const DTYPE: DType;
    /// The numbers that a lane multiplies at once.
    const PER_LANE: usize;
    /// The numbers in a step of `K Q`.
    const STEP: usize = Self::PER_LANE * S::LANES;

    /// The keys in a tile of `K Q`.
    fn keys(queries: usize) -> usize;

    /// Adds the products of one step, over the `fresh` lanes if those are given.
    ///
    /// # Safety
    /// - The CPU must have the product's instructions.
    /// - A step must be readable at each of `q`, and at the first [`keys`](Self::keys) of `keys`.
    unsafe fn qk_step<const QUERIES: usize>(
        simd: S,
        sums: &mut [[S::Vector; TOGETHER]; QUERIES],
        q: [*const S::Real; QUERIES],
        keys: [*const u8; TOGETHER],
        fresh: Option<S::Mask>,
    );

    /// Loads one lane of two vectors of transposed keys, whose elements are `step` apart.
    ///
    /// # Safety
    /// Those must be readable.
    unsafe fn across(simd: S, from: *const u8, step: isize) -> [S::Vector; 2];
}

/// `scores[query][key] = q[query] · key`. The rest of the last key's vector is overwritten.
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
    if S::CONVERTS_ON_LOAD && !keys.rows.is_dense() {
        // SAFETY: the caller's promise.
        return unsafe { transposed::qk::<S, O>(simd, keys, q, scores, ahead) };
    }
    let (queries, ahead) = (q.factors.len(), &mut ahead.pace());
    let stride = keys.check::<S>((O::DTYPE, O::STEP), queries, q.data.len(), scores.len()) / O::PER_LANE;
    let (data, factors, scores) = (q.data.as_ptr(), q.factors.as_ptr(), scores.as_mut_ptr());
    // SAFETY: `check` covered the buffers for all queries.
    unsafe {
        in_groups!(queries, first => qk_group(simd, keys, (data.add(first * stride), stride, factors.add(first)), scores.add(first * DECODE_TILE), ahead));
    }
    ahead.finish();
}

/// [`qk`] for `QUERIES` queries; returns how many.
///
/// # Safety
/// - The CPU must have `O`'s instructions, and `keys` must have passed [`Stream::check`].
/// - `q`, `factors` and `scores` must have room for that many queries.
#[inline(always)]
unsafe fn qk_group<S: Simd, O: Keys<S>, const QUERIES: usize>(
    simd: S,
    keys: &Stream<'_, S::Real>,
    (q, stride, factors): (*const S::Real, usize, *const S::Real),
    scores: *mut S::Real,
    ahead: &mut Pace<'_, '_>,
) -> usize {
    let (starts, width, together) = (keys.rows.starts(), keys.rows.numbers(), O::keys(QUERIES));
    let (last, used) = (starts.len() - 1, starts.len().next_multiple_of(S::LANES));
    // Four sums are half added across at once, beside the next products: those of four keys, or else of four queries.
    // Fewer wait as they are.
    let (by_key, by_query) = (together == TOGETHER, together < TOGETHER && QUERIES == TOGETHER);
    let (folded, span) = match together {
        _ if by_key || by_query => (TOGETHER, DECODE_TILE),
        3 => (1, 3 * S::LANES),
        _ => (1, S::LANES),
    };
    if span / folded >= WAITING {
        fault();
    }
    let mut waiting = MaybeUninit::<[[S::Vector; WAITING]; QUERIES]>::uninit();
    let waiting = waiting.as_mut_ptr().cast::<S::Vector>();
    let whole_steps = q.wrapping_add((width - width % O::STEP) / O::PER_LANE);
    // An iteration of the loop takes up to a line of each key.
    let unroll = (LINE / (O::STEP * O::DTYPE.size())).clamp(1, S::UNROLL);
    let whole_iterations = q.wrapping_add((width - width % (unroll * O::STEP)) / O::PER_LANE);
    let always_prefetches = S::UNROLL > 1;
    if always_prefetches {
        ahead.begin_steady_loop(
            (QUERIES * together * width).div_ceil(width.div_ceil(unroll * O::STEP).max(1)),
        );
    }
    let [once, thrice] = [1, 3].map(|rows| opaque(rows * stride * size_of::<S::Real>()));
    let advance = (O::STEP * O::DTYPE.size()) as isize;
    let mut first = 0;
    // SAFETY: `check` covered the buffers, and that there are rows, of no step or at least one. Each sum that is added
    // across was written before, because the tiles cover all of `first..end`.
    unsafe {
        while first < used {
            let (end, mut key) = (used.min(first + span), first);
            while key < end {
                let (mut sums, mut rows) = ([[simd.zero(); TOGETHER]; QUERIES], [std::ptr::null(); TOGETHER]);
                if key + together <= starts.len() {
                    rows[..together].copy_from_slice(starts.get_unchecked(key..key + together));
                } else {
                    for k in 0..together {
                        rows[k] = *starts.get_unchecked(last.min(key + k));
                    }
                }
                macro_rules! step {
                    ($q:expr, $at:expr, $fresh:expr) => {{
                        let (mut queries, mut keys) = ([$q; QUERIES], rows);
                        for r in 1..QUERIES {
                            queries[r] = queries[0].byte_add(if r == 3 { thrice } else { r * once });
                        }
                        for k in 0..together {
                            keys[k] = rows[k].offset($at);
                        }
                        O::qk_step(simd, &mut sums, queries, keys, $fresh);
                    }};
                }
                // Hiding what moves keeps the compiler from deriving more pointers than there are registers.
                let (mut query, mut at) = (q, 0);
                macro_rules! steps {
                    ($count:expr) => {{
                        for step in 0..$count {
                            step!(query.add(step * S::LANES), at + step as isize * advance, None);
                        }
                        query = query.add($count * S::LANES).map_addr(opaque);
                        at = opaque((at + $count as isize * advance) as usize) as isize;
                    }};
                }
                if key <= last {
                    while always_prefetches && query != whole_iterations {
                        steps!(unroll);
                        ahead.prefetch_steadily(simd);
                    }
                    while query != whole_steps {
                        steps!(1);
                        if !always_prefetches && QUERIES > 1 {
                            ahead.advance(simd, QUERIES * together * O::STEP);
                        }
                    }
                    if !width.is_multiple_of(O::STEP) {
                        let column = width - O::STEP;
                        let fresh = lanes_from(simd, ((O::STEP - width % O::STEP) / O::PER_LANE) as isize);
                        step!(q.add(column / O::PER_LANE), (column * O::DTYPE.size()) as isize, Some(fresh));
                    }
                }
                for k in 0..if by_query { together } else { 0 } {
                    waiting.add(key + k).write(simd.sum_fours(std::array::from_fn(|r| sums[r % QUERIES][k])));
                }
                for r in 0..if by_query { 0 } else { QUERIES } {
                    let to = waiting.add(r * WAITING + (key - first) / folded);
                    if by_key {
                        to.write(simd.sum_fours(sums[r]));
                    } else {
                        for k in 0..together {
                            to.add(k).write(sums[r][k]);
                        }
                    }
                }
                key += together;
                if !always_prefetches {
                    // A single query has so little to do that it prefetches only here.
                    let left = if QUERIES > 1 { width % O::STEP } else { width };
                    ahead.advance(simd, QUERIES * together * left);
                } else if query != whole_iterations || !width.is_multiple_of(O::STEP) {
                    ahead.prefetch_steadily(simd);
                }
            }
            if by_query {
                add_across_by_query(simd, (waiting, used), (factors, keys.factor), scores);
                break;
            }
            for r in 0..opaque(QUERIES) {
                let (factor, mut key) = (simd.splat(*factors.add(r) * keys.factor), first);
                while key < end {
                    let from = waiting.add(r * WAITING + (key - first) / folded);
                    let mut fours = [simd.zero(); MAX_LANES / 4];
                    for four in 0..S::LANES / 4 {
                        fours[four] = match folded {
                            TOGETHER => *from.add(four),
                            _ => simd.sum_fours(*from.add(4 * four).cast()),
                        };
                    }
                    let dots = simd.sum_rest(fours);
                    simd.store(scores.add(r * DECODE_TILE + key), simd.mul(dots, factor));
                    key += S::LANES;
                }
            }
            first = end;
        }
    }
    if always_prefetches {
        ahead.end_steady_loop();
    }
    QUERIES
}

/// Finishes four queries' scores from one vector for each key, whose lanes are those queries' partial sums in turn.
///
/// # Safety
/// - `waiting` must have `keys` vectors, which are a multiple of the lanes. They are overwritten.
/// - `factors` and `scores` must have room for four queries.
#[inline(always)]
unsafe fn add_across_by_query<S: Simd>(
    simd: S,
    (waiting, keys): (*mut S::Vector, usize),
    (factors, common): (*const S::Real, S::Real),
    scores: *mut S::Real,
) {
    let firsts = (0..keys / S::LANES).map(|vector| vector * S::LANES);
    // SAFETY: the caller's promise. Each total replaces a vector that has been read.
    unsafe {
        for from in firsts.clone().map(|key| waiting.add(key)) {
            for total in 0..TOGETHER {
                let mut fours = [simd.zero(); MAX_LANES / 4];
                for part in 0..S::LANES / 4 {
                    fours[part] = *from.add(total * S::LANES / 4 + part);
                }
                from.add(total).write(simd.sum_rest(fours));
            }
        }
        let mut factor = [simd.zero(); TOGETHER];
        for r in 0..TOGETHER {
            factor[r] = simd.splat(*factors.add(r) * common);
        }
        for key in firsts {
            let dots = simd.columns(|lane| waiting.add(key).cast::<S::Real>().add(TOGETHER * lane));
            for r in 0..TOGETHER {
                simd.store(scores.add(r * DECODE_TILE + key), simd.mul(dots[r], factor[r]));
            }
        }
    }
}
