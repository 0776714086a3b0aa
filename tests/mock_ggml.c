// A ggml of a few lines, as a library. `run` computes one attention on small stacks, and prints who did and whether it is right.
// Each macro below is one thing that a ggml has or says, and a test defines it to something else.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <math.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

// Fields that are added to the types.
#ifndef TENSOR_START
#define TENSOR_START
#endif
#ifndef BEFORE_OP
#define BEFORE_OP
#endif
#ifndef TENSOR_END
#define TENSOR_END
#endif
#ifndef TABLE_START
#define TABLE_START
#endif
#ifndef CUSTOM_START
#define CUSTOM_START
#endif
#ifndef PARAMETERS
#define PARAMETERS 16
#endif
#ifndef SOURCES
#define SOURCES 10
#endif
// A back end holds its table, and not a pointer to it. A device can be written.
#ifndef TABLE
#define TABLE table[1]
#define OWN_TABLE {BACKEND_TABLE}
#else
#define OWN_TABLE &backend_table
#endif
#ifndef QUALIFIER
#define QUALIFIER
#endif

#ifndef VERSION
#define VERSION "1.0.0"
#endif
#ifndef FIRST_OP
#define FIRST_OP 1
#endif
#ifndef OP_NAME
#define OP_NAME (tensor->op == CUSTOM ? "CUSTOM" : tensor->op == ATTENTION ? "FLASH_ATTN_EXT" : "NONE")
#endif
#ifndef TYPE_NAME
#define TYPE_NAME (type == 0 ? "f32" : type == 1 ? "f16" : NULL)
#endif
#ifndef SCORE
#define SCORE (dot * scale)
#endif
#ifndef THREADS
#define THREADS 3
#endif
// A statement that changes `k`, `out` or `backend` before the graph is computed.
#ifndef EDIT
#define EDIT
#endif

enum { ATTENTION = FIRST_OP, CUSTOM };
enum { WIDTH = 64, KEYS = 300 };

struct tensor {
  TENSOR_START;
  int type;
  void *buffer;
  int64_t sizes[4];
  size_t strides[4];
  BEFORE_OP;
  int op;
  float parameters[PARAMETERS];
  int flags;
  struct tensor *sources[SOURCES];
  void *view[2];
  float *data;
  TENSOR_END;
};

struct custom {
  CUSTOM_START;
  void (*function)(struct tensor *, int, int, void *);
  int tasks;
  void *data;
};

struct arena {
  size_t bytes;
  char *free;
  bool leaves_out_data;
};

struct backend;
struct device;
struct registry;

struct backend_table {
  TABLE_START;
  const char *(*name)(void);
  int (*compute)(struct backend *, struct tensor **, int);
};

struct backend {
  const char *guid;
  struct backend_table TABLE;
  const struct device *device;
  int threads;
};

struct device {
  TABLE_START;
  const char *(*name)(void), *(*description)(void);
  struct backend *(*new_backend)(const struct device *, const char *);
  bool (*supports_op)(const struct device *, struct tensor *);
  struct registry *registry;
};

struct registry {
  int api_version;
  TABLE_START;
  const char *(*name)(void);
  const struct device *(*device)(struct registry *, size_t);
  void *(*function)(struct registry *, const char *);
};

// Digits that run up to memory which cannot be read.
const char *unterminated(void) {
  const size_t page = (size_t)getpagesize();
  char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(pages + page, page, PROT_NONE);
  return memset(pages + page - 5, '1', 5);
}

const char *ggml_version(void) { return VERSION; }
const char *ggml_type_name(int type) { return TYPE_NAME; }
int64_t ggml_blck_size(int type) { return 1; }
const char *ggml_op_desc(struct tensor *tensor) { return OP_NAME; }
void *ggml_get_data(struct tensor *tensor) { return tensor->data; }
size_t ggml_graph_overhead(void) { return 64; }
struct arena *ggml_init(struct arena arena) { return memcpy(malloc(sizeof arena), &arena, sizeof arena); }
void ggml_free(struct arena *arena) { free(arena); }
static void *take(struct arena *arena, size_t bytes) { return (arena->free += (bytes + 63) & -64) - ((bytes + 63) & -64); }

