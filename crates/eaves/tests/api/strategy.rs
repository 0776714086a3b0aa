//! Random cases that crowd around the edges of lanes, strips, tiles and chunks.

use eaves::DType::{self, BF16, F8E4M3, F8E5M2, F16, F32, F64};
use proptest::array::{uniform3, uniform4};
use proptest::bool::weighted;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestRunner};

use crate::case::{Case, Pattern, Sizes, Types, Variant};
use crate::tensor::Layout;

pub fn from_environment<T: std::str::FromStr>(name: &str) -> Option<T> {
    std::env::var(name)
        .ok()
        .map(|text| text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number")))
}

pub fn seed() -> u64 {
    from_environment("EAVES_TEST_SEED").unwrap_or(0)
}

/// Runs `test` on the same `cases` every time. `EAVES_TEST_SEED` picks others, and `EAVES_TEST_CASES` how many.
#[track_caller]
pub fn for_all<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value)) {
    let (cases, rng_seed) = (from_environment("EAVES_TEST_CASES").unwrap_or(cases), RngSeed::Fixed(seed()));
    let config = ProptestConfig {
        cases,
        rng_seed,
        failure_persistence: None,
        max_shrink_iters: 200,
        ..Default::default()
    };
    let passes = |value| {
        test(value);
        Ok(())
    };
    if let Err(failure) = TestRunner::new(config).run(&strategy, passes) {
        panic!("{failure}");
    }
}

fn around(edges: &'static [usize]) -> impl Strategy<Value = usize> + Clone {
    (select(edges), 0..3_usize).prop_map(|(edge, step)| edge + step - 1)
}

fn sizes(
    queries: impl Strategy<Value = usize>,
    keys: impl Strategy<Value = usize>,
    width: impl Strategy<Value = usize> + Clone,
) -> impl Strategy<Value = Sizes> {
    let heads = select(&[(1, 1), (2, 2), (2, 1), (3, 1), (4, 2), (8, 1)][..]);
    (1..=2_usize, heads, queries, keys, width.clone(), width).prop_map(
        |(batch, (heads, kv_heads), queries, keys, width, value_width)| {
            Case::plain([batch, heads, kv_heads, queries, keys, width, value_width]).sizes
        },
    )
}

/// From one query to several strips, over up to three tiles of keys.
pub fn tile_edges() -> impl Strategy<Value = Sizes> {
    let queries = prop_oneof![1..20_usize, around(&[24, 32, 48, 64, 96, 128])];
    sizes(queries, prop_oneof![1..40_usize, around(&[64, 128, 256])], around(&[2, 5, 8, 16, 32, 64]))
}

/// Few queries over keys that are split into chunks.
pub fn chunk_edges() -> impl Strategy<Value = Sizes> {
    let queries = prop_oneof![3 => 1..5_usize, 1 => 5..36_usize];
    sizes(queries, around(&[512, 1024, 2048, 4096]), around(&[4, 16, 32]))
}

/// Several tasks' worth of queries.
pub fn many_queries() -> impl Strategy<Value = Sizes> {
    sizes(around(&[192, 256, 384, 512]), around(&[2, 128, 384]), around(&[4, 16]))
}

pub fn wide_heads() -> impl Strategy<Value = Sizes> {
    sizes(1..40_usize, 1..140_usize, around(&[80, 128, 256, 576]))
}

/// Cheap enough for an emulator.
pub fn small() -> impl Strategy<Value = Sizes> {
    sizes(
        prop_oneof![1..4_usize, 4..36_usize],
        prop_oneof![3 => 1..36_usize, 1 => around(&[128])],
        1..36_usize,
    )
}

fn types() -> impl Strategy<Value = Types> {
    let mixed = (select(&[F32, BF16, F16][..]), select(&[F32, BF16, F16, F8E4M3, F8E5M2][..]), float());
    prop_oneof![float().prop_map(Types::all), mixed.prop_map(|(q, kv, out)| Types { q, kv, out })]
}

fn float() -> impl Strategy<Value = DType> {
    select(&[F32, F32, F32, BF16, F16, F64][..])
}

fn layout() -> impl Strategy<Value = Layout> {
    use Layout::*;
    select(&[RowMajor, RowMajor, RowMajor, HeadsInside, Transposed, Reversed, Gapped][..])
}

fn pattern() -> impl Strategy<Value = Pattern> {
    (uniform4(weighted(0.7)), select(&[1, 7, 64, 200][..])).prop_map(|(spans, run)| Pattern { spans, run })
}

fn sometimes<S: Strategy>(strategy: S) -> impl Strategy<Value = Option<S::Value>> {
    option::weighted(0.25, strategy)
}

prop_compose! {
    fn variant()(
        mask in sometimes(pattern()),
        bias in sometimes((pattern(), float())),
        window in (sometimes(0..200_usize), sometimes(0..40_usize)),
        scale in sometimes(select(&[0.0, -0.1, 0.05][..])),
        softcap in sometimes(select(&[0.5, 30.0][..])),
        [causal, kv_lens, q_offset, alibi, sinks, kv_scales, dropout] in proptest::array::uniform7(weighted(0.25)),
    ) -> Variant {
        Variant { mask, bias, causal, window, kv_lens, q_offset, scale, softcap, alibi, sinks, kv_scales, dropout }
    }
}

pub fn cases(sizes: impl Strategy<Value = Sizes>) -> impl Strategy<Value = Case> {
    let variant = prop_oneof![1 => Just(Variant::default()), 5 => variant()];
    (sizes, types(), uniform3(layout()), variant, any::<u64>()).prop_map(
        |(sizes, types, layouts, mut variant, seed)| {
            // Reading the pattern off takes an S x S array of values.
            variant.dropout &= sizes.keys < 300;
            Case { sizes, types, layouts, variant, seed }
        },
    )
}
