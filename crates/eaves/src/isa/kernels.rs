//! The kernels, each with its CPU test, packing, tile shape and break-even. [`Kernel`] explains the fields.

use super::compiled::*;
use super::{Backend, Kernel, Packing};

/// Of several for one number type, a back end takes the first that is faster on the CPU, unless another is forced.
pub(super) static ALL: &[&Kernel] = &[
    &AMX_BF16,
    &AVX512_BF16,
    &AVX512_INT16,
    &AMX_PIPELINED_BF16,
    &AMX_BF16X2,
    &AMX_BF16X3,
    &AVX512_INT8,
    &AVX512_F32,
    &AVXVNNI_INT16,
    &AVX2_INT16,
    &AVXVNNI_INT8,
    #[cfg(any(test, feature = "models"))]
    &MODEL_INT8,
    &AVX2_F32,
    &BFMMLA_BF16,
    &NEON_BF16,
    &SMMLA_INT16,
    &SDOT_INT16,
    &FMLAL_F16,
    &NEON_F32,
    #[cfg(any(test, feature = "models"))]
    &MODEL_BF16,
    #[cfg(any(test, feature = "models"))]
    &MODEL_MATRIX,
    #[cfg(any(test, feature = "models"))]
    &MODEL_PIPELINED,
    #[cfg(any(test, feature = "models"))]
    &MODEL_BF16X2,
    #[cfg(any(test, feature = "models"))]
    &MODEL_BF16X3,
    &PORTABLE_F32,
];

/// A value in a build for this architecture, and `$otherwise` in any other.
macro_rules! on {
    ($architecture:literal, $value:expr, $otherwise:expr) => {{
        #[cfg(target_arch = $architecture)]
        let value = $value;
        #[cfg(not(target_arch = $architecture))]
        let value = $otherwise;
        value
    }};
}

macro_rules! x86_has {
    ($($feature:tt),*) => { on!("x86_64", $(std::arch::is_x86_feature_detected!($feature))&&*, false) };
}

macro_rules! arm_has {
    ($feature:tt) => {
        on!("aarch64", std::arch::is_aarch64_feature_detected!($feature), false)
    };
}

/// What the kernels of floats have in common, and what the others start from.
const FLOATS: Kernel = Kernel {
    name: "portable-f32",
    backend: Backend::Portable,
    is_supported: || true,
    microkernels: None,
    packing: Packing::Floats,
    strip: 16,
    // A quarter of a megabyte, to stay within L2.
    block_elements: 1 << 16,
    block_strips: 23,
    few_keys: 512,
    break_even: 0,
    decodes: true,
    is_faster: || true,
};

const BF16: Kernel = Kernel { packing: Packing::Bf16Pairs, break_even: 24, ..FLOATS };

/// Quantising keys costs more than a block's overflow from L2 does.
const INT16: Kernel =
    Kernel { packing: Packing::Int16Pairs, block_elements: 1 << 17, break_even: 64, ..FLOATS };

/// Beside a matrix unit, decode's bf16 products on vectors are no faster than f32.
const MATRIX: Kernel = Kernel { packing: Packing::Bf16Squares, break_even: 8, decodes: false, ..FLOATS };

/// The next kernels have not been timed, so `"auto"` leaves them out, and their sizes are reckoned. With 32 queries, a tile's
/// scores and two tiles' bf16 weights fit L1. A block fills about half of the 2 MiB of L2 that these CPUs have.
const PIPELINED: Kernel =
    Kernel { strip: 32, block_elements: 1 << 18, block_strips: 64, is_faster: || false, ..MATRIX };

/// Splitting a tile of keys and values costs about as much as a strip or two of its products.
const IN_PARTS: Kernel = Kernel { block_elements: 3 << 16, break_even: 64, ..PIPELINED };

/// Its other product is that of [`INT16`]. It rounds the queries coarsely, so `"auto"` leaves it out.
const INT8: Kernel = Kernel { packing: Packing::Int8Quads, decodes: false, ..INT16 };

pub(super) static AMX_BF16: Kernel = Kernel {
    name: "amx-bf16",
    backend: Backend::Avx512,
    is_supported: || x86_has!("avx512bf16") && may_use_amx(),
    microkernels: on!("x86_64", Some(&avx512::amx::MICROKERNELS), None),
    strip: 64,
    ..MATRIX
};

