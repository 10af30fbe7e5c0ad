/* Streams. The runtime holds their state: see engine/stream_layout.py. */
#include "engine.h"

struct kiln_stream {
    const Export *library;
    kiln_model *model;
    _Atomic int64_t user; /* The process in which a thread is using it, or 0. */
    int64_t *state;       /* The runtime's stream. */
    char message[MESSAGE_BYTES];
};

static int take_turn(kiln_stream *stream) {
    TRY(check_handle(stream, "stream"));
    for (int64_t self = process_id(), user = 0;; user = 0, yield_thread()) {
        if (atomic_compare_exchange_strong(&stream->user, &user, self)) return KILN_OK;
        if (user != self)
            return fail(KILN_BAD_ARGUMENT, "the stream was in use when this process was forked");
    }
}

static int end_turn(kiln_stream *stream, int status) {
    if (status) copy_message(status, stream->message, sizeof stream->message);
    stream->user = 0;
    return status;
}

/* The status for what one of the runtime's functions gave. `positions` were to be rewound. */
static int status_of(kiln_stream *stream, int64_t result, int64_t positions) {
    const Header *header = stream->model->build->header;
    const StreamLayout *layout = AT(header, header->stream);
    long long detail = stream->state[STREAM_DETAIL];
    switch (result) {
    case STREAM_NO_MEMORY:
        return fail(KILN_NO_MEMORY, "there is no memory for a state of %lld bytes", detail);
    case STREAM_STATE_GIVEN:
        return fail(KILN_BAD_INPUT,
                    "input \"%s\" is state, which the stream feeds itself after its first step",
                    exported.inputs[detail].name);
    case STREAM_IRREVERSIBLE:
        return fail(KILN_BAD_INPUT,
                    "this stream cannot rewind: a step replaces the state \"%s\" "
                    "instead of appending to it",
                    (const char *)AT(header, layout->irreversible));
    case STREAM_TOO_FAR:
        return fail(KILN_BAD_INPUT, "cannot rewind %lld positions: the stream holds %lld",
                    (long long)positions, detail);
    case STREAM_EVICTED:
        return fail(KILN_BAD_INPUT,
                    "cannot rewind %lld positions: the sliding window has moved on, "
                    "and the stream can rewind only %lld",
                    (long long)positions, detail);
    default: return KILN_OK;
    }
}

static int step(kiln_stream *stream, Run *run, kiln_result **result) {
    for (bool may_append = true;; may_append = false) {
        int64_t inputs[exported.input_count + 1];
        list_inputs(run, inputs);
        int64_t entry_point =
            stream->model->runtime.begin_step(stream->state, inputs, may_append, LONGEST_AXIS, 0);
        TRY(status_of(stream, entry_point, 0));
        int status = run_frame(run, entry_point, inputs, stream->state, result);
        if (status != KILN_BAD_INPUT || !entry_point) return status;
    }
}

int kiln_stream_open(kiln_model *model, kiln_stream **opened) {
    if (!opened) return fail(KILN_BAD_ARGUMENT, "the place for the stream is a null pointer");
    *opened = NULL;
    TRY(check_handle(model, "model"));
    const Header *header = model->build->header;
    if (!header->stream.count)
        return fail(KILN_BAD_INPUT,
                    "%s has no state: no output looks like the next value of an input",
                    exported.name);
    kiln_stream *stream = calloc(1, sizeof(kiln_stream));
    if (stream)
        stream->state = model->runtime.open_stream(model->host, header, AT(header, header->stream));
    if (!stream || !stream->state) {
        free(stream);
        return fail_for_memory(sizeof(kiln_stream));
    }
    stream->library = &exported;
    stream->model = model;
    model->references++;
    *opened = stream;
    return KILN_OK;
}

int kiln_stream_run(kiln_stream *stream, const kiln_tensor *inputs, int32_t count,
                    const volatile int32_t *cancel, kiln_result **result) {
    if (!result) return fail(KILN_BAD_ARGUMENT, "the place for the result is a null pointer");
    *result = NULL;
    TRY(take_turn(stream));
    Run *run;
    int status = begin_run(stream->model, inputs, count, true, cancel, &run);
    if (!status) status = step(stream, run, result);
    end_run(run);
    return end_turn(stream, status);
}

const char *kiln_stream_error(const kiln_stream *stream) {
    return check_handle(stream, "stream") ? kiln_error() : stream->message;
}

int64_t kiln_stream_length(kiln_stream *stream) {
    if (take_turn(stream)) return -1;
    int64_t length = stream->model->runtime.stream_length(stream->state);
    end_turn(stream, KILN_OK);
    return length;
}

int kiln_stream_rewind(kiln_stream *stream, int64_t positions) {
    TRY(take_turn(stream));
    int64_t result = stream->model->runtime.rewind_stream(stream->state, positions);
    return end_turn(stream, status_of(stream, result, positions));
}

int kiln_stream_fork(kiln_stream *stream, kiln_stream **copy) {
    if (copy) *copy = NULL;
    TRY(take_turn(stream));
    int status = kiln_stream_open(stream->model, copy);
    if (!status) {
        int64_t result = stream->model->runtime.copy_stream((*copy)->state, stream->state, 0, 0);
        if ((status = status_of(*copy, result, 0))) {
            kiln_stream_close(*copy);
            *copy = NULL;
        }
    }
    return end_turn(stream, status);
}

void kiln_stream_close(kiln_stream *stream) {
    if (!stream || take_turn(stream)) return;
    stream->model->runtime.close_stream(stream->state);
    kiln_close(stream->model);
    free(stream);
}
