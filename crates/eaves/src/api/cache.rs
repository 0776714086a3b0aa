//! Keys and values that grow in place.

use std::fmt;

use super::call::{Call, KeysAndValues};
use super::centered::CenterScores;
use super::copy::fill_rotated;
use super::{Options, Outputs};
use crate::base::{
    DType, Real, Result, Tensor, View, ViewMut, check_apart, check_room, collected, copied, ensure, error,
    filled,
};
use crate::exec::{Team, with_float_state};
use crate::isa::{AnyIsa, Isa, default_backend, with_isa};
use crate::kv::{Counts, Format, PagedRows};
use crate::spec::{AnyScoreFunction, LONGEST, Variant, WIDEST, check_like, check_scales, each};

/// Each item takes memory even while it is empty.
const MOST_ITEMS: usize = 1 << 24;

/// Stores rows in one half.
type Write<'w> = dyn Fn(&mut PagedRows, &Tensor<'_>, Counts<'_>) -> Result<()> + 'w;

/// The keys and values of a batch of sequences, in pages, so that growing copies nothing.
///
/// Clones, and items that [`reorder`](Self::reorder) repeats, share pages until one writes to them. A call
/// that fails, for lack of memory too, leaves the cache as it was.
///
/// ```
/// use eaves::{DType, KvCache, Options, View, ViewMut};
///
/// // One sequence with 2 key heads of width 64, stored in 16 bits.
/// let mut cache = KvCache::new(1, 2, 64, 64, DType::F16)?;
/// let prompt = vec![0.5_f32; 2 * 100 * 64];
/// let prompt = View::new(&prompt, &[1, 2, 100, 64])?;
/// cache.append(&prompt, &prompt, None)?;
///
/// // One step of 8 query heads.
/// let (q, mut out, shape) = ([0.0_f32; 8 * 64], [0.0_f32; 8 * 64], [1, 8, 1, 64]);
/// cache.attend(&View::new(&q, &shape)?, ViewMut::new(&mut out, &shape)?, &Options::new())?;
/// assert!(cache.lengths() == [100] && (out[0] - 0.5).abs() < 1e-6);
/// # Ok::<(), eaves::Error>(())
/// ```
#[derive(Clone)]
pub struct KvCache {
    lengths: Vec<usize>,
    /// The keys and the values.
    k: PagedRows,
    v: PagedRows,
}

impl KvCache {
    /// An empty cache that stores f32, bf16, f16, fp8 or f64, or that quantises to a block format as it appends.
    pub fn new(
        batch: usize,
        kv_heads: usize,
        head_dim: usize,
        value_dim: usize,
        dtype: DType,
    ) -> Result<Self> {
        Self::new_mixed(batch, kv_heads, head_dim, value_dim, [dtype; 2])
    }

    /// As [`new`](Self::new), with one type for the keys and one for the values. Keys usually need more bits. f64 goes
    /// only with f64.
    ///
    /// ```
    /// use eaves::{DType, KvCache};
    ///
    /// let cache = KvCache::new_mixed(1, 8, 128, 128, [DType::Q8_0, DType::Q4_0])?;
    /// assert_eq!(cache.dtypes(), [DType::Q8_0, DType::Q4_0]);
    /// # Ok::<(), eaves::Error>(())
    /// ```
    pub fn new_mixed(
        batch: usize,
        kv_heads: usize,
        head_dim: usize,
        value_dim: usize,
        [k, v]: [DType; 2],
    ) -> Result<Self> {
        for (name, size) in [("kv_heads", kv_heads), ("head_dim", head_dim), ("value_dim", value_dim)] {
            ensure!((1..=WIDEST).contains(&size), Value, "{name} is {size}, but must be from 1 to {WIDEST}");
        }
        ensure!(batch <= MOST_ITEMS, Value, "batch is {batch}, but the limit is {MOST_ITEMS}");
        ensure!(
            (k == DType::F64) == (v == DType::F64),
            Type,
            "keys are {k} and values are {v}, but f64 cannot be mixed with another dtype"
        );
        let half = |letter, name, width: usize, dtype: DType| {
            let format = Format::of(dtype)
                .ok_or_else(|| error!(Type, "dtype is {dtype}, but must be {}", Format::choices()))?;
            let per_block = dtype.numbers();
            ensure!(
                width.is_multiple_of(per_block),
                Value,
                "{name} is {width}, but {dtype} needs a multiple of {per_block}"
            );
            PagedRows::new(letter, format, [batch, kv_heads, width])
        };
        let (k, v) = (half('k', "head_dim", head_dim, k)?, half('v', "value_dim", value_dim, v)?);
        Ok(Self { lengths: filled(batch, 0)?, k, v })
    }

