// Times single operations in ggml, as stock and with the plug-in in turns: sparse masks and linear attention.
//
//     cc -O2 -I ggml/include benchmarks/ggml_operations.c -L build/bin -lggml -lggml-base -lggml-cpu -lm -o operations
//     eaves ggml -- ./operations THREADS
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "ggml-cpu.h"

// A back end that is made directly stays stock.
static ggml_backend_t stock, ours;
static struct ggml_context *context;

static struct ggml_tensor *numbers(enum ggml_type type, int64_t a, int64_t b, int64_t c, float low, float high) {
  struct ggml_tensor *tensor = ggml_new_tensor_3d(context, type, a, b, c);
  float *row = malloc(sizeof(float) * a);
  for (int64_t index = 0; index < b * c; index++) {
    if (index < 64)
      for (int i = 0; i < a; i++) row[i] = low + (high - low) * (float)drand48();
    ggml_quantize_chunk(type, row, (char *)tensor->data + index * tensor->nb[1], 0, 1, a, NULL);
  }
  free(row);
  return tensor;
}

// Prints the best milliseconds of each, and the ratio.
static void compare(struct ggml_tensor *node) {
  struct ggml_cgraph *graph = ggml_new_graph(context);
  ggml_build_forward_expand(graph, node);
  double best[2] = {INFINITY, INFINITY};
  for (int64_t round = 0, end = ggml_time_us() + 150000; round < 2 || ggml_time_us() < end; round++)
    for (int side = 0; side < 2; side++) {
      const int64_t start = ggml_time_us();
      ggml_backend_graph_compute(side ? ours : stock, graph);
      best[side] = fmin(best[side], (ggml_time_us() - start) / 1e3);
    }
  printf(" | %.3g, %.3g: %.2fx", best[0], best[1], best[0] / best[1]);
}

// A width of 576 is latent attention, whose values lie in its keys. The cache is token-major, as llama.cpp's.
static void sparse(enum ggml_type type, int heads, int kv_heads, int width, int queries, int keys) {
  const double shares[] = {1 / 64.0, 0.1, 0.25, 0.5, 0.75};
  struct ggml_tensor *q = numbers(GGML_TYPE_F32, width, queries, heads, -1, 1);
  struct ggml_tensor *k = ggml_permute(context, numbers(type, width, kv_heads, keys, -1, 1), 0, 2, 1, 3);
  struct ggml_tensor *v = width == 576 ? ggml_view_2d(context, k, 512, keys, k->nb[1], 0)
                                       : ggml_permute(context, numbers(type, width, kv_heads, keys, -1, 1), 0, 2, 1, 3);
  struct ggml_tensor *mask = ggml_new_tensor_2d(context, GGML_TYPE_F16, keys, queries);
  printf("| %s, %d/%d heads of %d, %d x %d", ggml_type_name(type), heads, kv_heads, width, queries, keys);
  for (int share = 0; share < 5; share++) {
    for (int i = 0; i < keys * queries; i++)
      ((ggml_fp16_t *)mask->data)[i] = ggml_fp32_to_fp16(drand48() < shares[share] ? 0 : -INFINITY);
    compare(ggml_flash_attn_ext(context, q, k, v, mask, 0.1f, 0, 0));
  }
  puts(" |");
}

static void linear(int tokens) {
  enum { HEADS = 32, WIDTH = 128, CHANNELS = 8192, TAPS = 4 };
  struct ggml_tensor *rows[3], *gates[2], *state = numbers(GGML_TYPE_F32, WIDTH, WIDTH, HEADS, -1, 1);
  for (int i = 0; i < 3; i++) rows[i] = numbers(GGML_TYPE_F32, WIDTH, i < 2 ? HEADS / 2 : HEADS, tokens, -0.1f, 0.1f);
  for (int i = 0; i < 2; i++) gates[i] = numbers(GGML_TYPE_F32, 1, HEADS, tokens, i ? 0 : -0.1f, i);
  printf("| %d", tokens);
  compare(ggml_gated_delta_net(context, rows[0], rows[1], rows[2], gates[0], gates[1], state, 1));
  struct ggml_tensor *inputs = numbers(GGML_TYPE_F32, TAPS - 1 + tokens, CHANNELS, 1, -1, 1);
  compare(ggml_ssm_conv(context, inputs, numbers(GGML_TYPE_F32, TAPS, CHANNELS, 1, -1, 1)));
  puts(" |");
}

int main(int count, char **words) {
  stock = ggml_backend_cpu_init(), ours = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
  for (int side = 0; side < 2; side++) ggml_backend_cpu_set_n_threads(side ? ours : stock, count > 1 ? atoi(words[1]) : 2);
  context = ggml_init((struct ggml_init_params){.mem_size = 1 << 30});

  puts("| tokens | delta rule | convolution |");
  for (int tokens = 2; tokens <= 512; tokens *= 4) linear(tokens);
  puts("\n| keys visible | 1/64 | 10% | 25% | 50% | 75% |");
  sparse(GGML_TYPE_F16, 64, 1, 576, 1, 131072);
  sparse(GGML_TYPE_F16, 16, 1, 576, 64, 4096);
  sparse(GGML_TYPE_F16, 32, 8, 128, 1, 16384);
  sparse(GGML_TYPE_F16, 16, 8, 128, 8, 4096);
  sparse(GGML_TYPE_Q8_0, 16, 8, 128, 64, 2048);
  sparse(GGML_TYPE_F16, 12, 12, 64, 1, 256);
  sparse(GGML_TYPE_F16, 12, 12, 64, 1, 8192);
  sparse(GGML_TYPE_F16, 12, 12, 64, 32, 4096);
  sparse(GGML_TYPE_F16, 8, 8, 128, 128, 4096);
}
