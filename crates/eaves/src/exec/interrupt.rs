//! Asking the caller whether a long call is to go on.

use std::time::{Duration, Instant};

use crate::base::{Result, ensure};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Returns true to stop the call. It is for the calling thread alone.
#[derive(Clone, Copy)]
pub(super) struct Interrupt<'a>(pub &'a (dyn Fn() -> bool + Sync));

impl Interrupt<'_> {
    pub fn next_due() -> Instant {
        Instant::now() + POLL_INTERVAL
    }

    pub fn poll(self) -> Result<()> {
        ensure!(!self.0(), Interrupted, "the call was interrupted");
        Ok(())
    }
}