/// It has the bits of [`AMX_BF16`], with the softmax between its products.
pub(super) static AMX_PIPELINED_BF16: Kernel = Kernel {
    name: "amx-pipelined-bf16",
    backend: Backend::Avx512,
    is_supported: AMX_BF16.is_supported,
    microkernels: on!("x86_64", Some(&avx512::amx::PIPELINED), None),
    ..PIPELINED
};

pub(super) static AMX_BF16X2: Kernel = Kernel {
    name: "amx-bf16x2",
    backend: Backend::Avx512,
    is_supported: AMX_BF16.is_supported,
    microkernels: on!("x86_64", Some(&avx512::amx::IN_PARTS), None),
    packing: Packing::TwoParts,
    ..IN_PARTS
};

/// Six products on a unit that is 16 times as fast leave less gain to repay the splitting.
pub(super) static AMX_BF16X3: Kernel =
    Kernel { name: "amx-bf16x3", packing: Packing::ThreeParts, break_even: 128, ..AMX_BF16X2 };

/// On Zen 4 and 5, `vdpbf16ps` does twice the work of an f32 multiply-add in the same time. On Intel's servers it is
/// slower than f32.
pub(super) static AVX512_BF16: Kernel = Kernel {
    name: "avx512-bf16",
    backend: Backend::Avx512,
    is_supported: || x86_has!("avx512bf16"),
    microkernels: on!("x86_64", Some(&avx512::bf16::MICROKERNELS), None),
    strip: 64,
    is_faster: || on!("x86_64", &x86_vendor() == b"AuthenticAMD", false),
    ..BF16
};

pub(super) static AVX512_INT16: Kernel = Kernel {
    name: "avx512-int16",
    backend: Backend::Avx512,
    is_supported: || x86_has!("avx512vnni"),
    microkernels: on!("x86_64", Some(&avx512::int16::MICROKERNELS), None),
    strip: 64,
    ..INT16
};

pub(super) static AVX512_INT8: Kernel = Kernel {
    name: "avx512-int8",
    backend: Backend::Avx512,
    is_supported: AVX512_INT16.is_supported,
    microkernels: on!("x86_64", Some(&avx512::int8::MICROKERNELS), None),
    strip: 64,
    ..INT8
};

/// 32 registers: a tile of sums is 6 keys by 4 vectors.
pub(super) static AVX512_F32: Kernel = Kernel {
    name: "avx512-f32",
    backend: Backend::Avx512,
    is_supported: || (AVX2_F32.is_supported)() && x86_has!("avx512f", "avx512dq", "avx512bw", "avx512vl"),
    microkernels: on!("x86_64", Some(&avx512::MICROKERNELS), None),
    strip: 64,
    ..FLOATS
};

/// Its tile is 6 keys by 2 vectors, since it needs a register for its products.
pub(super) static AVX2_INT16: Kernel = Kernel {
    name: "avx2-int16",
    backend: Backend::Avx2,
    microkernels: on!("x86_64", Some(&avx2::int16::MICROKERNELS), None),
    strip: 48,
    few_keys: 128,
    ..INT16
};

/// It has the bits of [`AVX2_INT16`] and decodes as that does. Its tile is 4 keys by 3 vectors.
pub(super) static AVXVNNI_INT16: Kernel = Kernel {
    name: "avxvnni-int16",
    is_supported: || x86_has!("avxvnni"),
    microkernels: on!("x86_64", Some(&avx2::vnni::MICROKERNELS), None),
    ..AVX2_INT16
};

pub(super) static AVXVNNI_INT8: Kernel = Kernel {
    name: "avxvnni-int8",
    backend: Backend::Avx2,
    is_supported: AVXVNNI_INT16.is_supported,
    microkernels: on!("x86_64", Some(&avx2::int8::MICROKERNELS), None),
    strip: 48,
    few_keys: 128,
    ..INT8
};

/// 16 registers: 4 keys by 3 vectors. Summed by query, its PV is about a tenth slower, so only one tile of keys repays that.
pub(super) static AVX2_F32: Kernel = Kernel {
    name: "avx2-f32",
    backend: Backend::Avx2,
    is_supported: || x86_has!("avx2", "fma", "f16c", "bmi1", "lzcnt", "popcnt"),
    microkernels: on!("x86_64", Some(&avx2::MICROKERNELS), None),
    strip: 24,
    few_keys: 128,
    ..FLOATS
};

