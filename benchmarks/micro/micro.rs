//! `cargo bench -p eaves-bench [FILTER]`. An item is a multiply-add for a product, and else an element.

use divan::Bencher;
use divan::counter::ItemsCount;
use eaves::probe::{Load, microkernels};

fn main() {
    divan::main();
}

/// Of every back end that this CPU runs, by their full names.
fn loads() -> impl Iterator<Item = (String, Load)> {
    eaves::backends().into_iter().flat_map(|backend| {
        let loads = microkernels(backend).expect("a back end that this CPU runs");
        loads.into_iter().map(move |load| (format!("{backend} {}", load.name), load))
    })
}

#[divan::bench(args = loads().map(|(name, _)| name), sample_size = 100)]
fn microkernel(bencher: Bencher<'_, '_>, name: &str) {
    let (_, load) = loads().find(|(own, _)| own == name).expect("a name from the list");
    bencher.counter(ItemsCount::new(load.items)).bench_local(load.run);
}
