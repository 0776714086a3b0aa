//! Nodes as ggml builds them, and their results by the definition.

use std::ptr;

use eaves::{Q4_0, Q8_0, bf16, f16};

use crate::abi::*;

/// A tensor's memory, with the numbers that it stands for.
pub struct Data {
    kind: i32,
    sizes: [usize; 4],
    strides: [usize; 4],
    words: Vec<u32>,
    numbers: Vec<f32>,
}

impl Data {
    pub fn new(kind: i32, sizes: [usize; 4], mut number: impl FnMut(usize) -> f32) -> Self {
        let (mut bytes, mut numbers) = (Vec::<u8>::new(), Vec::new());
        let per_element = if [TYPE_Q8_0, TYPE_Q4_0].contains(&kind) { 32 } else { 1 };
        let elements = sizes.iter().product::<usize>() / per_element;
        for element in 0..elements {
            let x: Vec<f32> = (0..per_element).map(|index| number(element * per_element + index)).collect();
            let (stored, real): (Vec<u8>, Vec<f32>) = match kind {
                TYPE_F32 => (x[0].to_ne_bytes().into(), x),
                TYPE_I32 => ((x[0] as i32).to_ne_bytes().into(), x),
                TYPE_F16 => (f16::from_f32(x[0]).to_ne_bytes().into(), vec![f16::from_f32(x[0]).into()]),
                TYPE_BF16 => (bf16::from_f32(x[0]).to_ne_bytes().into(), vec![bf16::from_f32(x[0]).into()]),
                TYPE_Q8_0 => {
                    let block = Q8_0::from_f32(&x.try_into().unwrap());
                    ([&block.scale[..], &block.codes.map(i8::cast_unsigned)].concat(), block.to_f32().into())
                }
                _ => {
                    let block = Q4_0::from_f32(&x.try_into().unwrap());
                    ([&block.scale[..], &block.codes].concat(), block.to_f32().into())
                }
            };
            bytes.extend(stored);
            numbers.extend(real);
        }
        let size = bytes.len() / elements;
        let row = sizes[0] / per_element * size;
        let strides = [size, row, row * sizes[1], row * sizes[1] * sizes[2]];
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        let words = bytes.chunks(4).map(|word| u32::from_ne_bytes(word.try_into().unwrap())).collect();
        Self { kind, sizes, strides, words, numbers }
    }

    fn row(&self, [row, head, item]: [usize; 3]) -> &[f32] {
        let [width, rows, heads, _] = self.sizes;
        &self.numbers[((item * heads + head) * rows + row) * width..][..width]
    }

    pub fn tensor<'a>(&mut self) -> Tensor<'a> {
        Tensor {
            kind: self.kind,
            buffer: ptr::null_mut(),
            sizes: self.sizes.map(|size| size as i64),
            strides: self.strides,
            op: 0,
            parameters: [0; 16],
            flags: 0,
            sources: [None; 10],
            view_of: ptr::null_mut(),
            view_offset: 0,
            data: self.words.as_mut_ptr().cast(),
            name: [0; 64],
            rest: [0; 2],
        }
    }
}

/// A fixed sequence in -1..1.
fn noise(seed: u32) -> impl Fn(usize) -> f32 {
    move |index| {
        let mixed = (index as u32 + seed * 1_000_003).wrapping_mul(0x9E37_79B1);
        ((mixed ^ mixed >> 15).wrapping_mul(0x85EB_CA6B) >> 8) as f32 / (1 << 23) as f32 - 1.0
    }
}

const SCALE: f32 = 0.3;
pub const HEADS: usize = 6;
pub const KEYS: usize = 45;

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub kinds: [i32; 2],
    pub items: usize,
    pub queries: usize,
    /// The mask's heads and items.
    pub mask: Option<[usize; 2]>,
    pub max_bias: f32,
    pub softcap: f32,
    pub sinks: bool,
    /// The row of an item's key.
    pub key_rows: Option<fn(usize, usize) -> i32>,
}

pub const PLAIN: Case = Case {
    kinds: [TYPE_F16; 2],
    items: 1,
    queries: 5,
    mask: Some([1, 1]),
    max_bias: 0.0,
    softcap: 0.0,
    sinks: false,
    key_rows: None,
};

impl Case {
    fn row_of(&self, item: usize, key: usize) -> i32 {
        self.key_rows.map_or(key as i32, |row| row(item, key))
    }

    fn sources(&self) -> [Option<Data>; 6] {
        let (rows, stored_items) = if self.key_rows.is_some() { (4 * KEYS, 1) } else { (KEYS, self.items) };
        let padded = self.queries + 3;
        let term = |index: usize| {
            // The second query sees nothing.
            let is_hidden = noise(4)(index) > 0.5 || index / KEYS % padded == 1;
            let is_padding = self.row_of(index / KEYS / padded, index % KEYS) < 0;
            if is_hidden || is_padding { f32::NEG_INFINITY } else { 3.0 * noise(5)(index) }
        };
        let row = |index| self.row_of(index / KEYS, index % KEYS) as f32;
        [
            Some(Data::new(TYPE_F32, [64, self.queries, HEADS, self.items], noise(1))),
            Some(Data::new(self.kinds[0], [64, rows, 3, stored_items], noise(2))),
            Some(Data::new(self.kinds[1], [32, rows, 3, stored_items], noise(3))),
            self.mask.map(|[heads, items]| Data::new(TYPE_F16, [KEYS, padded, heads, items], term)),
            self.sinks.then(|| Data::new(TYPE_F32, [HEADS, 1, 1, 1], |head| head as f32)),
            self.key_rows.map(|_| Data::new(TYPE_I32, [KEYS, self.items, 1, 1], row)),
        ]
    }

    /// Gives `visit` the node, and returns what it then holds.
    pub fn with_node(
        &self,
        edit: impl FnOnce(&mut [Option<Tensor<'_>>; 6]),
        visit: impl FnOnce(Tensor<'_>),
    ) -> Vec<f32> {
        let mut data = self.sources();
        let mut sources = data.each_mut().map(|data| data.as_mut().map(Data::tensor));
        edit(&mut sources);
        let mut out = Data::new(TYPE_F32, [32, HEADS, self.queries, self.items], |_| f32::NAN);
        let mut node = out.tensor();
        node.sources[..6].copy_from_slice(&sources.each_ref().map(Option::as_ref));
        node.parameters[..3].copy_from_slice(&[SCALE, self.max_bias, self.softcap].map(f32::to_bits));
        visit(node);
        out.words.into_iter().map(f32::from_bits).collect()
    }

    pub fn expected(&self) -> Vec<f64> {
        let [Some(q), Some(k), Some(v), mask, ..] = &self.sources() else { unreachable!() };
        // ALiBi's slopes for six heads at a maximum of 8, as powers of a half.
        let halvings = [2.0, 4.0, 6.0, 8.0, 1.0, 3.0].map(|power| power * f64::from(self.max_bias) / 8.0);
        let mut out = Vec::new();
        for row in 0..self.items * self.queries * HEADS {
            let (item, query, head) = (row / HEADS / self.queries, row / HEADS % self.queries, row % HEADS);
            let (mut sums, mut total) = ([0.0; 32], if self.sinks { (head as f64).exp() } else { 0.0 });
            for key in (0..KEYS).filter(|&key| self.row_of(item, key) >= 0) {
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
