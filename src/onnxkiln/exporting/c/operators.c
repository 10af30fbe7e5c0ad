/* The host calls that need no Python. Each gives what its namesake in engine/host gives, exactly. */
#include <math.h>
#include <time.h>

#include "engine.h"

static int64_t size_of(const Frame *frame, const Operand *x, int32_t axis) {
    return frame->registers[x->sizes[axis]];
}

/* The product of the sizes from axis `first` up to `end`. */
static int64_t span(const Frame *frame, const Operand *x, int32_t first, int32_t end) {
    uint64_t count = 1;
    for (int32_t axis = first; axis < end; axis++) count *= size_of(frame, x, axis);
    return count;
}

static bool is_empty(const Frame *frame, const Operand *x) {
    for (int32_t axis = 0; axis < x->rank; axis++)
        if (!size_of(frame, x, axis)) return true;
    return false;
}

static const void *data_of(const Frame *frame, const Operand *x) {
    return (const void *)frame->registers[x->address];
}

static bool is_float(int32_t dtype) {
    return dtype == KILN_FLOAT16 || dtype == KILN_FLOAT32 || dtype == KILN_FLOAT64;
}

static bool is_signed(int32_t dtype) {
    return dtype == KILN_INT8 || dtype == KILN_INT16 || dtype == KILN_INT32 || dtype == KILN_INT64;
}

/* An element's bits, moved to the top of a word, so that all widths can be treated alike. */
static uint64_t top_bits(const void *data, int32_t size, int64_t index) {
    switch (size) {
    case 1: return (uint64_t)((const uint8_t *)data)[index] << 56;
    case 2: return (uint64_t)((const uint16_t *)data)[index] << 48;
    case 4: return (uint64_t)((const uint32_t *)data)[index] << 32;
    default: return ((const uint64_t *)data)[index];
    }
}

static int64_t integer_of(const Frame *frame, const Operand *x) {
    int32_t size = item_size(x->dtype);
    return (int64_t)top_bits(data_of(frame, x), size, 0) >> (64 - 8 * size);
}

/* CumSum and CumProd. The attributes: whether to multiply, exclusive, reverse. */

#define SCAN(T, Wide)                                                                          \
    for (int64_t block = 0; block < blocks; block++) {                                         \
        int64_t first = (block * length + (reverse ? length - 1 : 0)) * inner;                 \
        const T *from = (const T *)data_of(frame, x) + first;                                  \
        T *to = (T *)result + first;                                                           \
        for (int64_t n = 0; n < length; n++, from += step, to += step)                         \
            for (int64_t i = 0; i < inner; i++) {                                              \
                Wide next = n < exclusive ? multiply : from[i - exclusive * step];             \
                to[i] = n <= exclusive ? next : multiply ? to[i - step] * next : to[i - step] + next; \
            }                                                                                  \
    }

int accumulate(Frame *frame, const HostCall *call) {
    const Operand *x = &call->inputs[0];
    int64_t multiply = call->attributes[0], exclusive = call->attributes[1];
    int64_t reverse = call->attributes[2], axis = integer_of(frame, &call->inputs[1]);
    if (axis < -x->rank || axis >= x->rank)
        return fail(KILN_BAD_INPUT, "axis %lld is out of range for rank %d", (long long)axis, x->rank);
    void *result;
    TRY(allocate_result(frame, &call->results[0], &result));
    if (is_empty(frame, x)) return KILN_OK;
    axis += axis < 0 ? x->rank : 0;
    int64_t blocks = span(frame, x, 0, axis), length = size_of(frame, x, axis);
    int64_t inner = span(frame, x, axis + 1, x->rank), step = reverse ? -inner : inner;
    int32_t size = item_size(x->dtype);
    if (x->dtype == KILN_FLOAT32) SCAN(float, float)
    else if (x->dtype == KILN_FLOAT64) SCAN(double, double)
    else if (size == 4) SCAN(uint32_t, uint32_t)
    else SCAN(uint64_t, uint64_t)
    return KILN_OK;
}

int non_zero(Frame *frame, const HostCall *call) {
    const Operand *x = &call->inputs[0];
    const void *data = data_of(frame, x);
    int32_t size = item_size(x->dtype), sign = is_float(x->dtype);
    int64_t elements = span(frame, x, 0, x->rank), count = 0, *places;
    for (int64_t index = 0; index < elements; index++) count += top_bits(data, size, index) << sign != 0;
    frame->registers[call->results[0].sizes[1]] = count;
    TRY(allocate_result(frame, &call->results[0], (void **)&places));
    for (int64_t index = 0; index < elements; index++) {
        if (!(top_bits(data, size, index) << sign)) continue;
        int64_t rest = index;
        for (int32_t axis = x->rank - 1; axis > 0; rest /= size_of(frame, x, axis--))
            places[axis * count] = rest % size_of(frame, x, axis);
        *places++ = rest;
    }
    return KILN_OK;
}

