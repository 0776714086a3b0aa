//! Masks that eaves cannot read where they lie: those with ALiBi's slope for each head, and those whose heads or
//! items are used in a cycle. They are written out as a bias, a bounded part at a time.

use eaves::{Executor, Result, View, f16};
use half::slice::HalfFloatSliceExt;

use super::Attention;
use super::run::{PART_NUMBERS, Part, TASK_NUMBERS, cut, share_out};
use crate::operation::Array;

pub struct Expansion<'a> {
    attention: &'a Attention,
    mask: Array,
}

impl<'a> Expansion<'a> {
    pub fn needed_by(attention: &'a Attention) -> Option<Self> {
        let mask = attention.mask?;
        let broadcasts = (0..2).all(|axis| [1, attention.q.shape[axis]].contains(&mask.shape[axis]));
        (attention.max_bias.is_some() || !broadcasts).then_some(Self { attention, mask })
    }

    /// Queries come before heads, because more of them make better use of each key.
    pub fn parts(&self) -> impl Iterator<Item = Part> + use<> {
        let [items, heads, queries, _] = self.attention.q.shape;
        let least_heads = self.attention.heads_in_whole_groups();
        let rows = (PART_NUMBERS / self.attention.keys() / least_heads).max(1);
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
        threads: &dyn Executor,
        bias: &'b mut Vec<f32>,
    ) -> Result<View<'b>> {
        let [mask_items, mask_heads, _, keys] = self.mask.shape;
        let mut rows = Vec::with_capacity(part.heads.len() * part.queries.len());
        for head in part.heads.clone() {
            let slope = self.attention.slope(head);
            // SAFETY: the caller's promise.
            let row = |query| unsafe {
                self.mask.row::<f16>([part.items.start % mask_items, head % mask_heads, query])
            };
            rows.extend(part.queries.clone().map(|query| (slope, row(query))));
        }
        let numbers = rows.len() * keys;
        bias.resize(bias.len().max(numbers), 0.0);

        let per_task = TASK_NUMBERS.div_ceil(keys);
        share_out(threads, rows.chunks(per_task).zip(bias.chunks_mut(per_task * keys)), |(rows, numbers)| {
            for (&(slope, from), to) in rows.iter().zip(numbers.chunks_mut(keys)) {
                from.convert_to_f32_slice(to);
                to.iter_mut().for_each(|term| *term *= slope);
            }
        });
        View::new(&bias[..numbers], &[part.heads.len(), part.queries.len(), keys])
    }
}
