//! Key rows, by which the sequences in llama-server's one cache list their cells, as a table of one-token pages.

use std::ops::Range;

use eaves::{Result, View};

use super::Attention;
use super::run::Pages;

#[derive(Default)]
pub struct PageTable {
    /// `[B, S]`
    pages: Vec<i32>,
    /// The rows that each item lists, without the padding at its end.
    lengths: Vec<i64>,
}

impl PageTable {
    /// Reads the node's key rows. Those of a lone sequence are mostly one run, and are then replaced by it.
    ///
    /// # Safety
    /// ggml must be computing this node.
    pub unsafe fn read(&mut self, attention: &mut Attention) {
        let Some(key_rows) = attention.key_rows else { return };
        self.pages.clear();
        self.lengths.clear();
        for item in 0..attention.items() {
            // SAFETY: the caller's promise.
            let rows = unsafe { key_rows.row::<i32>([0, 0, item]) };
            let used = &rows[..rows.iter().rposition(|&row| row >= 0).map_or(0, |last| last + 1)];
            if let Some(run) =
                as_run(used).filter(|run| attention.items() == 1 && run.end <= attention.k.shape[2])
            {
                attention.key_rows = None;
                attention.mask = attention.mask.map(|mask| mask.slice(3, 0..run.len()));
                [attention.k, attention.v] =
                    [attention.k, attention.v].map(|array| array.slice(2, run.clone()));
                return;
            }
            self.lengths.push(used.len() as i64);
            self.pages.extend(rows.iter().map(|&row| row.max(0)));
        }
    }

    pub fn of(&self, items: &Range<usize>) -> Result<Pages<'_>> {
        let keys = self.pages.len() / self.lengths.len();
        let table = View::new(&self.pages[items.start * keys..items.end * keys], &[items.len(), keys])?;
        Ok(Pages { table, lengths: &self.lengths[items.clone()] })
    }
}

fn as_run(rows: &[i32]) -> Option<Range<usize>> {
    let first = usize::try_from(*rows.first()?).ok()?;
    // Without an early exit, the loop is vectorised.
    let is_run = rows.iter().zip(&rows[1..]).fold(true, |all, (&a, &b)| all & (b == a.wrapping_add(1)));
    is_run.then(|| first..first + rows.len())
}
