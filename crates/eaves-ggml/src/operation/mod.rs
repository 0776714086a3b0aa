//! The operations that eaves serves. Each reads a node, makes a sample of its kind for the self-test, and runs.

mod array;
pub mod attention;
mod convolution;
mod delta_rule;

use std::fmt::{self, Display};

use eaves::{DType, Executor};

pub use array::Array;
use attention::Attention;
pub use attention::Scratch;
use convolution::Convolution;
use delta_rule::DeltaRule;

use crate::host::abi::Tensor;
use crate::settings::Settings;

const UNKNOWN_SOURCE: &str = "it has a source that the plug-in does not know";
const UNKNOWN_PARAMETER: &str = "it has a parameter that the plug-in does not know";
const UNKNOWN_SHAPES: &str = "its shapes are not as the plug-in knows them";

fn require(holds: bool, otherwise: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

/// The error has the name of a type that eaves lacks.
type TypeOf<'a> = &'a dyn Fn(&Tensor) -> Result<DType, String>;

/// A tensor with its sources.
pub struct Node<'a> {
    pub tensor: &'a Tensor,
    pub sources: [Option<&'a Tensor>; 10],
    type_of: TypeOf<'a>,
}

impl<'a> Node<'a> {
    /// # Safety
    /// The tensor's sources must be null or tensors, for all of `'a`.
    pub unsafe fn new(tensor: &'a Tensor, type_of: TypeOf<'a>) -> Self {
        // SAFETY: the caller's promise.
        Self { tensor, sources: tensor.sources.map(|source| unsafe { source.as_ref() }), type_of }
    }

    /// Whether they have the same operation, parameters, types and sizes.
    pub fn is_like(&self, other: &Node<'_>) -> bool {
        let form = |tensor: &Tensor| (tensor.kind, tensor.sizes);
        (self.tensor.op, self.tensor.parameters) == (other.tensor.op, other.tensor.parameters)
            && form(self.tensor) == form(other.tensor)
            && self.sources.iter().zip(other.sources).all(|(own, other)| own.map(form) == other.map(form))
    }

    fn array_if(&self, name: &str, tensor: &Tensor, suits: impl Fn(DType) -> bool) -> Result<Array, String> {
        let dtype = (self.type_of)(tensor)
            .and_then(|dtype| if suits(dtype) { Ok(dtype) } else { Err(dtype.to_string()) });
        Array::new(tensor, dtype.map_err(|kind| format!("eaves reads no {name} of type {kind}"))?)
    }

    fn array(&self, name: &str, tensor: &Tensor, dtype: DType) -> Result<Array, String> {
        self.array_if(name, tensor, |own| own == dtype)
    }

    /// The first parameters, if there are no others.
    fn parameters<const N: usize>(&self) -> Result<[u32; N], String> {
        require(self.tensor.parameters[N..].iter().all(|&word| word == 0), UNKNOWN_PARAMETER)?;
        Ok(std::array::from_fn(|index| self.tensor.parameters[index]))
    }
}

/// A small node of the same kind as a real one. The sizes are in ggml's order.
#[derive(PartialEq)]
pub struct Sample {
    pub sizes: [i64; 4],
    pub parameters: [u32; 16],
    /// Those that the real node lacks are left out.
    pub sources: [Option<([i64; 4], Fill)>; 6],
}

/// What a sample's source holds.
#[derive(Clone, Copy, PartialEq)]
pub enum Fill {
    Between(f32, f32),
    /// Small terms, and some keys hidden.
    Mask,
}

const AROUND_ZERO: Fill = Fill::Between(-1.0, 1.0);

fn padded(parameters: &[u32]) -> [u32; 16] {
    std::array::from_fn(|index| parameters.get(index).copied().unwrap_or(0))
}

/// What an operation runs with.
pub struct Resources<'a> {
    pub settings: &'a Settings,
    pub threads: &'a dyn Executor,
    pub scratch: &'a mut Scratch,
}

pub enum Operation {
    Attention(Attention),
    DeltaRule(DeltaRule),
    Convolution(Convolution),
}

impl Operation {
    /// `None` for an operation of another name. The error says why a node stays with ggml. No tensor's data is read.
    pub fn read(name: &[u8], node: &Node<'_>) -> Option<Result<Self, String>> {
        match name {
            b"FLASH_ATTN_EXT" => Some(Attention::read(node).map(Self::Attention)),
            b"GATED_DELTA_NET" => Some(DeltaRule::read(node).map(Self::DeltaRule)),
            b"SSM_CONV" => Some(Convolution::read(node).map(Self::Convolution)),
            _ => None,
        }
    }

    /// Whether eaves takes these shapes, types and options. Once the graph runs, it is too late to decline.
    pub fn check(&self, settings: &Settings) -> eaves::Result<()> {
        match self {
            Self::Attention(attention) => attention.check(settings),
            Self::DeltaRule(rule) => rule.check(),
            Self::Convolution(convolution) => convolution.check(),
        }
    }

    pub fn sample(&self) -> Sample {
        match self {
            Self::Attention(attention) => attention.sample(),
            Self::DeltaRule(rule) => rule.sample(),
            Self::Convolution(_) => Convolution::sample(),
        }
    }

    /// # Safety
    /// ggml must be computing this node: its tensors have memory, and nothing else writes them or reads the result.
    pub unsafe fn run(&self, resources: Resources<'_>) -> eaves::Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Attention(attention) => attention.run(resources),
                Self::DeltaRule(rule) => rule.run(resources.threads),
                Self::Convolution(convolution) => convolution.run(resources.threads),
            }
        }
    }

    pub fn is_linear(&self) -> bool {
        !matches!(self, Self::Attention(_))
    }

    /// Whether it takes linear attention through one token. ggml does that faster, since it transposes nothing.
    pub fn is_linear_step(&self) -> bool {
        match self {
            Self::Attention(_) => false,
            Self::DeltaRule(rule) => rule.tokens() == 1,
            Self::Convolution(convolution) => convolution.tokens() == 1,
        }
    }

    /// Whether it is the attention of a single token over fewer keys.
    pub fn is_shorter_than(&self, keys: usize) -> bool {
        matches!(self, Self::Attention(it) if it.items() * it.queries() == 1 && it.keys() < keys)
    }
}

impl Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Attention(it) => {
                write!(f, "a sample of it with {} keys and {} values", it.k.dtype, it.v.dtype)
            }
            Self::DeltaRule(_) => write!(f, "a sample of the delta rule"),
            Self::Convolution(_) => write!(f, "a sample of the convolution"),
        }
    }
}
