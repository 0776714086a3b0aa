//! For emulated CPUs: cases that are `quick` enough, and a test of which back end each CPU `picks`.

mod quick {
    use eaves::DType;

    use crate::backward::check_backward;
    use crate::case::Case;
    use crate::strategy::{self, cases, for_all};

    #[test]
    fn forward() {
        for_all(48, cases(strategy::small()), |case| case.inputs().check_forward());
    }

    #[test]
    fn whole_strips_and_several_chunks() {
        Case::plain([1, 1, 1, 70, 130, 32, 32]).inputs().check_forward();
        Case::plain([1, 4, 1, 1, 2100, 32, 32]).inputs().check_forward();
    }

    #[test]
    fn decode_with_an_overlapping_last_vector() {
        for (heads, dtype) in [(1, DType::F32), (7, DType::F16), (6, DType::BF16)] {
            let mut case = Case::plain([1, heads, 1, 1, 75, 74, 150]);
            (case.types.q, case.types.kv) = (dtype, dtype);
            case.inputs().check_forward();
        }
    }

    #[test]
    fn blocks() {
        for_all(32, cases(strategy::small()), crate::blocks::check_blocks);
        // Several strips, of which the last is not whole.
        let mut case = Case::plain([1, 2, 1, 70, 150, 1, 0]);
        for seed in 0..3 {
            (case.seed, case.variant.causal) = (seed, seed > 0);
            crate::blocks::check_blocks(case.clone());
        }
    }

    #[test]
    fn twins() {
        for_all(6, cases(strategy::small()), crate::kernels::check_twins);
        crate::kernels::check_twins(Case::plain([1, 1, 1, 100, 150, 64, 32]));
    }

    #[test]
    fn transposed_keys() {
        crate::forward::check_transposed_keys([3, 97, 72]);
    }

    #[test]
    fn linear_attention() {
        crate::linear::check_delta_rule(4);
        crate::linear::check_convolution(4);
    }

    #[test]
    fn backward() {
        for_all(12, cases(strategy::small()), check_backward);
    }
}

mod picks {
    use eaves::{Compute, DType, Element, Options, Q8_0, View, bf16, f16};

    /// The kernel for this many rows.
    fn kernel<Q: Element + Default, K: Element + Default>(rows: usize, compute: Compute) -> &'static str {
        let (q, kv) = (vec![Q::default(); rows * 32], [K::default(); 32]);
        let (q, length) =
            (View::new(&q, &[rows, 32]).unwrap(), if DType::BLOCKS.contains(&K::DTYPE) { 1 } else { 32 });
        let kv = View::new(&kv[..length], &[1, length]).unwrap();
        eaves::explain(&q, &kv, &kv, DType::F32, &Options::new().compute(compute))
            .map_or("none", |plan| plan.kernel_name)
    }

    macro_rules! cpus {
        ($($cpu:ident: $kernels:expr;)*) => {$(
            #[test]
            #[ignore = "holds only on the CPU that it names"]
            fn $cpu() {
                let kernels = [
                    kernel::<bf16, bf16>(200, Compute::Auto),
                    kernel::<f32, f32>(200, Compute::BF16),
                    kernel::<f32, Q8_0>(200, Compute::Auto),
                    kernel::<f32, f32>(200, Compute::Int16),
                    kernel::<f16, f16>(1, Compute::Auto),
                    kernel::<f32, f16>(1, Compute::Auto),
                ];
                assert_eq!(kernels, $kernels);
            }
        )*};
    }

    cpus! {
        neoverse_v2: ["bfmmla-bf16", "bfmmla-bf16", "smmla-int16", "neon-f32", "fmlal-f16", "neon-f32"];
        unknown_arm: ["neon-f32", "neon-bf16", "sdot-int16", "neon-f32", "fmlal-f16", "neon-f32"];
        neoverse_n1: ["neon-f32", "none", "sdot-int16", "neon-f32", "neon-f32", "neon-f32"];
        cortex_a72: ["neon-f32", "none", "neon-f32", "neon-f32", "neon-f32", "neon-f32"];
        nehalem: ["portable-f32", "none", "portable-f32", "portable-f32", "portable-f32", "portable-f32"];
        sapphire_rapids: ["amx-bf16", "amx-bf16", "avx512-int16", "avx512-int16", "avx512-f32", "avx512-f32"];
        tiger_lake: ["avx512-f32", "none", "avx512-int16", "avx512-int16", "avx512-f32", "avx512-f32"];
    }
}
