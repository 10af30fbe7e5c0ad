/* The model as a custom operator of ONNX Runtime: the one node of NAME.onnx, from wrapper.py. */
#include "engine.h"
#include "ort_abi.h"

#define THREADS_ENTRY "onnxkiln.threads"

typedef struct Operator Operator;

typedef struct {
    const Operator *op;
    kiln_model *model;
} Kernel;

/* ONNX Runtime reads the fields up to `compute`, in this order. */
struct Operator {
    uint32_t version;
    void *create_without_status;
    const char *(*name)(const Operator *);
    const char *(*provider)(const Operator *);
    int32_t (*input_type)(const Operator *, size_t);
    size_t (*input_count)(const Operator *);
    int32_t (*output_type)(const Operator *, size_t);
    size_t (*output_count)(const Operator *);
    void *compute_without_status;
    void (*destroy)(Kernel *);
    /* Whether an input or an output is optional, its kind of memory, and four about variadic
     * ones. 0 is the right answer to each. */
    int32_t (*properties[7])(void);
    OrtStatus *(*create)(const Operator *, void **api, const void *node, Kernel **);
    OrtStatus *(*compute)(Kernel *, OrtContext *);
    void *of_later_versions[16];

    void **api;
    int32_t threads;
    const OperatorHooks *hooks;
};

static const char *name(const Operator *op) { return "Model"; }
static const char *provider(const Operator *op) { return NULL; /* The CPU. */ }
static size_t input_count(const Operator *op) { return exported.input_count; }
static size_t output_count(const Operator *op) { return exported.output_count; }
static int32_t input_type(const Operator *op, size_t n) { return exported.inputs[n].dtype; }
static int32_t output_type(const Operator *op, size_t n) { return exported.outputs[n].dtype; }
static int32_t zero(void) { return 0; }

static OrtStatus *as_status(void **api, int code) {
    if (!code) return NULL;
    return ORT(api, CreateStatus)(code == KILN_BAD_INPUT ? ORT_INVALID_ARGUMENT : ORT_FAIL,
                                  kiln_error());
}

static OrtStatus *no_memory(void **api) {
    return ORT(api, CreateStatus)(ORT_FAIL, "out of memory");
}

static OrtStatus *create(const Operator *op, void **api, const void *node, Kernel **made) {
    char *weights = path_beside_library(exported.name, ".weights");
    Kernel *kernel = weights ? calloc(1, sizeof *kernel) : NULL;
    OrtStatus *status =
        kernel ? as_status(api, kiln_open(weights, op->threads, &kernel->model)) : no_memory(api);
    free(weights);
    if (status) return free(kernel), status;
    kernel->op = op;
    *made = kernel;
    return NULL;
}

static void destroy(Kernel *kernel) {
    if (kernel) kiln_close(kernel->model);
    free(kernel);
}

/* The strings of a tensor, in one allocation that starts with a pointer to each. */
static OrtStatus *copy_strings(void **api, OrtValue *value, kiln_tensor *tensor) {
    size_t count = tensor_bytes(KILN_UINT8, tensor->shape, tensor->rank), length;
    size_t bytes = count * sizeof(char *) + 1;
    for (size_t number = 0; number < count; number++, bytes += length + 1)
        ORT_TRY(ORT(api, GetStringTensorElementLength)(value, number, &length));
    char **texts = tensor->data = calloc(1, bytes), *next = (char *)(texts + count);
    if (!texts) return no_memory(api);
    for (size_t number = 0; number < count; number++, next += length + 1) {
        ORT_TRY(ORT(api, GetStringTensorElementLength)(value, number, &length));
        ORT_TRY(ORT(api, GetStringTensorElement)(value, length, number, texts[number] = next));
        if (strlen(next) < length)
            return ORT(api, CreateStatus)(ORT_INVALID_ARGUMENT, "a string holds a zero byte");
    }
    return NULL;
}

/* Describe a value as a tensor, which `forget` frees even if this fails. */
static OrtStatus *describe(void **api, OrtValue *value, kiln_tensor *tensor) {
    OrtShape *info;
    size_t rank = 0;
    ORT_TRY(ORT(api, GetTensorTypeAndShape)(value, &info));
    ORT(api, GetTensorElementType)(info, &tensor->dtype); /* These three cannot fail. */
    ORT(api, GetDimensionsCount)(info, &rank);
    int64_t *shape = malloc((rank + 1) * sizeof *shape);
    if (shape) ORT(api, GetDimensions)(info, shape, rank);
    ORT(api, ReleaseTensorTypeAndShapeInfo)(info);
    if (!shape) return no_memory(api);
    tensor->rank = rank, tensor->shape = shape;
    if (tensor->dtype == KILN_STRING) return copy_strings(api, value, tensor);
    return ORT(api, GetTensorMutableData)(value, &tensor->data);
}

static void forget(kiln_tensor *tensor) {
    free((void *)tensor->shape);
    if (tensor->dtype == KILN_STRING) free(tensor->data);
}

static OrtStatus *set_output(void **api, OrtContext *context, size_t number,
                             const kiln_tensor *from) {
    OrtValue *value;
    void *data;
    ORT_TRY(ORT(api, KernelContext_GetOutput)(context, number, from->shape, from->rank, &value));
    int64_t count = tensor_bytes(KILN_UINT8, from->shape, from->rank);
    if (!value || !count) return NULL;
    if (from->dtype == KILN_STRING) return ORT(api, FillStringTensor)(value, from->data, count);
    ORT_TRY(ORT(api, GetTensorMutableData)(value, &data));
    memcpy(data, from->data, count * item_size(from->dtype));
    return NULL;
}

