//! The delta rule and the convolution in ggml's layouts, against their definitions.

use eaves::DType;

use super::graphs::{Data, Graph, noise};

const WIDTH: usize = 20;
const HEADS: usize = 4;
const ITEMS: usize = 2;

#[derive(Clone, Copy, Debug)]
pub struct Rule {
    key_heads: usize,
    tokens: usize,
    decays: usize,
    snapshots: usize,
}

pub const RULE: Rule = Rule { key_heads: 2, tokens: 5, decays: 1, snapshots: 1 };

impl Rule {
    pub fn graph(&self) -> Graph {
        let floats = |[width, heads]: [usize; 2], number: &dyn Fn(usize) -> f32| {
            Some(Data::new(DType::F32, [width, heads, self.tokens, ITEMS], number))
        };
        Graph {
            name: "GATED_DELTA_NET",
            sizes: [WIDTH * HEADS, ITEMS * (self.tokens + self.snapshots * WIDTH), 1, 1],
            parameters: vec![self.snapshots as u32],
            sources: vec![
                floats([WIDTH, self.key_heads], &noise(1)),
                floats([WIDTH, self.key_heads], &|index| noise(2)(index) / 3.0),
                floats([WIDTH, HEADS], &noise(3)),
                floats([self.decays, HEADS], &|index| -noise(4)(index).abs()),
                floats([1, HEADS], &|index| noise(5)(index).abs()),
                Some(Data::new(DType::F32, [WIDTH, WIDTH, HEADS, ITEMS], noise(6))),
            ],
        }
    }

    fn expected(&self, graph: &Graph) -> Vec<f64> {
        let [Some(q), Some(k), Some(v), Some(g), Some(beta), Some(initial)] = &graph.sources[..] else {
            unreachable!()
        };
        let mut out = vec![f64::NAN; graph.sizes.iter().product()];
        let (outputs, states) = out.split_at_mut(ITEMS * self.tokens * HEADS * WIDTH);
        // A row of ggml's state is a column of the rule's, and each goes its own way.
        for index in 0..ITEMS * HEADS * WIDTH {
            let (item, head, column) = (index / WIDTH / HEADS, index / WIDTH % HEADS, index % WIDTH);
            let mut state: Vec<f64> = initial.row([column, head, item]).iter().map(|&x| x.into()).collect();
            let dot = |state: &[f64], row: &[f32]| {
                state.iter().zip(row).map(|(a, &b)| a * f64::from(b)).sum::<f64>()
            };
            for token in 0..self.tokens {
                let [q, k] = [q, k].map(|data| data.row([head % self.key_heads, token, item]));
                let [v, g, beta] = [v, g, beta].map(|data| data.row([head, token, item]));
                state.iter_mut().zip(g.iter().cycle()).for_each(|(x, &g)| *x *= f64::from(g).exp());
                let written = f64::from(beta[0]) * (f64::from(v[column]) - dot(&state, k));
                state.iter_mut().zip(k).for_each(|(x, &k)| *x += f64::from(k) * written);
                outputs[((item * self.tokens + token) * HEADS + head) * WIDTH + column] =
                    dot(&state, q) / (WIDTH as f64).sqrt();
                let back = self.tokens - 1 - token;
                if back < self.snapshots {
                    states[(back * ITEMS * HEADS * WIDTH + index) * WIDTH..][..WIDTH].copy_from_slice(&state);
                }
            }
        }
        out
    }
}

#[test]
fn the_delta_rule_with_its_snapshots() {
    for (tokens, snapshots) in [(1, 1), (70, 1), (1, 3), (3, 3), (9, 4)] {
        for (key_heads, decays) in [(HEADS, 1), (2, 1), (1, WIDTH)] {
            let rule = Rule { key_heads, tokens, decays, snapshots };
            let mut graph = rule.graph();
            graph.check(&rule.expected(&graph), &rule);
        }
    }
}

#[test]
fn the_delta_rule_of_a_ggml_without_the_parameter() {
    let mut graph = Graph { parameters: vec![], ..RULE.graph() };
    let expected = RULE.expected(&graph);
    graph.check(&expected, &"square states");
    graph.sources[5].as_mut().unwrap().sizes = [WIDTH * WIDTH * HEADS, 1, ITEMS, 1];
    graph.check(&expected, &"flat states");
}

pub fn convolution(taps: usize, channels: usize, tokens: usize) -> Graph {
    let sizes = [[taps - 1 + tokens, channels, ITEMS, 1], [taps, channels, 1, 1]];
    let sources = sizes.map(|sizes| Some(Data::new(DType::F32, sizes, noise(sizes[0] as u32)))).into();
    Graph { name: "SSM_CONV", sizes: [channels, tokens, ITEMS, 1], parameters: vec![], sources }
}

#[test]
fn the_convolution() {
    for shape @ (taps, channels, tokens) in [(4, 1100, 1), (4, 37, 50), (1, 8, 3), (9, 1, 20)] {
        let mut graph = convolution(taps, channels, tokens);
        let [Some(x), Some(weight)] = &graph.sources[..] else { unreachable!() };
        let number = |index: usize| {
            let (item, token, channel) =
                (index / channels / tokens, index / channels % tokens, index % channels);
            x.row([channel, item, 0])[token..]
                .iter()
                .zip(weight.row([channel, 0, 0]))
                .map(|(a, b)| f64::from(a * b))
                .sum()
        };
        let expected: Vec<f64> = (0..ITEMS * tokens * channels).map(number).collect();
        graph.check(&expected, &shape);
    }
}
