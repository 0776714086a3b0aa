//! Choosing and forcing kernels. The other tests force each one that this CPU runs.

use std::io::Write;

use eaves::{Backend, Compute, DType, ErrorKind, Kernel, Options, Prepared, available_kernels};

use crate::backward::gradients;
use crate::case::{Case, Types};
use crate::strategy::{self, for_all};
use crate::tensor::Tensor;

/// The sizes of one step of decode, and of a prefill.
const SIZES: [[usize; 7]; 2] = [[1, 2, 2, 1, 150, 64, 64], [1, 2, 1, 70, 150, 64, 64]];

fn cases(dtype: DType) -> impl Iterator<Item = Case> {
    SIZES.into_iter().map(move |sizes| Case { types: Types::all(dtype), ..Case::plain(sizes) })
}

fn decode_from_f16(q: DType) -> Case {
    Case { types: Types { q, kv: DType::F16, out: DType::F32 }, ..Case::plain(SIZES[0]) }
}

/// cargo has no way to skip a test that has started, and would hide what `eprintln!` says.
fn say_skipped(kernel: &Kernel) {
    let line = format!("skipped: the kernel {kernel}, which this CPU does not run\n");
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

#[test]
fn each_kernel_runs_when_forced_and_matches_the_reference() {
    for &kernel in Kernel::all() {
        let forced = Options::new().kernel(kernel);
        if !kernel.is_available() {
            let inputs = Case::plain(SIZES[0]).inputs();
            let refusal = eaves::output_shape(&inputs.q.view(), &inputs.k.view(), &inputs.v.view(), &forced);
            assert!(refusal.is_err_and(|error| error.kind() == ErrorKind::Unsupported));
            say_skipped(kernel);
            continue;
        }
        assert_eq!(Kernel::named(kernel.name()).unwrap(), kernel);
        let suited = match kernel.name() {
            // The tests of blocks see to it that these run.
            "sdot-int16" | "smmla-int16" => Vec::new(),
            name if name.ends_with("int8") => Vec::new(),
            "fmlal-f16" => Vec::from_iter([DType::F32, DType::F16].map(decode_from_f16)),
            _ => Vec::from_iter([DType::F32, DType::BF16].into_iter().flat_map(cases)),
        };
        for inputs in suited.iter().map(Case::inputs) {
            let plan = inputs.plan(&forced);
            assert_eq!((plan.kernel_name, plan.backend), (kernel.name(), kernel.backend()));
            assert!(kernel.name().ends_with(plan.compute) && plan.to_string().contains(kernel.name()));
            inputs.run(&forced).assert_matches(&crate::reference::attention(&inputs, None), &plan);
        }
    }
}

/// Kernels that only arrange the work of another differently.
pub fn check_twins(case: Case) {
    let inputs = Case { types: Types::all(DType::BF16), ..case }.inputs();
    for names in [
        ["amx-pipelined-bf16", "amx-bf16"],
        ["model-pipelined-bf16", "model-matrix-bf16"],
        ["avxvnni-int16", "avx2-int16"],
    ] {
        let [Ok(kernel), Ok(twin)] = names.map(Kernel::named) else { continue };
        let [got, want] = [kernel, twin].map(|kernel| {
            let forced = Options::new().kernel(kernel);
            let (answer, gradients) = (inputs.run(&forced), gradients(&inputs, &forced));
            Vec::from_iter(
                [&answer.out, &answer.stats].into_iter().chain(gradients.iter().flatten()).map(Tensor::bits),
            )
        });
        assert!(got == want, "{kernel}");
    }
}

#[test]
fn a_kernel_that_rearranges_another_has_its_bits() {
    for_all(60, strategy::cases(strategy::tile_edges()), check_twins);
    for_all(10, strategy::cases(strategy::many_queries()), check_twins);
}

#[test]
fn each_kernel_takes_keys_and_values_of_no_width() {
    for [width, value_width] in [[0, 8], [8, 0]] {
        Case::plain([1, 1, 1, 70, 150, width, value_width]).inputs().check_forward();
    }
}

#[test]
fn queries_need_not_lie_in_the_range_of_f16_keys() {
    let inputs = decode_from_f16(DType::F32).inputs();
    for (kernel, size) in
        available_kernels().into_iter().flat_map(|kernel| [1e-20, 1e-7, 1e5, 1e20].map(|size| (kernel, size)))
    {
        let (mut scaled, forced) = (inputs.clone(), Options::new().kernel(kernel));
        scaled.q = Tensor::dense(
            DType::F32,
            &inputs.q.shape,
            &Vec::from_iter(inputs.q.values().iter().map(|x| x * size)),
        );
        scaled.case.variant.scale = Some(0.125 / size);
        scaled
            .run(&forced)
            .assert_matches(&crate::reference::attention(&inputs, None), &scaled.plan(&forced));
    }
}

#[test]
fn a_named_type_and_f64_inputs_have_their_way() {
    for kernel in available_kernels() {
        let forced = Options::new().kernel(kernel);
        for case in cases(DType::BF16) {
            let plan = case.inputs().plan(&forced.clone().compute(Compute::F32));
            assert_eq!(plan.kernel_name, format!("{}-f32", kernel.backend()));
        }
        cases(DType::F64)
            .for_each(|case| assert_eq!(case.inputs().plan(&forced).kernel_name, "portable-f64"));
    }
}

#[test]
fn unforced_a_paired_kernel_waits_for_enough_rows() {
    for backend in eaves::backends() {
        let options = Options::new().backend(backend).compute(Compute::Int16);
        let has_int16 = Kernel::named(&format!("{backend}-int16")).is_ok();
        let computes = Vec::from_iter(cases(DType::F32).map(|case| case.inputs().plan(&options).compute));
        assert_eq!(computes, ["f32", if has_int16 { "int16" } else { "f32" }]);
    }
}

#[test]
fn a_kernel_that_does_not_fit_the_call_is_refused_by_name() {
    let (inputs, portable) = (Case::plain(SIZES[0]).inputs(), Kernel::named("portable-f32").unwrap());
    let (q, k, v, mut answer) =
        (inputs.q.view(), inputs.k.view(), inputs.v.view(), inputs.case.empty_outputs());
    let forced = Options::new().kernel(portable);
    let prepared = Prepared::new(&q, &k, &v, &Options::new().backend(Backend::Portable)).unwrap();
    for (outcome, words) in [
        (Kernel::named("avx9-f3").map(drop), "\"avx9-f3\", but this CPU runs only"),
        (
            eaves::output_shape(&q, &k, &v, &forced.clone().backend(Backend::Avx2)).map(drop),
            "belongs to portable",
        ),
        (prepared.attention(&q, &k, &v, answer.outputs(), &forced), "the kernel must be as when"),
    ] {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}
