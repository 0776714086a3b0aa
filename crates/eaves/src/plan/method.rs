//! The choice of kernel and of multiplication.
//!
//! It depends on an item's own shape and never on the batch or the threads, which keeps the bits stable.

use crate::micro::STRIP;
use crate::problem::{Item, Problem};
use crate::{Compute, DType};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kernel {
    /// A row's elements fill the lanes.
    Decode,
    /// Queries fill the lanes.
    Prefill,
    PrefillBf16,
    PrefillInt16,
}

/// How an item is computed.
#[derive(Clone, Copy)]
pub(crate) struct Method {
    pub kernel: Kernel,
    /// Keys are summed in chunks that start at multiples of this, and the chunks folded in order. That
    /// keeps long sums accurate, and lets threads share one item's keys.
    pub chunk: usize,
}

/// Rows for each key head from which paired products repay the repacking of keys and values.
const BF16_PAYS_FROM: usize = 24;
const INT16_PAYS_FROM: usize = 64;
/// Beyond this width, the bound on a row's length leaves its integers too few bits.
const INT16_WIDEST: usize = 512;

impl Method {
    pub fn choose(problem: &Problem<'_>, item: &Item) -> Self {
        let (rows, options, tables) = (item.queries * problem.group, problem.options, &problem.tables);
        let all_bf16 = problem.q.dtype() == DType::BF16 && problem.k.dtype == DType::BF16;
        // Arm's bf16 dot product rounds to odd and has not been timed, so there it is only used on request.
        let bf16_pays =
            all_bf16 && !options.keep_denormals && rows >= BF16_PAYS_FROM && cfg!(target_arch = "x86_64");
        let int16_pays = rows >= INT16_PAYS_FROM && problem.k.width <= INT16_WIDEST;
        let kernel = match options.compute {
            Compute::BF16 => Kernel::PrefillBf16,
            Compute::Auto if bf16_pays && tables.bf16.is_some() => Kernel::PrefillBf16,
            Compute::Int16 if int16_pays && tables.int16.is_some() => Kernel::PrefillInt16,
            _ if decode_is_cheaper(rows, problem.lanes()) => Kernel::Decode,
            _ => Kernel::Prefill,
        };
        Self { kernel, chunk: if rows <= STRIP { 512 } else { 2048 } }
    }
}

/// Decode costs about half as much again for each row, but prefill pays for whole vectors of rows.
fn decode_is_cheaper(rows: usize, lanes: usize) -> bool {
    rows <= 8 || rows * 5 < rows.next_multiple_of(lanes) * 4
}
