// eaves: exact, fused attention for CPUs. Written by `cargo xtask header`; do not edit.
//
// Set a descriptor's `struct_size` to its sizeof and zero every field that you do not use.
// A pointer is null or valid for the whole call; a null that is not allowed is an error.

#ifndef EAVES_H
#define EAVES_H

#include <stddef.h>
#include <stdint.h>

// This header's version. `eaves_version` gives the library's.
#define EAVES_VERSION "0.1.0"
#define EAVES_VERSION_MAJOR 0
#define EAVES_VERSION_MINOR 1
#define EAVES_VERSION_PATCH 0

// In a block mask: no query sees any key of the block.
#define EAVES_BLOCK_HIDDEN 0

// Each query sees all of its keys.
#define EAVES_BLOCK_FULL 1

// The `mask_function` says which.
#define EAVES_BLOCK_PARTIAL 2

// Keys and values that grow without being copied. Calls that take it as const may run at once.
typedef struct eaves_cache eaves_cache;

// A call's tasks and the summaries of its mask and bias. Any number of threads may run one at the same time.
typedef struct eaves_prepared eaves_prepared;

// `EAVES_OK`, or an `EAVES_ERROR_` code that `eaves_last_error` explains.
typedef int32_t eaves_status;

// The type of an array's elements.
typedef int32_t eaves_dtype;

// A strided array in the caller's memory.
typedef struct eaves_array {
  // `sizeof(eaves_array)`.
  size_t struct_size;
  // The element at index zero of every axis. It is written through only where the array is an output.
  const void *data;
  // One of the `eaves_dtype` constants.
  eaves_dtype dtype;
  // The number of axes.
  uint32_t rank;
  // The size of each axis.
  const size_t *shape;
  // The step along each axis, in elements; zero and negative ones are allowed. Null means row-major.
  const ptrdiff_t *strides;
} eaves_array;

// A forward call's arrays, and the gradients of the loss with respect to its outputs.
typedef struct eaves_saved {
  // `sizeof(eaves_saved)`.
  size_t struct_size;
  // The forward call's q.
  const struct eaves_array *q;
  // The forward call's k.
  const struct eaves_array *k;
  // The forward call's v.
  const struct eaves_array *v;
  // The forward call's `out`.
  const struct eaves_array *out;
  // The forward call's `stats`.
  const struct eaves_array *stats;
  // The gradient of `out`.
  const struct eaves_array *d_out;
  // Optional: the gradient of `lse`.
  const struct eaves_array *d_lse;
} eaves_saved;

// The gradients to compute. Each is optional, is shaped like its input, and is overwritten.
typedef struct eaves_gradients {
  // `sizeof(eaves_gradients)`.
  size_t struct_size;
  // The gradient of q.
  const struct eaves_array *q;
  // The gradient of k.
  const struct eaves_array *k;
  // The gradient of v.
  const struct eaves_array *v;
  // The gradient of the bias.
  const struct eaves_array *bias;
  // The gradient of the sinks: `sinks_len` values, one per head.
  double *sinks;
  // The length of `sinks`.
  size_t sinks_len;
} eaves_gradients;

// A list of integers. All zeros means absent.
typedef struct eaves_integers {
  // The first of `len` values.
  const int64_t *data;
  // The number of values.
  size_t len;
} eaves_integers;

// A list of real numbers. All zeros means absent.
typedef struct eaves_reals {
  // The first of `len` values.
  const double *data;
  // The number of values.
  size_t len;
} eaves_reals;

// One worker's share of a call.
typedef void (*eaves_work)(void *job, size_t worker);

// The host's thread pool.
typedef struct eaves_executor {
  // `sizeof(eaves_executor)`.
  size_t struct_size;
  // How many threads the pool has; at least one.
  size_t threads;
  // Must call `work(job, i)` once for each `i` below `workers`, on any threads, together or in turn,
  // and return when all have ended. It must not throw or jump out.
  void (*run)(void *context, size_t workers, eaves_work work, void *job);
  // Passed to `run`.
  void *context;
} eaves_executor;

// For one query, sets `visible[i]` to non-zero if it sees key `first_key + i`, for each `i` below `keys`. They
// start at zero. Many threads may call it at once, and again for the same keys. It must not throw or jump out.
typedef void (*eaves_mask_function)(void *context,
                                    size_t item,
                                    size_t head,
                                    size_t query,
                                    size_t first_key,
                                    size_t keys,
                                    uint8_t *visible);

