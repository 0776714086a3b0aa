//! Masks that leave each query a few scattered keys: DeepSeek-V3.2's, or those of many sequences in one cache.
//!
//! eaves lists only the keys that a few queries see between them. A prompt's queries each see others, so here each becomes
//! an item of its own, with its visible keys as pages of one token.

use eaves::{Executor, Result, View, f16};

use super::Attention;
use super::run::{PART_NUMBERS, Pages, Part, TASK_NUMBERS, cut, share_out};
use crate::operation::Array;

/// The keys that eaves multiplies or skips together.
const TILE: usize = 128;
/// About as many queries go through a tile together, so each pays for the keys that any of them sees.
const NEIGHBOURS: usize = 8;
/// The most places among an item's queries at which such neighbours are looked at.
const PLACES: usize = 4;
/// The keys that are tested at once while a list is made.
const RUN: usize = 16;
// What it costs to fetch a key, and to multiply one row with a listed key, in products of one row with one key of a tile.
// They are fitted to benchmarks/ggml_operations.c.
const FETCH: f32 = 4.0;
const LISTED_FETCH: f32 = 5.5;
const LISTED_PRODUCT: f32 = 1.15;

/// For each query of a part, in rows as long as the mask's.
#[derive(Default)]
pub struct Lists {
    pages: Vec<i32>,
    bias: Vec<f32>,
    lengths: Vec<i64>,
}

pub struct Gathering<'a> {
    attention: &'a Attention,
    mask: Array,
    /// How many heads have the same lists.
    heads: usize,
}

fn is_visible(term: &f16) -> bool {
    term.to_bits() != f16::NEG_INFINITY.to_bits()
}

/// Of at most a tile. A narrow sum vectorises well.
fn count_visible(terms: &[f16]) -> usize {
    terms.iter().map(|term| u16::from(is_visible(term))).sum::<u16>().into()
}

/// How many keys these rows see in all, and how many each is multiplied with when they go through tiles together.
fn visible_and_tiled(rows: &[&[f16]]) -> [usize; 2] {
    let (mut visible, mut tiled, mut ends) = (0, 0, None);
    for tile in cut(rows[0].len(), TILE) {
        let count: usize = rows.iter().map(|row| count_visible(&row[tile.clone()])).sum();
        if count > 0 {
            (visible, tiled) = (visible + count, tiled + tile.len());
            ends = Some((ends.map_or(tile.start, |(start, _)| start), tile.end));
        }
    }
    // Nothing is computed before the first visible key or after the last.
    let is_hidden = |&key: &usize| !rows.iter().any(|row| is_visible(&row[key]));
    let span = ends.map_or(0..0, |(start, end)| start..end);
    [visible, tiled - span.clone().take_while(is_hidden).count() - span.rev().take_while(is_hidden).count()]
}

impl<'a> Gathering<'a> {
    /// It judges by a few of each item's queries.
    ///
    /// # Safety
    /// ggml must be computing this node.
    pub unsafe fn if_cheaper(attention: &'a Attention) -> Option<Self> {
        let mask = attention.mask.filter(|_| i32::try_from(attention.keys()).is_ok())?;
        let ([items, mask_heads, queries, _], group) =
            (mask.shape, (attention.heads() / attention.k.shape[1]) as f32);
        let is_shared = mask_heads == 1 && attention.max_bias.is_none();
        let count = queries.min(NEIGHBOURS);
        // Of a key in a tile, and of a listed key. All queries share a tile's fetch, and only a group a listed key's.
        let tiled_cost = count as f32 * (group + FETCH / queries as f32);
        let listed_cost = group * LISTED_PRODUCT + LISTED_FETCH * if is_shared { 1.0 } else { group };
        let mut gain = 0.0;
        for item in 0..items {
            for last in (count - 1..queries).rev().step_by(count.max(queries.div_ceil(PLACES))) {
                // SAFETY: the caller's promise.
                let row = |back| unsafe { mask.row([item, 0, last - back % count]) };
                let [visible, tiled] =
                    visible_and_tiled(&std::array::from_fn::<_, NEIGHBOURS, _>(row)[..count]);
                gain += tiled as f32 * tiled_cost - visible as f32 * listed_cost;
            }
        }
        (gain > 0.0).then(|| Self { attention, mask, heads: if is_shared { attention.heads() } else { 1 } })
    }

