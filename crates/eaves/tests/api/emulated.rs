//! For emulated CPUs: cases that are `quick` enough, and a test of which back end each CPU `picks`.

mod quick {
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
    fn blocks() {
        for_all(16, cases(strategy::small()), crate::blocks::check_blocks);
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
        ($($cpu:ident: $backend:ident, bf16: $bf16:literal;)*) => {$(
            #[test]
            #[ignore = "holds only on the CPU that it names"]
            fn $cpu() {
                let plan = Case::plain([1; 7]).inputs().plan(&Options::new());
                assert_eq!(plan.backend, Backend::$backend);
                assert_eq!(plan.backend.compute_types().contains(&Compute::BF16), $bf16);
            }
        )*};
    }

    cpus! {
        arm_with_bf16: Neon, bf16: true;
        cortex_a72: Neon, bf16: false;
        nehalem: Portable, bf16: false;
        skylake_x: Avx512, bf16: false;
    }
}
