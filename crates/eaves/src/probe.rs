//! The parts of a roofline: timers for a call's loops, and loads that show the machine's ceilings, for a
//! caller to time. The loads honour the options' back end, threads and executor.

use std::sync::{Mutex, PoisonError};

use crate::error::{ensure, error};
use crate::exec::Team;
pub use crate::profile::{LoopTotal, Profile};
use crate::tensor::{Layout, Rows, Tensor};
use crate::{Compute, Options, Result, View, default_backend};

/// Runs `rounds` rounds of independent multiply-adds on each thread, in the options' compute type, and
/// returns how many operations that was: two for each product.
pub fn multiply_burst(rounds: u64, options: &Options<'_>) -> Result<f64> {
    let backend = options.backend.map_or_else(default_backend, Ok)?;
    let (tables, compute) = (backend.tables()?, options.compute);
    let paired = match compute {
        Compute::BF16 => Some(tables.bf16),
        Compute::Int16 => Some(tables.int16),
        _ => None,
    };
    let (products, per_lane) = match paired {
        None => (&tables.routines.floats, 2.0),
        Some(Some(paired)) => (&paired.products, 4.0),
        Some(None) => {
            return Err(error!(Unsupported, "the {backend} back end has no {compute} products on this CPU"));
        }
    };
    on_each_thread(options, &|| products.burst(rounds) * per_lane)
}

/// [`multiply_burst`] on single f32 numbers.
pub fn scalar_burst(rounds: u64, options: &Options<'_>) -> Result<f64> {
    let routines = options.backend.map_or_else(default_backend, Ok)?.tables()?.routines;
    on_each_thread(options, &|| routines.scalar_burst(rounds) * 2.0)
}

fn on_each_thread(options: &Options<'_>, load: &(dyn Fn() -> f64 + Sync)) -> Result<f64> {
    let (team, total) = (Team::new(options)?, Mutex::new(0.0));
    team.for_each(team.threads, &|_, _| {
        let operations = load();
        *total.lock().unwrap_or_else(PoisonError::into_inner) += operations;
        Ok(())
    })?;
    Ok(total.into_inner().unwrap_or_else(PoisonError::into_inner))
}

/// Splits two dense arrays of the same size evenly among the threads, each of which reads its share `passes`
/// times. A share's last bytes, up to 256, are left out.
pub fn read(a: &View<'_>, b: &View<'_>, passes: u64, options: &Options<'_>) -> Result<()> {
    let routines = options.backend.map_or_else(default_backend, Ok)?.tables()?.routines;
    let (a, b) = (a.flattened().ok_or_else(not_dense)?, b.flattened().ok_or_else(not_dense)?);
    ensure!(
        a.bytes().len() == b.bytes().len(),
        Value,
        "the arrays have {} and {} bytes, but must match",
        a.bytes().len(),
        b.bytes().len()
    );
    let whole = |view| {
        Tensor::new(view, &[], [1, 1, View::shape(view)[0]], Layout::Batched, true).ok_or_else(not_dense)
    };
    let (arrays, team) = ([whole(&a)?, whole(&b)?], Team::new(options)?);
    team.for_each(team.threads, &|part, _| {
        let mut lists = [Rows::new(), Rows::new()];
        for (list, array) in lists.iter_mut().zip(&arrays) {
            let share = array.width() / team.threads / 64 * 64;
            let end = if part + 1 == team.threads { array.width() } else { (part + 1) * share };
            list.run(&array.item(0).slice_columns(part * share..end), 0, 0..1);
        }
        std::hint::black_box(routines.read_through(&lists[0], &lists[1], passes));
        Ok(())
    })
}

fn not_dense() -> crate::Error {
    error!(Value, "the arrays to read must be dense and row-major")
}
