//! The rows of scores that go through the keys together.

use std::ops::Range;

use crate::base::{Plane, Rows};

/// Some rows of a group of heads that share keys and values (GQA). Row `r` is query `r / group` of head
/// `first_head + r % group`, so that neighbouring rows see nearly the same keys.
#[derive(Clone)]
pub(crate) struct Queries {
    pub first_head: usize,
    pub group: usize,
    pub rows: Range<usize>,
    /// How many neighbouring key heads it covers. Each has a group with these rows, after that of the one before.
    pub kv_heads: usize,
}

impl Queries {
    pub fn new(first_head: usize, group: usize, rows: Range<usize>) -> Self {
        Self { first_head, group, rows, kv_heads: 1 }
    }

    pub fn len(&self) -> usize {
        self.rows.len() * self.kv_heads
    }

    /// The rows of each key head's group, apart.
    #[inline]
    pub fn groups(&self) -> impl Iterator<Item = Self> {
        (0..self.kv_heads)
            .map(|index| Self::new(self.first_head + index * self.group, self.group, self.rows.clone()))
    }

    pub fn heads(&self) -> Range<usize> {
        self.first_head..self.first_head + self.group * self.kv_heads
    }

    /// The queries that any row has.
    pub fn indices(&self) -> Range<usize> {
        match self.group {
            1 => self.rows.clone(),
            group => self.rows.start / group..self.rows.end.div_ceil(group),
        }
    }

    /// Fills `list` with these queries' rows of an array.
    #[inline]
    pub fn list<'r, 'a>(&self, plane: &Plane<'a>, list: &'r mut Rows<'a>) -> &'r Rows<'a> {
        list.clear();
        if self.group == 1 {
            return list.runs(plane, self.heads(), self.rows.clone());
        }
        for group in self.groups() {
            list.interleave(plane, group.heads(), group.rows);
        }
        list
    }

    /// The head and query of each row.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let (mut first, group, rows) = (self.first_head, self.group, self.rows.len());
        let start = (self.rows.start % group, self.rows.start / group);
        let ((mut member, mut query), mut left) = (start, rows);
        (0..self.len()).map(move |_| {
            let row = (first + member, query);
            (member, left) = (member + 1, left - 1);
            if left == 0 {
                (first, (member, query), left) = (first + group, start, rows);
            } else if member == group {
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
