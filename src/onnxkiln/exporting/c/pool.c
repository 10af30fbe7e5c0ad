/* A model's worker threads. Their loop is emitted code: see compiler/runtime/pool.py. */
#include "engine.h"

struct Pool {
    int64_t process;
    /* The pool that a fork left without threads. Another thread may still be looking at it. */
    Pool *inherited;
    int64_t *words;
};

static int64_t *worker_of(const Pool *pool, int64_t number) {
    return pool->words + LINE + number * WORKER_WORDS;
}

static Pool *start_pool(const kiln_model *model) {
    size_t bytes = (LINE + (model->threads - 1) * WORKER_WORDS) * sizeof(int64_t);
    Pool *pool = calloc(1, sizeof(Pool));
    int64_t *words = allocate(bytes);
    if (!pool || !words) {
        free(pool);
        deallocate(words);
        return NULL;
    }
    pool->process = process_id();
    pool->words = memset(words, 0, bytes);
    words[POOL_SLEEP] = (int64_t)sleep_thread;
    words[POOL_WAKE] = (int64_t)wake_thread;
    words[POOL_YIELD] = (int64_t)yield_thread;
    /* If the system allows fewer threads, runs make do with those. */
    for (; words[POOL_SIZE] < model->threads - 1; words[POOL_SIZE]++) {
        int64_t *worker = worker_of(pool, words[POOL_SIZE]);
        void *scratch = allocate(SCRATCH_BYTES);
        worker[WORKER_POOL] = (int64_t)words;
        worker[WORKER_SCRATCH] = (int64_t)scratch;
        void (*work)(int64_t) = (void (*)(int64_t))model->build->work;
        if (!scratch || !start_thread(work, (int64_t)worker, &worker[WORKER_LOCK])) {
            deallocate(scratch);
            break;
        }
    }
    return pool;
}

void stop_pools(Pool *pool) {
    if (!pool) return;
    bool is_alive = pool->process == process_id();
    __atomic_store_n(&pool->words[POOL_STOP], 1, __ATOMIC_SEQ_CST);
    for (int64_t number = 0; number < pool->words[POOL_SIZE]; number++) {
        int64_t *worker = worker_of(pool, number);
        if (is_alive) wake_thread((Thread *)worker[WORKER_LOCK]);
        finish_thread((Thread *)worker[WORKER_LOCK], is_alive);
        deallocate((void *)worker[WORKER_SCRATCH]);
    }
    stop_pools(pool->inherited);
    deallocate(pool->words);
    free(pool);
}

int current_pool(kiln_model *model, int64_t **words) {
    Pool *pool = model->pool;
    if (!pool || pool->process != process_id()) {
        Pool *fresh = start_pool(model);
        if (!fresh) return fail(KILN_NO_MEMORY, "there is no memory for the threads");
        if (atomic_compare_exchange_strong(&model->pool, &pool, fresh)) {
            fresh->inherited = pool;
            pool = fresh;
        } else {
            stop_pools(fresh); /* Another thread was first. */
        }
    }
    *words = pool->words;
    return KILN_OK;
}
