// Checks that every field and function of the C interface reaches the core, and that misuse is refused.
#define _POSIX_C_SOURCE 200809L
#include <dirent.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "eaves.h"
#include "small_stack.h"

#define CHECK(condition)                                                                      \
    do {                                                                                      \
        if (!(condition)) {                                                                   \
            fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, eaves_last_error());  \
            exit(1);                                                                          \
        }                                                                                     \
    } while (0)
#define NEAR(got, want) CHECK(fabs((got) - (want)) < 1e-5)
#define FAILS(call, status, word) CHECK((call) == (status) && strstr(eaves_last_error(), word))
#define COUNT(type, ...) (sizeof((type[]){__VA_ARGS__}) / sizeof(type))
#define ARRAY(type, values, ...) \
    (&(eaves_array){sizeof(eaves_array), values, type, COUNT(size_t, __VA_ARGS__), (size_t[]){__VA_ARGS__}, NULL})
#define F32(values, ...) ARRAY(EAVES_F32, values, __VA_ARGS__)
#define INTEGERS(...) ((eaves_integers){(int64_t[]){__VA_ARGS__}, COUNT(int64_t, __VA_ARGS__)})
#define REALS(...) ((eaves_reals){(double[]){__VA_ARGS__}, COUNT(double, __VA_ARGS__)})
#define OPTIONS(...) (&(eaves_options){sizeof(eaves_options), __VA_ARGS__})
#define OUTPUTS(...) (&(eaves_outputs){sizeof(eaves_outputs), __VA_ARGS__})

// One query and three keys of width one, whose scores are 0, 1 and 2.
static const float q[] = {1}, k[] = {0, 1, 2}, v[] = {1, 10, 100};
static float out, lse;
#define Q F32(q, 1, 1, 1, 1)
#define K F32(k, 1, 1, 3, 1)
#define V F32(v, 1, 1, 3, 1)
#define OUT F32(&out, 1, 1, 1, 1)
#define LSE F32(&lse, 1, 1, 1)
static const double HIDDEN = -INFINITY;

static eaves_status try_with(const eaves_options *options) {
    out = NAN;
    return eaves_attention(Q, K, V, OUTPUTS(.out = OUT, .lse = LSE), options);
}

static double with(const eaves_options *options) {
    CHECK(try_with(options) == EAVES_OK);
    return out;
}

static double expected(double a, double b, double c) {
    return (exp(a) * v[0] + exp(b) * v[1] + exp(c) * v[2]) / (exp(a) + exp(b) + exp(c));
}

static void each_option_has_its_effect(void) {
    const double plain = expected(0, 1, 2), sum = 1 + exp(1) + exp(2);
    NEAR(with(NULL) / plain, 1);
    NEAR(lse, log(sum));
    NEAR(with(OPTIONS(.causal = 1, .q_offset = INTEGERS(1))), expected(0, 1, HIDDEN));
    NEAR(with(OPTIONS(.window_left = &(int64_t){0})), 100);
    NEAR(with(OPTIONS(.window_right = &(int64_t){0}, .q_offset = INTEGERS(0))), 1);
    NEAR(with(OPTIONS(.kv_lens = INTEGERS(2))), expected(0, 1, HIDDEN));
    NEAR(with(OPTIONS(.mask = ARRAY(EAVES_BOOL, "\0\2\0", 3))), 10);
    NEAR(with(OPTIONS(.bias = F32(k, 3))) / expected(0, 2, 4), 1);
    NEAR(with(OPTIONS(.scale = &(double){0})) / 37, 1);
    NEAR(with(OPTIONS(.softcap = &(double){1})) / expected(0, tanh(1), tanh(2)), 1);
    NEAR(with(OPTIONS(.alibi_slopes = REALS(0.5))) / expected(-1, 0.5, 2), 1);
    NEAR(with(OPTIONS(.sinks = REALS(log(sum)))) / plain, 0.5);
    NEAR(with(OPTIONS(.k_scale = REALS(2), .v_scale = REALS(3))) / expected(0, 2, 4), 3);
    for (size_t backend = 0; eaves_backend(backend); backend++)
        for (size_t i = 0; eaves_compute_type(backend, i); i++) {
            const char *name = eaves_backend(backend), *compute = eaves_compute_type(backend, i);
            CHECK(fabs(with(OPTIONS(.backend = name, .compute = compute)) / plain - 1) < 1e-2);
        }

    int dropped = 0;
    for (uint64_t seed = 0; seed < 64; seed++) {
        double kept_or_not = with(OPTIONS(.kv_lens = INTEGERS(1), .dropout_p = 0.5, .seed = seed));
        CHECK(kept_or_not == 0 || kept_or_not == 2);
        dropped += kept_or_not == 0;
    }
    CHECK(dropped > 16 && dropped < 48);

    const eaves_array *tiny = F32(((float[]){1e-40f}), 1, 1, 1, 1);
    for (int keep = 0; keep < 2; keep++) {
        CHECK(eaves_attention(Q, Q, tiny, OUTPUTS(.out = OUT), OPTIONS(.keep_denormals = keep)) == EAVES_OK);
        CHECK(out == (keep ? 1e-40f : 0));
    }
}

