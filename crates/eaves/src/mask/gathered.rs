//! Masks that leave a few queries scattered keys, as in DeepSeek-V3.2's sparse attention.
//!
//! Skipping tiles saves nothing there, since each has a key or two. So the forward call sees such an item as a shorter one,
//! of just the keys that some row sees. They stay where they lie, and are read through a list.

use std::ops::Range;

use super::{Band, ItemMask, Mask, Queries, Summary, Terms};
use crate::base::{Line, Plane, PlaneMut, Real, Result, Rows, Tensor, filled, reserve};
use crate::exec::Team;
use crate::isa::{AnyIsa, Isa, KEY_TILE, with_isa};
use crate::spec::{Spec, Variant};

/// With more, the keys that any of them sees are seldom few.
const MOST_QUERIES: usize = 16;
/// Keys are listed where at most one in this many of those in visible tiles is seen.
const ONE_IN: usize = 4;
/// Fewer tiles do not repay a list.
const FEWEST_TILES: usize = 4;

/// One item's listed keys.
pub(crate) struct Gathered {
    /// One for all heads, or one for each group of them. Each repeats its last key up to the length of the longest.
    lists: Vec<Vec<u32>>,
    /// The mask, the bias and the band at those keys, as one bias. There is none if every row sees them all alike.
    bias: Option<Bias>,
}

struct Bias {
    lines: Vec<Line>,
    /// `[1 or heads, queries, keys]`
    shape: [usize; 3],
    summary: Summary,
}

impl Gathered {
    /// Whether a call's keys may be listed. Operations that ask for a key's position would get its place in the list.
    pub fn suits(spec: &Spec<'_>) -> bool {
        let Variant { score_ops, dropout, block_size, .. } = spec.variant;
        let is_positional =
            score_ops.alibi_slopes.is_some() || score_ops.function.is_some() || dropout.0 != 0.0;
        let keys = FEWEST_TILES * KEY_TILE..=u32::MAX as usize;
        !is_positional
            && block_size.is_none()
            && spec.busy_items() > 0
            && (1..=MOST_QUERIES).contains(&spec.queries)
            && keys.contains(&spec.keys)
    }

    /// Whether an item's summaries leave it open that listing its keys pays.
    pub fn may_pay(mask: Mask<'_>, item: usize) -> bool {
        let [visible, crowded] = tiles(mask, &mask.item(item));
        visible >= FEWEST_TILES && crowded <= visible / 2
    }

    /// Lists the keys that a row of one of the [`groups`] sees.
    pub fn list(mask: Mask<'_>, [item, index]: [usize; 2], isa: AnyIsa) -> Result<Vec<u32>> {
        let (own, queries) = (mask.item(item), groups(mask).nth(index).expect("one of the groups"));
        let reach = own.band.reach(queries.indices());
        let words = reach.len().div_ceil(64);
        let (mut seen, mut by_row) = (filled(words, 0_u64)?, filled(words, 0_u64)?);
        for head in queries.heads() {
            for query in 0..distinct_queries(mask) {
                by_row.fill(u64::MAX);
                for (plane, _) in own.dense.present() {
                    let (plane, mut rows) = (plane.slice_columns(reach.clone()), Rows::new());
                    with_isa!(isa, |isa| isa
                        .routines
                        .clear_hidden(rows.run(&plane, head, query..query + 1), &mut by_row));
                }
                seen.iter_mut().zip(&by_row).for_each(|(seen, by_row)| *seen |= by_row);
            }
        }
        set_bits(&seen, reach.start)
    }

    /// From the [`list`](Self::list) of each group, if they are short enough.
    pub fn new(
        mask: Mask<'_>,
        item: usize,
        mut lists: Vec<Vec<u32>>,
        isa: AnyIsa,
        team: Team<'_>,
    ) -> Result<Option<Self>> {
        let (own, longest) = (mask.item(item), lists.iter().map(Vec::len).max().unwrap_or(0));
        let [visible, _] = tiles(mask, &own);
        if longest == 0 || longest > visible * KEY_TILE / ONE_IN {
            return Ok(None);
        }
        let is_plain = mask.spec.queries == 1 && !mask.differs_by_head() && own.dense.bias.is_none();
        let bias = (!is_plain)
            .then(|| with_isa!(isa, |real| Bias::new(mask, &own, &lists, (real, isa), team)))
            .transpose()?;
        for list in &mut lists {
            reserve(list, longest - list.len())?;
            list.resize(longest, list.last().copied().unwrap_or(0));
        }
        Ok(Some(Self { lists, bias }))
    }

    /// The keys of the group that starts with this head.
    #[inline]
    pub fn keys(&self, spec: &Spec<'_>, first_head: usize) -> &[u32] {
        &self.lists[if self.lists.len() > 1 { first_head / spec.group } else { 0 }]
    }

