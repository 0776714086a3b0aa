//! The two arrays that can hide or change single scores.

/// Something for each of them.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Terms<T> {
    /// The dense mask or the block mask.
    pub mask: T,
    pub bias: T,
}

impl<T> Terms<T> {
    #[inline]
    pub fn iter(&self) -> std::array::IntoIter<&T, 2> {
        [&self.mask, &self.bias].into_iter()
    }

    #[inline]
    pub fn iter_mut(&mut self) -> std::array::IntoIter<&mut T, 2> {
        [&mut self.mask, &mut self.bias].into_iter()
    }
}

impl<T> Terms<Option<T>> {
    pub const NONE: Self = Self { mask: None, bias: None };

    /// Those that are there.
    #[inline]
    pub fn present(&self) -> impl Iterator<Item = &T> {
        self.iter().flatten()
    }
}