    /// Gives `attend` each part, with the bias and the pages of its queries.
    ///
    /// # Safety
    /// ggml must be computing this node.
    pub unsafe fn for_each_part(
        &self,
        threads: &dyn Executor,
        lists: &mut Lists,
        attend: impl Fn(&Part, &View<'_>, &Pages<'_>) -> Result<()>,
    ) -> Result<()> {
        let ([items, heads, queries, _], keys) = (self.attention.q.shape, self.attention.keys());
        for items in cut(items, 1) {
            for heads in cut(heads, self.heads) {
                for queries in cut(queries, (PART_NUMBERS / keys).max(1)) {
                    let part = Part { items: items.clone(), heads: heads.clone(), queries };
                    // SAFETY: the caller's promise.
                    unsafe { self.fill(&part, threads, lists) };
                    let (count, stride) = (part.queries.len(), keys as isize);
                    let longest = lists.lengths.iter().fold(1, |most, &length| most.max(length as usize));
                    let table = View::strided(&lists.pages, 0, &[count, longest], &[stride, 1])?;
                    let bias = View::strided(&lists.bias, 0, &[count, 1, 1, longest], &[stride, 0, 0, 1])?;
                    attend(&part, &bias, &Pages { table, lengths: &lists.lengths })?;
                }
            }
        }
        Ok(())
    }

    /// # Safety
    /// ggml must be computing this node.
    unsafe fn fill(&self, part: &Part, threads: &dyn Executor, Lists { pages, bias, lengths }: &mut Lists) {
        let ([mask_items, mask_heads, _, keys], item, head) =
            (self.mask.shape, part.items.start, part.heads.start);
        // SAFETY: the caller's promise.
        let (rows, key_rows): (Vec<&[f16]>, Option<&[i32]>) = unsafe {
            let row = |query| self.mask.row([item % mask_items, head % mask_heads, query]);
            (
                part.queries.clone().map(row).collect(),
                self.attention.key_rows.map(|rows| rows.row([0, 0, item])),
            )
        };
        let (numbers, slope) = (rows.len() * keys, self.attention.slope(head));
        pages.resize(pages.len().max(numbers), 0);
        bias.resize(bias.len().max(numbers), 0.0);
        lengths.resize(rows.len(), 0);

        let per_task = TASK_NUMBERS.div_ceil(keys);
        let lists = pages.chunks_mut(per_task * keys).zip(bias.chunks_mut(per_task * keys));
        let tasks = rows.chunks(per_task).zip(lengths.chunks_mut(per_task)).zip(lists);
        share_out(threads, tasks, |((rows, lengths), (pages, bias))| {
            for (index, (row, length)) in rows.iter().zip(lengths).enumerate() {
                let (pages, bias) = (&mut pages[index * keys..][..keys], &mut bias[index * keys..][..keys]);
                let mut count = list_visible(row, pages);
                if let Some(key_rows) = key_rows {
                    count = retain(&mut pages[..count], |key| key_rows[key as usize] >= 0);
                }
                for (page, term) in pages[..count].iter_mut().zip(bias) {
                    let key = *page as usize;
                    // Most masks hold only zeros, which need no conversion.
                    *term = if row[key].to_bits() == 0 { 0.0 } else { slope * row[key].to_f32() };
                    *page = key_rows.map_or(*page, |key_rows| key_rows[key]);
                }
                *length = count as i64;
            }
        });
    }
}

/// Writes the indices of a row's visible keys, and counts them.
pub(super) fn list_visible(row: &[f16], keys: &mut [i32]) -> usize {
    let mut count = 0;
    let mut add = |first: usize, run: &[f16]| {
        // Without a branch, which scattered keys would mispredict.
        for (key, term) in (first..).zip(run) {
            keys[count] = key as i32;
            count += usize::from(is_visible(term));
        }
    };
    let (runs, rest) = row.as_chunks::<RUN>();
    for (index, run) in runs.iter().enumerate().filter(|(_, run)| count_visible(*run) > 0) {
        add(index * RUN, run);
    }
    add(runs.len() * RUN, rest);
    count
}

/// Moves the keys that pass to the front, and counts them.
fn retain(keys: &mut [i32], passes: impl Fn(i32) -> bool) -> usize {
    (0..keys.len()).fold(0, |count, index| {
        keys[count] = keys[index];
        count + usize::from(passes(keys[index]))
    })
}
