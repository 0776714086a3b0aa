//! What the planner knows of a back end. It is plain data, so any CPU can plan, and test plans, for any other.

use super::{Kernel, Product};

/// Keys in a prefill tile. Tiles start at multiples of it, so a row's bits never depend on its neighbours.
pub(crate) const KEY_TILE: usize = 128;

/// The most kernels that one back end has.
pub(super) const MOST_KERNELS: usize = 8;

#[derive(Clone, Copy)]
pub(crate) struct Geometry {
    /// The lanes in a vector of the type computed in.
    pub lanes: usize,
    /// The kernel of floats, which takes whatever no other does.
    pub floats: &'static Kernel,
    /// The kernel that the caller has forced, which is one of these.
    pub forced: Option<&'static Kernel>,
    /// The other kernels that the CPU runs, the best first.
    pub(super) others: [Option<&'static Kernel>; MOST_KERNELS - 1],
    /// For each of those, the answer of [`Kernel::is_faster`].
    pub(super) are_faster: [bool; MOST_KERNELS - 1],
}

impl Geometry {
    pub(super) const fn new(lanes: usize, floats: &'static Kernel) -> Self {
        Self { lanes, floats, forced: None, others: [None; _], are_faster: [false; _] }
    }

    /// Returns its place among the others.
    pub(super) fn add(&mut self, kernel: &'static Kernel, is_faster: bool) -> usize {
        let place = self.others.iter().flatten().count();
        (self.others[place], self.are_faster[place]) = (Some(kernel), is_faster);
        place
    }

    pub fn forcing(&self, forced: Option<&'static Kernel>) -> Self {
        Self { forced, ..*self }
    }

    pub fn kernels(&self) -> impl Iterator<Item = &'static Kernel> {
        self.others.into_iter().flatten().chain([self.floats])
    }

    /// The forced kernel if it has this product, else the fastest known, and else the plainest that has it.
    #[inline]
    pub fn kernel_for(&self, product: Product) -> Option<&'static Kernel> {
        let has_product = |kernel: &&Kernel| kernel.product() == product;
        let known = self.forced.filter(has_product).or_else(|| self.faster_kernel_for(product));
        known.or_else(|| self.kernels().filter(|kernel| has_product(kernel) && !kernel.is_model()).last())
    }

    /// The best kernel with this product that is known to be faster than floats.
    #[inline]
    pub fn faster_kernel_for(&self, product: Product) -> Option<&'static Kernel> {
        let mut others = self.others.into_iter().zip(self.are_faster);
        others
            .find_map(|(kernel, is_faster)| kernel.filter(|kernel| is_faster && kernel.product() == product))
    }

    /// Rounds up to whole vectors.
    #[inline]
    pub fn padded(&self, width: usize) -> usize {
        (width + self.lanes - 1) & !(self.lanes - 1)
    }
}

/// Those of the CPUs that the planner is tested for.
#[cfg(test)]
pub(crate) fn every_geometry() -> [(&'static str, Geometry); 7] {
    use super::kernels::*;
    let with = |floats: &'static Kernel, others: &[&'static Kernel]| {
        let mut geometry = Geometry::new(floats.backend.lanes(), floats);
        others.iter().for_each(|kernel| _ = geometry.add(kernel, true));
        (others.first().unwrap_or(&floats).name, geometry)
    };
    [
        with(&AVX512_F32, &[&AMX_BF16, &AVX512_BF16, &AVX512_INT16]),
        with(&AVX512_F32, &[&AMX_PIPELINED_BF16, &AVX512_INT16, &AMX_BF16X2, &AMX_BF16X3, &AVX512_INT8]),
        with(&AVX512_F32, &[&AVX512_BF16, &AVX512_INT16]),
        with(&AVX2_F32, &[&AVX2_INT16]),
        with(&NEON_F32, &[&BFMMLA_BF16, &NEON_BF16, &SMMLA_INT16, &SDOT_INT16, &FMLAL_F16]),
        with(&PORTABLE_F32, &[]),
        with(&PORTABLE_F64, &[]),
    ]
}
