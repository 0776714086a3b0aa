//! Generates the C header from the declarations in `eaves-c`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Error, Result, ensure};

const HEADER: &str = "crates/eaves-c/include/eaves.h";

/// The workspace's, which this crate shares.
const VERSION: &str = concat!(
    "\n// This header's version. `eaves_version` gives the library's.",
    concat!("\n#define EAVES_VERSION \"", env!("CARGO_PKG_VERSION"), "\""),
    concat!("\n#define EAVES_VERSION_MAJOR ", env!("CARGO_PKG_VERSION_MAJOR")),
    concat!("\n#define EAVES_VERSION_MINOR ", env!("CARGO_PKG_VERSION_MINOR")),
    concat!("\n#define EAVES_VERSION_PATCH ", env!("CARGO_PKG_VERSION_PATCH")),
);

fn generate(root: &Path) -> Result<Vec<u8>> {
    let source = root.join("crates/eaves-c");
    let mut config = cbindgen::Config::from_file(source.join("cbindgen.toml")).map_err(Error::msg)?;
    config.after_includes = Some(VERSION.into());
    let mut header = Vec::new();
    cbindgen::Builder::new()
        .with_config(config)
        .with_src(source.join("src/lib.rs"))
        .generate()?
        .write(&mut header);
    Ok(header)
}

pub fn write(root: &Path) -> Result<()> {
    fs::write(root.join(HEADER), generate(root)?).context(HEADER)
}

pub fn check(root: &Path) -> Result<()> {
    let committed = fs::read(root.join(HEADER)).context(HEADER)?;
    ensure!(committed == generate(root)?, "{HEADER} is out of date; run `cargo xtask header`");
    Ok(())
}
