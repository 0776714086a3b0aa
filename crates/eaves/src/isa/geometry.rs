//! The block sizes of each back end. They are plain numbers, so any CPU can plan, and test plans, for any other.

use super::Product;

/// Keys in a prefill tile. Tiles start at multiples of it, so a row's bits never depend on its neighbours.
pub(crate) const KEY_TILE: usize = 128;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Geometry {
    /// Of a vector of the type computed in.
    pub lanes: usize,
    /// For each product that there is, the queries in a strip. That is whole register tiles of its own and of
    /// the floats that it may fall back on. Fewer waste less along a mask's edge.
    pub(super) strips: [Option<u8>; Product::COUNT],
    /// Whether bf16 products are known to outpace f32 ones.
    pub bf16_pays: bool,
    pub(super) matrix_unit: bool,
    /// Up to this many keys, PV is faster summed by query, which saves transposing the sums and padding the rows.
    pub few_keys: usize,
}

#[cfg_attr(not(test), allow(dead_code, reason = "a build uses only those of its architecture"))]
impl Geometry {
    /// 32 registers: a tile of sums is 6 keys by 4 vectors.
    pub(super) const AVX512: Self =
        Self::new(16, &[(Product::Float, 64), (Product::Bf16, 64), (Product::Int16, 64)]);
    /// 16 registers: 4 keys by 3 vectors, and 6 by 2 for int16, which needs a register for its products.
    /// Summed by query, its PV is about a tenth slower, so only one tile of keys repays that.
    pub(super) const AVX2: Self =
        Self { few_keys: KEY_TILE, ..Self::new(8, &[(Product::Float, 24), (Product::Int16, 48)]) };
    /// 32 registers: 6 keys by 4 vectors. Two tiles, since one would do little work for each tile of keys.
    pub(super) const NEON: Self = Self::new(4, &[(Product::Float, 32), (Product::Bf16, 32)]);
    /// SSE2's 16 registers: 4 keys by 2 vectors, twice. Its bf16 is a software model, for tests.
    pub(super) const PORTABLE: Self = Self::new(4, &[(Product::Float, 16), (Product::Bf16, 16)]);
    /// Four f64 take two registers: 4 keys by 1 vector, twice.
    pub(super) const DOUBLE: Self = Self::new(4, &[(Product::Float, 8)]);

    const fn new(lanes: usize, products: &[(Product, u8)]) -> Self {
        let (mut strips, mut index) = ([None; Product::COUNT], 0);
        while index < products.len() {
            strips[products[index].0 as usize] = Some(products[index].1);
            index += 1;
        }
        Self { lanes, strips, bf16_pays: false, matrix_unit: false, few_keys: 512 }
    }

    pub(super) const fn with_matrix_unit(self) -> Self {
        Self { bf16_pays: true, matrix_unit: true, ..self }
    }

    /// Whether this product's GEMM runs on a matrix unit, which needs the rows of A dense.
    #[inline]
    pub fn on_matrix_unit(&self, product: Product) -> bool {
        product == Product::Bf16 && self.matrix_unit
    }

    pub const fn has(&self, product: Product) -> bool {
        self.strips[product as usize].is_some()
    }

    /// The queries that go through a tile of keys together. The product must be one that it [`has`](Self::has).
    #[inline]
    pub const fn strip(&self, product: Product) -> usize {
        self.strips[product as usize].expect("a product that the geometry has") as usize
    }

    /// Rounds up to whole vectors.
    #[inline]
    pub fn padded(&self, width: usize) -> usize {
        (width + self.lanes - 1) & !(self.lanes - 1)
    }
}

/// Each back end's, with all its products.
#[cfg(test)]
pub(crate) fn every_geometry() -> [(&'static str, Geometry); 6] {
    [
        ("amx", Geometry::AVX512.with_matrix_unit()),
        ("avx512", Geometry { bf16_pays: true, ..Geometry::AVX512 }),
        ("avx2", Geometry::AVX2),
        ("neon", Geometry::NEON),
        ("portable", Geometry::PORTABLE),
        ("f64", Geometry::DOUBLE),
    ]
}
