//! What a block mask leaves of a tile. It is read before the products, so that they can skip keys that no row sees.

use super::Context;
use super::masking::KeyBits;
use super::tile::{ScoreLayout, TileIndex};
use crate::base::Real;
use crate::isa::KEY_TILE;
use crate::mask::{Queries, Tile};
use crate::micro::{DECODE_TILE, MAX_STRIP};

/// Room for which scores of a tile are visible. It stays empty without a block mask.
pub(super) type Visible = Option<[bool; MAX_STRIP * KEY_TILE]>;

impl<T: Real> Context<'_, T> {
    /// Which of a tile's scores are visible, where that is the block mask's to say. With queries in the lanes, the
    /// tile loses the hidden keys at its ends, which may be all.
    #[inline]
    pub fn read_blocks<'v, const N: usize>(
        &self,
        queries: &Queries,
        tile: &mut Tile,
        layout: ScoreLayout,
        room: &'v mut Option<[bool; N]>,
    ) -> Option<&'v [bool]> {
        self.mask.blocks(tile)?;
        Some(self.fill_and_narrow(queries, tile, layout, room.get_or_insert_with(|| [false; N])))
    }

    #[inline(never)]
    fn fill_and_narrow<'v>(
        &self,
        queries: &Queries,
        tile: &mut Tile,
        layout: ScoreLayout,
        visible: &'v mut [bool],
    ) -> &'v [bool] {
        let index = TileIndex { context: self, queries, tile, layout, visible: None };
        let fill = |visible: &mut [bool]| {
            let (blocks, function) = (self.mask.blocks(index.tile), self.spec.variant.mask_function);
            index.with_indices(&|_| KeyBits::MAX, &mut |tile| {
                blocks.iter().for_each(|blocks| blocks.fill(tile, function, visible))
            });
        };
        let ScoreLayout::QueriesInLanes(width) = layout else {
            fill(&mut visible[..queries.len() * DECODE_TILE]);
            return visible;
        };
        let visible = &mut visible[..tile.keys.len() * width];
        fill(visible);
        let is_hidden = |line: &&[bool]| line[..queries.len()] == [false; MAX_STRIP][..queries.len()];
        let leading = visible.chunks(width).take_while(is_hidden).count();
        let trailing = visible[leading * width..].rchunks(width).take_while(is_hidden).count();
        tile.keys = tile.keys.start + leading..tile.keys.end - trailing;
        &visible[leading * width..]
    }
}
