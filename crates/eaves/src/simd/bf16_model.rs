//! Software models of `vdpbf16ps` and of AMX, so that their kernels are tested on CPUs and emulators without them.

use std::array::from_fn;
use std::cell::Cell;

use super::portable::Portable;
use super::{MatrixUnit, Multiply, Pairs, Round, Squares, UnitConfig};
use crate::base::dtype::f32_to_bf16;

fn high(pair: f32) -> f32 {
    f32::from_bits(pair.to_bits() & 0xffff_0000)
}

fn low(pair: f32) -> f32 {
    f32::from_bits(pair.to_bits() << 16)
}

pub(crate) struct Model;

impl Multiply<Portable<f32>> for Model {
    /// Two fused multiply-adds, of the high halves and then of the low ones.
    unsafe fn mul_add(_: Portable<f32>, a: [f32; 4], b: [f32; 4], sum: [f32; 4]) -> [f32; 4] {
        from_fn(|i| low(a[i]).mul_add(low(b[i]), high(a[i]).mul_add(high(b[i]), sum[i])))
    }
}

/// The eight bf16 numbers of a vector, as they lie in memory.
fn halves(vector: [f32; 4]) -> [u32; 8] {
    from_fn(|i| vector[i / 2].to_bits() >> (i % 2 * 16) & 0xffff)
}

impl Round<Portable<f32>> for Model {
    unsafe fn round(simd: Portable<f32>, [a, b, c, d]: [f32; 4], [e, f, g, h]: [f32; 4]) -> [f32; 4] {
        // SAFETY: the model needs no instructions.
        unsafe { Self::pair(simd, [a, c, e, g], [b, d, f, h]) }
    }
}

impl Pairs<Portable<f32>> for Model {
    const INTEGER: bool = false;

    fn interleave(_: Portable<f32>, low: [f32; 4], high: [f32; 4]) -> [[f32; 4]; 2] {
        let (low, high) = (halves(low), halves(high));
        [0, 4].map(|first| from_fn(|i| f32::from_bits(high[first + i] << 16 | low[first + i])))
    }

    fn in_order(_: Portable<f32>, first: [f32; 4], second: [f32; 4]) -> [[f32; 4]; 2] {
        [first, second]
    }

    unsafe fn pair(_: Portable<f32>, low: [f32; 4], high: [f32; 4]) -> [f32; 4] {
        let bits = |value| u32::from(f32_to_bf16(value));
        from_fn(|i| f32::from_bits(bits(high[i]) << 16 | bits(low[i])))
    }
}

/// AMX with squares of four lines.
#[derive(Default)]
pub(crate) struct MatrixModel {
    a: [[f32; 4]; 8],
    b: [[f32; 8]; 4],
    sums: [[f32; 8]; 8],
}

thread_local!(static CONFIGURED: Cell<UnitConfig> = const { Cell::new([0; 8]) });

impl MatrixUnit<Portable<f32>> for MatrixModel {
    const CONFIG: UnitConfig = [1; 8];

    unsafe fn configure(config: &UnitConfig) -> UnitConfig {
        CONFIGURED.replace(*config)
    }

    unsafe fn clear(&mut self) {
        self.sums = Default::default();
    }

    unsafe fn accumulate(&mut self, a: Squares<f32>, b: Squares<f32>, two: [bool; 2]) {
        let [rows, lanes] = two.map(|two| if two { 8 } else { 4 });
        // SAFETY: the caller's promise.
        unsafe {
            let at = |from: Squares<f32>, line, column| {
                *from.origin.offset(line as isize * from.stride).add(column)
            };
            self.a = from_fn(|row| from_fn(|step| if row < rows { at(a, row, step) } else { f32::NAN }));
            self.b = from_fn(|step| from_fn(|lane| if lane < lanes { at(b, step, lane) } else { f32::NAN }));
            self.repeat();
        }
    }

    /// The low and the high halves are each summed from zero.
    unsafe fn repeat(&mut self) {
        assert_eq!(CONFIGURED.get(), Self::CONFIG);
        for (a, sums) in self.a.iter().zip(&mut self.sums) {
            for (lane, sum) in sums.iter_mut().enumerate() {
                let dot = |half: fn(f32) -> f32| {
                    a.iter().zip(&self.b).fold(0.0, |sum, (&a, b)| half(a).mul_add(half(b[lane]), sum))
                };
                *sum += dot(low) + dot(high);
            }
        }
    }

    unsafe fn store(&mut self, to: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe { to.cast::<[[f32; 8]; 8]>().write(self.sums) }
    }

    unsafe fn load_first(_: Portable<f32>, from: *const f32, count: usize) -> [f32; 4] {
        // SAFETY: the caller's promise.
        from_fn(|lane| if lane < count { unsafe { *from.add(lane) } } else { 0.0 })
    }
}
