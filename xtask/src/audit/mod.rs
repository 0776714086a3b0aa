//! Holds the built libraries to the budgets in `budgets.rs`.

mod budgets;
mod calls;
mod library;
mod rules;

use std::cmp::Reverse;
use std::env;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use budgets::Product;
pub use budgets::{C_LIBRARY, GGML_PLUGIN, ONNX_OPERATORS, PYTHON_EXTENSION};
use library::Library;

pub fn build_and_audit(root: &Path) -> Result<()> {
    let built = root.join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into())).join("release");
    let build_and_audit = |product: &Product| {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.current_dir(root).args(["build", "--release", "--package", product.package]);
        // As maturin does, so that the extension does not link to libpython.
        cargo.env("PYO3_BUILD_EXTENSION_MODULE", "1");
        ensure!(cargo.status().context("cannot run cargo")?.success(), "cannot build {}", product.package);
        audit(product, &built.join(product.file))
    };
    [&C_LIBRARY, &PYTHON_EXTENSION, &GGML_PLUGIN, &ONNX_OPERATORS].map(build_and_audit).into_iter().collect()
}

pub fn audit(product: &Product, path: &Path) -> Result<()> {
    let library = Library::read(path)?;
    println!(
        "{}: {} of {} bytes when stripped",
        path.display(),
        library.stripped_bytes,
        product.stripped_bytes
    );
    print_largest("sections", library.sections.iter().map(|s| (s.bytes, s.name.as_str())).collect());
    print_largest("functions", library.functions.iter().map(|f| (f.bytes, f.name.as_str())).collect());

    println!("  rules");
    let verdicts = rules::judge(product, path, &library)?;
    for verdict in &verdicts {
        println!("{:>12}  {}", if verdict.offences.is_empty() { "ok" } else { "FAILED" }, verdict.rule);
        verdict.offences.iter().for_each(|offence| println!("{:16}{offence}", ""));
    }
    ensure!(
        verdicts.iter().all(|verdict| verdict.offences.is_empty()),
        "{} fails the audit",
        product.package
    );
    Ok(())
}

fn print_largest(title: &str, mut items: Vec<(u64, &str)>) {
    items.sort_by_key(|&item| Reverse(item));
    println!("  largest {title}");
    items.iter().take(14).for_each(|(bytes, name)| println!("{bytes:>12}  {name}"));
}