struct tensor *ggml_new_tensor_4d(struct arena *arena, int type, int64_t a, int64_t b, int64_t c, int64_t d) {
  struct tensor *tensor = take(arena, sizeof *tensor);
  const size_t size = type ? 2 : 4;
  *tensor = (struct tensor){.type = type, .sizes = {a, b, c, d}, .strides = {size, size * a, size * a * b, size * a * b * c}};
  tensor->data = take(arena, size * a * b * c * d);
  return tensor;
}

struct tensor *ggml_custom_4d(struct arena *arena, int type, int64_t a, int64_t b, int64_t c, int64_t d,
                              struct tensor **sources, int count, void *function, int tasks, void *data) {
  struct tensor *node = ggml_new_tensor_4d(arena, type, a, b, c, d);
  memcpy(node->parameters, &(struct custom){.function = function, .tasks = tasks, .data = data}, sizeof(struct custom));
  memcpy(node->sources, sources, count * sizeof *sources);
  node->op = CUSTOM;
  return node;
}

// A graph is one node.
struct tensor **ggml_new_graph(struct arena *arena) { return take(arena, sizeof(void *)); }
void ggml_build_forward_expand(struct tensor **graph, struct tensor *node) { *graph = node; }
int ggml_graph_n_nodes(struct tensor **graph) { return 1; }
struct tensor *ggml_graph_node(struct tensor **graph, int index) { return *graph; }

static bool is_stocks;

// For one item in f32, with no mask.
static void attend(struct tensor *node) {
  struct tensor *q = node->sources[0], *k = node->sources[1], *v = node->sources[2];
  const int64_t width = q->sizes[0], value_width = v->sizes[0], heads = q->sizes[2], keys = k->sizes[1];
  for (int64_t row = 0; row < heads * q->sizes[1]; row++) {
    const float *query = q->data + (row % heads * q->sizes[1] + row / heads) * width, scale = node->parameters[0];
    float *out = memset(node->data + row * value_width, 0, sizeof(float) * value_width), total = 0;
    for (int64_t key = row % heads / (heads / k->sizes[2]) * keys, end = key + keys; key < end; key++) {
      float dot = 0;
      for (int i = 0; i < width; i++) dot += query[i] * k->data[key * width + i];
      const float weight = expf(SCORE);
      for (int i = 0; i < value_width; i++) out[i] += weight * v->data[key * value_width + i];
      total += weight;
    }
    for (int i = 0; i < value_width; i++) out[i] /= total;
  }
  is_stocks |= keys == KEYS;
}

static pthread_t start_on_small_stack(void *(*function)(void *), void *argument) {
  pthread_attr_t small;
  pthread_t thread;
  pthread_attr_init(&small);
  pthread_attr_setstacksize(&small, PTHREAD_STACK_MIN > 48 << 10 ? PTHREAD_STACK_MIN : 48 << 10);
  if (pthread_create(&thread, &small, function, argument)) abort();
  return thread;
}

struct worker {
  struct tensor *node;
  int index, count;
  pthread_t thread;
};

static void *work(void *argument) {
  struct worker *worker = argument;
  struct custom custom;
  memcpy(&custom, worker->node->parameters, sizeof custom);
  custom.function(worker->node, worker->index, worker->count, custom.data);
  return NULL;
}

// The third argument is as in Ollama's ggml.
static int compute(struct backend *backend, struct tensor **graph, int hint) {
  struct worker workers[THREADS];
  const int count = (*graph)->op != CUSTOM ? 0 : backend->threads < THREADS ? backend->threads : THREADS;
  for (int i = 0; i < count; i++) {
    workers[i] = (struct worker){*graph, i, count};
    workers[i].thread = start_on_small_stack(work, &workers[i]);
  }
  for (int i = 0; i < count; i++) pthread_join(workers[i].thread, NULL);
  if ((*graph)->op == ATTENTION) attend(*graph);
  return hint == 7 ? 0 : -1;
}

static const char *name(void) { return "CPU"; }
static bool supports_op(const struct device *device, struct tensor *node) { return true; }
static void set_threads(struct backend *backend, int count) { backend->threads = count; }
static void set_reference(struct backend *backend, bool is_reference) {}

#define BACKEND_TABLE {.name = name, .compute = compute}
static struct backend_table backend_table = BACKEND_TABLE;
static struct registry registry;
static QUALIFIER struct device device;