    /// What the item's queries see of the listed keys.
    #[inline(never)]
    pub(super) fn mask(&self, spec: &Spec<'_>) -> ItemMask<'_> {
        let bias = self.bias.as_ref().map(|Bias { lines, shape, summary }| {
            (Plane::dense(lines, spec.real_dtype(), *shape).for_heads(spec.heads), summary.item(0))
        });
        ItemMask { band: Band::whole(spec.queries, self.lists[0].len()), dense: Terms { mask: None, bias } }
    }

    pub fn bytes(&self) -> usize {
        let bias = self.bias.as_ref().map_or(0, |bias| size_of_val(&bias.lines[..]) + bias.summary.bytes());
        bias + self.lists.len() * size_of_val(&self.lists[0][..])
    }
}

/// The rows that share a list: those of each key head, or of just the first head if all have the same mask.
pub(crate) fn groups(mask: Mask<'_>) -> impl ExactSizeIterator<Item = Queries> {
    let spec = mask.spec;
    let (count, group) = if mask.differs_by_head() { (spec.groups(), spec.group) } else { (1, 1) };
    (0..count).map(move |index| Queries::new(index * group, group, 0..spec.queries * group))
}

fn distinct_queries(mask: Mask<'_>) -> usize {
    mask.arrays.present().map(|array| array.distinct().rows()).max().unwrap_or(1)
}

/// The [visible and the crowded](ItemMask::visible_and_crowded) tiles of an average group.
fn tiles(mask: Mask<'_>, own: &ItemMask<'_>) -> [usize; 2] {
    let each = groups(mask).map(|queries| own.visible_and_crowded(&queries));
    each.fold([0; 2], |[visible, crowded], [more_visible, more_crowded]| {
        [visible + more_visible, crowded + more_crowded]
    })
    .map(|sum| sum / groups(mask).len())
}

/// The index of each bit that is set, counted from `first`.
fn set_bits(words: &[u64], first: usize) -> Result<Vec<u32>> {
    // Most words have few bits. Writing this many for each, set or not, saves a branch that cannot be predicted.
    const AT_ONCE: usize = 4;
    let count: usize = words.iter().map(|word| word.count_ones() as usize).sum();
    let (mut indices, mut end) = (filled(count + AT_ONCE, 0)?, 0);
    for (mut word, first) in words.iter().copied().zip((first..).step_by(64)) {
        loop {
            for _ in 0..AT_ONCE {
                indices[end] = (first as u32).wrapping_add(word.trailing_zeros());
                (end, word) = (end + usize::from(word != 0), word & word.wrapping_sub(1));
            }
            if word == 0 {
                break;
            }
        }
    }
    indices.truncate(count);
    Ok(indices)
}

impl Bias {
    fn new<T: Real>(
        mask: Mask<'_>,
        own: &ItemMask<'_>,
        lists: &[Vec<u32>],
        (_, isa): (&Isa<T>, AnyIsa),
        team: Team<'_>,
    ) -> Result<Self> {
        let (spec, longest) = (mask.spec, lists.iter().map(Vec::len).max().unwrap_or(0));
        let shape = [if mask.differs_by_head() { spec.heads } else { 1 }, spec.queries, longest];
        let bytes = shape.iter().fold(size_of::<T>(), |bytes, &size| bytes.saturating_mul(size));
        let mut lines = filled(bytes.div_ceil(size_of::<Line>()), Line::ZERO)?;
        let mut to = PlaneMut::dense(&mut lines, T::DTYPE, shape);
        for (queries, list) in groups(mask).zip(lists) {
            for (head, query) in queries.iter() {
                let (row, span) =
                    (to.slice::<T>(head, query, 0..longest), places(list, own.band.span(query)));
                row[..span.start].fill(T::HIDDEN);
                row[span.end..].fill(T::HIDDEN);
                for (plane, _) in own.dense.present() {
                    for (sum, &key) in row[span.clone()].iter_mut().zip(&list[span.clone()]) {
                        let term: T = plane.get(head, query, key as usize);
                        *sum = if *sum == T::HIDDEN { T::HIDDEN } else { term };
                    }
                }
            }
        }
        let array = Tensor::of(Plane::dense(&lines, T::DTYPE, shape));
        let mut summary = Summary::blank(&array, team.at_most(1))?;
        let (layout, segments) = summary.parts_mut();
        layout.read(isa, (&array, false), 0, segments);
        Ok(Self { lines, shape, summary })
    }
}

/// Where these keys are in a list.
fn places(list: &[u32], keys: Range<usize>) -> Range<usize> {
    let [start, end] = [keys.start, keys.end].map(|edge| list.partition_point(|&key| (key as usize) < edge));
    start..end.max(start)
}
