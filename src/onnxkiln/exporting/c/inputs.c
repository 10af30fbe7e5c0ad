/* Checks the caller's tensors. That free sizes agree with one another is for the plan to check. */
#include "engine.h"

static const struct {
    const char *name;
    int32_t size;
} dtypes[] = {
    [KILN_FLOAT32] = {"float32", 4},   [KILN_UINT8] = {"uint8", 1},
    [KILN_INT8] = {"int8", 1},         [KILN_UINT16] = {"uint16", 2},
    [KILN_INT16] = {"int16", 2},       [KILN_INT32] = {"int32", 4},
    [KILN_INT64] = {"int64", 8},       [KILN_BOOL] = {"bool", 1},
    [KILN_UINT32] = {"uint32", 4},     [KILN_FLOAT16] = {"float16", 2},
    [KILN_FLOAT64] = {"float64", 8},   [KILN_UINT64] = {"uint64", 8},
    [KILN_BFLOAT16] = {"bfloat16", 2}, [KILN_STRING] = {"string", 8},
};

int32_t item_size(int32_t dtype) { return dtypes[dtype].size; }

static const char *dtype_name(int32_t dtype) {
    bool is_known = (uint32_t)dtype < sizeof dtypes / sizeof *dtypes && dtypes[dtype].name;
    return is_known ? dtypes[dtype].name : "of an unknown type";
}

int64_t tensor_bytes(int32_t dtype, const int64_t *shape, int32_t rank) {
    int64_t bytes = item_size(dtype);
    bool overflows = false;
    for (int32_t axis = 0; axis < rank; axis++) {
        if (!shape[axis]) return 0;
        overflows |= __builtin_mul_overflow(bytes, shape[axis], &bytes);
    }
    return overflows || bytes > LARGEST_SIZE ? -1 : bytes;
}

static int refuse_shape(const kiln_tensor *input, const char *cause) {
    fail(KILN_BAD_INPUT, "input \"%s\" has shape ", input->name);
    add_shape_to_message(input->shape, input->rank);
    add_to_message(", %s", cause);
    return KILN_BAD_INPUT;
}

static int check_tensor(const kiln_tensor *input, const kiln_spec *spec) {
    if (input->dtype != spec->dtype)
        return fail(KILN_BAD_INPUT, "input \"%s\" is %s (dtype %d), but the model takes %s (%d)",
                    spec->name, dtype_name(input->dtype), input->dtype, dtype_name(spec->dtype),
                    spec->dtype);
    if (input->rank != spec->rank)
        return fail(KILN_BAD_INPUT,
                    "input \"%s\" has a shape of rank %d, but the model takes "
                    "rank %d",
                    spec->name, input->rank, spec->rank);
    if (input->rank && !input->shape)
        return fail(KILN_BAD_ARGUMENT, "the shape of input \"%s\" is a null pointer", spec->name);
    for (int32_t axis = 0; axis < spec->rank; axis++) {
        int64_t size = input->shape[axis], wanted = spec->shape[axis];
        if (size < 0 || size > LONGEST_AXIS) {
            refuse_shape(input, "but a size must be from 0 to ");
            add_to_message("%lld", (long long)LONGEST_AXIS);
            return KILN_BAD_INPUT;
        }
        if (wanted >= 0 && size != wanted) {
            refuse_shape(input, "but the model takes ");
            add_to_message("size %lld on axis %d", (long long)wanted, axis);
            return KILN_BAD_INPUT;
        }
    }
    int64_t bytes = tensor_bytes(input->dtype, input->shape, input->rank);
    if (bytes < 0) return refuse_shape(input, "which is larger than any memory");
    if (bytes && !input->data)
        return fail(KILN_BAD_ARGUMENT, "the data of input \"%s\" is a null pointer", spec->name);
    return KILN_OK;
}

/* The search starts at `guess`, since inputs mostly come in the model's order. */
static int find_input(const char *name, int32_t guess, int32_t *found) {
    for (int32_t step = 0; step < exported.input_count; step++) {
        *found = (guess + step) % exported.input_count;
        if (!strcmp(exported.inputs[*found].name, name)) return KILN_OK;
    }
    fail(KILN_BAD_INPUT, "the model has no input \"%s\". It has ", name);
    for (int32_t number = 0; number < exported.input_count; number++)
        add_to_message("%s\"%s\"", number ? ", " : "", exported.inputs[number].name);
    if (!exported.input_count) add_to_message("none");
    return KILN_BAD_INPUT;
}

int bind_inputs(Run *run, const kiln_tensor *inputs, int32_t count) {
    if (count < 0) return fail(KILN_BAD_ARGUMENT, "the count of inputs is %d", count);
    if (count && !inputs) return fail(KILN_BAD_ARGUMENT, "the inputs are a null pointer");
    /* A bound input has data, even if it is empty, and an unbound one has none. */
    static char nothing[ALIGNMENT];
    for (int32_t position = 0, number; position < count; position++) {
        const kiln_tensor *input = &inputs[position];
        if (!input->name)
            return fail(KILN_BAD_ARGUMENT, "the name of input %d is a null pointer", position);
        TRY(find_input(input->name, position, &number));
        if (run->inputs[number].data)
            return fail(KILN_BAD_INPUT, "input \"%s\" is given twice", input->name);
        TRY(check_tensor(input, &exported.inputs[number]));
        run->inputs[number].data = input->data ? input->data : nothing;
        run->inputs[number].shape = input->shape;
    }
    return KILN_OK;
}

int require_inputs(const Run *run, bool is_stream) {
    for (int32_t number = 0; number < exported.input_count; number++) {
        const kiln_spec *spec = &exported.inputs[number];
        if (!run->inputs[number].data && !spec->optional && !(is_stream && spec->is_state))
            return fail(KILN_BAD_INPUT, "input \"%s\" is missing", spec->name);
    }
    return KILN_OK;
}
