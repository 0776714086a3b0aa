//! Checks that imports point one way: down the list of `mod` declarations in a crate's lib.rs.

mod sources;

use std::path::Path;

use anyhow::{Result, ensure};

use sources::{Reference, Sources};

/// Prints each violation under `src`, and fails if there is one.
pub fn check(src: &Path) -> Result<()> {
    let Sources { layers, references } = Sources::read(src)?;
    ensure!(!layers.is_empty(), "{} declares no modules", src.join("lib.rs").display());
    let rank = |name: &str| layers.iter().position(|layer| layer == name);
    let mut violations = 0;
    for Reference { file, line, from, to } in &references {
        let fault = match rank(to) {
            None => "a name of the crate's root; use the module that defines it",
            above if above < rank(from) => "a layer above it",
            _ => continue,
        };
        println!("{}:{line}: `{from}` names `crate::{to}`, {fault}", file.display());
        violations += 1;
    }
    let order = layers.join(" > ");
    ensure!(violations == 0, "{violations} of {} paths go against the order {order}", references.len());
    println!("all {} paths follow the order {order}", references.len());
    Ok(())
}