/// Its tile is 8 keys by 2 vectors. It decodes as [`NEON_BF16`] does.
pub(super) static BFMMLA_BF16: Kernel = Kernel {
    name: "bfmmla-bf16",
    microkernels: on!("aarch64", Some(&neon::bfmmla::MICROKERNELS), None),
    is_faster: has_arms_own_cores,
    ..NEON_BF16
};

/// Where `bfdot` is known to be fast, `bfmmla` is faster.
pub(super) static NEON_BF16: Kernel = Kernel {
    name: "neon-bf16",
    backend: Backend::Neon,
    is_supported: || arm_has!("bf16"),
    microkernels: on!("aarch64", Some(&neon::bf16::MICROKERNELS), None),
    strip: 32,
    is_faster: || false,
    ..BF16
};

pub(super) static SMMLA_INT16: Kernel = Kernel {
    name: "smmla-int16",
    is_supported: || arm_has!("i8mm"),
    microkernels: on!("aarch64", Some(&neon::smmla::MICROKERNELS), None),
    is_faster: has_arms_own_cores,
    ..SDOT_INT16
};

/// NEON's products of 16-bit integers do no more than `fmla`, but two of bytes do twice as much.
pub(super) static SDOT_INT16: Kernel = Kernel {
    name: "sdot-int16",
    backend: Backend::Neon,
    is_supported: || arm_has!("dotprod"),
    microkernels: on!("aarch64", Some(&neon::sdot::MICROKERNELS), None),
    packing: Packing::Int16Bytes,
    ..FLOATS
};

/// `fmlal` does no more than `fmla`. It saves converting keys and values, which only decode does for every few rows.
pub(super) static FMLAL_F16: Kernel = Kernel {
    name: "fmlal-f16",
    backend: Backend::Neon,
    is_supported: || arm_has!("fhm"),
    microkernels: on!("aarch64", Some(&neon::fmlal::MICROKERNELS), None),
    packing: Packing::F16,
    ..FLOATS
};

/// 32 registers: 6 keys by 4 vectors. A strip is two tiles, since one would do little work for each tile of keys.
pub(super) static NEON_F32: Kernel = Kernel {
    name: "neon-f32",
    backend: Backend::Neon,
    is_supported: || arm_has!("neon"),
    microkernels: on!("aarch64", Some(&neon::MICROKERNELS), None),
    strip: 32,
    ..FLOATS
};

/// SSE2's 16 registers: 4 keys by 2 vectors, twice.
pub(super) static PORTABLE_F32: Kernel = Kernel { microkernels: Some(&portable::MICROKERNELS), ..FLOATS };

/// f64 inputs always take this. Four of them fill two registers: 4 keys by 1 vector, twice.
pub(super) static PORTABLE_F64: Kernel = Kernel { name: "portable-f64", strip: 8, ..FLOATS };

#[cfg(any(test, feature = "models"))]
pub(crate) use models::*;

/// On software models of their instructions, with which the tests run those kernels on any CPU.
#[cfg(any(test, feature = "models"))]
mod models {
    use super::*;

    pub static MODEL_BF16: Kernel = Kernel {
        name: "model-bf16",
        microkernels: Some(&portable::bf16::MICROKERNELS),
        is_faster: || false,
        ..BF16
    };
    pub static MODEL_MATRIX: Kernel = Kernel {
        name: "model-matrix-bf16",
        microkernels: Some(&portable::matrix::MICROKERNELS),
        is_faster: || false,
        ..MATRIX
    };
    pub static MODEL_PIPELINED: Kernel = Kernel {
        name: "model-pipelined-bf16",
        microkernels: Some(&portable::matrix::PIPELINED),
        strip: 16,
        ..PIPELINED
    };
    pub static MODEL_BF16X2: Kernel = Kernel {
        name: "model-bf16x2",
        microkernels: Some(&portable::matrix::IN_PARTS),
        packing: Packing::TwoParts,
        strip: 16,
        ..IN_PARTS
    };
    pub static MODEL_BF16X3: Kernel =
        Kernel { name: "model-bf16x3", packing: Packing::ThreeParts, ..MODEL_BF16X2 };
    pub static MODEL_INT8: Kernel = Kernel {
        name: "model-int8",
        is_supported: || true,
        microkernels: on!("x86_64", Some(&avx2::model::MICROKERNELS), None),
        is_faster: || false,
        ..AVXVNNI_INT8
    };
}

