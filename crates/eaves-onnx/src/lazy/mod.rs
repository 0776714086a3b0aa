//! Values whose elements are not computed until they must be.

mod product;
mod sum;
mod table;

pub use product::Product;
pub use sum::{Sum, Term};
pub use table::Table;
