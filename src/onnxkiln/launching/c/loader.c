/* Finds ONNX Runtime when the program first asks for it, and replaces functions in its table.
 *
 * A program that links ONNX Runtime calls our OrtGetApiBase. One that loads it by path calls our
 * dlsym. The table is changed in place, so its length does not matter, and functions that later
 * versions add keep working. If a process holds two copies of ONNX Runtime, only the first is
 * changed.
 */
#include "shim.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>

#define PUBLIC __attribute__((visibility("default")))
#define OLDEST_VERSION 21
#define GET_BASE "OrtGetApiBase"
#define APPEND_CPU "OrtSessionOptionsAppendExecutionProvider_CPU"

#ifdef __x86_64__
#define DLSYM_VERSION "GLIBC_2.2.5"
#else
#define DLSYM_VERSION "GLIBC_2.17"
#endif

typedef const OrtApiBase *GetBase(void);
typedef OrtStatus *AppendCpu(OrtSessionOptions *, int uses_arena);
typedef void *Dlsym(void *, const char *);

void *original[ORT_LAST_PLACE + 1];
pthread_mutex_t lists = PTHREAD_MUTEX_INITIALIZER;
static AppendCpu *original_append_cpu;

static Dlsym *original_dlsym(void) {
    static Dlsym *_Atomic found;
    return found ? found : (found = dlvsym(RTLD_NEXT, "dlsym", DLSYM_VERSION));
}

/* It is not a tail call, so RTLD_NEXT means the library after this one. */
__attribute__((noinline, disable_tail_calls)) void *find_symbol(void *library, const char *name) {
    return original_dlsym()(library, name);
}

static bool is_ours(void *symbol) {
    Dl_info its, ours;
    return dladdr(symbol, &its) && dladdr(original, &ours) && its.dli_fbase == ours.dli_fbase;
}

/* Search a loaded library and those that it depends on. */
static void *symbol_in(const char *path, const char *name) {
    void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    void *symbol = library ? find_symbol(library, name) : NULL;
    if (library) dlclose(library);
    return symbol && !is_ours(symbol) ? symbol : NULL;
}

/* What the caller would have been linked to without us. */
static void *symbol_for(void *caller, const char *name) {
    Dl_info info;
    struct link_map *loaded;
    void *symbol = dladdr(caller, &info) ? symbol_in(info.dli_fname, name) : NULL;
    if (symbol || (symbol = find_symbol(RTLD_NEXT, name))) return symbol;
    /* After a tail call, the return address belongs to another library. */
    if (!dladdr1(original, &info, (void **)&loaded, RTLD_DL_LINKMAP)) return NULL;
    while (!symbol && (loaded = loaded->l_next)) symbol = symbol_in(loaded->l_name, name);
    return symbol;
}

static void lock_lists(void) { pthread_mutex_lock(&lists); }
static void unlock_lists(void) { pthread_mutex_unlock(&lists); }

/* The pages stay writable, because they may also hold data that ONNX Runtime writes. */
static bool make_writable(void **api) {
    uintptr_t start = (uintptr_t)api & -sysconf(_SC_PAGESIZE);
    return !mprotect((void *)start, (uintptr_t)api + sizeof original - start,
                     PROT_READ | PROT_WRITE);
}

static void take_over(GetBase *get_base) {
    static _Atomic bool is_done;
    Dl_info info;
    int major = 0, minor = 0;
    if (is_done || !*settings()->cache || !dladdr(get_base, &info)) return;
    sscanf(get_base()->get_version(), "%d.%d", &major, &minor);
    void **api = major == 1 && minor >= OLDEST_VERSION ? get_base()->get_api(OLDEST_VERSION) : NULL;
    /* The handle is never closed, since we keep addresses in this library. */
    void *library = api ? dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    AppendCpu *append_cpu = library ? find_symbol(library, APPEND_CPU) : NULL;
    lock_lists();
    if (api && !is_done && make_writable(api)) {
        memcpy(original, api, sizeof original);
        original_append_cpu = is_ours(append_cpu) ? NULL : append_cpu;
        replace_option_functions(api);
        replace_session_functions(api);
        pthread_atfork(lock_lists, unlock_lists, unlock_lists);
        is_done = true;
    }
    unlock_lists();
}

PUBLIC const OrtApiBase *OrtGetApiBase(void) {
    GetBase *get_base = symbol_for(__builtin_return_address(0), GET_BASE);
    if (get_base) take_over(get_base);
    dlerror(); /* Our searches must not leave an error for the program to find. */
    return get_base ? get_base() : NULL;
}

/* Providers are added by exported functions too. This is the one that leaves a model to us. */
static OrtStatus *append_cpu(OrtSessionOptions *options, int uses_arena) {
    before_harmless_change(options);
    OrtStatus *status = original_append_cpu(options, uses_arena);
    after_harmless_change(options);
    return status;
}

PUBLIC OrtStatus *OrtSessionOptionsAppendExecutionProvider_CPU(OrtSessionOptions *options,
                                                               int arena) {
    AppendCpu *found = symbol_for(__builtin_return_address(0), APPEND_CPU);
    dlerror();
    return (found == original_append_cpu ? append_cpu : found)(options, arena);
}

static void *find_ort_symbol(void *library, const char *name, void *caller) {
    bool depends_on_caller = library == RTLD_DEFAULT || library == RTLD_NEXT;
    void *symbol = depends_on_caller ? NULL : find_symbol(library, name);
    if (depends_on_caller || (symbol && is_ours(symbol))) {
        symbol = symbol_for(caller, name);
        if (!symbol) return find_symbol(RTLD_NEXT, name); /* It fails too, and sets dlerror. */
    }
    if (!symbol) return NULL;
    if (!strcmp(name, GET_BASE)) take_over(symbol);
    dlerror();
    return symbol == original_append_cpu ? append_cpu : symbol;
}

PUBLIC void *dlsym(void *library, const char *name) {
    if (name[0] == 'O' && (!strcmp(name, GET_BASE) || !strcmp(name, APPEND_CPU)))
        return find_ort_symbol(library, name, __builtin_return_address(0));
    /* The C library reads the return address, which a tail call leaves as the program's. */
    __attribute__((musttail)) return original_dlsym()(library, name);
}
