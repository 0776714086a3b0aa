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

    /// The products for keys and values of these types: the narrowest whose rounding vanishes beside the
    /// cache's own. int16's does not beside f16, nor int8's beside q8_0; docs/llama-cpp.md has the figures.
    pub fn compute(&self, stored: [DType; 2]) -> Compute {
        self.compute.unwrap_or(match stored {
            [DType::F32 | DType::F16, DType::F32 | DType::F16] => Compute::Auto,
            [keys, _] if DType::BLOCKS.contains(&keys) && keys != DType::Q8_0 => Compute::Int8,
            _ => Compute::Int16,
        })
    }
}

fn variable<T: FromStr>(name: &str, choices: &str) -> Result<Option<T>, String> {
    let value = std::env::var_os(name).unwrap_or_default();
    let text = value.to_string_lossy().trim().to_lowercase();
    let parse = || text.parse().map_err(|_| format!("{name} is {value:?}, but must be {choices}"));
    (!text.is_empty()).then(parse).transpose()
}

#[test]
fn coarser_caches_take_narrower_products_unless_the_user_chose() {
    let default = Settings { compute: None, min_keys: 0, threads: 1 };
    for (stored, compute) in [
        ([DType::F16, DType::F32], Compute::Auto),
        ([DType::F16, DType::Q4_0], Compute::Int16),
        ([DType::Q8_0, DType::Q4_0], Compute::Int16),
        ([DType::BF16, DType::BF16], Compute::Int16),
        ([DType::Q5_1, DType::F16], Compute::Int8),
        ([DType::Q4_0, DType::Q4_0], Compute::Int8),
    ] {
        assert_eq!(default.compute(stored), compute, "{stored:?}");
        assert_eq!(Settings { compute: Some(Compute::F32), ..default }.compute(stored), Compute::F32);
    }
}
