//! A caller's own functions on tiles of scores, after FlexAttention's `score_mod` and `mask_mod` (Dong et al., 2024).

use std::ops::Range;

use crate::base::SparseSum;

/// Which query and key each score of a tile belongs to.
///
/// How a call is cut into tiles, and how they lie, differs between calls and CPUs.
/// Its slice also holds padding, which may be given any value.
pub struct TileIndices<'a> {
    pub(crate) item: usize,
    pub(crate) rows: &'a [(usize, usize)],
    pub(crate) keys: Range<usize>,
    pub(crate) strides: [usize; 2],
    /// How many heads are interleaved in the rows.
    pub(crate) group: usize,
    /// One bit for each of the keys that a row sees. It is slow.
    pub(crate) seen: &'a dyn Fn(usize) -> u128,
}

impl TileIndices<'_> {
    /// The most keys in a tile.
    pub const MOST_KEYS: usize = 128;

    /// The item's row-major index in the batch.
    pub fn item(&self) -> usize {
        self.item
    }

    /// The head and the query of each row.
    pub fn rows(&self) -> &[(usize, usize)] {
        self.rows
    }

    /// The keys, which all rows share.
    pub fn keys(&self) -> Range<usize> {
        self.keys.clone()
    }

    /// The steps in the slice from one row to the next, and from one key to the next. One of them is 1.
    pub fn strides(&self) -> [usize; 2] {
        self.strides
    }

    /// Each score's index in the slice, with its head, query and key.
    pub fn places(&self) -> impl Iterator<Item = (usize, (usize, usize, usize))> {
        self.keys().enumerate().flat_map(move |(column, key)| {
            self.rows.iter().enumerate().map(move |(row, &(head, query))| {
                (row * self.strides[0] + column * self.strides[1], (head, query, key))
            })
        })
    }
}

/// An operation on scores, in the type computed in. Any thread may call it, and may do so again for the same tile.
///
/// For stable bits, each result must follow from that score and its indices alone.
///
/// ```
/// use eaves::{Options, ScoreFunction, SparseSum, TileIndices, View, ViewMut};
///
/// /// Adds a learned number for each key.
/// struct KeyBias([f32; 2]);
///
/// impl ScoreFunction<f32> for KeyBias {
///     fn apply(&self, tile: &TileIndices<'_>, scores: &mut [f32]) {
///         tile.places().for_each(|(at, (_, _, key))| scores[at] += self.0[key]);
///     }
///
///     fn differentiate(&self, tile: &TileIndices<'_>, _: &[f32], gradient: &mut [f32], own: &mut SparseSum) {
///         tile.places().for_each(|(at, (_, _, key))| own.add(key, gradient[at].into()));
///     }
/// }
///
/// let (zeros, mut out, bias) = ([0.0_f32; 2], [0.0_f32], KeyBias([0.0, 3_f32.ln()]));
/// let (q, k) = (View::new(&zeros[..1], &[1, 1])?, View::new(&zeros, &[2, 1])?);
/// let v = View::new(&[0.0_f32, 4.0], &[2, 1])?;
/// eaves::attention(&q, &k, &v, ViewMut::new(&mut out, &[1, 1])?, &Options::new().score_function(&bias))?;
/// assert!((out[0] - 3.0).abs() < 1e-6);
/// # Ok::<(), eaves::Error>(())
/// ```
pub trait ScoreFunction<T>: Sync {
    /// Replaces each score. Those of hidden keys may be NaN, and are hidden afterwards.
    fn apply(&self, tile: &TileIndices<'_>, scores: &mut [T]);

    /// Turns the gradient of the results into that of the `scores` that they came from. It is zero for a hidden key, and
    /// must stay so. What is added to `parameters` is summed in [`Gradients::parameters`](crate::Gradients::parameters).
    fn differentiate(
        &self,
        tile: &TileIndices<'_>,
        scores: &[T],
        gradient: &mut [T],
        parameters: &mut SparseSum,
    );

    /// About how many of a product's multiply-adds take as long as one score. Tasks are cut by it.
    fn cost(&self) -> usize {
        64
    }
}

/// A [`ScoreFunction`] for either type that sums are kept in.
#[derive(Clone, Copy)]
pub(crate) enum AnyScoreFunction<'a> {
    Single(&'a dyn ScoreFunction<f32>),
    Double(&'a dyn ScoreFunction<f64>),
}

/// Says which keys are visible in the partial blocks of a [block mask](crate::Options::block_mask). Any thread may call
/// it. A closure of the item, head, query and key is one.
pub trait MaskFunction: Sync {
    /// Sets each of the tile's places. What it says of a block that is not partial is ignored.
    fn fill(&self, tile: &TileIndices<'_>, visible: &mut [bool]);
}

impl<F: Fn(usize, usize, usize, usize) -> bool + Sync> MaskFunction for F {
    fn fill(&self, tile: &TileIndices<'_>, visible: &mut [bool]) {
        tile.places().for_each(|(at, (head, query, key))| visible[at] = self(tile.item, head, query, key));
    }
}
