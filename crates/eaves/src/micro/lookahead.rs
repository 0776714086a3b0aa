//! Prefetching that is spread over the arithmetic before it, so that memory and multipliers work at once.
//!
//! One core reads memory fastest in about four streams, each in order so that the CPU's own prefetcher
//! joins in, and a few lines at a time so that no prefetch waits for a free slot.

use std::marker::PhantomData;
use std::ptr::with_exposed_provenance_mut;

use crate::base::Rows;
use crate::simd::{Simd, opaque};

pub(super) const LINE: usize = 64;
const STREAMS: usize = 4;
const RATE_BITS: u32 = 16;

/// Rows that will be needed next. Loops report their progress, and the same share of the rows is prefetched.
pub(crate) struct Lookahead<'a> {
    /// The halves of both lists. Each is read in runs of `run_bytes`, which start at every `run_rows`th row.
    streams: [*const *const u8; STREAMS],
    /// The rows that each has at least.
    rows: usize,
    run_bytes: usize,
    run_rows: usize,
    next_row: usize,
    /// The end of each stream's current run, and the next line's offset from there.
    ends: [*const u8; STREAMS],
    offset: isize,
    /// Multiply-adds from one line of each stream to the next, and those left until the next is due.
    interval: isize,
    wait: isize,
    /// The bytes of each stream for a multiply-add, in fixed point.
    rate: usize,
    lists: PhantomData<&'a [*const u8]>,
}

impl<'a> Lookahead<'a> {
    #[inline]
    pub fn none() -> Self {
        Self {
            streams: [std::ptr::null(); STREAMS],
            rows: 0,
            run_bytes: 0,
            run_rows: 0,
            next_row: 0,
            ends: [std::ptr::null(); STREAMS],
            offset: 0,
            interval: 0,
            wait: isize::MAX,
            rate: 0,
            lists: PhantomData,
        }
    }

    #[inline]
    pub fn is_none(&self) -> bool {
        self.rows == 0
    }

    /// Reaches the end of the lists after `work` multiply-adds. It takes up to two.
    #[inline]
    pub fn new(lists: &'a [Rows<'_>], work: usize) -> Self {
        Self::for_heads(lists, 1, work)
    }

    /// [`new`](Self::new), where each row is followed by those of more heads: `heads` in all.
    pub fn for_heads(lists: &'a [Rows<'_>], heads: usize, work: usize) -> Self {
        let halves =
            |starts: &'a [*const u8]| (&starts[..starts.len().div_ceil(2)], &starts[starts.len() / 2..]);
        let ((a, c), (b, d)) = match lists {
            [] => return Self::none(),
            [only] => (halves(halves(only.starts()).0), halves(halves(only.starts()).1)),
            [first, second, ..] => (halves(first.starts()), halves(second.starts())),
        };
        let row_bytes = lists.iter().map(bytes_to_fetch).max().unwrap_or(0) * heads;
        if a.is_empty() || b.is_empty() || row_bytes == 0 {
            return Self::none();
        }
        let streams = [a, b, c, d];
        // Rows that adjoin are one run: all of a stream, or else a page, which is a power of two.
        let adjoin = |rows: usize| {
            streams
                .iter()
                .all(|starts| starts.get(rows - 1) == Some(&starts[0].wrapping_add((rows - 1) * row_bytes)))
        };
        let mut run_rows = a.len();
        while run_rows > 1 && !adjoin(run_rows) {
            run_rows = run_rows.next_power_of_two() / 2;
        }
        let runs = a.len().div_ceil(run_rows);
        let run_bytes = run_rows * row_bytes;
        let interval = (work / (runs * run_bytes.div_ceil(LINE))) as isize;
        let (rows, streams) = (a.len().min(b.len()), streams.map(<[_]>::as_ptr));
        let rate = (LINE << RATE_BITS) / interval.max(1) as usize;
        Self { streams, rows, run_bytes, run_rows, interval, wait: 0, rate, ..Self::none() }
    }

    #[inline(always)]
    pub(super) fn pace(&mut self) -> Pace<'_, 'a> {
        Pace { wait: self.wait, offset: 0, stride: 0, ahead: self }
    }

    /// Moves the ends on, if there is another run.
    #[inline(always)]
    fn next_run(&mut self) -> bool {
        if self.next_row >= self.rows {
            return false;
        }
        for index in 0..STREAMS {
            // SAFETY: the halves of a list are equally long, and the row was just checked against both lists'.
            self.ends[index] =
                unsafe { *self.streams[index].add(self.next_row) }.wrapping_add(self.run_bytes);
        }
        self.next_row += self.run_rows;
        true
    }

    /// Prefetches a line or two of each stream, and returns how long to wait for the next.
    #[inline(always)]
    fn step<S: Simd>(&mut self, simd: S) -> isize {
        if self.offset >= 0 {
            if !self.next_run() {
                return isize::MAX;
            }
            self.offset = -(self.run_bytes as isize);
        }
        // Wide vectors leave too few instructions for a step of single lines.
        let lines = S::LANES.div_ceil(8);
        for end in self.ends {
            for line in 0..lines {
                simd.prefetch(end.wrapping_offset(self.offset).wrapping_add(line * LINE));
            }
        }
        self.offset += (lines * LINE) as isize;
        self.interval * lines as isize
    }
}

