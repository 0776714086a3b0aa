//! Makes one call between two calls of `mark`, for benchmarks/arm_model.py to trace.
//!
//!     one-call TYPE ROWS KEYS WIDTH

use std::error::Error;
use std::hint::black_box;

use eaves::{Element, Options, Q4_0, Q8_0, View, ViewMut, bf16, f16};

#[unsafe(no_mangle)]
#[inline(never)]
fn mark() {
    black_box(());
}

/// Every row of q is `query`, and every key and value is `key`.
fn attend<Q: Element, K: Element>(query: &[Q], key: &[K], rows: usize, keys: usize) -> eaves::Result<()> {
    let (q, kv, mut out) = (query.repeat(rows), key.repeat(keys), query.repeat(rows));
    let (shape, options) = ([rows, query.len()], Options::new().threads(1));
    let (q, kv) = (View::new(&q, &shape)?, View::new(&kv, &[keys, key.len()])?);
    println!("{}", eaves::explain(&q, &kv, &kv, Q::DTYPE, &options)?.kernel_name);
    // The first call makes the scratch memory.
    for _ in 0..2 {
        eaves::attention(&q, &kv, &kv, ViewMut::new(&mut out, &shape)?, &options)?;
        mark();
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, dtype, rows, keys, width] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: one-call TYPE ROWS KEYS WIDTH".into());
    };
    let (rows, keys, width): (usize, usize, usize) = (rows.parse()?, keys.parse()?, width.parse()?);
    let block: [f32; 32] = std::array::from_fn(|at| at as f32 / 32.0 - 0.5);
    let floats = block.repeat(width / 32);
    let halves = Vec::from_iter(floats.iter().map(|&x| f16::from_f32(x)));
    let brain_floats = Vec::from_iter(floats.iter().map(|&x| bf16::from_f32(x)));
    Ok(match dtype.as_str() {
        "f16" => attend(&halves, &halves, rows, keys),
        "bf16" => attend(&brain_floats, &brain_floats, rows, keys),
        "q8_0" => attend(&floats, &vec![Q8_0::from_f32(&block); width / 32], rows, keys),
        "q4_0" => attend(&floats, &vec![Q4_0::from_f32(&block); width / 32], rows, keys),
        _ => return Err("the types are f16, bf16, q8_0 and q4_0".into()),
    }?)
}
