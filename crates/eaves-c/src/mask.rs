//! The host's function for the partial blocks of a block mask.

use std::ffi::c_void;

use eaves::TileIndices;

/// In a block mask: no query sees any key of the block.
pub const EAVES_BLOCK_HIDDEN: i32 = 0;
/// Each query sees all of its keys.
pub const EAVES_BLOCK_FULL: i32 = 1;
/// The `mask_function` says which.
pub const EAVES_BLOCK_PARTIAL: i32 = 2;

const _: () = {
    use eaves::BlockState::{Full, Hidden, Partial};
    assert!(EAVES_BLOCK_HIDDEN == Hidden as i32 && EAVES_BLOCK_FULL == Full as i32);
    assert!(EAVES_BLOCK_PARTIAL == Partial as i32);
};

/// For one query, sets `visible[i]` to non-zero if it sees key `first_key + i`, for each `i` below `keys`. They
/// start at zero. Many threads may call it at once, and again for the same keys. It must not throw or jump out.
pub type MaskFunction = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        item: usize,
        head: usize,
        query: usize,
        first_key: usize,
        keys: usize,
        visible: *mut u8,
    ),
>;

pub(crate) struct HostMask(MaskFunction, *mut c_void);

impl HostMask {
    /// # Safety
    /// The function must be as the header describes, and accept the context, for as long as this lives.
    pub unsafe fn new(function: MaskFunction, context: *mut c_void) -> Option<Self> {
        function.map(|_| Self(function, context))
    }
}

// SAFETY: the header lets many threads call the function at once.
unsafe impl Sync for HostMask {}

impl eaves::MaskFunction for HostMask {
    fn fill(&self, tile: &TileIndices<'_>, visible: &mut [bool]) {
        let (Self(Some(function), context), keys, [row_step, key_step]) = (self, tile.keys(), tile.strides())
        else {
            return;
        };
        for (row, &(head, query)) in tile.rows().iter().enumerate() {
            let bytes = &mut [0; TileIndices::MOST_KEYS][..keys.len()];
            // SAFETY: the promise made to `new`, and there is a byte for each key.
            unsafe {
                function(*context, tile.item(), head, query, keys.start, keys.len(), bytes.as_mut_ptr())
            };
            for (key, &byte) in bytes.iter().enumerate() {
                visible[row * row_step + key * key_step] = byte != 0;
            }
        }
    }
}
