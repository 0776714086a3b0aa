// Times a model in llama.cpp with and without the plug-in, in turns within one process. On a shared machine that is far
// steadier than a process for each.
//
//     cc -O2 -I include -I ggml/include llama_turns.c -L build/bin -lllama -lggml -lggml-base -lggml-cpu -o turns
//     ./turns "$(eaves ggml --path)" MODEL.gguf THREADS TOKENS_BEFORE
#include <stdio.h>
#include <stdlib.h>

#include "llama.h"

enum { FLASH, PLAIN, EAVES, FORMS };
enum { PROMPT = 512, STEPS = 32, PROMPT_ROUNDS = 5, STEP_ROUNDS = 15 };

static struct llama_context *contexts[FORMS];
static llama_token tokens[PROMPT];

static void be_silent(enum ggml_log_level level, const char *text, void *data) {}

// Returns the seconds.
static double decode(int form, int count) {
  struct llama_batch_ext *batch = llama_batch_ext_init(contexts[form]);
  llama_pos position = llama_memory_seq_pos_max(llama_get_memory(contexts[form]), 0) + 1;
  for (int i = 0; i < count; i++, position++)
    llama_batch_ext_set_pos(batch, llama_batch_ext_add_token(batch, 0, tokens[position % PROMPT]),
                            (llama_pos[4]){position, position, position});
  llama_batch_ext_set_output_logits(batch, count - 1, true);
  const int64_t start = ggml_time_us();
  if (llama_process(contexts[form], LLAMA_PROCESS_TYPE_DECODE, batch)) exit(1);
  llama_synchronize(contexts[form]);
  const double seconds = (ggml_time_us() - start) / 1e6;
  llama_batch_ext_free(batch);
  return seconds;
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static double median(double *values, int count) {
  qsort(values, count, sizeof *values, ascending);
  return values[count / 2];
}

// Prints eaves's tokens a second, and its gain over stock's faster form. Both are medians over the rounds.
static void compare(int depth, int rounds, int steps, int count) {
  double seconds[FORMS][STEP_ROUNDS] = {0}, gains[EAVES][STEP_ROUNDS];
  for (int round = 0; round < rounds; round++) {
    for (int turn = 0; turn < FORMS; turn++) {
      const int form = (turn + round) % FORMS;
      for (int step = 0; step < steps; step++) seconds[form][round] += decode(form, count);
      // A hybrid's state cannot be cropped, only cleared.
      if (!llama_memory_seq_rm(llama_get_memory(contexts[form]), 0, depth, -1)) exit(1);
    }
    for (int form = 0; form < EAVES; form++) gains[form][round] = seconds[form][round] / seconds[EAVES][round];
  }
  const double flash = median(gains[FLASH], rounds), plain = median(gains[PLAIN], rounds);
  printf(" | %.0f | %.2fx", steps * count / median(seconds[EAVES], rounds), flash < plain ? flash : plain);
}

int main(int count, char **words) {
  if (count != 5) return fputs("usage: turns PLUGIN MODEL THREADS TOKENS_BEFORE\n", stderr), 2;
  const int threads = atoi(words[3]), depth = atoi(words[4]) / PROMPT * PROMPT;
  llama_log_set(be_silent, NULL);
  llama_backend_init();
  struct llama_model *model = llama_model_load_from_file(words[2], llama_model_default_params());
  if (!model) return fprintf(stderr, "cannot load %s\n", words[2]), 1;
  struct ggml_threadpool_params pool_options = ggml_threadpool_params_default(threads);
  struct ggml_threadpool *pool = ggml_threadpool_new(&pool_options);
  for (int i = 0; i < PROMPT; i++) tokens[i] = rand() % llama_vocab_n_tokens(llama_model_get_vocab(model));

  for (int form = 0; form < FORMS; form++) {
    // The contexts that exist by then stay stock.
    if (form == EAVES && !ggml_backend_load(words[1])) return fprintf(stderr, "cannot load %s\n", words[1]), 1;
    struct llama_context_params options = llama_context_default_params();
    options.n_ctx = depth + PROMPT, options.n_threads = options.n_threads_batch = threads;
    options.flash_attn_type = form == PLAIN ? LLAMA_FLASH_ATTN_TYPE_DISABLED : LLAMA_FLASH_ATTN_TYPE_ENABLED;
    contexts[form] = llama_init_from_model(model, options);
    llama_attach_threadpool(contexts[form], pool, NULL);
    for (int done = 0; done < depth; done += PROMPT) decode(form, PROMPT);
  }
  printf("| %d", depth);
  compare(depth, PROMPT_ROUNDS, 1, PROMPT);
  compare(depth, STEP_ROUNDS, STEPS, 1);
  puts(" |");
}