    /// Stores keys and values divided by these: one scale, or one for each head. That fits them to fp8's
    /// range. The cache must be empty.
    pub fn with_scales(mut self, k_scale: Option<&[f64]>, v_scale: Option<&[f64]>) -> Result<Self> {
        ensure!(
            self.longest() == 0,
            Value,
            "the cache holds tokens, but scales can be set only while it is empty"
        );
        check_scales("k_scale", k_scale, self.kv_heads(), self.dtype())?;
        check_scales("v_scale", v_scale, self.kv_heads(), self.dtype())?;
        for (half, scales) in [&mut self.k, &mut self.v].into_iter().zip([k_scale, v_scale]) {
            half.scales = scales.map(copied).transpose()?;
        }
        Ok(self)
    }

    /// Stores keys, values or both after a Hadamard rotation, which spreads outlier channels over a row so that block
    /// formats lose less. Queries and results are rotated to match, so every method still takes and gives real values.
    /// The cache must be empty.
    pub fn with_rotation(mut self, keys: bool, values: bool) -> Result<Self> {
        ensure!(
            self.longest() == 0,
            Value,
            "the cache holds tokens, but rotation can be set only while it is empty"
        );
        (self.k.rotated, self.v.rotated) = (keys, values);
        Ok(self)
    }

    /// Stores each head's keys relative to a centre, which [`append`](Self::append) chooses from them. Otherwise an offset
    /// that they share takes up a small format's precision. Every method still takes and gives real values, and keys
    /// with no such offset are stored as they are. The cache must be empty, and not f64.
    pub fn with_centering(mut self, keys: bool) -> Result<Self> {
        ensure!(
            self.longest() == 0,
            Value,
            "the cache holds tokens, but centering can be set only while it is empty"
        );
        ensure!(!keys || self.dtype() != DType::F64, Value, "keys cannot be centered in an f64 cache");
        (self.k.centered, self.k.centers) = (keys, Vec::new());
        Ok(self)
    }

    /// Starts from the [`centers`](Self::centers) of another cache, whose stored keys are to be
    /// [appended](Self::append_stored). The cache must be empty and centered.
    pub fn with_centers(mut self, centers: &[f32]) -> Result<Self> {
        let needed = self.lengths.len().saturating_mul(self.kv_heads() * self.head_dim());
        ensure!(
            self.longest() == 0 && self.is_centered(),
            Value,
            "centers can be set only in an empty cache that centers its keys"
        );
        ensure!(
            centers.is_empty() || centers.len() == needed,
            Value,
            "centers has {} values, but needs {needed}: a key for each item and head",
            centers.len()
        );
        ensure!(centers.iter().all(|number| number.is_finite()), Value, "centers must be finite");
        self.k.centers = copied(centers)?;
        Ok(self)
    }

    /// Like `clone`, but gives an error where that would abort for lack of memory.
    pub fn try_clone(&self) -> Result<Self> {
        self.picked(self.lengths.len(), &|item| item)
    }

    /// A cache of `items` items, each of which is the one of this cache that `source` names.
    fn picked(&self, items: usize, source: &dyn Fn(usize) -> usize) -> Result<Self> {
        let lengths = collected((0..items).map(|item| Ok(self.lengths[source(item)])))?;
        check_room((0..items).map(|item| 2 * self.k.reference_bytes(source(item))).sum())?;
        let [k, v] = [&self.k, &self.v].map(|half| half.picked(items, source));
        Ok(Self { lengths, k: k?, v: v? })
    }

    /// The tokens of each item.
    pub fn lengths(&self) -> &[usize] {
        &self.lengths
    }

    /// The stored type of the keys.
    pub fn dtype(&self) -> DType {
        self.k.format.dtype()
    }

