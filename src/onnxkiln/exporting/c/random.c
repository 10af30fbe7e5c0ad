/* The key of a random operator. With a seed, it is the one that engine/host/random.py gives. */
#include <time.h>

#include "engine.h"

static uint64_t split_mix(uint64_t bits) {
    bits += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}

void draw_random_key(kiln_model *model, int64_t *frame, RandomKey *key) {
    const Header *header = model->build->header;
    const HostCall *call = ITEM(header, header->host_calls, frame[DETAIL]);
    const Operand *result = ITEM(header, call->results, 0);
    uint64_t seed = call->seed;
    if (!call->has_seed) {
        struct timespec now;
        timespec_get(&now, TIME_UTC);
        seed = split_mix(split_mix(now.tv_sec * 1000000000ull + now.tv_nsec) + process_id());
    }
    key->bits = split_mix(split_mix(seed) + model->draws[frame[DETAIL]]++);
    key->tensor.data = &key->bits;
    frame[result->address] = (int64_t)&key->tensor;
}
