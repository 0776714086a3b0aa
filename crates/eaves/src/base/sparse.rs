//! Sums into a few elements of a long array, which threads gather apart and then add in a fixed order.

use super::{Error, Result, error, filled, push};

/// Indices that are summed at once. A term for another one sends the oldest sum in its slot to the list.
const SLOTS: usize = 2048;

/// An index, and what is added to that element.
type Term = (usize, f64);

/// Takes terms for the gradient of a [`ScoreFunction`](crate::ScoreFunction)'s parameters.
pub struct SparseSum {
    /// The length of the array, if its gradient is wanted.
    len: Option<usize>,
    slots: Vec<Term>,
    evicted: Vec<Term>,
    failure: Option<Error>,
}

impl SparseSum {
    pub(crate) fn new(len: Option<usize>) -> Result<Self> {
        let slots = filled(len.map_or(0, |_| SLOTS), (0, 0.0))?;
        Ok(Self { len, slots, evicted: Vec::new(), failure: None })
    }

    /// Whether the caller asked for this gradient. If not, terms are dropped.
    pub fn is_wanted(&self) -> bool {
        self.len.is_some()
    }

    /// Adds to one element. An index out of range fails the call.
    #[inline]
    pub fn add(&mut self, index: usize, term: f64) {
        // The odd factor keeps the rows of a table whose width is a power of two in different slots.
        match self.slots.get_mut(index.wrapping_add((index / SLOTS).wrapping_mul(389)) % SLOTS) {
            Some((own, sum)) if *own == index => *sum += term,
            Some(slot) => {
                let oldest = std::mem::replace(slot, (index, term));
                self.evict(oldest);
            }
            None => {}
        }
    }

    fn evict(&mut self, term: Term) {
        if term.1 != 0.0 && self.failure.is_none() {
            self.failure = push(&mut self.evicted, term).err();
        }
    }

    pub(crate) fn into_terms(mut self) -> Result<Vec<Term>> {
        std::mem::take(&mut self.slots).into_iter().for_each(|term| self.evict(term));
        let len = self.len.unwrap_or(0);
        match (self.failure, self.evicted.iter().find(|(index, _)| *index >= len)) {
            (Some(failure), _) => Err(failure),
            (_, Some((index, _))) => Err(error!(
                Value,
                "the score function adds to parameter {index}, but their gradient has {len}"
            )),
            _ => Ok(self.evicted),
        }
    }
}

/// Adds the terms of numbered tasks in the order of their numbers, whichever ends first.
pub(crate) struct OrderedSum<'a> {
    sums: &'a mut [f64],
    next: usize,
    waiting: Vec<Option<Vec<Term>>>,
}

impl<'a> OrderedSum<'a> {
    pub fn new(sums: &'a mut [f64]) -> Self {
        sums.fill(0.0);
        Self { sums, next: 0, waiting: Vec::new() }
    }

    /// This many tasks follow, numbered from zero again.
    pub fn restart(&mut self, tasks: usize) -> Result<()> {
        (self.next, self.waiting) = (0, filled(tasks, None)?);
        Ok(())
    }

    /// `terms` must come from a [`SparseSum`] of this length.
    pub fn add(&mut self, task: usize, terms: Vec<Term>) {
        self.waiting[task] = Some(terms);
        while let Some(terms) = self.waiting.get_mut(self.next).and_then(Option::take) {
            terms.into_iter().for_each(|(index, term)| self.sums[index] += term);
            self.next += 1;
        }
    }
}
