// Random calls, many of them mistaken, with every array, shape and descriptor against a guard page.
//
// All values are 1, so a result is 1, or 0 for a row that sees no key. The gaps in an array hold NaN.
// EAVES_TEST_SEED picks other calls, and EAVES_TEST_CASES how many.
#define _DEFAULT_SOURCE
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "eaves.h"
#include "small_stack.h"

#define CHECK(condition)                                                                                \
    do {                                                                                                \
        if (!(condition)) {                                                                             \
            fprintf(stderr, "case %lu, line %d: %s (%s)\n", number, __LINE__, #condition, eaves_last_error()); \
            exit(1);                                                                                    \
        }                                                                                               \
    } while (0)
#define PICK(...) ((int64_t[]){__VA_ARGS__})[below(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t))]
#define MOSTLY(right, ...) (below(60) ? (int64_t)(right) : PICK(__VA_ARGS__))
#define PLACED(type, ...) ((type *)placed(&(type){__VA_ARGS__}, sizeof(type)))

enum { GUARD = 1 << 16, MOST_RANK = 7 };
static unsigned long number, accepted, refused;
static uint64_t state;

static size_t below(size_t limit) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (size_t)(state >> 33) % limit;
}

static struct { char *base; size_t size; } mappings[256];
static size_t mapped;

