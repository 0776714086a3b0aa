//! Choosing an instruction set.

use std::fmt;
use std::str::FromStr;
use std::sync::OnceLock;

use super::{Isa, Product, detect};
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

/// int16 only permits its products, so it is accepted without them.
fn accepts(isa: &Isa<f32>, compute: Compute) -> bool {
    compute == Compute::Int16 || isa.geometry.has(Product::named_by(compute))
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

/// The back end that `EAVES_BACKEND` names, else the best one. The variable is read once.
pub fn default_backend() -> Result<Backend> {
    static CHOSEN: OnceLock<Result<Backend>> = OnceLock::new();
    let choose = || match std::env::var_os("EAVES_BACKEND").filter(|name| !name.is_empty()) {
        None => Ok(backends().first().copied().unwrap_or(Backend::Portable)),
        Some(name) => backends().into_iter().find(|backend| name == backend.name()).ok_or_else(|| {
            error!(Value, "EAVES_BACKEND is {name:?}, but this CPU runs only {}", list(&backends()))
        }),
    };
    CHOSEN.get_or_init(choose).clone()
}
