//! Finds what this CPU has. Microkernels are handed out here and nowhere else, which is what makes them safe to call.

use std::sync::OnceLock;

use half::f16;

use super::compiled::*;
use super::{Backend, Geometry, Isa, Kernel, Maps, Microkernels, Packing, Routines, kernels};
use crate::base::block::{BLOCK, Q8_0};
use crate::base::{Element, Matrix, Result, Rows, Tensor, View};
use crate::micro::gemm::quads::STEPS;
use crate::micro::parts::MOST_PARTS;
use crate::micro::{DECODE_TILE, Gemm, Lookahead, PackedQueries, Pairing, Split, Stream};
use crate::simd::MAX_LANES;

/// The f64 loops, which every CPU runs.
pub(super) static DOUBLE: Isa<f64> = Isa::new(&double::ROUTINES, double::GEOMETRY, &double::MICROKERNELS);

/// `None` where this CPU cannot run the back end.
pub(super) fn isa(backend: Backend) -> Option<&'static Isa<f32>> {
    static DETECTED: [OnceLock<Option<Isa<f32>>>; Backend::ALL.len()] =
        [const { OnceLock::new() }; Backend::ALL.len()];
    DETECTED[backend as usize].get_or_init(|| detect(backend)).as_ref()
}

pub(crate) static DOUBLE_MAPS: &Maps<f64> = &double::MAPS;

/// An error where this CPU cannot run the back end.
pub(crate) fn maps(backend: Backend) -> Result<&'static Maps<f32>> {
    backend.isa()?;
    Ok(match backend {
        #[cfg(target_arch = "x86_64")]
        Backend::Avx512 => &avx512::MAPS,
        #[cfg(target_arch = "x86_64")]
        Backend::Avx2 => &avx2::MAPS,
        #[cfg(target_arch = "aarch64")]
        Backend::Neon => &neon::MAPS,
        _ => &portable::MAPS,
    })
}

fn detect(backend: Backend) -> Option<Isa<f32>> {
    let (routines, geometry) = match backend {
        #[cfg(target_arch = "x86_64")]
        Backend::Avx512 => (&avx512::ROUTINES, avx512::GEOMETRY),
        #[cfg(target_arch = "x86_64")]
        Backend::Avx2 => (&avx2::ROUTINES, avx2::GEOMETRY),
        #[cfg(target_arch = "aarch64")]
        Backend::Neon => (&neon::ROUTINES, neon::GEOMETRY),
        Backend::Portable => (&portable::ROUTINES, portable::GEOMETRY),
        _ => return None,
    };
    // A back end's routines have the target features of its floats.
    let supported = |kernel: &Kernel| kernel.microkernels.filter(|_| (kernel.is_supported)());
    let mut isa = Isa::new(routines, geometry, supported(geometry.floats)?);
    for &kernel in
        kernels::ALL.iter().filter(|&&kernel| kernel.backend == backend && kernel != geometry.floats)
    {
        if let Some(microkernels) = supported(kernel).filter(|&found| gives_known_answer(kernel, found)) {
            isa.others[isa.geometry.add(kernel, (kernel.is_faster)())] = Some(microkernels);
        }
    }
    Some(isa)
}

impl<T> Isa<T> {
    const fn new(
        routines: &'static Routines<T>,
        geometry: Geometry,
        floats: &'static Microkernels<T>,
    ) -> Self {
        Self { routines, geometry, floats, others: [None; _] }
    }
}

/// Tries a product on small integers, which it must get exactly. Few machines can test some of them.
fn gives_known_answer(kernel: &Kernel, microkernels: &Microkernels<f32>) -> bool {
    match kernel.packing {
        Packing::Int16Bytes => {
            decodes_rightly(microkernels, &[Q8_0 { scale: f16::ONE.to_le_bytes(), codes: [-3; _] }])
        }
        Packing::F16 => decodes_rightly(microkernels, &[f16::from_f32_const(-3.0); BLOCK]),
        Packing::Int8Quads => multiplies_rightly(microkernels) && multiplies_bytes_rightly(microkernels),
        Packing::TwoParts | Packing::ThreeParts => {
            multiplies_parts_rightly(microkernels, kernel.product().parts())
        }
        Packing::Floats | Packing::Bf16Pairs | Packing::Bf16Squares | Packing::Int16Pairs => {
            multiplies_rightly(microkernels)
        }
    }
}

