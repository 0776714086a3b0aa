//! The ways to multiply. `kernel/product` has each one's packing.

use crate::base::DType;
use crate::spec::Compute;

/// The type of a GEMM's operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Product {
    /// The type computed in: f32 or f64.
    Float,
    /// Two bf16 numbers in each lane, summed in f32.
    Bf16,
    /// Two quantised 16-bit integers in each lane, summed in int32.
    Int16,
}

impl Product {
    pub const ALL: [Self; 3] = [Self::Float, Self::Bf16, Self::Int16];
    pub const COUNT: usize = Self::ALL.len();

    /// The product that a caller's choice names. `Auto` names none, and may always take floats.
    pub fn named_by(compute: Compute) -> Self {
        match compute {
            Compute::Auto | Compute::F32 => Self::Float,
            Compute::BF16 => Self::Bf16,
            Compute::Int16 => Self::Int16,
        }
    }

    /// The types of its operands and of its sums, given the type computed in.
    pub fn type_names(self, real: &'static str) -> (&'static str, &'static str) {
        match self {
            Self::Float => (real, real),
            Self::Bf16 => ("bf16", real),
            Self::Int16 => ("int16", "int32"),
        }
    }

    /// The multiplications that one instruction does in each lane.
    pub fn per_lane(self) -> usize {
        match self {
            Self::Float => 1,
            Self::Bf16 | Self::Int16 => 2,
        }
    }

    /// Whether packing keeps every number of this type as it is.
    pub fn holds_exactly(self, dtype: DType) -> bool {
        match self {
            Self::Float => true,
            Self::Bf16 => dtype == DType::BF16,
            Self::Int16 => false,
        }
    }

    /// Rows for each key head from which it repays the packing of keys and values.
    pub fn pays_from(self, matrix_unit: bool) -> usize {
        match self {
            Self::Float => 0,
            Self::Bf16 if matrix_unit => 8,
            Self::Bf16 => 24,
            Self::Int16 => 64,
        }
    }

    /// The widest key that it takes.
    pub fn widest(self) -> usize {
        match self {
            Self::Float | Self::Bf16 => usize::MAX,
            // Beyond this, the bound on a row's length leaves its integers too few bits.
            Self::Int16 => 512,
        }
    }

    /// Elements of a block's queries and sums, over which the packing of each tile of keys is spread.
    pub fn block_elements(self) -> usize {
        match self {
            // A quarter of a megabyte, to stay within L2.
            Self::Float | Self::Bf16 => 1 << 16,
            // Quantising keys costs more than a block's overflow from L2 does.
            Self::Int16 => 1 << 17,
        }
    }
}
