//! Computing attention, in one call of eaves or in several parts.
//!
//! The mask is summarised anew for each layer. ggml rewrites it in place and does not say when, and a
//! scan reads two bytes for a score that takes hundreds of multiply-adds.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use eaves::{Executor, Options, Result, View};

use super::Attention;
use super::bias::Expansion;
use super::key_rows::PageTable;
use super::sparse::{Gathering, Lists};
use crate::operation::{Array, Resources};
use crate::settings::Settings;

/// The numbers of a mask that are written out at once, unless one query of one group of heads needs more.
pub const PART_NUMBERS: usize = if cfg!(test) { 1 << 9 } else { 1 << 21 };
/// Fewer are not worth another thread.
pub const TASK_NUMBERS: usize = PART_NUMBERS >> 6;

/// Memory that is kept from one operation to the next.
#[derive(Default)]
pub struct Scratch {
    sinks: Vec<f64>,
    pages: PageTable,
    bias: Vec<f32>,
    lists: Lists,
}

/// The rows of the result that one call of eaves computes.
pub struct Part {
    pub items: Range<usize>,
    pub heads: Range<usize>,
    pub queries: Range<usize>,
}

/// Where the keys of a part are listed, as pages of one token.
pub struct Pages<'a> {
    pub table: View<'a>,
    pub lengths: &'a [i64],
}

pub fn cut(length: usize, step: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    (0..length).step_by(step).map(move |start| start..length.min(start + step))
}

/// Gives each task to one of the threads.
pub fn share_out<T>(
    threads: &dyn Executor,
    tasks: impl ExactSizeIterator<Item = T> + Send,
    work: impl Fn(T) + Sync,
) {
    let (count, tasks) = (tasks.len(), Mutex::new(tasks));
    let next = || tasks.lock().unwrap_or_else(PoisonError::into_inner).next();
    threads.run(count.min(threads.threads()), &|_| std::iter::from_fn(next).for_each(&work));
}

impl Attention {
    pub(super) fn options(&self, settings: &Settings) -> Options<'static> {
        let compute = settings.compute([self.k.dtype, self.v.dtype]);
        let options = Options::new().scale(self.scale.into()).compute(compute).mixed_dtypes(true);
        match self.softcap {
            Some(cap) => options.softcap(cap.into()),
            None => options,
        }
    }

    pub fn check(&self, settings: &Settings) -> Result<()> {
        let [q, k, v] = [self.q, self.k, self.v].map(|array| array.placeholder());
        eaves::output_shape(&q?, &k?, &v?, &self.options(settings)).map(drop)
    }

    /// # Safety
    /// ggml must be computing this node.
    pub unsafe fn run(mut self, Resources { settings, threads, scratch }: Resources<'_>) -> Result<()> {
        let Scratch { sinks, pages, bias, lists } = scratch;
        sinks.clear();
        if let Some(array) = self.sinks {
            // SAFETY: the caller's promise, as in each block below.
            sinks.extend(unsafe { array.row::<f32>([0; 3]) }.iter().map(|&sink| f64::from(sink)));
        }
        // SAFETY: as above.
        unsafe { pages.read(&mut self) };

        let attend = |part: &Part, by_query: bool, bias: Option<&View<'_>>, pages: Option<&Pages<'_>>| {
            let mut options = self.options(settings).executor(threads);
            if let Some(bias) = bias {
                options = options.bias(bias);
            }
            if self.sinks.is_some() {
                options = options.sinks(&sinks[part.heads.clone()]);
            }
            if let Some(Pages { table, lengths }) = pages {
                options = options.page_table(table).kv_lens(lengths);
            }
            let [q, out] = [self.q, self.out].map(|array| {
                let rows = array
                    .slice(0, part.items.clone())
                    .slice(1, part.heads.clone())
                    .slice(2, part.queries.clone());
                if by_query { rows.swap(0, 2) } else { rows }
            });
            let [k, v] = [self.k, self.v].map(|array| {
                let stored = self.stored(array, part);
                if pages.is_some() { stored.swap(0, 2) } else { stored }
            });
            // SAFETY: as above, and one part is computed at a time.
            unsafe { eaves::attention(&q.view()?, &k.view()?, &v.view()?, out.view_mut()?, &options) }
        };
        let attend_densely = |part: &Part, bias: Option<&View<'_>>| {
            attend(part, false, bias, self.key_rows.map(|_| pages.of(&part.items)).transpose()?.as_ref())
        };

        // SAFETY: as above.
        unsafe {
            if let Some(gathering) = Gathering::if_cheaper(&self) {
                gathering.for_each_part(threads, lists, |part, bias, pages| {
                    attend(part, true, Some(bias), Some(pages))
                })
            } else if let Some(expansion) = Expansion::needed_by(&self) {
                expansion
                    .parts()
                    .try_for_each(|part| attend_densely(&part, Some(&expansion.fill(&part, threads, bias)?)))
            } else {
                let whole =
                    Part { items: 0..self.items(), heads: 0..self.heads(), queries: 0..self.queries() };
                attend_densely(&whole, self.mask.map(|mask| mask.view()).transpose()?.as_ref())
            }
        }
    }

    /// The keys or values that a part reads.
    fn stored(&self, array: Array, part: &Part) -> Array {
        let group = self.heads() / array.shape[1];
        let array = array.slice(1, part.heads.start / group..part.heads.end.div_ceil(group));
        if self.key_rows.is_some() { array } else { array.slice(0, part.items.clone()) }
    }

    /// The fewest heads that make up whole groups, of keys and of values.
    pub(super) fn heads_in_whole_groups(&self) -> usize {
        let groups = [self.k, self.v].map(|array| self.heads() / array.shape[1]);
        let is_whole = |count: &usize| groups.iter().all(|&group| count.is_multiple_of(group));
        (1..self.heads()).find(is_whole).unwrap_or(self.heads())
    }
}
