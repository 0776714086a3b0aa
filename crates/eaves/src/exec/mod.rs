//! Running tasks on threads. Nothing here knows of attention.

mod float_state;
mod pool;
mod room;
mod scratch;
mod team;
mod trace;

pub(crate) use float_state::with_float_state;
pub(crate) use room::Room;
pub(crate) use scratch::{Scratch, workspace};
pub use team::default_threads;
pub(crate) use team::{Team, Threading, threads_worth_waking};
pub use trace::{Region, Trace};

/// Runs the task with this index.
type TaskBody<'t> = dyn Fn(usize, &mut Scratch) -> crate::base::Result<()> + Sync + 't;

/// A host's thread pool. eaves's tasks never wait for each other, so any schedule works.
pub trait Executor: Sync {
    /// How many workers can run at once.
    fn threads(&self) -> usize;

    /// Calls `work(i)` for each `i` in `0..workers`, on any threads, at once or one after another, and
    /// returns when all have ended. `work` never unwinds.
    fn run(&self, workers: usize, work: &(dyn Fn(usize) + Sync));
}
