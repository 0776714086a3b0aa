//! The entry points. Each checks its arguments into a [`Call`](call::Call), plans it unless it was
//! [`Prepared`], and runs the plan.

mod attention;
mod backward;
mod cache;
mod call;
mod centered;
mod copy;
mod explain;
mod gradients;
mod linear;
mod low_bias;
mod merge;
mod options;
mod prepared;
pub mod probe;

pub use attention::{Outputs, attention, output_shape};
pub use backward::backward;
pub use cache::KvCache;
pub use copy::convert;
pub use explain::{Plan, Step, explain};
pub use gradients::{Gradients, Saved};
pub use linear::{Convolution, DeltaRule, Initial, causal_conv1d, gated_delta_rule};
pub use merge::merge;
pub use options::Options;
pub use prepared::Prepared;
