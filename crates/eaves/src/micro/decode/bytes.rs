//! Decode's products on blocks, on Arm: their levels as bytes, against 16-bit queries and weights.
//!
//! Each block is unpacked once for all queries, so these loops serve a whole strip of a prompt too.
//!
//! ```text
//! K Q:   for each 8 keys, and block:  unpack into registers
//!            for each query:          scores += scale * (query · levels)
//! V' P:  for each block:              unpack and transpose the whole tile
//!            for each query:          quantise weights * scales, and multiply
//! ```

use std::hint::black_box;
use std::marker::PhantomData;
use std::mem::MaybeUninit;

use super::scales::{BlockSums, add_minimums, checked, gather_halves, load_finite, minimum_of};
use super::{DECODE_TILE, PackedQueries, Stream, Weighing};
use crate::base::block::{BLOCK, BlockFormat, FIFTH_BIT, with_block_format};
use crate::base::{DType, fault};
use crate::micro::lookahead::Lookahead;
use crate::micro::pairs::{INT16_LIMIT, SMALLEST_SCALED};
use crate::simd::neon::bytes::{Bytes, Step};
use crate::simd::neon::{Neon, Vector};
use crate::simd::{Simd, opaque};

const LANES: usize = Neon::LANES;
/// The depth of a [`Step`].
const DEPTH: usize = 8;
const BLOCK_STEPS: usize = BLOCK / DEPTH;
const TILE_STEPS: usize = DECODE_TILE / DEPTH;
/// The vectors of keys in a register tile of `K Q`, and of columns in one of `V' P`.
const KEY_VECTORS: usize = 2;
const COLUMN_VECTORS: usize = 4;

/// A block's levels.
///
/// # Safety
/// It must be readable.
#[inline(always)]
unsafe fn levels<B: BlockFormat>(simd: Neon, block: *const u8) -> [Vector; 2] {
    // SAFETY: the caller's promise, and each field of a layout lies within its block.
    unsafe {
        let codes = block.add(B::LAYOUT.codes).cast::<f32>();
        let Some(levels) = &B::LAYOUT.nibbles else { return [simd.load(codes), simd.load(codes.add(LANES))] };
        let [low, high] = simd.nibbles(simd.load(codes), levels);
        let Some(at) = B::LAYOUT.fifth_bits else { return [low, high] };
        let bits = u32::from_le_bytes(*block.add(at).cast());
        [simd.add_to_bytes_where(low, bits, 0, FIFTH_BIT), simd.add_to_bytes_where(high, bits, 16, FIFTH_BIT)]
    }
}

/// The first 16 levels of the blocks `at` bytes into four rows, and the other 16.
///
/// # Safety
/// Those must be readable, and of this format.
#[inline(always)]
unsafe fn four_blocks<B: BlockFormat>(simd: Neon, rows: &[*const u8], at: isize) -> [[Vector; 4]; 2] {
    let mut halves = [[simd.zero(); 4]; 2];
    for row in 0..4 {
        // SAFETY: the caller's promise.
        [halves[0][row], halves[1][row]] = unsafe { levels::<B>(simd, rows[row].offset(at)) };
    }
    halves
}

/// Eight rows from `first` on. The last row, of which there must be one, stands in for those that are missing.
#[inline(always)]
fn eight_rows(starts: &[*const u8], first: usize) -> [*const u8; 8] {
    if let Some(rows) = starts.get(first..).and_then(<[_]>::first_chunk) {
        return *rows;
    }
    let Some(&last) = starts.last() else { fault() };
    std::array::from_fn(|row| starts.get(first + row).copied().unwrap_or(last))
}

