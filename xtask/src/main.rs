//! Development tasks, run as `cargo xtask`.

mod audit;
mod header;
mod layers;

use std::path::Path;

use anyhow::{Result, bail};

const USAGE: &str = "usage:
  cargo xtask audit                           build the C library, the Python extension and both plug-ins, and audit them
  cargo xtask audit c|python|ggml|onnx FILE   audit a library that is already built
  cargo xtask header [--check]                write the C header, or check that it is current
  cargo xtask layers [SRC]                    check that imports point down the list of modules in lib.rs";

fn main() -> Result<()> {
    let root = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["audit"] => audit::build_and_audit(root),
        ["audit", "c", file] => audit::audit(&audit::C_LIBRARY, Path::new(file)),
        ["audit", "python", file] => audit::audit(&audit::PYTHON_EXTENSION, Path::new(file)),
        ["audit", "ggml", file] => audit::audit(&audit::GGML_PLUGIN, Path::new(file)),
        ["audit", "onnx", file] => audit::audit(&audit::ONNX_OPERATORS, Path::new(file)),
        ["header"] => header::write(root),
        ["header", "--check"] => header::check(root),
        ["layers"] => layers::check(&root.canonicalize()?.join("crates/eaves/src")),
        ["layers", src] => layers::check(Path::new(src)),
        _ => bail!(USAGE),
    }
}
