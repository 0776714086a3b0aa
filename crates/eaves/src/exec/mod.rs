//! Running tasks on threads. Nothing here knows of attention.

mod float_state;
mod interrupt;
mod pool;
mod queue;
mod region;
mod room;
mod scratch;
#[cfg_attr(all(test, loom), path = "loom_sync.rs")]
mod sync;
mod team;
mod trace;

pub(crate) use float_state::with_float_state;
pub(crate) use queue::{After, Tasks};
#[cfg(test)]
pub(crate) use queue::{Next, Queue};
pub(crate) use room::Room;
pub(crate) use scratch::{Scratch, workspace};
pub use team::default_threads;
pub(crate) use team::{Team, Threading, threads_worth_waking};
pub use trace::{Trace, TracedRegion};

/// Runs the task with this index.
type TaskBody<'t> = dyn Fn(usize, &mut Scratch) -> crate::base::Result<()> + Sync + 't;

/// A host's thread pool. No worker waits for one that has yet to start, so any schedule works.
///
/// ```
/// use eaves::{Executor, Options, View, ViewMut};
///
/// struct Scoped;
///
/// impl Executor for Scoped {
///     fn threads(&self) -> usize {
///         4
///     }
///
///     fn run(&self, workers: usize, work: &(dyn Fn(usize) + Sync)) {
///         std::thread::scope(|scope| (0..workers).for_each(|i| _ = scope.spawn(move || work(i))));
///     }
/// }
///
/// let (x, mut out, shape) = (vec![1.0_f32; 256 * 64], vec![0.0_f32; 256 * 64], [256, 64]);
/// let x = View::new(&x, &shape)?;
/// eaves::attention(&x, &x, &x, ViewMut::new(&mut out, &shape)?, &Options::new().executor(&Scoped))?;
/// assert!(out.iter().all(|number| (number - 1.0).abs() < 1e-5));
/// # Ok::<(), eaves::Error>(())
/// ```
pub trait Executor: Sync {
    /// How many workers can run at once.
    fn threads(&self) -> usize;

    /// Calls `work(i)` for each `i` in `0..workers`, on any threads, at once or one after another, and
    /// returns when all have ended. `work` never unwinds.
    ///
    /// The same `i` starts on the same data in each call, so it is best run on the same thread.
    fn run(&self, workers: usize, work: &(dyn Fn(usize) + Sync));
}