// The options of a call. All of them combine, and zero is every field's default.
//
// A per-item list holds one value for all, or one for each batch item.
typedef struct eaves_options {
  // `sizeof(eaves_options)`.
  size_t struct_size;
  // Non-zero: a query sees only the keys up to its position.
  int32_t causal;
  // Non-zero: denormal numbers keep their values instead of counting as zero.
  int32_t keep_denormals;
  // Bool; broadcasts to `[..., H, L, S]`. True attends.
  const struct eaves_array *mask;
  // Broadcasts to `[..., H, L, S]` and is added to the scores. -inf hides a key.
  const struct eaves_array *bias;
  // How far before its position a query sees, inclusive. Null leaves that side open.
  const int64_t *window_left;
  // How far after its position a query sees, inclusive. Null leaves that side open.
  const int64_t *window_right;
  // Per item: keys from this index on are hidden.
  struct eaves_integers kv_lens;
  // Per item: query `i` sits at position `q_offset + i`. The default is `kv_len - L`.
  struct eaves_integers q_offset;
  // The factor on each product of a query and a key. Null means `1 / sqrt(E)`.
  const double *scale;
  // Replaces each scaled score by `cap * tanh(score / cap)`.
  const double *softcap;
  // One per head: subtracts `slope * |key - position|` from each score.
  struct eaves_reals alibi_slopes;
  // One per head: an extra logit in the softmax that has no value.
  struct eaves_reals sinks;
  // The probability of dropping a weight.
  double dropout_p;
  // Fixes the dropout pattern.
  uint64_t seed;
  // One value, or one per key head: a stored key times its scale is the real one.
  struct eaves_reals k_scale;
  // The same for values.
  struct eaves_reals v_scale;
  // `[B, pages]`. k and v are then `[page, Hkv, page_size, width]`, and `kv_lens` is required.
  const struct eaves_array *page_table;
  // Packed sequences: arrays are `[tokens, H, width]`, and item `i` owns the queries from
  // `cu_seqlens_q[i]` to `cu_seqlens_q[i + 1]`.
  struct eaves_integers cu_seqlens_q;
  // The same for keys; give both or neither.
  struct eaves_integers cu_seqlens_k;
  // The type of the multiplications: "auto" (or null), "f32", "bf16", "f16", "int16", "int8", "bf16x2" or "bf16x3".
  const char *compute;
  // A name from `eaves_backend`. Null means `EAVES_BACKEND`, else the best.
  const char *backend;
  // The most threads to use. Zero means all of the executor's.
  size_t threads;
  // The host's thread pool. Null means eaves's own.
  const struct eaves_executor *executor;
  // Polled on the calling thread about every 100 ms; a non-zero answer ends the call.
  int32_t (*should_stop)(void *context);
  // Passed to `should_stop`.
  void *should_stop_context;
  // One entry for each block of queries and keys; broadcasts to `[..., H, rows of blocks, columns of blocks]`.
  // Bool, or i32 with an `EAVES_BLOCK_` state in each. Excludes `mask`.
  const struct eaves_array *block_mask;
  // The queries and the keys of a block. The last blocks may be cut short.
  size_t block_size[2];
  // Says which keys are visible in the partial blocks. What it says of others is ignored.
  eaves_mask_function mask_function;
  // Passed to `mask_function`.
  void *mask_function_context;
  // Forces a kernel by its name, such as "avx2-int16", to test or time it. Null means `EAVES_KERNEL`, else eaves's choice.
  const char *kernel;
} eaves_options;

// Where a forward call writes. No array may overlap itself, another or an input.
typedef struct eaves_outputs {
  // `sizeof(eaves_outputs)`.
  size_t struct_size;
  // `[..., H, L, Ev]`, in f32, bf16, f16 or f64.
  const struct eaves_array *out;
  // Optional: each row's log-sum-exp, `[..., H, L]`, in f32 (f64 if q is).
  const struct eaves_array *lse;
  // Optional: what `eaves_backward` needs, `[..., H, L, 2]`, in f32 (f64 if q is).
  const struct eaves_array *stats;
} eaves_outputs;

