//! What attention and its gradients mean, in f64, one row at a time.

use eaves::Options;

use crate::case::Inputs;
use crate::tensor::Tensor;

/// All row-major. The gradients are zeros unless asked for.
#[derive(Default)]
pub struct Expected {
    pub out: Vec<f64>,
    pub lse: Vec<f64>,
    /// `[B, Hkv, S]`: whether any query sees the key.
    pub seen: Vec<bool>,
    pub d_q: Vec<f64>,
    pub d_k: Vec<f64>,
    pub d_v: Vec<f64>,
    pub d_bias: Vec<f64>,
    pub d_sinks: Vec<f64>,
    /// For each gradient in that order, the root of the summed squares of each element's terms before any of them
    /// cancel: the size that rounding errors are relative to.
    pub term_sizes: [Vec<f64>; 5],
}

struct VisibleKey {
    /// Counted over `[B, Hkv, S]`.
    row: usize,
    logit: f64,
    /// The derivative of the logit by the product of the stored query and key.
    slope: f64,
    /// The most that it could be.
    steepest: f64,
    bias_at: Option<usize>,
    dropout_factor: f64,
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add_scaled(sum: &mut [f64], factor: f64, terms: &[f64]) {
    sum.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
}

fn add_squares(sum: &mut [f64], factor: f64, terms: &[f64]) {
    sum.iter_mut().zip(terms).for_each(|(sum, term)| *sum += (factor * term).powi(2));
}

fn broadcast_index(tensor: &Tensor, index: [usize; 4]) -> usize {
    tensor.shape.iter().zip(index).fold(0, |at, (&size, i)| at * size + i % size)
}

fn entry<T: Copy>(list: &Option<Vec<T>>, index: usize) -> Option<T> {
    list.as_ref().map(|list| list[index % list.len()])
}

/// `upstream` holds the gradients of out and of lse.
pub fn attention(inputs: &Inputs, upstream: Option<(&[f64], &[f64])>) -> Expected {
    let (n, variant) = (inputs.case.sizes, &inputs.case.variant);
    let [q, k, v] = [&inputs.q, &inputs.k, &inputs.v].map(Tensor::values);
    let [mask, bias] = [&inputs.mask, &inputs.bias].map(|t| t.as_ref().map_or(Vec::new(), Tensor::values));
    let dropout = variant.dropout.then(|| inputs.dropout_factors(&Options::new()));
    let [d_q, d_k, d_v, d_bias] = [&q, &k, &v, &bias].map(|input| vec![0.0; input.len()]);
    let (seen, d_sinks) = (vec![false; n.batch * n.kv_heads * n.keys], vec![0.0; n.heads]);
    let mut squares = [&d_q, &d_k, &d_v, &d_bias, &d_sinks].map(Vec::clone);
    let mut result = Expected { seen, d_q, d_k, d_v, d_bias, d_sinks, ..Expected::default() };
    let of_key = |row: usize| row * n.width..(row + 1) * n.width;
    let of_value = |row: usize| row * n.value_width..(row + 1) * n.value_width;

    for row in 0..n.batch * n.heads * n.queries {
        let (item, head, query) = (row / n.queries / n.heads, row / n.queries % n.heads, row % n.queries);
        let kv_head = head / (n.heads / n.kv_heads);
        let kv_len = entry(&inputs.kv_lens, item).unwrap_or(n.keys as i64);
        let position = entry(&inputs.q_offset, item).unwrap_or(kv_len - n.queries as i64) + query as i64;
        let scale = variant.scale.unwrap_or((n.width.max(1) as f64).powf(-0.5));
        let scale = scale * entry(&inputs.k_scale, kv_head).unwrap_or(1.0);
        let v_scale = entry(&inputs.v_scale, kv_head).unwrap_or(1.0);

        let if_visible = |key: usize| {
            let (index, ahead) = ([item, head, query, key], key as i64 - position);
            let bias_at = inputs.bias.as_ref().map(|bias| broadcast_index(bias, index));
            let bias = bias_at.map_or(0.0, |at| bias[at]);
            let hidden = variant.causal && ahead > 0
                || variant.window.0.is_some_and(|left| -ahead > left as i64)
                || variant.window.1.is_some_and(|right| ahead > right as i64)
                || inputs.mask.as_ref().is_some_and(|tensor| mask[broadcast_index(tensor, index)] == 0.0)
                || bias == f64::NEG_INFINITY;
            (!hidden).then(|| {
                let key_row = (item * n.kv_heads + kv_head) * n.keys + key;
                let score = scale * dot(&q[of_key(row)], &k[of_key(key_row)]);
                let capped = variant.softcap.map_or(score, |cap| cap * (score / cap).tanh());
                let alibi = entry(&inputs.alibi_slopes, head).unwrap_or(0.0) * ahead.abs() as f64;
                VisibleKey {
                    row: key_row,
                    logit: capped - alibi + bias,
                    slope: scale * variant.softcap.map_or(1.0, |cap| 1.0 - (capped / cap).powi(2)),
                    steepest: scale,
                    bias_at,
                    dropout_factor: entry(&dropout, row * n.keys + key).unwrap_or(1.0),
                }
            })
        };
        let visible: Vec<_> = (0..kv_len as usize).filter_map(if_visible).collect();
        let sink = entry(&inputs.sinks, head);
        let logits = || visible.iter().map(|key| key.logit).chain(sink);
        let max = logits().fold(f64::NEG_INFINITY, f64::max);
        let sum: f64 = logits().map(|logit| (logit - max).exp()).sum();
        let weight = |logit: f64| (logit - max).exp() / sum;

        let mut out = vec![0.0; n.value_width];
        for key in &visible {
            add_scaled(&mut out, weight(key.logit) * key.dropout_factor * v_scale, &v[of_value(key.row)]);
            result.seen[key.row] = true;
        }
        result.lse.push(max + sum.ln());
        result.out.extend(&out);

        let Some((d_out, d_lse)) = upstream else { continue };
        let d_out = &d_out[of_value(row)];
        let shared = d_lse[row] - dot(d_out, &out);
        result.d_sinks[head] += sink.map_or(0.0, |sink| weight(sink) * shared);
        let row_size =
            (d_lse[row].powi(2) + d_out.iter().zip(&out).map(|(a, b)| (a * b).powi(2)).sum::<f64>()).sqrt();
        squares[4][head] += sink.map_or(0.0, |sink| (weight(sink) * row_size).powi(2));
        for key in &visible {
            let (weight, factor) = (weight(key.logit), key.dropout_factor * v_scale);
            let d_logit = weight * (factor * dot(d_out, &v[of_value(key.row)]) + shared);
            add_scaled(&mut result.d_v[of_value(key.row)], weight * factor, d_out);
            add_scaled(&mut result.d_q[of_key(row)], d_logit * key.slope, &k[of_key(key.row)]);
            add_scaled(&mut result.d_k[of_key(key.row)], d_logit * key.slope, &q[of_key(row)]);
            let size = d_logit.abs() + weight * row_size;
            add_squares(&mut squares[0][of_key(row)], size * key.steepest, &k[of_key(key.row)]);
            add_squares(&mut squares[1][of_key(key.row)], size * key.steepest, &q[of_key(row)]);
            add_squares(&mut squares[2][of_value(key.row)], weight * factor, d_out);
            if let Some(at) = key.bias_at {
                result.d_bias[at] += d_logit;
                squares[3][at] += size * size;
            }
        }
    }
    result.term_sizes = squares.map(|squares| squares.into_iter().map(f64::sqrt).collect());
    result
}
