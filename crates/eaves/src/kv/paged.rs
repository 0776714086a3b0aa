//! A cache's keys, or its values, in pages that are separate allocations.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use super::center::Keys;
use super::page::Page;
use super::{Format, Source, rotate};
use crate::base::{
    Plane, PlaneMut, Real, Result, Rows, RowsMut, Tensor, TensorMut, ViewMut, collected, copied, cut, error,
    filled, push,
};
use crate::exec::{Scratch, Team};
use crate::isa::{Isa, KEY_TILE};
use crate::micro::MAX_STRIP;
use crate::spec::each;

/// Tokens in a page: one prefill tile, so that f32 pages are multiplied where they lie.
const PAGE: usize = KEY_TILE;
/// Storing a number in a new page takes as long as this many multiply-adds.
const CONVERSION_WORK: f64 = 8.0;

/// Which rows of an array of `[items, heads, tokens, width]`, or of `[heads, tokens, width]` with one item after another,
/// an append takes: `added` for each item, which go after those `held`.
#[derive(Clone, Copy)]
pub(crate) struct Counts<'a> {
    pub held: &'a [usize],
    pub added: &'a [usize],
    pub packed: bool,
}

type Store<'a> = dyn Fn(&Rows<'_>, RowsMut<'_>, [usize; 2], &mut Scratch) -> Result<()> + Sync + 'a;

/// What an append adds to one page.
struct PageAppend<'p> {
    item: usize,
    /// Counted from the start of the item's first page.
    tokens: Range<usize>,
    /// The row of the given array that has the first of them.
    first_row: usize,
    /// The page that is partly filled already, or else the one that the task makes.
    held: Option<&'p mut Page>,
    made: Option<Page>,
}

/// A head that is to have another centre.
pub(crate) struct Move {
    item: usize,
    head: usize,
    center: Vec<f32>,
}

/// The rows of each item and head. Their owner keeps the lengths.
#[derive(Clone)]
pub(crate) struct PagedRows {
    /// `k` or `v`, for messages.
    pub name: char,
    pub format: Format,
    pub heads: usize,
    /// The numbers in a row, of which a block has 32.
    pub width: usize,
    /// Rows are stored divided by these: one, or one for each head.
    pub scales: Option<Vec<f64>>,
    /// Whether rows are stored after [`rotate`].
    pub rotated: bool,
    /// Whether appends choose centres.
    pub centered: bool,
    /// `[item][head][width]`, taken from rows after any rotation. It may be empty while all are zero.
    pub centers: Vec<f32>,
    items: Vec<Item>,
}

#[derive(Clone, Default)]
struct Item {
    pages: Vec<Page>,
    /// The rows of the first page whose tokens were dropped.
    dropped: usize,
}

impl Item {
    /// A token's page, and its row there.
    fn place(&self, token: usize) -> (usize, usize) {
        ((self.dropped + token) / PAGE, (self.dropped + token) % PAGE)
    }

    fn pages_for(&self, tokens: usize) -> usize {
        (self.dropped + tokens).div_ceil(PAGE)
    }

    fn truncate(&mut self, length: usize) {
        self.dropped = if length == 0 { 0 } else { self.dropped };
        self.pages.truncate(self.pages_for(length));
    }
}

impl PagedRows {
    pub fn new(name: char, format: Format, [items, heads, width]: [usize; 3]) -> Result<Self> {
        let (items, centers) = (filled(items, Item::default())?, Vec::new());
        Ok(Self { name, format, heads, width, scales: None, rotated: false, centered: false, centers, items })
    }

    /// The pages that would hold this many tokens of an item.
    pub fn pages_for(&self, item: usize, tokens: usize) -> usize {
        self.items[item].pages_for(tokens)
    }

    /// What a copy of an item takes to refer to its pages.
    pub fn reference_bytes(&self, item: usize) -> usize {
        size_of_val(self.items[item].pages.as_slice())
    }

    pub fn page_bytes(&self) -> usize {
        self.format.row_bytes(self.width).saturating_mul(self.heads * PAGE)
    }

    /// The size of the pages, with a shared one counted for each item that has it.
    pub fn bytes(&self) -> usize {
        let pages = self.items.iter().flat_map(|item| &item.pages);
        pages.fold(0, |bytes, page| bytes.saturating_add(size_of_val(page.lines())))
    }

    /// `[B, heads, tokens, width]`
    pub fn dense_shape(&self, tokens: usize) -> [usize; 4] {
        [self.items.len(), self.heads, tokens, self.width]
    }

