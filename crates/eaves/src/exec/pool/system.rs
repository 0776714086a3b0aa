//! What the pool must ask of, or tell, each operating system.

/// How many threads can run at once, given the process's affinity and cgroup quota.
pub(super) fn cores() -> usize {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    // There the standard library ignores the affinity.
    #[cfg(windows)]
    let cores = windows::allowed_cores().map_or(cores, |allowed| allowed.min(cores));
    cores
}

/// Has a forked child call `reset`.
#[cfg(unix)]
pub(super) fn after_fork(reset: extern "C" fn()) {
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::{Acquire, Release};

    type Handler = Option<extern "C" fn()>;
    unsafe extern "C" {
        safe fn pthread_atfork(prepare: Handler, parent: Handler, child: Handler) -> std::ffi::c_int;
    }
    // Not a `Once`, which a child could inherit half-run. Registering twice is harmless.
    static REGISTERED: AtomicBool = AtomicBool::new(false);
    if !REGISTERED.load(Acquire) && pthread_atfork(None, None, Some(reset)) == 0 {
        REGISTERED.store(true, Release);
    }
}

#[cfg(not(unix))]
pub(super) fn after_fork(_reset: extern "C" fn()) {}

/// The pool's threads outlive an unloading, so their code must too. On Linux our libraries are linked to stay, and macOS keeps
/// any that has thread-locals.
pub(super) fn stay_loaded() {
    #[cfg(windows)]
    windows::pin_this_module();
}

#[cfg(windows)]
mod windows {
    use std::ffi::c_void;

    #[link(name = "kernel32")]
    unsafe extern "system" {
        safe fn GetCurrentProcess() -> isize;
        safe fn GetProcessAffinityMask(process: isize, own: &mut usize, system: &mut usize) -> i32;
        fn GetModuleHandleExW(flags: u32, address: *const c_void, module: &mut isize) -> i32;
    }

    /// `None` if the process has threads in several groups of processors.
    pub fn allowed_cores() -> Option<usize> {
        let (mut own, mut system) = (0, 0);
        let is_known = GetProcessAffinityMask(GetCurrentProcess(), &mut own, &mut system) != 0 && own != 0;
        is_known.then(|| own.count_ones() as usize)
    }

    pub fn pin_this_module() {
        const PIN: u32 = 1;
        const FROM_ADDRESS: u32 = 4;
        // SAFETY: with that flag, the address is only looked up.
        unsafe { GetModuleHandleExW(PIN | FROM_ADDRESS, pin_this_module as *const c_void, &mut 0) };
    }
}
