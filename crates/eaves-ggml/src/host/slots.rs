//! Where ggml's private objects keep their functions. That changes about monthly, so it is measured: a public function
//! that dispatches to one is given a copy of a real object, in which one function after another is a marker.
//!
//! The copy keeps every word that is not a function. So on a layout that is not a plain table, ggml finds its own data,
//! and no marker is called.

use std::cell::Cell;
use std::io::Result;

use super::abi::Opaque;
use super::library::Process;
use super::memory;

/// Twenty times the size of any such object so far.
const WORDS: usize = 512;

/// The index of a word in an object.
#[derive(Clone, Copy)]
pub struct Slot(usize);

impl Slot {
    pub fn within(self, object: Opaque) -> *mut usize {
        object.cast::<usize>().wrapping_add(self.0)
    }
}

/// A copy of one of ggml's objects, and of whatever follows it.
pub struct Object(Vec<usize>);

#[derive(Clone, Copy, PartialEq)]
enum Call {
    Marker { object: usize, argument: usize },
    Other,
}

thread_local! {
    static FIRST_CALL: Cell<Option<Call>> = const { Cell::new(None) };
}

// These stand for functions of any few words, whose arguments and result are in the same registers.
extern "C" fn marker(object: usize, argument: usize) -> usize {
    FIRST_CALL.set(FIRST_CALL.get().or(Some(Call::Marker { object, argument })));
    0
}

extern "C" fn other(_: usize, _: usize) -> usize {
    FIRST_CALL.set(FIRST_CALL.get().or(Some(Call::Other)));
    0
}

impl Object {
    pub fn copy_of(object: Opaque) -> Result<Self> {
        let mut words = memory::words(object, WORDS)?;
        words.resize(WORDS, 0);
        Ok(Self(words))
    }

    pub fn slot_holding(&self, pointer: Opaque) -> Option<Slot> {
        self.0.iter().position(|&word| word == pointer.addr()).map(Slot)
    }

    /// The first function that `dispatch` calls, if it passes the object and then `argument`, where there is one.
    pub fn slot_called_by(
        &self,
        process: &Process,
        argument: Option<usize>,
        dispatch: impl Fn(Opaque),
    ) -> Option<Slot> {
        let functions: Vec<usize> = (0..WORDS).filter(|&index| process.is_code(self.0[index])).collect();
        let [marker, other] = [marker, other].map(|function: extern "C" fn(_, _) -> _| function as usize);
        for &marked in &functions {
            let mut copy = self.0.clone();
            functions.iter().for_each(|&index| copy[index] = if index == marked { marker } else { other });
            dispatch(copy.as_mut_ptr().cast());
            if let Call::Marker { object, argument: passed } = FIRST_CALL.take()? {
                let is_expected =
                    object == copy.as_ptr().addr() && argument.is_none_or(|given| given == passed);
                return is_expected.then_some(Slot(marked));
            }
        }
        None
    }

    pub fn get(&self, slot: Slot) -> usize {
        self.0[slot.0]
    }

    /// An object for ggml to keep, with these words changed.
    pub fn leak_with(&self, changes: &[(Slot, usize)]) -> Opaque {
        let words = self.0.clone().leak();
        changes.iter().for_each(|&(slot, word)| words[slot.0] = word);
        words.as_mut_ptr().cast()
    }
}
