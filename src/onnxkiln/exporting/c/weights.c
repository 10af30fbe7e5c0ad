/* Reading and verifying the weights file. An open model never depends on the file again. */
#include "engine.h"

#define MOST_READERS 8
#define BLOCKS_WORTH_A_THREAD 16

/* What the threads that read the file share. */
typedef struct {
    File file;
    uint64_t (*checksum)(const char *block, int64_t bytes);
    char *copy; /* Null if the blocks are only to be verified. */
    const uint8_t *is_used;
    _Atomic int64_t next;
    _Atomic int64_t damaged; /* A block that is wrong, or -1. */
} Reading;

static int64_t block_count(void) {
    return (exported.weights_bytes + BLOCK_BYTES - 1) / BLOCK_BYTES;
}

/* The file is read and not mapped, since a mapping of a file that is cut short ends the process. */
static void read_blocks(int64_t argument) {
    Reading *reading = (Reading *)argument;
    char *spare = malloc(BLOCK_BYTES);
    for (int64_t block; spare && reading->damaged < 0 && (block = reading->next++) < block_count();) {
        int64_t offset = block * BLOCK_BYTES, left = exported.weights_bytes - offset;
        int64_t bytes = left < BLOCK_BYTES ? left : BLOCK_BYTES;
        char *place = reading->copy && reading->is_used[block] ? reading->copy + offset : spare;
        if (!read_file(reading->file, place, offset, bytes) ||
            reading->checksum(place, bytes) != exported.checksums[block])
            reading->damaged = block;
    }
    free(spare);
}

static int verify(const char *path, Reading *reading, int32_t threads) {
    int64_t readers[MOST_READERS];
    int64_t count = 0, wanted = block_count() / BLOCKS_WORTH_A_THREAD;
    while (count + 1 < threads && count + 1 < wanted && count + 1 < MOST_READERS &&
           (readers[count] = start_thread(read_blocks, (int64_t)reading)) != -1)
        count++;
    read_blocks((int64_t)reading);
    while (count) join_thread(readers[--count]);
    if (reading->damaged >= 0)
        return fail(KILN_BAD_WEIGHTS,
                    "%s is damaged: the block at byte %lld fails its checksum. "
                    "Copy the file again, or export again",
                    path, (long long)(reading->damaged * BLOCK_BYTES));
    return reading->next < block_count() ? fail_for_memory(BLOCK_BYTES) : KILN_OK;
}

static int check_stamp_and_length(const char *path, File file, int64_t length) {
    char stamp[ALIGNMENT];
    int64_t bytes = length < ALIGNMENT ? length : ALIGNMENT;
    if (!read_file(file, stamp, 0, bytes) || memcmp(stamp, exported.weights_stamp, bytes))
        return fail(KILN_BAD_WEIGHTS,
                    "%s is not the weights file of this export of %s. A library "
                    "and its weights must come from the same export",
                    path, exported.name);
    if (length == exported.weights_bytes) return KILN_OK;
    return fail(KILN_BAD_WEIGHTS, "%s is %s: it has %lld bytes, and should have %lld", path,
                length < exported.weights_bytes ? "cut short" : "too long", (long long)length,
                (long long)exported.weights_bytes);
}

static int fill(const char *path, File file, kiln_model *model) {
    Snapshot *snapshot = &model->snapshot;
    Reading reading = {file, runtime_function(model->build, "checksum"),
                       snapshot->is_filled ? NULL : snapshot->start,
                       model->build->is_block_used, .damaged = -1};
    int64_t copied = 0;
    for (int64_t block = 0; reading.copy && block < block_count(); block++)
        copied += reading.is_used[block] * BLOCK_BYTES;
    if (copied > model->host[HOST_MEMORY]) return fail_for_memory(copied);
    TRY(verify(path, &reading, model->threads));
    if (reading.copy) seal_snapshot(snapshot, model->build);
    return KILN_OK;
}

int load_weights(const char *path, kiln_model *model) {
    File file;
    int64_t length;
    TRY(open_file(path, &file, &length));
    int status = check_stamp_and_length(path, file, length);
    if (!status && !open_snapshot(file, model->build, &model->snapshot))
        status = fail_for_memory(length);
    else if (!status && (status = fill(path, file, model)))
        close_snapshot(&model->snapshot);
    close_file(file);
    model->weights = model->snapshot.start;
    return status;
}
