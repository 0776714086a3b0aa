//! A prompt in one causal call, then the same tokens one at a time from a cache.
//!
//! Run with `cargo run --release --example generate`.

use eaves::{DType, KvCache, Options, View, ViewMut};

const HEADS: usize = 4;
const TOKENS: usize = 100;
const WIDTH: usize = 64;

fn main() -> eaves::Result<()> {
    // Activations as a projection leaves them, [token, head, width], viewed as [1, head, token, width].
    let x: Vec<f32> = (0..TOKENS * HEADS * WIDTH).map(|i| (i as f32).sin()).collect();
    let strides = [0, WIDTH as isize, (HEADS * WIDTH) as isize, 1];
    let tokens = |first, count| View::strided(&x, first * HEADS * WIDTH, &[1, HEADS, count, WIDTH], &strides);
    let options = Options::new().causal(true).window(Some(31), None);

    let prompt = tokens(0, TOKENS)?;
    let mut prefilled = vec![0.0_f32; x.len()];
    let out = ViewMut::strided(&mut prefilled, 0, prompt.shape(), &strides)?;
    eaves::attention(&prompt, &prompt, &prompt, out, &options)?;
    println!("{}", eaves::explain(&prompt, &prompt, &prompt, DType::F32, &options)?);

    let mut cache = KvCache::new(1, HEADS, WIDTH, WIDTH, DType::F32)?;
    let mut decoded = vec![0.0_f32; x.len()];
    for (position, out) in decoded.chunks_mut(HEADS * WIDTH).enumerate() {
        let token = tokens(position, 1)?;
        cache.append(&token, &token, None)?;
        cache.attend(&token, ViewMut::new(out, token.shape())?, &options)?;
    }

    let difference = prefilled.iter().zip(&decoded).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    println!("prefill and decode differ by at most {difference:.1e}");
    assert!(difference < 1e-5);
    Ok(())
}