/// Multiplies a number that needs all its parts with two, and two with it.
fn multiplies_parts_rightly(microkernels: &Microkernels<f32>, parts: usize) -> bool {
    const WIDTH: usize = MAX_LANES;
    let number: f32 = [1.0, 1.0 / 512.0, 1.0 / 262_144.0][..parts].iter().sum();
    let Some(overlap) = microkernels.overlap() else { return false };
    let (mut split, mut result) = ([[0.0; MOST_PARTS * WIDTH]; 2], [0.0; WIDTH]);
    for (data, pair) in split.iter_mut().zip([[number, 2.0], [2.0, number]]) {
        let from = pair.map(|half| [half; WIDTH]);
        let pairing = Pairing { from: from.as_flattened(), stride: 0, apart: WIDTH, scales: None };
        overlap.split(&pairing, 1.0, &mut Split { data, parts, apart: WIDTH }, [1, WIDTH]);
    }
    let operands: [_; MOST_PARTS] = std::array::from_fn(|part| {
        [
            Matrix::new(&split[0][part * WIDTH..], 1, 1, 1),
            Matrix::new(&split[1][part * WIDTH..], 1, WIDTH, WIDTH),
        ]
    });
    let gemm = &mut Gemm::strided(operands[0][0], operands[0][1], &mut result);
    overlap.run((Some((gemm, &operands[1..parts])), None), &mut Lookahead::none());
    result == [4.0 * number; _]
}

/// The key is a block's worth of -3, and each query one of 127.
fn multiplies_bytes_rightly(microkernels: &Microkernels<f32>) -> bool {
    let key = [Q8_0 { scale: f16::ONE.to_le_bytes(), codes: [-3; _] }];
    let Ok(view) = View::new(&key, &[1, 1]) else { return false };
    let (quads, mut q, mut k, mut scores) =
        (microkernels.quads(), [127.0; BLOCK * MAX_LANES], [0.0; STEPS], [0.0; MAX_LANES]);
    quads.pack_keys(Rows::new().run(&Tensor::whole(&view).item(0), 0, 0..1), &mut k);
    quads.pack_queries(&mut q, MAX_LANES);
    let mut gemm = Gemm::new(Matrix::new(&k, 1, STEPS, STEPS), &q, &mut scores, MAX_LANES);
    quads.multiply(&mut gemm, view.dtype(), &mut Lookahead::none());
    scores == [-3.0 * 127.0 * BLOCK as f32; _]
}

/// The key is a block's worth of -3.
fn decodes_rightly<E: Element>(microkernels: &Microkernels<f32>, key: &[E]) -> bool {
    let Ok(view) = View::new(key, &[1, key.len()]) else { return false };
    let (mut q, mut scores): ([f32; BLOCK], _) =
        (std::array::from_fn(|at| 31.0 * at as f32 - 300.0), [0.0; DECODE_TILE]);
    let (answer, mut rows) = (-3.0 * q.iter().sum::<f32>(), Rows::new());
    let keys =
        Stream { rows: rows.run(&Tensor::whole(&view).item(0), 0, 0..1), factor: 1.0, finite_only: false };
    microkernels.round_in_place(&mut q);
    microkernels.gemv_qk(
        &keys,
        &PackedQueries { data: &q, factors: &[1.0] },
        &mut scores,
        &mut Lookahead::none(),
    );
    scores[0] == answer
}

fn multiplies_rightly(paired: &Microkernels<f32>) -> bool {
    const WIDTH: usize = MAX_LANES;
    let from: [f32; 2 * WIDTH] = std::array::from_fn(|index| index as f32 - 5.0);
    let (mut pairs, mut result) = ([0.0; WIDTH], [0.0; WIDTH]);
    paired.pack_pairs(&Pairing { from: &from, stride: 0, apart: WIDTH, scales: None }, &mut pairs, WIDTH);
    paired.multiply(
        &mut Gemm::new(Matrix::new(&pairs, 1, 1, 1), &pairs, &mut result, WIDTH),
        &mut Lookahead::none(),
    );
    (0..WIDTH).all(|lane| result[lane] == from[0] * from[lane] + from[WIDTH] * from[WIDTH + lane])
}
