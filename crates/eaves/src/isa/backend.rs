//! Choosing an instruction set.

use std::fmt;
use std::str::FromStr;
use std::sync::OnceLock;

use super::{Isa, Kernel, Product, detect};
use crate::base::{Error, Result, ensure, error, list};
use crate::spec::Compute;

/// An instruction set that the kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// x86-64 with AVX-512 F, DQ, BW and VL.
    Avx512,
    /// x86-64 with AVX2, FMA and F16C.
    Avx2,
    /// 64-bit Arm.
    Neon,
    /// Plain Rust, for any CPU.
    Portable,
}

impl Backend {
    pub(crate) const ALL: [Self; 4] = [Self::Avx512, Self::Avx2, Self::Neon, Self::Portable];

    /// The name that [`FromStr`] and `EAVES_BACKEND` read.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Avx512 => "avx512",
            Self::Avx2 => "avx2",
            Self::Neon => "neon",
            Self::Portable => "portable",
        }
    }

    /// The lanes in a vector of f32.
    pub(super) const fn lanes(self) -> usize {
        match self {
            Self::Avx512 => 16,
            Self::Avx2 => 8,
            Self::Neon | Self::Portable => 4,
        }
    }

    /// The values of [`Compute`] that this back end accepts on this CPU; none if the CPU cannot run it.
    pub fn compute_types(self) -> Vec<Compute> {
        let Some(isa) = detect::isa(self) else { return Vec::new() };
        Compute::ALL.into_iter().filter(|&compute| accepts(isa, compute)).collect()
    }

    pub(crate) fn check(self, compute: Compute) -> Result<()> {
        ensure!(
            accepts(self.isa()?, compute),
            Unsupported,
            "compute is {compute}, but the {self} back end has no {compute} products on this CPU; the choices are {}",
            list(&self.compute_types())
        );
        Ok(())
    }

    pub(crate) fn isa(self) -> Result<&'static Isa<f32>> {
        detect::isa(self).ok_or_else(|| {
            error!(Unsupported, "the back end is {self}, but this CPU runs only {}", list(&backends()))
        })
    }
}

/// Integers and parts are only permitted, so they are accepted without their products.
fn accepts(isa: &Isa<f32>, compute: Compute) -> bool {
    matches!(compute, Compute::Int16 | Compute::Int8 | Compute::BF16x2 | Compute::BF16x3)
        || isa.geometry.kernel_for(Product::named_by(compute)).is_some()
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Backend {
    type Err = Error;

    #[inline(never)]
    fn from_str(name: &str) -> Result<Self> {
        let known = Self::ALL.into_iter().find(|backend| backend.name() == name);
        known.ok_or_else(|| {
            error!(Value, "the back end is {name:?}, but this CPU runs only {}", list(&backends()))
        })
    }
}

/// The back ends that this CPU runs, best first.
pub fn backends() -> Vec<Backend> {
    Backend::ALL.into_iter().filter(|&backend| detect::isa(backend).is_some()).collect()
}

/// The back end that `EAVES_BACKEND` names, or that of the kernel that `EAVES_KERNEL` names, or else the best one. The
/// variables are read once.
pub fn default_backend() -> Result<Backend> {
    Choice::from_environment().map(|choice| choice.backend)
}

/// The back end of a call, and the kernel if one is forced.
#[derive(Clone, Copy)]
pub(crate) struct Choice {
    pub backend: Backend,
    pub kernel: Option<&'static Kernel>,
}

impl Choice {
    /// Either of these options takes the place of both variables.
    #[inline]
    pub fn new(backend: Option<Backend>, kernel: Option<&'static Kernel>) -> Result<Self> {
        match (backend, kernel) {
            (None, None) => Self::from_environment(),
            (Some(backend), None) => Ok(Self { backend, kernel }),
            (_, Some(kernel)) => Self::forcing(kernel.name, backend),
        }
    }

    #[inline(never)]
    fn forcing(name: &str, backend: Option<Backend>) -> Result<Self> {
        let kernel = Kernel::named(name)?;
        let (own, wanted) = (kernel.backend, backend.unwrap_or(kernel.backend));
        ensure!(wanted == own, Value, "the back end is {wanted}, but the kernel {kernel} belongs to {own}");
        Ok(Self { backend: own, kernel: Some(kernel) })
    }

    fn from_environment() -> Result<Self> {
        static CHOSEN: OnceLock<Result<Choice>> = OnceLock::new();
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let choose = || {
            let backend = variable("EAVES_BACKEND").map(|name| {
                backends().into_iter().find(|backend| name == backend.name()).ok_or_else(|| {
                    error!(Value, "EAVES_BACKEND is {name:?}, but this CPU runs only {}", list(&backends()))
                })
            });
            let backend = backend.transpose()?;
            match variable("EAVES_KERNEL") {
                Some(name) => Self::forcing(&name.to_string_lossy(), backend)
                    .map_err(|why| error!(Value, "EAVES_KERNEL cannot be used: {why}")),
                None => {
                    let best = || backends().first().copied().unwrap_or(Backend::Portable);
                    Ok(Self { backend: backend.unwrap_or_else(best), kernel: None })
                }
            }
        };
        CHOSEN.get_or_init(choose).clone()
    }
}
