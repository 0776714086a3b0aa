//! The arrays of one attention on common axes, and eaves's views of them.

use std::ops::Range;

use eaves::{Executor, Options, Outputs, ScoreFunction, View, ViewMut};

use super::visible::Visible;
use crate::Result;
use crate::array::layout::{Layout, Shape, Strides, axes_with, count, joined};
use crate::array::{Array, filled};
use crate::lazy::{Product, Sum};

pub struct Call<'c, 'a> {
    pub scores: &'c Sum<'a>,
    pub product: &'c Product<'a>,
    pub v: &'c Array<'a>,
    pub threads: &'c dyn Executor,
    /// Of the rows: at least one of items, then the heads, then the queries. The last is any along which keys and values repeat.
    pub axes: Shape,
    value_width: usize,
    out: Layout,
}

/// Some of the rows: a range of the first axis, and one of the queries.
pub struct Part {
    pub items: Range<usize>,
    pub queries: Range<usize>,
}

/// Where a part of an array lies.
pub struct Strided {
    pub offset: usize,
    pub shape: Shape,
    pub strides: Strides,
}

impl Part {
    pub fn rows(&self, call: &Call<'_, '_>) -> usize {
        self.items.len() * count(&call.axes[1..call.axes.len() - 1]) * self.queries.len()
    }
}

impl<'c, 'a> Call<'c, 'a> {
    /// None if there are no axes along which every array has single strides.
    pub fn new(
        scores: &'c Sum<'a>,
        v: &'c Array<'a>,
        out: &Layout,
        threads: &'c dyn Executor,
    ) -> Option<Self> {
        let (product, &value_width) = (scores.product.as_ref()?, v.shape().last()?);
        let (keys, rows) = (product.keys, out.count() / value_width);
        let masks = scores.table.conditions.iter().chain(&scores.biases).map(|array| (&array.layout, keys));
        let main = [
            (&product.q.layout, product.width),
            (&product.k.layout, keys * product.width),
            (&v.layout, keys * value_width),
            (out, value_width),
        ];
        let of_rows = |(layout, row): (&Layout, usize)| -> Shape {
            layout.periods().filter(|&period| period > row).map(|period| period / row).collect()
        };
        let axes = axes_with(main.into_iter().chain(masks.clone()).flat_map(of_rows).chain([rows]))?;
        let mut call = Self { scores, product, v, threads, axes, value_width, out: out.clone() };

        let [k, v] = call.keys_and_values(&call.axes)?;
        if call.axes.len().checked_sub(1).is_none_or(|last| k[last] != 0 || v[last] != 0) {
            call.axes.push(1);
        }
        call.axes.insert_many(0, std::iter::repeat_n(1, 3_usize.saturating_sub(call.axes.len())));
        let fits = |(layout, row): (&Layout, usize)| layout.strides(&joined(&call.axes, &[row])).is_some();
        let can_scale = product.scale.is_normal() && product.inner_scale.is_none_or(f64::is_normal);
        ([main[0], main[3]].into_iter().chain(masks).all(fits) && can_scale).then_some(call)
    }

    fn keys_and_values(&self, axes: &[usize]) -> Option<[Strides; 2]> {
        let strides =
            |array: &Array<'_>, width| array.layout.strides(&joined(axes, &[self.product.keys, width]));
        Some([strides(&self.product.k, self.product.width)?, strides(self.v, self.value_width)?])
    }

    pub fn queries(&self) -> usize {
        self.axes[self.axes.len() - 1]
    }

    pub fn queries_per_key(&self) -> usize {
        self.product.k.layout.loops().iter().filter(|each| each.stride == 0).map(|each| each.size).product()
    }

    pub fn whole(&self) -> Part {
        Part { items: 0..self.axes[0], queries: 0..self.queries() }
    }

    /// The part of an array that has these axes for each row.
    pub fn strided(&self, layout: &Layout, last: &[usize], part: &Part) -> Result<Strided> {
        let (mut shape, queries) = (joined(&self.axes, last), self.axes.len() - 1);
        let strides = layout.strides(&shape).ok_or("an array does not fit the others")?;
        let skipped = part.items.start as isize * strides[0] + part.queries.start as isize * strides[queries];
        (shape[0], shape[queries]) = (part.items.len(), part.queries.len());
        Ok(Strided { offset: layout.offset.wrapping_add_signed(skipped), shape, strides })
    }

    fn view<'v>(&self, array: &'v Array<'_>, row: usize, part: &Part) -> Result<View<'v>> {
        let Strided { offset, shape, strides } = self.strided(&array.layout, &[row], part)?;
        array.view(offset, &shape, &strides)
    }

