// Causal attention with four query heads that share two key heads. See docs/c.md for how to build it.
#include <math.h>
#include <stdio.h>

#include "eaves.h"

enum { HEADS = 4, KV_HEADS = 2, TOKENS = 6, WIDTH = 8 };

static float q[HEADS][TOKENS][WIDTH], k[KV_HEADS][TOKENS][WIDTH], v[KV_HEADS][TOKENS][WIDTH];
static float out[HEADS][TOKENS][WIDTH];

static eaves_array f32_array(const void *data, const size_t shape[3]) {
    return (eaves_array){sizeof(eaves_array), .data = data, .dtype = EAVES_F32, .rank = 3, .shape = shape};
}

int main(void) {
    // With q all zeros, each token gets the mean of the values up to its own.
    for (int head = 0; head < KV_HEADS; head++)
        for (int token = 0; token < TOKENS; token++) v[head][token][0] = (float)token;

    const size_t q_shape[] = {HEADS, TOKENS, WIDTH}, kv_shape[] = {KV_HEADS, TOKENS, WIDTH};
    eaves_array queries = f32_array(q, q_shape), keys = f32_array(k, kv_shape);
    eaves_array values = f32_array(v, kv_shape), result = f32_array(out, q_shape);
    eaves_outputs outputs = {sizeof outputs, .out = &result};
    eaves_options options = {sizeof options, .causal = 1};

    char plan[1024];
    if (eaves_explain(&queries, &keys, &values, EAVES_F32, &options, plan, sizeof plan, NULL) != EAVES_OK ||
        eaves_attention(&queries, &keys, &values, &outputs, &options) != EAVES_OK) {
        fprintf(stderr, "eaves: %s\n", eaves_last_error());
        return 1;
    }
    printf("%s\n", plan);
    for (int token = 0; token < TOKENS; token++) {
        printf("token %d: %.2f\n", token, out[0][token][0]);
        if (!(fabs(out[0][token][0] - token / 2.0) < 1e-5)) return 1;
    }
    return 0;
}
