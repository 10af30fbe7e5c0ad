/* The key of a random operator. With a seed, it is the one that engine/host/random.py gives. */
#include <time.h>

#include "engine.h"

static uint64_t split_mix(uint64_t bits) {
    bits += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}

int random_key(Frame *frame, const HostCall *call) {
    uint64_t *key, seed = call->seed;
    TRY(allocate_result(frame, call->results->array, sizeof *key, (void **)&key));
    if (!call->has_seed) {
        struct timespec now;
        timespec_get(&now, TIME_UTC);
        seed = split_mix(split_mix(now.tv_sec * 1000000000ull + now.tv_nsec) + process_id());
    }
    *key = split_mix(split_mix(seed) + frame->model->draws[call - frame->model->build->calls]++);
    return KILN_OK;
}
