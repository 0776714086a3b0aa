//! Cutting groups of heads into tasks: by whole groups, else by rows, else by keys.

use std::ops::Range;

use super::cost::{Budget, Fair};
use super::groups::{FEW_CHUNKS, KvGroup};
use super::method::Method;
use super::schedule::{Branch, Schedule, Task};
use crate::base::{Result, push};
use crate::mask::{ItemMask, Queries};
use crate::micro::MAX_STRIP;

/// Bounds on the groups that one task takes one after another, and on their multiply-adds: enough that the first, which nothing prefetched,
/// hardly matters.
pub(super) const MOST_REPEATS: usize = 256;
const REPEATS_WORK: f64 = (1 << 25) as f64;

/// Adds each group's tasks to a schedule.
pub(super) struct Cutter<'s> {
    pub schedule: &'s mut Schedule,
    pub budget: Budget,
    pub lanes: usize,
}

impl Cutter<'_> {
    /// Adds the tasks of these items and groups of heads, or of the first of this many equal parts of them.
    pub fn cut_all(
        &mut self,
        kv_group: &KvGroup<'_>,
        items: Range<usize>,
        groups: Range<usize>,
        parts: usize,
    ) -> Result<()> {
        let (per_item, &KvGroup { group, rows, kv_heads, .. }) = (groups.len() / kv_group.kv_heads, kv_group);
        let (mut done, all) = (0, items.len() * per_item / parts);
        while done < all {
            let first_head = (groups.start + done % per_item * kv_heads) * group;
            let whole = Task {
                item: items.start + done / per_item,
                queries: Queries { first_head, group, rows: 0..rows, kv_heads },
                keys: kv_group.keys.clone(),
                method: kv_group.method,
                branch: None,
                repeats: 1,
                work: kv_group.work,
            };
            done += self.cut(kv_group, whole, all - done)?;
        }
        Ok(())
    }

    #[inline]
    fn add(&mut self, task: Task) -> Result<()> {
        let work = task.work;
        self.end_runs_before(work);
        push(&mut self.schedule.tasks, task)?;
        self.budget.spend(work);
        self.end_runs_before(0.0);
        Ok(())
    }

    fn end_runs_before(&mut self, work: f64) {
        while self.budget.moves_on_before(work) {
            self.schedule.runs.push(self.schedule.tasks.len());
        }
    }

    /// Adds the tasks of one or more of the `alike` groups that start with `whole`, and returns how many.
    #[inline]
    fn cut(&mut self, kv_group: &KvGroup<'_>, whole: Task, alike: usize) -> Result<usize> {
        let (cost, fair) = (self.budget.full_cost(&whole.queries, kv_group.keys.len()), self.budget.most());
        if cost <= self.budget.limit && kv_group.rows <= kv_group.largest && kv_group.work <= fair {
            let repeats =
                ((fair / kv_group.work).min(REPEATS_WORK / cost) as usize).clamp(1, alike.min(MOST_REPEATS));
            self.add(Task { repeats, work: kv_group.work * repeats as f64, ..whole })?;
            return Ok(repeats);
        }
        // From the last rows to the first, which under a causal mask leaves the light ones for the end.
        let mut end = kv_group.rows;
        while end > 0 {
            end = self.cut_block(kv_group, &whole, end)?;
        }
        Ok(1)
    }

    /// Adds the tasks of one block of the rows before `end`, and returns where it starts.
    #[inline(never)]
    fn cut_block(&mut self, kv_group: &KvGroup<'_>, whole: &Task, end: usize) -> Result<usize> {
        let (&KvGroup { mask, costs, largest, .. }, Method { strip, chunk, .. }) =
            (kv_group, kv_group.method);
        let (lanes, last) = (self.lanes, |rows: usize| costs.of(end.saturating_sub(rows)..end));
        let block = |start: usize| {
            let queries = Queries { rows: start..end, ..whole.queries };
            Task {
                keys: mask.band.reach(queries.indices()),
                work: costs.of(start..end),
                queries,
                ..whole.clone()
            }
        };
        // Decode's bits depend on where its strips start.
        if kv_group.method.decodes() {
            let task = if kv_group.rows <= strip { whole.clone() } else { block((end - 1) / strip * strip) };
            return self.split_block(kv_group, task);
        }
        let spanned = (kv_group.keys.len() / chunk).max(1);
        self.end_runs_before(last(lanes) / spanned as f64);
        let fair = self.budget.fair(last(kv_group.least));

        // Few rows do not repay fetching their keys, so there the keys are split before the rows are.
        let many_rows = last(MAX_STRIP.max(kv_group.least).min(largest));
        if kv_group.keys.len() > chunk && (many_rows >= fair.work || fair.ends_share) {
            let last_strip = Queries { rows: end.saturating_sub(strip)..end, ..whole.queries };
            let chunks = mask.estimate(&last_strip) as f64 / chunk as f64;
            if chunks > FEW_CHUNKS as f64 || chunks > 1.5 && last(kv_group.least) > self.budget.share {
                let fair = self.budget.fair(many_rows / chunks);
                let rows = costs.rows_within(end, fair.work.min(self.budget.limit) * chunks, largest);
                let start = match fair.ends_share {
                    true => self.start_of(kv_group, end, fair, [rows, largest]),
                    false => even_start(end, (rows + strip / 2).clamp(strip, largest), strip, lanes),
                };
                return self.split_block(kv_group, block(start));
            }
        }

        // An estimate will do for balance, but the wait for an interrupt needs a bound.
        let visible = |task: &Task| match self.budget.full_cost(&task.queries, task.keys.len()) {
            cost if cost <= self.budget.limit => task.keys.len(),
            _ => mask.count(&task.queries),
        };
        let fitting =
            |most| block(self.start_of(kv_group, end, fair, [costs.rows_within(end, fair.work, most), most]));
        let mut task = fitting(largest);
        if self.budget.full_cost(&task.queries, task.keys.len()) > self.budget.limit {
            let prompt_rows = (self.budget.limit / self.budget.pair / visible(&task).max(1) as f64) as usize;
            task = fitting(prompt_rows.clamp(strip, largest));
            if self.budget.full_cost(&task.queries, visible(&task)) > 2.0 * self.budget.limit {
                return self.split_block(kv_group, task);
            }
        }
        let start = task.queries.rows.start;
        self.add(task).map(|()| start)
    }

    /// Where a block of about so many rows starts. Whole strips multiply fastest, but a thread's last block is cut to fit.
    fn start_of(&self, kv_group: &KvGroup<'_>, end: usize, fair: Fair, [rows, most]: [usize; 2]) -> usize {
        let (strip, lanes) = (kv_group.method.strip, self.lanes);
        if rows >= most.min(end) {
            return even_start(end, most, strip, lanes);
        }
        let step = if fair.ends_share { lanes } else { strip };
        let start = end.next_multiple_of(lanes).saturating_sub(((rows + step / 2) / step).max(1) * step);
        if start <= lanes && !fair.ends_share { 0 } else { start }
    }

    /// Adds a block as subtrees of its chunks, each of a fair cost, and returns where its rows start.
    fn split_block(&mut self, kv_group: &KvGroup<'_>, mut block: Task) -> Result<usize> {
        let (keys, visible) = (block.keys.clone(), kv_group.mask.count(&block.queries));
        let work_per_key = block.work / visible.max(1) as f64;
        self.split((kv_group.mask, work_per_key), &mut block, (keys, visible), None)?;
        Ok(block.queries.rows.start)
    }

    /// Adds the tasks of these keys of a block, of which so many are visible. `task` is a pattern for them.
    fn split(
        &mut self,
        (mask, work_per_key): (&ItemMask<'_>, f64),
        task: &mut Task,
        (keys, visible): (Range<usize>, usize),
        branch: Option<Branch>,
    ) -> Result<()> {
        (task.keys, task.work, task.branch) = (keys.clone(), visible as f64 * work_per_key, branch);
        let [first, last] = task.chunks();
        let fits = task.work <= self.budget.most()
            && self.budget.full_cost(&task.queries, visible) <= self.budget.split_limit;
        if first == last || fits {
            return self.add(task.clone());
        }
        let height = (first ^ last).ilog2();
        let middle = (last >> height << height) * task.method.chunk;
        let halves = [keys.start..middle, middle..keys.end]
            .map(|keys| (keys.clone(), mask.count_among(&task.queries, keys)));
        let branches = if halves.iter().all(|(_, visible)| *visible > 0) {
            let join = self.schedule.joins.len();
            push(&mut self.schedule.joins, branch)?;
            [true, false].map(|is_first| Some(Some(Branch { join, is_first })))
        } else {
            // A hidden half gets no task, unless both are: rows that see nothing must still be written.
            if halves[1].1 == 0 { [Some(branch), None] } else { [None, Some(branch)] }
        };
        for (half, branch) in halves.into_iter().zip(branches) {
            branch.map_or(Ok(()), |branch| self.split((mask, work_per_key), task, half, branch))?;
        }
        Ok(())
    }
}

/// Where the last of several even blocks of about `most` rows starts: at a multiple of `step`. Up to `spare`
/// rows beyond a multiple get no block of their own.
fn even_start(end: usize, most: usize, step: usize, spare: usize) -> usize {
    let steps = end.saturating_sub(spare.min(step / 2)).div_ceil(step).max(1);
    let blocks = steps.div_ceil(most / step);
    (steps - steps.div_ceil(blocks)) * step
}