#[cfg(target_arch = "x86_64")]
fn x86_vendor() -> [u8; 12] {
    #[allow(unused_unsafe, reason = "the intrinsic is safe only in newer versions of Rust")]
    // SAFETY: every x86-64 CPU has `cpuid`, and its leaf 0.
    let leaf = unsafe { std::arch::x86_64::__cpuid(0) };
    let words = [leaf.ebx, leaf.edx, leaf.ecx].map(u32::to_le_bytes);
    std::array::from_fn(|index| words[index / 4][index % 4])
}

/// Whether Arm designed the cores. In their published timings, the products of 2 x 2 matrices issue as often as those of
/// vectors. Apple publishes none, and `smmla` is reported to be slower than `sdot` there. Only Linux is asked.
fn has_arms_own_cores() -> bool {
    #[cfg(all(target_arch = "aarch64", target_os = "linux"))]
    {
        // Microsoft's Cobalt is a Neoverse under its own name.
        const ARM_AND_MICROSOFT: [u8; 2] = [0x41, 0x6d];
        let mut identity = 0_u64;
        // SAFETY: with this capability, Linux answers for the register.
        unsafe {
            if libc::getauxval(libc::AT_HWCAP) & libc::HWCAP_CPUID != 0 {
                std::arch::asm!("mrs {}, midr_el1", out(reg) identity, options(nomem, nostack, preserves_flags));
            }
        }
        ARM_AND_MICROSOFT.contains(&((identity >> 24) as u8))
    }
    #[cfg(not(all(target_arch = "aarch64", target_os = "linux")))]
    false
}

/// Linux makes room for AMX's registers in a signal's frame only for a process that asks. It refuses if a thread has
/// a signal stack that is too small, and afterwards refuses such stacks. Other systems are untried.
fn may_use_amx() -> bool {
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    {
        const AMX_BF16_AND_TILE: u32 = 1 << 22 | 1 << 24;
        const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
        const XFEATURE_XTILEDATA: libc::c_long = 18;
        // SAFETY: this is asked only of a CPU with AVX-512, which has leaf 7, and the request takes no pointer.
        unsafe {
            std::arch::x86_64::__cpuid_count(7, 0).edx & AMX_BF16_AND_TILE == AMX_BF16_AND_TILE
                && libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0
        }
    }
    #[cfg(not(all(target_arch = "x86_64", target_os = "linux")))]
    false
}

#[cfg(all(test, target_arch = "x86_64", target_os = "linux"))]
mod tests {
    use super::*;

    /// The other tests run whatever was detected, so a fault in detection would leave them green.
    #[test]
    fn the_kernels_are_those_that_linux_reports() {
        let cpuinfo = std::fs::read_to_string("/proc/cpuinfo").unwrap();
        for (kernel, flags) in [
            (&AMX_BF16, &["amx_bf16", "avx512_bf16"][..]),
            (&AMX_PIPELINED_BF16, &["amx_bf16", "avx512_bf16"]),
            (&AMX_BF16X2, &["amx_bf16", "avx512_bf16"]),
            (&AMX_BF16X3, &["amx_bf16", "avx512_bf16"]),
            (&AVX512_BF16, &["avx512_bf16"]),
            (&AVX512_INT8, &["avx512_vnni"]),
            (&AVXVNNI_INT16, &["avx_vnni"]),
            (&AVXVNNI_INT8, &["avx_vnni"]),
            (&AVX512_INT16, &["avx512_vnni"]),
            (&AVX512_F32, &["avx512bw"]),
            (&AVX2_INT16, &["avx2", "fma"]),
            (&AVX2_F32, &["avx2", "fma"]),
        ] {
            let has_flags = flags.iter().all(|&flag| cpuinfo.split_whitespace().any(|word| word == flag));
            assert_eq!(kernel.is_available(), has_flags, "{kernel}");
        }
        assert_eq!((AVX512_BF16.is_faster)(), cpuinfo.contains("AuthenticAMD"));
    }
}
