//! Where keys or values lie: in one array, in an engine's pages, or in a cache's.

use std::ops::Range;

use super::{Format, PagedRows};
use crate::base::{DType, Matrix, Plane, Real, Result, Rows, Tensor, ensure};
use crate::spec::{Spec, each};

enum Place<'a> {
    Array(Tensor<'a>),
    Pages { pages: Tensor<'a>, table: Plane<'a> },
    Cache(&'a PagedRows),
}

/// The keys, or the values, of every item.
pub(crate) struct Source<'a> {
    place: Place<'a>,
    pub format: Format,
    /// The numbers in a row, of which a block has 32.
    pub width: usize,
}

impl<'a> Source<'a> {
    /// With a table, `[item, page]`, the array's items are pages.
    pub fn new(array: Tensor<'a>, format: Format, table: Option<Plane<'a>>) -> Self {
        let width = array.numbers();
        let place = match table {
            Some(table) => Place::Pages { pages: array, table },
            None => Place::Array(array),
        };
        Self { place, format, width }
    }

    pub fn cached(rows: &'a PagedRows) -> Self {
        Self { place: Place::Cache(rows), format: rows.format, width: rows.width }
    }

    /// Whether a token's heads lie side by side.
    pub fn is_token_major(&self) -> bool {
        match &self.place {
            Place::Array(array) | Place::Pages { pages: array, .. } => array.heads_adjoin(),
            Place::Cache(_) => false,
        }
    }

    /// The keys of one item and head.
    pub fn head(&self, item: usize, head: usize) -> Sequence<'_> {
        let whole = if let Place::Array(array) = &self.place { Some(array.item(item)) } else { None };
        Sequence { source: self, whole, item, head, picks: None }
    }
}

/// The keys or values of one item and head.
#[derive(Clone, Copy)]
pub(crate) struct Sequence<'a> {
    pub source: &'a Source<'a>,
    whole: Option<Plane<'a>>,
    item: usize,
    head: usize,
    /// Where each key is stored, if it has only some of those.
    picks: Option<&'a [u32]>,
}

impl<'a> Sequence<'a> {
    /// The sequence of the head that is this many further on.
    #[inline]
    pub fn skip_heads(&self, heads: usize) -> Self {
        Self { head: self.head + heads, ..*self }
    }

    /// The sequence of only these keys, if any are given.
    #[inline]
    pub fn picking(self, picks: Option<&'a [u32]>) -> Self {
        Self { picks, ..self }
    }

    /// The array that holds a stored key, and the key's row in it.
    fn locate(&self, key: usize) -> (Plane<'a>, usize) {
        match &self.source.place {
            Place::Array(array) => (self.whole.unwrap_or_else(|| array.item(self.item)), key),
            Place::Pages { pages, table } => {
                (pages.item(table.index(self.item, key / pages.rows())), key % pages.rows())
            }
            Place::Cache(rows) => rows.locate(self.item, key),
        }
    }

    /// Fills `list` with these keys' rows.
    pub fn list<'r>(&self, keys: Range<usize>, list: &'r mut Rows<'a>) -> &'r Rows<'a> {
        list.clear();
        if let Some(picks) = self.picks {
            self.list_picked(picks.get(keys).unwrap_or_default(), list);
            return list;
        }
        if let Some(whole) = self.whole.as_ref().filter(|_| !keys.is_empty()) {
            return list.run(whole, self.head, keys);
        }
        if let Place::Pages { pages, table } = &self.source.place {
            list.paged(pages, (table, self.item), self.head, keys);
            return list;
        }
        let mut key = keys.start;
        while key < keys.end {
            let (plane, row) = self.locate(key);
            let count = (keys.end - key).min(plane.rows() - row).max(1);
            list.run(&plane, self.head, row..row + count);
            key += count;
        }
        list
    }

    #[inline(never)]
    fn list_picked(&self, picks: &[u32], list: &mut Rows<'a>) {
        if let Some(whole) = &self.whole {
            return list.picked(whole, self.head, picks);
        }
        for (plane, row) in picks.iter().map(|&key| self.locate(key as usize)) {
            list.run(&plane, self.head, row..row + 1);
        }
    }

    /// Lists these keys of this many heads, one after another, to prefetch them. Of pages or picks, only the first head is listed.
    pub fn list_heads(&self, heads: usize, keys: Range<usize>, list: &mut Rows<'a>) {
        match (&self.whole, self.picks) {
            (Some(whole), None) => _ = list.clear().runs(whole, self.head..self.head + heads, keys),
            _ => _ = self.list(keys, list),
        }
    }

    /// These keys where they lie, if that is in one run; see [`Plane::matrix`].
    #[inline]
    pub fn matrix<T: Real>(&self, keys: Range<usize>, dtype: DType) -> Option<Matrix<'a, T>> {
        let page;
        // Copying the whole array's plane would show in the time of a small head.
        let (plane, row) = match &self.whole {
            Some(whole) => (whole, keys.start),
            None => {
                page = self.locate(keys.start);
                (&page.0, page.1)
            }
        };
        let is_one_run = self.picks.is_none() && row + keys.len() <= plane.rows();
        is_one_run.then(|| plane.matrix(self.head, row..row + keys.len(), dtype))?
    }
}

/// Checks that each entry of a page table that is in use names one of `pages` pages.
pub(crate) fn check_pages(spec: &Spec<'_>, table: &Tensor<'_>, [pages, page_size]: [usize; 2]) -> Result<()> {
    // An entry that is broadcast is checked once, however often it repeats.
    let (lengths, entries) = (spec.variant.kv_lens, table.item(0));
    let one_length = lengths.is_some_and(|lengths| lengths.len() == 1);
    for item in 0..if one_length { table.distinct().rows() } else { spec.items } {
        let used = (each(lengths, item).unwrap_or(0) as usize).div_ceil(page_size.max(1));
        for index in 0..if table.repeats_along_rows() { used.min(1) } else { used } {
            ensure!(
                entries.index(item, index) < pages,
                Value,
                "page_table[{item}, {index}] is {}, but k and v have {pages} pages",
                entries.get::<f64>(0, item, index) as i64
            );
        }
    }
    Ok(())
}