    /// [`dense_shape`](Self::dense_shape), with the width in elements.
    pub fn stored_shape(&self, tokens: usize) -> [usize; 4] {
        [self.items.len(), self.heads, tokens, self.format.elements(self.width)]
    }

    /// `items` items, each of which shares the pages of the one here that `source` names.
    pub fn picked(&self, items: usize, source: &dyn Fn(usize) -> usize) -> Result<Self> {
        let shared = |item: &Item| Ok(Item { pages: copied(&item.pages)?, ..*item });
        let size = self.heads * self.width;
        let mut centers = filled(if self.centers.is_empty() { 0 } else { items.saturating_mul(size) }, 0.0)?;
        for (item, own) in centers.chunks_mut(size).enumerate() {
            own.copy_from_slice(&self.centers[source(item) * size..][..size]);
        }
        let items = collected((0..items).map(|item| shared(&self.items[source(item)])))?;
        Ok(Self { items, centers, scales: self.scales.as_deref().map(copied).transpose()?, ..*self })
    }

    /// Frees the pages past these lengths.
    pub fn truncate(&mut self, lengths: &[usize]) {
        self.items.iter_mut().zip(lengths).for_each(|(item, &length)| item.truncate(length));
    }

    /// Makes this token an item's first, and frees the pages before it.
    pub fn start_at(&mut self, item: usize, token: usize) {
        let item = &mut self.items[item];
        let (page, row) = item.place(token);
        item.pages.drain(..page);
        item.dropped = row;
    }

    /// Forgets the centres of empty items, which are all that is left of their keys.
    pub fn clear_centers(&mut self, lengths: &[usize]) {
        let items = self.centers.chunks_mut(self.heads * self.width).zip(lengths);
        items.filter(|(_, length)| **length == 0).for_each(|(centers, _)| centers.fill(0.0));
    }

    /// Empty where it is known to be zero.
    pub fn center(&self, item: usize, head: usize) -> &[f32] {
        let first = (item * self.heads + head) * self.width;
        self.centers.get(first..first + self.width).unwrap_or_default()
    }

    /// The page that holds a token, and the token's row in it.
    pub(super) fn locate(&self, item: usize, token: usize) -> (Plane<'_>, usize) {
        let item = &self.items[item];
        let (page, row) = item.place(token);
        (Plane::dense(item.pages[page].lines(), self.format.dtype(), self.page_shape()), row)
    }

    fn page_shape(&self) -> [usize; 3] {
        [self.heads, PAGE, self.format.elements(self.width)]
    }

    pub(super) fn scale(&self, head: usize) -> f64 {
        each(self.scales.as_deref(), head).unwrap_or(1.0)
    }

    /// As [`locate`](Self::locate), in a page that no other item shares: the one there is, or a copy of it.
    fn locate_own(&mut self, item: usize, token: usize) -> Result<(PlaneMut<'_>, usize)> {
        let (shape, item) = (self.page_shape(), &mut self.items[item]);
        let (page, row) = item.place(token);
        Ok((PlaneMut::dense(item.pages[page].unshared()?, self.format.dtype(), shape), row))
    }

    /// Has `store` fill the rows that an append adds. It gets a strip of one head at a time, with its item and head.
    /// Each page is a task, whose thread is then the first to touch its memory.
    fn extend(
        &mut self,
        from: &Tensor<'_>,
        counts: Counts<'_>,
        team: Team<'_>,
        store: &Store<'_>,
    ) -> Result<()> {
        let (bytes, shape, dtype) = (self.page_bytes(), self.page_shape(), self.format.dtype());
        let (mut appends, mut start, mut added) = (Vec::new(), 0, 0.0);
        for (item, (own, (&length, &count))) in
            self.items.iter_mut().zip(counts.held.iter().zip(counts.added)).enumerate()
        {
            // An append that unwound may have left spare pages.
            own.truncate(length);
            let end = own.dropped + length;
            let mut held = own.pages.get_mut(end / PAGE);
            for tokens in cut(end..end + count, PAGE) {
                let first_row = start + tokens.start - end;
                push(&mut appends, PageAppend { item, tokens, first_row, held: held.take(), made: None })?;
            }
            (start, added) = (start + if counts.packed { count } else { 0 }, added + count as f64);
        }
        let team = team.sized_for(added * (self.heads * self.width) as f64 * CONVERSION_WORK);
        team.share_out(appends.iter_mut(), &|_, append, scratch| {
            let page = match &mut append.held {
                Some(page) => page,
                None => append.made.insert(Page::zeroed(bytes)?),
            };
            let (mut page, mut lists) =
                (PlaneMut::dense(page.unshared()?, dtype, shape), [Rows::new(), Rows::new()]);
            let (plane, [given, stored]) =
                (from.item(if counts.packed { 0 } else { append.item }), &mut lists);
            for tokens in cut(append.tokens.clone(), MAX_STRIP) {
                let (row, first) =
                    (append.first_row + tokens.start - append.tokens.start, tokens.start % PAGE);
                for head in 0..shape[0] {
                    store(
                        given.clear().run(&plane, head, row..row + tokens.len()),
                        page.list(stored, head..head + 1, first..first + tokens.len()),
                        [append.item, head],
                        scratch,
                    )?;
                }
            }
            Ok(())
        })?;
        let made = collected(appends.into_iter().filter_map(|append| Some(Ok((append.item, append.made?)))))?;
        made.into_iter().try_for_each(|(item, page)| push(&mut self.items[item].pages, page))
    }

