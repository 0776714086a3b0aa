//! Linux and macOS.

use std::io::{Error, Result};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

/// A link to the program may lie elsewhere.
pub fn folder_of(program: &Path) -> Result<PathBuf> {
    let mut path = program.canonicalize()?;
    path.pop();
    Ok(path)
}

/// So that a supervisor's signals reach it. Returns only if it cannot start.
pub fn become_program(command: &mut Command) -> Error {
    command.exec()
}