/* The attribute: axis. */
int compress(Frame *frame, const HostCall *call) {
    const Operand *x = &call->inputs[0];
    const char *data = data_of(frame, x), *condition = data_of(frame, &call->inputs[1]);
    int64_t axis = call->attributes[0], length = size_of(frame, x, axis), count = 0;
    int64_t tested = size_of(frame, &call->inputs[1], 0);
    tested = tested < length ? tested : length;
    for (int64_t n = 0; n < tested; n++) count += condition[n] != 0;
    frame->registers[call->results[0].sizes[axis]] = count;
    char *to;
    TRY(allocate_result(frame, &call->results[0], (void **)&to));
    if (is_empty(frame, x)) return KILN_OK;
    int64_t bytes = span(frame, x, axis + 1, x->rank) * item_size(x->dtype);
    for (int64_t block = 0, blocks = span(frame, x, 0, axis); block < blocks; block++)
        for (int64_t n = 0; n < tested; n++)
            if (condition[n]) to = (char *)memcpy(to, data + (block * length + n) * bytes, bytes) + bytes;
    return KILN_OK;
}

/* Ranking, for TopK and NonMaxSuppression. */

typedef struct {
    uint64_t key;
    int64_t index;
} Ranked;

/* A key that sorts as the element does, or the other way round. NaN is above every number. */
static uint64_t sort_key(const void *data, int32_t dtype, int64_t index, bool descending) {
    const uint64_t sign = 1ull << 63;
    uint64_t bits = top_bits(data, item_size(dtype), index);
    if (is_float(dtype)) {
        int exponent_bits = dtype == KILN_FLOAT16 ? 5 : dtype == KILN_FLOAT32 ? 8 : 11;
        if (bits << 1 > UINT64_MAX << (64 - exponent_bits)) return descending ? 0 : UINT64_MAX;
        bits = bits & sign ? -bits : bits + sign; /* Both zeros get the same key. */
    } else if (is_signed(dtype)) {
        bits ^= sign;
    }
    return descending ? ~bits : bits;
}

static bool comes_after(Ranked a, Ranked b) {
    return a.key > b.key || (a.key == b.key && a.index > b.index);
}

/* Put `item` into the hole at `at`, in a heap whose root comes last in the order. */
static void sift_down(Ranked *heap, int64_t count, int64_t at, Ranked item) {
    for (int64_t child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && comes_after(heap[child + 1], heap[child]);
        if (!comes_after(heap[child], item)) break;
        heap[at] = heap[child];
    }
    heap[at] = item;
}

/* Leave the first `wanted` in the order at the front, sorted. The others are overwritten. */
static void partial_sort(Ranked *items, int64_t count, int64_t wanted) {
    for (int64_t at = wanted / 2 - 1; at >= 0; at--) sift_down(items, wanted, at, items[at]);
    for (int64_t at = wanted; wanted && at < count; at++)
        if (comes_after(items[0], items[at])) sift_down(items, wanted, 0, items[at]);
    for (int64_t at = wanted - 1; at > 0; at--) {
        Ranked last = items[0];
        sift_down(items, at, 0, items[at]);
        items[at] = last;
    }
}

/* The attributes: axis, largest. */
int top_k(Frame *frame, const HostCall *call) {
    const Operand *x = &call->inputs[0];
    char *values;
    int64_t *indices, axis = call->attributes[0];
    TRY(allocate_result(frame, &call->results[0], (void **)&values));
    TRY(allocate_result(frame, &call->results[1], (void **)&indices));
    if (is_empty(frame, &call->results[0])) return KILN_OK;
    int64_t length = size_of(frame, x, axis), wanted = size_of(frame, &call->results[0], axis);
    int64_t inner = span(frame, x, axis + 1, x->rank), rows = span(frame, x, 0, axis) * inner;
    int64_t size = item_size(x->dtype);
    Ranked *items = malloc(length * sizeof(Ranked));
    if (!items) return fail_for_memory(length * sizeof(Ranked));
    for (int64_t row = 0; row < rows; row++) {
        const char *from = (const char *)data_of(frame, x) + (row / inner * length * inner + row % inner) * size;
        for (int64_t n = 0; n < length; n++)
            items[n] = (Ranked){sort_key(from, x->dtype, n * inner, call->attributes[1]), n};
        partial_sort(items, length, wanted);
        for (int64_t n = 0, to = row / inner * wanted * inner + row % inner; n < wanted; n++, to += inner) {
            indices[to] = items[n].index;
            memcpy(values + to * size, from + items[n].index * inner * size, size);
        }
    }
    free(items);
    return KILN_OK;
}

