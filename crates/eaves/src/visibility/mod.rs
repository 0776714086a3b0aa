//! Which keys a strip of queries sees: none, all or some.
//!
//! Length, causality and window leave each query one span of keys. A dense mask or bias narrows that
//! span, and is read again only in tiles where it has holes or real terms. So a dense mask that merely
//! spells out padding or a window costs what the structure would.

mod summary;

use std::ops::Range;

use summary::{ItemSummary, Summary};

use crate::Result;
use crate::problem::{Item, Problem};
use crate::real::Real;
use crate::tensor::{Plane, Rows};

/// Keys in a prefill tile. Tiles start at multiples of it, so a row's bits never depend on its neighbours.
pub(crate) const KEY_TILE: usize = 128;

/// Splits a range at the multiples of `step`.
pub(crate) fn cut(range: Range<usize>, step: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let steps = if range.is_empty() { 0..0 } else { range.start / step..range.end.div_ceil(step) };
    steps.map(move |index| overlap(&range, &(index * step..(index + 1) * step)))
}

/// What two ranges share; empty, with its ends in any order, if nothing.
#[inline]
pub(crate) fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// The least range that covers both.
#[inline]
pub(crate) fn hull(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    match (a.is_empty(), b.is_empty()) {
        (true, _) => b.clone(),
        (_, true) => a.clone(),
        _ => a.start.min(b.start)..a.end.max(b.end),
    }
}

/// Some rows of a group of heads that share keys and values. Row `r` is query `r / group` of head
/// `first_head + r % group`, so that neighbouring rows see nearly the same keys.
#[derive(Clone)]
pub(crate) struct Queries {
    pub first_head: usize,
    pub group: usize,
    pub rows: Range<usize>,
}

impl Queries {
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn heads(&self) -> Range<usize> {
        self.first_head..self.first_head + self.group
    }

    /// Fills `list` with these queries' rows of an array.
    #[inline]
    pub fn list<'r, 'a>(&self, plane: &Plane<'a>, list: &'r mut Rows<'a>) -> &'r Rows<'a> {
        list.clear().interleave(plane, self.heads(), self.rows.clone())
    }

    /// The head and query of each row.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let (first, group) = (self.first_head, self.group);
        let (mut member, mut query) = (self.rows.start % group, self.rows.start / group);
        self.rows.clone().map(move |_| {
            let row = (first + member, query);
            member += 1;
            if member == group {
                (member, query) = (0, query + 1);
            }
            row
        })
    }

    /// [`parts`](Self::parts) of `strip` rows, but that a last one of a single vector takes another from the one
    /// before, because one vector alone multiplies slowly.
    pub fn strips(&self, strip: usize, lanes: usize) -> impl Iterator<Item = Self> {
        let mut rest = self.rows.clone();
        std::iter::from_fn(move || {
            let leaves_one = strip > 2 * lanes && (strip + 1..=strip + lanes).contains(&rest.len());
            let rows =
                rest.start..rest.start + if leaves_one { strip - lanes } else { strip.min(rest.len()) };
            rest.start = rows.end;
            (!rows.is_empty()).then_some(Self { rows, ..*self })
        })
    }

    /// Consecutive parts of at most `rows` rows.
    pub fn parts(&self, rows: usize) -> impl Iterator<Item = Self> {
        self.rows
            .clone()
            .step_by(rows)
            .map(move |start| Self { rows: start..self.rows.end.min(start + rows), ..*self })
    }
}

/// What a whole call's queries see.
pub(crate) struct Visibility<'a> {
    problem: &'a Problem<'a>,
    /// Of the mask and of the bias.
    summaries: [Option<Summary<'a>>; 2],
}

impl<'a> Visibility<'a> {
    pub fn new(problem: &'a Problem<'a>) -> Result<Self> {
        let summarise =
            |array: &'a Option<_>| array.as_ref().map(|array| Summary::new(array, problem)).transpose();
        Ok(Self { problem, summaries: [summarise(&problem.mask)?, summarise(&problem.bias)?] })
    }

