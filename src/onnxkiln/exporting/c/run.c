/* One run: its request to the runtime, and what the host does when its frame is suspended. */
#include "engine.h"

/* How many cycles of work the walker does before it returns, if the run can be cancelled. */
#define WATCHED_BUDGET 5000000

int begin_run(kiln_model *model, const kiln_tensor *inputs, int32_t count, bool is_stream,
              const volatile int32_t *cancel, Run **run) {
    size_t bytes = sizeof(Run) + exported.input_count * sizeof(Tensor);
    if (!(*run = calloc(1, bytes))) return fail_for_memory(bytes);
    (*run)->model = model;
    (*run)->cancel = cancel;
    TRY(bind_inputs(*run, inputs, count));
    TRY(require_inputs(*run, is_stream));
    notice_fork(model);
    return encode_strings(*run);
}

void end_run(Run *run) {
    if (run) free(run->added.texts);
    free(run);
}

void list_inputs(const Run *run, int64_t *words) {
    for (int32_t number = 0; number < exported.input_count; number++)
        words[number] = run->inputs[number].data ? (int64_t)&run->inputs[number] : 0;
    words[exported.input_count] = 0;
}

void free_tensor(const int64_t *shape) {
    if (shape) free(((void **)(shape - TENSOR_WORDS))[-1]);
}

static int refuse(const Header *header, const int64_t *frame) {
    const Failure *failure;
    int64_t number = 0;
    do failure = ITEM(header, header->failures, number++);
    while (failure->instruction >= 0 &&
           (failure->instruction != frame[COUNTER] || failure->fault > frame[FAULT]));
    const Message *message = AT(header, failure->message);
    const int64_t *registers = AT(header, message->registers);
    fail(KILN_BAD_INPUT, "%s", (const char *)ITEM(header, message->pieces, 0));
    for (uint32_t quoted = 0; quoted < message->registers.count; quoted++)
        add_to_message("%lld%s", (long long)frame[registers[quoted]],
                       (const char *)ITEM(header, message->pieces, quoted + 1));
    return KILN_BAD_INPUT;
}

static bool is_cancelled(const Run *run) { return run->cancel && *run->cancel; }

static int64_t budget_of(const Run *run) { return run->cancel ? WATCHED_BUDGET : LARGEST_SIZE; }

static int walk_to_the_end(const Run *run, int64_t *frame) {
    kiln_model *model = run->model;
    const Header *header = model->build->header;
    RandomKey keys[header->host_calls.count + 1];
    while (!is_cancelled(run)) {
        model->runtime.walk(&frame[ALONE], 1, model->threads, budget_of(run));
        switch (frame[STATUS]) {
        case STATUS_RUNNING: break;
        case STATUS_HOST_CALL: draw_random_key(model, frame, &keys[frame[DETAIL]]); break;
        case STATUS_DONE: return KILN_OK;
        case STATUS_NO_MEMORY: return fail_for_memory(frame[DETAIL]);
        case STATUS_OVER_LIMIT:
            return fail(KILN_NO_MEMORY,
                        "these inputs need at least %lld bytes of memory, and this machine has %lld",
                        (long long)frame[DETAIL], (long long)model->host[HOST_MEMORY]);
        default: return refuse(header, frame);
        }
    }
    return fail(KILN_CANCELLED, "the run was cancelled");
}

/* Take the outputs from a frame or, if there is none, from a batch of rows. */
static int take_outputs(Run *run, const int64_t *inputs, int64_t *frame, void *rows,
                        int64_t *stream, kiln_result **taken) {
    const kiln_model *model = run->model;
    size_t bytes = sizeof(kiln_result) + exported.output_count * sizeof(kiln_tensor);
    kiln_result *result = *taken = calloc(1, bytes);
    if (!result) return fail_for_memory(bytes);
    result->library = &exported;
    if (stream) model->runtime.commit_step(stream, frame);
    for (int32_t number = 0; number < exported.output_count; number++) {
        const kiln_spec *spec = &exported.outputs[number];
        if (stream && spec->is_state) continue;
        const Tensor *made = frame ? model->runtime.take_output(frame, number)
                                   : model->runtime.take_joined(rows, number);
        if (model->build->header->padding.count)
            model->runtime.zero_hidden(model->opened, inputs, number, made);
        kiln_tensor *output = &result->outputs[result->count++];
        *output = (kiln_tensor){spec->name, spec->dtype, spec->rank, made->shape, made->data};
        if (spec->dtype == KILN_STRING) decode_strings(run, output);
    }
    result->strings = run->added.texts;
    run->added.texts = NULL;
    return KILN_OK;
}

int run_frame(Run *run, int64_t entry_point, const int64_t *inputs, int64_t *stream,
              kiln_result **result) {
    const kiln_model *model = run->model;
    const Header *header = model->build->header;
    const EntryPoint *entry = ITEM(header, header->entry_points, entry_point);
    int64_t request[REQUEST_WORDS + entry->inputs.count + entry->outputs.count];
    memset(request, 0, sizeof request);
    request[REQUEST_ENTRY_POINT] = entry_point;
    request[REQUEST_MEMORY_LIMIT] = LARGEST_SIZE;
    memcpy(request + REQUEST_WORDS, inputs, entry->inputs.count * sizeof *inputs);

    int64_t *frame = model->runtime.start(model->opened, request);
    if (!frame) return fail_for_memory(SCRATCH_BYTES);
    int status = walk_to_the_end(run, frame);
    if (!status) status = take_outputs(run, inputs, frame, NULL, stream, result);
    model->runtime.finish(frame);
    return status;
}

/* A result has every output, so none of them may show what the padding would have given. */
static bool may_skip_padding(const Header *header) {
    if (!header->padding.count) return false;
    const RowLayout *layout = AT(header, header->padding);
    for (uint32_t number = 0; number < layout->outputs.count; number++)
        if (((const PaddedOutput *)ITEM(header, layout->outputs, number))->shows_padding)
            return false;
    return true;
}

int run_batch(Run *run, kiln_result **result) {
    const kiln_model *model = run->model;
    int64_t inputs[exported.input_count + 1], progress = STATUS_RUNNING;
    list_inputs(run, inputs);
    void *rows = NULL;
    if (may_skip_padding(model->build->header))
        rows = model->runtime.start_rows(model->opened, inputs);
    while (rows && progress == STATUS_RUNNING && !is_cancelled(run))
        progress = model->runtime.walk_rows(rows, model->threads, budget_of(run));
    bool is_done = progress == STATUS_DONE;
    int status = is_done ? take_outputs(run, inputs, NULL, rows, NULL, result) : KILN_OK;
    if (rows) model->runtime.finish_rows(rows);
    return is_done ? status : run_frame(run, 0, inputs, NULL, result);
}
