/* What the host needs of Linux and macOS. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "engine.h"

int open_file(const char *path, File *file, int64_t *length) {
    struct stat status;
    *file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    int error = *file < 0 || fstat(*file, &status) ? errno : S_ISDIR(status.st_mode) ? EISDIR : 0;
    if (!error) return *length = status.st_size, KILN_OK;
    if (*file >= 0) close(*file);
    return fail(error == ENOMEM ? KILN_NO_MEMORY : KILN_BAD_WEIGHTS,
                "cannot read the weights %s: %s", path, strerror(error));
}

bool read_file(File file, char *place, int64_t offset, int64_t bytes) {
    for (int64_t done = 0, count; done < bytes; done += count > 0 ? count : 0)
        if ((count = pread(file, place + done, bytes - done, offset + done)) <= 0)
            if (!count || errno != EINTR) return false;
    return true;
}

void close_file(File file) {
    flock(file, LOCK_UN); /* A child that was forked meanwhile would keep the lock. */
    close(file);
}

void *pin_library(void) {
    Dl_info self;
    return dladdr(&exported, &self) ? dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
}

void unpin_library(void *pin) { dlclose(pin); }

char *path_beside_library(const char *name, const char *suffix) {
    Dl_info self;
    if (!dladdr(&exported, &self)) return NULL;
    char *path = malloc(strlen(self.dli_fname) + strlen(name) + strlen(suffix) + 1);
    if (!path) return NULL;
    char *slash = strrchr(strcpy(path, self.dli_fname), '/');
    strcat(strcpy(slash ? slash + 1 : path, name), suffix);
    return path;
}

int64_t memory_adviser(void) {
#ifdef __linux__
    return (int64_t)madvise;
#else
    return 0;
#endif
}

Resources usable_resources(void) {
    int64_t cores = sysconf(_SC_NPROCESSORS_ONLN), pages = sysconf(_SC_PHYS_PAGES);
    Resources usable = {cores > 0 ? cores : 1,
                        pages > 0 ? pages * sysconf(_SC_PAGESIZE) : LARGEST_SIZE};
#ifdef __linux__
    cpu_set_t allowed;
    if (!sched_getaffinity(0, sizeof allowed, &allowed)) usable.cores = CPU_COUNT(&allowed);
    apply_cgroups("", &usable);
#endif
    return usable;
}

static pthread_key_t memory_key;
static bool has_key;

__attribute__((constructor)) static void on_load(void) {
    has_key = !pthread_key_create(&memory_key, free);
}

__attribute__((destructor)) static void on_unload(void) {
    if (!has_key) return;
    has_key = false;
    free(pthread_getspecific(memory_key));
    pthread_key_delete(memory_key);
}

/* A handler for pthread_atfork would outlive the library, if that is unloaded. */
int64_t process_id(void) { return getpid(); }

/* _Thread_local would end the process if there were no memory for it. */
char *thread_memory(size_t bytes) {
    if (!has_key) return NULL;
    char *memory = pthread_getspecific(memory_key);
    if (!memory && (memory = calloc(1, bytes)) && pthread_setspecific(memory_key, memory)) {
        free(memory);
        return NULL;
    }
    return memory;
}

int64_t start_thread(void (*function)(int64_t), int64_t argument) {
    /* The program's signals are for its own threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    int error = pthread_create(&thread, NULL, (void *(*)(void *))function, (void *)argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error ? -1 : (int64_t)thread;
}

void join_thread(int64_t thread) { pthread_join((pthread_t)thread, NULL); }

void yield_thread(void) { sched_yield(); }

struct Lock {
    pthread_mutex_t mutex;
    pthread_cond_t released;
    bool is_taken;
};

Lock *new_lock(void) {
    Lock *lock = malloc(sizeof(Lock));
    if (lock) *lock = (Lock){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
    return lock;
}

void take_lock(Lock *lock) {
    pthread_mutex_lock(&lock->mutex);
    while (lock->is_taken) pthread_cond_wait(&lock->released, &lock->mutex);
    lock->is_taken = true;
    pthread_mutex_unlock(&lock->mutex);
}

void release_lock(Lock *lock) {
    pthread_mutex_lock(&lock->mutex);
    lock->is_taken = false;
    pthread_mutex_unlock(&lock->mutex);
    pthread_cond_signal(&lock->released);
}
