/// Descriptors carry their size, so new fields and functions leave this as it is. The Makefile names it too.
const SONAME: &str = "libeaves_c.so.0";

fn main() {
    let system = std::env::var("CARGO_CFG_TARGET_OS").unwrap_or_default();
    if system == "macos" {
        // Otherwise programs would look for it where it was built.
        println!("cargo::rustc-link-arg-cdylib=-Wl,-install_name,@rpath/libeaves_c.dylib");
    }
    if system == "linux" {
        // The pool's threads outlive a dlclose, so their code must too.
        println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
        println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,{SONAME}");
        #[cfg(unix)]
        link_soname();
    }
    println!("cargo::rerun-if-changed=build.rs");
}

/// A program that is linked in the target folder asks for the soname, and cargo writes no such file.
#[cfg(unix)]
fn link_soname() {
    let out = std::path::PathBuf::from(std::env::var_os("OUT_DIR").unwrap_or_default());
    let Some(libraries) = out.ancestors().nth(3) else { return };
    if let Err(error) = std::os::unix::fs::symlink("libeaves_c.so", libraries.join(SONAME))
        && error.kind() != std::io::ErrorKind::AlreadyExists
    {
        println!("cargo::warning=cannot make the link {SONAME}: {error}");
    }
}
