/* Streams: runs that hand their state on, as engine/state.py does for Python. */
#include "engine.h"

/* Capacities are odd multiples of this. Heads that lie a power of two apart would share cache sets.
 */
#define CAPACITY_STEP 16

/* The value of one state. It is a tensor that the runtime made. */
typedef struct {
    int64_t *shape;
    char *data;
    int32_t dtype;
    int64_t length; /* How much of a cache's axis is in use. The shape gives its capacity. */
} Value;

struct kiln_stream {
    const Export *library;
    kiln_model *model;
    _Atomic int64_t user; /* The process in which a thread is using it, or 0. */
    bool is_started;
    Value values[];
};

#define EACH_STATE(state, value, stream)                                                           \
    for (Value *value = (stream)->values, *end_ = value + exported.state_count; value < end_;      \
         value++)                                                                                  \
        for (const State *state = &exported.states[value - (stream)->values]; state; state = NULL)

static int take_turn(kiln_stream *stream) {
    TRY(check_handle(stream, "stream"));
    for (int64_t self = process_id(), user = 0;; user = 0, yield_thread()) {
        if (atomic_compare_exchange_strong(&stream->user, &user, self)) return KILN_OK;
        if (user != self)
            return fail(KILN_BAD_ARGUMENT, "the stream was in use when this process was forked");
    }
}

static int end_turn(kiln_stream *stream, int status) {
    stream->user = 0;
    return status;
}

static const kiln_spec *spec_of(const State *state) { return &exported.inputs[state->input]; }

static int64_t bytes_of(const State *state, const Value *value) {
    return tensor_bytes(value->dtype, value->shape, spec_of(state)->rank);
}

/* A null `data` leaves the elements as they come. */
static int new_value(kiln_model *model, const State *state, int32_t dtype, const int64_t *shape, const void *data,
                     Value *value) {
    int32_t rank = spec_of(state)->rank;
    Tensor *made = model->runtime.new_tensor(model->host, item_size(dtype), rank, shape);
    if (!made)
        return fail(KILN_NO_MEMORY, "there is no memory for the state \"%s\"",
                    spec_of(state)->name);
    if (data) memcpy(made->data, data, tensor_bytes(dtype, shape, rank));
    *value =
        (Value){(int64_t *)made->shape, made->data, dtype, state->axis < 0 ? 0 : shape[state->axis]};
    return KILN_OK;
}

#ifdef __x86_64__
__attribute__((target("f16c"))) /* Every build needs it. */
#endif
static void convert(char *to, int32_t to_type, const char *from, int32_t from_type, int64_t count) {
    if (to_type == from_type)
        memcpy(to, from, count * item_size(to_type));
    else if (to_type == KILN_FLOAT16)
        for (int64_t n = 0; n < count; n++) ((_Float16 *)to)[n] = ((const float *)from)[n];
    else
        for (int64_t n = 0; n < count; n++) ((float *)to)[n] = ((const _Float16 *)from)[n];
}

/* Store a cache with another capacity or type. */
static int move_cache(kiln_model *model, const State *state, Value *value, int64_t capacity, int32_t dtype) {
    int32_t rank = spec_of(state)->rank, axis = state->axis;
    int64_t shape[rank], old_capacity = value->shape[axis];
    if (capacity == old_capacity && dtype == value->dtype) return KILN_OK;
    memcpy(shape, value->shape, sizeof shape);
    shape[axis] = capacity;
    Value moved;
    TRY(new_value(model, state, dtype, shape, NULL, &moved));
    if (value->length && bytes_of(state, value)) {
        int64_t outer = tensor_bytes(KILN_UINT8, shape, axis);
        int64_t inner = tensor_bytes(KILN_UINT8, shape + axis + 1, rank - axis - 1);
        for (int64_t row = 0; row < outer; row++)
            convert(moved.data + row * capacity * inner * item_size(dtype), dtype,
                    value->data + row * old_capacity * inner * item_size(value->dtype),
                    value->dtype, value->length * inner);
    }
    moved.length = value->length;
    free_tensor(value->shape);
    *value = moved;
    return KILN_OK;
}

