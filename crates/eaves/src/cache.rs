//! Keys and values that grow in place.

mod page;

use std::fmt;

use page::Page;

use crate::attention::solve;
use crate::error::{ensure, error};
use crate::exec::{check_room, collected, filled, reserve, with_float_state};
use crate::micro::compiled::DOUBLE;
use crate::micro::{Routines, STRIP};
use crate::problem::{
    LONGEST, PageList, Problem, Store, WIDEST, check_apart, check_like, check_scales, each,
};
use crate::real::Real;
use crate::tensor::{Plane, PlaneMut, Rows, Tensor, TensorMut};
use crate::visibility::{KEY_TILE, cut};
use crate::{DType, Options, Outputs, Result, View, ViewMut, default_backend};

/// Tokens in a page: one prefill tile, so that f32 pages are multiplied where they lie.
const PAGE: usize = KEY_TILE;
/// Each item takes memory even while it is empty.
const MOST_ITEMS: usize = 1 << 24;

/// The keys and values of a batch of sequences, in pages, so that growing copies nothing.
///
/// Clones, and items that [`reorder`](Self::reorder) repeats, share pages until one writes to them. A call
/// that fails, for lack of memory too, leaves the cache as it was.
#[derive(Clone)]
pub struct KvCache {
    lengths: Vec<usize>,
    /// The keys and the values.
    halves: [Half; 2],
}

#[derive(Clone)]
struct Half {
    name: &'static str,
    dtype: DType,
    /// Of one page: `[heads, PAGE, width]`.
    shape: [usize; 3],
    scales: Option<Vec<f64>>,
    /// For each item.
    pages: Vec<Vec<Page>>,
}

impl PageList for Half {
    fn page(&self, item: usize, index: usize) -> Plane<'_> {
        Plane::dense(self.pages[item][index].lines(), self.dtype, self.shape)
    }
}

/// Runs `$body` with the loops for the cache's type, keeping denormals whatever the caller's state.
macro_rules! converting {
    ($dtype:expr, |$routines:ident| $body:expr) => {{
        let (double, single, mut result) =
            ($dtype == DType::F64, default_backend()?.tables()?.routines, Ok(()));
        with_float_state(false, &mut || {
            result = if double {
                let $routines = DOUBLE;
                $body
            } else {
                let $routines = single;
                $body
            }
        });
        result
    }};
}

impl KvCache {
    /// An empty cache that stores f32, bf16, f16, fp8 or f64.
    pub fn new(
        batch: usize,
        kv_heads: usize,
        head_dim: usize,
        value_dim: usize,
        dtype: DType,
    ) -> Result<Self> {
        ensure!(
            dtype.is_wide_float() || dtype.is_fp8(),
            Type,
            "dtype is {dtype}, but must be f32, bf16, f16, f64 or fp8"
        );
        for (name, size) in [("kv_heads", kv_heads), ("head_dim", head_dim), ("value_dim", value_dim)] {
            ensure!((1..=WIDEST).contains(&size), Value, "{name} is {size}, but must be from 1 to {WIDEST}");
        }
        ensure!(batch <= MOST_ITEMS, Value, "batch is {batch}, but the limit is {MOST_ITEMS}");
        let half = |name, width| {
            Ok(Half {
                name,
                dtype,
                shape: [kv_heads, PAGE, width],
                scales: None,
                pages: filled(batch, Vec::new())?,
            })
        };
        Ok(Self { lengths: filled(batch, 0)?, halves: [half("k", head_dim)?, half("v", value_dim)?] })
    }

    /// Stores keys and values divided by these: one scale, or one for each head. fp8 saturates beyond its
    /// range. The cache must be empty.
    pub fn with_scales(mut self, k_scale: Option<&[f64]>, v_scale: Option<&[f64]>) -> Result<Self> {
        ensure!(
            self.longest() == 0,
            Value,
            "the cache holds tokens, but scales can be set only while it is empty"
        );
        check_scales("k_scale", k_scale, self.kv_heads(), self.dtype())?;
        check_scales("v_scale", v_scale, self.kv_heads(), self.dtype())?;
        for (half, scales) in self.halves.iter_mut().zip([k_scale, v_scale]) {
            half.scales = scales.map(copied).transpose()?;
        }
        Ok(self)
    }

