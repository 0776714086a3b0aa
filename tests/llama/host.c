// A program that uses ggml alone. A CPU back end from the registry, and the back end `eaves` in a scheduler, must give
// the result of one that the plug-in has not touched.
#include <math.h>
#include <stdio.h>

#include "ggml-cpu.h"

enum { WIDTH = 64, QUERIES = 7, KEYS = 300, HEADS = 4, RESULTS = WIDTH * QUERIES * HEADS };

static void fill(struct ggml_tensor *tensor) {
  for (int i = 0; i < ggml_nelements(tensor); i++) {
    const float number = sinf(i * (float)tensor->ne[1]);
    if (tensor->type == GGML_TYPE_F32)
      ((float *)tensor->data)[i] = number;
    else
      ((ggml_fp16_t *)tensor->data)[i] = ggml_fp32_to_fp16(number);
  }
}

// Prints the name of the back end that computed it.
static void attend(ggml_backend_t *backends, int count, float *results) {
  struct ggml_context *context = ggml_init((struct ggml_init_params){.mem_size = 1 << 22, .no_alloc = true});
  struct ggml_tensor *inputs[] = {
      ggml_new_tensor_3d(context, GGML_TYPE_F32, WIDTH, QUERIES, HEADS),
      ggml_new_tensor_3d(context, GGML_TYPE_F32, WIDTH, KEYS, HEADS / 2),
      ggml_new_tensor_3d(context, GGML_TYPE_F32, WIDTH, KEYS, HEADS / 2),
      ggml_new_tensor_2d(context, GGML_TYPE_F16, KEYS, QUERIES),
  };
  for (int i = 0; i < 4; i++) ggml_set_input(inputs[i]);
  struct ggml_tensor *out = ggml_flash_attn_ext(context, inputs[0], inputs[1], inputs[2], inputs[3], 0.125f, 8, 0);
  struct ggml_cgraph *graph = ggml_new_graph(context);
  ggml_build_forward_expand(graph, out);

  ggml_backend_sched_t scheduler = ggml_backend_sched_new(backends, NULL, count, 64, false, false);
  GGML_ASSERT(ggml_backend_sched_alloc_graph(scheduler, graph));
  for (int i = 0; i < 4; i++) fill(inputs[i]);
  GGML_ASSERT(ggml_backend_sched_graph_compute(scheduler, graph) == GGML_STATUS_SUCCESS);
  ggml_backend_tensor_get(out, results, 0, sizeof(float) * RESULTS);
  puts(ggml_backend_name(ggml_backend_sched_get_tensor_backend(scheduler, out)));
  ggml_backend_sched_free(scheduler);
  ggml_free(context);
}

static void compare(ggml_backend_t *backends, int count, const float *stock) {
  static float results[RESULTS];
  attend(backends, count, results);
  for (int i = 0; i < RESULTS; i++) GGML_ASSERT(fabsf(results[i] - stock[i]) < 1e-5f);
}

int main(void) {
  ggml_backend_load_all();
  static float stock[RESULTS];
  ggml_backend_t untouched = ggml_backend_cpu_init(), cpu = ggml_backend_init_by_name("CPU", NULL);
  attend(&untouched, 1, stock);
  compare(&cpu, 1, stock);
  ggml_backend_t listed[] = {ggml_backend_init_by_name("eaves", NULL), untouched};
  if (listed[0]) compare(listed, 2, stock);
  ggml_backend_free(listed[0]);
  ggml_backend_free(cpu);
  ggml_backend_free(untouched);
}
