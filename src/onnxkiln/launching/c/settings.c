/* The settings that launch.py passes, and small functions that the other files share. */
#include "shim.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdarg.h>
#include <sys/wait.h>

static Settings copy;

static const char *variable(const char *name) {
    const char *value = getenv(name), *kept = value ? strdup(value) : NULL;
    return kept ? kept : "";
}

static void read_settings(void) {
    size_t count = 0, kept = 0;
    while (environ && environ[count]) count++;
    char **environment = calloc(count + 1, sizeof *environment);
    for (size_t number = 0; environment && number < count; number++)
        if (strncmp(environ[number], "LD_PRELOAD=", 11))
            environment[kept++] = strdup(environ[number]);
    copy = (Settings){
        .cache = variable("ONNXKILN_EXEC_CACHE"),
        .variant = variable("ONNXKILN_EXEC_VARIANT"),
        .table = variable("ONNXKILN_EXEC_TABLE"),
        .python = variable("ONNXKILN_EXEC_PYTHON"),
        .scripts = variable("ONNXKILN_EXEC_SCRIPTS"),
        .waits = atoi(variable("ONNXKILN_EXEC_WAIT")),
        .threads = atoi(variable("ONNXKILN_EXEC_THREADS")),
        .first_process = atoi(variable("ONNXKILN_EXEC_FIRST")),
        .environment = environment,
    };
}

const Settings *settings(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_settings);
    return &copy;
}

/* A program may change its environment, so the copy is made before it starts. */
__attribute__((constructor)) static void start(void) { settings(); }

void run_script(const char *name, const char *first, const char *second, int input) {
    char script[PATH_MAX];
    path_of(script, "%s/%s", copy.scripts, name);
    /* With these flags Python starts fast, and nothing of the program's own set-up reaches it. */
    const char *arguments[] = {copy.python, "-E", "-P", "-S", script, first, second, NULL};
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t none;
    pid_t child;
    sigemptyset(&none);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_USEVFORK);
    posix_spawn_file_actions_init(&actions);
    /* Copies, since a program such as Node marks its standard streams to be closed on exec. */
    int streams[] = {fcntl(input, F_DUPFD_CLOEXEC, 3), -1, fcntl(2, F_DUPFD_CLOEXEC, 3)};
    for (int number = 0; number < 3; number++) {
        if (streams[number] >= 0)
            posix_spawn_file_actions_adddup2(&actions, streams[number], number);
        else
            posix_spawn_file_actions_addopen(&actions, number, "/dev/null", O_RDWR, 0);
    }
    if (!posix_spawn(&child, copy.python, &actions, &attributes, (char **)arguments,
                     copy.environment))
        while (waitpid(child, NULL, 0) < 0 && errno == EINTR) continue;
    for (int number = 0; number < 3; number++)
        if (streams[number] >= 0) close(streams[number]);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
}

char *path_of(char *path, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (vsnprintf(path, PATH_MAX, format, arguments) >= PATH_MAX) path[0] = 0;
    va_end(arguments);
    return path;
}

static const uint64_t PRIMES[] = {0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9,
                                  0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5};

#define ROTATE __builtin_rotateleft64

static inline uint64_t load(const uint8_t *place, size_t bytes) {
    uint64_t word = 0;
    return memcpy(&word, place, bytes), word;
}

static inline uint64_t mix(uint64_t lane, uint64_t word) {
    return ROTATE(lane + word * PRIMES[1], 31) * PRIMES[0];
}

/* XXH64 with a seed of 0, which Python computes with the xxhash package. */
uint64_t xxh64(const void *data, size_t bytes) {
    const uint8_t *next = data, *end = next + bytes;
    uint64_t hash = PRIMES[4];
    if (bytes >= 32) {
        uint64_t lanes[] = {PRIMES[0] + PRIMES[1], PRIMES[1], 0, -PRIMES[0]};
        for (; end - next >= 32; next += 32)
            for (int n = 0; n < 4; n++) lanes[n] = mix(lanes[n], load(next + 8 * n, 8));
        hash =
            ROTATE(lanes[0], 1) + ROTATE(lanes[1], 7) + ROTATE(lanes[2], 12) + ROTATE(lanes[3], 18);
        for (int n = 0; n < 4; n++) hash = (hash ^ mix(0, lanes[n])) * PRIMES[0] + PRIMES[3];
    }
    hash += bytes;
    for (; end - next >= 8; next += 8)
        hash = ROTATE(hash ^ mix(0, load(next, 8)), 27) * PRIMES[0] + PRIMES[3];
    for (; end - next >= 4; next += 4)
        hash = ROTATE(hash ^ load(next, 4) * PRIMES[0], 23) * PRIMES[1] + PRIMES[2];
    for (; next < end; next++) hash = ROTATE(hash ^ *next * PRIMES[4], 11) * PRIMES[0];
    hash = (hash ^ hash >> 33) * PRIMES[1];
    hash = (hash ^ hash >> 29) * PRIMES[2];
    return hash ^ hash >> 32;
}
