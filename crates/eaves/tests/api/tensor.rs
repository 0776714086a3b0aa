//! Owned test arrays of any element type and layout, each against a guard page.

use eaves::{DType, F8E4M3, F8E5M2, View, ViewMut, bf16, f16};

use crate::guarded::Guarded;

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) % limit as u64) as usize
    }

    pub fn between(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * self.below(1 << 30) as f64 / f64::from(1 << 30)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Layout {
    #[default]
    RowMajor,
    /// `[B, L, H, E]` in memory, as a projection leaves it.
    HeadsInside,
    /// The last two axes swapped in memory.
    Transposed,
    /// Every stride negative.
    Reversed,
    /// Unused elements, which hold NaN, between all neighbours.
    Gapped,
}

macro_rules! storage {
    ($($dtype:ident($rust:ty): $narrow:expr, $widen:expr;)*) => {
        #[derive(Clone)]
        enum Storage { $($dtype(Guarded<$rust>)),* }

        impl Storage {
            fn new(dtype: DType, values: &[f64]) -> Self {
                match dtype {
                    $(DType::$dtype => Self::$dtype(values.iter().copied().map($narrow).collect()),)*
                    _ => panic!("no storage for {dtype}"),
                }
            }

            fn get(&self, at: usize) -> f64 {
                match self { $(Self::$dtype(data) => $widen(data[at])),* }
            }
        }

        impl Tensor {
            pub fn view(&self) -> View<'_> {
                match &self.storage {
                    $(Storage::$dtype(data) => View::strided(data, self.offset, &self.shape, &self.strides)),*
                }
                .unwrap()
            }

            pub fn view_mut(&mut self) -> ViewMut<'_> {
                match &mut self.storage {
                    $(Storage::$dtype(data) => ViewMut::strided(data, self.offset, &self.shape, &self.strides)),*
                }
                .unwrap()
            }
        }
    };
}

storage! {
    F64(f64): |x| x, |x| x;
    F32(f32): |x| x as f32, f64::from;
    BF16(bf16): bf16::from_f64, bf16::to_f64;
    F16(f16): f16::from_f64, f16::to_f64;
    F8E4M3(F8E4M3): |x| F8E4M3::from_f32(x as f32), |x: F8E4M3| f64::from(x.to_f32());
    F8E5M2(F8E5M2): |x| F8E5M2::from_f32(x as f32), |x: F8E5M2| f64::from(x.to_f32());
    Bool(bool): |x| x != 0.0, f64::from;
    I32(i32): |x| x as i32, f64::from;
    I64(i64): |x| x as i64, |x| x as f64;
}

#[derive(Clone)]
pub struct Tensor {
    pub dtype: DType,
    pub shape: Vec<usize>,
    storage: Storage,
    offset: usize,
    strides: Vec<isize>,
}

impl Tensor {
    /// Holds `values`, given in row-major order and rounded to `dtype`.
    pub fn new(dtype: DType, shape: &[usize], layout: Layout, values: &[f64]) -> Self {
        let rank = shape.len();
        let mut order: Vec<usize> = (0..rank).collect();
        match layout {
            Layout::HeadsInside if rank > 2 => order.swap(rank - 3, rank - 2),
            Layout::Transposed if rank > 1 => order.swap(rank - 2, rank - 1),
            _ => {}
        }
        let gap = usize::from(layout == Layout::Gapped);
        let (mut strides, mut len) = (vec![0; rank], 1 + gap);
        for &axis in order.iter().rev() {
            strides[axis] = if layout == Layout::Reversed { -(len as isize) } else { len as isize };
            len = len * shape[axis].max(1) + gap;
        }
        let offset = if layout == Layout::Reversed { len - 1 } else { 0 };
        let (places, mut stored) = (places(shape, &strides, offset), vec![f64::NAN; len]);
        assert_eq!(places.len(), values.len());
        places.into_iter().zip(values).for_each(|(at, &value)| stored[at] = value);
        Self { dtype, shape: shape.into(), storage: Storage::new(dtype, &stored), offset, strides }
    }