    pub fn item(&self, index: usize) -> Scene<'_> {
        let dense = |array: &Option<crate::tensor::Tensor<'a>>, which: usize| {
            Some((array.as_ref()?.item(index), self.summaries[which].as_ref()?.item(index)))
        };
        let problem = self.problem;
        Scene {
            problem,
            item: problem.item(index),
            dense: [dense(&problem.mask, 0), dense(&problem.bias, 1)],
        }
    }

    pub fn bytes(&self) -> usize {
        self.summaries.iter().flatten().map(Summary::bytes).sum()
    }
}

/// What one item's queries see.
pub(crate) struct Scene<'a> {
    pub problem: &'a Problem<'a>,
    pub item: Item,
    dense: [Option<(Plane<'a>, ItemSummary<'a>)>; 2],
}

/// What a strip of queries sees.
pub(crate) struct Outlook {
    /// No query sees a key outside these.
    pub keys: Range<usize>,
    /// These are within every query's span.
    common: Range<usize>,
    granule_shift: u32,
    visible: u128,
    mixed: [u128; 2],
}

/// The keys of a tile that a strip sees any of, and what must be applied to their scores.
pub(crate) struct Tile {
    pub keys: Range<usize>,
    /// Whether some query's span ends within the keys.
    pub ragged: bool,
    /// Whether the mask, and the bias, must be read.
    pub dense: [bool; 2],
}

impl<'a> Scene<'a> {
    /// The query sees no key outside this.
    #[inline]
    pub fn span(&self, head: usize, query: usize) -> Range<usize> {
        self.dense.iter().flatten().fold(self.problem.reach(&self.item, query), |span, (_, summary)| {
            let sight = summary.row(head, query);
            overlap(&span, &(sight.first..sight.end))
        })
    }

    pub fn sees<T: Real>(&self, head: usize, query: usize, key: usize) -> bool {
        self.span(head, query).contains(&key)
            && self.dense.iter().flatten().all(|(plane, _)| plane.get::<T>(head, query, key) != T::HIDDEN)
    }

    /// The mask and the bias, where this tile needs them.
    pub fn terms(&self, tile: &Tile) -> impl Iterator<Item = Plane<'a>> {
        let needed =
            self.dense.iter().zip(tile.dense).filter_map(|(dense, needed)| dense.as_ref().filter(|_| needed));
        needed.map(|(plane, _)| plane.slice_columns(tile.keys.clone()))
    }

    pub fn outlook(&self, queries: &Queries) -> Outlook {
        let [first, last] = [queries.rows.start, queries.rows.end - 1]
            .map(|row| self.problem.reach(&self.item, row / queries.group));
        let mut outlook = Outlook {
            keys: first.start..last.end,
            common: last.start..first.end,
            granule_shift: summary::granule(self.problem.keys).trailing_zeros(),
            visible: !0,
            mixed: [0; 2],
        };
        for (dense, mixed) in self.dense.iter().zip(&mut outlook.mixed) {
            let Some((_, summary)) = dense else { continue };
            let (mut keys, mut visible) = (0..0, 0);
            for (head, query) in queries.iter() {
                let sight = summary.row(head, query);
                (visible, *mixed) = (visible | sight.visible, *mixed | sight.mixed);
                keys = hull(&keys, &(sight.first..sight.end));
                outlook.common = overlap(&outlook.common, &(sight.first..sight.end));
            }
            (outlook.keys, outlook.visible) = (overlap(&outlook.keys, &keys), outlook.visible & visible);
        }
        outlook
    }
}

impl Outlook {
    /// The part of `keys` that is not plainly hidden from every query, if any.
    pub fn narrow(&self, keys: &Range<usize>) -> Option<Range<usize>> {
        Some(overlap(keys, &self.keys)).filter(|keys| !keys.is_empty())
    }

    /// `keys` must lie within one [`KEY_TILE`].
    pub fn tile(&self, keys: &Range<usize>) -> Option<Tile> {
        let keys = overlap(keys, &self.keys);
        let has = |granules: u128| granules >> (keys.start >> self.granule_shift) & 1 != 0;
        (!keys.is_empty() && has(self.visible)).then(|| Tile {
            ragged: keys.start < self.common.start || keys.end > self.common.end,
            dense: self.mixed.map(has),
            keys: keys.clone(),
        })
    }
}
