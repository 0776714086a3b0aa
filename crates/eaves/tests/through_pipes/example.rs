//! Lets the Python tests reach the software models, which the extension lacks. It reads q, k and v, of the shape that its
//! arguments give, and writes the output, all as f32. `EAVES_KERNEL` names the kernel.

use std::io::{Read, Write, stdin, stdout};

use eaves::{Options, View, ViewMut};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let shape = std::env::args().skip(1).map(|size| size.parse()).collect::<Result<Vec<usize>, _>>()?;
    let mut bytes = Vec::new();
    stdin().read_to_end(&mut bytes)?;
    let numbers = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(f32::from_ne_bytes));
    let mut out = vec![0_f32; numbers.len() / 3];
    let [q, k, v] = [0, 1, 2].map(|index| View::new(&numbers[index * out.len()..][..out.len()], &shape));
    eaves::attention(&q?, &k?, &v?, ViewMut::new(&mut out, &shape)?, &Options::new())?;
    Ok(stdout().write_all(&Vec::from_iter(out.into_iter().flat_map(f32::to_ne_bytes)))?)
}
