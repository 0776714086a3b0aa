//! The choice of kernel and of phase.
//!
//! It depends on an item's own shape and never on the batch or the threads, which keeps the bits stable.

use crate::base::DType;
use crate::isa::{Geometry, Kernel, Product};
use crate::micro::{DECODE_TILE, MAX_STRIP};
use crate::spec::{Compute, Spec};

/// With fewer rows for each key head, decode waits on memory whatever its products.
const ARITHMETIC_ROWS: usize = 3;
/// What decode spends on a score beside its products, in vector instructions.
const VECTORS_FOR_A_SCORE: usize = 5;
/// What prefill spends on fetching a key apart from its products, in rows of products.
const PREFILL_EXTRA_ROWS: usize = 3;
/// With fewer rows in a block, converting its keys to floats is much of the time.
const CONVERSION_ROWS: usize = 48;

/// The two ways through a tile of keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    /// A row's elements fill the lanes.
    Decode,
    /// Queries fill the lanes.
    Prefill,
}

/// How an item is computed.
#[derive(Clone, Copy)]
pub(crate) struct Method {
    pub kernel: &'static Kernel,
    pub phase: Phase,
    /// The most rows that go through a tile of keys together.
    pub strip: usize,
    /// Keys are summed in chunks that start at multiples of this, and the chunks merged in a fixed order. That
    /// keeps long sums accurate, and lets threads share one item's keys.
    pub chunk: usize,
}

impl Method {
    /// Chooses for an item of this many queries.
    pub fn choose(spec: &Spec<'_>, geometry: &Geometry, queries: usize) -> Self {
        let rows = queries * spec.group;
        let wanted = wanted(spec, geometry, rows);
        let fits = wanted.prefills() && spec.k.width <= wanted.product().widest();
        let (kernel, phase) = if fits && prefill_pays(wanted, spec, rows) {
            (wanted, Phase::Prefill)
        } else if decodes(wanted, spec, geometry, rows) {
            (wanted, Phase::Decode)
        } else if fits && geometry.forced == Some(wanted) {
            (wanted, Phase::Prefill)
        } else if decodes(geometry.floats, spec, geometry, rows) {
            (geometry.floats, Phase::Decode)
        } else {
            (geometry.floats, Phase::Prefill)
        };
        let (strip, chunk) = match phase {
            Phase::Decode => (MAX_STRIP, DECODE_TILE),
            Phase::Prefill => (kernel.strip, if rows <= MAX_STRIP { 512 } else { 2048 }),
        };
        Self { kernel, phase, strip, chunk }
    }

    /// Whether the caller's choice lets a product round q or k.
    pub fn may_round_scores(spec: &Spec<'_>, geometry: &Geometry) -> bool {
        named(spec, geometry).is_some_and(|kernel| !is_exact(kernel.product(), spec))
    }

    pub fn decodes(&self) -> bool {
        self.phase == Phase::Decode
    }

    /// The fewest rows in a block that repay packing its keys and values.
    pub(super) fn least_rows(&self, spec: &Spec<'_>) -> usize {
        let converted = if spec.k.dtype == spec.real_dtype() { 0 } else { CONVERSION_ROWS };
        self.strip.max(converted).max(2 * self.kernel.break_even)
    }

    /// The most rows in a block, but for a last vector of them.
    pub(super) fn block_rows(&self, width: usize) -> usize {
        if self.decodes() {
            return self.strip;
        }
        let fitting = (self.kernel.block_elements / width).next_multiple_of(self.strip);
        fitting.clamp(self.strip, self.kernel.block_strips * self.strip)
    }
}

fn is_exact(product: Product, spec: &Spec<'_>) -> bool {
    [spec.q_dtype, spec.k.dtype, spec.v.dtype].into_iter().all(|dtype| product.holds_exactly(dtype))
}