    /// Has `load` fill all of `to` likewise. It gets no stored rows for those past each length.
    fn visit(
        &self,
        to: &mut ViewMut<'_>,
        lengths: &[usize],
        load: &mut dyn FnMut(&Rows<'_>, RowsMut<'_>, [usize; 2]),
    ) {
        let packed = to.shape().len() == 3;
        let (to, source) = (TensorMut::new(to, Tensor::whole(to.view())), Source::cached(self));
        let (mut stored, mut list, mut start) = (Rows::new(), Rows::new(), 0);
        for (item, &length) in lengths.iter().enumerate() {
            // SAFETY: the view is borrowed mutably, and this is its only claim.
            let mut plane = unsafe { to.claim(if packed { 0 } else { item }) };
            for tokens in cut(0..if packed { length } else { to.layout().rows() }, MAX_STRIP) {
                for head in 0..self.heads {
                    load(
                        source.head(item, head).list(tokens.start..tokens.end.min(length), &mut stored),
                        plane.list(&mut list, head..head + 1, start + tokens.start..start + tokens.end),
                        [item, head],
                    );
                }
            }
            start += if packed { length } else { 0 };
        }
    }

    /// Stores an append's rows. One that would overflow is an error, whatever its centre.
    pub fn write<T: Real>(
        &mut self,
        isa: &Isa<T>,
        from: &Tensor<'_>,
        counts: Counts<'_>,
        team: Team<'_>,
    ) -> Result<()> {
        let (routines, stride) = (isa.routines, isa.geometry.padded(self.width));
        let may_overflow = self.rotated || self.scales.is_some() || !self.format.has_range_of(from.dtype());
        // The pages are lent out for writing, and the rest is read meanwhile.
        let (scales, centers) = (self.scales.take(), std::mem::take(&mut self.centers));
        let form = Self { scales, centers, items: Vec::new(), ..*self };
        let store: &Store<'_> = &|given, stored, [item, head], scratch| {
            let ([rows], factor) =
                (scratch.carve([given.starts().len() * stride])?, T::of(1.0 / form.scale(head)));
            routines.widen(given, T::ONE, rows, stride);
            if form.rotated {
                rotate(rows, stride, form.width);
            }
            if may_overflow {
                form.check_range(rows, head)?;
            }
            shift(rows, stride, form.center(item, head), -T::ONE);
            routines.narrow(rows, stride, &[factor; MAX_STRIP], &stored);
            Ok(())
        };
        // The caller's executor or interrupt check may panic.
        let written = catch_unwind(AssertUnwindSafe(|| self.extend(from, counts, team, store)));
        (self.scales, self.centers) = (form.scales, form.centers);
        written.unwrap_or_else(|panic| resume_unwind(panic))
    }

    fn check_range<T: Real>(&self, rows: &[T], head: usize) -> Result<()> {
        let (name, scale, largest) = (self.name, self.scale(head), self.format.largest());
        let Some(number) = self.format.overflowing(rows, T::of(1.0 / scale)) else { return Ok(()) };
        Err(error!(
            Value,
            "{name} holds {:?}{}, but {} holds at most {:?} times {name}_scale, which is {scale:?} for head {head}; \
             use a larger {name}_scale, or a type with more range",
            number as f32,
            if self.rotated { " once rotated" } else { "" },
            self.format.dtype(),
            largest as f32
        ))
    }

    /// As [`write`](Self::write), for rows that are in the stored form already.
    pub fn write_stored(&mut self, from: &Tensor<'_>, counts: Counts<'_>, team: Team<'_>) -> Result<()> {
        self.extend(from, counts, team, &|given, mut stored, _, _| {
            stored.copy_from(given);
            Ok(())
        })
    }

    /// One of an append's rows, with any rotation.
    pub(super) fn load_given(
        &self,
        isa: &Isa<f32>,
        from: &Plane<'_>,
        [head, index]: [usize; 2],
        row: &mut [f32],
    ) {
        isa.routines.widen(Rows::new().run(from, head, index..index + 1), 1.0, row, row.len());
        if self.rotated {
            rotate(row, row.len(), self.width);
        }
    }

    /// A row that is held, with its centre and any rotation.
    pub(super) fn load_held(&self, isa: &Isa<f32>, [item, head, token]: [usize; 3], row: &mut [f32]) {
        let ((page, index), stride) = (self.locate(item, token), row.len());
        isa.routines.widen(
            Rows::new().run(&page, head, index..index + 1),
            self.scale(head) as f32,
            row,
            stride,
        );
        shift(row, stride, self.center(item, head), 1.0);
    }

    /// The centres that should move before an append.
    pub fn moves(&self, isa: &Isa<f32>, from: &Tensor<'_>, counts: Counts<'_>) -> Result<Vec<Move>> {
        let (mut moves, mut row) = (Vec::new(), filled(isa.geometry.padded(self.width), 0.0)?);
        for (item, (&held, &added)) in counts.held.iter().zip(counts.added).enumerate() {
            for head in 0..if added == 0 { 0 } else { self.heads } {
                let keys = Keys { pages: self, isa, given: from.item(item), item, head, held, added };
                let present = self.center(item, head).iter().chain(std::iter::repeat(&0.0));
                match keys.better_center(&mut row)? {
                    Some(center) if center.iter().zip(present).any(|(new, old)| new != old) => {
                        push(&mut moves, Move { item, head, center })?;
                    }
                    _ => {}
                }
            }
        }
        Ok(moves)
    }

    /// Rounds a head's rows again, relative to another centre.
    pub fn recenter(
        &mut self,
        isa: &Isa<f32>,
        Move { item, head, center }: Move,
        lengths: &[usize],
    ) -> Result<()> {
        if self.centers.is_empty() {
            self.centers = filled(self.items.len().saturating_mul(self.heads * self.width), 0.0)?;
        }
        let (stride, factor) = (isa.geometry.padded(self.width), (1.0 / self.scale(head)) as f32);
        let mut row = filled(stride, 0.0)?;
        for token in 0..lengths[item] {
            self.load_held(isa, [item, head, token], &mut row);
            shift(&mut row, stride, &center, -1.0);
            self.check_range(&row, head)?;
            let (mut page, index) = self.locate_own(item, token)?;
            isa.routines.narrow(
                &row,
                stride,
                &[factor],
                &page.list(&mut Rows::new(), head..head + 1, index..index + 1),
            );
        }
        self.centers[(item * self.heads + head) * self.width..][..self.width].copy_from_slice(&center);
        Ok(())
    }

    /// Copies the real rows out, with zeros past each length.
    pub fn read<T: Real>(&self, isa: &Isa<T>, to: &mut ViewMut<'_>, lengths: &[usize]) -> Result<()> {
        let (routines, stride) = (isa.routines, isa.geometry.padded(self.width));
        let mut buffer = filled(MAX_STRIP * stride, T::ZERO)?;
        self.visit(to, lengths, &mut |stored, real, [item, head]| {
            let (held, beyond) = buffer.split_at_mut(stored.starts().len() * stride);
            beyond.fill(T::ZERO);
            routines.widen(stored, T::of(self.scale(head)), held, stride);
            shift(held, stride, self.center(item, head), T::ONE);
            if self.rotated {
                rotate(held, stride, self.width);
            }
            routines.narrow(&buffer, stride, &[T::ONE; MAX_STRIP], &real);
        });
        Ok(())
    }

    /// As [`read`](Self::read), but leaves the rows in the stored form.
    pub fn read_stored(&self, to: &mut ViewMut<'_>, lengths: &[usize]) {
        self.visit(to, lengths, &mut |stored, mut copy, _| copy.copy_from(stored));
    }
}

/// Adds `sign` times a centre to each row.
fn shift<T: Real>(rows: &mut [T], stride: usize, center: &[f32], sign: T) {
    if center.iter().any(|&number| number != 0.0) {
        for row in rows.chunks_exact_mut(stride) {
            row.iter_mut().zip(center).for_each(|(number, &center)| *number += sign * T::of_f32(center));
        }
    }
}
