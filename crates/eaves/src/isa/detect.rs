//! Finds what this CPU has. Microkernels are handed out here and nowhere else, which is what makes them safe to call.

use std::sync::OnceLock;

use super::compiled::*;
use super::{Backend, GemmKernel, Geometry, Isa, Maps, Product, Routines};
use crate::base::Matrix;
use crate::base::Result;
use crate::micro::{Gemm, Lookahead, Pairing};
use crate::simd::MAX_LANES;

/// The f64 loops, which every CPU runs.
pub(super) static DOUBLE: Isa<f64> = Isa::new(&double::ROUTINES, double::GEOMETRY, &double::FLOATS);

#[cfg(test)]
thread_local!(static MODELS_MATRIX_UNIT: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });

/// Runs a test with the portable back end's bf16 products as a model of vectors, and again as one of a matrix unit.
#[cfg(test)]
pub(crate) fn with_each_bf16_model(mut test: impl FnMut()) {
    test();
    MODELS_MATRIX_UNIT.set(true);
    test();
    MODELS_MATRIX_UNIT.set(false);
}

/// `None` where this CPU cannot run the back end.
pub(super) fn isa(backend: Backend) -> Option<&'static Isa<f32>> {
    static DETECTED: [OnceLock<Option<Isa<f32>>>; Backend::ALL.len()] =
        [const { OnceLock::new() }; Backend::ALL.len()];
    #[cfg(test)]
    if backend == Backend::Portable && MODELS_MATRIX_UNIT.get() {
        static MODEL: OnceLock<Option<Isa<f32>>> = OnceLock::new();
        return MODEL.get_or_init(|| detect(backend)).as_ref();
    }
    DETECTED[backend as usize].get_or_init(|| detect(backend)).as_ref()
}

pub(crate) static DOUBLE_MAPS: &Maps<f64> = &double::MAPS;

/// An error where this CPU cannot run the back end.
pub(crate) fn maps(backend: Backend) -> Result<&'static Maps<f32>> {
    backend.isa()?;
    Ok(match backend {
        #[cfg(target_arch = "x86_64")]
        Backend::Avx512 => &avx512::MAPS,
        #[cfg(target_arch = "x86_64")]
        Backend::Avx2 => &avx2::MAPS,
        #[cfg(target_arch = "aarch64")]
        Backend::Neon => &neon::MAPS,
        _ => &portable::MAPS,
    })
}

fn detect(backend: Backend) -> Option<Isa<f32>> {
    #[cfg(target_arch = "x86_64")]
    macro_rules! has {
        ($($feature:tt),*) => { $(std::arch::is_x86_feature_detected!($feature))&&* };
    }
    let mut isa: Isa<f32> = match backend {
        #[cfg(target_arch = "x86_64")]
        Backend::Avx512
            if isa(Backend::Avx2).is_some() && has!("avx512f", "avx512dq", "avx512bw", "avx512vl") =>
        {
            let geometry = Geometry { bf16_pays: bf16_pays_on(&x86_vendor()), ..avx512::GEOMETRY };
            let bf16 = || if may_use_amx() { &avx512::amx::GEMM } else { &avx512::bf16::GEMM };
            Isa::new(&avx512::ROUTINES, geometry, &avx512::FLOATS)
                .with(Product::Int16, has!("avx512vnni").then_some(&avx512::int16::GEMM))
                .with(Product::Bf16, has!("avx512bf16").then(bf16))
        }
        #[cfg(target_arch = "x86_64")]
        Backend::Avx2 if has!("avx2", "fma", "f16c", "bmi1", "lzcnt", "popcnt") => {
            Isa::new(&avx2::ROUTINES, avx2::GEOMETRY, &avx2::FLOATS)
                .with(Product::Int16, Some(&avx2::int16::GEMM))
        }
        // Arm's bf16 dot product rounds to odd and has not been timed, so it is only used on request.
        #[cfg(target_arch = "aarch64")]
        Backend::Neon if std::arch::is_aarch64_feature_detected!("neon") => {
            let bf16 = std::arch::is_aarch64_feature_detected!("bf16").then_some(&neon::bf16::GEMM);
            Isa::new(&neon::ROUTINES, neon::GEOMETRY, &neon::FLOATS).with(Product::Bf16, bf16)
        }
        #[cfg(not(test))]
        Backend::Portable => Isa::new(&portable::ROUTINES, portable::GEOMETRY, &portable::FLOATS),
        #[cfg(test)]
        Backend::Portable => {
            let geometry = Geometry { bf16_pays: true, ..portable::GEOMETRY };
            let bf16 = if MODELS_MATRIX_UNIT.get() { &portable::matrix::GEMM } else { &portable::bf16::GEMM };
            Isa::new(&portable::ROUTINES, geometry, &portable::FLOATS).with(Product::Bf16, Some(bf16))
        }
        _ => return None,
    };
    let bf16 = isa.gemms[Product::Bf16 as usize].filter(|bf16| gives_known_answer(bf16));
    isa = isa.with(Product::Bf16, bf16);
    if bf16.is_some_and(|bf16| bf16.unit.is_some()) {
        isa.geometry = isa.geometry.with_matrix_unit();
    }
    for (strip, gemm) in isa.geometry.strips.iter_mut().zip(isa.gemms) {
        *strip = strip.filter(|_| gemm.is_some());
    }
    Some(isa)
}

