/* One run: its registers and memory, and what the host does when the run is suspended. */
#include "engine.h"

/* How many cycles of work the walker does before it returns, if the run can be cancelled. */
#define WATCHED_BUDGET 5000000
/* Between runs, a frame keeps a small block always, a large one while needed, a huge one never. */
#define LARGE_BLOCK (16 << 20)
#define HUGE_BLOCK (1 << 30)
#define MOST_RUNS_UNDERUSED 100

typedef void Walk(const int32_t *table, int64_t *frames, int64_t count, int64_t threads,
                  int64_t budget, int64_t *pool, char *scratch);

static int new_frame(kiln_model *model, Frame **made) {
    const Build *build = model->build;
    Frame *frame = calloc(1, sizeof(Frame) + (exported.input_count + 1) * sizeof(Array));
    if (!frame) return fail_for_memory(sizeof(Frame));
    frame->model = model;
    frame->inputs = (Array *)(frame + 1);
    frame->scratch = allocate(SCRATCH_BYTES);
    int64_t *registers = frame->registers = allocate(build->register_count * sizeof(int64_t));
    if (!frame->scratch || !registers) {
        free_frame(frame);
        return fail_for_memory(SCRATCH_BYTES);
    }
    memcpy(registers, build->registers, build->register_count * sizeof(int64_t));
    registers[WEIGHTS] = (int64_t)model->weights;
    registers[ALONE] = (int64_t)registers;
    for (int32_t number = 0; number < build->kernel_count; number++) {
        const Kernel *kernel = &build->kernels[number];
        registers[kernel->target] = (int64_t)(build->code + kernel->offset);
    }
    for (int32_t number = 0; number < exported.input_count; number++)
        registers[FIRST_FREE + number] = (int64_t)&frame->inputs[number];
    for (int32_t number = 0; build->in_place && number <= exported.input_count; number++)
        registers[build->in_place->registers[number]] = (int64_t)&frame->inputs[number];
    *made = frame;
    return KILN_OK;
}

void free_frame(Frame *frame) {
    if (!frame) return;
    for (int32_t number = 0; number < frame->block_count; number++)
        deallocate(frame->blocks[number].start);
    free(frame->blocks);
    deallocate(frame->registers);
    deallocate(frame->scratch);
    free(frame);
}

int take_frame(kiln_model *model, Frame **frame) {
    for (int place = 0; place < MOST_IDLE_FRAMES; place++)
        if (model->idle[place] && (*frame = atomic_exchange(&model->idle[place], NULL)))
            return KILN_OK;
    return new_frame(model, frame);
}

void give_back(Frame *frame) {
    for (Block *block = frame->blocks; block < frame->blocks + frame->block_count; block++) {
        bool is_underused = block->length > LARGE_BLOCK && block->needed < block->length / 4;
        block->runs_underused = is_underused ? block->runs_underused + 1 : 0;
        if (block->length > HUGE_BLOCK || block->runs_underused > MOST_RUNS_UNDERUSED) {
            deallocate(block->start);
            *block = (Block){.owner = block->owner};
        }
        /* With no capacity, the next run asks for each block, which tells how much it needs. */
        frame->registers[block->owner] = block->needed = 0;
    }
    frame->needed = 0;
    memset(frame->inputs, 0, exported.input_count * sizeof(Array));
    for (int place = 0; place < MOST_IDLE_FRAMES; place++) {
        Frame *none = NULL;
        if (atomic_compare_exchange_strong(&frame->model->idle[place], &none, frame)) return;
    }
    free_frame(frame);
}

/* The system may promise more memory than it has, and end the process when that is used. */
static int count_memory(Frame *frame, int64_t bytes) {
    int64_t limit = frame->model->memory_limit;
    if (bytes > limit - frame->needed)
        return fail(KILN_NO_MEMORY,
                    "these inputs need at least %llu bytes of memory, and this "
                    "machine has %lld",
                    (unsigned long long)frame->needed + bytes, (long long)limit);
    frame->needed += bytes;
    return KILN_OK;
}

static Block *block_of(Frame *frame, int32_t owner) {
    for (int32_t number = 0; number < frame->block_count; number++)
        if (frame->blocks[number].owner == owner) return &frame->blocks[number];
    Block *blocks = realloc(frame->blocks, (frame->block_count + 1) * sizeof(Block));
    if (!blocks) return NULL;
    frame->blocks = blocks;
    blocks[frame->block_count] = (Block){.owner = owner};
    return &blocks[frame->block_count++];
}

static int grow_block(Frame *frame, int32_t owner, int64_t needed, bool keep, Block **grown) {
    Block *block = *grown = block_of(frame, owner);
    if (!block) return fail_for_memory(sizeof(Block));
    if (needed > block->needed) {
        TRY(count_memory(frame, needed - block->needed));
        block->needed = needed;
    }
    if (needed <= block->length) return KILN_OK;
    /* Grow geometrically, so that inputs which get longer with every run rarely reallocate. */
    int64_t doubled = 2 * block->length;
    int64_t length =
        doubled > needed && doubled < frame->model->memory_limit / 4 ? doubled : needed;
    char *start = allocate(length);
    if (!start) return fail_for_memory(length);
    if (keep && block->length) memcpy(start, block->start, block->length);
    deallocate(block->start);
    block->start = start;
    block->length = length;
    return KILN_OK;
}

