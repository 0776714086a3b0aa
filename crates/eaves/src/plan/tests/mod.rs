//! Tests of plans on counted work, for every back end's geometry, whatever CPU runs them.

mod balance;
mod disjoint;
mod hidden;
mod method;
mod order;
mod ragged;

use std::ops::Range;

use super::backward::RoundPlan;
use super::cost::FETCH_ROWS;
use super::stages::Stage;
use super::{Block, Rounds, Schedule, Sharing, Stages, Storage, Task, summarise};
use crate::base::block::BLOCK;
use crate::base::{DType, Form, Layout, Tensor, View, cut, overlap};
use crate::exec::{Tasks, Team, Threading};
use crate::isa::{AnyIsa, Backend, Geometry, KEY_TILE, every_geometry};
use crate::kv::Format;
use crate::mask::{Mask, Queries, Terms};
use crate::spec::{Forms, Spec, Variant};

const THREADS: usize = 64;
const WIDTH: usize = 64;

/// `[batch, heads, key heads, queries, keys]`
type Sizes = [usize; 5];

/// A call on one geometry.
struct Setup<'a> {
    name: String,
    mask: Mask<'a>,
    geometry: Geometry,
    token_major: bool,
}

fn on_each_geometry(
    sizes: Sizes,
    variant: &Variant<'_>,
    dense: Option<&View<'_>>,
    test: impl Fn(&Setup<'_>),
) {
    on_each_geometry_with(DType::F32, sizes, variant, dense, test);
}

/// With keys and values of this type.
fn on_each_geometry_with(
    dtype: DType,
    sizes: Sizes,
    variant: &Variant<'_>,
    dense: Option<&View<'_>>,
    test: impl Fn(&Setup<'_>),
) {
    let [batch, heads, key_heads, queries, keys] = sizes;
    let q = Form { shape: &[batch, heads, queries, WIDTH], dtype: DType::F32 };
    let k = Form {
        shape: &[batch, key_heads, keys, if dtype.is_block() { WIDTH / BLOCK } else { WIDTH }],
        dtype,
    };
    let forms =
        Forms { q, k, v: k, mask: dense.map(View::form), block_mask: None, bias: None, page_table: None };
    let spec = &Spec::new(&forms, variant).unwrap();
    let (isa, team) =
        (AnyIsa::new(Backend::Portable, false).unwrap(), Team::new(Threading::default(), true).unwrap());
    let array = dense.map(|view| Tensor::new(view, &[batch], [heads, queries, keys], Layout::Batched, true));
    let summaries =
        &Terms { mask: array.as_ref().map(|array| summarise(array, false, isa, team).unwrap()), bias: None };
    let mask = Mask { spec, arrays: &Terms { mask: array, bias: None }, summaries, gathered: &[] };
    for (name, geometry) in every_geometry() {
        let name = format!("{sizes:?} on {name}, causal: {}", variant.causal);
        test(&Setup { name, mask, geometry, token_major: false });
    }
}

fn blocks(plan: &RoundPlan<'_>, round: usize) -> Vec<Block> {
    let mut blocks = Vec::new();
    plan.add_blocks(round, &mut blocks).unwrap();
    blocks
}

fn causal(causal: bool) -> Variant<'static> {
    Variant { causal, ..Variant::default() }
}

impl Setup<'_> {
    fn schedule(&self, threads: usize) -> Schedule {
        let storage = Storage { formats: [Format::F32; 2], token_major: self.token_major };
        Schedule::new(self.mask, storage, &self.geometry, threads).unwrap()
    }

    fn tasks(&self, threads: usize) -> Vec<Task> {
        self.schedule(threads).tasks
    }

    fn stages(&self, threads: usize, sharing: Sharing) -> Vec<Stage> {
        let plan = self.round_plan(threads, sharing);
        let mut stages = Stages::new(&plan, threads).unwrap();
        std::iter::from_fn(|| (!stages.is_finished()).then(|| stages.next_stage().unwrap())).collect()
    }

    fn rounds(&self, sharing: Sharing) -> Vec<Vec<Block>> {
        self.rounds_on(THREADS, sharing)
    }

    fn rounds_on(&self, threads: usize, sharing: Sharing) -> Vec<Vec<Block>> {
        let plan = self.round_plan(threads, sharing);
        (0..plan.count).map(|round| blocks(&plan, round)).collect()
    }

    fn round_plan(&self, threads: usize, sharing: Sharing) -> RoundPlan<'_> {
        Rounds { mask: self.mask, geometry: &self.geometry, sharing, threads: Some(threads) }.plan().unwrap()
    }

    /// The scores that the kernels compute for some rows, and the keys that they fetch, counted tile by tile.
    fn cost(&self, item: usize, queries: &Queries, keys: &Range<usize>, strip: usize) -> usize {
        let mask = self.mask.item(item);
        let seen = |queries: &Queries| match self.mask.is_dense() {
            true => cut(keys.clone(), KEY_TILE)
                .filter_map(|keys| mask.strip(queries, keys.start).tile(&keys))
                .map(|tile| tile.keys.len())
                .sum(),
            false => overlap(&mask.band.reach(queries.indices()), keys).len(),
        };
        queries.parts(strip).map(|strip| strip.len() * seen(&strip)).sum::<usize>()
            + FETCH_ROWS * seen(queries)
    }

    fn task_cost(&self, task: &Task) -> usize {
        let each = |(item, queries): (usize, Queries)| {
            queries
                .groups()
                .map(|group| self.cost(item, &group, &task.keys, task.method.strip))
                .sum::<usize>()
        };
        task.each_repeat(self.mask.spec.heads).map(each).sum()
    }

    fn block_cost(&self, block: &Block) -> usize {
        let group = self.mask.spec.group;
        let each = block.parts().map(|[rows, keys]| {
            let queries = Queries::new(block.groups.start * group, group, rows);
            self.cost(block.items.start, &queries, &keys, self.geometry.floats.strip)
        });
        each.sum()
    }
}
