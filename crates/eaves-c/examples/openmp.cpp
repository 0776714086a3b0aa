// Runs eaves on the program's own OpenMP threads. See docs/c.md for how to build it.
#include <omp.h>

#include <cstdio>
#include <random>
#include <vector>

#include "eaves.h"

static void run_on_openmp(void *regions, size_t workers, eaves_work work, void *job) {
    ++*static_cast<int *>(regions);
#pragma omp parallel for schedule(static, 1)
    for (size_t worker = 0; worker < workers; worker++) work(job, worker);
}

int main() {
    const size_t shape[] = {8, 256, 64};
    std::vector<float> x(8 * 256 * 64), on_openmp(x.size()), alone(x.size());
    std::mt19937 generator(0);
    std::normal_distribution<float> normal;
    for (float &value : x) value = normal(generator);

    auto self_attention = [&](std::vector<float> &result, const eaves_options &options) {
        eaves_array in{sizeof in, x.data(), EAVES_F32, 3, shape, nullptr};
        eaves_array out{sizeof out, result.data(), EAVES_F32, 3, shape, nullptr};
        eaves_outputs outputs{sizeof outputs, &out, nullptr, nullptr};
        bool ok = eaves_attention(&in, &in, &in, &outputs, &options) == EAVES_OK;
        if (!ok) std::fprintf(stderr, "eaves: %s\n", eaves_last_error());
        return ok;
    };

    int regions = 0;
    eaves_executor executor{sizeof executor, size_t(omp_get_max_threads()), run_on_openmp, &regions};
    eaves_options options{};
    options.struct_size = sizeof options;
    options.executor = &executor;
    if (!self_attention(on_openmp, options)) return 1;

    options.threads = 1;
    if (!self_attention(alone, options)) return 1;

    bool same = on_openmp == alone;
    std::printf("%d OpenMP region(s) on %zu threads; same bits as on one: %s\n", regions, executor.threads,
                same ? "yes" : "no");
    return same && (regions > 0 || executor.threads == 1) ? 0 : 1;
}