/// See [`super::qk`].
///
/// # Safety
/// The CPU must have `P`'s instruction.
#[inline(always)]
pub(crate) unsafe fn qk<P: Bytes>(
    simd: Neon,
    keys: &Stream<'_, f32>,
    q: &PackedQueries<'_, f32>,
    scores: &mut [f32],
    ahead: &mut Lookahead<'_>,
) {
    const SPAN: usize = KEY_VECTORS * LANES;
    let (dtype, queries, ahead) = (keys.rows.dtype(), q.factors.len(), &mut ahead.pace());
    let stride = keys.check::<Neon>((checked(dtype), BLOCK), queries, q.data.len(), scores.len()) / 2;
    // As a constant it would be written back by the store, which the next query's load then waits for.
    let row_stride = opaque(DECODE_TILE);
    let (spans, scores) = (keys.rows.starts().len().div_ceil(SPAN), scores.as_mut_ptr());
    // SAFETY: `check` covered the buffers, whose rows of scores are whole spans. The sums stay within 32 bits: a block
    // has 2^5 levels of 8 bits.
    unsafe {
        for key in (0..spans).map(|span| span * SPAN) {
            let rows = eight_rows(keys.rows.starts(), key);
            for index in 0..keys.rows.width() {
                let at = index as isize * keys.rows.step();
                let mut steps = [[[simd.zero(); 2]; BLOCK_STEPS]; KEY_VECTORS];
                let mut scales = [simd.zero(); KEY_VECTORS];
                for v in 0..KEY_VECTORS {
                    let (rows, mut halves) = (&rows[v * LANES..], [0_u16; LANES]);
                    for row in 0..LANES {
                        halves[row] = rows[row].offset(at).cast::<u16>().read_unaligned();
                    }
                    scales[v] = simd.load_as(DType::F16, halves.as_ptr().cast());
                }
                with_block_format!(dtype, |B| for v in 0..KEY_VECTORS {
                    let [first, second] = four_blocks::<B>(simd, &rows[v * LANES..], at);
                    let ([a, b], [c, d]) = (P::along(simd, first), P::along(simd, second));
                    steps[v] = [a, b, c, d];
                }, _ => fault());
                let (mut query, mut to) = (q.data.as_ptr().add(index * BLOCK / 2), scores.add(key));
                macro_rules! for_queries {
                    (|$score:ident| $before:expr) => {
                        for _ in 0..queries {
                            let mut sums = [[simd.zero(); 2]; KEY_VECTORS];
                            for step in 0..BLOCK_STEPS {
                                let integers = simd.load(query.add(step * LANES));
                                for v in 0..KEY_VECTORS {
                                    sums[v] = P::step(integers, steps[v][step], sums[v]);
                                }
                            }
                            for v in 0..KEY_VECTORS {
                                let $score = to.add(v * LANES);
                                simd.store($score, simd.mul_add(P::join(simd, sums[v]), scales[v], $before));
                            }
                            (query, to) = (query.wrapping_add(stride), to.wrapping_add(row_stride));
                        }
                    };
                }
                if index == 0 {
                    for_queries!(|score| simd.zero())
                } else {
                    for_queries!(|score| simd.load(score))
                }
            }
            ahead.advance(simd, queries * SPAN * 2 * stride);
        }
        for (r, &factor) in q.factors.iter().enumerate() {
            let (row, factor) = (scores.add(r * DECODE_TILE), simd.splat(factor * keys.factor));
            for first in (0..spans).map(|span| row.add(span * SPAN)) {
                for v in 0..KEY_VECTORS {
                    let sums = if stride == 0 { simd.zero() } else { simd.load(first.add(v * LANES)) };
                    simd.store(first.add(v * LANES), simd.mul(sums, factor));
                }
            }
        }
        if let Some(field) = minimum_of(dtype) {
            add_minimums::<Neon, Split<P>>(simd, (keys, field), (q, stride), scores);
        }
    }
    ahead.finish();
}

/// Queries as `P` packs them.
struct Split<P>(PhantomData<P>);

impl<P: Bytes> BlockSums<Neon> for Split<P> {
    #[inline(always)]
    unsafe fn sum_of_block(simd: Neon, integers: *const f32) -> f32 {
        let (ones, mut sums) = (simd.splat(f32::from_ne_bytes([1; 4])), [simd.zero(); 2]);
        for step in 0..BLOCK_STEPS {
            // SAFETY: the caller's promise.
            sums = unsafe { P::step(simd.load(integers.add(step * LANES)), [ones; 2], sums) };
        }
        simd.to_array(P::join(simd, sums))[0]
    }
}