// The inputs of `eaves_gated_delta_rule`, each in f32, bf16 or f16.
typedef struct eaves_delta_rule {
  // `sizeof(eaves_delta_rule)`.
  size_t struct_size;
  // `[B, Hk, L, E]`.
  const struct eaves_array *q;
  // `[B, Hk, L, E]`. Value head `h` uses key head `h / (H / Hk)`.
  const struct eaves_array *k;
  // `[B, H, L, Ev]`.
  const struct eaves_array *v;
  // The log decay: `[B, H, L]`, or `[B, H, L, E]` for one per channel.
  const struct eaves_array *g;
  // `[B, H, L]`.
  const struct eaves_array *beta;
  // The state to start from; null means zeros. To change a state in place, pass the same pointer as for the new one.
  const struct eaves_array *initial;
  // The factor on the output. Null means `1 / sqrt(E)`.
  const double *scale;
  // Packed sequences, in a batch of one. Each has the tokens from its boundary to the next, and a state of its own.
  struct eaves_integers cu_seqlens;
  // Non-zero: each row of q and k is first divided by `sqrt(sum of squares + 1e-6)`.
  size_t normalize_qk;
} eaves_delta_rule;

// The inputs of `eaves_causal_conv1d`, each in f32, bf16 or f16.
typedef struct eaves_convolution {
  // `sizeof(eaves_convolution)`.
  size_t struct_size;
  // `[B, L, C]`.
  const struct eaves_array *x;
  // `[C, K]`, with up to 64 taps. The last meets a token's own input.
  const struct eaves_array *weight;
  // Optional: `[C]`.
  const struct eaves_array *bias;
  // The inputs before the first, as in `eaves_delta_rule`.
  const struct eaves_array *initial;
  // As in `eaves_delta_rule`.
  struct eaves_integers cu_seqlens;
  // Non-zero: SiLU follows.
  size_t silu;
} eaves_convolution;

// IEEE single precision.
#define EAVES_F32 0

// IEEE double precision.
#define EAVES_F64 1

// bfloat16.
#define EAVES_BF16 2

// IEEE half precision.
#define EAVES_F16 3

// fp8 e4m3fn, for keys and values.
#define EAVES_F8_E4M3 4

// fp8 e5m2, for keys and values.
#define EAVES_F8_E5M2 5

// One byte, true unless zero, for masks.
#define EAVES_BOOL 6

// `int32_t`, for page tables.
#define EAVES_I32 7

// `int64_t`, for page tables.
#define EAVES_I64 8

// ggml's `q8_0`, for keys and values. An element is a block of 32 numbers in 34 bytes: shapes and strides count blocks.
#define EAVES_Q8_0 9

// ggml's `q4_0`, likewise, in 18 bytes.
#define EAVES_Q4_0 10

// ggml's `q4_1`, likewise, in 20 bytes.
#define EAVES_Q4_1 11

// ggml's `q5_0`, likewise, in 22 bytes.
#define EAVES_Q5_0 12

// ggml's `q5_1`, likewise, in 24 bytes.
#define EAVES_Q5_1 13

// ggml's `iq4_nl`, likewise, in 18 bytes.
#define EAVES_IQ4_NL 14

// The call succeeded.
#define EAVES_OK 0

// A pointer, shape, stride or option makes no sense. Nothing was written.
#define EAVES_ERROR_VALUE 1

// An array's element type does not suit its role. Nothing was written.
#define EAVES_ERROR_TYPE 2

// This CPU, or this version of the library, lacks what was asked for. Nothing was written.
#define EAVES_ERROR_UNSUPPORTED 3

// Memory could not be allocated. The outputs are unspecified.
#define EAVES_ERROR_OUT_OF_MEMORY 4

// `should_stop` ended the call. The outputs are unspecified.
#define EAVES_ERROR_INTERRUPTED 5

// A fault in eaves itself. The outputs are unspecified.
#define EAVES_ERROR_INTERNAL 6

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The backward pass of `eaves_attention`. `options` must be those of the forward call.
eaves_status eaves_backward(const struct eaves_saved *saved,
                            const struct eaves_gradients *gradients,
                            const struct eaves_options *options);

// Makes an empty cache and puts it in `*cache`. The scales are optional, as in `eaves_options`.
eaves_status eaves_cache_new(size_t batch,
                             size_t kv_heads,
                             size_t head_dim,
                             size_t value_dim,
                             eaves_dtype storage,
                             struct eaves_reals k_scale,
                             struct eaves_reals v_scale,
                             struct eaves_cache **cache);