/* NonMaxSuppression, of float32 boxes. The attribute: whether a box is a centre and a size. */

typedef struct {
    float low[2], high[2];
} Box;

static Box box_at(const float *numbers, bool is_centred) {
    Box box;
    for (int axis = 0; axis < 2; axis++) {
        float a = numbers[axis], b = numbers[2 + axis];
        box.low[axis] = is_centred ? a - b / 2 : a < b ? a : b;
        box.high[axis] = is_centred ? a + b / 2 : a < b ? b : a;
    }
    return box;
}

static float area(Box box) { return (box.high[0] - box.low[0]) * (box.high[1] - box.low[1]); }

/* Intersection over union. */
static float overlap(Box a, Box b) {
    float shared = 1;
    for (int axis = 0; axis < 2; axis++) {
        float low = a.low[axis] > b.low[axis] ? a.low[axis] : b.low[axis];
        float high = a.high[axis] < b.high[axis] ? a.high[axis] : b.high[axis];
        shared *= high > low ? high - low : 0;
    }
    return shared / (area(a) + area(b) - shared);
}

int suppress(Frame *frame, const HostCall *call) {
    const Operand *in = call->inputs, *scores = &in[1];
    int64_t limit = in[2].dtype ? integer_of(frame, &in[2]) : 0, length = size_of(frame, scores, 2);
    float most_overlap = in[3].dtype ? *(const float *)data_of(frame, &in[3]) : 0;
    if (!(0 <= most_overlap && most_overlap <= 1))
        return fail(KILN_BAD_INPUT, "the overlap threshold is %g, and must be between 0 and 1", most_overlap);
    limit = limit < 0 ? 0 : limit < length ? limit : length;
    int64_t rows = limit ? span(frame, scores, 0, 2) : 0, classes = size_of(frame, scores, 1);
    int64_t *count = &frame->registers[call->results[0].sizes[0]], (*selected)[3];
    *count = rows * limit; /* At most. */
    TRY(allocate_result(frame, &call->results[0], (void **)&selected));
    *count = 0;
    if (!rows) return KILN_OK;
    Ranked *items = malloc(length * (sizeof(Ranked) + sizeof(Box)));
    if (!items) return fail_for_memory(length * (sizeof(Ranked) + sizeof(Box)));
    Box *kept = (Box *)(items + length);
    for (int64_t row = 0; row < rows; row++) {
        const float *score = (const float *)data_of(frame, scores) + row * length;
        const float *boxes = (const float *)data_of(frame, &in[0]) + row / classes * length * 4;
        int64_t candidates = 0, found = 0;
        for (int64_t n = 0; n < length; n++)
            if (!in[4].dtype || score[n] > *(const float *)data_of(frame, &in[4]))
                items[candidates++] = (Ranked){
                    isnan(score[n]) ? UINT64_MAX : sort_key(score, KILN_FLOAT32, n, true), n};
        partial_sort(items, candidates, candidates);
        for (int64_t n = 0; n < candidates && found < limit; n++) {
            Box box = box_at(boxes + 4 * items[n].index, call->attributes[0]);
            int64_t rival = 0;
            while (rival < found && !(overlap(kept[rival], box) > most_overlap)) rival++;
            if (rival < found) continue;
            kept[found++] = box;
            memcpy(selected[(*count)++], (int64_t[]){row / classes, row % classes, items[n].index}, sizeof *selected);
        }
    }
    free(items);
    return KILN_OK;
}

/* The key of a random operator. The attributes: whether it has a seed, and the seed's bits. */

static uint64_t split_mix(uint64_t bits) {
    bits += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}

int random_key(Frame *frame, const HostCall *call) {
    uint64_t *key, seed = call->attributes[1];
    TRY(allocate_result(frame, &call->results[0], (void **)&key));
    if (!call->attributes[0]) {
        struct timespec now;
        timespec_get(&now, TIME_UTC);
        seed = split_mix(now.tv_sec * 1000000000ull + now.tv_nsec) ^ (uintptr_t)key;
    }
    *key = split_mix(split_mix(seed) + frame->model->draws[call - frame->model->build->calls]++);
    return KILN_OK;
}
