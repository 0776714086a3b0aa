//! Builds the plug-ins and the launcher into `OUT_DIR`, where maturin takes them from: maturin itself builds only one library.

use std::error::Error;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const PACKAGES: [&str; 2] = ["eaves-ggml", "eaves-onnx"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    let files = match env::var("CARGO_CFG_TARGET_OS")?.as_str() {
        "linux" => ["libeaves_ggml.so", "libeaves_onnx.so", "eaves-ggml"],
        "macos" => ["libeaves_ggml.dylib", "libeaves_onnx.dylib", "eaves-ggml"],
        "windows" => ["eaves_ggml.dll", "eaves_onnx.dll", "eaves-ggml.exe"],
        _ => return Ok(()),
    };
    if !cfg!(feature = "plugins") || env::var("CARGO_CFG_TARGET_POINTER_WIDTH")? != "64" {
        return Ok(());
    }
    for source in PACKAGES.iter().chain(&["eaves", "../Cargo.lock", "../Cargo.toml"]) {
        println!("cargo::rerun-if-changed=../{source}");
    }
    let (out, target) = (PathBuf::from(env::var_os("OUT_DIR").ok_or("no OUT_DIR")?), env::var("TARGET")?);
    let mut cargo = Command::new(env::var_os("CARGO").ok_or("no CARGO")?);
    cargo.args(["build", "--release", "--target", &target, "--target-dir"]).arg(&out);
    cargo.args(PACKAGES.iter().flat_map(|package| ["--package", package]));
    if !cargo.env("CARGO_PROFILE_RELEASE_STRIP", "true").status()?.success() {
        return Err("cannot build the plug-ins".into());
    }
    for file in files {
        fs::copy(out.join(&target).join("release").join(file), out.join(file))?;
    }
    Ok(())
}
