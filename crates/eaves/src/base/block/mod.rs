//! Block formats, byte for byte as ggml stores them: each 32 numbers are small integers that share an f16 scale.
//!
//! A format is one file, which says where its fields lie and how it quantises. The microkernels unpack any [`BlockLayout`],
//! and [`with_block_format`] is the one place that finds a format by its [`DType`].

mod iq4_nl;
mod q4_0;
mod q4_1;
mod q5_0;
mod q5_1;
mod q8_0;
mod rounding;

pub use self::{iq4_nl::IQ4_NL, q4_0::Q4_0, q4_1::Q4_1, q5_0::Q5_0, q5_1::Q5_1, q8_0::Q8_0};
use super::dtype::{f16_to_f32, sealed};
use super::scalar::Levels;
use super::{DType, Element};

/// Puts the list of formats first among another macro's arguments. Each name is that of a type, and of its [`DType`].
macro_rules! with_all_formats {
    ($($receiver:ident)::+! { $($arguments:tt)* }) => {
        $($receiver)::+! { [Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL] $($arguments)* }
    };
}

/// The numbers in a block.
pub(crate) const BLOCK: usize = 32;

/// Where a block's fields lie, in bytes from its start. The f16 scale always comes first, and a number is
/// `scale * level + minimum`.
pub(crate) struct BlockLayout {
    /// An f16 that is added to each number.
    pub minimum: Option<usize>,
    /// A little-endian u32, whose bit `i` adds [`FIFTH_BIT`] to the level of number `i`.
    pub fifth_bits: Option<usize>,
    /// The codes come last.
    pub codes: usize,
    /// The level that each code of four bits stands for. Byte `i` then has number `i` in its low half, and number
    /// `i + 16` in its high half. Without them, each code is a signed byte, and its own level.
    pub nibbles: Option<Levels>,
}

pub(crate) const FIFTH_BIT: i8 = 16;

pub(crate) trait BlockFormat: Element {
    /// ggml's name for it.
    const NAME: &str;
    const LAYOUT: BlockLayout;
    /// Magnitudes up to this many times the largest f16 are stored as finite numbers.
    const RANGE: f64;

    /// Rounds as ggml does. A number that is not finite leaves none in the block that is.
    fn quantise(values: &[f32; BLOCK]) -> Self;
}

/// Expands `$body` for each format, with `$format` as its type, and adds the arms that follow for the other types.
macro_rules! with_block_format {
    ([$($name:ident),*] $dtype:expr, |$format:ident| $body:expr, $($others:tt)*) => {
        match $dtype {
            $($crate::base::DType::$name => {
                type $format = $crate::base::block::$name;
                $body
            })*
            $($others)*
        }
    };
    ($($arguments:tt)*) => {
        $crate::base::block::with_all_formats! { $crate::base::block::with_block_format! { $($arguments)* } }
    };
}

/// The pattern that matches the [`DType`] of any format.
macro_rules! any_block {
    ([$($name:ident),*]) => { $($crate::base::DType::$name)|* };
    () => { $crate::base::block::with_all_formats! { $crate::base::block::any_block! {} } };
}

pub(crate) use {any_block, with_all_formats, with_block_format};

macro_rules! define_formats {
    ([$($name:ident),*]) => {
        impl DType {
            /// The block formats.
            pub const BLOCKS: &[Self] = &[$(Self::$name),*];
        }
        $(
            impl sealed::Sealed for $name {}

            impl Element for $name {
                const DTYPE: DType = DType::$name;
            }

            impl $name {
                /// The values, exactly as ggml dequantises them.
                pub fn to_f32(&self) -> [f32; BLOCK] {
                    // SAFETY: the assertion below leaves no room for padding.
                    let bytes = unsafe { &*std::ptr::from_ref(self).cast::<[u8; size_of::<Self>()]>() };
                    Self::LAYOUT.dequantise(bytes)
                }

                /// Rounds as ggml does. A NaN makes the whole block NaN.
                pub fn from_f32(values: &[f32; BLOCK]) -> Self {
                    Self::quantise(values)
                }
            }

            const _: () = assert!(align_of::<$name>() == 1 && $name::LAYOUT.fills(size_of::<$name>()));
        )*
    };
}

with_all_formats! { define_formats! {} }

impl BlockLayout {
    /// Whether each field lies within a block of this size. The microkernels rely on that.
    const fn fills(&self, size: usize) -> bool {
        let is_before_codes = match (self.minimum, self.fifth_bits) {
            (Some(at), _) if at + 2 > self.codes => false,
            (_, Some(at)) => at + 4 <= self.codes && self.nibbles.is_some(),
            _ => true,
        };
        is_before_codes && self.codes + if self.nibbles.is_some() { BLOCK / 2 } else { BLOCK } == size
    }

    fn dequantise(&self, block: &[u8]) -> [f32; BLOCK] {
        let half = |at: usize| f16_to_f32(u16::from_le_bytes([block[at], block[at + 1]]));
        std::array::from_fn(|index| {
            let level = match &self.nibbles {
                Some(levels) => levels.of(block[self.codes + index % (BLOCK / 2)], index >= BLOCK / 2),
                None => block[self.codes + index].cast_signed(),
            };
            let is_high = self.fifth_bits.is_some_and(|at| block[at + index / 8] >> (index % 8) & 1 == 1);
            let scaled = half(0) * f32::from(level + if is_high { FIFTH_BIT } else { 0 });
            self.minimum.map_or(scaled, |at| scaled + half(at))
        })
    }
}
