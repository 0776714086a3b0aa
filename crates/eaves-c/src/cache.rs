//! The growing key/value cache.

use eaves::KvCache;

use crate::array::{Array, DType, Integers, Reals, dtype, input, list, output};
use crate::forward::{Outputs, output_views};
use crate::options::{Options, with_options};
use crate::pointer::{self, elements};
use crate::status::{Failure, Status, guarded};

/// Keys and values that grow without being copied. Calls that take it as const may run at once.
pub struct Cache(KvCache);

/// Makes an empty cache and puts it in `*cache`. The scales are optional, as in `eaves_options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eaves_cache_new(
    batch: usize,
    kv_heads: usize,
    head_dim: usize,
    value_dim: usize,
    storage: DType,
    k_scale: Reals,
    v_scale: Reals,
    cache: *mut *mut Cache,
) -> Status {
    // SAFETY: the header's rule for pointers.
    unsafe {
        eaves_cache_new_mixed(batch, kv_heads, head_dim, value_dim, storage, storage, k_scale, v_scale, cache)
    }
}

/// As `eaves_cache_new`, with one type for the keys and one for the values. f64 goes only with f64.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eaves_cache_new_mixed(
    batch: usize,
    kv_heads: usize,
    head_dim: usize,
    value_dim: usize,
    k_storage: DType,
    v_storage: DType,
    k_scale: Reals,
    v_scale: Reals,
    cache: *mut *mut Cache,
) -> Status {
    // SAFETY: the header's rule for pointers.
    guarded(|| unsafe {
        pointer::write("cache", &[std::ptr::null_mut()], cache, 1)?;
        let k_scale = list("k_scale", k_scale.data, k_scale.len)?;
        let v_scale = list("v_scale", v_scale.data, v_scale.len)?;
        let storage = [dtype("storage", k_storage)?, dtype("storage", v_storage)?];
        let empty = KvCache::new_mixed(batch, kv_heads, head_dim, value_dim, storage)?;
        pointer::hand_out("cache", Cache(empty.with_scales(k_scale, v_scale)?), cache)
    })
}

/// Frees a cache. Null is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eaves_cache_free(cache: *mut Cache) {
    if !cache.is_null() {
        // SAFETY: a cache that is not null comes from `eaves_cache_new`, as a box of one.
        drop(unsafe { Box::from_raw(cache) });
    }
}

fn present<T>(cache: Option<T>) -> Result<T, Failure> {
    cache.ok_or_else(|| Failure::null("cache"))
}

/// Makes an empty cache store its keys, its values or both after a Hadamard rotation, so that block formats lose less
/// to outlier channels. Zero means no. Queries and results are rotated to match.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eaves_cache_set_rotation(
    cache: Option<&mut Cache>,
    keys: i32,
    values: i32,
) -> Status {
    guarded(|| {
        let cache = &mut present(cache)?.0;
        *cache = cache.try_clone()?.with_rotation(keys != 0, values != 0)?;
        Ok(())
    })
}

/// Makes an empty cache store each head's keys relative to a centre that it chooses from them, so that an offset which
/// they share does not take up a small format's precision. Zero means no. Results are as for the real keys.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eaves_cache_set_centering(cache: Option<&mut Cache>, keys: i32) -> Status {
    guarded(|| {
        let cache = &mut present(cache)?.0;
        *cache = cache.try_clone()?.with_centering(keys != 0)?;
        Ok(())
    })
}

/// Writes the keys' centres, `[B, Hkv, head_dim]`, to `centers`, which has room for `capacity` values. They belong
/// with what `eaves_cache_read_stored` gives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eaves_cache_centers(
    cache: Option<&Cache>,
    centers: *mut f32,
    capacity: usize,
) -> Status {
    guarded(|| {
        let (cache, mut zeros) = (&present(cache)?.0, Vec::new());
        if cache.centers().is_empty() {
            let count = cache.lengths().len().saturating_mul(cache.kv_heads() * cache.head_dim());
            zeros = pointer::zeros_for("centers", centers, count)?;
        }
        // SAFETY: the header's rule for pointers.
        unsafe {
            pointer::write(
                "centers",
                if zeros.is_empty() { cache.centers() } else { &zeros },
                centers,
                capacity,
            )
        }
    })
}

/// Gives an empty cache that centres its keys the `count` values of `eaves_cache_centers`, for `eaves_cache_append_stored`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eaves_cache_set_centers(
    cache: Option<&mut Cache>,
    centers: *const f32,
    count: usize,
) -> Status {
    guarded(|| {
        let cache = &mut present(cache)?.0;
        // SAFETY: the header's rule for pointers.
        *cache = cache.try_clone()?.with_centers(unsafe { elements("centers", centers, count) }?)?;
        Ok(())
    })
}

