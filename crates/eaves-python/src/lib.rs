//! `eaves._native`: turns Python objects into the core's views and options, and runs the call.
//!
//! The core validates shapes, types and values. This crate checks only what the core cannot see:
//! that an object is an array, and that its memory is there. It imports nothing of the Python package, which
//! hands it what it needs through [`package::connect`].

mod array;
mod backward;
mod cache;
mod convert;
mod drop_in;
mod error;
mod flex;
mod forward;
mod host;
mod inspect;
mod linear;
mod numbers;
mod once;
mod package;
mod probe;
mod settings;
mod torch;

use pyo3::prelude::*;

type Object<'py> = Bound<'py, PyAny>;

// Borrowed arrays, torch's C interface and the cache's lock all rely on the GIL.
#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::backward::{backward, flex_backward};
    #[pymodule_export]
    use crate::cache::Cache;
    #[pymodule_export]
    use crate::convert::{byte_shape, convert};
    #[pymodule_export]
    use crate::drop_in::drop_in;
    #[pymodule_export]
    use crate::forward::{attention, flex_forward, forward, merge};
    #[pymodule_export]
    use crate::host::{rehearse_panic, seconds_spent};
    #[pymodule_export]
    use crate::inspect::{
        backends, compute_types, default_threads, describe, explain, kernels, storage_types,
    };
    #[pymodule_export]
    use crate::linear::{causal_conv1d, gated_delta_rule};
    #[pymodule_export]
    use crate::package::connect;
    #[pymodule_export]
    use crate::probe::{multiply_burst, profile, read, scalar_burst, sharing_costs, trace};
    #[pymodule_export]
    use crate::torch::{is_intercepted, is_traced};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
