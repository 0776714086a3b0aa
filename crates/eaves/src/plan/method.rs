//! The choice of kernel and of product.
//!
//! It depends on an item's own shape and never on the batch or the threads, which keeps the bits stable.

use crate::base::DType;
use crate::isa::{Geometry, Product};
use crate::micro::MAX_STRIP;
use crate::spec::{Compute, Spec};

/// The most strips in a block. More would spread the cost of fetching keys no further to speak of.
pub(super) const BLOCK_STRIPS: usize = 24;
/// With fewer rows for each key head, decode waits on memory whatever its products.
const ARITHMETIC_ROWS: usize = 3;
/// What decode spends on a score beside its products, in vector instructions.
const VECTORS_FOR_A_SCORE: usize = 5;
/// What prefill spends on fetching a key apart from its products, in rows of products.
const PREFILL_EXTRA_ROWS: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kernel {
    /// A row's elements fill the lanes.
    Decode(Product),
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
        let product = allowed(spec, geometry, rows);
        let kernel = if prefills(product, spec, geometry, rows) {
            Kernel::Prefill(product)
        } else if decodes(product, spec, geometry, rows) {
            Kernel::Decode(product)
        } else if decodes(Product::Float, spec, geometry, rows) {
            Kernel::Decode(Product::Float)
        } else {
            Kernel::Prefill(Product::Float)
        };
        let strip = match kernel {
            Kernel::Decode(_) => MAX_STRIP,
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
        let (Kernel::Decode(product) | Kernel::Prefill(product)) = self.kernel;
        product
    }

    pub fn decodes(&self) -> bool {
        matches!(self.kernel, Kernel::Decode(_))
    }

    /// The same, with products of floats.
    pub fn in_floats(self) -> Self {
        let kernel = if self.decodes() { Kernel::Decode } else { Kernel::Prefill }(Product::Float);
        Self { kernel, ..self }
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

/// The narrowest product that the caller's choice allows and the back end has.
fn allowed(spec: &Spec<'_>, geometry: &Geometry, rows: usize) -> Product {
    // bf16 products always flush denormals.
    let bf16_is_exact = is_exact(Product::Bf16, spec) && !spec.variant.keep_denormals;
    let product = match spec.variant.compute {
        Compute::Auto if bf16_is_exact && geometry.bf16_pays && rows >= ARITHMETIC_ROWS => Product::Bf16,
        // Their error is far below that of the blocks themselves.
        Compute::Auto if blocks(spec) > 0 => Product::Int16,
        compute => Product::named_by(compute),
    };
    if geometry.has(product) { product } else { Product::Float }
}

/// How many of k and v are stored in blocks.
fn blocks(spec: &Spec<'_>) -> usize {
    usize::from(spec.k.dtype.is_block()) + usize::from(spec.v.dtype.is_block())
}

/// Whether prefill takes this paired product.
fn prefills(product: Product, spec: &Spec<'_>, geometry: &Geometry, rows: usize) -> bool {
    let may_round = match product {
        Product::Float => false,
        Product::Bf16 => true,
        Product::Int16 => spec.variant.compute == Compute::Int16 || blocks(spec) == 2,
    };
    may_round
        && rows >= product.pays_from(geometry.on_matrix_unit(product))
        && spec.k.width <= product.widest()
}

/// Whether decode takes this product. It multiplies 16-bit numbers only where they need no packing.
fn decodes(product: Product, spec: &Spec<'_>, geometry: &Geometry, rows: usize) -> bool {
    match product {
        // Decode adds each score across the lanes, and prefill pays for whole vectors of rows.
        Product::Float => {
            let (width, lanes) = (spec.k.width + spec.v.width, geometry.lanes);
            let prefill = (geometry.padded(rows) + PREFILL_EXTRA_ROWS) * width;
            rows <= MAX_STRIP && rows * (width + VECTORS_FOR_A_SCORE * lanes) <= prefill
        }
        // Beside a matrix unit, the vectors' own bf16 products are no faster than f32.
        Product::Bf16 if geometry.on_matrix_unit(product) => false,
        Product::Bf16 => [spec.k, spec.v].iter().all(|kv| {
            kv.dtype == DType::BF16 && kv.width >= 2 * geometry.lanes && kv.width.is_multiple_of(2)
        }),
        Product::Int16 => match blocks(spec) {
            0 => false,
            1 => decodes(Product::Float, spec, geometry, rows),
            _ => rows <= MAX_STRIP,
        },
    }
}
