//! Tests that need no ggml, and one of its headers. `tools/test-llama` tries real programs.

mod case;
mod headers;
mod refusals;
mod results;
