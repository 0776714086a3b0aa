//! Merging results over disjoint sets of keys.

use super::Options;
use crate::base::{
    DType, Layout, Result, Tensor, TensorMut, View, ViewMut, check_apart, collected, cut, ensure,
};
use crate::isa::with_isa;
use crate::kernel::{Merge, Targets};
use crate::micro::MAX_STRIP;
use crate::spec::{check_like, check_merge, check_per_row_type};

/// Lses this far apart from one float to the next have lost their sums. In f32 that is from 2^20 on.
const COARSE: f64 = 0.125;
/// A part whose lse is this far below another's has no weight to speak of.
const NEGLIGIBLE: f64 = 40.0;
/// Comparing an lse takes as long as this many multiply-adds.
const LSE_WORK: f64 = 64.0;

/// Joins the outputs `[..., H, L, Ev]` and lses `[..., H, L]` of calls that shared their queries and had no
/// key in common. Sinks are set in these options, and not in those of the parts. Beside them, only the
/// back end, the threads, the executor, the interrupt check and the flushing of denormals apply.
///
/// # Errors
/// Besides bad shapes and types: a row whose leading lses are so large that they no longer tell their parts' weights, from
/// 2^20 in f32. That happens where a bias like the lowest float lies on all of a row's keys. Nothing is written then.
///
/// ```
/// use eaves::{Options, View, ViewMut};
///
/// // The second part has three times the weight of the first.
/// let (outs, lses) = ([[1.0_f32], [5.0]], [[0.0], [3.0_f32.ln()]]);
/// let outs = [View::new(&outs[0], &[1, 1])?, View::new(&outs[1], &[1, 1])?];
/// let lses = [View::new(&lses[0], &[1])?, View::new(&lses[1], &[1])?];
/// let (mut out, mut lse) = ([0.0_f32], [0.0_f32]);
/// eaves::merge(&outs, &lses, ViewMut::new(&mut out, &[1, 1])?, ViewMut::new(&mut lse, &[1])?, &Options::new())?;
/// assert!((out[0] - 4.0).abs() < 1e-5);
/// # Ok::<(), eaves::Error>(())
/// ```
pub fn merge(
    outs: &[View<'_>],
    lses: &[View<'_>],
    out: ViewMut<'_>,
    lse: ViewMut<'_>,
    options: &Options<'_>,
) -> Result<()> {
    let sinks = options.variant.sinks;
    ensure!(
        !outs.is_empty() && outs.len() == lses.len(),
        Value,
        "there are {} outs and {} lses, but merge needs equally many, and at least one",
        outs.len(),
        lses.len()
    );
    let (shape, double) = (outs[0].shape(), lses[0].dtype() == DType::F64);
    let (batch, [heads, rows, width]) = check_merge(shape, sinks)?;
    let tensor = |name: &str, view, columns: bool| {
        check_like(name, View::form(view), &shape[..shape.len() - usize::from(!columns)])?;
        if !columns {
            check_per_row_type(name, view.dtype(), double)?;
        }
        Ok(Tensor::new(view, batch, [heads, rows, if columns { width } else { 1 }], Layout::Batched, columns))
    };
    let parts = outs
        .iter()
        .zip(lses)
        .map(|(out, lse)| Ok((tensor("one of outs", out, true)?, tensor("one of lses", lse, false)?)));
    let (parts, team) = (collected(parts)?, options.team()?);
    let targets = Targets {
        out: TensorMut::new(&out, tensor("out", out.view(), true)?),
        lse: Some(TensorMut::new(&lse, tensor("lse", lse.view(), false)?)),
        stats: None,
    };
    for (part, part_lse) in outs.iter().zip(lses) {
        let inputs = [Some(("one of outs", part)), Some(("one of lses", part_lse))];
        check_apart(&[Some(("out", out.view())), Some(("lse", lse.view()))], &inputs)?;
    }
    let merge = Merge { parts, sinks, targets };
    let planes = merge.targets.out.layout().items() * heads;
    team.sized_for(planes as f64 * rows as f64 * outs.len() as f64 * LSE_WORK)
        .for_each(if rows == 0 { 0 } else { planes }, &|plane, _| {
            check_weights(&merge, plane / heads, plane % heads, double)
        })?;
    with_isa!(options.isa(double)?, |isa| merge.run(isa, team))
}

/// Refuses a row in which two parts have weight, but their lses are too coarse to say how much.
#[inline(never)]
fn check_weights(merge: &Merge<'_>, item: usize, head: usize, double: bool) -> Result<()> {
    let epsilon = if double { f64::EPSILON } else { f32::EPSILON.into() };
    let sink = merge.sinks.map_or(f64::NEG_INFINITY, |sinks| sinks[head]);
    for queries in cut(0..merge.targets.out.layout().rows(), MAX_STRIP) {
        let mut leading = [[sink, f64::NEG_INFINITY]; MAX_STRIP];
        for lse in merge.parts.iter().map(|(_, lse)| lse.item(item)) {
            for ([largest, second], query) in leading.iter_mut().zip(queries.clone()) {
                let own: f64 = lse.get(head, query, 0);
                if own > *second {
                    (*largest, *second) = (largest.max(own), largest.min(own));
                }
            }
        }
        for ([largest, second], query) in leading.into_iter().zip(queries) {
            let spacing = largest.abs() * epsilon;
            ensure!(
                !((COARSE..f64::INFINITY).contains(&spacing) && second >= largest - spacing - NEGLIGIBLE),
                Value,
                "the lses of head {head} and query {query} are too coarse to weigh the parts; hide keys with a mask \
                 or -inf, not with a large finite bias"
            );
        }
    }
    Ok(())
}
