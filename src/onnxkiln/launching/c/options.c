/* Decides whether we can honour a program's session options.
 *
 * Nothing in the API reads options back, and each version adds ways to change them. So we list
 * only the calls that are harmless. After each, we copy the bytes of the opaque object. If they
 * differ later, some other call has changed it, for example to add a GPU provider or initializers,
 * and ONNX Runtime runs the model itself.
 */
#include "shim.h"

#include <dlfcn.h>
#include <malloc.h>

#define EXTENDED_OPTIMIZATION 2
#define UNKNOWN "its options, such as a provider or added initializers"

typedef struct Tracked {
    struct Tracked *next;
    OrtSessionOptions *options;
    Choices choices;
    bool shares_threads;
    size_t bytes;
    char copy[];
} Tracked;

static Tracked *tracked;
static _Atomic int32_t shared_threads;
/* The config entries that change only speed. shim.py defines them, from session_options.py. */
static const char *const tuning_entries[] = {TUNING_ENTRIES, NULL};

/* The size of the object comes from malloc, so the program's `new` must get its memory there. */
static bool can_measure(void) {
    Dl_info new, measure;
    void *operator_new = find_symbol(RTLD_DEFAULT, "_Znwm");
    if (!operator_new) return dlerror(), true;
    return dladdr(operator_new, &new) && dladdr(malloc_usable_size, &measure) &&
           (new.dli_fbase == measure.dli_fbase || strstr(new.dli_fname, "libstdc++") ||
            strstr(new.dli_fname, "libc++"));
}

/* The caller holds `lists`. */
static Tracked **place_of(OrtSessionOptions *options) {
    Tracked **place = &tracked;
    while (*place && (*place)->options != options) place = &(*place)->next;
    return place;
}

static void refuse(Choices *choices, const char *what) {
    if (!*choices->obstacle)
        snprintf(choices->obstacle, REASON_BYTES, "only ONNX Runtime can honour %s", what);
}

/* The record of the options, which notes any change since it was last looked at. */
static Tracked *checked(OrtSessionOptions *options) {
    pthread_mutex_lock(&lists);
    Tracked *record = *place_of(options);
    if (record && memcmp(record->copy, options, record->bytes)) refuse(&record->choices, UNKNOWN);
    pthread_mutex_unlock(&lists);
    return record;
}

void before_harmless_change(OrtSessionOptions *options) { checked(options); }

void after_harmless_change(OrtSessionOptions *options) {
    pthread_mutex_lock(&lists);
    Tracked *record = *place_of(options);
    if (record) memcpy(record->copy, options, record->bytes);
    pthread_mutex_unlock(&lists);
}

static void track(OrtSessionOptions *options, const Tracked *like) {
    size_t bytes = can_measure() ? malloc_usable_size(options) : 0;
    Tracked *record = bytes ? calloc(1, sizeof *record + bytes) : NULL;
    if (!record) return;
    if (like) *record = *like;
    record->options = options, record->bytes = bytes;
    memcpy(record->copy, options, bytes);
    pthread_mutex_lock(&lists);
    record->next = tracked, tracked = record;
    pthread_mutex_unlock(&lists);
}

Choices choices_in(OrtSessionOptions *options) {
    Tracked *record = options ? checked(options) : NULL;
    Choices choices = record ? record->choices : (Choices){0};
    const char *from_model = getenv("ORT_LOAD_CONFIG_FROM_MODEL");
    const char *threads = getenv("ORT_INTRA_OP_NUM_THREADS");
    if (options && !record) refuse(&choices, "options that onnxkiln cannot read");
    if (from_model && !strcmp(from_model, "1")) refuse(&choices, "ORT_LOAD_CONFIG_FROM_MODEL");
    if (record && record->shares_threads) choices.threads = shared_threads;
    if (choices.threads <= 0 && threads) choices.threads = atoi(threads);
    if (settings()->threads) choices.threads = settings()->threads;
    if (choices.threads < 0) choices.threads = 0;
    return choices;
}

static OrtStatus *create(OrtSessionOptions **options) {
    ORT_TRY(ORIGINAL(CreateSessionOptions)(options));
    track(*options, NULL);
    return NULL;
}

static OrtStatus *duplicate(OrtSessionOptions *options, OrtSessionOptions **copy) {
    Tracked *record = checked(options);
    ORT_TRY(ORIGINAL(CloneSessionOptions)(options, copy));
    if (record) track(*copy, record);
    return NULL;
}

static void release(OrtSessionOptions *options) {
    pthread_mutex_lock(&lists);
    Tracked **place = place_of(options), *record = *place;
    if (record) *place = record->next;
    pthread_mutex_unlock(&lists);
    free(record);
    ORIGINAL(ReleaseSessionOptions)(options);
}

/* Every function that sets an option takes at most two more arguments, integers or pointers. */
typedef OrtStatus *Setter(OrtSessionOptions *, intptr_t, intptr_t);

static OrtStatus *set(int place, OrtSessionOptions *options, intptr_t first, intptr_t second) {
    Tracked *record = checked(options);
    OrtStatus *status = ((Setter *)original[place])(options, first, second);
    after_harmless_change(options);
    if (status || !record) return status;
    if (place == ORT_PLACE_SetIntraOpNumThreads) record->choices.threads = (int32_t)first;
    if (place == ORT_PLACE_DisablePerSessionThreads) record->shares_threads = true;
    if (place == ORT_PLACE_SetSessionGraphOptimizationLevel &&
        (int32_t)first < EXTENDED_OPTIMIZATION)
        refuse(&record->choices, "an optimization level below extended");
    if (place == ORT_PLACE_AddSessionConfigEntry) {
        const char *const *entry = tuning_entries;
        while (*entry && strcmp(*entry, (const char *)first)) entry++;
        if (!*entry) refuse(&record->choices, (const char *)first);
    }
    return NULL;
}

/* The places of the setters that we can honour, or that `set` decides on. */
#define SETTERS(F)                                                                                 \
    F(13)                    /* the execution mode */                                              \
    F(16) F(17) F(18) F(19)  /* memory patterns and the arena */                                   \
    F(20) F(21) F(22) F(266) /* logging */                                                         \
    F(23)                    /* the optimization level */                                          \
    F(24) F(25) F(120)       /* threads */                                                         \
    F(124)                   /* a free size by name, which the one-node model then has too */      \
    F(130)                   /* config entries */

#define DEFINE_SETTER(place)                                                                       \
    static OrtStatus *set_##place(OrtSessionOptions *options, intptr_t first, intptr_t second) {   \
        return set(place, options, first, second);                                                 \
    }
SETTERS(DEFINE_SETTER)

static OrtStatus *set_shared_threads(void *threading, int count) {
    shared_threads = count;
    return ORIGINAL(SetGlobalIntraOpNumThreads)(threading, count);
}

void replace_option_functions(void **api) {
    api[ORT_PLACE_CreateSessionOptions] = create;
    api[ORT_PLACE_CloneSessionOptions] = duplicate;
    api[ORT_PLACE_ReleaseSessionOptions] = release;
    api[ORT_PLACE_SetGlobalIntraOpNumThreads] = set_shared_threads;
#define REPLACE_SETTER(place) api[place] = set_##place;
    SETTERS(REPLACE_SETTER)
}
