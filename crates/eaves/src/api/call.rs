//! A checked call: its spec, with the arrays and the machine that it runs on.

use super::Options;
use crate::base::{Form, Layout, Result, Tensor, TensorMut, View, ViewMut, check_apart, error};
use crate::exec::Team;
use crate::isa::{AnyIsa, Geometry};
use crate::kernel::Inputs;
use crate::kv::{Format, PagedRows, Source, check_pages};
use crate::mask::{Mask, Summary};
use crate::plan::{Schedule, Storage, summarise, summarise_blocks};
use crate::spec::{Forms, Spec, check_like};

/// Of the dense mask or block mask, and of the bias.
pub(super) type Summaries = [Option<Summary>; 2];

/// An array and its name in messages.
pub(super) type Named<'a> = Option<(&'static str, &'a View<'a>)>;

pub(super) struct Call<'a> {
    pub spec: Spec<'a>,
    pub options: &'a Options<'a>,
    pub isa: AnyIsa,
    /// That of `isa`, with any kernel that the caller forces.
    pub geometry: Geometry,
    pub team: Team<'a>,
    /// Of k and of v.
    pub formats: [Format; 2],
    q: Tensor<'a>,
    k: Source<'a>,
    v: Source<'a>,
    /// The mask or block mask, and the bias.
    pub dense: [Option<Tensor<'a>>; 2],
    /// All that an output must lie apart from.
    pub views: [Named<'a>; 6],
}

/// Where a call's keys and values are.
#[derive(Clone, Copy)]
pub(super) enum KeysAndValues<'a> {
    Arrays(&'a View<'a>, &'a View<'a>),
    /// With the length of the longest item.
    Cache(&'a [PagedRows; 2], usize),
}

impl<'a> Call<'a> {
    pub fn new(q: &'a View<'a>, k: &'a View<'a>, v: &'a View<'a>, options: &'a Options<'a>) -> Result<Self> {
        Self::over(q, KeysAndValues::Arrays(k, v), options)
    }

    #[inline(never)]
    pub fn over(q: &'a View<'a>, kv: KeysAndValues<'a>, options: &'a Options<'a>) -> Result<Self> {
        let Options { mask, block_mask, bias, page_table, .. } = *options;
        let shapes;
        let (k, v, views) = match kv {
            KeysAndValues::Arrays(k, v) => (k.form(), v.form(), [Some(("k", k)), Some(("v", v))]),
            KeysAndValues::Cache(halves, longest) => {
                shapes = halves.each_ref().map(|half| half.stored_shape(longest));
                let [k, v] = shapes.each_ref().map(|shape| Form { shape, dtype: halves[0].format.dtype() });
                (k, v, [None; 2])
            }
        };
        let form = |view: Option<&'a View<'a>>| view.map(View::form);
        let forms = Forms {
            q: q.form(),
            k,
            v,
            mask: form(mask),
            block_mask: form(block_mask),
            bias: form(bias),
            page_table: form(page_table),
        };
        let spec = Spec::new(&forms, &options.variant)?;
        let format = |name: &str, dtype| {
            Format::of(dtype).ok_or_else(|| {
                error!(Type, "{name} {dtype}, but must have a float dtype: {}", Format::choices())
            })
        };
        let formats = [
            format(if k.dtype == v.dtype { "k and v are" } else { "k is" }, k.dtype)?,
            format("v is", v.dtype)?,
        ];
        let choice = options.choice()?;
        choice.backend.check(options.variant.compute)?;
        let isa = AnyIsa::new(choice.backend, spec.is_double())?;

        let [k, v] = match kv {
            KeysAndValues::Arrays(k, v) => sources(&spec, formats, [k, v], page_table)?,
            KeysAndValues::Cache(halves, _) => halves.each_ref().map(Source::cached),
        };
        let broadcast = |view: Option<&'a View<'a>>, shape| {
            view.map(|view| Tensor::new(view, &spec.batch, shape, Layout::Batched, true))
        };
        let named = |name, view: Option<&'a View<'a>>| view.map(|view| (name, view));
        Ok(Self {
            options,
            isa,
            geometry: isa.geometry().forcing(choice.kernel.filter(|_| !spec.is_double())),
            team: options.team()?,
            formats,
            q: per_query(&spec, q, Some(spec.k.width)),
            k,
            v,
            dense: [
                broadcast(mask.or(block_mask), spec.mask_shape()),
                broadcast(bias, [spec.heads, spec.queries, spec.keys]),
            ],
            views: [
                Some(("q", q)),
                views[0],
                views[1],
                named("mask", mask).or(named("block_mask", block_mask)),
                named("bias", bias),
                named("page_table", page_table),
            ],
            spec,
        })
    }

    /// Reads the mask and the bias.
    pub fn summarise(&self) -> Result<Summaries> {
        let read = |array: &Option<Tensor<'_>>| {
            array.as_ref().map(|array| summarise(array, false, self.isa, self.team)).transpose()
        };
        let mask = match self.dense[0].as_ref().filter(|_| self.options.block_mask.is_some()) {
            Some(states) => Some(summarise_blocks(states, &self.spec, self.team)?),
            None => read(&self.dense[0])?,
        };
        Ok([mask, read(&self.dense[1])?])
    }

    pub fn schedule(&self, summaries: &Summaries) -> Result<Schedule> {
        let storage = Storage { formats: self.formats, token_major: self.k.is_token_major() };
        Schedule::new(self.inputs(summaries).mask, storage, &self.geometry, self.team.threads)
    }

    pub fn inputs<'s>(&'s self, summaries: &'s Summaries) -> Inputs<'s> {
        Inputs {
            q: &self.q,
            k: &self.k,
            v: &self.v,
            mask: Mask { spec: &self.spec, arrays: &self.dense, summaries },
        }
    }

    /// Checks an array with a row for each query, `width` wide or without that axis.
    #[inline(never)]
    pub fn per_query(&self, name: &str, view: &View<'a>, width: Option<usize>) -> Result<Tensor<'a>> {
        check_like(name, view.form(), &self.spec.shape_per_query(width))?;
        Ok(per_query(&self.spec, view, width))
    }

    /// The same for an output.
    pub fn per_query_mut(
        &self,
        name: &str,
        view: &'a ViewMut<'_>,
        width: Option<usize>,
    ) -> Result<TensorMut<'a>> {
        Ok(TensorMut::new(view, self.per_query(name, view.view(), width)?))
    }

    /// Checks that no output shares memory with itself, another or an input.
    pub fn check_apart(&self, outputs: &[Named<'_>]) -> Result<()> {
        check_apart(outputs, &self.views)
    }
}

fn per_query<'a>(spec: &Spec<'a>, view: &View<'a>, width: Option<usize>) -> Tensor<'a> {
    let layout = spec.query_layout();
    Tensor::new(
        view,
        &spec.batch,
        layout.order(spec.heads, spec.queries, width.unwrap_or(1)),
        layout,
        width.is_some(),
    )
}

fn sources<'a>(
    spec: &Spec<'a>,
    [k_format, v_format]: [Format; 2],
    [k, v]: [&View<'a>; 2],
    page_table: Option<&View<'a>>,
) -> Result<[Source<'a>; 2]> {
    let Some(table) = page_table.map(Tensor::whole) else {
        let layout = spec.key_layout();
        let source = |view, heads, width, format: Format| {
            let sizes = layout.order(heads, spec.keys, format.elements(width));
            Source::new(Tensor::new(view, &spec.batch, sizes, layout, true), format, None)
        };
        return Ok([
            source(k, spec.k.heads, spec.k.width, k_format),
            source(v, spec.v.heads, spec.v.width, v_format),
        ]);
    };
    let [k, v] = [k, v].map(Tensor::whole);
    check_pages(spec, &table, [k.items(), k.rows()])?;
    Ok([(k, k_format), (v, v_format)].map(|(pages, format)| Source::new(pages, format, Some(table.item(0)))))
}
