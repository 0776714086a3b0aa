//! The choice of kernel and of product.
//!
//! It depends on an item's own shape and never on the batch or the threads, which keeps the bits stable.

use crate::isa::{Geometry, Product};
use crate::micro::MAX_STRIP;
use crate::spec::{Compute, Spec};

/// The most strips in a block. More would spread the cost of fetching keys no further to speak of.
pub(crate) const BLOCK_STRIPS: usize = 24;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kernel {
    /// A row's elements fill the lanes.
    Decode,
    /// Queries fill the lanes.
    Prefill(Product),
}

/// How an item is computed.
#[derive(Clone, Copy)]
pub(crate) struct Method {
    pub kernel: Kernel,
    /// The most rows that go through a tile of keys together.
    pub strip: usize,
    /// Keys are summed in chunks that start at multiples of this, and the chunks merged in order. That
    /// keeps long sums accurate, and lets threads share one item's keys.
    pub chunk: usize,
}

impl Method {
    /// For an item of this many queries.
    pub fn choose(spec: &Spec<'_>, geometry: &Geometry, queries: usize) -> Self {
        let rows = queries * spec.group;
        let pays = |product: Product| {
            geometry.has(product) && rows >= product.pays_from() && spec.k.width <= product.widest()
        };
        // bf16 products always flush denormals.
        let bf16_is_exact = is_exact(Product::Bf16, spec) && !spec.variant.keep_denormals;
        let kernel = match spec.variant.compute {
            Compute::BF16 => Kernel::Prefill(Product::Bf16),
            Compute::Auto if bf16_is_exact && geometry.bf16_pays && pays(Product::Bf16) => {
                Kernel::Prefill(Product::Bf16)
            }
            Compute::Int16 if pays(Product::Int16) => Kernel::Prefill(Product::Int16),
            _ if decode_is_cheaper(rows, geometry.lanes) => Kernel::Decode,
            _ => Kernel::Prefill(Product::Float),
        };
        let strip = match kernel {
            Kernel::Decode => MAX_STRIP,
            Kernel::Prefill(product) => geometry.strip(product),
        };
        Self { kernel, strip, chunk: if rows <= MAX_STRIP { 512 } else { 2048 } }
    }

    /// Whether the caller's choice lets a product round q or k.
    pub fn may_round_scores(spec: &Spec<'_>, geometry: &Geometry) -> bool {
        let product = Product::named_by(spec.variant.compute);
        geometry.has(product) && !is_exact(product, spec)
    }

    pub fn product(&self) -> Product {
        match self.kernel {
            Kernel::Decode => Product::Float,
            Kernel::Prefill(product) => product,
        }
    }

    /// The most rows in a block, but for a last vector of them.
    pub(super) fn block_rows(&self, width: usize) -> usize {
        let fitting = (self.product().block_elements() / width).next_multiple_of(self.strip);
        fitting.clamp(self.strip, (BLOCK_STRIPS - 1) * self.strip)
    }
}

fn is_exact(product: Product, spec: &Spec<'_>) -> bool {
    [spec.q_dtype, spec.k.dtype, spec.v.dtype].into_iter().all(|dtype| product.holds_exactly(dtype))
}

/// Decode costs about half as much again for each row, but prefill pays for whole vectors of rows.
fn decode_is_cheaper(rows: usize, lanes: usize) -> bool {
    rows <= 8 || rows * 5 < rows.next_multiple_of(lanes) * 4
}
