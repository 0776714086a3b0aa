//! What a kernel is: one way to multiply, with all that the planner must know of it. `kernels` lists them.

use std::fmt;
use std::str::FromStr;

use super::{Backend, Microkernels, detect, kernels};
use crate::base::{DType, Error, Result, error, list};
use crate::spec::Compute;

/// One way to compute attention's two products: a number type, on one engine of one instruction set.
///
/// eaves chooses among those that the CPU runs. [`Options::kernel`](crate::Options::kernel) and `EAVES_KERNEL` force one.
pub struct Kernel {
    pub(super) name: &'static str,
    pub(super) backend: Backend,
    /// Whether this CPU has what the microkernels need. That of floats stands for its whole back end, and is asked first.
    pub(super) is_supported: fn() -> bool,
    /// `None` in a build for another architecture, which can still plan with the rest.
    pub(super) microkernels: Option<&'static Microkernels<f32>>,
    pub(crate) packing: Packing,

    /// The queries that go through a tile of keys together. That is whole register tiles of its own, and where it
    /// can be, of the floats that it may fall back on. Fewer waste less along a mask's edge.
    pub(crate) strip: usize,
    /// The elements of a block's queries and sums, over which the packing of each tile of keys is spread.
    pub(crate) block_elements: usize,
    /// The most strips in a block. More would spread that cost no further to speak of.
    pub(crate) block_strips: usize,
    /// Up to this many keys, PV is faster summed by query, which saves transposing the sums and padding the rows.
    pub(crate) few_keys: usize,

    /// The rows for each key head from which its prefill repays the packing of keys and values.
    pub(crate) break_even: usize,
    /// Whether its decode loops are worth taking with fewer rows.
    pub(crate) decodes: bool,
    /// Whether it is known to outpace floats and the later kernels of its type on this CPU, so that [`Compute::Auto`] may
    /// take it. That goes by what the CPU is and never by a timing, or bits would vary from run to run.
    pub(super) is_faster: fn() -> bool,
}

impl Kernel {
    /// Every kernel of every architecture, the best first for each back end.
    pub fn all() -> &'static [&'static Self] {
        kernels::ALL
    }

    /// The kernel of this name, which this CPU must run.
    #[inline(never)]
    pub fn named(name: &str) -> Result<&'static Self> {
        let found = Self::all().iter().find(|kernel| kernel.name == name && kernel.is_available()).copied();
        found.ok_or_else(|| {
            error!(
                Unsupported,
                "the kernel is {name:?}, but this CPU runs only {}",
                list(&available_kernels())
            )
        })
    }

    /// Its engine and its number type, such as `avx2-int16`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The back end that does the rest of a call around it.
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// Whether this CPU runs it.
    pub fn is_available(&self) -> bool {
        detect::isa(self.backend).is_some_and(|isa| isa.geometry.kernels().any(|kernel| kernel == self))
    }

    #[inline]
    pub(crate) const fn product(&self) -> Product {
        match self.packing {
            Packing::Floats => Product::Float,
            Packing::Bf16Pairs | Packing::Bf16Squares => Product::Bf16,
            Packing::Int16Pairs | Packing::Int16Bytes => Product::Int16,
            Packing::F16 => Product::F16,
            Packing::TwoParts => Product::Bf16x2,
            Packing::ThreeParts => Product::Bf16x3,
            Packing::Int8Quads => Product::Int8,
        }
    }

    /// Whether it has a GEMM. Otherwise it has only decode's loops, which take keys and values as they are stored.
    #[inline]
    pub(crate) const fn prefills(&self) -> bool {
        match self.packing {
            Packing::Floats | Packing::Bf16Pairs | Packing::Bf16Squares | Packing::Int16Pairs => true,
            Packing::TwoParts | Packing::ThreeParts | Packing::Int8Quads => true,
            Packing::Int16Bytes | Packing::F16 => false,
        }
    }

    /// Whether it runs on a software model, and so only when it is forced.
    #[inline]
    pub(super) fn is_model(&self) -> bool {
        cfg!(any(test, feature = "models")) && self.name.starts_with("model-")
    }
}

