/* Opening, running and closing a model. */
#include "engine.h"

int32_t kiln_abi_version(void) { return KILN_ABI_VERSION; }

int check_handle(const void *handle, const char *what) {
    if (!handle) return fail(KILN_BAD_ARGUMENT, "the %s is a null pointer", what);
    if (*(const Export *const *)handle == &exported) return KILN_OK;
    return fail(KILN_BAD_ARGUMENT,
                "the %s belongs to another library than %s. With several "
                "libraries, call the functions that start with each one's name",
                what, exported.name);
}

static const char *missing_feature(const Build *build) {
    const Feature *feature = build->features;
    while (feature->name && cpu_has(feature)) feature++;
    return feature->name;
}

/* The build that ONNXKILN_CPU names, if it names one, and else the best that runs. */
static int choose_build(const Build **chosen) {
    const Build *first = exported.builds, *last = first + exported.build_count - 1;
    const char *named = getenv("ONNXKILN_CPU");
    for (const Build *build = first; named && build <= last; build++)
        if (!strcmp(build->cpu, named)) first = last = build;
    for (*chosen = first; *chosen <= last; ++*chosen)
        if (!missing_feature(*chosen)) return KILN_OK;
    return fail(KILN_UNSUPPORTED_CPU, "this CPU cannot run %s: the build for %s needs %s",
                exported.name, last->cpu, missing_feature(last));
}

int kiln_open(const char *weights_path, int32_t threads, kiln_model **opened) {
    if (!opened) return fail(KILN_BAD_ARGUMENT, "the place for the model is a null pointer");
    *opened = NULL;
    if (!weights_path) return fail(KILN_BAD_ARGUMENT, "the path of the weights is a null pointer");
    if (threads < 0) return fail(KILN_BAD_ARGUMENT, "threads must be 0 or more, not %d", threads);
    const Build *build;
    TRY(choose_build(&build));

    size_t bytes = sizeof(kiln_model) + build->header->host_calls.count * sizeof(uint64_t);
    kiln_model *model = calloc(1, bytes);
    if (!model) return fail_for_memory(bytes);
    Resources usable = usable_resources();
    threads = threads ? threads : usable.cores;
    model->library = &exported;
    model->build = build;
    model->threads = threads < MOST_THREADS ? threads : MOST_THREADS;
    model->host[HOST_MEMORY] = usable.memory;
    model->references = 1;
    int status = index_strings(model);
    if (!status) status = load_weights(weights_path, model);
    if (!status && (status = open_runtime(model))) close_snapshot(&model->snapshot);
    if (status) {
        free(model->strings.texts);
        free(model);
        return status;
    }
    model->pin = pin_library();
    *opened = model;
    return KILN_OK;
}

int kiln_open_with_message(const char *weights_path, int32_t threads, kiln_model **model,
                           char *message, size_t size) {
    return copy_message(kiln_open(weights_path, threads, model), message, size);
}

/* Drop a reference. The last one frees the model, and gets its pin. */
static void *release(kiln_model *model) {
    if (--model->references) return NULL;
    void *pin = model->pin;
    close_runtime(model);
    close_snapshot(&model->snapshot);
    free(model->strings.texts);
    free(model);
    return pin;
}

void kiln_close(kiln_model *model) {
    void *pin = model && !check_handle(model, "model") ? release(model) : NULL;
    if (pin) unpin_library(pin);
}

const char *kiln_cpu(const kiln_model *model) {
    return check_handle(model, "model") ? NULL : model->build->cpu;
}

const kiln_spec *kiln_input_specs(const kiln_model *model, int32_t *count) {
    int status = check_handle(model, "model");
    if (count) *count = status ? 0 : exported.input_count;
    return status ? NULL : exported.inputs;
}

const kiln_spec *kiln_output_specs(const kiln_model *model, int32_t *count) {
    int status = check_handle(model, "model");
    if (count) *count = status ? 0 : exported.output_count;
    return status ? NULL : exported.outputs;
}

int kiln_run_cancellable(kiln_model *model, const kiln_tensor *inputs, int32_t count,
                         const volatile int32_t *cancel, kiln_result **result) {
    if (!result) return fail(KILN_BAD_ARGUMENT, "the place for the result is a null pointer");
    *result = NULL;
    TRY(check_handle(model, "model"));
    model->references++;
    Run *run;
    int status = begin_run(model, inputs, count, false, cancel, &run);
    if (!status) status = run_batch(run, result);
    end_run(run);
    /* If the model was closed meanwhile, the pin stays: it may be all that keeps this code. */
    release(model);
    return status;
}

int kiln_run(kiln_model *model, const kiln_tensor *inputs, int32_t count, kiln_result **result) {
    return kiln_run_cancellable(model, inputs, count, NULL, result);
}

int kiln_run_with_message(kiln_model *model, const kiln_tensor *inputs, int32_t count,
                          const volatile int32_t *cancel, kiln_result **result, char *message,
                          size_t size) {
    return copy_message(kiln_run_cancellable(model, inputs, count, cancel, result), message, size);
}

const kiln_tensor *kiln_outputs(const kiln_result *result, int32_t *count) {
    int status = check_handle(result, "result");
    if (count) *count = status ? 0 : result->count;
    return status ? NULL : result->outputs;
}

void kiln_release(kiln_result *result) {
    if (!result || check_handle(result, "result")) return;
    for (int32_t number = 0; number < result->count; number++)
        free_tensor(result->outputs[number].shape);
    free(result->strings);
    free(result);
}
