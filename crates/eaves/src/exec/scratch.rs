//! Working memory that each thread keeps between calls.

use std::cell::Cell;

use crate::base::{Line, Real, Result, filled};

/// A thread keeps no more than this between calls.
const KEPT_BYTES: usize = 4 << 20;

thread_local! {
    static KEPT: Cell<Vec<Line>> = const { Cell::new(Vec::new()) };
}

/// This thread's working memory, on loan. It holds whatever was last left in it.
pub(crate) struct Scratch(Vec<Line>);

impl Scratch {
    /// A second loan on the same thread gets memory of its own, which lasts until the first one ends.
    pub fn borrow() -> Self {
        Self(KEPT.try_with(Cell::take).unwrap_or_default())
    }

    /// The bytes that [`carve`](Self::carve) needs.
    pub fn bytes<T>(lengths: &[usize]) -> usize {
        lengths.iter().map(|len| (len * size_of::<T>()).next_multiple_of(size_of::<Line>())).sum()
    }

    /// Aligned buffers of these lengths.
    pub fn carve<T: Real, const N: usize>(&mut self, lengths: [usize; N]) -> Result<[&mut [T]; N]> {
        let lines = Self::bytes::<T>(&lengths) / size_of::<Line>();
        if self.0.len() < lines {
            self.0 = Vec::new();
            self.0 = filled(lines, Line::ZERO)?;
        }
        // SAFETY: the lines are initialised and aligned, and any bits are a `Real`.
        let mut rest = unsafe { self.0.align_to_mut::<T>().1 };
        Ok(lengths.map(|len| {
            let (buffer, after) =
                std::mem::take(&mut rest).split_at_mut(Self::bytes::<T>(&[len]) / size_of::<T>());
            rest = after;
            &mut buffer[..len]
        }))
    }
}

/// Declares a set of named buffers. `Name<usize>` holds their lengths, and carves `Name<&mut [T]>` from a [`Scratch`].
macro_rules! workspace {
    ($(#[$doc:meta])* $visibility:vis struct $name:ident { $($(#[$field_doc:meta])* $field:ident,)* }) => {
        $(#[$doc])*
        $visibility struct $name<B> {
            $($(#[$field_doc])* pub $field: B,)*
        }

        #[allow(dead_code, reason = "not every workspace is reported")]
        impl $name<usize> {
            pub fn bytes<T>(&self) -> usize {
                $crate::exec::Scratch::bytes::<T>(&[$(self.$field),*])
            }

            #[inline]
            pub fn carve<'s, T: $crate::base::Real>(
                &self,
                scratch: &'s mut $crate::exec::Scratch,
            ) -> $crate::base::Result<$name<&'s mut [T]>> {
                let [$($field),*] = scratch.carve([$(self.$field),*])?;
                Ok($name { $($field),* })
            }
        }
    };
}
pub(crate) use workspace;

impl Drop for Scratch {
    fn drop(&mut self) {
        if size_of_val(self.0.as_slice()) <= KEPT_BYTES {
            // This fails only while the thread ends, when the memory is simply freed.
            let _ = KEPT.try_with(|kept| kept.set(std::mem::take(&mut self.0)));
        }
    }
}
