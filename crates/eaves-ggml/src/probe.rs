//! A new llama.cpp context first splits trial graphs, of one token for each sequence, which it never computes.
//! With `-fa auto`, it turns flash attention off if theirs lands on any device but the layer's own. So the plug-in
//! leaves a context's first graphs to the CPU, until one has another number of tokens or is about to run.

use std::cell::Cell;

use crate::operation::Operation;

#[derive(Clone, Copy)]
enum Stage {
    New,
    Trials { tokens: usize },
    Running,
}

thread_local! {
    /// ggml does not say which back end a question is for, but one thread sets up a whole context.
    static STAGE: Cell<Stage> = const { Cell::new(Stage::Running) };
}

pub fn begin() {
    STAGE.set(Stage::New);
}

pub fn end() {
    STAGE.set(Stage::Running);
}

pub fn is_trial(operation: &Operation<'_>) -> bool {
    // llama.cpp's names, with and without a cache. Another program may well compute its first graph.
    let is_llama = [&b"cache_"[..], b"Kcur"].iter().any(|name| operation.k.tensor.name.starts_with(name));
    let tokens = operation.items() * operation.queries();
    let is_trial = match STAGE.get() {
        Stage::New => is_llama,
        Stage::Trials { tokens: first } => tokens == first,
        Stage::Running => false,
    };
    STAGE.set(if is_trial { Stage::Trials { tokens } } else { Stage::Running });
    is_trial
}