// As `eaves_cache_new`, with one type for the keys and one for the values. f64 goes only with f64.
eaves_status eaves_cache_new_mixed(size_t batch,
                                   size_t kv_heads,
                                   size_t head_dim,
                                   size_t value_dim,
                                   eaves_dtype k_storage,
                                   eaves_dtype v_storage,
                                   struct eaves_reals k_scale,
                                   struct eaves_reals v_scale,
                                   struct eaves_cache **cache);

// Frees a cache. Null is allowed.
void eaves_cache_free(struct eaves_cache *cache);

// Makes an empty cache store its keys, its values or both after a Hadamard rotation, so that block formats lose less
// to outlier channels. Zero means no. Queries and results are rotated to match.
eaves_status eaves_cache_set_rotation(struct eaves_cache *cache,
                                      int32_t keys,
                                      int32_t values);

// Makes an empty cache store each head's keys relative to a centre that it chooses from them, so that an offset which
// they share does not take up a small format's precision. Zero means no. Results are as for the real keys.
eaves_status eaves_cache_set_centering(struct eaves_cache *cache,
                                       int32_t keys);

// Writes the keys' centres, `[B, Hkv, head_dim]`, to `centers`, which has room for `capacity` values. They belong
// with what `eaves_cache_read_stored` gives.
eaves_status eaves_cache_centers(const struct eaves_cache *cache,
                                 float *centers,
                                 size_t capacity);

// Gives an empty cache that centres its keys the `count` values of `eaves_cache_centers`, for `eaves_cache_append_stored`.
eaves_status eaves_cache_set_centers(struct eaves_cache *cache,
                                     const float *centers,
                                     size_t count);

// Appends k and v, `[B, Hkv, n, width]`. `counts` optionally says how many of the n each item takes. A finite number
// beyond the range of the cache's type is an error.
eaves_status eaves_cache_append(struct eaves_cache *cache,
                                const struct eaves_array *k,
                                const struct eaves_array *v,
                                struct eaves_integers counts);

// As `eaves_cache_append`, which runs on the calling thread, but on several. That pays for a prompt. Of the options,
// only `threads`, `executor` and `should_stop` apply.
eaves_status eaves_cache_append_with(struct eaves_cache *cache,
                                     const struct eaves_array *k,
                                     const struct eaves_array *v,
                                     struct eaves_integers counts,
                                     const struct eaves_options *options);

// As `eaves_cache_append`, but bit for bit from what `eaves_cache_read_stored` gave, in a cache of the same type,
// scales, rotation and centres.
eaves_status eaves_cache_append_stored(struct eaves_cache *cache,
                                       const struct eaves_array *k,
                                       const struct eaves_array *v,
                                       struct eaves_integers counts);

// Copies the keys and values out as they are stored, to `[B, Hkv, longest, width]` arrays of the cache's type, with
// zeros past each length. Arrays of `[Hkv, tokens, width]` take one item after another, with no padding.
eaves_status eaves_cache_read_stored(const struct eaves_cache *cache,
                                     const struct eaves_array *k,
                                     const struct eaves_array *v);

// Attention of q `[B, H, L, E]` over the cache. `options` may be null.
eaves_status eaves_cache_attend(const struct eaves_cache *cache,
                                const struct eaves_array *q,
                                const struct eaves_outputs *outputs,
                                const struct eaves_options *options);

// Writes each item's number of keys to `lengths`, which has room for `capacity` values.
eaves_status eaves_cache_lengths(const struct eaves_cache *cache, size_t *lengths, size_t capacity);

// Shortens each item to the given length.
eaves_status eaves_cache_crop(struct eaves_cache *cache, struct eaves_integers lengths);

// Drops all but the last tokens of each item, as a sliding window allows. The first that is kept becomes key 0.
eaves_status eaves_cache_keep_last(struct eaves_cache *cache,
                                   struct eaves_integers tokens);

// Makes item `i` what item `indices[i]` was, as beam search needs. The batch size may change.
eaves_status eaves_cache_reorder(struct eaves_cache *cache, struct eaves_integers indices);

// Copies an array into one of another type that stores keys and values. A row of E numbers is E / 32 blocks, which
// are quantised as ggml does it. A finite number beyond the range of that type is an error. `options` may be null;
// only those from `backend` on apply.
eaves_status eaves_convert(const struct eaves_array *from,
                           const struct eaves_array *to,
                           const struct eaves_options *options);