static struct backend *new_backend(const struct device *_, const char *parameters) {
  const struct backend backend = {.guid = "mock", .table = OWN_TABLE, .device = &device, .threads = THREADS};
  return memcpy(malloc(sizeof backend), &backend, sizeof backend);
}

static const struct device *only_device(struct registry *_, size_t index) { return &device; }

static void *function(struct registry *_, const char *name) {
  if (strcmp(name, "ggml_backend_set_n_threads") == 0) return set_threads;
  return strcmp(name, "ggml_backend_cpu_set_use_ref") == 0 ? set_reference : NULL;
}

static struct registry registry = {.api_version = 3, .name = name, .device = only_device, .function = function};
static QUALIFIER struct device device = {
    .name = name, .description = name, .new_backend = new_backend, .supports_op = supports_op, .registry = &registry};

struct registry *ggml_backend_cpu_reg(void) { return &registry; }
const char *ggml_backend_reg_name(struct registry *it) { return it->name(); }
const struct device *ggml_backend_reg_dev_get(struct registry *it, size_t index) { return it->device(it, index); }
void *ggml_backend_reg_get_proc_address(struct registry *it, const char *name) { return it->function(it, name); }
const char *ggml_backend_dev_name(struct device *it) { return it->name(); }
const char *ggml_backend_dev_description(struct device *it) { return it->description(); }
bool ggml_backend_dev_supports_op(struct device *it, struct tensor *node) { return it->supports_op(it, node); }
struct backend *ggml_backend_dev_init(const struct device *it, const char *text) { return it->new_backend(it, text); }
const char *ggml_backend_name(struct backend *it) { return it->table->name(); }
int ggml_backend_graph_compute(struct backend *it, struct tensor **graph) { return it->table->compute(it, graph, 7); }
void ggml_backend_free(struct backend *it) { free(it); }

void make_reference(struct backend *backend) {
  ((void (*)(struct backend *, bool))registry.function(&registry, "ggml_backend_cpu_set_use_ref"))(backend, true);
}

static struct tensor *waves(struct arena *arena, int64_t rows, int64_t heads) {
  struct tensor *tensor = ggml_new_tensor_4d(arena, 0, WIDTH, rows, heads, 1);
  for (int i = 0; i < WIDTH * rows * heads; i++) tensor->data[i] = sinf(i * (float)rows);
  return tensor;
}

// As ggml_backend_load_all does. The program then unloads the plug-in.
static struct registry *load_plugin(void) {
  const char *path = getenv("GGML_BACKEND_PATH");
  if (!path) return NULL;
  void *plugin = dlopen(path, RTLD_NOW);
  int (*score)(void) = dlsym(plugin, "ggml_backend_score");
  struct registry *(*init)(void) = dlsym(plugin, "ggml_backend_init"), *own = score() ? init() : NULL;
  dlclose(plugin);
  return own;
}

static void *attend_once(void *queries) {
  struct registry *plugin = load_plugin();
  struct backend *backend = ggml_backend_dev_init(&device, NULL);
  struct arena arena = {.free = calloc(1, 1 << 20)};
  struct tensor *q = waves(&arena, *(int *)queries, 2), *k = waves(&arena, KEYS, 1);
  struct tensor *out = waves(&arena, 2, q->sizes[1]), *expected = waves(&arena, 2, q->sizes[1]);
  for (int i = 0; i < 2; i++) {
    struct tensor *node = i ? out : expected;
    node->op = ATTENTION, node->parameters[0] = 0.125f, node->sources[0] = q, node->sources[1] = node->sources[2] = k;
  }
  attend(expected);
  is_stocks = false;
  EDIT;

  bool is_right = ggml_backend_graph_compute(backend, &out) == 0 && out->op == ATTENTION;
  for (int i = 0; i < WIDTH * 2 * q->sizes[1]; i++) is_right &= fabsf(out->data[i] - expected->data[i]) < 1e-3f;
  printf("%s by %s\n", is_right ? "right" : "wrong", is_stocks ? "stock" : "eaves");
  return NULL;
}

void run(int queries) { pthread_join(start_on_small_stack(attend_once, &queries), NULL); }
