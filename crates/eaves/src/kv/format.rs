//! The formats of stored keys and values. Every match on them is exhaustive, so a forgotten case does not compile.

use crate::base::DType;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    F32,
    F64,
    BF16,
    F16,
    F8E4M3,
    F8E5M2,
    Q8_0,
    Q4_0,
}

/// How decode's products of floats get at dense rows of a format, on a back end that converts as it loads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Streaming {
    /// Its products read the rows where they lie.
    InPlace,
    /// A tile is first widened to f16: in a pass of its own, twice as many numbers convert in a step.
    Fp8AsF16,
    /// A tile is first widened to the type computed in, which will do for any format.
    Staged,
}

impl Format {
    /// For messages.
    pub const CHOICES: &str = "f32, bf16, f16, f64, fp8, q8_0 or q4_0";

    /// `None` for a type that does not store keys and values.
    pub fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F32 => Some(Self::F32),
            DType::F64 => Some(Self::F64),
            DType::BF16 => Some(Self::BF16),
            DType::F16 => Some(Self::F16),
            DType::F8E4M3 => Some(Self::F8E4M3),
            DType::F8E5M2 => Some(Self::F8E5M2),
            DType::Q8_0 => Some(Self::Q8_0),
            DType::Q4_0 => Some(Self::Q4_0),
            DType::Bool | DType::I32 | DType::I64 => None,
        }
    }

    pub fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F64 => DType::F64,
            Self::BF16 => DType::BF16,
            Self::F16 => DType::F16,
            Self::F8E4M3 => DType::F8E4M3,
            Self::F8E5M2 => DType::F8E5M2,
            Self::Q8_0 => DType::Q8_0,
            Self::Q4_0 => DType::Q4_0,
        }
    }

    /// The elements in a row of this many numbers.
    pub fn elements(self, width: usize) -> usize {
        width / self.dtype().numbers()
    }

    pub fn row_bytes(self, width: usize) -> usize {
        self.elements(width) * self.dtype().size()
    }

    pub fn has_gradients(self) -> bool {
        match self {
            Self::F32 | Self::F64 | Self::BF16 | Self::F16 => true,
            Self::F8E4M3 | Self::F8E5M2 | Self::Q8_0 | Self::Q4_0 => false,
        }
    }

    pub fn streaming(self) -> Streaming {
        match self {
            Self::F32 | Self::F64 | Self::BF16 | Self::F16 => Streaming::InPlace,
            Self::Q8_0 | Self::Q4_0 => Streaming::Staged,
            Self::F8E4M3 | Self::F8E5M2 => Streaming::Fp8AsF16,
        }
    }
}