// Room that touches a forbidden page at one end or the other, until the case ends.
static void *guarded(size_t bytes) {
    size_t room = (bytes + GUARD - 1) / GUARD * GUARD;
    char *base = mmap(NULL, room + 2 * GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(base != MAP_FAILED && !mprotect(base + GUARD, room, PROT_READ | PROT_WRITE) && mapped < 256);
    mappings[mapped].base = base;
    mappings[mapped++].size = room + 2 * GUARD;
    return base + GUARD + below(2) * (room - bytes);
}

static void *placed(const void *from, size_t bytes) { return memcpy(guarded(bytes), from, bytes); }

// For each dtype: its size, and the little-endian bits of 1, of NaN and of the mark of an unwritten output.
// Those of a block are its scale's. Its codes all mean 1 if each of their bytes is `code`, and those between are `fill`.
static const struct { size_t size; uint64_t one, nan, mark; unsigned char code, fill; } TYPES[] = {
    [EAVES_F32] = {4, 0x3f800000, 0x7fc00000, 0x47000000},
    [EAVES_F64] = {8, 0x3ff0000000000000, 0x7ff8000000000000, 0x40e0000000000000},
    [EAVES_BF16] = {2, 0x3f80, 0x7fc0, 0x4700},
    [EAVES_F16] = {2, 0x3c00, 0x7e00, 0x7800},
    [EAVES_F8_E4M3] = {1, 0x38, 0x7f, 0x70},
    [EAVES_F8_E5M2] = {1, 0x3c, 0x7f, 0x78},
    [EAVES_BOOL] = {1, 1, 0, 7},
    [EAVES_I32] = {4, 1, 0x7fffffff, 7},
    [EAVES_I64] = {8, 1, 0x7fffffff, 7},
    [EAVES_Q8_0] = {34, 0x3c00, 0x7e00, 0x7800, 0x01, 0x01},
    [EAVES_Q4_0] = {18, 0x3c00, 0x7e00, 0x7800, 0x99, 0},
    [EAVES_Q4_1] = {20, 0x3c00, 0x7e00, 0x7800, 0x11, 0},
    [EAVES_Q5_0] = {22, 0x3c00, 0x7e00, 0x7800, 0x11, 0xff},
    [EAVES_Q5_1] = {24, 0x3c00, 0x7e00, 0x7800, 0x11, 0},
    [EAVES_IQ4_NL] = {18, 0x3c00, 0x7e00, 0x7800, 0x88, 0},
};

static int is_block(eaves_dtype dtype) { return dtype >= EAVES_Q8_0; }

static size_t in_elements(eaves_dtype dtype, size_t numbers) { return is_block(dtype) ? numbers / 32 : numbers; }

static void put(char *to, eaves_dtype dtype, uint64_t value) {
    memset(to, TYPES[dtype].fill, TYPES[dtype].size);
    if (is_block(dtype)) memset(to + TYPES[dtype].size - 16, TYPES[dtype].code, 16);
    memcpy(to, &value, is_block(dtype) ? 2 : TYPES[dtype].size);
}

typedef struct { size_t rank, sizes[MOST_RANK]; } Shape;
typedef struct { const eaves_array *given; char *origin; eaves_dtype dtype; Shape shape; ptrdiff_t strides[MOST_RANK]; } Array;
typedef enum { INPUT, OUTPUT } Role;

static Shape plus(Shape shape, size_t size) {
    shape.sizes[shape.rank++] = size;
    return shape;
}

static size_t elements(const Array *array) {
    size_t count = 1;
    for (size_t axis = 0; axis < array->shape.rank; axis++) count *= array->shape.sizes[axis];
    return count;
}

static char *element(const Array *array, size_t index) {
    ptrdiff_t offset = 0;
    for (size_t axis = array->shape.rank; axis--; index /= array->shape.sizes[axis])
        offset += (ptrdiff_t)(index % array->shape.sizes[axis]) * array->strides[axis];
    return array->origin + offset * (ptrdiff_t)TYPES[array->dtype].size;
}

static uint64_t bits(const Array *array, size_t index) {
    uint64_t value = 0;
    memcpy(&value, element(array, index), is_block(array->dtype) ? 2 : TYPES[array->dtype].size);
    return value;
}

// A mistake never claims more memory than there is, which no library could notice.
static Array array(eaves_dtype dtype, Shape shape, Role role) {
    Array made = {NULL, NULL, MOSTLY(dtype, EAVES_F64, EAVES_BF16, EAVES_BOOL, EAVES_Q4_0), shape, {0}};
    if (shape.rank && !below(100)) made.shape.sizes[below(shape.rank)]++;
    size_t span = 1, offset = 0, size = TYPES[made.dtype].size, dense = !below(3), turn = below(3) ? 0 : below(3);
    for (size_t i = 0; i < shape.rank; i++) {
        size_t axis = shape.rank - 1 - (dense ? i : (i + turn) % shape.rank), count = made.shape.sizes[axis];
        size_t step = dense ? span : role == INPUT && !below(8) ? 0 : span + !below(6), backwards = !dense && !below(6);
        made.strides[axis] = backwards ? -(ptrdiff_t)step : (ptrdiff_t)step;
        span += count ? (count - 1) * step : 0;
        offset += backwards && count ? (count - 1) * step : 0;
    }
    char *memory = guarded(span * size);
    made.origin = memory + offset * size;
    for (size_t i = 0; i < span; i++) put(memory + i * size, made.dtype, TYPES[made.dtype].nan);
    uint64_t value = role == INPUT ? TYPES[made.dtype].one : TYPES[made.dtype].mark;
    for (size_t i = 0, count = elements(&made); i < count; i++) put(element(&made, i), made.dtype, value);

    eaves_array given = {sizeof given, made.origin, made.dtype, (uint32_t)shape.rank,
                         placed(made.shape.sizes, shape.rank * sizeof(size_t)),
                         dense ? NULL : placed(made.strides, shape.rank * sizeof(ptrdiff_t))};
    switch (below(500)) {
    case 0: given.data = NULL; break;
    case 1: given.data = made.origin + (size > 1 && !is_block(made.dtype)); break;
    case 2: given.dtype = (eaves_dtype)PICK(-1, 11, INT32_MAX); break;
    case 3: given.rank = (uint32_t)PICK(65, UINT32_MAX); break;
    case 4: given.shape = NULL; break;
    case 5: given.struct_size = (size_t)PICK(0, 3, -8); break;
    }
    made.given = below(500) ? placed(&given, sizeof given) : NULL;
    return made;
}

static eaves_integers integers(size_t count, size_t most) {
    count = (size_t)MOSTLY(count, 1, count + 1);
    int64_t *values = guarded(count * sizeof *values);
    for (size_t i = 0; i < count; i++) values[i] = MOSTLY(below(most + 1), -1, most + 1, INT64_MIN, INT64_MAX);
    return (eaves_integers){values, count};
}

// Checks that a call wrote all of its outputs, or gave a reason and wrote nothing.
static int succeeds(eaves_status status, size_t count, const Array *outputs) {
    CHECK(status >= EAVES_OK && status <= EAVES_ERROR_UNSUPPORTED && (status == EAVES_OK || *eaves_last_error()));
    for (const Array *output = outputs; output < outputs + count; output++)
        for (size_t i = 0, all = output->given ? elements(output) : 0; i < all; i++) {
            CHECK((bits(output, i) == TYPES[output->dtype].mark) == (status != EAVES_OK));
            CHECK(bits(output, i) != TYPES[output->dtype].nan);
        }
    ++*(status == EAVES_OK ? &accepted : &refused);
    return status == EAVES_OK;
}

static void check_ones_or_zeros(const Array *out) {
    for (size_t i = 0, count = out->dtype == EAVES_F32 ? elements(out) : 0; i < count; i++) {
        float value = *(float *)element(out, i);
        CHECK(value == 0 || fabsf(value - 1) < 1e-2f);
    }
}

static void one_case(void) {
    enum { DENSE, PAGED, CACHED } form = PICK(DENSE, DENSE, DENSE, PAGED, CACHED);
    Shape batch = {0};
    size_t items = 1;
    for (size_t axes = form == DENSE ? below(4) : 1; axes--; items *= batch.sizes[batch.rank - 1])
        batch = plus(batch, (size_t)MOSTLY(PICK(1, 2), 0));
    size_t kv_heads = PICK(1, 2), heads = kv_heads * PICK(1, 3), queries = MOSTLY(PICK(1, 2, 5, 17, 70), 0);
    size_t keys = MOSTLY(PICK(1, 3, 16, 65, 129, 520), 0), page = PICK(1, 7, 16);
    size_t width = MOSTLY(PICK(1, 3, 8, 16, 17), 0), value_width = MOSTLY(PICK(1, 3, 8, 16, 17), 0);
    eaves_dtype dtype = PICK(EAVES_F32, EAVES_F32, EAVES_F64, EAVES_BF16, EAVES_F16);
    eaves_dtype wide = dtype == EAVES_F64 ? dtype : EAVES_F32;
    eaves_dtype stored = below(4) || dtype == EAVES_F64 ? dtype : PICK(EAVES_F16, EAVES_F8_E4M3, EAVES_F8_E5M2);
    if (!below(5)) {
        stored = PICK(EAVES_Q8_0, EAVES_Q4_0, EAVES_Q4_1, EAVES_Q5_0, EAVES_Q5_1, EAVES_IQ4_NL);
        width = MOSTLY(PICK(32, 64, 96), 17), value_width = MOSTLY(PICK(32, 64), 0);
    }
    Shape rows = plus(plus(batch, heads), queries), result = plus(rows, value_width);
    Shape held = form == PAGED ? (Shape){3, {2, kv_heads, page}} : plus(plus(batch, kv_heads), keys);
    Array q = array(dtype, plus(rows, width), INPUT);
    eaves_dtype given = form == CACHED ? dtype : stored;
    Array k = array(given, plus(held, in_elements(given, width)), INPUT);
    Array v = array(given, plus(held, in_elements(given, value_width)), INPUT);

    eaves_options o = {sizeof o, .causal = !below(3), .keep_denormals = !below(5), .threads = below(4)};
    o.backend = eaves_backend(below(3));
    o.compute = below(5) ? NULL : below(10) ? "int16" : "\xff";
    if (!below(5)) o.mask = array(EAVES_BOOL, plus(rows, PICK(1, keys)), INPUT).given;
    if (!o.mask && !below(5)) {
        size_t tall = o.block_size[0] = PICK(1, 4, 64), broad = o.block_size[1] = PICK(1, 7, 128);
        Shape blocks = {2, {(queries + tall - 1) / tall, (keys + broad - 1) / broad}};
        o.block_mask = array(PICK(EAVES_BOOL, EAVES_I32), blocks, INPUT).given;
        if (!below(10)) o.block_size[below(2)] = PICK(0, 2, SIZE_MAX);
    }
    if (!below(5)) o.bias = array(dtype, (Shape){2, {PICK(1, queries), keys}}, INPUT).given;
    if (!below(5)) o.window_left = PLACED(int64_t, MOSTLY(below(200), -1, INT64_MAX));
    if (!below(5)) o.window_right = PLACED(int64_t, MOSTLY(below(20), INT64_MIN, INT64_MAX));
    if (!below(5)) o.softcap = PLACED(double, (double)MOSTLY(2, 0, -1));
    if (!below(5)) o.q_offset = integers(items, keys);
    if (!below(8) || form == PAGED) o.kv_lens = integers(items, keys);
    if (form == PAGED) o.page_table = array(PICK(EAVES_I32, EAVES_I64), plus(batch, (keys + page - 1) / page), INPUT).given;
    const eaves_options *options = placed(&o, sizeof o);

    Array r[] = {array(dtype, result, OUTPUT), array(wide, rows, OUTPUT), array(wide, plus(rows, 2), OUTPUT)};
    const eaves_outputs *outputs = PLACED(eaves_outputs, sizeof(eaves_outputs), r[0].given, r[1].given, r[2].given);
    if (form == CACHED) {
        eaves_cache *cache;
        eaves_reals none = {0};
        if (!succeeds(eaves_cache_new(items, kv_heads, width, value_width, stored, none, none, &cache), 0, r)) return;
        int rotates = !below(3) && succeeds(eaves_cache_set_rotation(cache, below(2), below(2)), 0, r);
        succeeds(eaves_cache_append(cache, k.given, v.given, integers(items, keys)), 0, r);
        succeeds(eaves_cache_reorder(cache, integers(items, items ? items - 1 : 0)), 0, r);
        succeeds(eaves_cache_append(cache, k.given, v.given, (eaves_integers){0}), 0, r);
        succeeds(eaves_cache_crop(cache, integers(items, keys)), 0, r);
        size_t *lengths = guarded(items * sizeof(size_t)), longest = 0;
        if (succeeds(eaves_cache_lengths(cache, lengths, items), 0, r) && below(2)) {
            for (size_t item = 0; item < items; item++) longest = lengths[item] > longest ? lengths[item] : longest;
            Shape all = {3, {items, kv_heads, longest}};
            Array s[] = {array(stored, plus(all, in_elements(stored, width)), OUTPUT),
                         array(stored, plus(all, in_elements(stored, value_width)), OUTPUT)};
            if (succeeds(eaves_cache_read_stored(cache, s[0].given, s[1].given), 2, s)) {
                int64_t *counts = guarded(items * sizeof *counts);
                for (size_t item = 0; item < items; item++) counts[item] = (int64_t)below(lengths[item] + 1);
                succeeds(eaves_cache_append_stored(cache, s[0].given, s[1].given, (eaves_integers){counts, items}), 0, r);
            }
        }
        // Rotated ones are rounded.
        if (succeeds(eaves_cache_attend(cache, q.given, outputs, options), 3, r) && !rotates) check_ones_or_zeros(r);
        eaves_cache_free(cache);
        Array to = array(stored, plus(held, in_elements(stored, width)), OUTPUT);
        succeeds(eaves_convert(k.given, to.given, below(2) ? options : NULL), 1, &to);
        return;
    }

    size_t capacity = PICK(0, 1, 40, 4000);
    succeeds(eaves_explain(q.given, k.given, v.given, dtype, options, guarded(capacity), capacity, NULL), 0, r);
    eaves_prepared *plan = NULL;
    if (!below(3)) succeeds(eaves_prepare(q.given, k.given, v.given, options, &plan), 0, r);
    if (plan && !below(10)) options = NULL;
    eaves_status status = plan ? eaves_prepared_attention(plan, q.given, k.given, v.given, outputs, options)
                               : eaves_attention(q.given, k.given, v.given, outputs, options);
    if (succeeds(status, 3, r)) {
        check_ones_or_zeros(r);
        Array g[] = {array(dtype, q.shape, OUTPUT), array(wide, k.shape, OUTPUT), array(dtype, v.shape, OUTPUT)};
        const eaves_array *d_out = array(dtype, result, INPUT).given;
        const eaves_saved *saved =
            PLACED(eaves_saved, sizeof(eaves_saved), q.given, k.given, v.given, r[0].given, r[2].given, d_out);
        const eaves_gradients *wanted = PLACED(eaves_gradients, sizeof(eaves_gradients), g[0].given, g[1].given, g[2].given);
        succeeds(plan ? eaves_prepared_backward(plan, saved, wanted, options) : eaves_backward(saved, wanted, options), 3, g);

        Array m[] = {array(dtype, result, OUTPUT), array(wide, rows, OUTPUT)};
        const eaves_array *outs[] = {r[0].given, d_out}, *lses[] = {r[1].given, array(wide, rows, INPUT).given};
        succeeds(eaves_merge(2, placed(outs, sizeof outs), placed(lses, sizeof lses), m[0].given, m[1].given, NULL), 2, m);
    }
    eaves_prepared_free(plan);
}

// A state that changes in place starts as marks, which may rightly stay in it or reach the output.
static void advances(eaves_status status, const eaves_array *initial, const Array outputs[2]) {
    succeeds(status, status == EAVES_OK && initial == outputs[1].given ? 0 : 2, outputs);
}

static void one_linear_case(void) {
    size_t batch = MOSTLY(PICK(1, 2), 0), key_heads = MOSTLY(PICK(1, 2), 0), heads = key_heads * PICK(1, 3);
    size_t tokens = MOSTLY(PICK(1, 5, 70), 0), width = MOSTLY(PICK(1, 8, 17), 0), columns = MOSTLY(PICK(1, 16, 32, 35), 0);
    eaves_dtype dtype = MOSTLY(PICK(EAVES_F32, EAVES_BF16, EAVES_F16), EAVES_F64);
    Shape keys = {4, {batch, key_heads, tokens, width}}, gates = {3, {batch, heads, tokens}};
    const eaves_options *options = PLACED(eaves_options, sizeof(eaves_options), .threads = below(4));
    eaves_integers boundaries = below(8) ? (eaves_integers){0} : integers(2, tokens);

    Array r[] = {array(dtype, plus(gates, columns), OUTPUT), array(EAVES_F32, (Shape){4, {batch, heads, width, columns}}, OUTPUT)};
    // Long keys make the state grow without bound.
    eaves_delta_rule rule = {sizeof rule, .cu_seqlens = boundaries, .normalize_qk = tokens > 5 || below(2)};
    rule.q = array(dtype, keys, INPUT).given;
    rule.k = array(dtype, keys, INPUT).given;
    rule.v = array(dtype, r[0].shape, INPUT).given;
    rule.g = array(EAVES_F32, below(2) ? gates : plus(gates, width), INPUT).given;
    rule.beta = array(dtype, gates, INPUT).given;
    if (below(2)) rule.initial = below(2) ? r[1].given : array(EAVES_F32, r[1].shape, INPUT).given;
    advances(eaves_gated_delta_rule(placed(&rule, sizeof rule), r[0].given, r[1].given, options), rule.initial, r);

    Array c[] = {array(dtype, (Shape){3, {batch, tokens, columns}}, OUTPUT), array(dtype, (Shape){3, {batch, width, columns}}, OUTPUT)};
    eaves_convolution conv = {sizeof conv, .cu_seqlens = boundaries, .silu = below(2)};
    conv.x = array(dtype, c[0].shape, INPUT).given;
    conv.weight = array(dtype, (Shape){2, {columns, MOSTLY(PICK(1, 2, 4), 0, 65)}}, INPUT).given;
    if (below(2)) conv.bias = array(dtype, (Shape){1, {columns}}, INPUT).given;
    if (below(2)) conv.initial = below(2) ? c[1].given : array(dtype, c[1].shape, INPUT).given;
    advances(eaves_causal_conv1d(placed(&conv, sizeof conv), c[0].given, c[1].given, options), conv.initial, c);
}

static unsigned long setting(const char *name, unsigned long otherwise) {
    return getenv(name) ? strtoul(getenv(name), NULL, 10) : otherwise;
}

static void *every_case(void *unused) {
    unsigned long cases = setting("EAVES_TEST_CASES", 1000);
    state = setting("EAVES_TEST_SEED", 0) * 0x9e3779b97f4a7c15u;
    for (number = 0; number < cases; number++) {
        (below(8) ? one_case : one_linear_case)();
        while (mapped) mapped--, munmap(mappings[mapped].base, mappings[mapped].size);
    }
    return unused;
}

int main(void) {
    on_a_small_stack(every_case);
    printf("%lu calls accepted and %lu refused\n", accepted, refused);
    CHECK(accepted > refused / 4 && refused > accepted / 10);
    return 0;
}
