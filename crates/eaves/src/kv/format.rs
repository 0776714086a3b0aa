//! The formats of stored keys and values. Every match on them is exhaustive, so a forgotten case does not compile.

use crate::base::block::{BlockFormat, any_block, with_block_format};
use crate::base::{DType, Real, fault, list};

const LARGEST_F16: f64 = 65504.0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    F32,
    F64,
    BF16,
    F16,
    F8E4M3,
    F8E5M2,
    /// One of [`DType::BLOCKS`].
    Block(DType),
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
    /// The formats, for a message.
    pub fn choices() -> String {
        format!("f32, bf16, f16, f64, fp8, {}", list(DType::BLOCKS))
    }

    /// `None` for a type that does not store keys and values.
    pub fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F32 => Some(Self::F32),
            DType::F64 => Some(Self::F64),
            DType::BF16 => Some(Self::BF16),
            DType::F16 => Some(Self::F16),
            DType::F8E4M3 => Some(Self::F8E4M3),
            DType::F8E5M2 => Some(Self::F8E5M2),
            any_block!() => Some(Self::Block(dtype)),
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
            Self::Block(dtype) => dtype,
        }
    }

    /// The elements in a row of this many numbers.
    pub fn elements(self, width: usize) -> usize {
        width / self.dtype().numbers()
    }

    pub fn row_bytes(self, width: usize) -> usize {
        self.elements(width) * self.dtype().size()
    }

    /// The largest finite number.
    pub fn largest(self) -> f64 {
        self.range()[0]
    }

    /// The largest magnitude that is rounded to a finite number.
    pub fn bound(self) -> f64 {
        self.range()[1]
    }

    fn range(self) -> [f64; 2] {
        let below = |tie: f32| f64::from(tie.next_down());
        match self {
            Self::F32 => [f32::MAX.into(); 2],
            Self::F64 => [f64::MAX; 2],
            Self::BF16 => [0x7f7f_0000, 0x7f7f_7fff].map(|bits| f32::from_bits(bits).into()),
            Self::F16 => [LARGEST_F16, below(65520.0)],
            Self::F8E4M3 => [448.0, 464.0],
            Self::F8E5M2 => [57344.0, below(61440.0)],
            Self::Block(dtype) => {
                let times = with_block_format!(dtype, |B| B::RANGE, _ => fault());
                [LARGEST_F16 * times, 65519.0 * times]
            }
        }
    }

    /// Whether no finite number of that type overflows.
    pub fn has_range_of(self, dtype: DType) -> bool {
        Self::of(dtype).is_some_and(|other| match other {
            // Blocks from elsewhere may have any scale, level and minimum.
            Self::Block(_) => LARGEST_F16 * 129.0 <= self.bound(),
            _ => other.largest() <= self.bound(),
        })
    }

    /// The largest finite number that would overflow once multiplied by `factor`, if any would.
    pub fn overflowing<T: Real>(self, numbers: &[T], factor: T) -> Option<f64> {
        let bound = T::of(self.bound());
        let overflows = |number: &T| number.is_finite() & ((*number * factor).abs() > bound);
        // A search that may stop early does not vectorise.
        numbers.iter().fold(false, |found, number| found | overflows(number)).then(|| {
            let culprits = numbers.iter().filter(|number| overflows(number));
            culprits.fold(
                0.0,
                |most: f64, number| if number.to_f64().abs() > most.abs() { number.to_f64() } else { most },
            )
        })
    }

    pub fn has_gradients(self) -> bool {
        match self {
            Self::F32 | Self::F64 | Self::BF16 | Self::F16 => true,
            Self::F8E4M3 | Self::F8E5M2 | Self::Block(_) => false,
        }
    }

    pub fn streaming(self) -> Streaming {
        match self {
            Self::F32 | Self::F64 | Self::BF16 | Self::F16 => Streaming::InPlace,
            Self::Block(_) => Streaming::Staged,
            Self::F8E4M3 | Self::F8E5M2 => Streaming::Fp8AsF16,
        }
    }
}
