//! Proves that each rule of the audit can fail, and that it alone does.
#![cfg(all(target_os = "linux", target_env = "gnu"))]

use std::process::Command;

/// Builds `planted/library.rs` with the offence, and returns the rules that the audit says it breaks.
fn broken_rules(offence: &str) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("libplanted.so");
    let mut rustc = Command::new("rustc");
    rustc.args(["--edition=2024", "--crate-name=eaves", "--crate-type=cdylib", "-O", "-Awarnings"]);
    rustc.args(["--cfg", offence, "tests/planted/library.rs", "-o"]).arg(&library);
    assert!(rustc.status().unwrap().success());

    let audit =
        Command::new(env!("CARGO_BIN_EXE_xtask")).args(["audit", "c"]).arg(&library).output().unwrap();
    let report = String::from_utf8(audit.stdout).unwrap();
    println!("{report}{}", String::from_utf8_lossy(&audit.stderr));
    let failed = report.lines().filter_map(|line| line.trim().strip_prefix("FAILED"));
    let broken: Vec<String> = failed.map(|rule| rule.trim().into()).collect();
    assert_eq!(audit.status.success(), broken.is_empty());
    broken
}

#[test]
fn a_library_without_an_offence_passes() {
    assert_eq!(broken_rules("innocent"), [""; 0]);
}

macro_rules! offences {
    ($($offence:ident breaks $rule:literal;)*) => {$(
        #[test]
        fn $offence() {
            assert_eq!(broken_rules(stringify!($offence)), [$rule]);
        }
    )*};
}

offences! {
    large breaks "size";
    many_writable_tables breaks "writable data";
    writable_table breaks "writable symbols";
    pointer_table breaks "relocated constants";
    generic_check breaks "validation exists once";
    inlined_check breaks "validation exists once";
    debug_only_check breaks "validation exists once";
    check_in_kernel breaks "kernels hold no validation";
    no_portable breaks "every back end is present";
    panics breaks "microkernels call nothing";
    allocates breaks "microkernels call nothing";
    tail_calls_libm breaks "microkernels call nothing";
    rounds_on_load breaks "loading keeps the floating-point state";
}