static OrtStatus *run_elsewhere(const Operator *op, OrtContext *context, const char *cause) {
    void **api = op->api;
    size_t inputs = exported.input_count, outputs = exported.output_count;
    const char **names = calloc(2 * (inputs + outputs), sizeof(void *));
    if (!names) return no_memory(api);
    OrtValue **values = (OrtValue **)(names + inputs + outputs);
    for (size_t number = 0; number < inputs; number++) {
        names[number] = exported.inputs[number].name;
        ORT(api, KernelContext_GetInput)(context, number, &values[number]);
    }
    for (size_t number = 0; number < outputs; number++)
        names[inputs + number] = exported.outputs[number].name;
    OrtStatus *status = op->hooks->run_elsewhere(cause, names, values, inputs, names + inputs,
                                                 outputs, values + inputs);
    for (size_t number = 0; number < outputs && values[inputs + number]; number++) {
        kiln_tensor output = {0};
        if (!status) status = describe(api, values[inputs + number], &output);
        if (!status) status = set_output(api, context, number, &output);
        forget(&output);
        ORT(api, ReleaseValue)(values[inputs + number]);
    }
    free(names);
    return status;
}

static OrtStatus *run(Kernel *kernel, OrtContext *context, kiln_tensor *inputs,
                      kiln_result **result) {
    void **api = kernel->op->api;
    const OperatorHooks *hooks = kernel->op->hooks;
    for (int32_t number = 0; number < exported.input_count; number++) {
        OrtValue *value;
        inputs[number].name = exported.inputs[number].name;
        ORT_TRY(ORT(api, KernelContext_GetInput)(context, number, &value));
        kiln_tensor *input = &inputs[number];
        ORT_TRY(describe(api, value, input));
        /* ONNX Runtime takes a single element of any rank for a scalar. */
        if (!exported.inputs[number].rank &&
            tensor_bytes(KILN_UINT8, input->shape, input->rank) == 1)
            input->rank = 0;
    }
    const volatile int32_t *cancel = hooks ? hooks->cancel_flag() : NULL;
    return as_status(
        api, kiln_run_cancellable(kernel->model, inputs, exported.input_count, cancel, result));
}

static OrtStatus *compute(Kernel *kernel, OrtContext *context) {
    void **api = kernel->op->api;
    kiln_tensor *inputs = calloc(exported.input_count + 1, sizeof *inputs);
    if (!inputs) return no_memory(api);
    kiln_result *result = NULL;
    OrtStatus *status = run(kernel, context, inputs, &result);
    if (status && kernel->op->hooks) {
        OrtStatus *refusal = status;
        status = run_elsewhere(kernel->op, context, MESSAGE_OF(api, refusal));
        ORT(api, ReleaseStatus)(refusal);
    }
    for (int32_t number = 0; result && !status && number < exported.output_count; number++)
        status = set_output(api, context, number, &kiln_outputs(result, NULL)[number]);
    kiln_release(result);
    for (int32_t number = 0; number < exported.input_count; number++) forget(&inputs[number]);
    free(inputs);
    return status;
}

/* Nothing tells us when the options and their sessions are gone, so the operator is never freed. */
#ifdef KILN_IN_CACHE
KILN_API
#endif
OrtStatus *onnxkiln_register(void **api, OrtSessionOptions *options, int32_t threads,
                             const OperatorHooks *hooks) {
    Operator *op = malloc(sizeof *op);
    if (!op) return no_memory(api);
    *op = (Operator){
        .version = ORT_VERSION,
        .name = name,
        .provider = provider,
        .input_type = input_type,
        .input_count = input_count,
        .output_type = output_type,
        .output_count = output_count,
        .destroy = destroy,
        .properties = {zero, zero, zero, zero, zero, zero, zero},
        .create = create,
        .compute = compute,
        .api = api,
        .threads = threads,
        .hooks = hooks,
    };
    char title[128] = "onnxkiln.";
    OrtDomain *domain;
    ORT_TRY(ORT(api, CreateCustomOpDomain)(strcat(title, exported.name), &domain));
    ORT_TRY(ORT(api, CustomOpDomain_Add)(domain, op));
    return ORT(api, AddCustomOpDomain)(options, domain);
}

/* ONNX Runtime calls this when a program registers the library. */
KILN_API OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
    void **api = base->get_api(ORT_VERSION);
    if (!api) return ORT(base->get_api(1), CreateStatus)(ORT_FAIL, "this needs ONNX Runtime 1.16");
    char text[64] = "0", *end;
    size_t length = sizeof text;
    OrtStatus *absent = ORT(api, GetSessionConfigEntry)(options, THREADS_ENTRY, text, &length);
    if (absent) ORT(api, ReleaseStatus)(absent);
    long threads = strtol(text, &end, 10);
    if (*end || end == text || threads < 0)
        return ORT(api, CreateStatus)(ORT_INVALID_ARGUMENT,
                                      THREADS_ENTRY " must be a whole number, 0 or more");
    pin_library(); /* Some bindings unload a library with its options, before their sessions. */
    return onnxkiln_register(api, options, threads < MOST_THREADS ? threads : MOST_THREADS, NULL);
}
