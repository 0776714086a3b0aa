// Runs tests on the least stack that docs/c.md allows, or on the system's least if that is more.
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

static void on_a_small_stack(void *(*tests)(void *)) {
    const long ours = 48 << 10, least = sysconf(_SC_THREAD_STACK_MIN);
    pthread_attr_t small;
    pthread_t thread;
    if (pthread_attr_init(&small) || pthread_attr_setstacksize(&small, (size_t)(least > ours ? least : ours)) ||
        pthread_create(&thread, &small, tests, NULL) || pthread_join(thread, NULL))
        abort();
}
