/* Creates and runs a program's sessions.
 *
 * The program holds ONNX Runtime's session of the one-node model. If our engine refuses a run, the
 * source model is opened with the program's own options, and ONNX Runtime takes that run.
 */
#include "shim.h"

#include <dlfcn.h>

#define SILENT 4
#define CANCELLED "Exiting due to terminate flag being set to true."

typedef struct Session {
    struct Session *next;
    OrtSession *handle;
    char *label;
    Row *row;
    /* The rest is set only if the model runs on our engine. */
    Entry entry;
    OrtEnv *environment;
    OrtSessionOptions *options;
    pthread_mutex_t opening;
    OrtSession *source; /* Opened when it is first needed. */
    Row *source_row;
} Session;

typedef struct Run {
    struct Run *next;
    Session *session;
    OrtRunOptions *options;
    volatile int32_t is_cancelled;
    bool has_binding, is_refused;
} Run;

static Session *sessions;
static Run *runs;
static _Thread_local Run *current_run; /* The one node runs on the thread that called. */

/* The caller holds `lists`. */
static Session **place_of(OrtSession *handle) {
    Session **place = &sessions;
    while (*place && (*place)->handle != handle) place = &(*place)->next;
    return place;
}

static Session *session_of(OrtSession *handle) {
    pthread_mutex_lock(&lists);
    Session *session = *place_of(handle);
    pthread_mutex_unlock(&lists);
    return session;
}

static bool is_native(const Session *session) { return session && session->entry.folder; }

static OrtStatus *open_source(Session *session, const char *cause) {
    char path[PATH_MAX], remark[REASON_BYTES];
    OrtStatus *status = NULL;
    snprintf(remark, sizeof remark, "onnxkiln refused these runs: %s", cause);
    pthread_mutex_lock(&session->opening);
    if (!session->source_row) session->source_row = open_row(session->label, "ort", remark);
    if (!session->source)
        status = source_in(&session->entry, path)
                     ? ORIGINAL(CreateSession)(session->environment, path, session->options,
                                               &session->source)
                     : ORIGINAL(CreateStatus)(ORT_FAIL,
                                              "the cache is damaged: run `onnxkiln cache verify`");
    pthread_mutex_unlock(&session->opening);
    return status;
}

/* There is no current run if the program calls a function that a later version has added. */
static const volatile int32_t *cancel_flag(void) {
    return current_run ? &current_run->is_cancelled : NULL;
}

/* A binding cannot be read back or moved to another session, so its run is repeated from here. Any
 * other run fails, and `run_plainly` repeats it with the program's own arguments. */
static OrtStatus *run_elsewhere(const char *cause, const char *const *input_names,
                                OrtValue *const *inputs, size_t count, const char *const *names,
                                size_t wanted, OrtValue **outputs) {
    Run *run = current_run;
    if (!run) return ORIGINAL(CreateStatus)(ORT_FAIL, cause);
    if (run->is_cancelled) return ORIGINAL(CreateStatus)(ORT_FAIL, CANCELLED);
    ORT_TRY(open_source(run->session, cause));
    run->is_refused = true;
    if (!run->has_binding) return ORIGINAL(CreateStatus)(ORT_FAIL, cause);
    return ORIGINAL(Run)(run->session->source, run->options, input_names, inputs, count, names,
                         wanted, outputs);
}

static const OperatorHooks hooks = {cancel_flag, run_elsewhere};

static OrtStatus *open_wrapper(Session *session, RegisterOperator *add_operator, int32_t threads) {
    char path[PATH_MAX];
    OrtSessionOptions *options;
    ORT_TRY(ORIGINAL(CloneSessionOptions)(session->options, &options));
    ORIGINAL(SetIntraOpNumThreads)(options, 1); /* These four cannot fail. */
    ORIGINAL(SetSessionExecutionMode)(options, 0);
    ORIGINAL(SetSessionGraphOptimizationLevel)(options, 0);
    ORIGINAL(SetSessionLogSeverityLevel)(options, SILENT); /* A refused run is no error yet. */
    path_of(path, "%s/model.onnx", session->entry.folder);
    OrtStatus *status = add_operator(original, options, threads, &hooks);
    if (!status)
        status = ORIGINAL(CreateSession)(session->environment, path, options, &session->handle);
    ORIGINAL(ReleaseSessionOptions)(options);
    return status;
}