/// The kernel that the caller has asked for, by its product or by force, if the back end has it.
fn named(spec: &Spec<'_>, geometry: &Geometry) -> Option<&'static Kernel> {
    match spec.variant.compute {
        Compute::Auto => geometry.forced,
        Compute::Int8 => geometry.kernel_for(Product::Int8).or_else(|| geometry.kernel_for(Product::Int16)),
        compute => geometry.kernel_for(Product::named_by(compute)),
    }
}

/// The kernel with the narrowest product that the caller's choice allows.
fn wanted(spec: &Spec<'_>, geometry: &Geometry, rows: usize) -> &'static Kernel {
    // bf16 products always flush denormals.
    let bf16_is_exact = is_exact(Product::Bf16, spec) && !spec.variant.keep_denormals;
    let by_default = || match spec.variant.compute {
        Compute::Auto if bf16_is_exact && rows >= ARITHMETIC_ROWS => {
            geometry.faster_kernel_for(Product::Bf16)
        }
        Compute::Auto if is_exact(Product::F16, spec) => geometry.faster_kernel_for(Product::F16),
        // Their error is far below that of the blocks themselves.
        Compute::Auto if blocks(spec) > 0 => geometry.faster_kernel_for(Product::Int16),
        _ => None,
    };
    let kernel = named(spec, geometry).or_else(by_default).unwrap_or(geometry.floats);
    // Bytes are for a prefill over keys in blocks.
    let takes_bytes =
        || spec.k.dtype.is_block() && (rows >= kernel.break_even || geometry.forced == Some(kernel));
    match kernel.product() {
        Product::Int8 if !takes_bytes() => geometry.kernel_for(Product::Int16).unwrap_or(geometry.floats),
        _ => kernel,
    }
}

/// How many of k and v are stored in blocks.
fn blocks(spec: &Spec<'_>) -> usize {
    usize::from(spec.k.dtype.is_block()) + usize::from(spec.v.dtype.is_block())
}

/// Whether a paired kernel's prefill is allowed, and repays its packing.
fn prefill_pays(kernel: &Kernel, spec: &Spec<'_>, rows: usize) -> bool {
    let may_round = match kernel.product() {
        Product::Float | Product::F16 => false,
        Product::Bf16 | Product::Bf16x2 | Product::Bf16x3 | Product::Int8 => true,
        Product::Int16 => matches!(spec.variant.compute, Compute::Int16 | Compute::Int8) || blocks(spec) == 2,
    };
    may_round && rows >= kernel.break_even
}

/// Whether decode takes this kernel. It multiplies 16-bit numbers only where they need no packing.
fn decodes(kernel: &Kernel, spec: &Spec<'_>, geometry: &Geometry, rows: usize) -> bool {
    let are_pairs_of = |dtype| {
        [spec.k, spec.v]
            .iter()
            .all(|kv| kv.dtype == dtype && kv.width >= 2 * geometry.lanes && kv.width.is_multiple_of(2))
    };
    match kernel.product() {
        // A strip repays the unpacking of its blocks, so any count of rows can go a strip at a time.
        Product::Int16 if !kernel.prefills() && blocks(spec) == 2 => true,
        _ if !kernel.decodes || rows > MAX_STRIP => false,
        // Decode adds each score across the lanes, and prefill pays for whole vectors of rows.
        Product::Float => {
            let (width, lanes) = (spec.k.width + spec.v.width, geometry.lanes);
            let prefill = (geometry.padded(rows) + PREFILL_EXTRA_ROWS) * width;
            rows * (width + VECTORS_FOR_A_SCORE * lanes) <= prefill
        }
        Product::Bf16 => are_pairs_of(DType::BF16),
        Product::F16 => {
            are_pairs_of(DType::F16)
                && (geometry.forced == Some(kernel) || decodes(geometry.floats, spec, geometry, rows))
        }
        Product::Int16 => match blocks(spec) {
            0 => false,
            1 => decodes(geometry.floats, spec, geometry, rows),
            _ => true,
        },
        Product::Bf16x2 | Product::Bf16x3 | Product::Int8 => false,
    }
}
