//! Compiles the microkernels for each instruction set.

use super::table::*;
use super::{Geometry, kernels};
use crate::base::{Matrix, MatrixMut, Rows, RowsMut};
use crate::micro::linear::Tokens;
use crate::micro::{self, *};
use crate::simd::{self, Floats, Multiply, Simd};

/// Defines a kernel's loops for decode, and for its peak. `$features` is the attribute that enables it.
macro_rules! compile_decode {
    (#[$features:meta] $multiply:ty, $gemv:ident::<$($parameter:ty),*>) => {
        /// # Safety
        /// The CPU must have the features.
        #[$features]
        unsafe fn burst(rounds: u64) -> f64 {
            // SAFETY: the caller's promise.
            unsafe { probe::burst::<S, $multiply>(S::new(), rounds) }
        }

        /// # Safety
        /// The CPU must have the features.
        #[$features]
        unsafe fn gemv_qk(keys: &Stream<'_, T>, q: &PackedQueries<'_, T>, scores: &mut [T], ahead: &mut Lookahead<'_>) {
            // SAFETY: the caller's promise.
            unsafe { decode::$gemv::qk::<$($parameter),*>(S::new(), keys, q, scores, ahead) }
        }

        /// # Safety
        /// The CPU must have the features.
        #[$features]
        unsafe fn gemv_pv(values: &Stream<'_, T>, weighing: &mut Weighing<'_, T>, ahead: &mut Lookahead<'_>) {
            // SAFETY: the caller's promise.
            unsafe { decode::$gemv::pv::<$($parameter),*>(S::new(), values, weighing, ahead) }
        }
    };
}

