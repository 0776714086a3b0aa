//! The check of layers on small planted trees.

use std::fs;
use std::process::{Command, Output};

const ROOT: &str = "mod top;\nmod middle;\nmod low;\npub use {low::Error, top::Top};";

/// Checks a crate of three empty layers, with `files` written over it.
fn check(files: &[(&str, &str)]) -> Output {
    let folder = tempfile::tempdir().unwrap();
    let empty = [("lib.rs", ROOT), ("top.rs", ""), ("middle/mod.rs", ""), ("low.rs", "")];
    for (name, text) in empty.iter().chain(files) {
        let file = folder.path().join("src").join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, text).unwrap();
    }
    Command::new(env!("CARGO_BIN_EXE_xtask")).args(["layers", "src"]).current_dir(&folder).output().unwrap()
}

/// Each violation, as `file:line name`.
fn violations(files: &[(&str, &str)]) -> Vec<String> {
    let output = check(files);
    let report = String::from_utf8(output.stdout).unwrap().replace('\\', "/");
    let shorten = |line: &str| {
        let (place, rest) = line.strip_prefix("src/")?.split_once(": ")?;
        Some(format!("{place} {}", rest.split_once("`crate::")?.1.split_once('`')?.0))
    };
    let found: Vec<String> = report.lines().filter_map(shorten).collect();
    assert_eq!(output.status.success(), found.is_empty(), "{}", String::from_utf8_lossy(&output.stderr));
    found
}

/// The violations of `code`, two modules below the root in the middle layer.
fn in_middle(code: &str) -> Vec<String> {
    violations(&[("middle/mod.rs", "mod inner;"), ("middle/inner.rs", code)])
}

#[test]
fn paths_that_stay_or_point_down_pass() {
    for code in [
        "use crate::{low::{self, top}, middle::*};",
        "use super::{*, top::Top, super::low::Error};",
        "use other::top::Top;",
        "pub(crate) struct A(pub(super) u8, pub(in crate::middle) u8);",
        "mod deeper { use super::super::{Error, top}; }",
        "macro_rules! m { ($name:ident) => { pub(crate) mod $name { use super::super::*; } } }",
        "impl A { fn f(self) { m!(self as u8, self.top, \"crate::top\"); } }",
        "/// [`crate::Top`]\n// crate::top::Top\nfn f() {}",
    ] {
        assert_eq!(in_middle(code), [""; 0], "{code}");
    }
}

#[test]
fn every_way_to_name_a_layer_above_is_caught_once() {
    for code in [
        "use crate::top;",
        "use crate::r#top;",
        "pub use crate::top::Top as Low;",
        "use crate::top::*;",
        "use crate::{low::Error, top::{A, B}};",
        "use {std::fmt, crate::{{top as t}}};",
        "use super::super::top::Top;",
        "use self::super::{A, super::top};",
        "mod deeper { use super::super::super::top; }",
        "fn f() { use crate::top::Top; }",
        "fn f() { crate::top::f() }",
        "fn f(crate::top::Top(a): A) {}",
        "fn f() { crate::low::f::<crate::top::Top>() }",
        "type A = Vec<<u8 as crate::top::Trait>::B>;",
        "impl crate::top::Trait for A {}",
        "#[derive(crate::top::Trait)] struct A;",
        "crate::top::m!();",
        "fn f() { m!(a => [b: crate::top::Top]) }",
        "macro_rules! m { () => { $crate::top::f() } }",
        "macro_rules! m { ($name:ident) => { mod $name { use super::super::super::top; } } }",
        "#[cfg(not(test))] use crate::top;",
        "#[cfg(any(test, unix))] use crate::top;",
        "#[cfg(feature = \"test\")] use crate::top;",
        "#[cfg(test)] fn f() {} use crate::top;",
    ] {
        assert_eq!(in_middle(code), ["middle/inner.rs:1 top"], "{code}");
    }
}

#[test]
fn the_root_is_no_way_around() {
    for (code, name) in [
        ("use crate::Error;", "Error"),
        ("fn f() -> super::super::Error {}", "Error"),
        ("use crate::*;", "*"),
        ("use super::super::*;", "*"),
        ("use crate as root;", "self"),
        ("use crate::{self as root};", "self"),
        ("extern crate self as root;", "self"),
    ] {
        assert_eq!(in_middle(code), [format!("middle/inner.rs:1 {name}")], "{code}");
    }
}

#[test]
fn code_for_tests_is_exempt() {
    for code in [
        "#[cfg(test)] use crate::top;",
        "#[cfg(all(unix, test))] mod tests { use crate::*; }",
        "mod tests { #![cfg(test)] use crate::*; }",
        "#![cfg(test)] use crate::top;",
        "impl A { #[inline] #[cfg(test)] fn f() -> crate::Top {} }",
        "struct A { #[cfg(test)] a: crate::Top }",
        "fn f() { #[cfg(test)] crate::top::f(); }",
    ] {
        assert_eq!(in_middle(code), [""; 0], "{code}");
    }
    let in_its_own_file = [("low.rs", "#[cfg(test)] mod tests;"), ("low/tests.rs", "use crate::top;")];
    assert_eq!(violations(&in_its_own_file), [""; 0]);
}

#[test]
fn each_violation_has_its_own_file_and_line() {
    let files = [
        ("low.rs", "mod a { mod b; }\nm! { mod c; }\nuse super::{\n    middle,\n    top,\n};"),
        ("low/a/b.rs", "\n\nuse crate::middle;"),
        ("low/c/mod.rs", "use crate::Top;"),
    ];
    let want = ["low/a/b.rs:3 middle", "low/c/mod.rs:1 Top", "low.rs:4 middle", "low.rs:5 top"];
    assert_eq!(violations(&files), want);
}

#[test]
fn the_order_is_that_of_the_declarations() {
    let down = ("top.rs", "use crate::low;");
    assert_eq!(violations(&[down]), [""; 0]);
    assert_eq!(violations(&[down, ("lib.rs", "pub mod low;\nmod top;")]), ["top.rs:1 low"]);
}

#[test]
fn a_tree_that_cannot_be_read_whole_fails_and_says_where() {
    for (file, cause) in [
        (("low.rs", "mod absent;"), "absent"),
        (("low.rs", "\nfn f() -> {}"), "low.rs:2"),
        (("low.rs", "#[path = \"top.rs\"] mod a;"), "low.rs:1: #[path]"),
        (("lib.rs", ""), "declares no modules"),
    ] {
        let output = check(&[file]);
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && message.contains(cause), "{message}");
    }
}
