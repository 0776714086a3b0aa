//! The rules. Each returns what breaks it, in words.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail};

use super::budgets::*;
use super::library::{Function, Library, is_writable};

pub struct Verdict {
    pub rule: &'static str,
    pub offences: Vec<String>,
}

pub fn judge(product: &Product, path: &Path, library: &Library) -> Result<Vec<Verdict>> {
    let relocated = library.section_bytes(|name| name == ".data.rel.ro");
    let mut verdicts = vec![
        ("size", over("the stripped library", library.stripped_bytes, product.stripped_bytes)),
        ("writable data", over(".data and .bss", library.section_bytes(is_writable), WRITABLE_BYTES)),
        ("writable symbols", large_writable_symbols(library)),
        ("relocated constants", over(".data.rel.ro", relocated, RELOCATED_BYTES)),
        ("validation exists once", missing_or_repeated_checks(library)),
        ("kernels hold no validation", checks_in_kernels(library)),
        ("every back end is present", missing_backends(library)),
        ("microkernels call nothing", calls_in_microkernels(library)),
    ];
    // Only a library for this machine can be loaded.
    if library.is_arm == cfg!(target_arch = "aarch64") {
        verdicts.push(("loading keeps the floating-point state", state_change_on_load(path)?));
    }
    Ok(verdicts.into_iter().map(|(rule, offences)| Verdict { rule, offences }).collect())
}

fn over(what: &str, bytes: u64, budget: u64) -> Vec<String> {
    Vec::from_iter((bytes > budget).then(|| format!("{what}: {bytes} bytes, over the budget of {budget}")))
}

fn large_writable_symbols(library: &Library) -> Vec<String> {
    let ours = library.writable_symbols.iter().filter(|symbol| !symbol.name.starts_with(FOREIGN_SYMBOLS));
    ours.flat_map(|symbol| over(&symbol.name, symbol.bytes, WRITABLE_SYMBOL_BYTES)).collect()
}

fn functions_with_checks(library: &Library) -> impl Iterator<Item = &Function> {
    library.functions.iter().filter(|function| function.callees.iter().any(|name| name == ERROR_CONSTRUCTOR))
}

fn missing_or_repeated_checks(library: &Library) -> Vec<String> {
    let mut copies = BTreeMap::from(VALIDATORS.map(|name| (name, 0)));
    // Different closures, and the iterator adapters around them, share a name without being copies.
    let is_named =
        |function: &&Function| !function.name.contains("{closure") && !function.name.contains("core::iter::");
    for function in functions_with_checks(library).filter(is_named) {
        *copies.entry(&function.name).or_default() += 1;
    }
    let offence = |(name, copies)| match copies {
        0 => Some(format!("{name} has been inlined, or its checks compiled out")),
        1 => None,
        _ => Some(format!("{name} exists {copies} times")),
    };
    copies.into_iter().filter_map(offence).collect()
}

fn checks_in_kernels(library: &Library) -> Vec<String> {
    let in_kernel = |function: &&Function| KERNELS.iter().any(|module| function.name.contains(module));
    functions_with_checks(library)
        .filter(in_kernel)
        .map(|kernel| format!("{} builds an error", kernel.name))
        .collect()
}

fn missing_backends(library: &Library) -> Vec<String> {
    let backends = if library.is_arm { ARM_BACKENDS } else { X86_BACKENDS };
    let modules = backends.iter().map(|backend| format!("{MICROKERNELS}{backend}::"));
    let missing = modules.filter(|module| !library.functions.iter().any(|f| f.name.starts_with(module)));
    missing.map(|module| format!("there is no function in {module}")).collect()
}

fn calls_in_microkernels(library: &Library) -> Vec<String> {
    let microkernels = library.functions.iter().filter(|function| function.name.starts_with(MICROKERNELS));
    let calls = microkernels.flat_map(|f| {
        f.callees.iter().filter(|callee| *callee != FAULT).map(|callee| format!("{} calls {callee}", f.name))
    });
    calls.collect::<BTreeSet<_>>().into_iter().collect()
}

/// Loads it in a fresh Python, which can supply the symbols that the extension imports.
fn state_change_on_load(path: &Path) -> Result<Vec<String>> {
    let mut probe = Command::new("python3");
    let output =
        probe.args(["-c", include_str!("load_probe.py")]).arg(path).output().context("cannot run python3")?;
    let states = String::from_utf8_lossy(&output.stdout);
    let Some((before, after)) = states.trim().split_once(' ') else {
        bail!("cannot load {}: {}", path.display(), String::from_utf8_lossy(&output.stderr));
    };
    Ok(Vec::from_iter((before != after).then(|| format!("the state went from {before} to {after}"))))
}
