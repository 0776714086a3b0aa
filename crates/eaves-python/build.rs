//! Builds the plug-ins for ggml and ONNX Runtime into `OUT_DIR`, where maturin takes them from: maturin itself builds only one library.

use std::error::Error;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const PLUGINS: [&str; 2] = ["libeaves_ggml.so", "libeaves_onnx.so"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    let is_supported =
        env::var("CARGO_CFG_TARGET_OS")? == "linux" && env::var("CARGO_CFG_TARGET_POINTER_WIDTH")? == "64";
    if !(cfg!(feature = "plugins") && is_supported) {
        return Ok(());
    }
    for source in ["../eaves", "../eaves-ggml", "../eaves-onnx", "../../Cargo.lock", "../../Cargo.toml"] {
        println!("cargo::rerun-if-changed={source}");
    }
    let (out, target) = (PathBuf::from(env::var_os("OUT_DIR").ok_or("no OUT_DIR")?), env::var("TARGET")?);
    let mut cargo = Command::new(env::var_os("CARGO").ok_or("no CARGO")?);
    cargo
        .args([
            "build",
            "--release",
            "--package",
            "eaves-ggml",
            "--package",
            "eaves-onnx",
            "--target",
            &target,
            "--target-dir",
        ])
        .arg(&out);
    if !cargo.env("CARGO_PROFILE_RELEASE_STRIP", "true").status()?.success() {
        return Err("cannot build the plug-ins".into());
    }
    for plugin in PLUGINS {
        fs::copy(out.join(&target).join("release").join(plugin), out.join(plugin))?;
    }
    Ok(())
}
