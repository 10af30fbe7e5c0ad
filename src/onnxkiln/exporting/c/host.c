/* Lends the runtime in a model's code this process's memory and threads: see engine/abi.py. */
#include "engine.h"

const void *runtime_function(const Build *build, const char *name) {
    const Header *header = build->header;
    const Linked *runtime = AT(header, header->runtime);
    const struct { Reference name; int64_t offset; } *symbol = AT(header, runtime->exports);
    while (strcmp(AT(header, symbol->name), name)) symbol++;
    return build->runtime + symbol->offset;
}

int open_runtime(kiln_model *model) {
    const Build *build = model->build;
#define FIND(name) model->runtime.name = runtime_function(build, #name)
    FIND(open_model), FIND(close_model), FIND(start), FIND(walk);
    FIND(take_output), FIND(finish), FIND(stop_workers);
    FIND(open_stream), FIND(close_stream), FIND(begin_step), FIND(commit_step);
    FIND(stream_length), FIND(rewind_stream), FIND(copy_stream);
    FIND(start_rows), FIND(walk_rows), FIND(take_joined), FIND(finish_rows), FIND(zero_hidden);
    int64_t *host = model->host;
    host[HOST_ALLOCATE] = (int64_t)malloc;
    host[HOST_FREE] = (int64_t)free;
    host[HOST_ADVISE] = memory_adviser();
    host[HOST_START_THREAD] = (int64_t)start_thread;
    host[HOST_JOIN_THREAD] = (int64_t)join_thread;
    host[HOST_NEW_LOCK] = (int64_t)new_lock;
    host[HOST_FREE_LOCK] = (int64_t)free;
    host[HOST_SLEEP] = (int64_t)take_lock;
    host[HOST_WAKE] = (int64_t)release_lock;
    host[HOST_YIELD] = (int64_t)yield_thread;
    model->process = process_id();
    model->opened = model->runtime.open_model(host, build->header, model->weights, build->kernels);
    return model->opened ? KILN_OK : fail_for_memory(ALIGNMENT);
}

/* One thread drops the workers, with the process's number negated meanwhile. The others wait. */
void notice_fork(kiln_model *model) {
    for (int64_t self = process_id(), seen; (seen = model->process) != self; yield_thread())
        if (seen != -self && atomic_compare_exchange_strong(&model->process, &seen, -self)) {
            model->runtime.stop_workers(model->host, false);
            model->process = self;
        }
}

void close_runtime(kiln_model *model) {
    notice_fork(model);
    model->runtime.stop_workers(model->host, true);
    model->runtime.close_model(model->opened);
}
