//! Where keys or values lie: in one array, in an engine's pages, or in a cache's.

use std::ops::Range;

use crate::DType;
use crate::real::Real;
use crate::tensor::{Matrix, Plane, Rows, Tensor};

/// Pages that are separate allocations.
pub(crate) trait PageList: Sync {
    fn page(&self, item: usize, index: usize) -> Plane<'_>;
}

enum Place<'a> {
    Array(Tensor<'a>),
    Pages { pages: Tensor<'a>, table: Plane<'a> },
    List { pages: &'a dyn PageList, page_size: usize },
}

/// The keys, or the values, of every item.
pub(crate) struct Store<'a> {
    place: Place<'a>,
    pub dtype: DType,
    pub heads: usize,
    pub width: usize,
}

impl<'a> Store<'a> {
    /// With a table, `[item, page]`, the array's items are pages.
    pub fn new(array: Tensor<'a>, table: Option<Plane<'a>>) -> Self {
        let (dtype, heads, width) = (array.dtype(), array.heads(), array.width());
        let place = match table {
            Some(table) => Place::Pages { pages: array, table },
            None => Place::Array(array),
        };
        Self { place, dtype, heads, width }
    }

    pub fn listed(pages: &'a dyn PageList, dtype: DType, [heads, page_size, width]: [usize; 3]) -> Self {
        Self { place: Place::List { pages, page_size }, dtype, heads, width }
    }

    /// The keys of one item and head.
    pub fn head(&self, item: usize, head: usize) -> Sequence<'_> {
        let whole = if let Place::Array(array) = &self.place { Some(array.item(item)) } else { None };
        Sequence { store: self, whole, item, head }
    }
}

/// The keys or values of one item and head.
#[derive(Clone, Copy)]
pub(crate) struct Sequence<'a> {
    pub store: &'a Store<'a>,
    whole: Option<Plane<'a>>,
    item: usize,
    head: usize,
}

impl<'a> Sequence<'a> {
    /// The array that holds a key, and the key's row in it.
    fn locate(&self, key: usize) -> (Plane<'a>, usize) {
        match &self.store.place {
            Place::Array(array) => (self.whole.unwrap_or_else(|| array.item(self.item)), key),
            Place::Pages { pages, table } => {
                let page = table.get::<f64>(0, self.item, key / pages.rows());
                (pages.item(page as usize), key % pages.rows())
            }
            Place::List { pages, page_size } => (pages.page(self.item, key / page_size), key % page_size),
        }
    }

    /// Fills `list` with these keys' rows.
    pub fn list<'r>(&self, keys: Range<usize>, list: &'r mut Rows<'a>) -> &'r Rows<'a> {
        list.clear();
        if let Some(whole) = self.whole.as_ref().filter(|_| !keys.is_empty()) {
            return list.run(whole, self.head, keys);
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

    /// These keys where they lie, if that is in one run of dense rows of `T`.
    pub fn matrix<T: Real>(&self, keys: Range<usize>) -> Option<Matrix<'a, T>> {
        let (plane, row) = self.locate(keys.start);
        if row + keys.len() <= plane.rows() { plane.matrix(self.head, row..row + keys.len()) } else { None }
    }
}
