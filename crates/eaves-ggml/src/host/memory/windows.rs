//! The functions with which a debugger looks at a process.

use std::ffi::c_void;
use std::io::Result;
use std::ptr;

use windows_sys::Win32::System::Diagnostics::Debug::ReadProcessMemory;
use windows_sys::Win32::System::Memory::{
    MEMORY_BASIC_INFORMATION, PAGE_READWRITE, PAGE_WRITECOPY, VirtualQuery,
};
use windows_sys::Win32::System::Threading::GetCurrentProcess;

/// Whether these bytes, which lie within a page, could be read.
pub fn read(from: *const c_void, bytes: &mut [u8]) -> Result<bool> {
    let (to, count) = (bytes.as_mut_ptr().cast(), bytes.len());
    // SAFETY: the system checks the address, and `bytes` has that much room.
    Ok(unsafe { ReadProcessMemory(GetCurrentProcess(), from, to, count, ptr::null_mut()) } != 0)
}

/// Whether a word can be written.
///
/// # Safety
/// Here it is only looked up.
pub unsafe fn is_writable(address: *mut usize) -> Result<bool> {
    let mut page = MEMORY_BASIC_INFORMATION::default();
    // SAFETY: the system checks the address, and `page` has that size.
    let is_known = unsafe { VirtualQuery(address.cast(), &mut page, size_of_val(&page)) } != 0;
    Ok(is_known && [PAGE_READWRITE, PAGE_WRITECOPY].contains(&page.Protect))
}
