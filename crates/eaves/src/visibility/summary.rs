//! A dense mask or bias, read once and kept as a few words for each distinct row.

use std::sync::{Mutex, PoisonError};

use super::KEY_TILE;
use crate::Result;
use crate::exec::{filled, reserve};
use crate::micro::Sight;
use crate::micro::compiled::DOUBLE;
use crate::problem::Problem;
use crate::tensor::{Rows, Tensor};

/// About this many elements are read by one task.
const TASK_ELEMENTS: usize = 1 << 16;

/// Keys for each bit of a [`Sight`]: whole tiles, and few enough granules for 128 bits.
pub(super) fn granule(keys: usize) -> usize {
    keys.div_ceil(128).next_power_of_two().max(KEY_TILE)
}

pub(super) struct Summary<'a> {
    array: &'a Tensor<'a>,
    sights: Vec<Sight>,
    heads: usize,
    rows: usize,
}

/// The summary of one item's rows.
#[derive(Clone, Copy)]
pub(super) struct ItemSummary<'a> {
    sights: &'a [Sight],
    head_step: usize,
    row_step: usize,
}

impl<'a> Summary<'a> {
    pub fn new(array: &'a Tensor<'a>, problem: &Problem<'_>) -> Result<Self> {
        let distinct = array.distinct();
        let (heads, rows, keys) = (distinct.heads(), distinct.rows(), distinct.width());
        let mut sights = filled(distinct.items() * heads * rows, Sight::default())?;
        let per_task = (TASK_ELEMENTS / keys.max(1)).clamp(1, 1024);
        let team = problem.team.sized_for(sights.len() as f64 * (keys as f64 + 1000.0));
        let mut parts = Vec::new();
        reserve(&mut parts, sights.len().div_ceil(per_task))?;
        parts.extend(sights.chunks_mut(per_task).map(Mutex::new));
        team.for_each(parts.len(), &|task, _| {
            let mut part = std::mem::take(&mut *parts[task].lock().unwrap_or_else(PoisonError::into_inner));
            let (mut list, mut index) = (Rows::new(), task * per_task);
            while !part.is_empty() {
                let (plane, row) = (index / rows, index % rows);
                let (now, later) = part.split_at_mut(part.len().min(rows - row).min(KEY_TILE));
                let (item, head, run) = (distinct.item(plane / heads), plane % heads, row..row + now.len());
                // A row that is broadcast over the keys is known from its first element.
                let uniform = list.clear().run(&item, head, run.clone()).step() == 0 && keys > 1;
                if uniform {
                    list.clear().run(&item.slice_columns(0..1), head, run);
                }
                // An f64 bias may hold values that are zero or infinite only once narrowed.
                match problem.is_double() {
                    true => DOUBLE.summarise(&list, granule(keys), now),
                    false => problem.tables.routines.summarise(&list, granule(keys), now),
                }
                for sight in now.iter_mut().filter(|sight| uniform && sight.end > 0) {
                    *sight = Sight {
                        first: 0,
                        end: keys,
                        visible: !0,
                        mixed: if sight.mixed == 0 { 0 } else { !0 },
                    };
                }
                (index, part) = (index + now.len(), later);
            }
            Ok(())
        })?;
        Ok(Self { array, sights, heads, rows })
    }

    pub fn item(&self, item: usize) -> ItemSummary<'_> {
        ItemSummary {
            sights: &self.sights[self.array.distinct_item(item) * self.heads * self.rows..],
            head_step: if self.heads > 1 { self.rows } else { 0 },
            row_step: usize::from(self.rows > 1),
        }
    }

    pub fn bytes(&self) -> usize {
        size_of_val(self.sights.as_slice())
    }
}

impl ItemSummary<'_> {
    #[inline]
    pub fn row(&self, head: usize, query: usize) -> &Sight {
        &self.sights[head * self.head_step + query * self.row_step]
    }
}
