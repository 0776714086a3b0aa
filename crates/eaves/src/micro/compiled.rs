//! Compiles the loops for each instruction set, and hands out the tables that this CPU can run.

use std::sync::OnceLock;

use super::*;
use crate::Backend;
use crate::simd::{self, Floats, Multiply, Simd};
use crate::tensor::Matrix;

/// Defines `PRODUCTS` for one way of multiplying. `$features` is the attribute that enables it.
macro_rules! compile_products {
    (#[$features:meta] $multiply:ty) => {
        #[$features]
        unsafe fn multiply(product: &mut Product<'_, T>, ahead: &mut Lookahead<'_>) {
            // SAFETY: the caller detected the features.
            unsafe { product::multiply::<S, $multiply>(S::new(), product, ahead) }
        }

        #[$features]
        unsafe fn burst(rounds: u64) -> f64 {
            // SAFETY: the caller detected the features.
            unsafe { probe::burst::<S, $multiply>(S::new(), rounds) }
        }

        const PRODUCTS: Products<T> = Products { strip: <$multiply as Multiply<S>>::STRIP, multiply, burst };
    };
}

/// Defines a module with the table `PAIRED`.
#[allow(unused_macros, reason = "not every CPU has paired products")]
macro_rules! compile_pairs {
    (#[$features:meta] $name:ident = $pairs:ty) => {
        pub(super) mod $name {
            use super::*;

            compile_products!(
                #[$features]
                $pairs
            );

            #[$features]
            unsafe fn join(joining: &Joining<'_, T>, to: &mut [T], width: usize) {
                // SAFETY: the caller detected the features.
                unsafe { pairs::join::<S, $pairs>(S::new(), joining, to, width) }
            }

            pub static PAIRED: PairedProducts<T> = PairedProducts { products: PRODUCTS, join };
        }
    };
}

