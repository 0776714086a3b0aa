//! The groups of heads in a forward call, with their methods and costs.

use std::ops::Range;

use super::cost::RowCosts;
use super::method::{Method, Phase};
use crate::base::{MOST_ROWS, Result, cut};
use crate::isa::{Geometry, KEY_TILE};
use crate::mask::{ItemMask, Mask, Queries};
use crate::micro::MAX_STRIP;

/// In a token-major cache, decode takes up to this much of each token at once. Memory is slow to give less.
const TOKEN_RUN_BYTES: usize = 4096;
/// The most elements of queries and sums in the key heads that prefill takes together: a part of L1.
const SMALL_HEADS_ELEMENTS: usize = 1 << 14;
/// Half strips are slower by about one part in this many.
const HALF_STRIP_COST: usize = 16;
/// Up to this many chunks do not share out evenly.
pub(super) const FEW_CHUNKS: usize = 4;

/// One item's query heads that share a key head. It stands for all groups that have its shape and mask.
pub(super) struct KvGroup<'u> {
    pub mask: &'u ItemMask<'u>,
    pub method: Method,
    /// Its query heads, and all of their queries.
    pub group: usize,
    pub rows: usize,
    /// As in [`Queries`]. The costs are of that many.
    pub kv_heads: usize,
    /// What its band reaches.
    pub keys: Range<usize>,
    /// The most rows in a block, and the fewest that repay packing its keys.
    pub largest: usize,
    pub least: usize,
    pub costs: &'u RowCosts,
    pub work: f64,
}

/// The groups of a call.
pub(super) struct KvGroups<'a> {
    pub mask: Mask<'a>,
    pub geometry: &'a Geometry,
    /// The width of a key and a value together.
    pub width: usize,
    pub pair: f64,
    /// Whether groups of heads differ only in their queries, keys and values.
    pub heads_are_alike: bool,
    /// The size of one key, if the cache is token-major.
    pub key_bytes: Option<usize>,
    pub threads: usize,
}

/// Takes a group, and the items and groups of heads that it stands for.
type Visitor<'v> = dyn FnMut(&KvGroup<'_>, Range<usize>, Range<usize>) -> Result<()> + 'v;

impl KvGroups<'_> {
    /// Whether one stands for all.
    pub fn are_alike(&self) -> bool {
        !self.mask.differs_by_head() && !self.mask.differs_by_item()
    }

    pub fn visit(&self, visitor: &mut Visitor<'_>) -> Result<()> {
        let (spec, by_head) = (self.mask.spec, self.mask.differs_by_head());
        let alike = |count: usize, differ: bool| cut(0..count, if differ { 1 } else { count.max(1) });
        let mut costs = RowCosts::default();
        for items in alike(spec.busy_items(), by_head || self.mask.differs_by_item()) {
            let mask = &self.mask.item(items.start);
            let (queries, rows) = (mask.band.queries, mask.band.queries * spec.group);
            if queries == 0 {
                continue;
            }
            let method = self.with_fitting_strip(Method::choose(spec, self.geometry, queries), mask, rows);
            let (keys, largest) = (mask.band.reach(0..queries), method.block_rows(self.width));
            let least = method.least_rows(spec).min(largest);
            let kv_heads = self.kv_heads_together(&method, rows, keys.len());
            for groups in alike(spec.groups(), by_head) {
                let all = Queries::new(groups.start * spec.group, spec.group, 0..rows);
                costs.measure(mask, &all, [method.strip, largest], self.pair * kv_heads as f64)?;
                let (keys, work) = (keys.clone(), costs.of(0..rows));
                visitor(
                    &KvGroup {
                        mask,
                        method,
                        group: spec.group,
                        rows,
                        kv_heads,
                        keys,
                        largest,
                        least,
                        costs: &costs,
                        work,
                    },
                    items.clone(),
                    groups,
                )?;
            }
        }
        Ok(())
    }

    /// A strip computes all keys that any of its rows sees. Along a narrow band, a shorter one saves more than it costs.
    fn with_fitting_strip(&self, method: Method, mask: &ItemMask<'_>, rows: usize) -> Method {
        let half = (method.strip / 2).next_multiple_of(self.geometry.lanes);
        if method.decodes() || rows < 4 * method.strip || half < 2 * self.geometry.lanes {
            return method;
        }
        let [whole, part] = [method.strip, half]
            .map(|strip| mask.estimate(&Queries::new(0, self.mask.spec.group, rows / 2..rows / 2 + strip)));
        if whole - part.min(whole) > whole / HALF_STRIP_COST {
            Method { strip: half, ..method }
        } else {
            method
        }
    }

    /// The key heads that go through a tile together: as many as fit, divide an item's evenly and leave each thread a few chunks of keys.
    fn kv_heads_together(&self, method: &Method, rows: usize, keys: usize) -> usize {
        let fitting = match method.phase {
            _ if !self.heads_are_alike => 1,
            Phase::Decode => {
                self.key_bytes.map_or(1, |bytes| (TOKEN_RUN_BYTES / bytes).min(MAX_STRIP / rows))
            }
            Phase::Prefill if rows > method.strip || keys > KEY_TILE => 1,
            Phase::Prefill => (SMALL_HEADS_ELEMENTS / self.width / self.geometry.padded(rows))
                .min(MOST_ROWS / rows.max(keys))
                .min(method.kernel.block_strips + 1),
        };
        let (groups, items) = (self.mask.spec.groups(), self.mask.spec.items);
        let shared_out =
            groups.saturating_mul(items).saturating_mul(keys.div_ceil(method.chunk)) / self.threads;
        let most = fitting.min(shared_out.div_ceil(FEW_CHUNKS));
        (2..=most).rev().find(|&count| groups.is_multiple_of(count)).unwrap_or(1)
    }
}