static void layouts(void) {
    eaves_array reversed = *F32(v + 2, 1, 1, 3, 1);
    reversed.strides = (ptrdiff_t[]){0, 0, -1, 0};
    CHECK(eaves_attention(Q, K, &reversed, OUTPUTS(.out = OUT), NULL) == EAVES_OK);
    NEAR(out / expected(2, 1, 0), 1);

    const eaves_array *table = ARRAY(EAVES_I32, ((int32_t[]){2, 0}), 1, 2);
    const eaves_options *paged = OPTIONS(.page_table = table, .kv_lens = INTEGERS(2));
    CHECK(eaves_attention(Q, F32(k, 3, 1, 1, 1), F32(v, 3, 1, 1, 1), OUTPUTS(.out = OUT), paged) == EAVES_OK);
    NEAR(out / expected(0, HIDDEN, 2), 1);

    float two[2];
    const eaves_options *packed = OPTIONS(.cu_seqlens_q = INTEGERS(0, 1, 2), .cu_seqlens_k = INTEGERS(0, 2, 3));
    const eaves_outputs *into_two = OUTPUTS(.out = F32(two, 2, 1, 1));
    CHECK(eaves_attention(F32(k, 2, 1, 1), F32(k, 3, 1, 1), F32(v, 3, 1, 1), into_two, packed) == EAVES_OK);
    NEAR(two[0], 5.5);
    NEAR(two[1], 100);
}

static void merge_joins_parts(void) {
    const eaves_array *outs[] = {F32(v, 1, 1, 1, 1), F32(v + 1, 1, 1, 1, 1)};
    const eaves_array *lses[] = {F32(k, 1, 1, 1), F32(k + 1, 1, 1, 1)};
    CHECK(eaves_merge(2, outs, lses, OUT, LSE, OPTIONS(.sinks = REALS(log(1 + exp(1))))) == EAVES_OK);
    NEAR(out, expected(0, 1, HIDDEN) / 2);
    NEAR(lse, log(2 + 2 * exp(1)));
}

static void backward_matches_the_formulas(void) {
    float stats[2], dq, dk[3], dv[3], dbias[3], zeros[3] = {0};
    double dsink;
    const eaves_options *options = OPTIONS(.bias = F32(zeros, 3), .sinks = REALS(0));
    const eaves_array *kept = F32(stats, 1, 1, 1, 2);
    CHECK(eaves_attention(Q, K, V, OUTPUTS(.out = OUT, .stats = kept), options) == EAVES_OK);
    eaves_saved saved = {sizeof saved, Q, K, V, OUT, kept, .d_out = Q, .d_lse = F32(q, 1, 1, 1)};
    eaves_gradients gradients = {sizeof gradients, F32(&dq, 1, 1, 1, 1), F32(dk, 1, 1, 3, 1),
                                 F32(dv, 1, 1, 3, 1), F32(dbias, 3), &dsink, 1};
    CHECK(eaves_backward(&saved, &gradients, options) == EAVES_OK);
    double sum = 2 + exp(1) + exp(2), want_dq = 0;
    for (int key = 0; key < 3; key++) {
        double weight = exp(k[key]) / sum, d_score = weight * (v[key] - out + 1);
        NEAR(dv[key], weight);
        NEAR(dk[key] / d_score, 1);
        NEAR(dbias[key] / d_score, 1);
        want_dq += d_score * k[key];
    }
    NEAR(dq / want_dq, 1);
    NEAR(dsink, (1 - out) / sum);
}

