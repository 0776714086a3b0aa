//! Instruction sets: which ones this CPU runs, the microkernels compiled for each, and its kernels.

mod backend;
mod compiled;
mod detect;
mod geometry;
mod kernel;
mod kernels;
mod loads;
mod table;
#[cfg(test)]
mod tests;

pub(crate) use backend::Choice;
pub use backend::{Backend, backends, default_backend};
pub(crate) use detect::{DOUBLE_MAPS, maps};
#[cfg(test)]
pub(crate) use geometry::every_geometry;
pub(crate) use geometry::{Geometry, KEY_TILE};
pub use kernel::{Kernel, available_kernels};
pub(crate) use kernel::{Packing, Product};
#[cfg(test)]
pub(crate) use kernels::{MODEL_BF16, MODEL_MATRIX};
pub use loads::{Load, microkernels};
pub(crate) use table::{Maps, Microkernels, OverlapRoutines, Routines};

use crate::base::Result;

/// What one back end has on this CPU, for computing in `T`.
pub(crate) struct Isa<T: 'static> {
    pub routines: &'static Routines<T>,
    pub geometry: Geometry,
    pub floats: &'static Microkernels<T>,
    /// The microkernels of the geometry's other kernels, in the same places.
    others: [Option<&'static Microkernels<T>>; geometry::MOST_KERNELS - 1],
}

impl<T> Isa<T> {
    /// The kernel must be one of the geometry's.
    #[inline]
    pub fn microkernels(&self, kernel: &Kernel) -> &'static Microkernels<T> {
        if kernel == self.geometry.floats {
            return self.floats;
        }
        let place = self.geometry.others.iter().position(|&other| other == Some(kernel));
        place.and_then(|place| self.others[place]).expect("a kernel of the geometry")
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