/// The kernels that this CPU runs.
pub fn available_kernels() -> Vec<&'static Kernel> {
    Kernel::all().iter().copied().filter(|kernel| kernel.is_available()).collect()
}

impl FromStr for &'static Kernel {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Kernel::named(name)
    }
}

impl PartialEq for Kernel {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Kernel {}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// How a kernel's operands lie in scratch memory, which is typed as 32-bit lanes whatever they hold. `kernel/product`
/// has the code for each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Packing {
    /// A float in each lane.
    Floats,
    /// Two bf16 numbers in each lane.
    Bf16Pairs,
    /// The same in squares for a matrix unit, whose left operand must have dense rows.
    Bf16Squares,
    /// Two 16-bit integers in each lane, with a scale for each row.
    Int16Pairs,
    /// Queries and weights as 16-bit integers, each in a high and a low byte, against the codes of blocks as bytes.
    Int16Bytes,
    /// Queries and weights as f16 numbers in their own order, against keys and values in f16.
    F16,
    /// As [`Bf16Squares`](Self::Bf16Squares), with each number the sum of two bf16 parts, or of three.
    TwoParts,
    ThreeParts,
    /// For `K Q`, four bytes in each lane, with a scale for each block. `V' P` has [`Int16Pairs`](Self::Int16Pairs).
    Int8Quads,
}

/// The number type of a kernel's operands, the widest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Product {
    /// The type computed in: f32 or f64.
    Float,
    /// Split into bf16 parts, and summed in f32.
    Bf16x3,
    Bf16x2,
    /// Quantised, and summed in int32.
    Int16,
    /// Summed in f32.
    F16,
    Bf16,
    /// Int16, but for `K Q`.
    Int8,
}

impl Product {
    /// The product that a caller's choice names. `Auto` names none, and may always take floats.
    pub fn named_by(compute: Compute) -> Self {
        match compute {
            Compute::Auto | Compute::F32 => Self::Float,
            Compute::BF16 => Self::Bf16,
            Compute::F16 => Self::F16,
            Compute::Int16 => Self::Int16,
            Compute::Int8 => Self::Int8,
            Compute::BF16x2 => Self::Bf16x2,
            Compute::BF16x3 => Self::Bf16x3,
        }
    }

    /// The types of its operands and of its sums, given the type computed in.
    pub fn type_names(self, real: &'static str) -> (&'static str, &'static str) {
        match self {
            Self::Float => (real, real),
            Self::Bf16 => ("bf16", real),
            Self::F16 => ("f16", real),
            Self::Int16 => ("int16", "int32"),
            Self::Int8 => ("int8", "int32"),
            Self::Bf16x2 => ("bf16x2", real),
            Self::Bf16x3 => ("bf16x3", real),
        }
    }

    /// That of `V' P`.
    pub fn for_values(self) -> Self {
        if self == Self::Int8 { Self::Int16 } else { self }
    }

    /// The numbers that it packs into a lane, in `V' P`.
    pub fn per_lane(self) -> usize {
        if self == Self::Float { 1 } else { 2 }
    }

    /// The parts that a number is the sum of.
    pub fn parts(self) -> usize {
        match self {
            Self::Float | Self::Bf16 | Self::F16 | Self::Int16 | Self::Int8 => 1,
            Self::Bf16x2 => 2,
            Self::Bf16x3 => 3,
        }
    }

    /// Whether packing keeps every number of this type as it is.
    pub fn holds_exactly(self, dtype: DType) -> bool {
        match self {
            Self::Float | Self::Bf16x3 => true,
            Self::Bf16 => dtype == DType::BF16,
            Self::F16 => dtype == DType::F16,
            Self::Int16 | Self::Int8 | Self::Bf16x2 => false,
        }
    }

    /// The widest key that it takes.
    pub fn widest(self) -> usize {
        match self {
            Self::Float | Self::Bf16 | Self::F16 | Self::Bf16x2 | Self::Bf16x3 | Self::Int8 => usize::MAX,
            // Beyond this, the bound on a row's length leaves its integers too few bits.
            Self::Int16 => 512,
        }
    }
}
