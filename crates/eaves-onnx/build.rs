fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "macos") {
        // The default is the place where it was built.
        println!("cargo::rustc-link-arg-cdylib=-Wl,-install_name,@rpath/libeaves_onnx.dylib");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
