//! Every limit that the audit enforces, with its reason.

const KIB: u64 = 1024;

/// A shared library that we ship.
pub struct Product {
    pub package: &'static str,
    pub file: &'static str,
    pub stripped_bytes: u64,
}

/// With every back end of its architecture, it must be small enough to embed without a thought.
pub const C_LIBRARY: Product =
    Product { package: "eaves-c", file: "libeaves_c.so", stripped_bytes: 2048 * KIB };

/// The C library's budget, and a megabyte for PyO3 and the array protocols.
pub const PYTHON_EXTENSION: Product =
    Product { package: "eaves-python", file: "libeaves_python.so", stripped_bytes: 3072 * KIB };

/// It has no backward pass, so the C library's budget is ample.
pub const GGML_PLUGIN: Product =
    Product { package: "eaves-ggml", file: "libeaves_ggml.so", stripped_bytes: 2048 * KIB };

/// The same, with the evaluation of recipes in place of the plug-in's checks.
pub const ONNX_OPERATORS: Product =
    Product { package: "eaves-onnx", file: "libeaves_onnx.so", stripped_bytes: 2048 * KIB };

/// `.data`, `.bss` and their thread-local kin. Each process may pay for its own copy: four pages.
pub const WRITABLE_BYTES: u64 = 16 * KIB;

/// Our mutable state is a few pointers and flags. Anything larger is a table that should be constant.
pub const WRITABLE_SYMBOL_BYTES: u64 = KIB;

/// The standard library keeps a backtrace cache of a few KiB, which is not ours to shrink.
pub const FOREIGN_SYMBOLS: &str = "std::";

/// `.data.rel.ro`, where constant tables of pointers land. The loader dirties it in every process.
pub const RELOCATED_BYTES: u64 = 48 * KIB;

/// Every check ends in a call to this function, so its callers are where the checks are.
pub const ERROR_CONSTRUCTOR: &str = "eaves::base::error::Error::new";

/// Code that is compiled many times over, where an inlined check would be multiplied.
pub const KERNELS: [&str; 4] = ["eaves::kernel::", MICROKERNELS, "eaves::micro::", "eaves::simd::"];

/// Checks that must each be one function of their own. One that is missing was inlined or compiled out.
pub const VALIDATORS: [&str; 5] = [
    "eaves::spec::results::check_like",
    "eaves::spec::variant::check",
    "eaves::spec::variant::check_scales",
    "eaves::spec::variant::check_positive",
    "eaves::base::overlap::check_apart",
];

/// The innermost loops, one module per back end. A call in one spills every vector register.
pub const MICROKERNELS: &str = "eaves::isa::compiled::";

/// The one function that they may call. It never returns, so nothing is spilled for it.
pub const FAULT: &str = "eaves::base::error::fault";

/// The back ends that must be present, since leaving one out would meet any budget.
pub const X86_BACKENDS: &[&str] = &["avx512", "avx2", "portable"];
pub const ARM_BACKENDS: &[&str] = &["neon", "portable"];