/// Defines the table `MICROKERNELS` of a kernel that has a GEMM.
macro_rules! compile_gemm {
    (#[$features:meta] $kernel:ident = $multiply:ty, $gemv:ident::<$($parameter:ty),*>, $round:expr, $pairs:expr) => {
        /// # Safety
        /// The CPU must have the features.
        #[$features]
        unsafe fn multiply(gemm: &mut Gemm<'_, T>, ahead: &mut Lookahead<'_>) {
            // SAFETY: the caller's promise.
            unsafe { gemm::vector::multiply::<S, $multiply>(S::new(), gemm, ahead) }
        }

        compile_decode!(#[$features] $multiply, $gemv::<$($parameter),*>);

        pub static MICROKERNELS: Microkernels<T> = Microkernels {
            multiply,
            gemv_qk,
            gemv_pv,
            burst,
            round_in_place: $round,
            pairs: $pairs,
            unit: None,
            overlap: None,
            quads: None,
        };

        const _: () = {
            let strip = kernels::$kernel.strip;
            assert!(strip % (<$multiply as Multiply<S>>::TILE_VECTORS * S::LANES) == 0);
            assert!(strip % GEOMETRY.floats.strip == 0 && strip <= MAX_STRIP);
        };
    };
}

/// Defines a module with the microkernels of a kernel that holds two numbers in a lane. `$gemv` has its decode loops.
#[allow(unused_macros, reason = "not every CPU has paired products")]
macro_rules! compile_pairs {
    (#[$features:meta] mod $name:ident: $kernel:ident = $pairs:ty, $gemv:ident) => {
        pub mod $name {
            use super::*;

            compile_gemm!(
                #[$features]
                $kernel = $pairs,
                $gemv::<S, $pairs>,
                Some(round_in_place),
                Some(PairRoutines { pack_pairs, pair_rows, exponentiate })
            );

            /// # Safety
            /// The CPU must have the features.
            #[$features]
            unsafe fn pack_pairs(pairing: &Pairing<'_, T>, to: &mut [T], width: usize) {
                // SAFETY: the caller's promise.
                unsafe { pairs::pack_pairs::<S, $pairs>(S::new(), pairing, to, width) }
            }

            /// # Safety
            /// The CPU must have the features.
            #[$features]
            unsafe fn pair_rows(rows: &Rows<'_>, lead: usize, to: &mut [T]) {
                // SAFETY: the caller's promise.
                pairs::pair_rows::<S, $pairs>(unsafe { S::new() }, rows, lead, to)
            }

            /// # Safety
            /// The CPU must have the features.
            #[$features]
            unsafe fn round_in_place(data: &mut [T]) {
                // SAFETY: the caller's promise.
                unsafe { pairs::round_in_place::<S, $pairs>(S::new(), data) }
            }

            /// # Safety
            /// The CPU must have the features.
            #[$features]
            unsafe fn exponentiate(
                scores: &mut [T],
                width: usize,
                state: &mut OnlineSoftmax<T>,
                rescale: &mut Lanes<T>,
            ) {
                // SAFETY: the caller's promise.
                unsafe { softmax::exponentiate_pairs::<S, $pairs>(S::new(), scores, width, state, rescale) }
            }
        }
    };
}

/// Defines a module with the microkernels of a kernel that only decodes. Its GEMM is that of floats.
#[cfg(target_arch = "aarch64")]
macro_rules! compile_decoder {
    (#[$features:meta] mod $name:ident = $product:ty, $gemv:ident::<$($parameter:ty),*>) => {
        pub mod $name {
            use super::*;

            compile_decode!(#[$features] $product, $gemv::<$($parameter),*>);

            /// # Safety
            /// The CPU must have the features.
            #[$features]
            unsafe fn round_in_place(data: &mut [T]) {
                // SAFETY: the caller's promise.
                unsafe { pairs::round_in_place::<S, $product>(S::new(), data) }
            }

            pub static MICROKERNELS: Microkernels<T> =
                Microkernels { gemv_qk, gemv_pv, burst, round_in_place: Some(round_in_place), ..super::MICROKERNELS };
        }
    };
}

/// Defines a module with the microkernels of the module `bf16`, but with their GEMM on a matrix unit: by itself, and
/// with the softmax beside it, in one part and in several.
#[allow(unused_macros, reason = "not every CPU has a matrix unit")]
macro_rules! compile_matrix_unit {
    (#[$features:meta] mod $name:ident = $unit:ty, $pairs:ty) => {
        pub mod $name {
            use super::*;
            use crate::micro::overlap::Both;
            use crate::simd::MatrixUnit;

            /// # Safety
            /// The CPU must have the features and the unit, and the process be allowed to use that.
            #[$features]
            unsafe fn multiply(gemm: &mut Gemm<'_, T>, ahead: &mut Lookahead<'_>) {
                // SAFETY: the caller's promise.
                unsafe { gemm::matrix::multiply::<S, $unit, _>(S::new(), (gemm, &[]), &mut (), ahead) }
            }

            /// # Safety
            /// As for [`multiply`].
            #[$features]
            unsafe fn burst(rounds: u64) -> f64 {
                // SAFETY: the caller's promise.
                unsafe { gemm::matrix::burst::<S, $unit>(S::new(), rounds) }
            }

            /// # Safety
            /// As for [`multiply`].
            #[$features]
            unsafe fn in_bf16(both: Both<'_, '_, '_, T>, ahead: &mut Lookahead<'_>) {
                // SAFETY: the caller's promise.
                unsafe { overlap::in_bf16::<S, $unit, $pairs>(S::new(), both, ahead) }
            }

            /// # Safety
            /// As for [`multiply`].
            #[$features]
            unsafe fn in_parts(both: Both<'_, '_, '_, T>, ahead: &mut Lookahead<'_>) {
                // SAFETY: the caller's promise.
                unsafe { overlap::in_parts::<S, $unit, $pairs>(S::new(), both, ahead) }
            }

            /// # Safety
            /// As for [`multiply`].
            #[$features]
            unsafe fn with_slopes(
                gemm: &mut Gemm<'_, T>,
                slopes: &mut Slopes<'_, T>,
                ahead: &mut Lookahead<'_>,
            ) {
                // SAFETY: the caller's promise.
                unsafe { overlap::with_slopes::<S, $unit>(S::new(), gemm, slopes, ahead) }
            }

            /// # Safety
            /// The CPU must have the features.
            #[$features]
            unsafe fn split(
                pairing: &Pairing<'_, T>,
                factor: T,
                to: &mut Split<'_, T>,
                shape: [usize; 2],
            ) -> T {
                // SAFETY: the caller's promise.
                unsafe { parts::split::<S, $pairs>(S::new(), pairing, factor, to, shape) }
            }

            const UNIT: UnitSetup = UnitSetup { configure: <$unit>::configure, config: &<$unit>::CONFIG };
            pub static MICROKERNELS: Microkernels<T> =
                Microkernels { multiply, burst, unit: Some(UNIT), ..bf16::MICROKERNELS };
            pub static PIPELINED: Microkernels<T> = Microkernels {
                overlap: Some(&OverlapRoutines { run: in_bf16, with_slopes, split }),
                ..MICROKERNELS
            };
            pub static IN_PARTS: Microkernels<T> = Microkernels {
                overlap: Some(&OverlapRoutines { run: in_parts, with_slopes, split }),
                ..MICROKERNELS
            };
        }
    };
}

/// Defines a module with the microkernels of a module of int16 products, but with `K Q` in bytes.
#[cfg(target_arch = "x86_64")]
macro_rules! compile_quads {
    (#[$features:meta] mod $name:ident = $quads:ty, $int16:ident) => {
        pub mod $name {
            use super::*;
            use crate::base::DType;

            /// # Safety
            /// The CPU must have the features.
            #[$features]
            unsafe fn pack_keys(rows: &Rows<'_>, to: &mut [T]) {
                // SAFETY: the caller's promise.
                gemm::quads::pack_keys::<S, $quads>(unsafe { S::new() }, rows, to)
            }

            /// # Safety
            /// The CPU must have the features.
            #[$features]
            unsafe fn pack_queries(data: &mut [T], width: usize) {
                // SAFETY: the caller's promise.
                unsafe { gemm::quads::pack_queries::<S, $quads>(S::new(), data, width) }
            }

            /// # Safety
            /// The CPU must have the features.
            #[$features]
            unsafe fn multiply(gemm: &mut Gemm<'_, T>, format: DType, ahead: &mut Lookahead<'_>) {
                // SAFETY: the caller's promise.
                unsafe { gemm::quads::multiply::<S, $quads>(S::new(), gemm, format, ahead) }
            }

            /// # Safety
            /// The CPU must have the features.
            #[$features]
            unsafe fn burst(rounds: u64) -> f64 {
                // SAFETY: the caller's promise.
                unsafe { probe::burst::<S, $quads>(S::new(), rounds) }
            }

            const QUADS: QuadRoutines<T> = QuadRoutines { pack_keys, pack_queries, multiply };
            pub static MICROKERNELS: Microkernels<T> =
                Microkernels { burst, quads: Some(&QUADS), ..$int16::MICROKERNELS };
        }
    };
}

/// Defines a module with the microkernels of another, but with a GEMM of its own, and its peak.
#[allow(unused_macros, reason = "not every CPU has two ways to multiply one type")]
macro_rules! compile_other_gemm {
    (#[$features:meta] mod $name:ident = $multiply:path, $product:ty, $like:ident) => {
        pub mod $name {
            use super::*;

            /// # Safety
            /// The CPU must have the features.
            #[$features]
            unsafe fn multiply(gemm: &mut Gemm<'_, T>, ahead: &mut Lookahead<'_>) {
                // SAFETY: the caller's promise.
                unsafe { $multiply(S::new(), gemm, ahead) }
            }

            /// # Safety
            /// The CPU must have the features.
            #[$features]
            unsafe fn burst(rounds: u64) -> f64 {
                // SAFETY: the caller's promise.
                unsafe { probe::burst::<S, $product>(S::new(), rounds) }
            }

            pub static MICROKERNELS: Microkernels<T> =
                Microkernels { multiply, burst, ..$like::MICROKERNELS };
        }
    };
}

/// Defines the tables `ROUTINES` and `MAPS` of a back end, and the microkernels of its kernel of floats.
macro_rules! compile_routines {
    (#[$features:meta] $simd:ty, $floats:ident; $($module:ident::$name:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)?;)*) => {
        type S = $simd;
        type T = <S as Simd>::Real;

        pub const GEOMETRY: Geometry = Geometry::new(S::LANES, &kernels::$floats);
        const _: () = assert!(kernels::$floats.backend.lanes() == S::LANES);

        compile_gemm!(#[$features] $floats = Floats, float::<S>, None, None);

        $(
            /// # Safety
            /// The CPU must have the features.
            #[$features]
            unsafe fn $name($($argument: $kind),*) $(-> $result)? {
                // SAFETY: the caller's promise.
                micro::$module::$name(unsafe { S::new() }, $($argument),*)
            }
        )*

        pub static ROUTINES: Routines<T> = Routines { converts_on_load: S::CONVERTS_ON_LOAD, $($name),* };

        /// # Safety
        /// The CPU must have the features.
        #[$features]
        unsafe fn map(op: MapOp, operands: &[Column<'_, T>; 3], to: &Column<'_, T>, count: usize) {
            // SAFETY: the caller's promise.
            micro::map::map(unsafe { S::new() }, op, operands, to, count)
        }

        /// # Safety
        /// The CPU must have the features.
        #[$features]
        unsafe fn nonzero(from: &[T], to: &mut [bool]) {
            micro::map::nonzero(from, to)
        }

        pub static MAPS: Maps<T> = Maps { geometry: GEOMETRY, map, nonzero };
    };
}

#[cfg(target_arch = "x86_64")]
pub(super) mod avx512 {
    use super::*;

    with_routines!(compile_routines! {
        #[target_feature(enable = "avx512f,avx512dq,avx512bw,avx512vl,bmi1,lzcnt,popcnt")]
        simd::avx512::Avx512, AVX512_F32
    });
    compile_pairs! {
        #[target_feature(enable = "avx512f,avx512dq,avx512bw,avx512vl,avx512vnni")]
        mod int16: AVX512_INT16 = simd::avx512::Int16, blocks
    }
    compile_pairs! {
        #[target_feature(enable = "avx512f,avx512dq,avx512bw,avx512vl,avx512bf16")]
        mod bf16: AVX512_BF16 = simd::avx512::Bf16, paired
    }
    compile_quads! {
        #[target_feature(enable = "avx512f,avx512dq,avx512bw,avx512vl,avx512vnni")]
        mod int8 = simd::avx512::Int8, int16
    }
    compile_matrix_unit! {
        #[target_feature(enable = "avx512f,avx512dq,avx512bw,avx512vl,avx512bf16")]
        mod amx = simd::amx::Amx, simd::avx512::Bf16
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) mod avx2 {
    use super::*;

    with_routines!(compile_routines! {
        #[target_feature(enable = "avx2,fma,f16c,bmi1,lzcnt,popcnt")]
        simd::avx2::Avx2, AVX2_F32
    });
    compile_pairs! { #[target_feature(enable = "avx2,fma,f16c")] mod int16: AVX2_INT16 = simd::avx2::Int16, blocks }
    compile_other_gemm! {
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        mod vnni = gemm::vector::multiply::<S, simd::avx_vnni::Int16>, simd::avx_vnni::Int16, int16
    }
    compile_quads! { #[target_feature(enable = "avx2,fma,f16c,avxvnni")] mod int8 = simd::avx_vnni::Int8, vnni }
    #[cfg(any(test, feature = "models"))]
    compile_quads! { #[target_feature(enable = "avx2,fma,f16c")] mod model = simd::model::bytes::Int8, int16 }
}

#[cfg(target_arch = "aarch64")]
pub(super) mod neon {
    use super::*;
    use crate::simd::neon::bytes::{Dot, TwoByTwo};

    with_routines!(compile_routines! { #[target_feature(enable = "neon")] simd::neon::Neon, NEON_F32 });
    compile_pairs! { #[target_feature(enable = "neon,bf16")] mod bf16: NEON_BF16 = simd::neon::bf16::Bf16, paired }
    compile_decoder! { #[target_feature(enable = "neon,dotprod")] mod sdot = Dot, bytes::<Dot> }
    compile_decoder! { #[target_feature(enable = "neon,i8mm")] mod smmla = TwoByTwo, bytes::<TwoByTwo> }
    compile_decoder! { #[target_feature(enable = "neon,fhm")] mod fmlal = simd::neon::f16::F16, f16::<> }
    compile_other_gemm! {
        #[target_feature(enable = "neon,bf16")]
        mod bfmmla = gemm::two_by_two::multiply, simd::neon::bf16::TwoByTwo, bf16
    }
}

pub(super) mod portable {
    use super::*;

    with_routines!(compile_routines! { #[inline(never)] simd::portable::Portable<f32>, PORTABLE_F32 });
    #[cfg(any(test, feature = "models"))]
    compile_pairs! { #[inline(never)] mod bf16: MODEL_BF16 = simd::model::Model, paired }
    #[cfg(any(test, feature = "models"))]
    compile_matrix_unit! { #[inline(never)] mod matrix = simd::model::MatrixModel, simd::model::Model }
}

pub(super) mod double {
    use super::*;

    with_routines!(compile_routines! { #[inline(never)] simd::portable::Portable<f64>, PORTABLE_F64 });
}
