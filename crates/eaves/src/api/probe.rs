//! The parts of a roofline: timers for a call's loops, and loads that show the machine's ceilings, for a
//! caller to time, as it may the microkernels. The ceilings' loads honour the options' back end, threads and executor.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::Options;
use crate::base::{Error, Result, Rows, Tensor, View, ensure, error};
pub use crate::exec::{Trace, TracedRegion};
use crate::isa::{Choice, Product};
pub use crate::isa::{Load, microkernels};
pub use crate::kernel::{LoopTotal, Profile};

const PARTS: u64 = 64;

/// Runs `rounds` rounds of independent multiply-adds for each thread, in the options' compute type, and
/// returns how many operations that was: two for each product. Where numbers are split, the products of their parts count as one.
pub fn multiply_burst(rounds: u64, options: &Options<'_>) -> Result<f64> {
    let (Choice { backend, kernel }, compute) = (options.choice()?, options.variant.compute);
    let (isa, product) = (backend.isa()?, Product::named_by(compute));
    let kernel = isa.geometry.forcing(kernel).kernel_for(product);
    let kernel = kernel
        .ok_or_else(|| error!(Unsupported, "the {backend} back end has no {compute} products on this CPU"))?;
    let terms = product.parts() * (product.parts() + 1) / 2;
    on_each_thread(options, rounds, &|rounds| {
        isa.microkernels(kernel).burst(rounds) * (2 * product.per_lane()) as f64 / terms as f64
    })
}

/// [`multiply_burst`] on single f32 numbers.
pub fn scalar_burst(rounds: u64, options: &Options<'_>) -> Result<f64> {
    let routines = options.chosen_backend()?.isa()?.routines;
    on_each_thread(options, rounds, &|rounds| routines.scalar_burst(rounds) * 2.0)
}

/// Hands the rounds out in parts, so that where cores differ the faster ones take more, as they do in a call.
fn on_each_thread(options: &Options<'_>, rounds: u64, load: &(dyn Fn(u64) -> f64 + Sync)) -> Result<f64> {
    let (team, total) = (options.team()?, Mutex::new(0.0));
    team.for_each(team.threads * PARTS as usize, &|index, _| {
        let operations = load(rounds / PARTS + u64::from(index as u64 % PARTS < rounds % PARTS));
        *total.lock().unwrap_or_else(PoisonError::into_inner) += operations;
        Ok(())
    })?;
    Ok(total.into_inner().unwrap_or_else(PoisonError::into_inner))
}

/// Splits two dense arrays of the same size evenly among the threads, each of which reads its share `passes`
/// times. A share's last bytes, up to 256, are left out.
pub fn read(a: &View<'_>, b: &View<'_>, passes: u64, options: &Options<'_>) -> Result<()> {
    let routines = options.chosen_backend()?.isa()?.routines;
    let (a, b) = (a.flattened().ok_or_else(not_dense)?, b.flattened().ok_or_else(not_dense)?);
    ensure!(
        a.bytes().len() == b.bytes().len(),
        Value,
        "the arrays have {} and {} bytes, but must match",
        a.bytes().len(),
        b.bytes().len()
    );
    let (arrays, team) = ([&a, &b].map(Tensor::whole), options.team()?);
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

/// What it costs to share work between two threads, in seconds.
#[derive(Clone, Copy, Debug)]
pub struct SharingCosts {
    /// From the fork until the calling thread starts its first task, and until the other does.
    pub fork: f64,
    /// See [`fork`](Self::fork).
    pub wake: f64,
    /// From the end of the last task to the return.
    pub join: f64,
    /// For a thread to get a cache line that the other has written, as a steal must.
    pub steal: f64,
    /// For a thread to take a task that no other wants.
    pub task: f64,
}

/// Measures them once, after the threads have had nothing to do for `idle`.
pub fn sharing_costs(idle: Duration, options: &Options<'_>) -> Result<SharingCosts> {
    const TURNS: usize = 200;
    const PATIENCE: Duration = Duration::from_secs(1);
    let (team, turn, times) = (options.team()?, AtomicUsize::new(0), [const { Mutex::new([0.0; 3]) }; 2]);
    let start = Instant::now();
    team.at_most(1).for_each(TURNS, &|_, _| Ok(()))?;
    let task = start.elapsed().as_secs_f64() / TURNS as f64;
    team.for_each(2, &|_, _| Ok(()))?;
    let start = Instant::now();
    while start.elapsed() < idle {}

    let start = Instant::now();
    let now = || start.elapsed().as_secs_f64();
    team.for_each(2, &|index, _| {
        let (entered, mut met) = (now(), 0.0);
        for own in (index..TURNS).step_by(2) {
            while !(0..1000).any(|_| turn.load(Relaxed) == own) {
                ensure!(
                    start.elapsed() < PATIENCE,
                    Value,
                    "measuring this needs two threads that run at once"
                );
            }
            met = if own == 2 + index { now() } else { met };
            turn.store(own + 1, Relaxed);
        }
        *times[index].lock().unwrap_or_else(PoisonError::into_inner) = [entered, met, now()];
        Ok(())
    })?;
    let returned = now();
    let [[first, met, _], [second, _, ended]] =
        times.map(|own| own.into_inner().unwrap_or_else(PoisonError::into_inner));
    let steal = (ended - met) / (TURNS - 3) as f64;
    Ok(SharingCosts { fork: first.min(second), wake: first.max(second), join: returned - ended, steal, task })
}

fn not_dense() -> Error {
    error!(Value, "the arrays to read must be dense and row-major")
}
