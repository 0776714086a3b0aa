//! The environment variables, which are read once.

use std::str::FromStr;

use eaves::{Compute, DType};

#[derive(Clone, Copy)]
pub struct Settings {
    /// The user's choice of products.
    pub compute: Option<Compute>,
    /// One query over fewer keys stays with ggml.
    pub min_keys: usize,
    /// The most threads that may work on a node.
    pub threads: usize,
}

impl Settings {
    pub fn read() -> Result<Self, String> {
        Ok(Self {
            compute: variable("EAVES_GGML_COMPUTE", "auto, f32, bf16, f16, int16, int8, bf16x2 or bf16x3")?,
            min_keys: variable("EAVES_GGML_MIN_KEYS", "a whole number")?.unwrap_or(0),
            threads: eaves::default_threads().map_err(|error| error.to_string())?,
        })
    }

    /// The products for keys and values of these types. int16's rounding vanishes beside that of a coarse
    /// type, but beside f16's it takes the error past stock's; docs/llama-cpp.md has the figures.
    pub fn compute(&self, stored: [DType; 2]) -> Compute {
        let is_coarse = stored.iter().any(|dtype| !matches!(dtype, DType::F32 | DType::F16));
        self.compute.unwrap_or(if is_coarse { Compute::Int16 } else { Compute::Auto })
    }
}

fn variable<T: FromStr>(name: &str, choices: &str) -> Result<Option<T>, String> {
    let value = std::env::var_os(name).unwrap_or_default();
    let text = value.to_string_lossy().trim().to_lowercase();
    let parse = || text.parse().map_err(|_| format!("{name} is {value:?}, but must be {choices}"));
    (!text.is_empty()).then(parse).transpose()
}
