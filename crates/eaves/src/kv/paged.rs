//! A cache's keys, or its values, in pages that are separate allocations.

use super::page::Page;
use super::{Format, Source, rotate};
use crate::base::{
    Plane, PlaneMut, Real, Result, Rows, RowsMut, Tensor, TensorMut, ViewMut, collected, copied, cut, filled,
    push,
};
use crate::isa::{Isa, KEY_TILE};
use crate::micro::MAX_STRIP;
use crate::spec::each;

/// Tokens in a page: one prefill tile, so that f32 pages are multiplied where they lie.
const PAGE: usize = KEY_TILE;

/// The rows of each item and head. Their owner keeps the lengths.
#[derive(Clone)]
pub(crate) struct PagedRows {
    pub format: Format,
    pub heads: usize,
    /// In numbers.
    pub width: usize,
    /// Rows are stored divided by these: one, or one for each head.
    pub scales: Option<Vec<f64>>,
    /// Whether rows are stored after [`rotate`].
    pub rotated: bool,
    /// For each item.
    pages: Vec<Vec<Page>>,
}

impl PagedRows {
    pub fn new(format: Format, [items, heads, width]: [usize; 3]) -> Result<Self> {
        Ok(Self { format, heads, width, scales: None, rotated: false, pages: filled(items, Vec::new())? })
    }

    /// The pages that hold this many tokens.
    pub fn pages_for(tokens: usize) -> usize {
        tokens.div_ceil(PAGE)
    }

    /// What an item of this many tokens takes to refer to pages that it shares.
    pub fn reference_bytes(tokens: usize) -> usize {
        size_of::<Page>() * Self::pages_for(tokens)
    }

    pub fn page_bytes(&self) -> usize {
        self.format.row_bytes(self.width).saturating_mul(self.heads * PAGE)
    }

    /// The size of the pages, with a shared one counted for each item that has it.
    pub fn bytes(&self) -> usize {
        self.pages.iter().flatten().fold(0, |bytes, page| bytes.saturating_add(size_of_val(page.lines())))
    }

    /// `[B, heads, tokens, width]`
    pub fn dense_shape(&self, tokens: usize) -> [usize; 4] {
        [self.pages.len(), self.heads, tokens, self.width]
    }

    /// The same, with the width in elements.
    pub fn stored_shape(&self, tokens: usize) -> [usize; 4] {
        [self.pages.len(), self.heads, tokens, self.format.elements(self.width)]
    }

    /// `items` items, each of which shares the pages of the one here that `source` names.
    pub fn picked(&self, items: usize, source: &dyn Fn(usize) -> usize) -> Result<Self> {
        let pages = collected((0..items).map(|item| copied(&self.pages[source(item)])))?;
        Ok(Self { pages, scales: self.scales.as_deref().map(copied).transpose()?, ..*self })
    }

    /// Frees the pages past these lengths.
    pub fn truncate(&mut self, lengths: &[usize]) {
        self.pages
            .iter_mut()
            .zip(lengths)
            .for_each(|(pages, &length)| pages.truncate(Self::pages_for(length)));
    }

    /// The page that holds a token, and the token's row in it.
    pub(super) fn locate(&self, item: usize, token: usize) -> (Plane<'_>, usize) {
        let lines = self.pages[item][token / PAGE].lines();
        (Plane::dense(lines, self.format.dtype(), self.page_shape()), token % PAGE)
    }

    fn page_shape(&self) -> [usize; 3] {
        [self.heads, PAGE, self.format.elements(self.width)]
    }

    fn scale(&self, head: usize) -> f64 {
        each(self.scales.as_deref(), head).unwrap_or(1.0)
    }

