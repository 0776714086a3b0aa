//! Windows, where one program cannot take the place of another.

use std::ffi::OsString;
use std::io::{Error, Result};
use std::os::windows::ffi::{OsStrExt, OsStringExt};
use std::os::windows::io::AsRawHandle;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, exit};
use std::ptr;

use windows_sys::Win32::Storage::FileSystem::GetShortPathNameW;
use windows_sys::Win32::System::Console::SetConsoleCtrlHandler;
use windows_sys::Win32::System::JobObjects::{
    AssignProcessToJobObject, CreateJobObjectW, JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE,
    JOB_OBJECT_LIMIT_SILENT_BREAKAWAY_OK, JOBOBJECT_EXTENDED_LIMIT_INFORMATION,
    JobObjectExtendedLimitInformation, SetInformationJobObject,
};

/// The longest path, in UTF-16 units.
const LONGEST: usize = 32768;

/// ggml reads its variable in the system's code page, which lacks most letters. So a name beyond ASCII gives way to its short
/// form, where the volume keeps those.
pub fn folder_of(program: &Path) -> Result<PathBuf> {
    let program = if program.is_symlink() { program.canonicalize()? } else { program.into() };
    let folder = program.parent().unwrap_or(&program).as_os_str();
    if folder.is_ascii() {
        return Ok(folder.into());
    }
    let (long, mut short) = (Vec::from_iter(folder.encode_wide().chain([0])), vec![0; LONGEST]);
    // SAFETY: the first ends with a zero, and the second has that much room.
    let length = unsafe { GetShortPathNameW(long.as_ptr(), short.as_mut_ptr(), LONGEST as u32) } as usize;
    Ok(short.get(..length).filter(|_| length > 0).map_or(folder.into(), OsString::from_wide).into())
}

/// Waits for it, and ends with its status. Returns only if it cannot start.
pub fn become_program(command: &mut Command) -> Error {
    extern "system" fn leave_to_program(_event: u32) -> i32 {
        1
    }
    // The console sends Ctrl-C to both. With no handler but the flag that ignores it, the program would inherit that.
    // SAFETY: the handler does nothing.
    unsafe { SetConsoleCtrlHandler(Some(leave_to_program), 1) };
    match command.spawn().inspect(end_with_this_process).and_then(|mut child| child.wait()) {
        Ok(status) => exit(status.code().unwrap_or(1)),
        Err(error) => error,
    }
}

/// A supervisor knows only this process. Where that allows no further job, the program runs without.
fn end_with_this_process(child: &Child) {
    let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
    limits.BasicLimitInformation.LimitFlags =
        JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE | JOB_OBJECT_LIMIT_SILENT_BREAKAWAY_OK;
    // SAFETY: the limits have the type and size that are named, and Windows checks the handles.
    unsafe {
        let (job, size) = (CreateJobObjectW(ptr::null(), ptr::null()), size_of_val(&limits) as u32);
        SetInformationJobObject(job, JobObjectExtendedLimitInformation, (&raw const limits).cast(), size);
        AssignProcessToJobObject(job, child.as_raw_handle());
    }
}
