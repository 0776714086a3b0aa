//! ggml's block formats by their definitions, apart from the library's own code for them.

use eaves::{Element, IQ4_NL, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, f16};

use crate::tensor::Random;

pub trait Block: Element + Default {
    /// Any codes, with a scale or a minimum that is not finite.
    fn random(random: &mut Random) -> Self;
    /// Makes the largest magnitude that its codes can stand for about this.
    fn set_peak(&mut self, peak: f64);
    fn values(&self) -> Vec<f64>;
}

/// Runs `$body` for each format, with `$format` as its type.
macro_rules! for_each_format {
    (|$format:ident| $body:expr) => {
        for_each_format!([Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL] |$format| $body)
    };
    ([$($name:ident),*] |$format:ident| $body:expr) => {{
        assert_eq!(eaves::DType::BLOCKS, [$(eaves::DType::$name),*]);
        [$({
            type $format = eaves::$name;
            $body
        }),*]
    }};
}
pub(crate) use for_each_format;

const NAN: [u8; 2] = [0xff; 2];
const INFINITY: [u8; 2] = [0x00, 0x7c];
const ONE: [u8; 2] = [0x00, 0x3c];

pub fn number(bytes: [u8; 2]) -> f64 {
    f16::from_le_bytes(bytes).to_f64()
}

fn half(number: f64) -> [u8; 2] {
    f16::from_f64(number).to_le_bytes()
}

fn bytes<const N: usize>(random: &mut Random) -> [u8; N] {
    std::array::from_fn(|_| random.below(256) as u8)
}

fn codes(nibbles: [u8; 16], fifth_bits: [u8; 4]) -> impl Iterator<Item = u8> {
    let low = [0, 4].into_iter().flat_map(move |shift| nibbles.map(|pair| pair >> shift & 15));
    low.enumerate().map(move |(at, low)| low + 16 * (u32::from_le_bytes(fifth_bits) >> at & 1) as u8)
}

/// ggml rounds the sum to f32.
fn plus(minimum: [u8; 2], product: f64) -> f64 {
    f64::from((product + number(minimum)) as f32)
}

impl Block for Q8_0 {
    fn random(random: &mut Random) -> Self {
        Self { scale: NAN, codes: bytes(random).map(u8::cast_signed) }
    }

    fn set_peak(&mut self, peak: f64) {
        self.scale = half(peak / 128.0);
    }

    fn values(&self) -> Vec<f64> {
        self.codes.iter().map(|&code| number(self.scale) * f64::from(code)).collect()
    }
}

impl Block for Q4_0 {
    fn random(random: &mut Random) -> Self {
        Self { scale: INFINITY, codes: bytes(random) }
    }

    fn set_peak(&mut self, peak: f64) {
        self.scale = half(peak / 8.0);
    }

    fn values(&self) -> Vec<f64> {
        codes(self.codes, [0; 4]).map(|code| number(self.scale) * (f64::from(code) - 8.0)).collect()
    }
}

impl Block for Q4_1 {
    fn random(random: &mut Random) -> Self {
        Self { scale: ONE, minimum: INFINITY, codes: bytes(random) }
    }

    fn set_peak(&mut self, peak: f64) {
        (self.scale, self.minimum) = (half(peak / 9.0), half(-0.7 * peak));
    }

    fn values(&self) -> Vec<f64> {
        codes(self.codes, [0; 4])
            .map(|code| plus(self.minimum, number(self.scale) * f64::from(code)))
            .collect()
    }
}

impl Block for Q5_0 {
    fn random(random: &mut Random) -> Self {
        Self { scale: NAN, fifth_bits: bytes(random), codes: bytes(random) }
    }

    fn set_peak(&mut self, peak: f64) {
        self.scale = half(peak / 16.0);
    }

    fn values(&self) -> Vec<f64> {
        codes(self.codes, self.fifth_bits).map(|code| number(self.scale) * (f64::from(code) - 16.0)).collect()
    }
}

impl Block for Q5_1 {
    fn random(random: &mut Random) -> Self {
        let [scale, minimum] = [[NAN, ONE], [ONE, NAN]][random.below(2)];
        Self { scale, minimum, fifth_bits: bytes(random), codes: bytes(random) }
    }

    fn set_peak(&mut self, peak: f64) {
        (self.scale, self.minimum) = (half(peak / 17.0), half(-peak));
    }

    fn values(&self) -> Vec<f64> {
        let codes = codes(self.codes, self.fifth_bits);
        codes.map(|code| plus(self.minimum, number(self.scale) * f64::from(code))).collect()
    }
}

impl Block for IQ4_NL {
    fn random(random: &mut Random) -> Self {
        Self { scale: INFINITY, codes: bytes(random) }
    }

    fn set_peak(&mut self, peak: f64) {
        self.scale = half(peak / 127.0);
    }

    fn values(&self) -> Vec<f64> {
        let levels = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
        codes(self.codes, [0; 4])
            .map(|code| number(self.scale) * f64::from(levels[usize::from(code)]))
            .collect()
    }
}