/// From the start of each row. A row whose elements are lines apart is not worth it.
fn bytes_to_fetch(rows: &Rows<'_>) -> usize {
    match usize::try_from(rows.step()) {
        _ if rows.is_dense() => rows.width() * rows.dtype().size(),
        Ok(step @ ..=LINE) => rows.width() * step,
        _ => 0,
    }
}

/// A [`Lookahead`] within a loop.
pub(super) struct Pace<'p, 'a> {
    wait: isize,
    /// In a loop that prefetches in each iteration: the lookahead's offset, and what an iteration adds to that.
    offset: isize,
    stride: isize,
    ahead: &'p mut Lookahead<'a>,
}

impl Pace<'_, '_> {
    /// Hands the progress back for the next loop. A `Drop` would put unwinding code into the microkernel.
    #[inline(always)]
    pub fn finish(&mut self) {
        self.ahead.wait = self.wait;
    }

    /// Prefetches what is due after this much more work. It takes one register.
    #[inline(always)]
    pub fn advance<S: Simd>(&mut self, simd: S, work: usize) {
        self.wait = self.wait.wrapping_sub(work as isize);
        while self.wait < 0 {
            let address = std::ptr::from_mut(self.ahead).expose_provenance();
            // SAFETY: it is the same address. Knowing that, the compiler would keep every field in a register.
            self.wait +=
                unsafe { &mut *with_exposed_provenance_mut::<Lookahead<'_>>(opaque(address)) }.step(simd);
        }
    }

    /// Comes before a loop whose iterations each do this much work, and call [`prefetch_steadily`](Self::prefetch_steadily).
    #[inline(always)]
    pub fn begin_steady_loop(&mut self, work: usize) {
        self.offset = self.ahead.offset;
        self.stride = ((work * self.ahead.rate) >> RATE_BITS).min(LINE - 1) as isize + 1;
        self.skip_to_next_run();
    }

    /// Suits iterations that read about a line of each stream, where counting down would cost a tenth of the time. Each one
    /// prefetches, and the rate lies in how far it moves on.
    #[inline(always)]
    pub fn prefetch_steadily<S: Simd>(&mut self, simd: S) {
        for end in self.ahead.ends {
            simd.prefetch(end.wrapping_offset(self.offset));
        }
        self.offset += self.stride;
        self.skip_to_next_run();
    }

    #[inline(always)]
    pub fn end_steady_loop(&mut self) {
        self.ahead.offset = self.offset;
    }

    #[inline(always)]
    fn skip_to_next_run(&mut self) {
        if self.offset >= 0 {
            rarely();
            if self.ahead.next_run() {
                self.offset -= self.ahead.run_bytes as isize;
            } else {
                // An address that is not mapped would cost a walk of the page tables each time.
                self.ahead.ends = [std::ptr::from_ref(self.ahead).cast::<u8>().wrapping_add(1); STREAMS];
                (self.offset, self.stride) = (-1, 0);
            }
        }
    }
}

/// Keeps its branch out of a loop's straight line.
#[cold]
#[inline(always)]
fn rarely() {}