static void drop_values(kiln_stream *stream) {
    EACH_STATE(state, value, stream) {
        free_tensor(value->shape);
        *value = (Value){0};
    }
}

/* The value that the caller gave, or else the model's default, or else zeros. */
static int first_value(const Run *run, const State *state, Value *value) {
    const kiln_spec *spec = spec_of(state);
    const Tensor *given = &run->inputs[state->input];
    if (given->data) return new_value(run->model, state, spec->dtype, given->shape, given->data, value);
    int64_t shape[spec->rank + 1];
    for (int32_t axis = 0; axis < spec->rank; axis++) {
        const Size *size = &state->first_shape[axis];
        shape[axis] =
            size->input < 0 ? size->number : run->inputs[size->input].shape[size->number];
    }
    TRY(new_value(run->model, state, spec->dtype, shape, NULL, value));
    memset(value->data, 0, bytes_of(state, value));
    return KILN_OK;
}

static void bind_values(kiln_stream *stream, Run *run) {
    EACH_STATE(state, value, stream) {
        run->inputs[state->input].data = value->data;
        run->inputs[state->input].shape = value->shape;
    }
}

/* Take the state out of a result, and close the gaps that it leaves. */
static void commit(kiln_stream *stream, kiln_result *result, int64_t appended) {
    EACH_STATE(state, value, stream) {
        kiln_tensor *output = &result->outputs[state->output];
        int64_t *shape = (int64_t *)output->shape;
        output->shape = NULL;
        if (!shape) {
            value->length += appended;
        } else if (state->has_placeholder && !tensor_bytes(output->dtype, shape, output->rank)) {
            /* A merged decoder gives the encoder's keys and values once, and then empty ones. */
            free_tensor(shape);
        } else {
            free_tensor(value->shape);
            *value = (Value){shape, output->data, output->dtype,
                             state->axis < 0 ? 0 : shape[state->axis]};
        }
    }
    int32_t kept = 0;
    for (int32_t number = 0; number < result->count; number++)
        if (result->outputs[number].shape) result->outputs[kept++] = result->outputs[number];
    result->count = kept;
    stream->is_started = true;
}

static int64_t length_of(kiln_stream *stream) {
    int64_t length = 0;
    EACH_STATE(state, value, stream) length = value->length > length ? value->length : length;
    return length;
}

/* KILN_BAD_INPUT means that the step is for the ordinary entry point to run or to refuse. */
static int step_in_place(kiln_stream *stream, Run *run, const volatile int32_t *cancel,
                         kiln_result **result) {
    const InPlace *entry = stream->model->build->in_place;
    if (!entry) return KILN_BAD_INPUT;
    int64_t length = length_of(stream), capacity = -1;
    int64_t appended = run->inputs[entry->growth.input].shape[entry->growth.number];
    if (length + appended > LONGEST_AXIS / 4) return KILN_BAD_INPUT;
    EACH_STATE(state, value, stream) {
        int32_t dtype = entry->dtypes[state->input];
        if (!dtype) continue;
        if (value->length != length) return KILN_BAD_INPUT;
        if (capacity < 0 && (capacity = value->shape[state->axis]) < length + appended)
            capacity =
                ((2 * (length + appended) + CAPACITY_STEP - 1) / CAPACITY_STEP | 1) * CAPACITY_STEP;
        TRY(move_cache(stream->model, state, value, capacity, dtype));
    }
    bind_values(stream, run);
    int64_t sizes[] = {length, LONGEST_AXIS, 0};
    run->inputs[exported.input_count].shape = sizes;
    TRY(complete_run(run, 1, cancel, result));
    commit(stream, *result, appended);
    return KILN_OK;
}