static void a_rotated_cache_is_copied_as_it_is_stored(void) {
    const float query[] = {1, 0, 0, 0}, keys[] = {0, 4, 0, 0, 2, 0, 0, 0}, values[] = {1, 10};
    float stored_k[8], stored_v[2];
    const eaves_array *stored[] = {F32(stored_k, 1, 1, 2, 4), F32(stored_v, 1, 1, 2, 1)};
    const eaves_reals plain = {0};
    const eaves_integers all = {0};
    eaves_cache *caches[2];
    for (int which = 0; which < 2; which++) {
        CHECK(eaves_cache_new(1, 1, 4, 1, EAVES_F32, plain, plain, &caches[which]) == EAVES_OK);
        CHECK(eaves_cache_set_rotation(caches[which], 1, 0) == EAVES_OK);
    }
    CHECK(eaves_cache_append_with(caches[0], F32(keys, 1, 1, 2, 4), F32(values, 1, 1, 2, 1), all, NULL) == EAVES_OK);
    FAILS(eaves_cache_set_rotation(caches[0], 0, 0), EAVES_ERROR_VALUE, "empty");
    FAILS(eaves_cache_read_stored(caches[0], ARRAY(EAVES_F16, stored_k, 1, 1, 2, 4), stored[1]), EAVES_ERROR_TYPE, "stores f32");
    CHECK(eaves_cache_read_stored(caches[0], stored[0], stored[1]) == EAVES_OK);
    CHECK(!memcmp(stored_k, (float[]){2, -2, 2, -2, 1, 1, 1, 1}, sizeof stored_k));
    CHECK(eaves_cache_append_stored(caches[1], stored[0], stored[1], all) == EAVES_OK);
    CHECK(eaves_cache_attend(caches[1], F32(query, 1, 1, 1, 4), OUTPUTS(.out = OUT), NULL) == EAVES_OK);
    NEAR(out, expected(0, 1, HIDDEN));
    eaves_cache_free(caches[0]);
    eaves_cache_free(caches[1]);
}

static void centres_move_with_the_stored_keys(void) {
    float keys[] = {1000, 1002}, values[] = {1, 3}, zero[] = {0}, stored_k[2], stored_v[2], centre = -1;
    const eaves_array *stored[] = {F32(stored_k, 1, 2, 1), F32(stored_v, 1, 2, 1)};
    const eaves_reals plain = {0};
    const eaves_integers all = {0};
    eaves_cache *caches[3];
    for (int which = 0; which < 3; which++) {
        CHECK(eaves_cache_new(1, 1, 1, 1, which < 2 ? EAVES_F32 : EAVES_F8_E4M3, plain, plain, &caches[which]) == EAVES_OK);
        CHECK(eaves_cache_set_centering(caches[which], 1) == EAVES_OK);
    }
    CHECK(eaves_cache_centers(caches[0], &centre, 1) == EAVES_OK && centre == 0);
    CHECK(eaves_cache_append(caches[0], F32(keys, 1, 1, 2, 1), F32(values, 1, 1, 2, 1), all) == EAVES_OK);
    FAILS(eaves_cache_append(caches[2], F32(keys, 1, 1, 2, 1), F32(values, 1, 1, 2, 1), all), EAVES_ERROR_VALUE, "k_scale");
    FAILS(eaves_cache_centers(caches[0], &centre, 0), EAVES_ERROR_VALUE, "room");
    CHECK(eaves_cache_centers(caches[0], &centre, 1) == EAVES_OK && centre == 1001);
    CHECK(eaves_cache_read_stored(caches[0], stored[0], stored[1]) == EAVES_OK && stored_k[0] == -1);
    FAILS(eaves_cache_set_centers(caches[0], zero, 1), EAVES_ERROR_VALUE, "empty");
    CHECK(eaves_cache_set_centers(caches[1], &centre, 1) == EAVES_OK);
    CHECK(eaves_cache_append_stored(caches[1], stored[0], stored[1], all) == EAVES_OK);
    CHECK(eaves_cache_centers(caches[1], zero, 1) == EAVES_OK && zero[0] == 1001);
    for (int which = 0; which < 3; which++) eaves_cache_free(caches[which]);
}

