//! Checks of the inputs' shapes and types.

use super::{KvShape, LONGEST, MOST_QUERIES, Spec, Variant, WIDEST, variant};
use crate::base::{DType, Form, Result, Shape, broadcast, broadcasts_to, ensure, error};

/// The shapes and types of a call's inputs.
pub(crate) struct Forms<'a> {
    pub q: Form<'a>,
    pub k: Form<'a>,
    pub v: Form<'a>,
    pub mask: Option<Form<'a>>,
    pub block_mask: Option<Form<'a>>,
    pub bias: Option<Form<'a>>,
    pub page_table: Option<Form<'a>>,
}

impl<'a> Spec<'a> {
    #[inline(never)]
    pub fn new(forms: &Forms<'_>, variant: &'a Variant<'a>) -> Result<Self> {
        let &Forms { q, k, v, page_table, .. } = forms;
        let ((q_batch, q_last), (k_batch, k_last), (v_batch, v_last)) =
            (split("q", q)?, split("k", k)?, split("v", v)?);
        if let Some(boundaries) = variant.varlen {
            check_varlen(forms, variant, boundaries)?;
        }
        let [[heads, queries, width], [k_heads, length, k_width], [v_heads, values, v_width]] =
            [q_last, k_last, v_last].map(|[outer, inner, width]| match variant.varlen {
                Some(_) => [inner, outer, width],
                None => [outer, inner, width],
            });
        ensure!(
            length == values,
            Value,
            "k has length {length} and v has length {values}, but they must match"
        );

        let (batch, keys) = match page_table {
            Some(table) => {
                let pages = check_page_table(table, q_batch, [k_batch, v_batch], variant)?;
                (Some(Shape::from_slice(q_batch)), pages.saturating_mul(length))
            }
            None => (broadcast(&[q_batch, k_batch, v_batch]), length),
        };
        let batch = batch.ok_or_else(|| {
            error!(
                Value,
                "the batch axes of q {q_batch:?}, k {k_batch:?} and v {v_batch:?} do not broadcast together"
            )
        })?;
        ensure!(keys <= LONGEST, Value, "page_table spans {keys} keys, but the limit is {LONGEST}");
        let rows =
            batch.iter().chain(&q_last[..2]).try_fold(1_usize, |rows, &size| rows.checked_mul(size.max(1)));
        ensure!(
            rows.is_some_and(|rows| rows <= MOST_QUERIES),
            Value,
            "q broadcasts to {batch:?} items of {q_last:?}, but the limit is {MOST_QUERIES} queries in all"
        );

        check_types(forms, variant)?;
        ensure!(
            width == k_width,
            Value,
            "q has width {width} and k has width {k_width}, but they must match"
        );
        let mut group = 0;
        for (name, shared) in [("k", k_heads), ("v", v_heads)] {
            ensure!(
                heads.is_multiple_of(shared),
                Value,
                "{name} has {shared} heads, which must divide the {heads} heads of q"
            );
            group = greatest_common_divisor(heads.checked_div(shared).unwrap_or(0), group);
        }
        for (name, form) in [("mask", forms.mask), ("bias", forms.bias)] {
            let (Some(Form { shape, .. }), scores) = (form, [heads, queries, keys]) else { continue };
            ensure!(
                broadcasts_to(shape, &batch, &scores),
                Value,
                "{name} has shape {shape:?}, which does not broadcast to {:?}",
                [&batch[..], &scores].concat()
            );
        }

        let spec = Self {
            variant,
            items: variant.varlen.map_or_else(|| batch.iter().product(), |(q, _)| q.len() - 1),
            batch,
            heads,
            queries,
            keys,
            k: KvShape { heads: k_heads, width, dtype: k.dtype },
            v: KvShape { heads: v_heads, width: v_width, dtype: v.dtype },
            group: group.max(1),
            q_dtype: q.dtype,
            has_heads: q.shape.len() > 2 || page_table.is_none() && k.shape.len().max(v.shape.len()) > 2,
            scale: variant.scale.unwrap_or_else(|| 1.0 / (width.max(1) as f64).sqrt()),
        };
        variant::check(&spec)?;
        if forms.block_mask.is_some() || variant.mask_function.is_some() {
            check_block_mask(forms, &spec)?;
        }
        Ok(spec)
    }
}