static int step(kiln_stream *stream, Run *run, const volatile int32_t *cancel,
                kiln_result **result) {
    EACH_STATE(state, value, stream)
        if (stream->is_started && run->inputs[state->input].data)
            return fail(KILN_BAD_INPUT,
                        "input \"%s\" is state, which the stream feeds itself "
                        "after its first step",
                        spec_of(state)->name);
    TRY(bind_defaults(run, true));
    if (!stream->is_started)
        EACH_STATE(state, value, stream) TRY(first_value(run, state, value));
    int status = step_in_place(stream, run, cancel, result);
    if (status != KILN_BAD_INPUT) return status;
    EACH_STATE(state, value, stream)
        if (state->axis >= 0) TRY(move_cache(stream->model, state, value, value->length, spec_of(state)->dtype));
    bind_values(stream, run);
    TRY(complete_run(run, 0, cancel, result));
    commit(stream, *result, 0);
    return KILN_OK;
}

int kiln_stream_open(kiln_model *model, kiln_stream **opened) {
    if (!opened) return fail(KILN_BAD_ARGUMENT, "the place for the stream is a null pointer");
    *opened = NULL;
    TRY(check_handle(model, "model"));
    if (!exported.state_count)
        return fail(KILN_BAD_INPUT,
                    "%s has no state: no output looks like the next value of an "
                    "input",
                    exported.name);
    size_t bytes = sizeof(kiln_stream) + exported.state_count * sizeof(Value);
    if (!(*opened = calloc(1, bytes))) return fail_for_memory(bytes);
    (*opened)->library = &exported;
    (*opened)->model = model;
    model->references++;
    return KILN_OK;
}

int kiln_stream_run(kiln_stream *stream, const kiln_tensor *inputs, int32_t count,
                    const volatile int32_t *cancel, kiln_result **result) {
    if (!result) return fail(KILN_BAD_ARGUMENT, "the place for the result is a null pointer");
    *result = NULL;
    TRY(take_turn(stream));
    Run *run;
    int status = begin_run(stream->model, &run);
    if (!status) {
        status = bind_inputs(run, inputs, count);
        if (!status) status = step(stream, run, cancel, result);
        free(run);
    }
    if (!stream->is_started) drop_values(stream); /* The next try may have another batch. */
    return end_turn(stream, status);
}

int64_t kiln_stream_length(kiln_stream *stream) {
    if (take_turn(stream)) return -1;
    int64_t length = length_of(stream);
    end_turn(stream, KILN_OK);
    return length;
}

static int rewind_caches(kiln_stream *stream, int64_t positions) {
    EACH_STATE(state, value, stream)
        if (positions && state->axis < 0 && !state->has_placeholder)
            return fail(KILN_BAD_INPUT,
                        "this stream cannot rewind: a step replaces the state \"%s\" "
                        "instead of appending to it",
                        spec_of(state)->name);
    if (positions < 0 || positions > length_of(stream))
        return fail(KILN_BAD_INPUT, "cannot rewind %lld positions: the stream holds %lld",
                    (long long)positions, (long long)length_of(stream));
    EACH_STATE(state, value, stream)
        value->length = value->length > positions ? value->length - positions : 0;
    return KILN_OK;
}

int kiln_stream_rewind(kiln_stream *stream, int64_t positions) {
    TRY(take_turn(stream));
    return end_turn(stream, rewind_caches(stream, positions));
}

static int copy_state(kiln_stream *stream, kiln_stream *copy) {
    copy->is_started = stream->is_started;
    if (stream->is_started)
        EACH_STATE(state, value, stream) {
            Value *copied = &copy->values[value - stream->values];
            TRY(new_value(stream->model, state, value->dtype, value->shape, value->data, copied));
            copied->length = value->length;
        }
    return KILN_OK;
}

int kiln_stream_fork(kiln_stream *stream, kiln_stream **copy) {
    if (copy) *copy = NULL;
    TRY(take_turn(stream));
    int status = kiln_stream_open(stream->model, copy);
    if (!status && (status = copy_state(stream, *copy))) {
        kiln_stream_close(*copy);
        *copy = NULL;
    }
    return end_turn(stream, status);
}

void kiln_stream_close(kiln_stream *stream) {
    if (!stream || take_turn(stream)) return;
    drop_values(stream);
    kiln_close(stream->model);
    free(stream);
}