    /// Like `clone`, but gives an error where that would abort for lack of memory.
    pub fn try_clone(&self) -> Result<Self> {
        self.picked(self.lengths.len(), &|item| item)
    }

    /// A cache of `items` items, each of which is the one of this cache that `source` names.
    fn picked(&self, items: usize, source: &dyn Fn(usize) -> usize) -> Result<Self> {
        let lengths = collected((0..items).map(|item| Ok(self.lengths[source(item)])))?;
        check_room(lengths.iter().map(|length| 2 * size_of::<Page>() * length.div_ceil(PAGE)).sum())?;
        let [k, v] = self.halves.each_ref().map(|half| {
            let pages = collected((0..items).map(|item| copied(&half.pages[source(item)])))?;
            Ok(Half { pages, scales: half.scales.as_deref().map(copied).transpose()?, ..*half })
        });
        Ok(Self { lengths, halves: [k?, v?] })
    }

    /// The tokens of each item.
    pub fn lengths(&self) -> &[usize] {
        &self.lengths
    }

    /// The stored type.
    pub fn dtype(&self) -> DType {
        self.halves[0].dtype
    }

    /// The heads of keys and of values.
    pub fn kv_heads(&self) -> usize {
        self.halves[0].shape[0]
    }

    /// The width of a key.
    pub fn head_dim(&self) -> usize {
        self.halves[0].shape[2]
    }

    /// The width of a value.
    pub fn value_dim(&self) -> usize {
        self.halves[1].shape[2]
    }

    /// The size of the pages, with a shared one counted for each item that has it.
    pub fn bytes(&self) -> usize {
        let pages = self.halves.iter().flat_map(|half| half.pages.iter().flatten());
        pages.fold(0, |bytes, page| bytes.saturating_add(size_of_val(page.lines())))
    }

    fn longest(&self) -> usize {
        self.lengths.iter().copied().max().unwrap_or(0)
    }

    /// Checks one count, or one for each item, against each item's limit.
    fn counts(&self, name: &str, given: &[i64], limit: impl Fn(usize) -> usize) -> Result<Vec<usize>> {
        let items = self.lengths.len();
        ensure!(
            given.len() == 1 || given.len() == items,
            Value,
            "{name} has {} values, but needs 1, or one for each of {items} items",
            given.len()
        );
        let check = |item| {
            let (count, limit) = (each(Some(given), item).unwrap_or(0), limit(item));
            ensure!(
                (0..=limit as i64).contains(&count),
                Value,
                "{name} is {count} for item {item}, but must be from 0 to {limit}"
            );
            Ok(count as usize)
        };
        collected((0..items).map(check))
    }

    /// Adds tokens, `[B, Hkv, n, width]`, after each item's last. With `counts`, only that many of each item's
    /// are added.
    pub fn append(&mut self, k: &View<'_>, v: &View<'_>, counts: Option<&[i64]>) -> Result<()> {
        let tokens = k.shape().get(2).copied().unwrap_or(0);
        for (half, view) in self.halves.iter().zip([k, v]) {
            check_like(half.name, view, &half.dense_shape(tokens))?;
        }
        let counts = self.counts("counts", counts.unwrap_or(&[tokens as i64]), |_| tokens)?;
        let mut new_pages = 0;
        for (&length, count) in self.lengths.iter().zip(&counts) {
            let end = length + count;
            ensure!(
                end <= LONGEST,
                Value,
                "k would make an item {end} tokens long, but the limit is {LONGEST}"
            );
            new_pages += end.div_ceil(PAGE) - length.div_ceil(PAGE);
        }
        check_room(new_pages.saturating_mul(self.halves[0].page_bytes() + self.halves[1].page_bytes()))?;
        // Until the lengths change, nothing written here can be seen.
        let written = self.halves.iter_mut().zip([k, v]).try_for_each(|(half, view)| {
            converting!(half.dtype, |routines| half.write(
                routines,
                &Tensor::whole(view),
                &self.lengths,
                &counts
            ))
        });
        match written {
            Ok(()) => self.lengths.iter_mut().zip(counts).for_each(|(length, count)| *length += count),
            Err(_) => self.free_spare_pages(),
        }
        written
    }

