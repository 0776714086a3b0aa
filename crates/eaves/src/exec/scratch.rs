//! Working memory that each thread keeps between calls.

use std::cell::Cell;

use super::Room;
use crate::base::{Line, Real, Result, filled, reserve};

/// A thread keeps no more than this between calls.
const KEPT_BYTES: usize = 4 << 20;

thread_local! {
    static KEPT: Cell<Memory> = const { Cell::new(Memory { buffers: Vec::new(), room: Vec::new() }) };
}

#[derive(Default)]
struct Memory {
    buffers: Vec<Line>,
    /// Always empty: its capacity is the [`Room`].
    room: Vec<Line>,
}

/// This thread's working memory, on loan. It holds whatever was last left in it.
pub(crate) struct Scratch(Memory);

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
        Ok(self.carve_with_room(lengths, 0)?.0)
    }

    /// [`carve`](Self::carve), with a room of this many bytes.
    pub fn carve_with_room<T: Real, const N: usize>(
        &mut self,
        lengths: [usize; N],
        room_bytes: usize,
    ) -> Result<([&mut [T]; N], Room<'_>)> {
        let (Memory { buffers, room }, lines) = (&mut self.0, Self::bytes::<T>(&lengths) / size_of::<Line>());
        if buffers.len() < lines {
            *buffers = Vec::new();
            *buffers = filled(lines, Line::ZERO)?;
        }
        let room_lines = room_bytes.div_ceil(size_of::<Line>());
        if room.capacity() < room_lines {
            *room = Vec::new();
            reserve(room, room_lines)?;
        }
        // SAFETY: the lines are initialised and aligned, and any bits are a `Real`.
        let mut rest = unsafe { buffers.align_to_mut::<T>().1 };
        let carved = lengths.map(|len| {
            let (buffer, after) =
                std::mem::take(&mut rest).split_at_mut(Self::bytes::<T>(&[len]) / size_of::<T>());
            rest = after;
            &mut buffer[..len]
        });
        Ok((carved, Room(&mut room.spare_capacity_mut()[..room_lines])))
    }
}

/// Declares a set of named buffers. `Name<usize>` holds their lengths, and carves `Name<&mut [T]>` from a [`Scratch`],
/// with a [`Room`] of some bytes.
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
                room_bytes: usize,
            ) -> $crate::base::Result<($name<&'s mut [T]>, $crate::exec::Room<'s>)> {
                let ([$($field),*], room) = scratch.carve_with_room([$(self.$field),*], room_bytes)?;
                Ok(($name { $($field),* }, room))
            }
        }
    };
}
pub(crate) use workspace;

impl Drop for Scratch {
    fn drop(&mut self) {
        if size_of_val(self.0.buffers.as_slice()) <= KEPT_BYTES {
            // This fails only while the thread ends, when the memory is simply freed.
            let _ = KEPT.try_with(|kept| kept.set(std::mem::take(&mut self.0)));
        }
    }
}