    /// The stored types of the keys and of the values.
    pub fn dtypes(&self) -> [DType; 2] {
        [&self.k, &self.v].map(|half| half.format.dtype())
    }

    /// The heads of keys and of values.
    pub fn kv_heads(&self) -> usize {
        self.k.heads
    }

    /// The width of a key.
    pub fn head_dim(&self) -> usize {
        self.k.width
    }

    /// The width of a value.
    pub fn value_dim(&self) -> usize {
        self.v.width
    }

    /// The scales of the keys and of the values.
    pub fn scales(&self) -> [Option<&[f64]>; 2] {
        [&self.k, &self.v].map(|half| half.scales.as_deref())
    }

    /// Whether the keys, and whether the values, are stored rotated.
    pub fn rotation(&self) -> [bool; 2] {
        [&self.k, &self.v].map(|half| half.rotated)
    }

    /// Whether keys are stored relative to centres.
    pub fn is_centered(&self) -> bool {
        self.k.centered
    }

    /// What is taken from the keys after any rotation, `[B, Hkv, head_dim]`. Empty stands for all zeros.
    pub fn centers(&self) -> &[f32] {
        &self.k.centers
    }

    /// The size of the pages, with a shared one counted for each item that has it.
    pub fn bytes(&self) -> usize {
        self.k.bytes().saturating_add(self.v.bytes())
    }

    fn longest(&self) -> usize {
        self.lengths.iter().copied().max().unwrap_or(0)
    }