impl<T> Isa<T> {
    const fn new(routines: &'static Routines<T>, geometry: Geometry, floats: &'static GemmKernel<T>) -> Self {
        Self { routines, geometry, gemms: [None; Product::COUNT] }.with(Product::Float, Some(floats))
    }

    const fn with(mut self, product: Product, gemm: Option<&'static GemmKernel<T>>) -> Self {
        self.gemms[product as usize] = gemm;
        self
    }
}

/// On Zen 4 and 5, `vdpbf16ps` does twice the work of an f32 multiply-add in the same time. On Intel's servers it
/// is slower than f32. The choice goes by the maker and not by a timing, or bits would vary by run.
#[cfg(target_arch = "x86_64")]
fn bf16_pays_on(vendor: &[u8; 12]) -> bool {
    vendor == b"AuthenticAMD"
}

#[cfg(target_arch = "x86_64")]
fn x86_vendor() -> [u8; 12] {
    #[allow(unused_unsafe, reason = "the intrinsic is safe only in newer versions of Rust")]
    // SAFETY: every x86-64 CPU has `cpuid`, and its leaf 0.
    let leaf = unsafe { std::arch::x86_64::__cpuid(0) };
    let words = [leaf.ebx, leaf.edx, leaf.ecx].map(u32::to_le_bytes);
    std::array::from_fn(|index| words[index / 4][index % 4])
}

/// Linux makes room for AMX's registers in a signal's frame only for a process that asks. It refuses if a thread has
/// a signal stack that is too small, and afterwards refuses such stacks. Other systems are untried.
#[cfg(target_arch = "x86_64")]
fn may_use_amx() -> bool {
    #[cfg(target_os = "linux")]
    {
        const AMX_BF16_AND_TILE: u32 = 1 << 22 | 1 << 24;
        const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
        const XFEATURE_XTILEDATA: libc::c_long = 18;
        // SAFETY: a CPU with AVX-512 has leaf 7, and this request takes no pointer.
        unsafe {
            std::arch::x86_64::__cpuid_count(7, 0).edx & AMX_BF16_AND_TILE == AMX_BF16_AND_TILE
                && libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0
        }
    }
    #[cfg(not(target_os = "linux"))]
    false
}

/// Tries bf16 products on small integers, which they must get exactly. Few machines can test them.
fn gives_known_answer(bf16: &GemmKernel<f32>) -> bool {
    const WIDTH: usize = MAX_LANES;
    let from: [f32; 2 * WIDTH] = std::array::from_fn(|index| index as f32 - 5.0);
    let (mut paired, mut result) = ([0.0; WIDTH], [0.0; WIDTH]);
    bf16.pack_pairs(&Pairing { from: &from, stride: 0, apart: WIDTH, scales: None }, &mut paired, WIDTH);
    bf16.multiply(
        &mut Gemm::new(Matrix::new(&paired, 1, 1, 1), &paired, &mut result, WIDTH),
        &mut Lookahead::none(),
    );
    (0..WIDTH).all(|lane| result[lane] == from[0] * from[lane] + from[WIDTH] * from[WIDTH + lane])
}

#[cfg(all(test, target_arch = "x86_64", target_os = "linux", not(miri)))]
mod tests {
    use super::*;

    #[test]
    fn auto_takes_bf16_products_on_amd_and_with_amx() {
        let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap();
        let vendor = cpuinfo.lines().find_map(|line| line.strip_prefix("vendor_id\t: ")).unwrap();
        assert_eq!(x86_vendor(), vendor.as_bytes());
        assert!(bf16_pays_on(b"AuthenticAMD") && !bf16_pays_on(b"GenuineIntel"));
        let has_amx = cpuinfo.contains(" amx_bf16") && cpuinfo.contains(" avx512_bf16");
        let expected =
            cpuinfo.contains(" avx512bw").then_some((has_amx, has_amx || vendor == "AuthenticAMD"));
        assert_eq!(
            isa(Backend::Avx512).map(|isa| (isa.geometry.matrix_unit, isa.geometry.bf16_pays)),
            expected
        );
    }
}
