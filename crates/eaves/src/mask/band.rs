//! The band of scores that lengths, causality and a window leave visible.

use std::ops::Range;

use crate::spec::{Spec, Variant, each};

/// Offsets and windows are clamped to this, which changes nothing that a query sees.
const FARTHEST: i64 = 1 << 60;

/// One item's lengths and band.
#[derive(Clone, Copy)]
pub(crate) struct Band {
    pub queries: usize,
    /// The keys before its `kv_len`.
    pub keys: usize,
    /// The position of its first query.
    pub offset: i64,
    /// How far before and after its position a query sees.
    left: i64,
    right: i64,
}

impl Band {
    #[inline]
    pub fn new(spec: &Spec<'_>, item: usize) -> Self {
        let variant = spec.variant;
        let (queries, keys) = match variant.varlen {
            Some((q, k)) => ((q[item + 1] - q[item]) as usize, (k[item + 1] - k[item]) as usize),
            None => (spec.queries, each(variant.kv_lens, item).map_or(spec.keys, |len| len as usize)),
        };
        let offset = each(variant.q_offset, item).unwrap_or(keys as i64 - queries as i64);
        let side = |distance: Option<usize>| {
            distance.map_or(i64::MAX, |d| d.try_into().unwrap_or(i64::MAX)).min(2 * FARTHEST)
        };
        let (left, right) = (side(variant.window.0), if variant.causal { 0 } else { side(variant.window.1) });
        Self { queries, keys, offset: offset.clamp(-FARTHEST, FARTHEST), left, right }
    }

    /// One that hides none of these keys.
    pub fn whole(queries: usize, keys: usize) -> Self {
        Self { queries, keys, offset: 0, left: 2 * FARTHEST, right: 2 * FARTHEST }
    }

    /// Whether items may have different bands.
    pub fn differs_by_item(spec: &Spec<'_>) -> bool {
        let lists = [spec.variant.kv_lens, spec.variant.q_offset];
        spec.variant.varlen.is_some() || lists.iter().flatten().any(|list| list.len() > 1)
    }

    /// Whether all queries see the first key, and the first query far from all.
    pub fn is_triangle(&self) -> bool {
        self.span(self.queries.saturating_sub(1)).start == 0 && self.span(0).end < self.keys / 2
    }

    /// Whether it hides no key at all.
    pub fn is_absent(spec: &Spec<'_>) -> bool {
        let Variant { causal, window, kv_lens, varlen, .. } = *spec.variant;
        !causal && window == (None, None) && kv_lens.is_none() && varlen.is_none()
    }

    /// The keys left to a query. Both ends rise with the query.
    #[inline]
    pub fn span(&self, query: usize) -> Range<usize> {
        let position = self.offset + query as i64;
        let within = |key: i64| key.clamp(0, self.keys as i64) as usize;
        within(position - self.left)..within(position + self.right + 1)
    }

    /// The keys left to any of these queries, of which there must be one.
    #[inline]
    pub fn reach(&self, queries: Range<usize>) -> Range<usize> {
        self.span(queries.start).start..self.span(queries.end - 1).end
    }
}
