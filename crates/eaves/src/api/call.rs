//! A checked call: its spec, with the arrays and the machine that it runs on.

use super::Options;
use crate::base::{Form, Layout, Result, Tensor, TensorMut, View, ViewMut, check_apart, error};
use crate::exec::Team;
use crate::isa::{AnyIsa, Geometry};
use crate::kernel::Inputs;
use crate::kv::{Format, PagedRows, Source, check_pages};
use crate::mask::{Gathered, Mask, Summary, Terms};
use crate::plan::{Schedule, Storage, gather, summarise, summarise_blocks};
use crate::spec::{Forms, Spec, check_like};

pub(super) type Summaries = Terms<Option<Summary>>;

/// All that a forward call decides before it runs.
pub(super) struct Planned {
    pub summaries: Summaries,
    pub liberties: Liberties,
    pub gathered: Vec<Option<Gathered>>,
    pub schedule: Schedule,
}

/// What a call's other options allow its plan. A plan serves only calls that allow the same.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Liberties {
    /// To list scattered keys, which changes the bits.
    gathers: bool,
    /// To take several key heads through a tile together, under one scale.
    joins_heads: bool,
}

/// An array and its name in messages.
pub(super) type Named<'a> = Option<(&'static str, &'a View<'a>)>;

pub(super) struct Call<'a> {
    pub spec: Spec<'a>,
    pub options: &'a Options<'a>,
    pub isa: AnyIsa,
    /// That of `isa`, with any kernel that the caller forces.
    pub geometry: Geometry,
    pub team: Team<'a>,
    /// The formats of k and of v.
    pub formats: [Format; 2],
    q: Tensor<'a>,
    k: Source<'a>,
    v: Source<'a>,
    pub dense: Terms<Option<Tensor<'a>>>,
    /// The arrays as they were given. The options have the others.
    pub given_q: &'a View<'a>,
    pub given_kv: KeysAndValues<'a>,
}

/// Where a call's keys and values are.
#[derive(Clone, Copy)]
pub(super) enum KeysAndValues<'a> {
    Arrays(&'a View<'a>, &'a View<'a>),
    Cache { k: &'a PagedRows, v: &'a PagedRows, longest: usize },
}

impl<'a> KeysAndValues<'a> {
    /// None for a cache, whose pages are its own.
    pub fn arrays(self) -> [Option<&'a View<'a>>; 2] {
        match self {
            Self::Arrays(k, v) => [Some(k), Some(v)],
            Self::Cache { .. } => [None; 2],
        }
    }
}

impl<'a> Call<'a> {
    pub fn new(q: &'a View<'a>, k: &'a View<'a>, v: &'a View<'a>, options: &'a Options<'a>) -> Result<Self> {
        Self::over(q, KeysAndValues::Arrays(k, v), options)
    }

    #[inline(never)]
    pub fn over(q: &'a View<'a>, kv: KeysAndValues<'a>, options: &'a Options<'a>) -> Result<Self> {
        let Options { mask, block_mask, bias, page_table, .. } = *options;
        let shapes;
        let [k, v] = match kv {
            KeysAndValues::Arrays(k, v) => [k.form(), v.form()],
            KeysAndValues::Cache { k, v, longest } => {
                shapes = [k, v].map(|rows| (rows.stored_shape(longest), rows.format.dtype()));
                shapes.each_ref().map(|(shape, dtype)| Form { shape, dtype: *dtype })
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
            KeysAndValues::Cache { k, v, .. } => [k, v].map(Source::cached),
        };
        let broadcast = |view: Option<&'a View<'a>>, shape| {
            view.map(|view| Tensor::new(view, &spec.batch, shape, Layout::Batched, true))
        };
        Ok(Self {
            options,
            isa,
            geometry: isa.geometry().forcing(choice.kernel.filter(|_| !spec.is_double())),
            team: options.team()?,
            formats,
            q: per_query(&spec, q, Some(spec.k.width)),
            k,
            v,
            dense: Terms {
                mask: broadcast(mask.or(block_mask), spec.mask_shape()),
                bias: broadcast(bias, [spec.heads, spec.queries, spec.keys]),
            },
            given_q: q,
            given_kv: kv,
            spec,
        })
    }

    /// Reads the mask and the bias.
    pub fn summarise(&self) -> Result<Summaries> {
        let read = |array: &Option<Tensor<'_>>| {
            array.as_ref().map(|array| summarise(array, false, self.isa, self.team)).transpose()
        };
        let mask = match self.dense.mask.as_ref().filter(|_| self.options.block_mask.is_some()) {
            Some(states) => Some(summarise_blocks(states, &self.spec, self.team)?),
            None => read(&self.dense.mask)?,
        };
        Ok(Terms { mask, bias: read(&self.dense.bias)? })
    }

    pub fn liberties(&self) -> Liberties {
        let gathers = self.dense.present().next().is_some() && Gathered::suits(&self.spec);
        Liberties { gathers, joins_heads: self.spec.groups_differ_only_in_data() }
    }

    /// With `for_data`, the plan holds only for these very queries, keys and values.
    #[inline]
    pub fn plan(&self, for_data: bool) -> Result<Planned> {
        let (mut summaries, liberties, mut gathered) = (self.summarise()?, self.liberties(), Vec::new());
        if liberties.gathers {
            gathered = gather(self.inputs(&summaries, &[]).mask, self.isa, self.team)?;
        }
        if for_data && gathered.is_empty() {
            summaries = self.hide_low_bias(summaries, &[])?;
        }
        let storage = Storage { formats: self.formats, token_major: self.k.is_token_major() };
        let mask = self.inputs(&summaries, &gathered).mask;
        let schedule = Schedule::new(mask, storage, &self.geometry, self.team.threads)?;
        Ok(Planned { summaries, liberties, gathered, schedule })
    }

    pub fn inputs<'s>(&'s self, summaries: &'s Summaries, gathered: &'s [Option<Gathered>]) -> Inputs<'s> {
        Inputs {
            q: &self.q,
            k: &self.k,
            v: &self.v,
            mask: Mask { spec: &self.spec, arrays: &self.dense, summaries, gathered },
        }
    }

    /// Checks an array with a row for each query, `width` wide or without that axis.
    #[inline(never)]
    pub fn per_query(&self, name: &str, view: &View<'a>, width: Option<usize>) -> Result<Tensor<'a>> {
        check_like(name, view.form(), &self.spec.shape_per_query(width))?;
        Ok(per_query(&self.spec, view, width))
    }

    /// [`per_query`](Self::per_query) for an output.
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
        let Options { mask, block_mask, bias, page_table, .. } = *self.options;
        let [k, v] = self.given_kv.arrays();
        let inputs = [
            ("q", Some(self.given_q)),
            ("k", k),
            ("v", v),
            ("mask", mask),
            ("block_mask", block_mask),
            ("bias", bias),
            ("page_table", page_table),
        ];
        check_apart(outputs, &inputs.map(|(name, view)| Some((name, view?))))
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
