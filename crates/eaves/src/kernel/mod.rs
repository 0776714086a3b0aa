//! One task's work: loops over tiles, in safe code, around the routines of [`micro`](crate::micro).
//! Nothing here knows of threads or of an instruction set.

mod backward;
mod decode;
mod forward;
mod operands;
mod partial;
mod prefill;
mod repair;
mod scores;
mod work;

use std::ops::Range;

pub(crate) use backward::{Backward, Recorded, Sums};
pub(crate) use forward::{Forward, scratch_bytes};
use partial::Partial;
pub(crate) use partial::{Targets, relative};

use crate::micro::{PairedProducts, Routines};
use crate::problem::{Problem, Sequence};
use crate::profile::Stopwatch;
use crate::real::Real;
use crate::tensor::{Plane, Rows};
use crate::visibility::{Scene, Visibility};

/// The inputs of one item's group of heads, and the loops to run on them.
struct Context<'a, T: 'static> {
    routines: &'static Routines<T>,
    pairs: Option<&'static PairedProducts<T>>,
    strip: usize,
    scene: Scene<'a>,
    q: Plane<'a>,
    k: Sequence<'a>,
    v: Sequence<'a>,
    /// Where the task will write, if that and its queries are worth prefetching.
    out: Option<Plane<'a>>,
    /// Up to where its keys are worth prefetching.
    keys_end: usize,
    watch: Stopwatch<'a>,
}

/// Which stored numbers go into a product. The others are taken as zero; see [`repair`].
#[derive(Clone, Copy, PartialEq, Eq)]
enum Values {
    AsStored,
    Finite,
    /// Small enough that their inverse is a normal number.
    Scalable,
}

impl Values {
    #[cold]
    fn zero_the_rest<T: Real>(self, data: &mut [T]) {
        data.iter_mut().for_each(|value| *value = if self.admits(*value) { *value } else { T::ZERO });
    }

    fn admits<T: Real>(self, value: T) -> bool {
        match self {
            Self::AsStored => true,
            Self::Finite => value.is_finite(),
            Self::Scalable => value.abs() < T::of(1e37),
        }
    }
}

/// A forward task's working memory.
struct Buffers<'s, T> {
    q: &'s mut [T],
    sums: &'s mut [T],
    k: &'s mut [T],
    v: &'s mut [T],
    scores: &'s mut [T],
    spare: scores::Spare<'s, T>,
    work: &'s mut [T],
    scales: &'s mut [T],
}

impl<'a, T: Real> Context<'a, T> {
    #[inline(always)]
    fn new(
        routines: &'static Routines<T>,
        visibility: &'a Visibility<'a>,
        item: usize,
        first_head: usize,
    ) -> Self {
        let scene = visibility.item(item);
        let problem = scene.problem;
        let (k, v) = problem.sequences(item, first_head);
        Self {
            routines,
            pairs: None,
            strip: problem.strip(),
            scene,
            q: problem.q.item(item),
            k,
            v,
            out: None,
            keys_end: 0,
            watch: Stopwatch::start(None),
        }
    }

    fn problem(&self) -> &'a Problem<'a> {
        self.scene.problem
    }

    /// The tile that the task takes after these keys, unless it is hidden.
    fn after(&self, keys: &Range<usize>, tile: usize) -> Range<usize> {
        keys.end..self.keys_end.min(keys.end + tile)
    }

    /// Lists these keys' rows, and their values'.
    fn list(&self, keys: Range<usize>, [key_rows, value_rows]: &mut [Rows<'a>; 2]) {
        self.k.list(keys.clone(), key_rows);
        self.v.list(keys, value_rows);
    }

    /// Copies rows into `copy` as `T`, padded with zeros to `stride`.
    #[inline(never)]
    fn stage(&self, rows: &Rows<'_>, values: Values, copy: &mut [T], stride: usize) {
        self.routines.widen(rows, T::ONE, copy, stride);
        if values != Values::AsStored {
            values.zero_the_rest(&mut copy[..rows.starts().len() * stride]);
        }
        self.packed(rows.starts().len(), rows.width(), rows.dtype().size());
    }
}
