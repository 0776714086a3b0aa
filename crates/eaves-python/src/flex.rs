//! What FlexAttention adds to a call: a block mask, and traced functions with the tensors that they read.

use eaves::program::{Precision, Program, Source, Stray};
use eaves::{DType, Options};
use pyo3::exceptions::{PyIndexError, PyRuntimeError};
use pyo3::prelude::*;

use crate::Object;
use crate::array::Array;
use crate::error::to_python;

/// `eaves.torch._flex.lowering.Function`, whose fields these are.
#[derive(FromPyObject)]
struct Function<'py>(Vec<Source>, Vec<Source>, Vec<(Object<'py>, usize, String)>, (bool, bool));

/// The states and size of the blocks, `score_mod` and `mask_mod`.
#[derive(FromPyObject)]
pub struct Flex<'py>(Option<(Object<'py>, [usize; 2])>, Option<Function<'py>>, Option<Function<'py>>);

impl<'py> Flex<'py> {
    /// Lends `options` with these added, if there are any. `dtype` is q's.
    pub fn lend<T>(
        flex: Option<&Self>,
        options: Options<'_>,
        dtype: DType,
        call: impl FnOnce(Options<'_>) -> PyResult<T>,
    ) -> PyResult<T> {
        let Self(blocks, score_mod, mask_mod) = flex.unwrap_or(&Self(None, None, None));
        let states = blocks.as_ref().map(|(states, _)| Array::input("block_mask", states)).transpose()?;
        let states = states.as_ref().map(Array::view).transpose()?;
        let (score_tables, mask_tables) = (borrow(score_mod)?, borrow(mask_mod)?);
        let (score, mask) = (bind(score_mod, &score_tables)?, bind(mask_mod, &mask_tables)?);

        let mut options = options;
        if let (Some(states), Some((_, size))) = (&states, blocks) {
            options = options.block_mask(states, *size);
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
    let tables = function.iter().flat_map(|Function(_, _, tables, _)| tables);
    tables.map(|(table, ..)| Array::input("a captured tensor", table)).collect()
}

fn bind<'a>(function: &Option<Function<'_>>, arrays: &'a [Array<'_>]) -> PyResult<Option<Program<'a>>> {
    let Some(Function(code, derivative, tables, (double, keeps_denormals))) = function else {
        return Ok(None);
    };
    let precision = Precision { double: *double, keeps_denormals: *keeps_denormals };
    let views = arrays.iter().zip(tables).map(|(array, (_, first, _))| Ok((array.view()?, *first)));
    Program::new([code, derivative], &views.collect::<PyResult<Vec<_>>>()?, precision)
        .map(Some)
        .map_err(to_python)
}

fn check(name: &str, function: &Option<Function<'_>>, program: Option<Program<'_>>) -> PyResult<()> {
    let (Some(Function(_, _, tables, _)), Some(program)) = (function, program) else { return Ok(()) };
    let Some(Stray { table, place: [b, h, q, kv] }) = program.outcome().map_err(to_python)? else {
        return Ok(());
    };
    let place = format!("at b={b}, h={h}, q_idx={q}, kv_idx={kv}");
    Err(match table.map(|table| &tables[table].2) {
        Some(shape) => {
            PyIndexError::new_err(format!("{name} indexes a tensor of shape {shape} out of range, {place}"))
        }
        None => PyRuntimeError::new_err(format!("{name} divides an integer by zero, {place}")),
    })
}