static void cache_grows_and_shrinks(void) {
    eaves_cache *cache;
    size_t lengths[2];
    CHECK(eaves_cache_new(1, 1, 1, 1, EAVES_F16, REALS(0.5), (eaves_reals){0}, &cache) == EAVES_OK);
    CHECK(eaves_cache_append(cache, K, V, (eaves_integers){0}) == EAVES_OK);
    CHECK(eaves_cache_crop(cache, INTEGERS(2)) == EAVES_OK);
    CHECK(eaves_cache_attend(cache, Q, OUTPUTS(.out = OUT), NULL) == EAVES_OK);
    NEAR(out, expected(0, 1, HIDDEN));
    CHECK(eaves_cache_reorder(cache, INTEGERS(0, 0)) == EAVES_OK);
    FAILS(eaves_cache_lengths(cache, lengths, 1), EAVES_ERROR_VALUE, "lengths");
    CHECK(eaves_cache_lengths(cache, lengths, 2) == EAVES_OK && lengths[0] == 2 && lengths[1] == 2);
    eaves_cache_free(cache);
    FAILS(eaves_cache_crop(NULL, INTEGERS(0)), EAVES_ERROR_VALUE, "cache");
}

static void cache_of_two_types_slides(void) {
    eaves_cache *cache;
    const eaves_reals plain = {0};
    CHECK(eaves_cache_new_mixed(1, 1, 1, 1, EAVES_F32, EAVES_F16, plain, plain, &cache) == EAVES_OK);
    CHECK(eaves_cache_append(cache, K, V, (eaves_integers){0}) == EAVES_OK);
    CHECK(eaves_cache_keep_last(cache, INTEGERS(2)) == EAVES_OK);
    CHECK(eaves_cache_attend(cache, Q, OUTPUTS(.out = OUT), NULL) == EAVES_OK);
    NEAR(out, expected(HIDDEN, 1, 2));
    FAILS(eaves_cache_keep_last(cache, INTEGERS(-1)), EAVES_ERROR_VALUE, "tokens");
    eaves_cache_free(cache);
    FAILS(eaves_cache_new_mixed(1, 1, 1, 1, EAVES_F64, EAVES_F16, plain, plain, &cache), EAVES_ERROR_TYPE, "f64");
}

static void explain_truncates_like_snprintf(void) {
    char text[2048];
    size_t length;
    CHECK(eaves_explain(Q, K, V, EAVES_F32, OPTIONS(.backend = "portable"), text, sizeof text, &length) == EAVES_OK);
    CHECK(strstr(text, "portable") && strlen(text) == length);
    CHECK(eaves_explain(Q, K, V, EAVES_F32, OPTIONS(.kernel = "portable-f32"), text, sizeof text, NULL) == EAVES_OK);
    CHECK(strstr(text, "by portable-f32"));
    FAILS(try_with(OPTIONS(.kernel = "abacus")), EAVES_ERROR_UNSUPPORTED, "abacus");
    CHECK(eaves_explain(Q, K, V, EAVES_F32, NULL, text, 4, &length) == EAVES_OK && strlen(text) == 3 && length > 3);
    CHECK(eaves_explain(Q, K, V, EAVES_F32, NULL, NULL, 0, &length) == EAVES_OK);
}

static void descriptors_from_older_and_newer_headers(void) {
    eaves_options older = {offsetof(eaves_options, mask), .backend = "past the end, so never read"};
    CHECK(try_with(&older) == EAVES_OK);
    struct { eaves_options known; size_t added; } newer = {.known.struct_size = sizeof newer};
    CHECK(try_with(&newer.known) == EAVES_OK);
    newer.added = 1;
    FAILS(try_with(&newer.known), EAVES_ERROR_UNSUPPORTED, "options");
    eaves_options of_no_header = {offsetof(eaves_options, block_size), .block_mask = (eaves_array *)1};
    FAILS(try_with(&of_no_header), EAVES_ERROR_UNSUPPORTED, "options");
    FAILS(try_with(&(eaves_options){0}), EAVES_ERROR_VALUE, "struct_size");
}

