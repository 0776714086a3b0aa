//! Checks of q, k, v and the page table.

use super::{LONGEST, MOST_QUERIES, Problem, Store, WIDEST, each, options};
use crate::error::{ensure, error};
use crate::exec::Team;
use crate::tensor::{Layout, Plane, Tensor};
use crate::view::Shape;
use crate::{DType, Options, Result, View, default_backend};

/// An array's batch axes, and its last three in its own order. Rank 2 has one head.
fn split<'v>(name: &str, view: &'v View<'_>) -> Result<(&'v [usize], [usize; 3])> {
    let (batch, last) = match *view.shape() {
        [ref batch @ .., heads, rows, width] => (batch, [heads, rows, width]),
        [rows, width] => (&[][..], [1, rows, width]),
        ref shape => {
            return Err(error!(
                Value,
                "{name} has shape {shape:?}, but needs at least 2 axes: [..., length, width]"
            ));
        }
    };
    let [outer, inner, width] = last;
    ensure!(
        outer.max(inner) <= LONGEST,
        Value,
        "{name} has shape {:?}, but the limit on its length and heads is {LONGEST}",
        view.shape()
    );
    ensure!(width <= WIDEST, Value, "{name} has width {width}, but the limit is {WIDEST}");
    Ok((batch, last))
}

/// The shape that all of these broadcast to.
fn broadcast(shapes: &[&[usize]]) -> Option<Shape> {
    let mut joint = Shape::from_elem(1, shapes.iter().map(|shape| shape.len()).max()?);
    for shape in shapes {
        for (joint, &size) in joint.iter_mut().rev().zip(shape.iter().rev()) {
            if *joint == 1 {
                *joint = size;
            } else if size != 1 && size != *joint {
                return None;
            }
        }
    }
    Some(joint)
}

fn tensor<'a>(
    name: &str,
    view: &View<'a>,
    batch: &[usize],
    last: [usize; 3],
    layout: Layout<'a>,
) -> Result<Tensor<'a>> {
    Tensor::new(view, batch, last, layout, true).ok_or_else(|| {
        error!(
            Value,
            "{name} has shape {:?}, which does not broadcast to {:?}",
            view.shape(),
            [batch, &last].concat()
        )
    })
}

fn check_boundaries(name: &str, boundaries: &[i64], tokens: usize) -> Result<()> {
    let (first, last) = (boundaries.first(), boundaries.last());
    ensure!(first.is_some(), Value, "{name} is empty, but must hold at least the boundary 0");
    ensure!(first == Some(&0), Value, "{name} starts at {}, but must start at 0", boundaries[0]);
    if let Some(pair) = boundaries.windows(2).find(|pair| pair[0] > pair[1]) {
        return Err(error!(Value, "{name} falls from {} to {}, but must never decrease", pair[0], pair[1]));
    }
    let end = boundaries[boundaries.len() - 1];
    ensure!(
        last == Some(&(tokens as i64)),
        Value,
        "{name} ends at {end}, but must end at the token count, {tokens}"
    );
    Ok(())
}

