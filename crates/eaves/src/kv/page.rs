//! Memory that caches share until one writes. `Arc` would do, but aborts where it cannot allocate.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ptr::NonNull;
use std::slice;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use crate::base::{Line, Result, out_of_memory};

/// Takes the first line of the allocation.
struct Header {
    holders: AtomicUsize,
    layout: Layout,
}

pub(super) struct Page(NonNull<Header>);

// SAFETY: the lines are plain bytes, written only by a sole holder, and the count is atomic.
unsafe impl Send for Page {}
// SAFETY: as above.
unsafe impl Sync for Page {}

impl Page {
    pub fn zeroed(bytes: usize) -> Result<Self> {
        let layout = Layout::array::<Line>(1 + bytes.div_ceil(size_of::<Line>()));
        let layout = layout.map_err(|_| out_of_memory(bytes))?;
        // SAFETY: the layout has at least one line.
        let header =
            NonNull::new(unsafe { alloc_zeroed(layout) }).ok_or_else(|| out_of_memory(bytes))?.cast();
        // SAFETY: the pointer is not null, and a line is larger and more aligned than a header.
        unsafe { header.write(Header { holders: AtomicUsize::new(1), layout }) };
        Ok(Self(header))
    }

    fn header(&self) -> &Header {
        // SAFETY: `zeroed` wrote it, and only the last holder's drop frees it.
        unsafe { self.0.as_ref() }
    }

    fn body(&self) -> (*mut Line, usize) {
        (self.0.cast::<Line>().as_ptr().wrapping_add(1), self.header().layout.size() / size_of::<Line>() - 1)
    }

    pub fn lines(&self) -> &[Line] {
        let (first, count) = self.body();
        // SAFETY: `zeroed` initialised them, and `lines_mut` lends them only to a sole holder.
        unsafe { slice::from_raw_parts(first, count) }
    }

    /// Its lines, to write. A page that is shared is first replaced by a copy.
    pub fn unshared(&mut self) -> Result<&mut [Line]> {
        if self.lines_mut().is_none() {
            let mut copy = Self::zeroed(size_of_val(self.lines()))?;
            copy.lines_mut().expect("a new page").copy_from_slice(self.lines());
            *self = copy;
        }
        Ok(self.lines_mut().expect("a page with one holder"))
    }

    /// `None` while the page is shared.
    fn lines_mut(&mut self) -> Option<&mut [Line]> {
        let (first, count) = self.body();
        // SAFETY: a count of one means that this, which is borrowed mutably, is the only holder.
        (self.header().holders.load(Acquire) == 1).then(|| unsafe { slice::from_raw_parts_mut(first, count) })
    }
}

impl Clone for Page {
    fn clone(&self) -> Self {
        // Each holder takes memory, so the count cannot overflow.
        self.header().holders.fetch_add(1, Relaxed);
        Self(self.0)
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        if self.header().holders.fetch_sub(1, AcqRel) == 1 {
            // SAFETY: this was the last holder, and the layout is the one allocated.
            unsafe { dealloc(self.0.as_ptr().cast(), self.header().layout) }
        }
    }
}