static void *error_of_a_new_thread(void *length) {
    *(size_t *)length = strlen(eaves_last_error());
    return NULL;
}

static void misuse_is_named_and_writes_nothing(void) {
    FAILS(eaves_attention(Q, NULL, V, OUTPUTS(.out = OUT), NULL), EAVES_ERROR_VALUE, "k:");
    FAILS(eaves_attention(Q, K, F32(NULL, 1, 1, 3, 1), OUTPUTS(.out = OUT), NULL), EAVES_ERROR_VALUE, "v:");
    FAILS(eaves_attention(Q, K, V, NULL, NULL), EAVES_ERROR_VALUE, "outputs");
    FAILS(eaves_attention(OUT, K, V, OUTPUTS(.out = OUT), NULL), EAVES_ERROR_VALUE, "overlap");
    FAILS(try_with(OPTIONS(.mask = ARRAY(99, k, 3))), EAVES_ERROR_TYPE, "mask");
    FAILS(try_with(OPTIONS(.mask = F32(k, 3))), EAVES_ERROR_TYPE, "mask");
    FAILS(try_with(OPTIONS(.bias = F32(k, SIZE_MAX, 3))), EAVES_ERROR_VALUE, "bias");
    FAILS(try_with(OPTIONS(.window_left = &(int64_t){-1})), EAVES_ERROR_VALUE, "negative");
    FAILS(try_with(OPTIONS(.k_scale = REALS(0))), EAVES_ERROR_VALUE, "k_scale");
    FAILS(try_with(OPTIONS(.sinks = {NULL, 1})), EAVES_ERROR_VALUE, "sinks");
    FAILS(try_with(OPTIONS(.compute = "f8")), EAVES_ERROR_VALUE, "compute");
    FAILS(try_with(OPTIONS(.cu_seqlens_q = INTEGERS(0, 1))), EAVES_ERROR_VALUE, "cu_seqlens_k");
    FAILS(try_with(OPTIONS(.executor = &(eaves_executor){sizeof(eaves_executor), .threads = 2})),
          EAVES_ERROR_VALUE, "executor");
    CHECK(isnan(out));

    pthread_t thread;
    size_t length = 1;
    CHECK(!pthread_create(&thread, NULL, error_of_a_new_thread, &length) && !pthread_join(thread, NULL));
    CHECK(length == 0);
}

static int32_t stop(void *polls) { return ++*(int *)polls; }

static void should_stop_ends_a_long_call(void) {
    // A million keys and queries, all the same row: hours of work in a few megabytes.
    enum { TOKENS = 1 << 20 };
    static float row[64], result[TOKENS];
    eaves_array wide = {sizeof wide, row, EAVES_F32, 2, (size_t[]){TOKENS, 64}, (ptrdiff_t[]){0, 1}}, narrow = wide;
    narrow.shape = (size_t[]){TOKENS, 1};
    int polls = 0;
    const eaves_options *options = OPTIONS(.should_stop = stop, .should_stop_context = &polls);
    CHECK(eaves_attention(&wide, &wide, &narrow, OUTPUTS(.out = F32(result, TOKENS, 1)), options) ==
          EAVES_ERROR_INTERRUPTED);
    CHECK(polls == 1);
}

static int thread_count(void) {
    int count = 0;
    DIR *tasks = opendir("/proc/self/task");
    CHECK(tasks);
    for (struct dirent *task; (task = readdir(tasks));) count += task->d_name[0] != '.';
    closedir(tasks);
    return count;
}

// Leaves room for scratch, but not for a new stack.
static void limit_address_space(void) {
    unsigned long pages;
    FILE *statm = fopen("/proc/self/statm", "r");
    CHECK(statm && fscanf(statm, "%lu", &pages) == 1 && !fclose(statm));
    rlim_t bytes = pages * (rlim_t)sysconf(_SC_PAGESIZE) + (1 << 20);
    CHECK(!setrlimit(RLIMIT_AS, &(struct rlimit){bytes, bytes}));
}