    /// With axes in any order and direction, gaps that hold NaN, and zero strides if `repeats`. Its first and
    /// last stored elements are both in use.
    pub fn scattered(
        dtype: DType,
        shape: &[usize],
        repeats: bool,
        random: &mut Random,
        value: impl Fn(&mut Random) -> f64,
    ) -> Self {
        let mut order: Vec<usize> = (0..shape.len()).rev().collect();
        for _ in 0..random.below(3).min(order.len()) {
            order.swap(random.below(shape.len()), random.below(shape.len()));
        }
        let (mut strides, mut offset, mut len) = (vec![0; shape.len()], 0, 1);
        for axis in order {
            if !(repeats && random.below(8) == 0) {
                let (step, backwards) = (len + usize::from(random.below(6) == 0), random.below(6) == 0);
                let reach = shape[axis].saturating_sub(1) * step;
                strides[axis] = if backwards { -(step as isize) } else { step as isize };
                (offset, len) = (offset + if backwards { reach } else { 0 }, len + reach);
            }
        }
        let mut stored = vec![f64::NAN; len];
        places(shape, &strides, offset).into_iter().for_each(|at| stored[at] = value(random));
        Self { dtype, shape: shape.into(), storage: Storage::new(dtype, &stored), offset, strides }
    }

    pub fn dense(dtype: DType, shape: &[usize], values: &[f64]) -> Self {
        Self::new(dtype, shape, Layout::RowMajor, values)
    }

    pub fn from_fn(dtype: DType, shape: &[usize], layout: Layout, value: impl FnMut(usize) -> f64) -> Self {
        Self::new(dtype, shape, layout, &(0..shape.iter().product()).map(value).collect::<Vec<_>>())
    }

    pub fn full(dtype: DType, shape: &[usize], value: f64) -> Self {
        Self::from_fn(dtype, shape, Layout::RowMajor, |_| value)
    }

    /// An output in which any element left unwritten shows.
    pub fn nan(dtype: DType, shape: &[usize], layout: Layout) -> Self {
        Self::from_fn(dtype, shape, layout, |_| f64::NAN)
    }

    pub fn random(dtype: DType, shape: &[usize], layout: Layout, random: &mut Random) -> Self {
        Self::from_fn(dtype, shape, layout, |_| random.between(-1.5, 1.5))
    }

    /// In row-major order.
    pub fn values(&self) -> Vec<f64> {
        places(&self.shape, &self.strides, self.offset).into_iter().map(|at| self.storage.get(at)).collect()
    }

    pub fn bits(&self) -> Vec<u64> {
        self.values().into_iter().map(|x| if x.is_nan() { u64::MAX } else { x.to_bits() }).collect()
    }

    fn rounding(&self) -> f64 {
        match self.dtype {
            DType::BF16 => 1.0 / 256.0,
            DType::F16 => 1.0 / 2048.0,
            DType::F32 => f64::from(f32::EPSILON) / 2.0,
            _ => 0.0,
        }
    }

    /// Checks the RMS error against that of `scale`, times `tolerance`, plus the elements' own rounding. NaN and
    /// infinities must match.
    #[track_caller]
    pub fn assert_rms_close(&self, what: &str, want: &[f64], scale: &[f64], tolerance: f64) {
        self.assert_close(what, want, |_| f64::MAX);
        let errors: Vec<_> = self.values().iter().zip(want).map(|(got, want)| got - want).collect();
        // f16's steps stop shrinking at 2^-24.
        let floor = if self.dtype == DType::F16 { 3e-8 } else { 0.0 };
        let (error, allowed) = (rms(&errors), tolerance * rms(scale) + self.rounding() * rms(want) + floor);
        assert!(error <= allowed, "{what}: the RMS error is {error:e}, but may be {allowed:e}");
    }

    /// Checks each element to `tolerance(index)` plus its own rounding. NaN and infinities must match.
    #[track_caller]
    pub fn assert_close(&self, what: &str, want: &[f64], tolerance: impl Fn(usize) -> f64) {
        let (got, rounding) = (self.values(), self.rounding());
        assert_eq!(got.len(), want.len(), "{what}");
        for (index, (&got, &want)) in got.iter().zip(want).enumerate() {
            let allowed = tolerance(index) + rounding * want.abs() + rounding * 1e-3;
            let close = want.is_finite() && (got - want).abs() <= allowed;
            let same = got == want || got.is_nan() && want.is_nan();
            assert!(close || same, "{what}: element {index} of {:?} is {got}, not {want}", self.shape);
        }
    }
}

/// Of the finite ones.
pub fn rms(values: &[f64]) -> f64 {
    let squares = values.iter().filter(|value| value.is_finite()).map(|value| value * value);
    (squares.sum::<f64>() / values.len().max(1) as f64).sqrt()
}

fn places(shape: &[usize], strides: &[isize], offset: usize) -> Vec<usize> {
    shape.iter().zip(strides).fold(vec![offset], |outer, (&size, &stride)| {
        let along = |start: usize| (0..size as isize).map(move |i| start.wrapping_add_signed(i * stride));
        outer.into_iter().flat_map(along).collect()
    })
}
