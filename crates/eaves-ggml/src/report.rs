//! Telling the user what the plug-in does, or why it does nothing.
//!
//! Lines go straight to standard error, because llama-bench and others silence ggml's log.

use std::ffi::{CStr, CString};
use std::io::Write;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

/// By this many graphs a model has run, so a server's user need not wait for its exit to learn of a mistake.
const PATIENCE: u64 = 8;
/// Reasons name shapes, so a program could have any number of them.
const MOST_LINES: usize = 16;

static SAID: Mutex<Vec<&'static CStr>> = Mutex::new(Vec::new());
/// Set by a program that reads the lines with [`said`], and has a report of its own.
pub static IS_QUIET: AtomicBool = AtomicBool::new(false);

/// Prints a line, unless it has been printed before.
pub fn say(message: &str) {
    let mut said = SAID.lock().unwrap_or_else(PoisonError::into_inner);
    let line = CString::new(message.replace('\0', " ")).unwrap_or_default();
    if said.len() < MOST_LINES && !said.contains(&line.as_c_str()) {
        said.push(Box::leak(line.into_boxed_c_str()));
        inform(message);
    }
}

pub fn said(index: usize) -> Option<&'static CStr> {
    SAID.lock().unwrap_or_else(PoisonError::into_inner).get(index).copied()
}

fn inform(message: &str) {
    if !IS_QUIET.load(Relaxed) {
        print(message);
    }
}

pub fn print(message: &str) {
    // A closed standard error must not stop the host.
    let _ = std::io::stderr().write_all(format!("eaves: {message}\n").as_bytes());
}

/// Operations that were served.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub attention: u64,
    pub linear: u64,
    pub time: Duration,
}

/// What became of the attention in this process.
#[derive(Default)]
pub struct Tally {
    /// The ggml and the instruction set.
    setting: String,
    pub has_backend: AtomicBool,
    pub too_short: AtomicBool,
    declined: AtomicBool,
    is_serving: AtomicBool,
    graphs: AtomicU64,
    served: Mutex<Counts>,
}

impl Tally {
    pub fn new(setting: String) -> Self {
        Self { setting, ..Self::default() }
    }

    pub fn decline(&self, why: &str) {
        self.declined.store(true, Relaxed);
        say(&format!("some attention stays with ggml, because {why}"));
    }

    pub fn begin_graph(&self, has_work: bool) {
        if self.is_serving.load(Relaxed) {
            return;
        }
        if has_work && !self.is_serving.swap(true, Relaxed) {
            inform(&format!("serving attention on ggml's threads ({})", self.setting));
        } else if self.graphs.fetch_add(1, Relaxed) + 1 == PATIENCE && !self.too_short.load(Relaxed) {
            self.explain_idleness();
        }
    }

    pub fn add(&self, Counts { attention, linear, time }: Counts) {
        let mut served = self.served.lock().unwrap_or_else(PoisonError::into_inner);
        *served = Counts {
            attention: served.attention + attention,
            linear: served.linear + linear,
            time: served.time + time,
        };
    }

    pub fn served(&self) -> Counts {
        *self.served.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn summarise(&self) {
        if !self.is_serving.load(Relaxed) {
            return self.explain_idleness();
        }
        let Counts { attention, linear, .. } = self.served();
        let linear = if linear > 0 { format!(" and {linear} of linear attention") } else { String::new() };
        inform(&format!("served {attention} attention operations{linear} ({})", self.setting));
    }

    fn explain_idleness(&self) {
        let cause = if !self.has_backend.load(Relaxed) {
            "the program asked the CPU's device for no back end"
        } else if self.declined.load(Relaxed) {
            "it declined this attention, for the reason above"
        } else if self.too_short.load(Relaxed) {
            "single tokens over a short context stay with ggml (EAVES_GGML_MIN_KEYS)"
        } else {
            "flash attention is off, or the model runs on a GPU: pass -fa on (to llama-cpp-python, flash_attn=True)"
        };
        say(&format!("the plug-in got no work, because {cause}"));
    }
}
