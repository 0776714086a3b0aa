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
    use eaves::{Backend, Compute, Options};

    use crate::case::Case;

    macro_rules! cpus {
        ($($cpu:ident: $backend:ident, [$($product:ident),*];)*) => {$(
            #[test]
            #[ignore = "holds only on the CPU that it names"]
            fn $cpu() {
                let plan = Case::plain([1, 1, 1, 64, 1, 1, 1]).inputs().plan(&Options::new().compute(Compute::Int16));
                assert_eq!(plan.backend, Backend::$backend);
                let has = [("bf16", plan.backend.compute_types().contains(&Compute::BF16)), ("int16", plan.compute == "int16")];
                let products: Vec<_> = has.into_iter().filter(|&(_, has)| has).map(|(name, _)| name).collect();
                assert_eq!(products, [$(stringify!($product)),*] as [&str; _]);
            }
        )*};
    }

    cpus! {
        arm_with_bf16: Neon, [bf16];
        cortex_a72: Neon, [];
        nehalem: Portable, [];
        tiger_lake: Avx512, [int16];
    }
}
