//! Generates the C header from the declarations in `eaves-c`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Error, Result, ensure};

const HEADER: &str = "crates/eaves-c/include/eaves.h";

fn generate(root: &Path) -> Result<Vec<u8>> {
    let source = root.join("crates/eaves-c");
    let config = cbindgen::Config::from_file(source.join("cbindgen.toml")).map_err(Error::msg)?;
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
