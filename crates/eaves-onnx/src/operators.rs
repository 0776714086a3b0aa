//! The operators of the domain `eaves`. Each has the attribute `recipe`, and any number of inputs.

use std::ffi::CStr;
use std::sync::{Mutex, OnceLock, PoisonError};

use eaves::Executor;

use crate::array::layout::{broadcast, checked, joined};
use crate::array::{Array, Number};
use crate::evaluate::evaluate;
use crate::host::Context;
use crate::recipe::Recipe;
use crate::{Result, ensure};

/// Copying fewer takes less time than waking a thread.
const FLOATS_PER_THREAD: usize = 1 << 15;

#[derive(Clone, Copy)]
pub enum Kind {
    /// The recipe's result, which holds floats.
    Attention,
    /// The same, for a recipe with no attention in it.
    Floats,
    /// The same for int64: shapes and positions.
    Integers,
    /// A cache with new rows in it. The first input is the cache so far, which may be the output too. The recipe's results are
    /// the new rows, how many old rows stay before them, and the new cache's length. The rest of a new cache is zero.
    Append,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Attention, Self::Floats, Self::Integers, Self::Append];

    pub fn name(self) -> &'static CStr {
        match self {
            Self::Attention => c"Attention",
            Self::Floats => c"Floats",
            Self::Integers => c"Integers",
            Self::Append => c"Append",
        }
    }

    pub fn compute(self, recipe: &Recipe, context: &Context<'_>) -> Result<()> {
        let results = evaluate(recipe, context.inputs(matches!(self, Self::Append))?, context)?;
        match (self, &results[..]) {
            (Self::Attention | Self::Floats, [value]) => value.write(context.output(value.shape())?, context),
            (Self::Integers, [value]) => {
                let array = value.computed(context)?;
                let out = context.output(array.shape())?.iter_mut();
                out.zip(array.numbers()).for_each(|(out, number)| *out = Number::integer(number));
                Ok(())
            }
            (Self::Append, [new, kept, length]) => {
                append(context, &new.computed(context)?, &kept.computed(context)?, &length.computed(context)?)
            }
            _ => Err(format!("the node's recipe has {} results", results.len()).into()),
        }
    }
}

fn append(context: &Context<'_>, new: &Array<'_>, kept: &Array<'_>, length: &Array<'_>) -> Result<()> {
    let (Some((heads, &[rows, width])), Some(length)) = (new.shape().split_last_chunk(), length.uniform())
    else {
        return Err(format!("rows of shape {:?} cannot be appended", new.shape()).into());
    };
    let length = usize::try_from(length.integer())?;
    let (past_shape, past, out) = context.continued_output(&checked(joined(heads, &[length, width]))?)?;
    let old_length = match past_shape.split_last_chunk() {
        Some((own, &[old_length, own_width])) if (own, own_width) == (heads, width) => old_length,
        _ if past_shape.is_empty() => 0,
        _ => {
            return Err(format!(
                "a cache of shape {past_shape:?} cannot take rows of shape {:?}",
                new.shape()
            )
            .into());
        }
    };
    let kept = kept.repeated(&broadcast(kept.shape(), heads)?)?;
    ensure!(kept.shape() == heads, "lengths of shape {:?} do not fit heads of shape {heads:?}", kept.shape());
    let fits = |kept: Number| {
        usize::try_from(kept.integer()).is_ok_and(|kept| kept <= old_length && kept + rows <= length)
    };
    ensure!(
        kept.numbers().all(fits),
        "the lengths do not fit a cache of {old_length} rows that grows to {length}"
    );
    if out.is_empty() {
        return Ok(());
    }
    let workers = context.threads().min(out.len() * usize::from(past.is_some()) / FLOATS_PER_THREAD).max(1);
    let caches: Vec<_> = out.chunks_mut(length * width).map(Mutex::new).collect();
    let failure = OnceLock::new();
    context.run(workers, &|worker| {
        for head in worker * caches.len() / workers..(worker + 1) * caches.len() / workers {
            let mut cache = caches[head].lock().unwrap_or_else(PoisonError::into_inner);
            let (before, rest) = cache.split_at_mut(kept.get(head).integer() as usize * width);
            let (own, after) = rest.split_at_mut(rows * width);
            if let Some(past) = &past {
                before.copy_from_slice(&past[head * old_length * width..][..before.len()]);
                after.fill(0.0);
            }
            if let Err(error) = new.copy_to(head * own.len(), own) {
                failure.get_or_init(|| error.to_string());
            }
        }
    });
    failure.into_inner().map_or(Ok(()), |error| Err(error.into()))
}