    /// Checks one count, or one for each item, against each item's limit.
    fn counts(&self, name: &str, given: &[i64], limit: impl Fn(usize) -> i64) -> Result<Vec<usize>> {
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
                (0..=limit).contains(&count),
                Value,
                "{name} is {count} for item {item}, but must be from 0 to {limit}"
            );
            Ok(usize::try_from(count).unwrap_or(usize::MAX))
        };
        collected((0..items).map(check))
    }

    /// Adds tokens, `[B, Hkv, n, width]`, after each item's last. With `counts`, only that many of each item's
    /// are added. A finite number beyond the stored type's range is an error, and any other stays not finite.
    ///
    /// It runs on the calling thread.
    pub fn append(&mut self, k: &View<'_>, v: &View<'_>, counts: Option<&[i64]>) -> Result<()> {
        self.append_with(k, v, counts, &Options::new().threads(1))
    }

    /// [`append`](Self::append) on several threads, which pays for a prompt. Of the options, only the threads, the executor
    /// and the interrupt check apply.
    pub fn append_with(
        &mut self,
        k: &View<'_>,
        v: &View<'_>,
        counts: Option<&[i64]>,
        options: &Options<'_>,
    ) -> Result<()> {
        for ((name, half), view) in [("k", &self.k), ("v", &self.v)].into_iter().zip([k, v]) {
            check_new_tokens(name, view, half.dense_shape(0))?;
            check_like(name, view.form(), &half.dense_shape(k.shape()[2]))?;
        }
        let added = self.added(counts, k.shape()[2])?;
        let (isa, team) = (isa_for(self.k.format)?, Team::new(options.threading, false)?);
        let write: &Write<'_> =
            &|half, rows, counts| with_isa!(isa, |isa| half.write(isa, rows, counts, team));
        match self.recentered(k, &added)? {
            Some(mut moved) => moved.extend([k, v], &added, write).map(|()| *self = moved),
            None => self.extend([k, v], &added, write),
        }
    }

    /// A copy with the centres that suit these new keys, unless the present ones do.
    fn recentered(&self, k: &View<'_>, added: &[usize]) -> Result<Option<Self>> {
        let (keys, mut moved) = (&self.k, None);
        if keys.centered {
            converting(keys.format, &mut |isa| {
                let AnyIsa::Single(isa) = isa else { return Ok(()) };
                let moves =
                    keys.moves(isa, &Tensor::whole(k), Counts { held: &self.lengths, added, packed: false })?;
                if !moves.is_empty() {
                    let copy = moved.insert(self.try_clone()?);
                    moves.into_iter().try_for_each(|one| copy.k.recenter(isa, one, &self.lengths))?;
                }
                Ok(())
            })?;
        }
        Ok(moved)
    }

    /// As [`append`](Self::append), but bit for bit from what [`read_stored`](Self::read_stored) gave, in a cache
    /// of the same type, scales, rotation and centres. Packed arrays hold just the tokens that `counts` lists.
    pub fn append_stored(&mut self, k: &View<'_>, v: &View<'_>, counts: Option<&[i64]>) -> Result<()> {
        let (tokens, packed) = (k.shape().iter().rev().nth(1).copied().unwrap_or(0), k.shape().len() == 3);
        if !packed && k.dtype() == self.dtype() {
            check_new_tokens("k", k, self.k.stored_shape(0))?;
        }
        self.check_stored([k, v], tokens)?;
        let added = self.added(counts, tokens)?;
        let total = total(&added);
        ensure!(!packed || total == tokens, Value, "k packs {tokens} tokens, but counts add up to {total}");
        let team = Options::new().threads(1).team()?;
        self.extend([k, v], &added, &|half, rows, counts| half.write_stored(rows, counts, team))
    }

    /// Both have the rank of the first.
    fn check_stored(&self, views: [&View<'_>; 2], tokens: usize) -> Result<()> {
        for ((name, half), view) in [("k", &self.k), ("v", &self.v)].into_iter().zip(views) {
            let (dtype, shape) = (half.format.dtype(), half.stored_shape(tokens));
            let shape = &shape[usize::from(views[0].shape().len() == 3)..];
            ensure!(view.dtype() == dtype, Type, "{name} is {}, but the cache stores {dtype}", view.dtype());
            ensure!(view.shape() == shape, Value, "{name} has shape {:?}, but needs {shape:?}", view.shape());
        }
        Ok(())
    }

    /// How many of `tokens` each item takes, checked against the limits of length and memory.
    fn added(&self, counts: Option<&[i64]>, tokens: usize) -> Result<Vec<usize>> {
        let counts = self.counts("counts", counts.unwrap_or(&[tokens as i64]), |_| tokens as i64)?;
        let mut new_pages = 0;
        for (item, (&length, count)) in self.lengths.iter().zip(&counts).enumerate() {
            let end = length + count;
            ensure!(
                end <= LONGEST,
                Value,
                "k would make an item {end} tokens long, but the limit is {LONGEST}"
            );
            new_pages += self.k.pages_for(item, end) - self.k.pages_for(item, length);
        }
        check_room(new_pages.saturating_mul(self.k.page_bytes().saturating_add(self.v.page_bytes())))?;
        Ok(counts)
    }

    /// Adds the tokens of two arrays whose shapes have been checked.
    fn extend(&mut self, views: [&View<'_>; 2], added: &[usize], write: &Write<'_>) -> Result<()> {
        let counts = Counts { held: &self.lengths, added, packed: views[0].shape().len() == 3 };
        // Until the lengths change, nothing written here can be seen.
        let written = [&mut self.k, &mut self.v]
            .into_iter()
            .zip(views)
            .try_for_each(|(half, view)| write(half, &Tensor::whole(view), counts));
        match written {
            Ok(()) => self.lengths.iter_mut().zip(added).for_each(|(length, count)| *length += count),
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
        let outputs = outputs.into();
        if self.rotation() == [false; 2] {
            return self.attend_stored(q, &outputs, options);
        }
        // The kernel will see stand-ins for q and the output, so the real ones are checked here.
        self.with_call(q, options, &mut |call| {
            let Outputs { out, lse, stats } = &outputs;
            call.per_query("out", out.view(), Some(self.value_dim()))?;
            let written = [("out", Some(out)), ("lse", lse.as_ref()), ("stats", stats.as_ref())];
            call.check_apart(&written.map(|(name, view)| Some((name, view?.view()))))
        })?;
        let isa = options.isa(self.dtype() == DType::F64)?;
        with_isa!(isa, |isa| self.attend_rotated(isa, q, outputs, options))
    }

    /// Rotates the queries as the keys were, and the result back from how the values were. Neither is rounded between.
    fn attend_rotated<T: Real>(
        &self,
        isa: &Isa<T>,
        q: &View<'_>,
        mut outputs: Outputs<'_>,
        options: &Options<'_>,
    ) -> Result<()> {
        let ([keys_rotated, values_rotated], team) = (self.rotation(), options.team()?);
        let room_for = |shape: &[usize]| team.filled(shape.iter().product(), T::ZERO);
        let (mut queries, rotated_q);
        let q = if keys_rotated {
            queries = room_for(q.shape())?;
            fill_rotated(&mut ViewMut::new(&mut queries, q.shape())?, q, isa, team)?;
            rotated_q = View::new(&queries, q.shape())?;
            &rotated_q
        } else {
            q
        };
        if !values_rotated {
            return self.attend_stored(q, &outputs, options);
        }
        let shape = outputs.out.shape();
        let mut sums = room_for(shape)?;
        let rotated =
            Outputs { out: ViewMut::new(&mut sums, shape)?, lse: outputs.lse, stats: outputs.stats };
        self.attend_stored(q, &rotated, options)?;
        fill_rotated(&mut outputs.out, rotated.out.view(), isa, team)
    }

    /// Attends queries that are rotated as the keys are.
    fn attend_stored(&self, q: &View<'_>, outputs: &Outputs<'_>, options: &Options<'_>) -> Result<()> {
        let Variant { score_ops: ops, sinks, .. } = options.variant;
        let needs_real_scores = ops.softcap.is_some()
            || ops.function.is_some()
            || sinks.is_some()
            || outputs.lse.is_some()
            || outputs.stats.is_some();
        self.with_call(q, options, &mut |call| match call.isa {
            AnyIsa::Single(isa) if needs_real_scores && !self.centers().is_empty() => {
                call.per_query("out", outputs.out.view(), Some(self.value_dim()))?;
                let (centers, mut options) = (CenterScores::of(call, q, &self.k, isa)?, options.clone());
                options.variant.score_ops.restore = Some(AnyScoreFunction::Single(&centers));
                self.with_call(q, &options, &mut |call| call.attend(outputs, None))
            }
            _ => call.attend(outputs, None),
        })
    }

    /// Checks the arguments of [`attend`](Self::attend), and gives the shape of its output.
    pub fn output_shape(&self, q: &View<'_>, options: &Options<'_>) -> Result<Vec<usize>> {
        self.with_call(q, options, &mut |_| Ok(()))?;
        Ok([&q.shape()[..3], &[self.value_dim()]].concat())
    }

    fn with_call(
        &self,
        q: &View<'_>,
        options: &Options<'_>,
        body: &mut dyn FnMut(&Call<'_>) -> Result<()>,
    ) -> Result<()> {
        let (items, shape) = (self.lengths.len(), q.shape());
        ensure!(
            shape.len() == 4 && shape[0] == items,
            Value,
            "q has shape {shape:?}, but the cache needs [{items}, heads, length, width]"
        );
        let given = &options.variant;
        let own = given.kv_lens.is_some()
            || options.page_table.is_some()
            || given.varlen.is_some()
            || given.k_scale.or(given.v_scale).is_some();
        ensure!(
            !own,
            Value,
            "kv_lens, page_table, cu_seqlens, k_scale and v_scale cannot be given, because the cache has its own"
        );
        let lengths = collected(self.lengths.iter().map(|&length| Ok(length as i64)))?;
        let Self { k, v, .. } = self;
        let variant = Variant {
            kv_lens: Some(&lengths),
            k_scale: k.scales.as_deref(),
            v_scale: v.scales.as_deref(),
            mixed_dtypes: true,
            ..given.clone()
        };
        let options = Options { variant, ..*options };
        body(&Call::over(q, KeysAndValues::Cache { k, v, longest: self.longest() }, &options)?)
    }

    /// Shortens the items to these lengths: one, or one for each.
    pub fn crop(&mut self, lengths: &[i64]) -> Result<()> {
        self.lengths = self.counts("lengths", lengths, |item| self.lengths[item] as i64)?;
        self.free_spare_pages();
        self.k.clear_centers(&self.lengths);
        Ok(())
    }

    /// Drops all but the last tokens of each item, as a sliding window allows: one count, or one for each. A shorter item stays
    /// whole. It copies nothing, and frees the pages that are left empty.
    ///
    /// The first token that is kept becomes key 0. Causality, windows and ALiBi go by distances, and so are as before.
    ///
    /// ```
    /// use eaves::{DType, KvCache, Options, View, ViewMut};
    ///
    /// let (mut cache, shape) = (KvCache::new(1, 1, 1, 1, DType::F32)?, [1, 1, 1, 1]);
    /// let (zero, mut out) = (View::new(&[0.0_f32], &shape)?, [0.0_f32]);
    /// for token in 1..=1000 {
    ///     cache.append(&zero, &View::new(&[token as f32], &shape)?, None)?;
    ///     cache.attend(&zero, ViewMut::new(&mut out, &shape)?, &Options::new().window(Some(3), Some(0)))?;
    ///     cache.keep_last(&[3])?; // all that the next token sees beside itself
    /// }
    /// assert_eq!((cache.lengths(), out), (&[3][..], [998.5]));
    /// # Ok::<(), eaves::Error>(())
    /// ```
    pub fn keep_last(&mut self, tokens: &[i64]) -> Result<()> {
        for (item, most) in self.counts("tokens", tokens, |_| i64::MAX)?.into_iter().enumerate() {
            let dropped = self.lengths[item].saturating_sub(most);
            [&mut self.k, &mut self.v].into_iter().for_each(|half| half.start_at(item, dropped));
            self.lengths[item] -= dropped;
        }
        self.free_spare_pages();
        self.k.clear_centers(&self.lengths);
        Ok(())
    }

    fn free_spare_pages(&mut self) {
        [&mut self.k, &mut self.v].into_iter().for_each(|half| half.truncate(&self.lengths));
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
        for ((name, half), view) in [("k", &self.k), ("v", &self.v)].into_iter().zip([&k, &v]) {
            check_like(name, view.view().form(), &half.dense_shape(self.longest()))?;
        }
        check_apart(&[Some(("k", k.view())), Some(("v", v.view()))], &[])?;
        for (half, mut view) in [&self.k, &self.v].into_iter().zip([k, v]) {
            converting(half.format, &mut |isa| {
                with_isa!(isa, |isa| half.read(isa, &mut view, &self.lengths))
            })?;
        }
        Ok(())
    }

    /// As [`read`](Self::read), but bit for bit: in the stored type, with the scales and any rotation and centres
    /// still applied. The width of a block format counts blocks. Arrays of three axes, `[Hkv, tokens, width]`, are packed:
    /// they have each item's tokens after those of the one before, and no padding.
    pub fn read_stored(&self, k: ViewMut<'_>, v: ViewMut<'_>) -> Result<()> {
        let tokens = if k.shape().len() == 3 { total(&self.lengths) } else { self.longest() };
        self.check_stored([k.view(), v.view()], tokens)?;
        check_apart(&[Some(("k", k.view())), Some(("v", v.view()))], &[])?;
        for (half, mut view) in [&self.k, &self.v].into_iter().zip([k, v]) {
            half.read_stored(&mut view, &self.lengths);
        }
        Ok(())
    }
}

fn total(counts: &[usize]) -> usize {
    counts.iter().fold(0, |sum, &count| sum.saturating_add(count))
}

/// Checks all of a shape but its tokens, which are the caller's to choose.
fn check_new_tokens(name: &str, view: &View<'_>, [items, heads, _, width]: [usize; 4]) -> Result<()> {
    let shape = view.shape();
    ensure!(
        matches!(*shape, [b, h, _, e] if [b, h, e] == [items, heads, width]),
        Value,
        "{name} has shape {shape:?}, but needs [{items}, {heads}, n, {width}]"
    );
    Ok(())
}

fn isa_for(format: Format) -> Result<AnyIsa> {
    AnyIsa::new(default_backend()?, format.dtype() == DType::F64)
}

/// Runs `body` with the microkernels for a format, keeping denormals whatever the caller's state.
fn converting(format: Format, body: &mut dyn FnMut(AnyIsa) -> Result<()>) -> Result<()> {
    let (isa, mut result) = (isa_for(format)?, Ok(()));
    with_float_state(false, &mut || result = body(isa));
    result
}

impl fmt::Debug for KvCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KvCache")
            .field("dtypes", &self.dtypes())
            .field("lengths", &self.lengths)
            .finish_non_exhaustive()
    }
}
