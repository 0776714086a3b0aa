fn main() {
    match std::env::var("CARGO_CFG_TARGET_OS").as_deref() {
        // The pool's threads and the report at exit outlive a dlclose, so their code must too.
        Ok("linux") => println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete"),
        // The default is the place where it was built.
        Ok("macos") => println!("cargo::rustc-link-arg-cdylib=-Wl,-install_name,@rpath/libeaves_ggml.dylib"),
        _ => {}
    }
    println!("cargo::rerun-if-changed=build.rs");
}