/// Appends k and v, `[B, Hkv, n, width]`. `counts` optionally says how many of the n each item takes. A finite number
/// beyond the range of the cache's type is an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eaves_cache_append(
    cache: Option<&mut Cache>,
    k: *const Array,
    v: *const Array,
    counts: Integers,
) -> Status {
    // SAFETY: the header's rule for pointers.
    guarded(|| unsafe {
        let counts = list("counts", counts.data, counts.len)?;
        Ok(present(cache)?.0.append(&input("k", k)?, &input("v", v)?, counts)?)
    })
}

/// As `eaves_cache_append`, which runs on the calling thread, but on several. That pays for a prompt. Of the options,
/// only `threads`, `executor` and `should_stop` apply.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eaves_cache_append_with(
    cache: Option<&mut Cache>,
    k: *const Array,
    v: *const Array,
    counts: Integers,
    options: *const Options,
) -> Status {
    // SAFETY: the header's rule for pointers.
    guarded(|| unsafe {
        let (cache, counts) = (&mut present(cache)?.0, list("counts", counts.data, counts.len)?);
        let (k, v) = (input("k", k)?, input("v", v)?);
        with_options(options, &mut |options| Ok(cache.append_with(&k, &v, counts, options)?))
    })
}

/// As `eaves_cache_append`, but bit for bit from what `eaves_cache_read_stored` gave, in a cache of the same type,
/// scales, rotation and centres.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eaves_cache_append_stored(
    cache: Option<&mut Cache>,
    k: *const Array,
    v: *const Array,
    counts: Integers,
) -> Status {
    // SAFETY: the header's rule for pointers.
    guarded(|| unsafe {
        let counts = list("counts", counts.data, counts.len)?;
        Ok(present(cache)?.0.append_stored(&input("k", k)?, &input("v", v)?, counts)?)
    })
}

/// Copies the keys and values out as they are stored, to `[B, Hkv, longest, width]` arrays of the cache's type, with
/// zeros past each length. Arrays of `[Hkv, tokens, width]` take one item after another, with no padding.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eaves_cache_read_stored(
    cache: Option<&Cache>,
    k: *const Array,
    v: *const Array,
) -> Status {
    // SAFETY: the header's rule for pointers.
    guarded(|| unsafe { Ok(present(cache)?.0.read_stored(output("k", k)?, output("v", v)?)?) })
}

/// Attention of q `[B, H, L, E]` over the cache. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eaves_cache_attend(
    cache: Option<&Cache>,
    q: *const Array,
    outputs: *const Outputs,
    options: *const Options,
) -> Status {
    // SAFETY: the header's rule for pointers.
    guarded(|| unsafe {
        let (cache, q) = (present(cache)?, input("q", q)?);
        with_options(options, &mut |o| Ok(cache.0.attend(&q, output_views(outputs)?, o)?))
    })
}

/// Writes each item's number of keys to `lengths`, which has room for `capacity` values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eaves_cache_lengths(
    cache: Option<&Cache>,
    lengths: *mut usize,
    capacity: usize,
) -> Status {
    // SAFETY: the header's rule for pointers.
    guarded(|| unsafe { pointer::write("lengths", present(cache)?.0.lengths(), lengths, capacity) })
}

/// Shortens each item to the given length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eaves_cache_crop(cache: Option<&mut Cache>, lengths: Integers) -> Status {
    // SAFETY: the header's rule for pointers.
    guarded(|| Ok(present(cache)?.0.crop(unsafe { elements("lengths", lengths.data, lengths.len) }?)?))
}

/// Drops all but the last tokens of each item, as a sliding window allows. The first that is kept becomes key 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eaves_cache_keep_last(cache: Option<&mut Cache>, tokens: Integers) -> Status {
    // SAFETY: the header's rule for pointers.
    guarded(|| Ok(present(cache)?.0.keep_last(unsafe { elements("tokens", tokens.data, tokens.len) }?)?))
}

/// Makes item `i` what item `indices[i]` was, as beam search needs. The batch size may change.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn eaves_cache_reorder(cache: Option<&mut Cache>, indices: Integers) -> Status {
    // SAFETY: the header's rule for pointers.
    guarded(|| Ok(present(cache)?.0.reorder(unsafe { elements("indices", indices.data, indices.len) }?)?))
}
