//! The microkernels: the innermost loops, each written once over [`Simd`](crate::simd::Simd). `isa` compiles
//! them for each instruction set. They call nothing but [`fault`](crate::base::fault), which never returns.

mod blocks;
pub(crate) mod convert;
pub(crate) mod decode;
pub(crate) mod gemm;
pub(crate) mod linear;
mod lookahead;
pub(crate) mod map;
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "no matrix unit"))]
pub(crate) mod overlap;
#[cfg_attr(
    not(any(target_arch = "x86_64", target_arch = "aarch64")),
    allow(dead_code, reason = "no paired products")
)]
pub(crate) mod pairs;
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "no matrix unit"))]
pub(crate) mod parts;
pub(crate) mod probe;
pub(crate) mod scan;
pub(crate) mod score;
pub(crate) mod softmax;

pub(crate) use convert::TRANSPOSED_AT_ONCE;
pub(crate) use decode::{DECODE_TILE, PackedQueries, Stream, TRANSPOSED_VECTORS, Weighing};
pub(crate) use gemm::Gemm;
pub(crate) use gemm::matrix::LowerParts;
pub(crate) use lookahead::Lookahead;
pub(crate) use map::{Column, MapOp};
pub(crate) use overlap::{Exponentiation, Slopes};
pub(crate) use pairs::Pairing;
pub(crate) use parts::Split;
pub(crate) use scan::{GRANULES, RowSummary, low_bias_limit};
pub(crate) use score::{DropoutPattern, Ramp};
pub(crate) use softmax::{OnlineSoftmax, RowStats, State};

/// The most queries in a strip: those that go through a tile of keys together.
pub(crate) const MAX_STRIP: usize = 64;

/// One value for each query of a strip.
pub(crate) type Lanes<T> = [T; MAX_STRIP];

/// Runs `$body` for the first lane of each vector across a tile.
macro_rules! across {
    ($lane:ident in $width:expr, $body:block) => {
        let mut $lane = 0;
        while $lane < $width {
            $body
            $lane += S::LANES;
        }
    };
}

/// Runs `$body` for the index of each vector down one column of a tile.
macro_rules! down {
    ($at:ident in $tile:expr, from $lane:expr, by $width:expr, $body:block) => {
        let mut $at = $lane;
        while S::fits($tile, $at) {
            $body
            $at += $width;
        }
    };
}

/// Expands `$body` once for each of the first types, so that conversions in its loops see a constant, and
/// runs `$other` for the rest and for blocks. Every other type must be named, so that a new one is not overlooked.
macro_rules! with_type {
    ($value:expr, [$($known:ident),*], |$dtype:ident| $body:expr, [$($rest:ident),*] => $other:expr) => {
        match $value {
            $(DType::$known => {
                let $dtype = DType::$known;
                $body
            })*
            $(DType::$rest |)* $crate::base::block::any_block!() => $other,
        }
    };
}

use {across, down, with_type};