/* Leaves the handle null, and gives a reason, if ONNX Runtime has to run the model. */
static void open_natively(Session *session, const Model *model, OrtSessionOptions *options,
                          int32_t threads, char *reason) {
    char path[PATH_MAX];
    if (!open_entry(model, &session->entry, reason)) return;
    const char *refusal = entry_note(&session->entry, 'R');
    /* The library is never unloaded, because ONNX Runtime may keep its operator. */
    void *library =
        refusal ? NULL : dlopen(path_of(path, "%s/libmodel.so", session->entry.folder), RTLD_NOW);
    RegisterOperator *add_operator = library ? find_symbol(library, "onnxkiln_register") : NULL;
    OrtStatus *status = NULL;
    if (add_operator) {
        status = options ? ORIGINAL(CloneSessionOptions)(options, &session->options)
                         : ORIGINAL(CreateSessionOptions)(&session->options);
        if (!status) status = open_wrapper(session, add_operator, threads);
        if (!status) return;
    }
    if (status) { /* Without its record, the entry is made again at the next start. */
        snprintf(reason, REASON_BYTES, "its entry in the cache is damaged, or for another CPU: %s",
                 MESSAGE_OF(original, status));
        ORIGINAL(ReleaseStatus)(status);
        unlink(path_of(path, "%s/record", session->entry.folder));
    } else {
        snprintf(reason, REASON_BYTES, "%s", refusal ? refusal : dlerror());
    }
    close_entry(&session->entry);
    session->handle = NULL;
}

static OrtStatus *open_plainly(OrtEnv *environment, const Model *model, OrtSessionOptions *options,
                               void *shared, OrtSession **handle) {
    if (model->path && shared)
        return ORIGINAL(CreateSessionSharingWeights)(environment, model->path, options, shared,
                                                     handle);
    if (shared)
        return ORIGINAL(CreateSessionFromArraySharingWeights)(
            environment, model->data, model->bytes, options, shared, handle);
    if (model->path) return ORIGINAL(CreateSession)(environment, model->path, options, handle);
    return ORIGINAL(CreateSessionFromArray)(environment, model->data, model->bytes, options,
                                            handle);
}

static void free_session(Session *session) {
    if (session->source) ORIGINAL(ReleaseSession)(session->source);
    if (session->options) ORIGINAL(ReleaseSessionOptions)(session->options);
    close_entry(&session->entry);
    close_row(session->row);
    close_row(session->source_row);
    free(session->label);
    free(session);
}

static OrtStatus *create(OrtEnv *environment, Model model, OrtSessionOptions *options, void *shared,
                         OrtSession **handle) {
    Session *session = model.path || model.data ? calloc(1, sizeof *session) : NULL;
    if (!session ||
        (model.path ? asprintf(&session->label, "%s", model.path)
                    : asprintf(&session->label, "a model of %zu bytes", model.bytes)) < 0)
        return free(session), open_plainly(environment, &model, options, shared, handle);
    session->environment = environment;
    pthread_mutex_init(&session->opening, NULL);
    Choices choices = choices_in(options);
    if (!*choices.obstacle)
        open_natively(session, &model, options, choices.threads, choices.obstacle);
    OrtStatus *status = session->handle
                            ? NULL
                            : open_plainly(environment, &model, options, shared, &session->handle);
    *handle = session->handle;
    if (status) return free_session(session), status;

    session->row = is_native(session) ? open_row(session->label, "native", "")
                                      : open_row(session->label, "ort", choices.obstacle);
    session->row->sessions++;
    pthread_mutex_lock(&lists);
    session->next = sessions, sessions = session;
    pthread_mutex_unlock(&lists);
    return NULL;
}

static OrtStatus *from_path_sharing(OrtEnv *environment, const char *path,
                                    OrtSessionOptions *options, void *shared, OrtSession **handle) {
    return create(environment, (Model){.path = path}, options, shared, handle);
}

static OrtStatus *from_path(OrtEnv *environment, const char *path, OrtSessionOptions *options,
                            OrtSession **handle) {
    return from_path_sharing(environment, path, options, NULL, handle);
}

static OrtStatus *from_bytes_sharing(OrtEnv *environment, const void *data, size_t bytes,
                                     OrtSessionOptions *options, void *shared,
                                     OrtSession **handle) {
    return create(environment, (Model){.data = data, .bytes = bytes}, options, shared, handle);
}

static OrtStatus *from_bytes(OrtEnv *environment, const void *data, size_t bytes,
                             OrtSessionOptions *options, OrtSession **handle) {
    return from_bytes_sharing(environment, data, bytes, options, NULL, handle);
}

static void release(OrtSession *handle) {
    pthread_mutex_lock(&lists);
    Session **place = place_of(handle), *session = *place;
    if (session) *place = session->next;
    pthread_mutex_unlock(&lists);
    ORIGINAL(ReleaseSession)(handle);
    if (session) free_session(session);
}

/* ONNX Runtime itself notices a cancel that came before this. */
static void begin(Run *run) {
    pthread_mutex_lock(&lists);
    run->next = runs, runs = current_run = run;
    pthread_mutex_unlock(&lists);
}

static void end(Run *run) {
    pthread_mutex_lock(&lists);
    Run **place = &runs;
    while (*place != run) place = &(*place)->next;
    *place = run->next, current_run = NULL;
    pthread_mutex_unlock(&lists);
}