/// The scales or the minimums of a tile's blocks, with zeros for those that are not finite or past its end.
struct Field {
    numbers: [[Vector; 2]; TILE_STEPS],
    /// The stream's factor, or NaN if one of them is not finite and that counts.
    factor: f32,
}

impl Field {
    /// # Safety
    /// An f16 must be readable `at` bytes into each row, of which there may be at most [`DECODE_TILE`].
    #[inline(always)]
    unsafe fn gather(simd: Neon, values: &Stream<'_, f32>, at: isize, to: &mut MaybeUninit<Self>) {
        let (mut halves, mut residue, to) = ([0_u16; DECODE_TILE], simd.zero(), to.as_mut_ptr());
        // SAFETY: the caller's promise.
        unsafe {
            gather_halves(values.rows.starts(), at, &mut halves);
            for vector in 0..2 * TILE_STEPS {
                let numbers = load_finite(simd, halves.as_ptr().add(vector * LANES), &mut residue);
                (&raw mut (*to).numbers).cast::<Vector>().add(vector).write(numbers);
            }
            (*to).factor = values.factor + if values.finite_only { 0.0 } else { simd.sum(residue) };
        }
    }
}

/// One block of each value of a tile.
struct Column<'c> {
    /// For each eight keys, a step for each vector of the block's numbers. Only the first `steps` are filled.
    levels: *const [Step; BLOCK / LANES],
    steps: usize,
    scales: &'c Field,
    minimums: Option<&'c Field>,
}

/// See [`Weighing`].
///
/// # Safety
/// The CPU must have `P`'s instruction.
#[inline(always)]
pub(crate) unsafe fn pv<P: Bytes>(
    simd: Neon,
    values: &Stream<'_, f32>,
    Weighing { weights, queries, out }: &mut Weighing<'_, f32>,
    ahead: &mut Lookahead<'_>,
) {
    let (dtype, starts, ahead) = (values.rows.dtype(), values.rows.starts(), &mut ahead.pace());
    let stride = values.check::<Neon>((checked(dtype), BLOCK), *queries, out.len(), weights.len());
    let mut levels = MaybeUninit::<[[Step; BLOCK / LANES]; TILE_STEPS]>::uninit();
    let (levels, steps) = (levels.as_mut_ptr().cast::<[Step; BLOCK / LANES]>(), starts.len().div_ceil(DEPTH));
    let [mut scales, mut minimums] = [const { MaybeUninit::uninit() }; 2];
    // SAFETY: `check` covered the buffers, and that there are no more keys than a tile has. A field is gathered before its use.
    unsafe {
        for index in 0..values.rows.width() {
            let at = index as isize * values.rows.step();
            with_block_format!(dtype, |B| for step in 0..steps {
                let rows = eight_rows(starts, step * DEPTH);
                let (first, second) = (four_blocks::<B>(simd, &rows, at), four_blocks::<B>(simd, &rows[4..], at));
                for half in 0..2 {
                    let (first, second) = (simd.byte_columns(first[half]), simd.byte_columns(second[half]));
                    for v in 0..4 {
                        levels.add(step).cast::<Step>().add(4 * half + v).write(P::of_lanes(simd, first[v], second[v]));
                    }
                }
            }, _ => fault());
            Field::gather(simd, values, at, &mut scales);
            let mut column = Column { levels, steps, scales: scales.assume_init_ref(), minimums: None };
            if let Some(field) = minimum_of(dtype) {
                Field::gather(simd, values, at + field as isize, &mut minimums);
                column.minimums = Some(minimums.assume_init_ref());
            }
            let mut first = 0;
            while first < *queries {
                let from = weights.as_ptr().add(first * DECODE_TILE);
                let to = (out.as_mut_ptr().add(first * stride + index * BLOCK), stride);
                let taken = match *queries - first {
                    1 => weigh::<P, 1>(simd, &column, from, to),
                    2 | 4 => weigh::<P, 2>(simd, &column, from, to),
                    _ => weigh::<P, 3>(simd, &column, from, to),
                };
                first += taken;
                ahead.advance(simd, taken * starts.len() * BLOCK);
            }
        }
    }
    ahead.finish();
}

