//! The Walsh-Hadamard transform, which spreads an outlier channel over its neighbours and keeps dot products.

use crate::base::Real;

/// The most channels that are mixed. Stored caches depend on it.
const WIDEST_GROUP: usize = 128;

/// Multiplies the first `width` numbers of each row by Sylvester's orthonormal matrix, which is its own inverse. It
/// acts on groups of the largest power of two that divides the width.
pub(crate) fn rotate<T: Real>(rows: &mut [T], stride: usize, width: usize) {
    let group = 1_usize << (width | WIDEST_GROUP).trailing_zeros();
    let factor = T::of((group as f64).sqrt().recip());
    for row in rows.chunks_exact_mut(stride) {
        let row = &mut row[..width];
        // Scaling first keeps the sums from overflowing where the result would not.
        row.iter_mut().for_each(|number| *number = *number * factor);
        butterflies::<T, 1>(row, group);
        butterflies::<T, 2>(row, group);
        butterflies::<T, 4>(row, group);
        butterflies::<T, 8>(row, group);
        butterflies::<T, 16>(row, group);
        butterflies::<T, 32>(row, group);
        butterflies::<T, { WIDEST_GROUP / 2 }>(row, group);
    }
}

/// Replaces numbers `APART` apart by their sum and difference. A constant distance lets it vectorise.
#[inline(always)]
fn butterflies<T: Real, const APART: usize>(row: &mut [T], group: usize) {
    if APART < group {
        for pair in row.chunks_exact_mut(2 * APART) {
            let (low, high) = pair.split_at_mut(APART);
            low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
    }
}
