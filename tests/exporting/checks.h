/* Assertions for the C tests, and an allocator that fails on demand. */
#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                  \
    if (!(condition)) {                                                                   \
        printf("line %d: %s (last error: %s)\n", __LINE__, #condition, kiln_error());     \
        exit(1);                                                                          \
    }
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(kiln_error(), words))

#if defined(__linux__) && defined(__x86_64__)
/* These replace the C library's, and fail from the moment when the count runs out. */
static atomic_long allocations_left = -1;
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);
static int is_out(void) {
    if (!allocations_left) return errno = ENOMEM;
    allocations_left--;
    return 0;
}
void *malloc(size_t size) { return is_out() ? NULL : __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return is_out() ? NULL : __libc_calloc(count, size); }
void *realloc(void *old, size_t size) { return is_out() ? NULL : __libc_realloc(old, size); }
int posix_memalign(void **memory, size_t alignment, size_t size) {
    return is_out() || !(*memory = __libc_memalign(alignment, size)) ? ENOMEM : 0;
}
#endif
