//! A plan that is made once and run on many inputs.

use std::fmt;
use std::marker::PhantomData;

use super::call::{Call, Planned};
use super::{Gradients, Options, Outputs, Saved};
use crate::base::{Result, View, collected, ensure, push};
use crate::isa::Kernel;
use crate::spec::{Spec, Variant};

/// A call's plan, made once and run on many inputs, as all the layers of a model do. It holds the tasks, and the
/// summaries of the dense mask and bias, so a run does not scan those again. A run gives the bits that a plain
/// call would.
///
/// Each run must have the shapes, types, mask or block mask, bias, causality, window, lengths, offsets, compute type, denormal
/// handling and back end that were prepared. Its data and strides may differ, and so may all other options: scales,
/// score operations, the mask function, sinks, dropout, the page table's entries and the threads.
///
/// ```
/// use eaves::{Options, Prepared, View, ViewMut};
///
/// let (zeros, shape) = ([0.0_f32; 3], [1, 3, 1]);
/// let (qk, mask) = (View::new(&zeros, &shape)?, View::new(&[true, false, true], &[3])?);
/// let options = Options::new().mask(&mask);
/// let plan = Prepared::new(&qk, &qk, &qk, &options)?;
/// for (v, mean) in [([1.0_f32, 9.0, 3.0], 2.0), ([4.0, 9.0, 6.0], 5.0)] {
///     let mut out = [0.0_f32; 3];
///     plan.attention(&qk, &qk, &View::new(&v, &shape)?, ViewMut::new(&mut out, &shape)?, &options)?;
///     assert_eq!(out, [mean; 3]);
/// }
/// # Ok::<(), eaves::Error>(())
/// ```
pub struct Prepared<'a> {
    plan: Planned,
    /// What [`visit_premises`] found.
    premises: Vec<Vec<i64>>,
    /// Keeps the mask and the bias from changing under their summaries. They are read only through a run's options.
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> Prepared<'a> {
    /// Checks and plans a call. Of q, k and v, only the shapes and types are used.
    pub fn new(q: &View<'_>, k: &View<'_>, v: &View<'_>, options: &Options<'a>) -> Result<Self> {
        let call = Call::new(q, k, v, options)?;
        let (plan, mut premises) = (call.plan(false)?, Vec::new());
        visit_premises(&call, &mut |_, values| push(&mut premises, collected(values.map(Ok))?))?;
        Ok(Self { plan, premises, borrow: PhantomData })
    }

    /// [`attention`](crate::attention) by this plan.
    ///
    /// # Errors
    /// As for that, and an argument that differs from what was prepared is refused by name.
    pub fn attention<'o>(
        &self,
        q: &View<'_>,
        k: &View<'_>,
        v: &View<'_>,
        outputs: impl Into<Outputs<'o>>,
        options: &Options<'_>,
    ) -> Result<()> {
        let (outputs, call) = (outputs.into(), Call::new(q, k, v, options)?);
        self.check(&call)?;
        call.attend(&outputs, Some(&self.plan))
    }

    /// [`backward`](crate::backward) with this plan's summaries.
    ///
    /// # Errors
    /// As for that, and an argument that differs from what was prepared is refused by name.
    pub fn backward(
        &self,
        saved: &Saved<'_>,
        mut gradients: Gradients<'_>,
        options: &Options<'_>,
    ) -> Result<()> {
        let call = Call::new(saved.q, saved.k, saved.v, options)?;
        self.check(&call)?;
        call.backward(saved, &mut gradients, Some(&self.plan.summaries))
    }

    fn check(&self, call: &Call<'_>) -> Result<()> {
        let mut premises = self.premises.iter();
        visit_premises(call, &mut |name, values| {
            let is_same = premises.next().is_some_and(|prepared| values.eq(prepared.iter().copied()));
            ensure!(is_same, Value, "{name} must be as when the plan was prepared");
            Ok(())
        })
    }
}

/// Takes a premise's name in messages, and its value as numbers.
type Visitor<'v> = dyn FnMut(&str, &mut dyn Iterator<Item = i64>) -> Result<()> + 'v;

/// Visits all that a plan is valid for.
#[inline(never)]
fn visit_premises(call: &Call<'_>, visit: &mut Visitor<'_>) -> Result<()> {
    let Spec { ref batch, heads, queries, keys, k, v, q_dtype, variant, .. } = call.spec;
    // Each field is named, so that a new one must be sorted here. Those left out change only a task's cost.
    let Variant {
        causal,
        window,
        kv_lens,
        q_offset,
        varlen,
        block_size,
        compute,
        keep_denormals,
        mask_function,
        scale: _,
        score_ops: _,
        sinks: _,
        dropout: _,
        k_scale: _,
        v_scale: _,
        mixed_dtypes: _,
    } = *variant;
    let mut sizes =
        |name, lists: [&[usize]; 2]| visit(name, &mut lists.into_iter().flatten().map(|&size| size as i64));
    sizes("the shape of q", [batch, &[heads, queries, k.width]])?;
    sizes("the shapes of k and v", [&[keys], &[k.heads, v.heads, v.width]])?;
    sizes("the types of q, k and v", [&[q_dtype as usize], &[k.dtype as usize, v.dtype as usize]])?;
    sizes("causal", [&[causal.into()], &[]])?;
    sizes("window", [&[window.0.unwrap_or(usize::MAX)], &[window.1.unwrap_or(usize::MAX)]])?;
    sizes("the block size", [&block_size.unwrap_or_default(), &[]])?;
    sizes("whether there is a mask_function", [&[mask_function.is_some().into()], &[]])?;
    sizes("compute", [&[compute as usize], &[]])?;
    sizes("flush_denormals", [&[keep_denormals.into()], &[]])?;
    sizes("the back end", [&[call.options.chosen_backend()? as usize], &[]])?;
    visit("the kernel", &mut call.geometry.forced.map_or("", Kernel::name).bytes().map(i64::from))?;
    let (cu_q, cu_k) = varlen.unzip();
    for (name, list) in
        [("kv_lens", kv_lens), ("q_offset", q_offset), ("cu_seqlens_q", cu_q), ("cu_seqlens_k", cu_k)]
    {
        visit(name, &mut list.unwrap_or_default().iter().copied())?;
    }
    for (name, view) in [
        ("mask, in the same memory,", call.options.mask),
        ("block_mask, in the same memory,", call.options.block_mask),
        ("bias, in the same memory,", call.options.bias),
    ] {
        let place = view.map(|view| [view.origin().addr() as i64, view.dtype() as i64]);
        let axes = view.iter().flat_map(|view| view.shape().iter().zip(view.strides()));
        visit(
            name,
            &mut place.into_iter().chain(axes.map(|(&size, &stride)| [size as i64, stride as i64])).flatten(),
        )?;
    }
    Ok(())
}

impl fmt::Debug for Prepared<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tasks = self.plan.schedule.tasks.len();
        f.debug_struct("Prepared").field("tasks", &tasks).finish_non_exhaustive()
    }
}
