// A program that uses ggml alone: its scheduler must give attention to the plug-in, and get the CPU's result.
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "ggml-backend.h"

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

// Returns the name of the back end that computed it.
static const char *attend(ggml_backend_t *backends, int count, float *results) {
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
  const char *name = ggml_backend_name(ggml_backend_sched_get_tensor_backend(scheduler, out));
  ggml_backend_sched_free(scheduler);
  ggml_free(context);
  return name;
}

int main(void) {
  ggml_backend_load_all();
  ggml_backend_t backends[] = {ggml_backend_init_by_name("eaves", NULL), ggml_backend_init_by_name("CPU", NULL)};
  GGML_ASSERT(backends[0] && backends[1]);
  static float ours[RESULTS], stock[RESULTS];
  GGML_ASSERT(strcmp(attend(backends, 2, ours), "eaves") == 0);
  GGML_ASSERT(strcmp(attend(backends + 1, 1, stock), "CPU") == 0);
  for (int i = 0; i < RESULTS; i++) GGML_ASSERT(fabsf(ours[i] - stock[i]) < 1e-5f);
  for (int i = 0; i < 2; i++) ggml_backend_free(backends[i]);
}