/// Sums one block of `QUERIES` queries' outputs; returns how many.
///
/// # Safety
/// - The CPU must have `P`'s instruction, and the column may have at most [`TILE_STEPS`].
/// - For each query, `weights` must have a tile and `out` a block.
#[inline(always)]
unsafe fn weigh<P: Bytes, const QUERIES: usize>(
    simd: Neon,
    column: &Column<'_>,
    weights: *const f32,
    (out, stride): (*mut f32, usize),
) -> usize {
    let mut integers = MaybeUninit::<[[Vector; QUERIES]; TILE_STEPS]>::uninit();
    let integers = integers.as_mut_ptr().cast::<[Vector; QUERIES]>();
    // SAFETY: the caller's promise. The sums stay within 32 bits: a tile has 2^7 keys, with levels of 8 bits.
    unsafe {
        let weights = |r: usize, step: usize, half: usize| {
            simd.load(weights.add(r * DECODE_TILE + step * DEPTH + half * LANES))
        };
        let mut peaks = [[simd.splat(SMALLEST_SCALED as f32); 2]; QUERIES];
        for (step, scales) in column.scales.numbers.iter().take(column.steps).enumerate() {
            for half in 0..2 {
                let size = simd.abs(scales[half]);
                for r in 0..QUERIES {
                    peaks[r][half] = simd.max(simd.mul(weights(r, step, half), size), peaks[r][half]);
                }
            }
        }
        // Adding this zero changes no bit.
        let (mut inverses, mut sizes, mut terms) = ([simd.zero(); QUERIES], [0.0; QUERIES], [-0.0; QUERIES]);
        for r in 0..QUERIES {
            let peak = simd.largest(simd.max(peaks[r][0], peaks[r][1]));
            inverses[r] = simd.splat(INT16_LIMIT as f32 / peak);
            sizes[r] = peak * (1.0 / INT16_LIMIT) as f32 * column.scales.factor;
        }
        if let Some(minimums) = column.minimums {
            let mut sums = [[simd.zero(); 2]; QUERIES];
            for (step, minimums) in minimums.numbers.iter().take(column.steps).enumerate() {
                for r in 0..QUERIES {
                    for half in 0..2 {
                        sums[r][half] = simd.mul_add(weights(r, step, half), minimums[half], sums[r][half]);
                    }
                }
            }
            for r in 0..QUERIES {
                terms[r] = simd.sum(simd.add(sums[r][0], sums[r][1])) * minimums.factor;
            }
        }
        for (step, &[first, second]) in column.scales.numbers.iter().take(column.steps).enumerate() {
            for r in 0..QUERIES {
                let scaled = [simd.mul(weights(r, step, 0), first), simd.mul(weights(r, step, 1), second)];
                integers.add(step).cast::<Vector>().add(r).write(simd.split(scaled, inverses[r]));
            }
        }

        // In memory, since the sums need the registers.
        let (sizes, terms) = black_box((&sizes, &terms));
        for first in (0..opaque(BLOCK / LANES / COLUMN_VECTORS)).map(|part| part * COLUMN_VECTORS) {
            let mut sums = [[[simd.zero(); 2]; COLUMN_VECTORS]; QUERIES];
            for step in 0..column.steps {
                let (levels, mut own) =
                    (column.levels.add(step).cast::<Vector>().add(2 * first), [simd.zero(); QUERIES]);
                for r in 0..QUERIES {
                    own[r] = simd.load_alone(integers.add(step).cast::<Vector>().add(r));
                }
                for v in 0..COLUMN_VECTORS {
                    let levels = [simd.load_alone(levels.add(2 * v)), simd.load_alone(levels.add(2 * v + 1))];
                    for r in 0..QUERIES {
                        sums[r][v] = P::step(own[r], levels, sums[r][v]);
                    }
                }
            }
            for r in 0..QUERIES {
                for v in 0..COLUMN_VECTORS {
                    let sum =
                        simd.mul_add(P::join(simd, sums[r][v]), simd.splat(sizes[r]), simd.splat(terms[r]));
                    simd.store(out.add(r * stride + (first + v) * LANES), sum);
                }
            }
        }
    }
    QUERIES
}