/// Defines the table `ROUTINES`.
macro_rules! compile_routines {
    (#[$features:meta] $simd:ty; $($module:ident::$name:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)?;)*) => {
        use super::*;

        type S = $simd;
        type T = <S as Simd>::Real;

        compile_products!(#[$features] Floats);

        $(
            #[$features]
            unsafe fn $name($($argument: $kind),*) $(-> $result)? {
                // SAFETY: the caller detected the features.
                $module::$name(unsafe { S::new() }, $($argument),*)
            }
        )*

        pub static ROUTINES: Routines<T> = Routines { lanes: S::LANES,  converts_on_load: S::CONVERTS_ON_LOAD, floats: PRODUCTS, $($name),* };
    };
}

#[cfg(target_arch = "x86_64")]
mod avx512 {
    crate::micro::with_routines!(compile_routines! {
        #[target_feature(enable = "avx512f,avx512dq,avx512bw,avx512vl,bmi1,lzcnt,popcnt")] simd::avx512::Avx512
    });
    compile_pairs!(
        #[target_feature(enable = "avx512f,avx512dq,avx512bw,avx512vl,avx512vnni")]
        int16 = simd::avx512::Int16
    );
    compile_pairs!(
        #[target_feature(enable = "avx512f,avx512dq,avx512bw,avx512vl,avx512bf16")]
        bf16 = simd::avx512::Bf16
    );
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    crate::micro::with_routines!(
        compile_routines! { #[target_feature(enable = "avx2,fma,f16c,bmi1,lzcnt,popcnt")] simd::avx2::Avx2 }
    );
    compile_pairs!(
        #[target_feature(enable = "avx2,fma,f16c")]
        int16 = simd::avx2::Int16
    );
}

#[cfg(target_arch = "aarch64")]
mod neon {
    crate::micro::with_routines!(compile_routines! { #[target_feature(enable = "neon")] simd::neon::Neon });
    compile_pairs!(
        #[target_feature(enable = "neon,bf16")]
        bf16 = simd::neon::Bf16
    );
}

mod portable {
    crate::micro::with_routines!(compile_routines! { #[inline(never)] simd::portable::Portable<f32> });
    #[cfg(test)]
    compile_pairs!(
        #[inline(never)]
        bf16 = simd::bf16_model::Model
    );
}

mod double {
    crate::micro::with_routines!(compile_routines! { #[inline(never)] simd::portable::Portable<f64> });
}

/// The loops that one back end has on this CPU.
#[derive(Clone, Copy)]
pub(crate) struct Tables {
    pub routines: &'static Routines<f32>,
    pub int16: Option<&'static PairedProducts<f32>>,
    pub bf16: Option<&'static PairedProducts<f32>>,
}

/// The f64 loops, which every CPU runs.
pub(crate) static DOUBLE: &Routines<f64> = &double::ROUTINES;

/// `None` where this CPU cannot run the back end.
pub(crate) fn tables(backend: Backend) -> Option<Tables> {
    static DETECTED: [OnceLock<Option<Tables>>; Backend::ALL.len()] =
        [const { OnceLock::new() }; Backend::ALL.len()];
    *DETECTED[backend as usize].get_or_init(|| {
        let tables = detect(backend)?;
        Some(Tables { bf16: tables.bf16.filter(|bf16| gives_known_answer(bf16)), ..tables })
    })
}

fn detect(backend: Backend) -> Option<Tables> {
    #[cfg(target_arch = "x86_64")]
    macro_rules! has {
        ($($feature:tt),*) => { $(std::arch::is_x86_feature_detected!($feature))&&* };
    }
    match backend {
        #[cfg(target_arch = "x86_64")]
        Backend::Avx512
            if detect(Backend::Avx2).is_some() && has!("avx512f", "avx512dq", "avx512bw", "avx512vl") =>
        {
            Some(Tables {
                routines: &avx512::ROUTINES,
                int16: has!("avx512vnni").then_some(&avx512::int16::PAIRED),
                bf16: has!("avx512bf16").then_some(&avx512::bf16::PAIRED),
            })
        }
        #[cfg(target_arch = "x86_64")]
        Backend::Avx2 if has!("avx2", "fma", "f16c", "bmi1", "lzcnt", "popcnt") => {
            Some(Tables { routines: &avx2::ROUTINES, int16: Some(&avx2::int16::PAIRED), bf16: None })
        }
        #[cfg(target_arch = "aarch64")]
        Backend::Neon if std::arch::is_aarch64_feature_detected!("neon") => Some(Tables {
            routines: &neon::ROUTINES,
            int16: None,
            bf16: std::arch::is_aarch64_feature_detected!("bf16").then_some(&neon::bf16::PAIRED),
        }),
        #[cfg(test)]
        Backend::Portable => {
            Some(Tables { routines: &portable::ROUTINES, int16: None, bf16: Some(&portable::bf16::PAIRED) })
        }
        #[cfg(not(test))]
        Backend::Portable => Some(Tables { routines: &portable::ROUTINES, int16: None, bf16: None }),
        _ => None,
    }
}

/// Tries bf16 products on small integers, which they must get exactly. Few machines can test them.
fn gives_known_answer(bf16: &PairedProducts<f32>) -> bool {
    const WIDTH: usize = simd::MAX_LANES;
    let from: [f32; 2 * WIDTH] = std::array::from_fn(|index| index as f32 - 5.0);
    let (mut paired, mut result) = ([0.0; WIDTH], [0.0; WIDTH]);
    bf16.join(&Joining { from: &from, stride: 0, apart: WIDTH, scales: None }, &mut paired, WIDTH);
    bf16.products.multiply(
        &mut Product::new(Matrix::new(&paired, 1, 1, 1), &paired, &mut result, WIDTH),
        &mut Lookahead::none(),
    );
    (0..WIDTH).all(|lane| result[lane] == from[0] * from[lane] + from[WIDTH] * from[WIDTH + lane])
}
