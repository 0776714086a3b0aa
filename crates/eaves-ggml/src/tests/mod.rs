//! Tests that need no ggml, and one of its headers. tests/test_ggml_hosts.py has a mock, and `tools/test-llama` real programs.

mod attention;
mod case;
mod graphs;
mod headers;
mod linear;
mod refusals;
