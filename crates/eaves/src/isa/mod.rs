//! Instruction sets: which ones this CPU runs, the microkernels compiled for each, and its products.

mod backend;
mod compiled;
mod detect;
mod geometry;
mod loads;
mod product;
mod table;
#[cfg(test)]
mod tests;

pub use backend::{Backend, backends, default_backend};
#[cfg(test)]
pub(crate) use detect::with_each_bf16_model;
pub(crate) use detect::{DOUBLE_MAPS, maps};
#[cfg(test)]
pub(crate) use geometry::every_geometry;
pub(crate) use geometry::{Geometry, KEY_TILE};
pub use loads::{Load, microkernels};
pub(crate) use product::Product;
pub(crate) use table::{GemmKernel, Maps, Routines};

use crate::base::Result;

/// What one back end has on this CPU, for computing in `T`.
pub(crate) struct Isa<T: 'static> {
    pub routines: &'static Routines<T>,
    pub geometry: Geometry,
    /// For each [`Product`] that the geometry has.
    gemms: [Option<&'static GemmKernel<T>>; Product::COUNT],
}

impl<T> Isa<T> {
    /// The product must be one that the geometry has.
    #[inline]
    pub fn gemm(&self, product: Product) -> &'static GemmKernel<T> {
        self.gemms[product as usize].expect("a product that the geometry has")
    }
}

/// An [`Isa`] for either type that sums are kept in.
#[derive(Clone, Copy)]
pub(crate) enum AnyIsa {
    Single(&'static Isa<f32>),
    Double(&'static Isa<f64>),
}

/// Runs `$body` with the [`Isa`] of an [`AnyIsa`].
macro_rules! with_isa {
    ($any:expr, |$isa:ident| $body:expr) => {
        match $any {
            $crate::isa::AnyIsa::Single($isa) => $body,
            $crate::isa::AnyIsa::Double($isa) => $body,
        }
    };
}
pub(crate) use with_isa;

impl AnyIsa {
    /// f64 takes the portable loops, but a back end that this CPU lacks is refused all the same.
    pub fn new(backend: Backend, double: bool) -> Result<Self> {
        let single = backend.isa()?;
        Ok(if double { Self::Double(&detect::DOUBLE) } else { Self::Single(single) })
    }

    pub fn geometry(self) -> &'static Geometry {
        with_isa!(self, |isa| &isa.geometry)
    }
}
