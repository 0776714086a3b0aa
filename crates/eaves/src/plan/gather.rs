//! Listing the keys of items with scattered masks, on the call's threads.

use crate::base::{Result, collected, push};
use crate::exec::Team;
use crate::isa::AnyIsa;
use crate::mask::{Gathered, Mask, groups};

/// One entry for each item, or one for all. It is empty if no item's keys are listed.
pub(crate) fn gather(mask: Mask<'_>, isa: AnyIsa, team: Team<'_>) -> Result<Vec<Option<Gathered>>> {
    let (items, mut chosen) = (if mask.differs_by_item() { mask.spec.items } else { 1 }, Vec::new());
    for item in (0..items).filter(|&item| Gathered::may_pay(mask, item)) {
        push(&mut chosen, (item, collected(groups(mask).map(|_| Ok(Vec::new())))?, None))?;
    }
    if chosen.is_empty() {
        return Ok(Vec::new());
    }
    let (count, queries) = (groups(mask).len(), groups(mask).map(|queries| queries.len()).sum::<usize>());
    let team = team.sized_for(chosen.len() as f64 * queries as f64 * mask.spec.keys as f64);
    let lists = chosen.iter_mut().flat_map(|(item, lists, _)| lists.iter_mut().map(|list| (*item, list)));
    team.share_out(lists, &|index, (item, list), _| {
        Gathered::list(mask, [*item, index % count], isa).map(|keys| **list = keys)
    })?;
    team.share_out(chosen.iter_mut(), &|_, (item, lists, gathered), _| {
        Gathered::new(mask, *item, std::mem::take(lists), isa, team).map(|own| *gathered = own)
    })?;

    let mut all = collected((0..items).map(|_| Ok(None)))?;
    chosen.into_iter().for_each(|(item, _, gathered)| all[item] = gathered);
    Ok(all)
}
