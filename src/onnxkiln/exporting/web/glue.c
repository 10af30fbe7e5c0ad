/* What a module needs beside its kernels and the runtime: its imports, and a little of a C library. */
#include <stdint.h>

#include "layout.h"

#define IMPORT(module, name) __attribute__((import_module(#module), import_name(#name)))

IMPORT(env, allocate) int64_t host_allocate(int64_t bytes);
IMPORT(env, free) void host_free(int64_t address);
IMPORT(env, start_thread) int64_t host_start_thread(int64_t function, int64_t argument);
IMPORT(env, new_lock) int64_t host_new_lock(void);
IMPORT(env, sleep) void host_sleep(int64_t lock, int64_t waits);
IMPORT(env, wake) void host_wake(int64_t lock);

int64_t kernel_address(int64_t number);

static void yield(void) {}

/* A function's address is its place in the module's table, which only the linker knows. */
void fill_host(int64_t host_address, int64_t header_address) {
    int64_t *host = (int64_t *)(uintptr_t)host_address;
    host[HOST_ALLOCATE] = (uintptr_t)host_allocate;
    host[HOST_FREE] = (uintptr_t)host_free;
    host[HOST_START_THREAD] = (uintptr_t)host_start_thread;
    host[HOST_NEW_LOCK] = (uintptr_t)host_new_lock;
    host[HOST_SLEEP] = (uintptr_t)host_sleep;
    host[HOST_WAKE] = (uintptr_t)host_wake;
    host[HOST_YIELD] = (uintptr_t)yield;

    const Header *header = (const Header *)(uintptr_t)header_address;
    const int64_t *kernels = (const int64_t *)((const char *)header + header->kernel_registers.offset);
    int64_t *registers = (int64_t *)((char *)header + header->registers.offset);
    for (uint32_t number = 0; number < header->kernel_registers.count; number++)
        registers[kernels[number]] = kernel_address(registers[kernels[number]]);
}

/* The maths library is JavaScript's, where that agrees with C's. Unused functions are dropped. */

#define FROM_JAVASCRIPT(name)                                                                      \
    IMPORT(Math, name) double javascript_##name(double x);                                         \
    double name(double x) { return javascript_##name(x); }                                         \
    float name##f(float x) { return javascript_##name(x); }
FROM_JAVASCRIPT(exp) FROM_JAVASCRIPT(expm1) FROM_JAVASCRIPT(log) FROM_JAVASCRIPT(log1p)
FROM_JAVASCRIPT(log2) FROM_JAVASCRIPT(sin) FROM_JAVASCRIPT(cos) FROM_JAVASCRIPT(tan)
FROM_JAVASCRIPT(asin) FROM_JAVASCRIPT(acos) FROM_JAVASCRIPT(atan) FROM_JAVASCRIPT(sinh)
FROM_JAVASCRIPT(cosh) FROM_JAVASCRIPT(tanh) FROM_JAVASCRIPT(asinh) FROM_JAVASCRIPT(acosh)
FROM_JAVASCRIPT(atanh)

IMPORT(Math, pow) double javascript_pow(double x, double y);

double pow(double x, double y) {
    return x == 1 || (x == -1 && __builtin_isinf(y)) ? 1 : javascript_pow(x, y);
}

float powf(float x, float y) { return pow(x, y); }

double copysign(double x, double y) { return __builtin_copysign(x, y); }

float copysignf(float x, float y) { return __builtin_copysignf(x, y); }

/* Long division in base 2, in which every subtraction is exact. */
double fmod(double x, double y) {
    double rest = __builtin_fabs(x), divisor = __builtin_fabs(y), multiple = divisor;
    if (!__builtin_isfinite(x) || !(divisor > 0)) return __builtin_nan("");
    while (multiple <= rest - multiple) multiple *= 2;
    for (; rest >= divisor; multiple /= 2)
        if (rest >= multiple) rest -= multiple;
    return __builtin_copysign(rest, x);
}

float fmodf(float x, float y) { return fmod(x, y); }

/* 2 / sqrt(pi) * exp(-x^2) * (x + 2x^3 / 3 + 4x^5 / 15 + ...), whose terms never cancel. */
double erf(double x) {
    if (__builtin_fabs(x) >= 6) return __builtin_copysign(1, x);
    double sum = x, term = x;
    for (int odd = 3; __builtin_fabs(term) > 1e-17 * __builtin_fabs(sum); odd += 2)
        sum += term *= 2 * x * x / odd;
    double result = 1.1283791670955126 * exp(-x * x) * sum;
    return __builtin_fabs(result) > 1 ? __builtin_copysign(1, x) : result;
}

/* LLVM calls this for a product that is checked for overflow. */
__int128 __multi3(__int128 a, __int128 b) {
    uint64_t a0 = (uint32_t)a, a1 = (uint64_t)a >> 32, b0 = (uint32_t)b, b1 = (uint64_t)b >> 32;
    /* Without `volatile`, the compiler recognizes a wide product and calls this very function. */
    volatile uint64_t middle = (a0 * b0 >> 32) + a1 * b0;
    uint64_t other = (uint32_t)middle + a0 * b1;
    uint64_t high = a1 * b1 + (middle >> 32) + (other >> 32);
    high += (uint64_t)(a >> 64) * (uint64_t)b + (uint64_t)a * (uint64_t)(b >> 64);
    return (unsigned __int128)high << 64 | (uint64_t)a * (uint64_t)b;
}
