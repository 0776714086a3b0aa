//! Types and arrays: what every layer uses, and what knows nothing of attention.

mod alloc;
pub(crate) mod block;
pub(crate) mod dtype;
mod error;
mod overlap;
mod range;
mod real;
pub(crate) mod scalar;
mod shape;
mod sparse;
mod tensor;
mod view;

pub(crate) use alloc::{Line, check_room, collected, copied, filled, out_of_memory, push, reserve};
pub use dtype::{DType, Element, F8E4M3, F8E5M2};
pub use error::{Error, ErrorKind, Result};
pub(crate) use error::{ensure, error, fault, list};
pub(crate) use overlap::check_apart;
pub(crate) use range::{cut, hull, overlap};
pub(crate) use real::{Real, Reals, Tanh};
pub(crate) use shape::{Form, Shape, broadcast, broadcasts_to};
pub use shape::{MOST_AXES, row_major_strides};
pub(crate) use sparse::OrderedSum;
pub use sparse::SparseSum;
pub(crate) use tensor::{
    Layout, MOST_ROWS, Matrix, MatrixMut, Plane, PlaneMut, Reading, Rows, RowsMut, Tensor, TensorMut,
};
pub use view::{View, ViewMut};
