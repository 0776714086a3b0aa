//! Memory with a forbidden page on each side, so that a stray read or write ends the test.

#[cfg(not(target_os = "linux"))]
pub type Guarded<T> = Vec<T>;

#[cfg(target_os = "linux")]
pub use linux::Guarded;

#[cfg(target_os = "linux")]
mod linux {
    use std::ops::{Deref, DerefMut};
    use std::{ptr, slice};

    use crate::strategy::seed;
    use crate::tensor::Random;

    /// A multiple of every page size.
    const GUARD: usize = 1 << 16;

    pub struct Guarded<T> {
        mapping: (*mut libc::c_void, usize),
        first: *mut T,
        len: usize,
    }

    // SAFETY: it owns its elements, as a `Vec` does.
    unsafe impl<T: Sync> Sync for Guarded<T> {}

    impl<T: Copy> FromIterator<T> for Guarded<T> {
        /// The elements touch one guard or the other, as the length and the seed decide.
        fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
            let values = Vec::from_iter(values);
            let (len, bytes) = (values.len(), size_of_val(values.as_slice()));
            let room = bytes.next_multiple_of(GUARD);
            let start = GUARD + Random(seed() ^ len as u64).below(2) * (room - bytes);
            let (size, flags) = (room + 2 * GUARD, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
            // SAFETY: both calls are checked, and the elements lie within the part made writable.
            unsafe {
                let base = libc::mmap(ptr::null_mut(), size, libc::PROT_NONE, flags, -1, 0);
                assert_ne!(base, libc::MAP_FAILED);
                assert_eq!(libc::mprotect(base.byte_add(GUARD), room, libc::PROT_READ | libc::PROT_WRITE), 0);
                let first = base.byte_add(start).cast::<T>();
                first.copy_from(values.as_ptr(), len);
                Self { mapping: (base, size), first, len }
            }
        }
    }

    impl<T: Copy> Clone for Guarded<T> {
        fn clone(&self) -> Self {
            self.iter().copied().collect()
        }
    }

    impl<T> Deref for Guarded<T> {
        type Target = [T];

        fn deref(&self) -> &[T] {
            // SAFETY: `from_iter` wrote these elements.
            unsafe { slice::from_raw_parts(self.first, self.len) }
        }
    }

    impl<T> DerefMut for Guarded<T> {
        fn deref_mut(&mut self) -> &mut [T] {
            // SAFETY: as above, and `self` is borrowed mutably.
            unsafe { slice::from_raw_parts_mut(self.first, self.len) }
        }
    }

    impl<T> Drop for Guarded<T> {
        fn drop(&mut self) {
            // SAFETY: `from_iter` made this mapping, and nothing borrows it any more.
            unsafe { libc::munmap(self.mapping.0, self.mapping.1) };
        }
    }
}
