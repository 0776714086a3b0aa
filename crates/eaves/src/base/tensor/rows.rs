//! Lists of rows, which is how the innermost loops see any layout.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;

use super::{Axis, Plane, Tensor};
use crate::base::DType;

/// The most rows in a list: a block of backward's keys.
pub(crate) const MOST_ROWS: usize = 256;

/// A list of readable rows of one type and width, from any heads or pages.
pub(crate) struct Rows<'a> {
    starts: [MaybeUninit<*const u8>; MOST_ROWS],
    /// How many of `starts` are initialised.
    count: usize,
    dtype: DType,
    columns: Axis,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> Rows<'a> {
    #[inline]
    pub fn new() -> Self {
        let columns = Axis { size: 0, stride: 0 };
        Self {
            starts: [const { MaybeUninit::uninit() }; MOST_ROWS],
            count: 0,
            dtype: DType::F32,
            columns,
            borrow: PhantomData,
        }
    }

    /// Empty lists in `room`. Moving new ones there would copy their `starts`.
    #[inline(always)]
    pub fn empty_in<const N: usize>(room: &mut MaybeUninit<[Self; N]>) -> &mut [Self; N] {
        let Self { starts: _, count, dtype, columns, borrow: PhantomData } = Self::new();
        // SAFETY: these are all the fields that hold a value.
        unsafe {
            for list in (0..N).map(|index| room.as_mut_ptr().cast::<Self>().add(index)) {
                (&raw mut (*list).count).write(count);
                (&raw mut (*list).dtype).write(dtype);
                (&raw mut (*list).columns).write(columns);
            }
            room.assume_init_mut()
        }
    }

    #[inline]
    pub fn clear(&mut self) -> &mut Self {
        self.count = 0;
        self
    }

    #[inline]
    fn adopt(&mut self, plane: &Plane<'a>) {
        if self.count == 0 {
            (self.dtype, self.columns) = (plane.dtype, plane.columns);
            return;
        }
        assert!(
            self.dtype == plane.dtype
                && self.width() == plane.columns.size
                && self.step() == plane.columns.stride
        );
    }

    /// Appends consecutive rows of one head.
    #[inline]
    pub fn run(&mut self, plane: &Plane<'a>, head: usize, rows: Range<usize>) -> &mut Self {
        self.runs(plane, head..head + 1, rows)
    }

    /// Appends the same consecutive rows of one head after another.
    pub fn runs(&mut self, plane: &Plane<'a>, heads: Range<usize>, rows: Range<usize>) -> &mut Self {
        self.adopt(plane);
        if rows.is_empty() || heads.is_empty() {
            return self;
        }
        assert!(heads.end <= plane.heads.size && rows.end <= plane.rows.size);
        let (count, mut first) = (heads.len() * rows.len(), plane.row(heads.start, rows.start));
        let heads_adjoin = plane.heads.stride == plane.rows.stride.wrapping_mul(rows.len() as isize);
        for run in
            self.starts[self.count..][..count].chunks_mut(if heads_adjoin { count } else { rows.len() })
        {
            fill(run, first, plane.rows.stride);
            first = first.wrapping_offset(plane.heads.stride);
        }
        self.count += count;
        self
    }

    /// Appends a part of the list that has each head's first row, then each head's second, and so on.
    pub fn interleave(&mut self, plane: &Plane<'a>, heads: Range<usize>, part: Range<usize>) -> &mut Self {
        let (known, group) = (self.count, heads.len());
        if group == 1 || part.is_empty() {
            return self.runs(plane, heads, part);
        }
        self.adopt(plane);
        assert!(heads.end <= plane.heads.size && part.end <= plane.rows.size.saturating_mul(group));
        let (mut member, mut first) = (part.start % group, plane.row(heads.start, part.start / group));
        for start in &mut self.starts[known..known + part.len()] {
            start.write(first.wrapping_offset(member as isize * plane.heads.stride));
            member += 1;
            if member == group {
                (member, first) = (0, first.wrapping_offset(plane.rows.stride));
            }
        }
        self.count += part.len();
        self
    }

    /// Lists these rows of one head.
    pub fn picked(&mut self, plane: &Plane<'a>, head: usize, rows: &[u32]) {
        self.clear().adopt(plane);
        for (start, &row) in self.starts[..rows.len()].iter_mut().zip(rows) {
            start.write(plane.row(head, row as usize));
        }
        self.count = rows.len();
    }

    /// Lists one head's rows of a sequence whose pages are the items of `pages`, as the `item`th row of `table` says.
    pub fn paged(
        &mut self,
        pages: &Tensor<'a>,
        (table, item): (&Plane<'_>, usize),
        head: usize,
        rows: Range<usize>,
    ) {
        self.clear().adopt(&pages.whole);
        let (size, mut spare) = (pages.rows().max(1), &mut self.starts[..rows.len()]);
        let (mut index, mut row) = (rows.start / size, rows.start % size);
        while !spare.is_empty() {
            let (own, rest) = spare.split_at_mut(spare.len().min(size - row));
            fill(own, pages.item(table.index(item, index)).row(head, row), pages.whole.rows.stride);
            (spare, index, row) = (rest, index + 1, 0);
        }
        self.count = rows.len();
    }

    #[inline(always)]
    pub fn starts(&self) -> &[*const u8] {
        // SAFETY: the first `count` are initialised.
        unsafe { std::slice::from_raw_parts(self.starts.as_ptr().cast(), self.count) }
    }

    /// How many rows from `first` on each start an element after the one before, as in a transposed array.
    #[inline(always)]
    pub fn side_by_side(&self, first: usize) -> usize {
        let (starts, mut count) = (self.starts().get(first..).unwrap_or_default(), 0);
        while count < starts.len() && starts[count] == starts[0].wrapping_add(count * self.dtype.size()) {
            count += 1;
        }
        count
    }

    #[inline(always)]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    #[inline(always)]
    pub fn width(&self) -> usize {
        self.columns.size
    }

    /// In a row, which for blocks is more than its width.
    #[inline(always)]
    pub fn numbers(&self) -> usize {
        self.width() * self.dtype.numbers()
    }

    /// Bytes from one element of a row to the next.
    #[inline(always)]
    pub fn step(&self) -> isize {
        self.columns.stride
    }

    #[inline(always)]
    pub fn is_dense(&self) -> bool {
        self.width() == 1 || self.step() == self.dtype.size() as isize
    }
}