    /// A page that no other item shares: the one there is, a copy of it, or the next.
    fn own_page(&mut self, item: usize, index: usize) -> Result<PlaneMut<'_>> {
        let (bytes, shape, pages) = (self.page_bytes(), self.page_shape(), &mut self.pages[item]);
        match pages.get_mut(index) {
            Some(page) => page.unshare()?,
            None => push(pages, Page::zeroed(bytes)?)?,
        }
        let lines = pages[index].lines_mut().expect("a page that was just made or unshared");
        Ok(PlaneMut::dense(lines, self.format.dtype(), shape))
    }

    /// Has `store` fill the next `counts` rows of each item, after its first `lengths`, from those of `from`. It gets
    /// a strip of one head at a time, and that head's scale.
    fn extend(
        &mut self,
        from: &Tensor<'_>,
        [lengths, counts]: [&[usize]; 2],
        store: &mut dyn FnMut(&Rows<'_>, RowsMut<'_>, f64),
    ) -> Result<()> {
        let mut list = Rows::new();
        for (item, (&length, count)) in lengths.iter().zip(counts).enumerate() {
            for tokens in cut(length..length + count, MAX_STRIP) {
                let (given, first) = (tokens.start - length..tokens.end - length, tokens.start % PAGE);
                for head in 0..self.heads {
                    let scale = self.scale(head);
                    let (mut page, mut rows) = (self.own_page(item, tokens.start / PAGE)?, Rows::new());
                    store(
                        list.clear().run(&from.item(item), head, given.clone()),
                        page.list(&mut rows, head..head + 1, first..first + tokens.len()),
                        scale,
                    );
                }
            }
        }
        Ok(())
    }

    /// Has `load` fill all of `to` likewise. It gets no stored rows for those past each length.
    fn visit(
        &self,
        to: &mut ViewMut<'_>,
        lengths: &[usize],
        load: &mut dyn FnMut(&Rows<'_>, RowsMut<'_>, f64),
    ) {
        let (to, source) = (TensorMut::new(to, Tensor::whole(to.view())), Source::cached(self));
        let (mut stored, mut list) = (Rows::new(), Rows::new());
        for (item, &length) in lengths.iter().enumerate() {
            // SAFETY: the view is borrowed mutably, and this is its only claim.
            let mut plane = unsafe { to.claim(item) };
            for tokens in cut(0..to.layout().rows(), MAX_STRIP) {
                for head in 0..self.heads {
                    load(
                        source.head(item, head).list(tokens.start..tokens.end.min(length), &mut stored),
                        plane.list(&mut list, head..head + 1, tokens.clone()),
                        self.scale(head),
                    );
                }
            }
        }
    }

    /// Stores the first `counts` rows of each item after its first `lengths`.
    pub fn write<T: Real>(
        &mut self,
        isa: &Isa<T>,
        from: &Tensor<'_>,
        lengths: &[usize],
        counts: &[usize],
    ) -> Result<()> {
        let (routines, stride) = (isa.routines, isa.geometry.padded(self.width));
        let (width, rotated) = (self.width, self.rotated);
        let mut buffer = filled(from.rows().min(MAX_STRIP) * stride, T::ZERO)?;
        self.extend(from, [lengths, counts], &mut |given, stored, scale| {
            routines.widen(given, T::ONE, &mut buffer, stride);
            if rotated {
                rotate(&mut buffer[..given.starts().len() * stride], stride, width);
            }
            routines.narrow(&buffer, stride, &[T::of(1.0 / scale); MAX_STRIP], &stored);
        })
    }

    /// As [`write`](Self::write), for rows that are in the stored form already.
    pub fn write_stored(&mut self, from: &Tensor<'_>, lengths: &[usize], counts: &[usize]) -> Result<()> {
        self.extend(from, [lengths, counts], &mut |given, mut stored, _| stored.copy_from(given))
    }

    /// Copies the real rows out, with zeros past each length.
    pub fn read<T: Real>(&self, isa: &Isa<T>, to: &mut ViewMut<'_>, lengths: &[usize]) -> Result<()> {
        let (routines, stride) = (isa.routines, isa.geometry.padded(self.width));
        let mut buffer = filled(MAX_STRIP * stride, T::ZERO)?;
        self.visit(to, lengths, &mut |stored, real, scale| {
            let (held, beyond) = buffer.split_at_mut(stored.starts().len() * stride);
            beyond.fill(T::ZERO);
            routines.widen(stored, T::of(scale), held, stride);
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
