/* One run: its request to the runtime, and what the host does when its frame is suspended. */
#include "engine.h"

/* How many cycles of work the walker does before it returns, if the run can be cancelled. */
#define WATCHED_BUDGET 5000000

int begin_run(kiln_model *model, Run **run) {
    size_t bytes = sizeof(Run) + exported.input_count * sizeof(Tensor);
    if (!(*run = calloc(1, bytes))) return fail_for_memory(bytes);
    (*run)->model = model;
    return KILN_OK;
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

static int walk_to_the_end(kiln_model *model, int64_t *frame, const volatile int32_t *cancel) {
    const Header *header = model->build->header;
    RandomKey keys[header->host_calls.count + 1];
    while (!(cancel && *cancel)) {
        model->runtime.walk(&frame[ALONE], 1, model->threads,
                            cancel ? WATCHED_BUDGET : LARGEST_SIZE);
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

static void look_up_strings(const Header *header, kiln_tensor *output) {
    Reference strings = {0};
    if (header->objects.count) strings = ((const ObjectTypes *)AT(header, header->objects))->strings;
    int64_t count = tensor_bytes(KILN_UINT8, output->shape, output->rank);
    for (char *place = output->data; count--; place += sizeof(char *)) {
        uint64_t number;
        memcpy(&number, place, sizeof number);
        const char *text = number < strings.count ? ITEM(header, strings, number) : "";
        memcpy(place, &text, sizeof text);
    }
}

static int take_outputs(kiln_model *model, int64_t *frame, int64_t *stream, kiln_result **taken) {
    size_t bytes = sizeof(kiln_result) + exported.output_count * sizeof(kiln_tensor);
    kiln_result *result = *taken = calloc(1, bytes);
    if (!result) return fail_for_memory(bytes);
    result->library = &exported;
    if (stream) model->runtime.commit_step(stream, frame);
    for (int32_t number = 0; number < exported.output_count; number++) {
        const kiln_spec *spec = &exported.outputs[number];
        if (stream && spec->is_state) continue;
        const Tensor *made = model->runtime.take_output(frame, number);
        kiln_tensor *output = &result->outputs[result->count++];
        *output = (kiln_tensor){spec->name, spec->dtype, spec->rank, made->shape, made->data};
        if (spec->dtype == KILN_STRING) look_up_strings(model->build->header, output);
    }
    return KILN_OK;
}

int complete_run(kiln_model *model, int64_t entry_point, const int64_t *inputs, int64_t *stream,
                 const volatile int32_t *cancel, kiln_result **result) {
    const Header *header = model->build->header;
    const EntryPoint *entry = ITEM(header, header->entry_points, entry_point);
    int64_t request[REQUEST_WORDS + entry->inputs.count + entry->outputs.count];
    memset(request, 0, sizeof request);
    request[REQUEST_ENTRY_POINT] = entry_point;
    request[REQUEST_MEMORY_LIMIT] = LARGEST_SIZE;
    memcpy(request + REQUEST_WORDS, inputs, entry->inputs.count * sizeof *inputs);

    notice_fork(model);
    int64_t *frame = model->runtime.start(model->opened, request);
    if (!frame) return fail_for_memory(SCRATCH_BYTES);
    int status = walk_to_the_end(model, frame, cancel);
    if (!status) status = take_outputs(model, frame, stream, result);
    model->runtime.finish(frame);
    return status;
}