    /// Keys or values: without the axis of the queries, and with one head where all share it.
    fn shared<'v>(&self, array: &'v Array<'_>, width: usize, part: &Part) -> Result<View<'v>> {
        let Strided { offset, mut shape, mut strides } =
            self.strided(&array.layout, &[self.product.keys, width], part)?;
        let (heads, queries) = (self.axes.len() - 2, self.axes.len() - 1);
        shape.remove(queries);
        strides.remove(queries);
        shape[heads] = if strides[heads] == 0 { 1 } else { shape[heads] };
        array.view(offset, &shape, &strides)
    }

    /// `lse` is dense, and has every row.
    pub fn run(
        &self,
        part: &Part,
        visible: &Visible<'_>,
        bias: Option<&Array<'_>>,
        function: Option<&dyn ScoreFunction<f32>>,
        out: &mut [f32],
        lse: &mut [f32],
    ) -> Result<()> {
        let Product { q, k, keys, width, scale, inner_scale } = self.product;
        let (q, k, v) = (
            self.view(q, *width, part)?,
            self.shared(k, *width, part)?,
            self.shared(self.v, self.value_width, part)?,
        );
        let view = |array| self.view(array, *keys, part);
        let (mask, bias) = (visible.mask.as_ref().map(view).transpose()?, bias.map(view).transpose()?);
        // A query's position is that of the last key that it sees.
        let position = [visible.band.as_ref().map_or(0, |band| *band.end()) + part.queries.start as i64];

        let mut options = Options::new().executor(self.threads).scale(scale * inner_scale.unwrap_or(1.0));
        if inner_scale.is_some() {
            options = options.softcap(scale.abs());
        }
        if let Some(band) = &visible.band {
            options = options
                .q_offset(&position)
                .causal(true)
                .window(Some((band.end() - band.start()) as usize), None);
        }
        if let Some(mask) = &mask {
            options = options.mask(mask);
        }
        if let Some(bias) = &bias {
            options = options.bias(bias);
        }
        if let Some(function) = function {
            options = options.score_function(function);
        }
        let target = |data, layout: &Layout, last: &[usize]| -> Result<ViewMut<'_>> {
            let Strided { offset, shape, strides } = self.strided(layout, last, part)?;
            Ok(ViewMut::strided::<f32>(data, offset, &shape, &strides)?)
        };
        let outputs = Outputs::new(target(out, &self.out, &[self.value_width])?);
        Ok(eaves::attention(
            &q,
            &k,
            &v,
            outputs.lse(target(lse, &Layout::dense(&self.axes), &[])?),
            &options,
        )?)
    }

    /// The places in the result of a row's elements.
    pub fn places_of_row(&self, row: usize) -> impl Iterator<Item = usize> {
        let (start, step) =
            (self.out.at(row * self.value_width), self.out.loops().last().map_or(0, |inner| inner.stride));
        (0..self.value_width).map(move |column| start + column * step as usize)
    }

    /// Gives the mean of its values to each row that has seen no key, and in which every score is `score`.
    pub fn average_empty_rows(&self, score: f32, out: &mut [f32], lse: &mut [f32]) -> Result<()> {
        let (heads, width) = (&self.axes[..self.axes.len() - 1], self.value_width);
        let (shape, mut means) = (joined(heads, &[1, width]), filled(count(heads) * width, 0.0_f32)?);
        let zeros = |shape: &[usize]| View::strided(&[0.0_f32], 0, shape, &vec![0; shape.len()]);
        let (q, k) = (zeros(&joined(heads, &[1, 1]))?, zeros(&[self.product.keys, 1])?);
        let (v, options) =
            (self.shared(self.v, width, &self.whole())?, Options::new().executor(self.threads));
        eaves::attention(&q, &k, &v, ViewMut::new(&mut means, &shape)?, &options)?;
        for (row, lse) in lse.iter_mut().enumerate().filter(|(_, lse)| **lse == f32::NEG_INFINITY) {
            let mean = &means[row / self.queries() * width..];
            self.places_of_row(row).zip(mean).for_each(|(place, &mean)| out[place] = mean);
            *lse = score;
        }
        Ok(())
    }

    /// For each item that has rows which have seen no key, the queries from the first such row to the last.
    pub fn parts_with_empty_rows(&self, lse: &[f32]) -> Vec<Part> {
        let part = |(item, lse): (usize, &[f32])| {
            let empty =
                (0..lse.len()).filter(|&row| lse[row] == f32::NEG_INFINITY).map(|row| row % self.queries());
            Some(Part { items: item..item + 1, queries: empty.clone().min()?..empty.max()? + 1 })
        };
        lse.chunks(count(&self.axes[1..])).enumerate().filter_map(part).collect()
    }
}
