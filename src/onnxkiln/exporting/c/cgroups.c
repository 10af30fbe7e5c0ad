/* The limits of a container or a service on Linux, read as base/system.py reads them. */
#include <stdio.h>

#include "engine.h"

#define LONGEST_PATH 4096

/* The number at `place`, 0 or 1, in a file. It is not positive if there is none, or no limit. */
static long long read_number(const char *folder, const char *name, int place) {
    char path[LONGEST_PATH + 32];
    long long numbers[2] = {0};
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    int found = fscanf(file, "%lld %lld", &numbers[0], &numbers[1]);
    fclose(file);
    return place < found ? numbers[place] : 0;
}

static void tighten(int64_t *limit, long long amount, long long unit) {
    if (amount > 0 && unit > 0 && (amount - 1) / unit < *limit) *limit = (amount - 1) / unit + 1;
}

/* Version 2 of cgroups and version 1 have different files. */
static void read_limits(const char *folder, Resources *limits) {
    tighten(&limits->memory, read_number(folder, "memory.max", 0), 1);
    tighten(&limits->memory, read_number(folder, "memory.limit_in_bytes", 0), 1);
    long long quota = read_number(folder, "cpu.max", 0);
    if (quota > 0) tighten(&limits->cores, quota, read_number(folder, "cpu.max", 1));
    quota = read_number(folder, "cpu.cfs_quota_us", 0);
    if (quota > 0) tighten(&limits->cores, quota, read_number(folder, "cpu.cfs_period_us", 0));
}

/* A line is "number:controllers:path". Version 1 has a folder for each controller. */
static const char *controller_folder(const char *controllers) {
    if (*controllers == ':') return "";
    for (const char *name = controllers; *name != ':'; name += *name == ',') {
        size_t length = strcspn(name, ",:");
        if (length == 3 && !strncmp(name, "cpu", length)) return "/cpu";
        if (length == 6 && !strncmp(name, "memory", length)) return "/memory";
        name += length;
    }
    return NULL;
}

void apply_cgroups(const char *root, Resources *limits) {
    char line[LONGEST_PATH], folder[LONGEST_PATH];
    snprintf(folder, sizeof folder, "%s/proc/self/cgroup", root);
    FILE *file = fopen(folder, "re");
    if (!file) return;
    while (fgets(line, sizeof line, file)) {
        line[strcspn(line, "\n")] = 0;
        char *controllers = strchr(line, ':');
        char *own = controllers ? strchr(controllers + 1, ':') : NULL;
        const char *controller = own ? controller_folder(controllers + 1) : NULL;
        if (!controller) continue;
        /* The limits of the cgroups above apply too. A container may see only the top one. */
        for (char *end = strchr(++own, 0); end; end = strrchr(own, '/')) {
            *end = 0;
            snprintf(folder, sizeof folder, "%s/sys/fs/cgroup%s%s", root, controller, own);
            if (!strstr(own, "/..")) read_limits(folder, limits);
        }
    }
    fclose(file);
}