/// An array's batch axes, and its last three in its own order, with the width in numbers. Rank 2 has one head.
fn split<'v>(name: &str, form: Form<'v>) -> Result<(&'v [usize], [usize; 3])> {
    let (batch, last) = match *form.shape {
        [ref batch @ .., heads, rows, width] => (batch, [heads, rows, width]),
        [rows, width] => (&[][..], [1, rows, width]),
        ref shape => {
            return Err(error!(
                Value,
                "{name} has shape {shape:?}, but needs at least 2 axes: [..., length, width]"
            ));
        }
    };
    let [outer, inner, elements] = last;
    let width = elements.saturating_mul(form.dtype.numbers());
    ensure!(
        outer.max(inner) <= LONGEST,
        Value,
        "{name} has shape {:?}, but the limit on its length and heads is {LONGEST}",
        form.shape
    );
    ensure!(width <= WIDEST, Value, "{name} has width {width}, but the limit is {WIDEST}");
    Ok((batch, [outer, inner, width]))
}

/// Which types may store keys and values is for `kv::Format` to say.
fn check_types(forms: &Forms<'_>, variant: &Variant<'_>) -> Result<()> {
    let [q, k, v] = [forms.q.dtype, forms.k.dtype, forms.v.dtype];
    ensure!(q.is_wide_float(), Type, "q is {q}, but must be f32, bf16, f16 or f64");
    ensure!(
        k == v || variant.mixed_dtypes || k.is_block() || v.is_block(),
        Type,
        "k is {k} and v is {v}, but they must have the same dtype"
    );
    for (name, dtype) in [("k", k), ("v", v)] {
        ensure!(
            (q == DType::F64) == (dtype == DType::F64),
            Type,
            "q is {q} and {name} is {dtype}, but f64 cannot be mixed with another dtype"
        );
    }
    if let Some(Form { dtype, .. }) = forms.mask {
        ensure!(dtype == DType::Bool, Type, "mask is {dtype}, but must be bool; pass numbers as bias");
    }
    if let Some(Form { dtype, .. }) = forms.bias {
        ensure!(dtype.is_wide_float(), Type, "bias is {dtype}, but must be f32, bf16, f16 or f64");
    }
    Ok(())
}

/// Checks all but the entries.
#[inline(never)]
fn check_block_mask(forms: &Forms<'_>, spec: &Spec<'_>) -> Result<()> {
    let (Some(Form { shape, dtype }), Some(size)) = (forms.block_mask, spec.variant.block_size) else {
        return Err(error!(Value, "mask_function needs a block_mask, which says where it is asked"));
    };
    ensure!(
        forms.mask.is_none(),
        Value,
        "mask and block_mask cannot be used together; pass the mask as a bias"
    );
    ensure!(
        matches!(dtype, DType::Bool | DType::I32),
        Type,
        "block_mask is {dtype}, but must be bool or i32"
    );
    ensure!(!size.contains(&0), Value, "block_mask has blocks of {size:?}, but each needs a query and a key");
    ensure!(
        broadcasts_to(shape, &spec.batch, &spec.mask_shape()),
        Value,
        "block_mask has shape {shape:?}, which does not broadcast to {:?}, the blocks of {size:?}",
        [&spec.batch[..], &spec.mask_shape()].concat()
    );
    Ok(())
}

fn check_varlen(forms: &Forms<'_>, variant: &Variant<'_>, (cu_q, cu_k): (&[i64], &[i64])) -> Result<()> {
    for (name, Form { shape, .. }) in [("q", forms.q), ("k", forms.k), ("v", forms.v)] {
        ensure!(
            shape.len() == 3,
            Value,
            "{name} has shape {shape:?}, but packed arrays are [tokens, heads, width]"
        );
    }
    let excluded = [
        ("mask", forms.mask.is_some()),
        ("block_mask", forms.block_mask.is_some()),
        ("bias", forms.bias.is_some()),
        ("kv_lens", variant.kv_lens.is_some()),
        ("page_table", forms.page_table.is_some()),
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
    check_boundaries("cu_seqlens_q", cu_q, forms.q.shape[0])?;
    check_boundaries("cu_seqlens_k", cu_k, forms.k.shape[0])
}

pub(super) fn check_boundaries(name: &str, boundaries: &[i64], tokens: usize) -> Result<()> {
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

/// Checks all but the entries, and returns how many pages the table has for each item.
fn check_page_table(
    Form { shape, dtype }: Form<'_>,
    batch: &[usize],
    pages: [&[usize]; 2],
    variant: &Variant<'_>,
) -> Result<usize> {
    ensure!(matches!(dtype, DType::I32 | DType::I64), Type, "page_table is {dtype}, but must be i32 or i64");
    ensure!(
        variant.kv_lens.is_some(),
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
    Ok(shape[1])
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
