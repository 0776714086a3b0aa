//! Nodes of flash attention as ggml builds them, and their results by the definition.

use eaves::DType;

use super::graphs::{Data, Graph, noise};

const SCALE: f32 = 0.3;
pub const HEADS: usize = 6;

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub stored: [DType; 2],
    pub items: usize,
    pub queries: usize,
    pub keys: usize,
    /// The mask's heads and items.
    pub mask: Option<[usize; 2]>,
    /// The share of keys that the mask leaves.
    pub visible: f32,
    /// Makes it a mask of zeros at these keys, and hides the rest.
    pub shows: Option<fn(usize) -> bool>,
    pub max_bias: f32,
    pub softcap: f32,
    pub sinks: bool,
    /// The row of an item's key.
    pub key_rows: Option<fn(usize, usize) -> i32>,
}

pub const PLAIN: Case = Case {
    stored: [DType::F16; 2],
    items: 1,
    queries: 5,
    keys: 45,
    mask: Some([1, 1]),
    visible: 0.95,
    shows: None,
    max_bias: 0.0,
    softcap: 0.0,
    sinks: false,
    key_rows: None,
};

impl Case {
    fn row_of(&self, item: usize, key: usize) -> i32 {
        self.key_rows.map_or(key as i32, |row| row(item, key))
    }

    pub fn graph(&self) -> Graph {
        let (keys, padded) = (self.keys, self.queries + 3);
        let (rows, stored_items) = if self.key_rows.is_some() { (4 * keys, 1) } else { (keys, self.items) };
        let term = |index: usize| {
            if let Some(shows) = self.shows {
                return if shows(index % keys) { 0.0 } else { f32::NEG_INFINITY };
            }
            // The second query sees nothing.
            let is_hidden = noise(4)(index) > 2.0 * self.visible - 1.0 || index / keys % padded == 1;
            let is_padding = self.row_of(index / keys / padded, index % keys) < 0;
            if is_hidden || is_padding { f32::NEG_INFINITY } else { (3.0 * noise(5)(index)).min(0.0) }
        };
        let row = |index| self.row_of(index / keys, index % keys) as f32;
        Graph {
            name: "FLASH_ATTN_EXT",
            sizes: [32, HEADS, self.queries, self.items],
            parameters: [SCALE, self.max_bias, self.softcap].map(f32::to_bits).into(),
            sources: vec![
                Some(Data::new(DType::F32, [64, self.queries, HEADS, self.items], noise(1))),
                Some(Data::new(self.stored[0], [64, rows, 3, stored_items], noise(2))),
                Some(Data::new(self.stored[1], [32, rows, 3, stored_items], noise(3))),
                self.mask.map(|[heads, items]| Data::new(DType::F16, [keys, padded, heads, items], term)),
                self.sinks.then(|| Data::new(DType::F32, [HEADS, 1, 1, 1], |head| head as f32)),
                self.key_rows.map(|_| Data::new(DType::I32, [keys, self.items, 1, 1], row)),
            ],
        }
    }

    pub fn check(self) {
        let mut graph = self.graph();
        graph.check(&self.expected(&graph), &self);
    }

    fn expected(&self, graph: &Graph) -> Vec<f64> {
        let [Some(q), Some(k), Some(v), mask, ..] = &graph.sources[..] else { unreachable!() };
        // ALiBi's slopes for six heads at a maximum of 8, as powers of a half.
        let halvings = [2.0, 4.0, 6.0, 8.0, 1.0, 3.0].map(|power| power * f64::from(self.max_bias) / 8.0);
        let mut out = Vec::new();
        for row in 0..self.items * self.queries * HEADS {
            let (item, query, head) = (row / HEADS / self.queries, row / HEADS % self.queries, row % HEADS);
            let (mut sums, mut total) = ([0.0; 32], if self.sinks { (head as f64).exp() } else { 0.0 });
            for key in (0..self.keys).filter(|&key| self.row_of(item, key) >= 0) {
                let stored = [self.row_of(item, key) as usize, head / 2, item % k.sizes[3]];
                let products =
                    q.row([query, head, item]).iter().zip(k.row(stored)).map(|(a, b)| f64::from(a * b));
                let (mut score, cap) = (products.sum::<f64>() * f64::from(SCALE), f64::from(self.softcap));
                if cap != 0.0 {
                    score = cap * (score / cap).tanh();
                }
                if let Some(mask) = mask {
                    let term = mask.row([query, head % mask.sizes[2], item % mask.sizes[3]])[key];
                    score += f64::from(term) * 0.5_f64.powf(halvings[head]);
                }
                total += score.exp();
                sums.iter_mut().zip(v.row(stored)).for_each(|(sum, &x)| *sum += score.exp() * f64::from(x));
            }
            out.extend(sums.map(|sum| if total > 0.0 { sum / total } else { 0.0 }));
        }
        out
    }
}
