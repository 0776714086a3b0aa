//! Key rows, by which the sequences in llama-server's one cache list their cells, as a table of one-token pages.

use std::ops::Range;

use eaves::{Result, View};

use crate::operation::Operation;

#[derive(Default)]
pub struct PageTable {
    /// `[B, S]`
    pages: Vec<i32>,
    /// The rows that each item lists, without the padding at its end.
    lengths: Vec<i64>,
}

impl PageTable {
    /// Reads the operation's key rows. Those of a lone sequence are mostly one run, and are then replaced by it.
    ///
    /// # Safety
    /// ggml must be computing this node.
    pub unsafe fn read(&mut self, operation: &mut Operation<'_>) {
        let Some(key_rows) = operation.key_rows else { return };
        self.pages.clear();
        self.lengths.clear();
        for item in 0..operation.items() {
            // SAFETY: the caller's promise.
            let rows = unsafe { key_rows.row::<i32>([0, 0, item]) };
            let used = &rows[..rows.iter().rposition(|&row| row >= 0).map_or(0, |last| last + 1)];
            if let Some(run) =
                as_run(used).filter(|run| operation.items() == 1 && run.end <= operation.k.shape[2])
            {
                operation.key_rows = None;
                operation.mask = operation.mask.map(|mask| mask.slice(3, 0..run.len()));
                [operation.k, operation.v] =
                    [operation.k, operation.v].map(|array| array.slice(2, run.clone()));
                return;
            }
            self.lengths.push(used.len() as i64);
            self.pages.extend(rows.iter().map(|&row| row.max(0)));
        }
    }

    /// The table and the lengths of these items.
    pub fn of(&self, items: &Range<usize>) -> Result<(View<'_>, &[i64])> {
        let keys = self.pages.len() / self.lengths.len();
        let table = View::new(&self.pages[items.start * keys..items.end * keys], &[items.len(), keys])?;
        Ok((table, &self.lengths[items.clone()]))
    }
}

fn as_run(rows: &[i32]) -> Option<Range<usize>> {
    let first = usize::try_from(*rows.first()?).ok()?;
    // Without an early exit, the loop is vectorised.
    let is_run = rows.iter().zip(&rows[1..]).fold(true, |all, (&a, &b)| all & (b == a.wrapping_add(1)));
    is_run.then(|| first..first + rows.len())
}
