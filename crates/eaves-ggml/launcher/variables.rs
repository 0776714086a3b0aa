//! The variables that put the plug-in into a program which is started from this environment.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::env::{current_exe, var_os};
use std::ffi::OsString;
use std::path::PathBuf;

use crate::system;

const BACKEND: &str = "GGML_BACKEND_PATH";
const OLLAMA_SWITCH: &str = "OLLAMA_FLASH_ATTENTION";

type Variables = Vec<(&'static str, OsString)>;

pub fn plugin() -> Result<PathBuf, String> {
    let folder = current_exe().and_then(|own| system::folder_of(&own));
    let folder = folder.map_err(|error| format!("cannot find its own folder: {error}"))?;
    let path = folder.join(format!("{DLL_PREFIX}eaves_ggml{DLL_SUFFIX}"));
    if !path.is_file() {
        return Err(format!(
            "the plug-in must lie beside this program, but there is no '{}'",
            path.display()
        ));
    }
    Ok(path)
}

pub fn all() -> Result<Variables, String> {
    let plugin = plugin()?;
    let is_foreign =
        |other: &PathBuf| !other.as_os_str().is_empty() && other.file_name() != plugin.file_name();
    if let Some(other) = var_os(BACKEND).map(PathBuf::from).filter(is_foreign) {
        let other = other.display();
        return Err(format!("{BACKEND} already names '{other}', and ggml loads only one plug-in that way"));
    }
    let mut variables = vec![(BACKEND, plugin.clone().into())];
    // ggml looks for plug-ins only if its CPU back end is one too. Preloaded, ours starts by itself.
    #[cfg(target_os = "linux")]
    variables.extend(preloading(&plugin)?);
    variables.push((OLLAMA_SWITCH, var_os(OLLAMA_SWITCH).unwrap_or("1".into())));
    Ok(variables)
}

#[cfg(target_os = "linux")]
fn preloading(plugin: &std::path::Path) -> Result<Variables, String> {
    use std::os::unix::ffi::OsStringExt;

    let (text, name) = (plugin.to_string_lossy(), plugin.file_name().unwrap_or_default());
    if let Some(unusable) = text.chars().find(|letter| ":;\n".contains(*letter)) {
        return Err(format!("the loader cannot preload {text:?}, whose path has {unusable:?} in it"));
    }
    let given = var_os("LD_PRELOAD").unwrap_or_default();
    let entries = given
        .as_encoded_bytes()
        .split(|byte| b": ".contains(byte))
        .map(|entry| OsString::from_vec(entry.into()));
    let others = entries.filter(|entry| PathBuf::from(entry).file_name().is_some_and(|other| other != name));
    let list = |entries: Vec<OsString>| entries.join(":".as_ref());
    // A space parts the entries of LD_PRELOAD, but not those of LD_LIBRARY_PATH.
    if !text.contains(' ') {
        return Ok(vec![("LD_PRELOAD", list(others.chain([plugin.into()]).collect()))]);
    }
    let folders =
        [plugin.parent().map(OsString::from), var_os("LD_LIBRARY_PATH").filter(|it| !it.is_empty())];
    Ok(vec![
        ("LD_PRELOAD", list(others.chain([name.into()]).collect())),
        ("LD_LIBRARY_PATH", list(folders.into_iter().flatten().collect())),
    ])
}