static OrtStatus *cancel(OrtRunOptions *options) {
    OrtStatus *status = ORIGINAL(RunOptionsSetTerminate)(options);
    pthread_mutex_lock(&lists);
    for (Run *run = runs; run; run = run->next)
        if (run->options == options) run->is_cancelled = 1;
    pthread_mutex_unlock(&lists);
    return status;
}

static OrtStatus *run_plainly(OrtSession *handle, OrtRunOptions *options,
                              const char *const *input_names, OrtValue *const *inputs, size_t count,
                              const char *const *names, size_t wanted, OrtValue **outputs) {
    int64_t start = now();
    Run run = {.session = session_of(handle), .options = options};
    begin(&run);
    OrtStatus *status =
        ORIGINAL(Run)(handle, options, input_names, inputs, count, names, wanted, outputs);
    end(&run);
    if (run.is_refused) {
        ORIGINAL(ReleaseStatus)(status);
        status = ORIGINAL(Run)(run.session->source, options, input_names, inputs, count, names,
                               wanted, outputs);
    }
    if (run.session && !status)
        count_run(run.is_refused ? run.session->source_row : run.session->row, start);
    return status;
}

/* `run_elsewhere` can give only tensors, so a binding for a model with maps is ONNX Runtime's. */
static bool binds_to_source(const Session *session) {
    return is_native(session) && entry_note(&session->entry, 'M');
}

static OrtStatus *create_binding(OrtSession *handle, OrtBinding **binding) {
    Session *session = session_of(handle);
    if (!binds_to_source(session)) return ORIGINAL(CreateIoBinding)(handle, binding);
    ORT_TRY(open_source(session, "they bind a model that gives maps"));
    return ORIGINAL(CreateIoBinding)(session->source, binding);
}

static OrtStatus *run_with_binding(OrtSession *handle, OrtRunOptions *options,
                                   OrtBinding *binding) {
    int64_t start = now();
    Run run = {.session = session_of(handle), .options = options, .has_binding = true};
    if (binds_to_source(run.session) && run.session->source)
        handle = run.session->source, run.is_refused = true;
    begin(&run);
    OrtStatus *status = ORIGINAL(RunWithBinding)(handle, options, binding);
    end(&run);
    if (run.session && !status)
        count_run(run.is_refused ? run.session->source_row : run.session->row, start);
    return status;
}

typedef struct {
    OrtSession *handle;
    OrtRunOptions *options;
    const char *const *input_names, *const *names;
    OrtValue *const *inputs, **outputs;
    size_t count, wanted;
    OrtCallback *callback;
    void *user_data;
} Later;

static void *run_and_call_back(void *argument) {
    Later call = *(Later *)argument;
    free(argument);
    OrtStatus *status = run_plainly(call.handle, call.options, call.input_names, call.inputs,
                                    call.count, call.names, call.wanted, call.outputs);
    call.callback(call.user_data, call.outputs, status ? 0 : call.wanted, status);
    return NULL;
}

/* ONNX Runtime would use one of the session's threads, and the one-node model has none. */
static OrtStatus *run_later(OrtSession *handle, OrtRunOptions *options,
                            const char *const *input_names, OrtValue *const *inputs, size_t count,
                            const char *const *names, size_t wanted, OrtValue **outputs,
                            OrtCallback *callback, void *user_data) {
    if (!is_native(session_of(handle)))
        return ORIGINAL(RunAsync)(handle, options, input_names, inputs, count, names, wanted,
                                  outputs, callback, user_data);
    pthread_t thread;
    Later *call = malloc(sizeof *call);
    if (call)
        *call = (Later){handle,  options, input_names, names,    inputs,
                        outputs, count,   wanted,      callback, user_data};
    if (!call || pthread_create(&thread, NULL, run_and_call_back, call))
        return free(call), ORIGINAL(CreateStatus)(ORT_FAIL, "cannot start a thread for the run");
    pthread_detach(thread);
    return NULL;
}

void replace_session_functions(void **api) {
    api[ORT_PLACE_CreateSession] = from_path;
    api[ORT_PLACE_CreateSessionFromArray] = from_bytes;
    api[ORT_PLACE_CreateSessionSharingWeights] = from_path_sharing;
    api[ORT_PLACE_CreateSessionFromArraySharingWeights] = from_bytes_sharing;
    api[ORT_PLACE_ReleaseSession] = release;
    api[ORT_PLACE_Run] = run_plainly;
    api[ORT_PLACE_RunAsync] = run_later;
    api[ORT_PLACE_CreateIoBinding] = create_binding;
    api[ORT_PLACE_RunWithBinding] = run_with_binding;
    api[ORT_PLACE_RunOptionsSetTerminate] = cancel;
}
