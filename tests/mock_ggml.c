// A ggml of a few lines, with the layout of 1.0, that loads the plug-in and gives it one attention on a small stack.
// Each macro below is one thing that a host says, and a test defines it to something else.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef VERSION
#define VERSION "1.0.0"
#endif
#ifndef OP_NAME
#define OP_NAME (op ? "FLASH_ATTN_EXT" : "NONE")
#endif
#ifndef TYPE_NAME
#define TYPE_NAME "f32"
#endif
#ifndef BUFFER_TYPE
#define BUFFER_TYPE &buffer_is_host
#endif
#ifndef DATA
#define DATA tensor->data
#endif
#ifndef NODE_COUNT
#define NODE_COUNT 1
#endif
#ifndef NODE
#define NODE *graph
#endif
// A statement that changes `q`, `k`, `out` or `threads`.
#ifndef EDIT
#define EDIT
#endif

struct tensor {
  int type;
  void *buffer;
  int64_t sizes[4];
  size_t strides[4];
  int op;
  float parameters[16];
  int flags;
  struct tensor *sources[10];
  void *view[2], *data;
  char name[64];
  void *rest[2];
};

struct backend {
  void *guid, *name;
  void (*free)(struct backend *);
  void *unused[10];
  int (*compute)(struct backend *, struct tensor **);
  void *events[3], *device;
};

struct device {
  void *names[2];
  void (*memory)(struct device *, size_t *, size_t *);
  void *kind;
  void (*properties)(struct device *, void *);
  struct backend *(*new_backend)(struct device *, const char *);
  void *buffers[3];
  bool (*supports_op)(struct device *, struct tensor *);
  bool (*supports_buffer_type)(struct device *, bool *);
  void *events[4], *registry;
};

struct registry {
  int api_version;
  void *name, *device_count;
  struct device *(*device)(struct registry *, size_t);
  void *(*function)(struct registry *, const char *);
};

bool buffer_is_host = true;

// Digits that run up to memory which cannot be read.
const char *unterminated(void) {
  const size_t page = (size_t)getpagesize();
  char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(pages + page, page, PROT_NONE);
  return memset(pages + page - 5, '1', 5);
}

const char *ggml_version(void) { return VERSION; }
const char *ggml_op_name(int op) { return OP_NAME; }
const char *ggml_type_name(int type) { return TYPE_NAME; }
void *ggml_backend_cpu_buffer_type(void) { return BUFFER_TYPE; }
bool ggml_backend_buft_is_host(bool *buffer_type) { return *buffer_type; }
void *ggml_get_data(struct tensor *tensor) { return DATA; }
void *ggml_backend_get_device(struct backend *backend) { return backend->device; }
void *ggml_backend_dev_backend_reg(struct device *device) { return device->registry; }
int ggml_graph_n_nodes(struct tensor **graph) { return NODE_COUNT; }
struct tensor *ggml_graph_node(struct tensor **graph, int index) { return NODE; }

enum { WIDTH = 64, KEYS = 300 };

static struct tensor ones(int64_t rows, int64_t heads) {
  float *data = malloc(sizeof(float) * WIDTH * rows * heads);
  for (int i = 0; i < WIDTH * rows * heads; i++) data[i] = 1;
  const size_t row = sizeof(float) * WIDTH;
  return (struct tensor){.sizes = {WIDTH, rows, heads, 1}, {4, row, row * rows, row * rows * heads}, .data = data};
}

// Prints whether the node is supported, the status of computing it, and the first result.
static void attend(struct registry *registry, int queries) {
  struct tensor q = ones(queries, 2), k = ones(KEYS, 1), out = ones(2, queries), *graph = &out;
  out.op = 1, out.parameters[0] = 0.125f, out.sources[0] = &q, out.sources[1] = out.sources[2] = &k;
  float *results = out.data;
  results[0] = 0;
  int threads = 1;
  EDIT;

  struct device *device = registry->device(registry, 0);
  struct backend *backend = device->new_backend(NULL, NULL);
  void (*set_threads)(struct backend *, int) = registry->function(registry, "ggml_backend_set_n_threads");
  set_threads(backend, threads);
  const bool supported = device->supports_op(device, &out);
  const int status = backend->compute(backend, &graph);
  printf("%d %d %.3g\n", supported, status, results[0]);
  backend->free(backend);
}

// Whether every function takes null for an answer of no.
static bool bears_nulls(struct registry *registry) {
  struct device *device = registry->device(NULL, 0);
  struct backend *backend = device->new_backend(NULL, NULL);
  void (*set_threads)(struct backend *, int) = registry->function(NULL, "ggml_backend_set_n_threads");
  set_threads(NULL, 1);
  device->memory(NULL, NULL, NULL);
  device->properties(NULL, NULL);
  backend->free(NULL);
  return backend->device == device && !registry->device(NULL, 1) && !registry->function(NULL, NULL) &&
         !device->supports_op(NULL, NULL) && !device->supports_buffer_type(NULL, NULL) &&
         backend->compute(NULL, NULL) && backend->compute(backend, NULL);
}

static void *run(void *arguments) {
  char **words = arguments;
  void *plugin = dlopen(words[1], RTLD_NOW);
  int (*score)(void) = dlsym(plugin, "ggml_backend_score");
  struct registry *(*init)(void) = dlsym(plugin, "ggml_backend_init");
  if (!score())
    puts(init() ? "a registry without a score" : "off");
  else if (strcmp(words[2], "nulls") == 0)
    printf("%d\n", bears_nulls(init()));
  else
    attend(init(), atoi(words[2]));
  return NULL;
}

// Takes the plug-in's path, and the number of queries or "nulls".
int main(int count, char **words) {
  pthread_attr_t small;
  pthread_t thread;
  pthread_attr_init(&small);
  pthread_attr_setstacksize(&small, PTHREAD_STACK_MIN > 48 << 10 ? PTHREAD_STACK_MIN : 48 << 10);
  return pthread_create(&thread, &small, run, words) || pthread_join(thread, NULL);
}