static int reserve(Frame *frame, int32_t length, int32_t base, int32_t capacity, bool keep) {
    Block *block;
    TRY(grow_block(frame, capacity, frame->registers[length], keep, &block));
    frame->registers[base] = (int64_t)block->start;
    frame->registers[capacity] = block->needed;
    return KILN_OK;
}

int allocate_result(Frame *frame, int32_t array, int64_t bytes, void **data) {
    Block *block;
    TRY(grow_block(frame, array, sizeof(Array) + bytes, false, &block));
    *data = ((Array *)block->start)->data = block->start + sizeof(Array);
    frame->registers[array] = (int64_t)block->start;
    return KILN_OK;
}

/* An output is one allocation: its shape, the Array that the plan reads, and its data. */
static int make_output(Frame *frame, const Result *wanted) {
    const kiln_spec *spec = &exported.outputs[wanted->output];
    int64_t shape[spec->rank + 1], shape_bytes = spec->rank * sizeof(int64_t);
    for (int32_t axis = 0; axis < spec->rank; axis++)
        shape[axis] = frame->registers[wanted->sizes[axis]];
    int64_t header = aligned(shape_bytes + sizeof(Array));
    int64_t bytes = tensor_bytes(spec->dtype, shape, spec->rank);
    if (bytes >= 0) TRY(count_memory(frame, bytes));
    char *start = bytes < 0 ? NULL : allocate(header + bytes);
    if (!start) {
        fail(KILN_NO_MEMORY, "there is no memory for output \"%s\" ", spec->name);
        add_shape_to_message(shape, spec->rank);
        return KILN_NO_MEMORY;
    }
    Array *array = (Array *)(start + shape_bytes);
    array->shape = memcpy(start, shape, shape_bytes);
    array->data = start + header;
    frame->registers[wanted->array] = (int64_t)array;
    frame->result->outputs[wanted->output] =
        (kiln_tensor){spec->name, spec->dtype, spec->rank, array->shape, array->data};
    return KILN_OK;
}

int make_outputs(Frame *frame, const HostCall *call) {
    for (int32_t number = 0; number < call->result_count; number++)
        TRY(make_output(frame, &call->results[number]));
    return KILN_OK;
}

static int refuse(const Frame *frame) {
    const Failure *failure = frame->model->build->failures;
    int64_t instruction = frame->registers[COUNTER], fault = frame->registers[FAULT];
    while (failure->instruction >= 0 &&
           (failure->instruction != instruction || failure->fault > fault))
        failure++;
    const char *text = failure->text;
    fail(KILN_BAD_INPUT, "%s", "");
    for (char *mark; (mark = strchr(text, 0xFF)); text = mark + 1) {
        add_to_message("%.*s", (int)(mark - text), text);
        add_to_message("%lld", (long long)frame->registers[strtol(mark + 1, &mark, 10)]);
    }
    add_to_message("%s", text);
    return KILN_BAD_INPUT;
}

static int walk_to_the_end(Frame *frame, const volatile int32_t *cancel) {
    const Build *build = frame->model->build;
    int64_t *registers = frame->registers, *pool;
    TRY(current_pool(frame->model, &pool));
    registers[SUSPENDED] = registers[FAULT] = 0;
    while (!(cancel && *cancel)) {
        ((Walk *)build->walk)(build->table, &registers[ALONE], 1, frame->model->threads,
                              cancel ? WATCHED_BUDGET : LARGEST_SIZE, pool, frame->scratch);
        if (!registers[SUSPENDED]) continue;
        const int32_t *words = &build->table[registers[COUNTER] * WORDS];
        if (words[0] == OP_RESERVE) {
            TRY(reserve(frame, words[1], words[2], words[3], words[4]));
        } else if (words[0] == OP_HOST_CALL) {
            const HostCall *call = &build->calls[words[1]];
            if (!call->function) return KILN_OK;
            TRY(call->function(frame, call));
        } else {
            return refuse(frame);
        }
        registers[COUNTER]++;
        registers[SUSPENDED] = 0;
    }
    return fail(KILN_CANCELLED, "the run was cancelled");
}

static void look_up_strings(const Build *build, kiln_tensor *output) {
    int64_t count = tensor_bytes(KILN_UINT8, output->shape, output->rank);
    for (char *place = output->data; count--; place += sizeof(char *)) {
        uint64_t number;
        memcpy(&number, place, sizeof number);
        const char *text = build->strings[number < (uint64_t)build->string_count ? number : 0];
        memcpy(place, &text, sizeof text);
    }
}

int run_frame(Frame *frame, int32_t start, const volatile int32_t *cancel, kiln_result **result) {
    size_t bytes = sizeof(kiln_result) + exported.output_count * sizeof(kiln_tensor);
    if (!(frame->result = calloc(1, bytes))) return fail_for_memory(bytes);
    frame->result->library = &exported;
    frame->result->count = exported.output_count;
    frame->registers[COUNTER] = start;
    int status = walk_to_the_end(frame, cancel);
    if (status) {
        kiln_release(frame->result);
        return status;
    }
    for (int32_t number = 0; number < exported.output_count; number++)
        if (frame->result->outputs[number].dtype == KILN_STRING)
            look_up_strings(frame->model->build, &frame->result->outputs[number]);
    *result = frame->result;
    return KILN_OK;
}