    /// [`attention`](crate::attention) of `q`, `[B, H, L, E]`, over what the cache holds. For a mask or bias,
    /// S is the longest length. The options may not set lengths, pages, packing or scales.
    pub fn attend<'a>(
        &self,
        q: &View<'_>,
        outputs: impl Into<Outputs<'a>>,
        options: &Options<'_>,
    ) -> Result<()> {
        self.attend_into(q, &outputs.into(), options)
    }

    fn attend_into(&self, q: &View<'_>, outputs: &Outputs<'_>, options: &Options<'_>) -> Result<()> {
        let (items, shape) = (self.lengths.len(), q.shape());
        ensure!(
            shape.len() == 4 && shape[0] == items,
            Value,
            "q has shape {shape:?}, but the cache needs [{items}, heads, length, width]"
        );
        let own = options.kv_lens.is_some()
            || options.page_table.is_some()
            || options.varlen.is_some()
            || options.k_scale.or(options.v_scale).is_some();
        ensure!(
            !own,
            Value,
            "kv_lens, page_table, cu_seqlens, k_scale and v_scale cannot be given, because the cache has its own"
        );
        let lengths = collected(self.lengths.iter().map(|&length| Ok(length as i64)))?;
        let [k, v] = &self.halves;
        let options = Options {
            kv_lens: Some(&lengths),
            k_scale: k.scales.as_deref(),
            v_scale: v.scales.as_deref(),
            ..options.clone()
        };
        let stores = (Store::listed(k, k.dtype, k.shape), Store::listed(v, v.dtype, v.shape));
        solve(&Problem::over(q, shape[..1].into(), stores, self.longest(), &options)?, outputs)
    }

    /// Shortens the items to these lengths: one, or one for each.
    pub fn crop(&mut self, lengths: &[i64]) -> Result<()> {
        self.lengths = self.counts("lengths", lengths, |item| self.lengths[item])?;
        self.free_spare_pages();
        Ok(())
    }

    fn free_spare_pages(&mut self) {
        for half in &mut self.halves {
            half.pages
                .iter_mut()
                .zip(&self.lengths)
                .for_each(|(pages, length)| pages.truncate(length.div_ceil(PAGE)));
        }
    }

    /// Makes item `i` what item `indices[i]` was. Items may be repeated or left out; no token is copied.
    pub fn reorder(&mut self, indices: &[i64]) -> Result<()> {
        let items = self.lengths.len();
        ensure!(
            indices.len() <= MOST_ITEMS,
            Value,
            "indices has {} values, but the limit is {MOST_ITEMS}",
            indices.len()
        );
        for &index in indices {
            ensure!(
                (0..items as i64).contains(&index),
                Value,
                "indices holds {index}, but the cache has {items} items"
            );
        }
        *self = self.picked(indices.len(), &|item| indices[item] as usize)?;
        Ok(())
    }

    /// Copies the real keys and values out, as `[B, Hkv, longest, width]` with zeros past each length.
    pub fn read(&self, k: ViewMut<'_>, v: ViewMut<'_>) -> Result<()> {
        for (half, view) in self.halves.iter().zip([&k, &v]) {
            check_like(half.name, view.view(), &half.dense_shape(self.longest()))?;
        }
        check_apart(&[Some(("k", k.view())), Some(("v", v.view()))], &[])?;
        for (half, mut view) in self.halves.iter().zip([k, v]) {
            converting!(half.dtype, |routines| half.read(routines, &mut view, &self.lengths))?;
        }
        Ok(())
    }
}

