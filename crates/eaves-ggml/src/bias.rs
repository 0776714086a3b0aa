//! Masks that eaves cannot read where they lie: those with ALiBi's slope for each head, and those whose heads or
//! items are used in a cycle. They are written out as a bias, a bounded part at a time.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use eaves::{Executor, Result, View, f16};
use half::slice::HalfFloatSliceExt;

use crate::attend::Part;
use crate::operation::{Array, Operation};
use crate::threads::Threads;

/// The numbers in a part's bias, unless one query of one group of heads needs more.
const PART_NUMBERS: usize = if cfg!(test) { 1 << 9 } else { 1 << 21 };
/// Fewer are not worth another thread.
const TASK_NUMBERS: usize = PART_NUMBERS >> 6;

pub struct Expansion<'a> {
    operation: &'a Operation<'a>,
    mask: Array<'a>,
}

impl<'a> Expansion<'a> {
    pub fn needed_by(operation: &'a Operation<'a>) -> Option<Self> {
        let mask = operation.mask?;
        let broadcasts = (0..2).all(|axis| [1, operation.q.shape[axis]].contains(&mask.shape[axis]));
        (operation.max_bias.is_some() || !broadcasts).then_some(Self { operation, mask })
    }

    /// Queries come before heads, because more of them make better use of each key.
    pub fn parts(&self) -> impl Iterator<Item = Part> + use<> {
        let [items, heads, queries, _] = self.operation.q.shape;
        let groups = [self.operation.k, self.operation.v].map(|array| heads / array.shape[1]);
        let is_whole_groups = |count: &usize| groups.iter().all(|&group| count.is_multiple_of(group));
        let least_heads = (1..heads).find(is_whole_groups).unwrap_or(heads);
        let rows = (PART_NUMBERS / self.operation.keys() / least_heads).max(1);
        let most_heads = (rows / queries).max(1) * least_heads;
        cut(items, 1).flat_map(move |items| {
            cut(heads, most_heads).flat_map(move |heads| {
                let items = items.clone();
                cut(queries, rows).map(move |queries| Part {
                    items: items.clone(),
                    heads: heads.clone(),
                    queries,
                })
            })
        })
    }

    /// # Safety
    /// ggml must be computing this node.
    pub unsafe fn fill<'b>(
        &self,
        part: &Part,
        threads: &Threads,
        bias: &'b mut Vec<f32>,
    ) -> Result<View<'b>> {
        let [mask_items, mask_heads, _, keys] = self.mask.shape;
        let mut rows = Vec::with_capacity(part.heads.len() * part.queries.len());
        for head in part.heads.clone() {
            let slope = self.operation.max_bias.map_or(1.0, |most| slope(most, head, self.operation.heads()));
            let index = |query| [part.items.start % mask_items, head % mask_heads, query];
            // SAFETY: the caller's promise.
            rows.extend(
                part.queries.clone().map(|query| (slope, unsafe { self.mask.row::<f16>(index(query)) })),
            );
        }
        let numbers = rows.len() * keys;
        bias.resize(bias.len().max(numbers), 0.0);

        let per_task = TASK_NUMBERS.div_ceil(keys);
        let tasks = Mutex::new(rows.chunks(per_task).zip(bias.chunks_mut(per_task * keys)));
        threads.run(rows.len().div_ceil(per_task), &|_| {
            let task = tasks.lock().unwrap_or_else(PoisonError::into_inner).next();
            let Some((rows, numbers)) = task else { return };
            for (&(slope, from), to) in rows.iter().zip(numbers.chunks_mut(keys)) {
                from.convert_to_f32_slice(to);
                to.iter_mut().for_each(|term| *term *= slope);
            }
        });
        View::new(&bias[..numbers], &[part.heads.len(), part.queries.len(), keys])
    }
}

fn cut(length: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..length).step_by(step).map(move |start| start..length.min(start + step))
}

/// A geometric series over a power of two of the heads. The others fall between its terms (Press et al., 2022).
fn slope(max_bias: f32, head: usize, heads: usize) -> f32 {
    let series = 1 << heads.ilog2();
    let step = if head < series { head as f32 + 1.0 } else { (head - series) as f32 + 0.5 };
    (-max_bias * step / series as f32).exp2()
}