/// Lists rows that are `stride` apart.
#[inline(always)]
fn fill(list: &mut [MaybeUninit<*const u8>], first: *const u8, stride: isize) {
    let mut offset = 0_isize;
    for start in list {
        start.write(first.wrapping_offset(offset));
        offset = offset.wrapping_add(stride);
    }
}

/// [`Rows`] that may be written.
pub(crate) struct RowsMut<'a>(pub(super) &'a Rows<'a>);

impl RowsMut<'_> {
    #[inline(always)]
    pub fn rows(&self) -> &Rows<'_> {
        self.0
    }

    /// Copies rows of the same type and width bit for bit, and zeroes any that are left.
    pub fn copy_from(&mut self, from: &Rows<'_>) {
        let (to, size) = (self.0, self.0.dtype.size());
        assert!(from.count == 0 || (from.dtype, from.width()) == (to.dtype, to.width()));
        let (runs, bytes) = if to.is_dense() && (from.count == 0 || from.is_dense()) {
            (to.width().min(1), to.width() * size)
        } else {
            (to.width(), size)
        };
        for (index, row) in to.starts().iter().enumerate() {
            for run in 0..runs as isize {
                // SAFETY: these rows may be written and those read, and their type and width were just compared.
                unsafe {
                    let target = row.offset(run * to.step()).cast_mut();
                    match from.starts().get(index) {
                        Some(source) => source.offset(run * from.step()).copy_to(target, bytes),
                        None => target.write_bytes(0, bytes),
                    }
                }
            }
        }
    }
}