static void forked_children_agree_with_or_without_threads(void) {
    enum { SIZE = 16 * 256 * 32 };
    static float x[SIZE], first[SIZE], again[SIZE];
    for (int i = 0; i < SIZE; i++) x[i] = sinf((float)i);
    const eaves_array *in = F32(x, 16, 256, 32);
    CHECK(eaves_attention(in, in, in, OUTPUTS(.out = F32(first, 16, 256, 32)), OPTIONS(.threads = 2)) == EAVES_OK);
    for (int starved = 0; starved < 2; starved++) {
        pid_t child = fork();
        if (child == 0) {
            if (starved) limit_address_space();
            CHECK(eaves_attention(in, in, in, OUTPUTS(.out = F32(again, 16, 256, 32)), OPTIONS(.threads = 8)) == EAVES_OK);
            CHECK(!memcmp(first, again, sizeof first));
            CHECK(starved ? thread_count() < 8 : thread_count() == 8);
            _exit(0);
        }
        int status;
        CHECK(waitpid(child, &status, 0) == child && status == 0);
    }
}

static void without_memory_calls_fail_and_then_recover(void) {
    pid_t child = fork();
    if (child == 0) {
        eaves_cache *cache, *none;
        size_t length;
        eaves_reals plain = {0};
        CHECK(eaves_cache_new(1, 1, 1, 1, EAVES_F32, plain, plain, &cache) == EAVES_OK);
        with(NULL);  // A process's first call counts the cores, for which Rust's library must allocate.
        limit_address_space();
        void **taken = NULL;
        for (size_t size = 4096; size >= sizeof taken; size -= 8)
            for (void **more; (more = malloc(size)); taken = more) *more = taken;

        FAILS(try_with(NULL), EAVES_ERROR_OUT_OF_MEMORY, "allocate");
        FAILS(eaves_cache_append(cache, K, V, (eaves_integers){0}), EAVES_ERROR_OUT_OF_MEMORY, "allocate");
        FAILS(eaves_cache_new(1, 1, 1, 1, EAVES_F32, plain, plain, &none), EAVES_ERROR_OUT_OF_MEMORY, "allocate");
        FAILS(eaves_merge(1, (const eaves_array *[]){Q}, (const eaves_array *[]){F32(k, 1, 1, 1)}, OUT, LSE, NULL),
              EAVES_ERROR_OUT_OF_MEMORY, "outs");
        FAILS(eaves_attention(Q, NULL, V, OUTPUTS(.out = OUT), NULL), EAVES_ERROR_VALUE, "k:");
        CHECK(!none && eaves_cache_lengths(cache, &length, 1) == EAVES_OK && length == 0);

        for (void **next; taken; taken = next) next = *taken, free(taken);
        NEAR(with(NULL) / expected(0, 1, 2), 1);
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void a_plan_runs_on_many_inputs(void) {
    const unsigned char shown[] = {1, 0, 1}, other[] = {1, 0, 1};
    const float doubled[] = {2, 20, 200}, one[] = {1};
    float stats[2], d_v[3];
    const eaves_array *mask = ARRAY(EAVES_BOOL, shown, 3);
    const eaves_outputs *outputs = OUTPUTS(.out = OUT, .stats = F32(stats, 1, 1, 1, 2));
    eaves_prepared *plan, *none;
    CHECK(eaves_prepare(Q, K, V, OPTIONS(.mask = mask), &plan) == EAVES_OK);
    CHECK(eaves_prepared_attention(plan, Q, K, F32(doubled, 1, 1, 3, 1), outputs,
                                   OPTIONS(.mask = mask, .scale = &(double){0.5})) == EAVES_OK);
    NEAR(out / expected(0, HIDDEN, 1), 2);
    CHECK(eaves_prepared_attention(plan, Q, K, V, outputs, OPTIONS(.mask = mask)) == EAVES_OK);
    NEAR(out / expected(0, HIDDEN, 2), 1);

    const eaves_saved saved = {sizeof saved, Q, K, V, OUT, outputs->stats, F32(one, 1, 1, 1, 1)};
    const eaves_gradients wanted = {sizeof wanted, .v = F32(d_v, 1, 1, 3, 1)};
    CHECK(eaves_prepared_backward(plan, &saved, &wanted, OPTIONS(.mask = mask)) == EAVES_OK);
    NEAR(d_v[0], 1 / (1 + exp(2)));
    CHECK(d_v[1] == 0);

    FAILS(eaves_prepared_attention(plan, Q, K, V, outputs, OPTIONS(.mask = ARRAY(EAVES_BOOL, other, 3))),
          EAVES_ERROR_VALUE, "mask");
    FAILS(eaves_prepared_backward(plan, &saved, &wanted, OPTIONS(.mask = mask, .causal = 1)), EAVES_ERROR_VALUE, "causal");
    FAILS(eaves_prepared_attention(NULL, Q, K, V, outputs, NULL), EAVES_ERROR_VALUE, "prepared");
    FAILS(eaves_prepare(Q, K, V, NULL, NULL), EAVES_ERROR_VALUE, "prepared");
    FAILS(eaves_prepare(Q, K, Q, NULL, &none), EAVES_ERROR_VALUE, "length");
    eaves_prepared_free(none);
    eaves_prepared_free(plan);
}

static void blocks_hold_what_ggml_would(void) {
    float row[32], back[32];
    unsigned char q8[34], q4[18];
    for (int i = 0; i < 32; i++) row[i] = 2 * (i % 16) - 16;
    const eaves_array *as_q8 = ARRAY(EAVES_Q8_0, q8, 1, 1), *as_q4 = ARRAY(EAVES_Q4_0, q4, 1, 1);
    CHECK(eaves_convert(F32(row, 1, 32), as_q8, NULL) == EAVES_OK && q8[2] == (unsigned char)-127);
    // The scale is 2, which is 0x4000 in f16.
    CHECK(eaves_convert(F32(row, 1, 32), as_q4, NULL) == EAVES_OK && !memcmp(q4, "\x00\x40\x00\x11\x22", 5));
    // With a single key, the output is its value.
    CHECK(eaves_attention(F32(row, 1, 32), as_q8, as_q4, OUTPUTS(.out = F32(back, 1, 32)), NULL) == EAVES_OK);
    CHECK(!memcmp(row, back, sizeof row));
    // In each of the other formats, numbers that it holds exactly at a scale of 1, which is 0x3c00.
    for (int i = 0; i < 32; i++) row[i] = i % 2 ? 15 : i / 2 - 16;
    const eaves_dtype exact[] = {EAVES_Q5_0, EAVES_Q5_1};
    for (int i = 0; i < 2; i++) {
        const eaves_array *blocks = ARRAY(exact[i], q8, 1, 1);
        CHECK(eaves_convert(F32(row, 1, 32), blocks, NULL) == EAVES_OK && !memcmp(q8, "\x00\x3c", 2));
        CHECK(eaves_convert(blocks, F32(back, 1, 32), NULL) == EAVES_OK && !memcmp(row, back, sizeof row));
    }
    for (int i = 0; i < 32; i++) row[i] = i % 16 + 100;
    CHECK(eaves_convert(F32(row, 1, 32), ARRAY(EAVES_Q4_1, q8, 1, 1), NULL) == EAVES_OK);
    CHECK(!memcmp(q8, "\x00\x3c\x40\x56\x00\x11\x22", 7));
    for (int i = 0; i < 32; i++) row[i] = i < 16 ? -127 : 13;
    CHECK(eaves_convert(F32(row, 1, 32), ARRAY(EAVES_IQ4_NL, q4, 1, 1), NULL) == EAVES_OK && !memcmp(q4, "\x00\x3c\x90", 3));
    FAILS(eaves_convert(F32(row, 1, 31), as_q4, NULL), EAVES_ERROR_VALUE, "multiple of 32");
}

static void all_but(void *hidden, size_t item, size_t head, size_t query, size_t first, size_t keys, uint8_t *visible) {
    CHECK(item + head + query == 0 && first + keys <= 3);
    for (size_t i = 0; i < keys; i++)
        if (first + i != *(size_t *)hidden) visible[i] = 7;
}

static void block_masks(void) {
    const int32_t states[] = {EAVES_BLOCK_PARTIAL, EAVES_BLOCK_FULL};
    eaves_options o = {sizeof o, .block_mask = ARRAY(EAVES_BOOL, "\1\0", 2), .block_size = {1, 2}};
    NEAR(with(&o), expected(0, 1, HIDDEN));
    o.block_mask = ARRAY(EAVES_I32, states, 2);
    FAILS(try_with(&o), EAVES_ERROR_VALUE, "needs a mask_function");
    o.mask_function = all_but;
    o.mask_function_context = &(size_t){0};
    NEAR(with(&o) / expected(HIDDEN, 1, 2), 1);
    o.mask_function_context = &(size_t){2};  // which is in the full block
    NEAR(with(&o) / expected(0, 1, 2), 1);
    o.struct_size = offsetof(eaves_options, kernel);  // as in the first header with block masks
    o.kernel = "past the end, so never read";
    o.mask_function_context = &(size_t){0};
    NEAR(with(&o) / expected(HIDDEN, 1, 2), 1);
    o.block_size[0] = 0;
    FAILS(try_with(&o), EAVES_ERROR_VALUE, "block_mask");
}

static void linear_attention(void) {
    const float key[] = {2, 2}, values[] = {4, 8}, g[] = {0, logf(0.5f)}, beta[] = {1, 0.5f}, taps[] = {10, 1};
    float outs[2], state = 100;
    eaves_delta_rule rule = {sizeof rule, F32(key, 1, 1, 2, 1), F32(key, 1, 1, 2, 1), F32(values, 1, 1, 2, 1),
                             F32(g, 1, 1, 2), F32(beta, 1, 1, 2), .scale = &(double){3}, .normalize_qk = 1};
    const eaves_array *to = F32(outs, 1, 1, 2, 1), *kept = F32(&state, 1, 1, 1, 1);
    CHECK(eaves_gated_delta_rule(&rule, to, kept, NULL) == EAVES_OK);
    NEAR(outs[0] / 12, 1);
    NEAR(state / 5, 1);
    rule.beta = F32(g, 1, 1, 2);  // which writes nothing at first
    rule.initial = kept;
    CHECK(eaves_gated_delta_rule(&rule, to, kept, NULL) == EAVES_OK);
    NEAR(outs[0] / 15, 1);
    rule.initial = F32(&state, 1, 1, 1, 1);
    FAILS(eaves_gated_delta_rule(&rule, to, kept, NULL), EAVES_ERROR_VALUE, "overlaps");

    eaves_convolution conv = {sizeof conv, F32(values, 1, 2, 1), F32(taps, 1, 2), F32(key, 1)};
    CHECK(eaves_causal_conv1d(&conv, F32(outs, 1, 2, 1), NULL, NULL) == EAVES_OK && outs[0] == 6 && outs[1] == 50);
    state = 3;
    conv.initial = F32(&state, 1, 1, 1);
    CHECK(eaves_causal_conv1d(&conv, F32(outs, 1, 2, 1), conv.initial, NULL) == EAVES_OK && outs[0] == 36 && state == 8);
    conv.cu_seqlens = (eaves_integers){(int64_t[]){0, 3}, 2};
    FAILS(eaves_causal_conv1d(&conv, F32(outs, 1, 2, 1), NULL, NULL), EAVES_ERROR_VALUE, "cu_seqlens");
}

static void *every_function(void *unused) {
    each_option_has_its_effect();
    block_masks();
    linear_attention();
    layouts();
    merge_joins_parts();
    backward_matches_the_formulas();
    centres_move_with_the_stored_keys();
    cache_grows_and_shrinks();
    cache_of_two_types_slides();
    a_rotated_cache_is_copied_as_it_is_stored();
    blocks_hold_what_ggml_would();
    a_plan_runs_on_many_inputs();
    explain_truncates_like_snprintf();
    descriptors_from_older_and_newer_headers();
    misuse_is_named_and_writes_nothing();
    should_stop_ends_a_long_call();
    return unused;
}

int main(void) {
    alarm(60);
    on_a_small_stack(every_function);
    without_memory_calls_fail_and_then_recover();
    forked_children_agree_with_or_without_threads();
    printf("the C interface of eaves %s passes\n", eaves_version());
    return 0;
}
