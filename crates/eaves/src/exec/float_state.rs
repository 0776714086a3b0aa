//! The thread's floating-point control state, set for our work and then put back.
//!
//! Rust assumes the default state, and may fold or move arithmetic across a change to it. So the
//! switch stays in `asm!` on either side of a call that the optimiser cannot see into. Inside, the one
//! departure from that assumption is the one asked for: denormals may count as zero.

use std::hint::black_box;

/// Runs `work` rounding to nearest, with exceptions masked and denormals flushed or not.
///
/// The caller's state, status flags included, is restored afterwards, even if `work` unwinds.
#[inline(never)]
pub(crate) fn with_float_state(flush_denormals: bool, work: &mut dyn FnMut()) {
    struct Restore(State);
    impl Drop for Restore {
        fn drop(&mut self) {
            self.0.install();
        }
    }
    let caller = Restore(State::current());
    caller.0.for_work(flush_denormals).install();
    black_box(work)();
}

#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy, Debug, PartialEq)]
struct State {
    mxcsr: u32,
}

#[cfg(target_arch = "x86_64")]
impl State {
    const STATUS_FLAGS: u32 = 0x3f;
    const EXCEPTIONS_MASKED: u32 = 0x1f80;
    const FLUSH_INPUTS_AND_RESULTS: u32 = 0x8040;

    fn current() -> Self {
        let mut mxcsr = 0;
        // SAFETY: stores four bytes to a local; every x86-64 CPU has SSE.
        unsafe { std::arch::asm!("stmxcsr [{}]", in(reg) &raw mut mxcsr, options(nostack, preserves_flags)) };
        Self { mxcsr }
    }

    /// Keeps the status flags, because some CPUs stall to raise one that is clear.
    fn for_work(self, flush: bool) -> Self {
        let flush = if flush { Self::FLUSH_INPUTS_AND_RESULTS } else { 0 };
        Self { mxcsr: self.mxcsr & Self::STATUS_FLAGS | Self::EXCEPTIONS_MASKED | flush }
    }

    fn install(self) {
        // SAFETY: the value comes from `current` or `for_work`, so no reserved bit is set.
        unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &raw const self.mxcsr, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
#[derive(Clone, Copy, Debug, PartialEq)]
struct State {
    fpcr: u64,
    fpsr: u64,
}

#[cfg(target_arch = "aarch64")]
impl State {
    const FLUSH_TO_ZERO: u64 = 1 << 24;

    fn current() -> Self {
        let (fpcr, fpsr);
        // SAFETY: reads two registers that user code may read.
        unsafe {
            std::arch::asm!("mrs {}, fpcr", "mrs {}, fpsr", out(reg) fpcr, out(reg) fpsr, options(nostack));
        }
        Self { fpcr, fpsr }
    }

    /// FZ16, AHP and DN stay clear, so f16 keeps its subnormals and infinities and NaN its payload.
    fn for_work(self, flush: bool) -> Self {
        Self { fpcr: if flush { Self::FLUSH_TO_ZERO } else { 0 }, ..self }
    }

    fn install(self) {
        // SAFETY: the values come from `current` or `for_work`, so no reserved bit is set.
        unsafe {
            std::arch::asm!("msr fpcr, {}", "msr fpsr, {}", in(reg) self.fpcr, in(reg) self.fpsr, options(nostack));
        }
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
#[derive(Clone, Copy)]
struct State;

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
impl State {
    fn current() -> Self {
        Self
    }

    fn for_work(self, _flush: bool) -> Self {
        self
    }

    fn install(self) {}
}

#[cfg(all(test, any(target_arch = "x86_64", target_arch = "aarch64")))]
mod tests {
    use std::panic::{catch_unwind, resume_unwind};

    use super::*;

    /// Rounds toward zero, flushes, and has no status flag raised.
    #[cfg(target_arch = "x86_64")]
    const UNUSUAL: State = State { mxcsr: 0xffc0 };
    #[cfg(target_arch = "aarch64")]
    const UNUSUAL: State = State { fpcr: 0x7c0_0000, fpsr: 0 };

    fn product_bits(a: f32, b: f32) -> u32 {
        black_box(black_box(a) * black_box(b)).to_bits()
    }

    #[test]
    fn work_sees_the_requested_state_whatever_the_callers() {
        let usual = State::current();
        for (caller, flush) in [(usual, true), (usual, false), (UNUSUAL, true), (UNUSUAL, false)] {
            let mut seen = [0; 3];
            caller.install();
            let before = State::current();
            with_float_state(flush, &mut || {
                let rounds_up = product_bits(f32::from_bits(0x3f80_0001), 1.75);
                seen = [product_bits(1e-20, 1e-20), product_bits(1e-40, 1e20), rounds_up];
            });
            let after = State::current();
            usual.install();
            assert_eq!(after, before);
            assert_eq!((seen[0] == 0, seen[1] == 0, seen[2]), (flush, flush, 0x3fe0_0002));
        }
    }

    #[test]
    fn unwinding_restores_the_state() {
        let before = State::current();
        let outcome = catch_unwind(|| with_float_state(true, &mut || resume_unwind(Box::new(()))));
        assert!(outcome.is_err());
        assert_eq!(State::current(), before);
    }
}
