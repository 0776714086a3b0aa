//! What FlexAttention adds to a call: a block mask, and traced functions with the tensors that they read.

use eaves::program::{Precision, Program, Source, Stray};
use eaves::{DType, Options};
use pyo3::exceptions::{PyIndexError, PyRuntimeError};
use pyo3::prelude::*;

use crate::Object;
use crate::array::Array;
use crate::error::to_python;

/// A traced `score_mod` or `mask_mod`.
struct Function<'py> {
    code: Vec<Source>,
    derivative: Vec<Source>,
    tables: Vec<Table<'py>>,
    precision: Precision,
}

/// A tensor that a function has captured.
struct Table<'py> {
    matrix: Object<'py>,
    /// Where its gradient starts among the parameters.
    first_parameter: usize,
    /// Its original shape, for messages.
    shape: String,
}

struct BlockMask<'py> {
    states: Object<'py>,
    block_size: [usize; 2],
}

pub struct Flex<'py> {
    block_mask: Option<BlockMask<'py>>,
    score_mod: Option<Function<'py>>,
    mask_mod: Option<Function<'py>>,
}

/// Reads a struct from a tuple. PyO3's derive would look the fields up with its `intern!`: see [`crate::once`].
macro_rules! from_tuple {
    ($name:ident, $pattern:pat => $value:expr) => {
        impl<'py> FromPyObject<'_, 'py> for $name<'py> {
            type Error = PyErr;

            fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
                object.extract().map(|$pattern| $value)
            }
        }
    };
}

from_tuple!(Function, (code, derivative, tables, double, keeps_denormals) =>
    Self { code, derivative, tables, precision: Precision { double, keeps_denormals } });
from_tuple!(Table, (matrix, first_parameter, shape) => Self { matrix, first_parameter, shape });
from_tuple!(BlockMask, (states, block_size) => Self { states, block_size });
from_tuple!(Flex, (block_mask, score_mod, mask_mod) => Self { block_mask, score_mod, mask_mod });

impl<'py> Flex<'py> {
    /// Lends `options` with these added, if there are any. `dtype` is q's.
    pub fn lend<T>(
        flex: Option<&Self>,
        options: Options<'_>,
        dtype: DType,
        call: impl FnOnce(Options<'_>) -> PyResult<T>,
    ) -> PyResult<T> {
        let Self { block_mask, score_mod, mask_mod } =
            flex.unwrap_or(&Self { block_mask: None, score_mod: None, mask_mod: None });
        let states = block_mask.as_ref().map(|mask| Array::input("block_mask", &mask.states)).transpose()?;
        let states = states.as_ref().map(Array::view).transpose()?;
        let (score_tables, mask_tables) = (borrow(score_mod)?, borrow(mask_mod)?);
        let (score, mask) = (bind(score_mod, &score_tables)?, bind(mask_mod, &mask_tables)?);

        let mut options = options;
        if let (Some(states), Some(mask)) = (&states, block_mask) {
            options = options.block_mask(states, mask.block_size);
        }
        options = match &score {
            Some(score) if dtype == DType::F64 => options.score_function_f64(score),
            Some(score) => options.score_function(score),
            None => options,
        };
        let result = call(mask.iter().fold(options, |options, mask| options.mask_function(mask)))?;
        check("mask_mod", mask_mod, mask)?;
        check("score_mod", score_mod, score)?;
        Ok(result)
    }
}

fn borrow<'py>(function: &Option<Function<'py>>) -> PyResult<Vec<Array<'py>>> {
    let tables = function.iter().flat_map(|function| &function.tables);
    tables.map(|table| Array::input("a captured tensor", &table.matrix)).collect()
}

fn bind<'a>(function: &Option<Function<'_>>, arrays: &'a [Array<'_>]) -> PyResult<Option<Program<'a>>> {
    let Some(Function { code, derivative, tables, precision }) = function else {
        return Ok(None);
    };
    let views = arrays.iter().zip(tables).map(|(array, table)| Ok((array.view()?, table.first_parameter)));
    Program::new([code, derivative], &views.collect::<PyResult<Vec<_>>>()?, *precision)
        .map(Some)
        .map_err(to_python)
}

fn check(name: &str, function: &Option<Function<'_>>, program: Option<Program<'_>>) -> PyResult<()> {
    let (Some(function), Some(program)) = (function, program) else { return Ok(()) };
    let Some(Stray { table, place: [b, h, q, kv] }) = program.outcome().map_err(to_python)? else {
        return Ok(());
    };
    let place = format!("at b={b}, h={h}, q_idx={q}, kv_idx={kv}");
    Err(match table.map(|table| &function.tables[table].shape) {
        Some(shape) => {
            PyIndexError::new_err(format!("{name} indexes a tensor of shape {shape} out of range, {place}"))
        }
        None => PyRuntimeError::new_err(format!("{name} divides an integer by zero, {place}")),
    })
}