// The library's version, such as "0.1.0".
const char *eaves_version(void);

// The name of a back end that this CPU runs, best first; null past the last.
const char *eaves_backend(size_t index);

// A value of `compute` that the back end at `backend_index` has on this CPU; null past the last.
const char *eaves_compute_type(size_t backend_index, size_t index);

// Describes the plan that `eaves_attention` would run, without running it.
//
// Like `snprintf`, it writes at most `capacity` bytes, the last a NUL, and puts the whole text's length
// in `length` unless that is null.
eaves_status eaves_explain(const struct eaves_array *q,
                           const struct eaves_array *k,
                           const struct eaves_array *v,
                           eaves_dtype out_dtype,
                           const struct eaves_options *options,
                           char *text,
                           size_t capacity,
                           size_t *length);

// Attention of q `[..., H, L, E]` over k `[..., Hkv, S, E]` and v `[..., Hkv, S, Ev]`.
//
// `options` may be null.
eaves_status eaves_attention(const struct eaves_array *q,
                             const struct eaves_array *k,
                             const struct eaves_array *v,
                             const struct eaves_outputs *outputs,
                             const struct eaves_options *options);

// Joins `parts` results over disjoint sets of keys. Set sinks in these options, and not in the parts'.
//
// `outs` and `lses` each hold `parts` pointers, to `[..., H, L, Ev]` and `[..., H, L]` arrays.
// `options` may be null. Beside the sinks, only those from `backend` on and `keep_denormals` apply.
// A row is refused if its leading lses are too large to tell their parts' weights: from 2^20 in f32.
eaves_status eaves_merge(size_t parts,
                         const struct eaves_array *const *outs,
                         const struct eaves_array *const *lses,
                         const struct eaves_array *out,
                         const struct eaves_array *lse,
                         const struct eaves_options *options);

// For each token: `S = exp(g) * S; S += outer(k, beta * (v - k S)); out = scale * q S`.
//
// `out` is `[B, H, L, Ev]`, and `state` gets S: `[sequences, H, E, Ev]` in f32. `options` may be null; only
// `keep_denormals` and those from `backend` to `should_stop_context` apply.
eaves_status eaves_gated_delta_rule(const struct eaves_delta_rule *inputs,
                                    const struct eaves_array *out,
                                    const struct eaves_array *state,
                                    const struct eaves_options *options);

// Convolves each channel with its own latest inputs.
//
// `out` is shaped like x. `state` may be null, or gets each sequence's last inputs: `[sequences, K - 1 to 64, C]`.
// `options` are as for `eaves_gated_delta_rule`.
eaves_status eaves_causal_conv1d(const struct eaves_convolution *inputs,
                                 const struct eaves_array *out,
                                 const struct eaves_array *state,
                                 const struct eaves_options *options);

// Checks and plans a call, for `eaves_prepared_attention` and `eaves_prepared_backward`. Of q, k and v, only the
// shapes and types are used. The plan keeps no pointer, but the elements of the mask and the bias must not
// change while it is in use, or results are wrong. `options` may be null.
eaves_status eaves_prepare(const struct eaves_array *q,
                           const struct eaves_array *k,
                           const struct eaves_array *v,
                           const struct eaves_options *options,
                           struct eaves_prepared **prepared);

// `eaves_attention` by a plan, with the same bits. The shapes, types, mask, bias, causality, window, lengths,
// offsets, compute type, denormal handling and back end must be as prepared; all else may differ.
eaves_status eaves_prepared_attention(const struct eaves_prepared *prepared,
                                      const struct eaves_array *q,
                                      const struct eaves_array *k,
                                      const struct eaves_array *v,
                                      const struct eaves_outputs *outputs,
                                      const struct eaves_options *options);

// `eaves_backward` by a plan, under the same rules.
eaves_status eaves_prepared_backward(const struct eaves_prepared *prepared,
                                     const struct eaves_saved *saved,
                                     const struct eaves_gradients *gradients,
                                     const struct eaves_options *options);

// Frees a plan. Null is allowed.
void eaves_prepared_free(struct eaves_prepared *prepared);

// The message of this thread's latest failure, or "". It is valid until the thread's next failure.
const char *eaves_last_error(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* EAVES_H */
