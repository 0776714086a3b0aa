//! Each microkernel by itself, on operands of a usual size that stay in L1 or L2, for a benchmark to time.

use half::{bf16, f16};

use super::{Backend, Isa, KEY_TILE, OverlapRoutines, Packing, Product};
use crate::base::block::{BLOCK, Q8_0};
use crate::base::{DType, Matrix, Result, Rows, Tensor, View};
use crate::micro::gemm::quads::STEPS;
use crate::micro::parts::MOST_PARTS;
use crate::micro::{
    DECODE_TILE, Exponentiation, Gemm, Lookahead, MAX_STRIP, OnlineSoftmax, PackedQueries, Pairing, Split,
    Stream, Weighing,
};

/// The width of a key, and of a value.
const WIDTH: usize = 64;
/// The queries in decode's loops.
const ROWS: usize = 4;

/// One microkernel with its operands.
pub struct Load {
    /// The microkernel, and what it works on.
    pub name: String,
    /// What one run does: multiply-adds for a product, and else elements.
    pub items: usize,
    /// Runs it once.
    pub run: Box<dyn FnMut()>,
}

/// The loads of a back end that this CPU runs.
pub fn microkernels(backend: Backend) -> Result<Vec<Load>> {
    let isa: &'static Isa<f32> = backend.isa()?;
    let (routines, strip, mut loads) = (isa.routines, isa.geometry.floats.strip, Vec::new());
    let mut add = |name: &str, items, run| loads.push(Load { name: name.to_owned(), items, run });
    let ones = |count: usize| vec![1_f32; count];

    for kernel in isa.geometry.kernels().filter(|kernel| kernel.prefills()) {
        let (name, strip, product, packing) = (kernel.name, kernel.strip, kernel.product(), kernel.packing);
        let kernel = isa.microkernels(kernel);
        if let Some(overlap) = kernel.overlap() {
            add(
                &format!("PV beside softmax {name}"),
                KEY_TILE * WIDTH * strip,
                overlapped(overlap, product.parts(), strip),
            );
            continue;
        }
        if packing == Packing::Int8Quads {
            let depth = WIDTH / BLOCK * STEPS;
            let (a, b, mut c) = (ones(KEY_TILE * depth), ones(depth * strip), ones(KEY_TILE * strip));
            let run = move || {
                let gemm = &mut Gemm::new(Matrix::new(&a, KEY_TILE, depth, depth), &b, &mut c, strip);
                kernel.quads().multiply(gemm, DType::Q8_0, &mut Lookahead::none());
            };
            add(&format!("gemm QK {name}"), KEY_TILE * WIDTH * strip, Box::new(run));
            continue;
        }
        for (form, rows, depth) in [("QK", KEY_TILE, WIDTH), ("PV", WIDTH, KEY_TILE)] {
            let (items, depth) = (rows * depth * strip, depth / product.per_lane());
            let (a, b, mut c) = (ones(rows * depth), ones(depth * strip), ones(rows * strip));
            let run = move || {
                let a = match form == "QK" || packing == Packing::Bf16Squares {
                    true => Matrix::new(&a, rows, depth, depth),
                    false => Matrix::new(&a, depth, rows, rows).transposed(),
                };
                kernel.multiply(&mut Gemm::new(a, &b, &mut c, strip), &mut Lookahead::none());
            };
            add(&format!("gemm {form} {name}"), items, Box::new(run));
        }
        if product.per_lane() == 2 {
            let (from, mut to) = (ones(KEY_TILE * strip), ones(KEY_TILE / 2 * strip));
            let run = move || {
                kernel.pack_pairs(
                    &Pairing { from: &from, stride: 2 * strip, apart: strip, scales: None },
                    &mut to,
                    strip,
                );
            };
            add(&format!("pack_pairs {name}"), KEY_TILE * strip, Box::new(run));
        }
    }

    let tile = KEY_TILE * strip;
    let on_tile = |run: fn(&Isa<f32>, &mut [f32], usize)| {
        let mut scores = ones(tile);
        Box::new(move || run(isa, &mut scores, strip))
    };
    let exponentiate = |isa: &Isa<f32>, scores: &mut [f32], width| {
        isa.routines.exponentiate(scores, width, &mut { OnlineSoftmax::EMPTY }, &mut [1.0; MAX_STRIP]);
    };
    add("exponentiate", tile, on_tile(exponentiate));
    add(
        "column_max",
        tile,
        on_tile(|isa, scores, width| isa.routines.column_max(scores, width, &mut [0.0; MAX_STRIP])),
    );
    add("softcap", tile, on_tile(|isa, scores, _| isa.routines.softcap(scores, 30.0)));
    let (from, mut to) = (ones(strip * WIDTH), ones(strip * WIDTH));
    add("transpose", strip * WIDTH, Box::new(move || routines.transpose(&from, strip, WIDTH, &mut to)));

    static FLOATS: [f32; DECODE_TILE * WIDTH] = [1.0; _];
    static BF16: [bf16; DECODE_TILE * WIDTH] = [bf16::ONE; _];
    static F16: [f16; DECODE_TILE * WIDTH] = [f16::ONE; _];
    static BLOCKS: [Q8_0; DECODE_TILE * WIDTH / BLOCK] = [Q8_0 { scale: [0, 0x3c], codes: [1; _] }; _];
    for (view, paired) in [
        (View::new(&FLOATS, &[DECODE_TILE, WIDTH])?, None),
        (View::new(&BF16, &[DECODE_TILE, WIDTH])?, Some(Product::Bf16)),
        (View::new(&F16, &[DECODE_TILE, WIDTH])?, Some(Product::F16)),
        (View::new(&BLOCKS, &[DECODE_TILE, WIDTH / BLOCK])?, Some(Product::Int16)),
    ] {
        let (dtype, plane) = (view.dtype(), Tensor::whole(&view).item(0));
        let listed = || {
            let mut rows = Rows::new();
            rows.run(&plane, 0, 0..DECODE_TILE);
            rows
        };
        let (rows, mut to) = (listed(), ones(DECODE_TILE * WIDTH));
        add(
            &format!("widen {dtype}"),
            to.len(),
            Box::new(move || routines.widen(&rows, 1.0, &mut to, WIDTH)),
        );
        let floats =
            (routines.converts_on_load && !dtype.is_block() || dtype == DType::F32).then_some(Product::Float);
        let reads = |product| [floats, paired].contains(&Some(product));
        for kernel in isa.geometry.kernels().filter(|kernel| kernel.decodes && reads(kernel.product())) {
            let name = format!("{dtype} on {kernel}");
            let (kernel, items) = (isa.microkernels(kernel), ROWS * DECODE_TILE * WIDTH);
            let (rows, q, mut scores) = (listed(), ones(ROWS * WIDTH), ones(ROWS * DECODE_TILE));
            let run = move || {
                let q = PackedQueries { data: &q, factors: &[1.0; ROWS] };
                kernel.gemv_qk(&stream(&rows), &q, &mut scores, &mut Lookahead::none())
            };
            add(&format!("gemv_qk {name}"), items, Box::new(run));
            let (rows, mut weights, mut out) = (listed(), ones(ROWS * DECODE_TILE), ones(ROWS * WIDTH));
            let run = move || {
                let mut weighing = Weighing { weights: &mut weights, queries: ROWS, out: &mut out };
                kernel.gemv_pv(&stream(&rows), &mut weighing, &mut Lookahead::none());
            };
            add(&format!("gemv_pv {name}"), items, Box::new(run));
        }
    }
    Ok(loads)
}

fn overlapped(overlap: &'static OverlapRoutines<f32>, parts: usize, width: usize) -> Box<dyn FnMut()> {
    let (pairs, scores) = (KEY_TILE / 2, vec![1.0; KEY_TILE * width]);
    let (a, mut sums, mut data) =
        (vec![1.0; WIDTH * pairs], vec![0.0; WIDTH * width], vec![0.0; parts * pairs * width]);
    Box::new(move || {
        let operands =
            [[Matrix::new(&a, WIDTH, pairs, pairs), Matrix::new(&scores, pairs, width, width)]; MOST_PARTS];
        let job = &mut Exponentiation {
            scores: &scores,
            width,
            weights: Split { data: &mut data, parts, apart: pairs * width },
            state: &mut { OnlineSoftmax::EMPTY },
            max_then_rescale: &mut [1.0; MAX_STRIP],
        };
        let gemm = &mut Gemm::strided(operands[0][0], operands[0][1], &mut sums);
        overlap.run((Some((gemm, &operands[1..parts])), Some(job)), &mut Lookahead::none());
    })
}

fn stream<'a>(rows: &'a Rows<'a>) -> Stream<'a, f32> {
    Stream { rows, factor: 1.0, finite_only: false }
}