fn copied<T: Clone>(values: &[T]) -> Result<Vec<T>> {
    let mut copy = Vec::new();
    reserve(&mut copy, values.len())?;
    copy.extend_from_slice(values);
    Ok(copy)
}

impl Half {
    fn page_bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }

    fn dense_shape(&self, tokens: usize) -> [usize; 4] {
        [self.pages.len(), self.shape[0], tokens, self.shape[2]]
    }

    fn scale(&self, head: usize) -> f64 {
        each(self.scales.as_deref(), head).unwrap_or(1.0)
    }

    /// A page that no other item shares: the one there is, a copy of it, or the next.
    fn own_page(&mut self, item: usize, index: usize) -> Result<PlaneMut<'_>> {
        let (bytes, pages) = (self.page_bytes(), &mut self.pages[item]);
        if pages.get_mut(index).and_then(Page::lines_mut).is_none() {
            let mut fresh = Page::zeroed(bytes)?;
            if let (Some(shared), Some(lines)) = (pages.get(index), fresh.lines_mut()) {
                lines.copy_from_slice(shared.lines());
            }
            reserve(pages, 1)?;
            pages.truncate(index);
            pages.push(fresh);
        }
        let lines = pages[index].lines_mut().ok_or_else(|| error!(Value, "a page is shared"))?;
        Ok(PlaneMut::dense(lines, self.dtype, self.shape))
    }

    fn write<T: Real>(
        &mut self,
        routines: &Routines<T>,
        from: &Tensor<'_>,
        lengths: &[usize],
        counts: &[usize],
    ) -> Result<()> {
        let stride = routines.padded(self.shape[2]);
        let mut buffer = filled(from.rows().min(STRIP) * stride, T::ZERO)?;
        for (item, (&length, count)) in lengths.iter().zip(counts).enumerate() {
            let added = length..length + count;
            for (tokens, head) in cut(added.clone(), STRIP)
                .flat_map(|tokens| (0..from.heads()).map(move |head| (tokens.clone(), head)))
            {
                let (source, mut list) = (tokens.start - added.start..tokens.end - added.start, Rows::new());
                routines.widen(list.run(&from.item(item), head, source), T::ONE, &mut buffer, stride);
                let factors = [T::of(1.0 / self.scale(head)); STRIP];
                let mut page = self.own_page(item, tokens.start / PAGE)?;
                routines.narrow(
                    &buffer,
                    stride,
                    &factors,
                    &page.list(
                        &mut list,
                        head..head + 1,
                        tokens.start % PAGE..tokens.start % PAGE + tokens.len(),
                    ),
                );
            }
        }
        Ok(())
    }

    fn read<T: Real>(&self, routines: &Routines<T>, to: &mut ViewMut<'_>, lengths: &[usize]) -> Result<()> {
        let (to, stride) = (TensorMut::new(to, Tensor::whole(to.view())), routines.padded(self.shape[2]));
        let (store, mut buffer, mut list) =
            (Store::listed(self, self.dtype, self.shape), filled(STRIP * stride, T::ZERO)?, Rows::new());
        for (item, &length) in lengths.iter().enumerate() {
            // SAFETY: the view is borrowed mutably, and this is its only claim.
            let mut plane = unsafe { to.claim(item) };
            for (tokens, head) in cut(0..to.layout().rows(), STRIP)
                .flat_map(|tokens| (0..self.shape[0]).map(move |head| (tokens.clone(), head)))
            {
                let held = tokens.start..tokens.end.min(length);
                buffer[held.len() * stride..].fill(T::ZERO);
                routines.widen(
                    store.head(item, head).list(held, &mut list),
                    T::of(self.scale(head)),
                    &mut buffer,
                    stride,
                );
                routines.narrow(
                    &buffer,
                    stride,
                    &[T::ONE; STRIP],
                    &plane.list(&mut list, head..head + 1, tokens),
                );
            }
        }
        Ok(())
    }
}

impl fmt::Debug for KvCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KvCache")
            .field("dtype", &self.dtype())
            .field("lengths", &self.lengths)
            .finish_non_exhaustive()
    }
}
