//! The operations that options apply to scores, before bias and masks.
//!
//! This file declares each with its check and its cost. `kernel/score.rs` has its forward and its derivative.
//! Every match on them is exhaustive, so a forgotten case does not compile.

use super::variant::{check_per_head, check_positive};
use super::{AnyScoreFunction, Spec};
use crate::base::{Result, ensure};

/// Keeps the counts of operations far from overflow.
const MOST_COST: usize = 1 << 16;

/// The parameters of the operations that a call asks for.
#[derive(Clone, Copy, Default)]
pub(crate) struct ScoreOps<'a> {
    /// A cache's own, which turns products with its stored keys into the real scores.
    pub restore: Option<AnyScoreFunction<'a>>,
    pub softcap: Option<f64>,
    pub alibi_slopes: Option<&'a [f64]>,
    pub function: Option<AnyScoreFunction<'a>>,
}

#[derive(Clone, Copy)]
pub(crate) enum ScoreOp<'a> {
    /// `cap * tanh(score / cap)`
    Softcap(f64),
    /// `score - slopes[head] * |key - position|` (Press et al., 2022)
    Alibi(&'a [f64]),
    /// The caller's own.
    Function(AnyScoreFunction<'a>),
}

impl<'a> ScoreOps<'a> {
    /// The operations, in the order that they apply.
    #[inline]
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = ScoreOp<'a>> + use<'a> {
        let Self { restore, softcap, alibi_slopes, function } = *self;
        let [restore, function] = [restore, function].map(|function| function.map(ScoreOp::Function));
        [restore, softcap.map(ScoreOp::Softcap), alibi_slopes.map(ScoreOp::Alibi), function]
            .into_iter()
            .flatten()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }
}

impl ScoreOp<'_> {
    pub(super) fn check(self, spec: &Spec<'_>) -> Result<()> {
        match self {
            Self::Softcap(cap) => check_positive("softcap", cap, spec.q_dtype),
            Self::Alibi(slopes) => {
                check_per_head("alibi_slopes", slopes, spec.heads)?;
                for &slope in slopes {
                    ensure!(slope.is_finite(), Value, "alibi_slopes holds {slope}, but must be finite");
                }
                Ok(())
            }
            Self::Function(function) => {
                let (dtype, double) = (spec.q_dtype, matches!(function, AnyScoreFunction::Double(_)));
                let needed = if spec.is_double() { "score_function_f64" } else { "score_function" };
                ensure!(double == spec.is_double(), Type, "q is {dtype}, so its scores need {needed}");
                Ok(())
            }
        }
    }

    /// Arithmetic operations for each score.
    pub fn cost(self) -> usize {
        match self {
            Self::Softcap(_) => 23,
            Self::Alibi(_) => 5,
            Self::Function(AnyScoreFunction::Single(function)) => function.cost().min(MOST_COST),
            Self::Function(AnyScoreFunction::Double(function)) => function.cost().min(MOST_COST),
        }
    }
}