fn check_packing(
    views: [(&str, &View<'_>); 3],
    options: &Options<'_>,
    (cu_q, cu_k): (&[i64], &[i64]),
) -> Result<()> {
    for (name, view) in views {
        ensure!(
            view.shape().len() == 3,
            Value,
            "{name} has shape {:?}, but packed arrays are [tokens, heads, width]",
            view.shape()
        );
    }
    let excluded = [
        ("mask", options.mask.is_some()),
        ("bias", options.bias.is_some()),
        ("kv_lens", options.kv_lens.is_some()),
        ("page_table", options.page_table.is_some()),
    ];
    for (name, given) in excluded {
        ensure!(!given, Value, "{name} cannot be used with packed sequences");
    }
    ensure!(
        cu_q.len() == cu_k.len(),
        Value,
        "cu_seqlens_q has {} entries and cu_seqlens_k {}, but they must match",
        cu_q.len(),
        cu_k.len()
    );
    check_boundaries("cu_seqlens_q", cu_q, views[0].1.shape()[0])?;
    check_boundaries("cu_seqlens_k", cu_k, views[1].1.shape()[0])
}

/// Checks all but the entries, and returns the table with how many pages it has for each item.
fn page_table<'a>(
    table: &View<'a>,
    batch: &[usize],
    pages: [&[usize]; 2],
    options: &Options<'_>,
) -> Result<(Plane<'a>, usize)> {
    let (dtype, shape) = (table.dtype(), table.shape());
    ensure!(matches!(dtype, DType::I32 | DType::I64), Type, "page_table is {dtype}, but must be i32 or i64");
    ensure!(
        options.kv_lens.is_some(),
        Value,
        "page_table needs kv_lens, to say how much of each row is in use"
    );
    ensure!(
        pages[0].len() == 1 && pages[0] == pages[1],
        Value,
        "with page_table, k and v must be [page, heads, page_size, width] with equally many pages, but their leading axes are {:?} and {:?}",
        pages[0],
        pages[1]
    );
    let items = batch.iter().product();
    ensure!(
        shape.len() == 2 && shape[0] == items,
        Value,
        "page_table has shape {shape:?}, but needs [{items}, pages], a row for each item of q"
    );
    Ok((tensor("page_table", table, &[], [1, items, shape[1]], Layout::Batched)?.item(0), shape[1]))
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

impl<'a> Problem<'a> {
    #[inline(never)]
    pub fn new(q: &'a View<'a>, k: &'a View<'a>, v: &'a View<'a>, options: &'a Options<'a>) -> Result<Self> {
        let ((q_batch, _), (k_batch, k_last), (v_batch, v_last)) =
            (split("q", q)?, split("k", k)?, split("v", v)?);
        if let Some(boundaries) = options.varlen {
            check_packing([("q", q), ("k", k), ("v", v)], options, boundaries)?;
        }
        let (layout, length_axis) =
            options.varlen.map_or((Layout::Batched, 1), |(_, k)| (Layout::Packed(k), 0));
        let (length, values) = (k_last[length_axis], v_last[length_axis]);
        ensure!(
            length == values,
            Value,
            "k has length {length} and v has length {values}, but they must match"
        );

        let table = options
            .page_table
            .map(|table| page_table(table, q_batch, [k_batch, v_batch], options))
            .transpose()?;
        let batch =
            if table.is_some() { Some(q_batch.into()) } else { broadcast(&[q_batch, k_batch, v_batch]) };
        let batch = batch.ok_or_else(|| {
            error!(
                Value,
                "the batch axes of q {q_batch:?}, k {k_batch:?} and v {v_batch:?} do not broadcast together"
            )
        })?;
        let stored_batch = if table.is_some() { k_batch } else { &batch };
        let entries = table.map(|(entries, _)| entries);
        let stores = (
            Store::new(tensor("k", k, stored_batch, k_last, layout)?, entries),
            Store::new(tensor("v", v, stored_batch, v_last, layout)?, entries),
        );
        let keys = table.map_or(length, |(_, pages)| pages.saturating_mul(length));
        ensure!(keys <= LONGEST, Value, "page_table spans {keys} keys, but the limit is {LONGEST}");
        let mut problem = Self::over(q, batch, stores, keys, options)?;
        problem.has_heads =
            q.shape().len() > 2 || table.is_none() && k.shape().len().max(v.shape().len()) > 2;
        problem.inputs[1..3].copy_from_slice(&[Some(("k", k)), Some(("v", v))]);
        if let Some(entries) = entries {
            problem.check_pages(entries, length, k_batch[0])?;
        }
        Ok(problem)
    }

    /// For keys and values that are in stores already.
    #[inline(never)]
    pub fn over(
        q: &'a View<'a>,
        batch: Shape,
        (k, v): (Store<'a>, Store<'a>),
        keys: usize,
        options: &'a Options<'a>,
    ) -> Result<Self> {
        let (_, last) = split("q", q)?;
        let rows =
            batch.iter().chain(&last[..2]).try_fold(1_usize, |rows, &size| rows.checked_mul(size.max(1)));
        ensure!(
            rows.is_some_and(|rows| rows <= MOST_QUERIES),
            Value,
            "q broadcasts to {batch:?} items of {last:?}, but the limit is {MOST_QUERIES} queries in all"
        );
        let layout = options.varlen.map_or(Layout::Batched, |(q, _)| Layout::Packed(q));
        let queries = tensor("q", q, &batch, last, layout)?;
        let (dtype, heads, width) = (q.dtype(), queries.heads(), queries.width());

        ensure!(dtype.is_wide_float(), Type, "q is {dtype}, but must be f32, bf16, f16 or f64");
        ensure!(
            k.dtype == v.dtype,
            Type,
            "k is {} and v is {}, but they must have the same dtype",
            k.dtype,
            v.dtype
        );
        let storable = k.dtype.is_wide_float() || k.dtype.is_fp8();
        ensure!(
            storable,
            Type,
            "k and v are {}, but must have a float dtype: f32, bf16, f16, f64 or fp8",
            k.dtype
        );
        ensure!(
            (dtype == DType::F64) == (k.dtype == DType::F64),
            Type,
            "q is {dtype} and k is {}, but f64 cannot be mixed with another dtype",
            k.dtype
        );
        ensure!(
            width == k.width,
            Value,
            "q has width {width} and k has width {}, but they must match",
            k.width
        );
        let mut group = 0;
        for (name, shared) in [("k", k.heads), ("v", v.heads)] {
            ensure!(
                heads.is_multiple_of(shared),
                Value,
                "{name} has {shared} heads, which must divide the {heads} heads of q"
            );
            group = greatest_common_divisor(heads.checked_div(shared).unwrap_or(0), group);
        }

        let scores = |name, view| tensor(name, view, &batch, [heads, queries.rows(), keys], Layout::Batched);
        let mask = options.mask.map(|mask| scores("mask", mask)).transpose()?;
        let bias = options.bias.map(|bias| scores("bias", bias)).transpose()?;
        let backend = options.backend.map_or_else(default_backend, Ok)?;
        let named = |name, view: Option<&'a View<'a>>| view.map(|view| (name, view));
        let problem = Self {
            options,
            batch,
            q: queries,
            k,
            v,
            mask,
            bias,
            keys,
            group: group.max(1),
            backend,
            tables: backend.tables()?,
            team: Team::new(options)?,
            scale: options.scale.unwrap_or_else(|| 1.0 / (width.max(1) as f64).sqrt()),
            has_heads: true,
            inputs: [
                Some(("q", q)),
                None,
                None,
                named("mask", options.mask),
                named("bias", options.bias),
                named("page_table", options.page_table),
            ],
        };
        options::check(&problem)?;
        Ok(problem)
    }

    fn check_pages(&self, table: Plane<'_>, page_size: usize, pages: usize) -> Result<()> {
        // An entry that is broadcast is checked once, however often it repeats.
        let strides = self.options.page_table.map_or(&[1, 1][..], View::strides);
        let distinct = |count: usize, repeats: bool| if repeats { count.min(1) } else { count };
        let one_length = self.options.kv_lens.is_some_and(|lengths| lengths.len() == 1);
        for item in 0..distinct(self.items(), strides[0] == 0 && one_length) {
            let length = each(self.options.kv_lens, item).unwrap_or(0) as usize;
            for index in 0..distinct(length.div_ceil(page_size.max(1)), strides[1] == 0) {
                let page: f64 = table.get(0, item, index);
                ensure!(
                    (0.0..pages as f64).contains(&page),
                    Value,
                    "page_table[{item}, {index}] is {}, but k and v have {pages} pages",
                    page as i64
                );
            }
        }
        Ok(())
    }
}
