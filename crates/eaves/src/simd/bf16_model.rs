//! A software model of `vdpbf16ps`, so that the paired kernel is tested on CPUs and emulators without it.

use super::portable::Portable;
use super::{Multiply, Pairs};
use crate::base::dtype::f32_to_bf16;

pub(crate) struct Model;

impl Multiply<Portable<f32>> for Model {
    /// Two fused multiply-adds, of the high halves and then of the low ones.
    unsafe fn mul_add(_: Portable<f32>, a: [f32; 4], b: [f32; 4], sum: [f32; 4]) -> [f32; 4] {
        let high = |pair: f32| f32::from_bits(pair.to_bits() & 0xffff_0000);
        let low = |pair: f32| f32::from_bits(pair.to_bits() << 16);
        std::array::from_fn(|i| low(a[i]).mul_add(low(b[i]), high(a[i]).mul_add(high(b[i]), sum[i])))
    }
}

impl Pairs<Portable<f32>> for Model {
    unsafe fn pair(_: Portable<f32>, low: [f32; 4], high: [f32; 4]) -> [f32; 4] {
        let bits = |value| u32::from(f32_to_bf16(value));
        std::array::from_fn(|i| f32::from_bits(bits(high[i]) << 16 | bits(low[i])))
    }
}

#[test]
fn the_paired_kernel_differs_from_f64_by_the_rounding_of_its_weights() {
    use crate::{Backend, Compute, Options, View, ViewMut, attention, bf16};

    // Odd widths, and a window that starts tiles at both keys of a pair.
    for (queries, keys, width, left) in [(1, 1, 1, 0), (37, 141, 7, 20), (20, 270, 18, 133)] {
        let numbers = |rows: usize, seed: usize| -> Vec<f64> {
            (0..rows * width).map(|i| bf16::from_f64(((i * i * 31 + seed) as f64).sin()).to_f64()).collect()
        };
        let wide = [numbers(queries, 1), numbers(keys, 2), numbers(keys, 3)];
        let narrow = wide.each_ref().map(|all| all.iter().map(|&x| bf16::from_f64(x)).collect::<Vec<_>>());
        let run = |[q, k, v]: [View<'_>; 3], compute| {
            let mut out = vec![f64::NAN; queries * width];
            let options =
                Options::new().window(Some(left), Some(0)).backend(Backend::Portable).compute(compute);
            attention(&q, &k, &v, ViewMut::new(&mut out, &[queries, width]).unwrap(), &options).unwrap();
            out
        };
        let exact =
            run(wide.each_ref().map(|x| View::new(x, &[x.len() / width, width]).unwrap()), Compute::Auto);
        let paired =
            run(narrow.each_ref().map(|x| View::new(x, &[x.len() / width, width]).unwrap()), Compute::BF16);
        let errors = exact.iter().zip(paired).map(|(exact, paired)| (exact - paired).abs());
        assert!(errors.clone().all(|error| error < 1.0 / 256.0));
        assert!(keys == 1 || errors.clone().any(|error| error > 1e-5), "the products were not bf16");
    }
}
