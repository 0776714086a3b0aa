//! A single token over a few keys, as when a chat begins.
//!
//! The weights have pushed eaves's code out of the cache by then, so sharing out tasks and summarising the mask take longer
//! than the products. Here each of ggml's threads takes whole key heads by itself, with the visible keys and no mask. The
//! bits are those of the usual way.

use eaves::{Result, View, f16};

use super::Attention;
use super::sparse::{Gathering, list_visible};
use crate::operation::Array;
use crate::settings::Settings;

/// ggml pads its keys to a multiple of this. With more, threads gain by sharing a head's keys.
const MOST_KEYS: usize = 256;
/// A thread may have this many multiply-adds while another has none: a few microseconds.
const UNEVEN_WORK: usize = 400_000;

pub struct Short<'a> {
    attention: &'a Attention,
    terms: &'a [f16],
    /// How many keys are visible, and whether those are the first.
    keys: usize,
    are_first: bool,
    threads: usize,
}

/// A narrow sum without an early exit is vectorised.
fn count(terms: &[f16], term: f16) -> usize {
    terms.iter().map(|own| u16::from(own.to_bits() == term.to_bits())).sum::<u16>().into()
}

impl<'a> Short<'a> {
    /// If the mask only hides keys, and leaves the first or a few scattered ones. Every thread finds the same.
    ///
    /// # Safety
    /// ggml must be computing this node.
    pub unsafe fn if_suited(attention: &'a Attention, threads: usize) -> Option<Self> {
        let Attention { q, k, v, out, mask, sinks: None, key_rows: None, max_bias: None, .. } = attention
        else {
            return None;
        };
        let mask = mask.filter(|mask| mask.shape[..3] == [1; 3] && attention.keys() <= MOST_KEYS)?;
        // SAFETY: the caller's promise.
        let (terms, kv_heads) = (unsafe { mask.row::<f16>([0; 3]) }, k.shape[1]);
        let keys = count(terms, f16::ZERO);
        let heads = kv_heads.div_ceil(threads) * (attention.heads() / kv_heads);
        let work = heads.saturating_mul(keys).saturating_mul(q.shape[3] + out.shape[3]);
        let is_suited = attention.items() == 1
            && kv_heads == v.shape[1]
            && (kv_heads.is_multiple_of(threads) || work <= UNEVEN_WORK)
            && keys > 0
            && keys + count(terms, f16::NEG_INFINITY) == terms.len();
        let are_first = count(&terms[..keys], f16::ZERO) == keys;
        // SAFETY: the caller's promise.
        (is_suited && (are_first || unsafe { Gathering::if_cheaper(attention) }.is_some())).then_some(Self {
            attention,
            terms,
            keys,
            are_first,
            threads,
        })
    }

    /// Computes one thread's key heads, if it has any.
    ///
    /// # Safety
    /// ggml must be computing this node, and no two callers may have the same `thread`.
    pub unsafe fn run(&self, thread: usize, settings: &Settings) -> Result<()> {
        let &Attention { q, k, v, out, .. } = self.attention;
        let (kv_heads, group) = (k.shape[1], self.attention.heads() / k.shape[1]);
        let [first, end] = [thread, thread + 1].map(|thread| (thread * kv_heads).div_ceil(self.threads));
        if first == end || end > kv_heads {
            return Ok(());
        }
        let [k, v] = [k, v].map(|array| array.slice(1, first..end));
        let [q, out] = [q, out].map(|array| array.slice(1, first * group..end * group));
        // SAFETY: the caller's promise, and the threads' heads do not overlap.
        let attend = |[k, v]: [Array; 2], options| unsafe {
            eaves::attention(&q.view()?, &k.view()?, &v.view()?, out.view_mut()?, &options)
        };
        let (options, mut pages, lengths) =
            (self.attention.options(settings).threads(1), [0; MOST_KEYS], [self.keys as i64]);
        if self.are_first {
            return attend([k, v].map(|array| array.slice(2, 0..self.keys)), options);
        }
        list_visible(self.terms, &mut pages);
        let table = View::new(&pages[..self.keys], &[1, self.keys])?;
        attend([k, v].map(|array| array.swap(0, 2)), options.page_table(&table).kv_lens(&lengths))
    }
}
