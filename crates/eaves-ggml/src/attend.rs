//! Running an operation.
//!
//! The mask is summarised anew for each layer. ggml rewrites it in place and does not say when, and a
//! scan reads two bytes for a score that takes hundreds of multiply-adds.

use std::ops::Range;

use eaves::{Options, Result, View};

use crate::bias::Expansion;
use crate::key_rows::PageTable;
use crate::operation::{Array, Operation};
use crate::settings::Settings;
use crate::threads::Threads;

/// Memory that is kept from one operation to the next.
#[derive(Default)]
pub struct Scratch {
    sinks: Vec<f64>,
    pages: PageTable,
    bias: Vec<f32>,
}

/// The rows of the result that one call of eaves computes.
pub struct Part {
    pub items: Range<usize>,
    pub heads: Range<usize>,
    pub queries: Range<usize>,
}

fn options(operation: &Operation<'_>, settings: &Settings) -> Options<'static> {
    let compute = settings.compute([operation.k.dtype, operation.v.dtype]);
    let options = Options::new().scale(operation.scale.into()).compute(compute).mixed_dtypes(true);
    match operation.softcap {
        Some(cap) => options.softcap(cap.into()),
        None => options,
    }
}

/// Whether eaves takes these shapes, types and options. Once ggml has assigned a node, it is too late to decline.
pub fn check(operation: &Operation<'_>, settings: &Settings) -> Result<()> {
    let Operation { q, k, v, .. } = operation;
    let options = options(operation, settings);
    eaves::output_shape(&q.placeholder()?, &k.placeholder()?, &v.placeholder()?, &options).map(drop)
}

/// # Safety
/// ggml must be computing this node: its tensors are allocated, and nothing else writes them or reads the result.
pub unsafe fn run(
    mut operation: Operation<'_>,
    settings: &Settings,
    threads: &Threads,
    Scratch { sinks, pages, bias }: &mut Scratch,
) -> Result<()> {
    sinks.clear();
    if let Some(array) = operation.sinks {
        // SAFETY: the caller's promise, as in each block below.
        sinks.extend(unsafe { array.row::<f32>([0; 3]) }.iter().map(|&sink| f64::from(sink)));
    }
    // SAFETY: as above.
    unsafe { pages.read(&mut operation) };

    let attend = |part: &Part, bias: Option<&View<'_>>| {
        let mut options = threads.lend(options(&operation, settings));
        if let Some(bias) = bias {
            options = options.bias(bias);
        }
        if operation.sinks.is_some() {
            options = options.sinks(&sinks[part.heads.clone()]);
        }
        let paging = operation.key_rows.map(|_| pages.of(&part.items)).transpose()?;
        if let Some((table, lengths)) = &paging {
            options = options.page_table(table).kv_lens(lengths);
        }
        let [q, out] = [operation.q, operation.out].map(|array| {
            array.slice(0, part.items.clone()).slice(1, part.heads.clone()).slice(2, part.queries.clone())
        });
        let [k, v] = [operation.k, operation.v].map(|array| stored(&operation, array, part));
        // SAFETY: as above, and one part is computed at a time.
        unsafe { eaves::attention(&q.view()?, &k.view()?, &v.view()?, out.view_mut()?, &options) }
    };

    if let Some(expansion) = Expansion::needed_by(&operation) {
        // SAFETY: as above.
        let fill_and_attend = |part| attend(&part, Some(&unsafe { expansion.fill(&part, threads, bias) }?));
        return expansion.parts().try_for_each(fill_and_attend);
    }
    let whole =
        Part { items: 0..operation.items(), heads: 0..operation.heads(), queries: 0..operation.queries() };
    // SAFETY: as above.
    attend(&whole, operation.mask.map(|mask| unsafe { mask.view() }).transpose()?.as_ref())
}

/// The keys or values that a part reads.
fn stored<'a>(operation: &Operation<'_>, array: Array<'a>, part: &Part) -> Array<'a> {
    let group = operation.heads() / array.shape[1];
    let array = array.slice(1, part.heads.start / group..part.heads.end.div_ceil(group));
    // With key rows, each row is a page.
    if operation.key_rows.is_some() { array.swap(0, 2) } else { array.slice(0, part.items.clone()) }
}
