//! Which kernel a caller's `compute` leads to, on CPUs that this one may not be.

use super::on_each_geometry_with;
use crate::base::DType;
use crate::plan::Method;
use crate::spec::{Compute, Variant};

/// For each geometry, in the order of `every_geometry`.
fn kernels(compute: Compute, keys: DType, rows: usize) -> Vec<&'static str> {
    let (variant, names) = (Variant { compute, ..Variant::default() }, std::cell::RefCell::new(Vec::new()));
    on_each_geometry_with(keys, [1, 1, 1, rows, 1000], &variant, None, |setup| {
        names.borrow_mut().push(Method::choose(setup.mask.spec, &setup.geometry, rows).kernel.name());
    });
    names.into_inner()
}

#[test]
fn parts_and_bytes_are_taken_where_they_are_permitted_and_pay() {
    for (compute, keys, rows, kernel) in [
        (Compute::BF16x2, DType::F16, 64, "amx-bf16x2"),
        (Compute::BF16x2, DType::Q8_0, 500, "amx-bf16x2"),
        (Compute::BF16x2, DType::F16, 63, "avx512-f32"),
        (Compute::BF16x3, DType::F32, 128, "amx-bf16x3"),
        (Compute::BF16x3, DType::F32, 1, "avx512-f32"),
        (Compute::Int8, DType::Q4_1, 64, "avx512-int8"),
        (Compute::Int8, DType::Q8_0, 63, "avx512-int16"),
        (Compute::Int8, DType::F16, 64, "avx512-int16"),
        (Compute::Auto, DType::F32, 500, "avx512-f32"),
        (Compute::Auto, DType::Q8_0, 500, "avx512-int16"),
    ] {
        assert_eq!(kernels(compute, keys, rows)[1], kernel, "{compute} for {rows} rows over {keys}");
    }
}

#[test]
fn without_their_products_parts_mean_f32_and_bytes_int16() {
    for (keys, rows) in [DType::F32, DType::Q8_0].into_iter().flat_map(|keys| [(keys, 1), (keys, 500)]) {
        let elsewhere = |compute| kernels(compute, keys, rows).split_off(2);
        assert_eq!(elsewhere(Compute::BF16x2), elsewhere(Compute::F32));
        assert_eq!(elsewhere(Compute::BF16x3), elsewhere(Compute::F32));
        assert_eq!(elsewhere(Compute::Int8), elsewhere(Compute::Int16));
    }
}
