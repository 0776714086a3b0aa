//! `eaves-ggml`: starts a program with the plug-in that lies beside this one. `eaves ggml` calls it too.

#[cfg_attr(windows, path = "windows.rs")]
#[cfg_attr(unix, path = "unix.rs")]
mod system;
mod variables;

use std::ffi::{OsStr, OsString};
use std::io::{ErrorKind, Write};
use std::path::Path;
use std::process::{Command, exit};

const HELP: &str = "\
Runs llama.cpp, or another program that uses ggml, with eaves's attention.

usage: eaves-ggml PROGRAM [ARGS...]    as in: eaves-ggml llama-server -m model.gguf
       eaves-ggml --env                prints the variables that it would set, as NAME=value
       eaves-ggml --path               prints the plug-in's path, for GGML_BACKEND_PATH
       eaves-ggml --version";

const BAD_REQUEST: i32 = 2;
// As in a shell.
const NOT_EXECUTABLE: i32 = 126;
const NOT_FOUND: i32 = 127;

fn main() {
    let words: Vec<OsString> = std::env::args_os().skip(1).collect();
    let outcome = match &words[..] {
        [dashes, program, arguments @ ..] if dashes == "--" => launch(program, arguments),
        [program, arguments @ ..] if !program.as_encoded_bytes().starts_with(b"-") => {
            launch(program, arguments)
        }
        [option] if option != "--" => answer(option),
        [option, extra, ..] => {
            Err(format!("{option:?} is no program, and takes nothing after it, but got {extra:?}"))
        }
        _ => Err("needs a program, as in: eaves-ggml llama-server -m model.gguf".into()),
    };
    outcome.unwrap_or_else(|why| fail(BAD_REQUEST, &why));
}

fn fail(status: i32, why: &str) -> ! {
    let _ = writeln!(std::io::stderr(), "eaves-ggml: error: {why}");
    exit(status)
}

fn answer(option: &OsStr) -> Result<(), String> {
    let lines: Vec<OsString> = match option.to_str() {
        Some("-h" | "--help") => vec![HELP.into()],
        Some("--version") => vec![concat!("eaves ", env!("CARGO_PKG_VERSION")).into()],
        Some("--path") => vec![variables::plugin()?.into()],
        Some("--env") => variables::all()?
            .into_iter()
            .map(|(name, value)| [name.into(), value].join("=".as_ref()))
            .collect(),
        _ => return Err(format!("there is no option {option:?}; try --help")),
    };
    let text = [lines.join("\n".as_ref()).as_encoded_bytes(), b"\n"].concat();
    std::io::stdout().write_all(&text).map_err(|error| error.to_string())
}

fn launch(program: &OsStr, arguments: &[OsString]) -> Result<(), String> {
    let mut command = Command::new(program);
    command.args(arguments).envs(variables::all()?);
    // Its default is off in older releases, and it reads no variables. llama.cpp takes underscores for hyphens.
    let is_bench = Path::new(program)
        .file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(b"llama-bench"));
    let chooses = |word: &OsString| ["-fa", "--flash-attn", "--flash_attn"].iter().any(|name| word == name);
    if is_bench && !arguments.iter().any(chooses) {
        command.args(["-fa", "1"]);
    }
    let error = system::become_program(&mut command);
    let status = if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { NOT_EXECUTABLE };
    fail(status, &format!("cannot run '{}': {error}", program.display()))
}
