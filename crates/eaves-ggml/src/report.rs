//! Telling the user what the plug-in did, or why it did nothing.
//!
//! Lines go straight to standard error, because llama-bench and others silence ggml's log.

use std::io::Write;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

/// By this many graphs a model has run, so a server's user need not wait for its exit to learn of a mistake.
const PATIENCE: u64 = 4;
/// Reasons name shapes, so a program could have any number of them.
const MOST_LINES: usize = 16;

static SAID: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Prints a line, unless it has been printed before.
pub fn say(message: &str) {
    let mut said = SAID.lock().unwrap_or_else(PoisonError::into_inner);
    if said.len() < MOST_LINES && !said.iter().any(|line| line == message) {
        said.push(message.into());
        print(message);
    }
}

pub fn print(message: &str) {
    // A closed standard error must not stop the host.
    let _ = std::io::stderr().write_all(format!("eaves: {message}\n").as_bytes());
}

/// What became of the attention in this process.
#[derive(Default)]
pub struct Tally {
    pub has_backend: AtomicBool,
    pub accepted: AtomicBool,
    pub declined: AtomicBool,
    pub too_short: AtomicBool,
    pub served: AtomicU64,
    graphs: AtomicU64,
}

impl Tally {
    pub fn count_graph(&self) {
        let is_time = self.graphs.fetch_add(1, Relaxed) + 1 == PATIENCE;
        if is_time && self.served.load(Relaxed) == 0 && !self.too_short.load(Relaxed) {
            self.explain_idleness();
        }
    }

    pub fn summarise(&self, setting: &str) {
        match self.served.load(Relaxed) {
            0 => self.explain_idleness(),
            served => print(&format!("served {served} attention operations ({setting})")),
        }
    }

    fn explain_idleness(&self) {
        let cause = if !self.has_backend.load(Relaxed) {
            "the program ran no model on its device"
        } else if self.declined.load(Relaxed) {
            "it declined this attention, for the reason above"
        } else if self.too_short.load(Relaxed) {
            "single tokens over a short context stay with ggml (EAVES_GGML_MIN_KEYS)"
        } else if self.accepted.load(Relaxed) {
            "ggml sent it none of the attention that it accepted: pass -fa on, and keep the layers off any GPU"
        } else {
            "flash attention is off, or the model runs elsewhere: pass -fa on (to llama-bench, -fa 1)"
        };
        say(&format!("the plug-in got no work, because {cause}"));
    }
}
