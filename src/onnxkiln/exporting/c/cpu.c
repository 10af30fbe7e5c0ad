/* Whether this CPU, and its operating system, support a feature. The names are LLVM's. */
#include "engine.h"

#if defined(__x86_64__)
#include <cpuid.h>

static bool has_bit(unsigned leaf, unsigned subleaf, unsigned word, unsigned bit) {
    unsigned words[4];
    return __get_cpuid_count(leaf, subleaf, &words[0], &words[1], &words[2], &words[3]) &&
           words[word] >> bit & 1;
}

static unsigned saved_registers(void) {
    unsigned saved = 0, has_xgetbv = has_bit(1, 0, 2, 27);
    if (has_xgetbv) __asm__("xgetbv" : "=a"(saved) : "c"(0) : "edx");
    return saved;
}

bool cpu_has(const Feature *feature) {
    return has_bit(feature->leaf, feature->subleaf, feature->word, feature->bit) &&
           (saved_registers() & feature->saved) == feature->saved;
}

#elif defined(__APPLE__)
#include <sys/sysctl.h>

static bool is_set(const char *key) {
    int value = 0;
    size_t size = sizeof value;
    return !sysctlbyname(key, &value, &size, NULL, 0) && value;
}

bool cpu_has(const Feature *feature) {
    const char *name = feature->name;
    if (!strcmp(name, "bf16")) return is_set("hw.optional.arm.FEAT_BF16");
    if (!strcmp(name, "i8mm")) return is_set("hw.optional.arm.FEAT_I8MM");
    return !strcmp(name, "neon") || !strcmp(name, "dotprod") || !strcmp(name, "lse");
}

#else
#include <sys/auxv.h>

bool cpu_has(const Feature *feature) {
    const char *name = feature->name;
    if (!strcmp(name, "bf16")) return getauxval(AT_HWCAP2) >> 14 & 1;
    if (!strcmp(name, "i8mm")) return getauxval(AT_HWCAP2) >> 13 & 1;
    if (!strcmp(name, "dotprod")) return getauxval(AT_HWCAP) >> 20 & 1;
    if (!strcmp(name, "lse")) return getauxval(AT_HWCAP) >> 8 & 1;
    return !strcmp(name, "neon");
}
#endif
