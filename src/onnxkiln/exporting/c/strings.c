/* Inside a run, a string is its number: in the model's table, or else among those the run adds. */
#include "engine.h"

/* Room for this many strings starts at `memory`, which is zeroed. Gives the end of that room. */
static char *place_table(StringTable *table, int64_t most, char *memory) {
    for (table->slot_count = 2; table->slot_count < 2 * most;) table->slot_count *= 2;
    table->texts = (const char **)memory;
    table->slots = (int64_t *)(table->texts + most);
    return (char *)(table->slots + table->slot_count);
}

static int64_t table_bytes(int64_t most) { return (5 * most + 2) * sizeof(int64_t); }

/* The slot with the number of the text plus 1, or the empty one where that belongs. */
static int64_t *slot_of(const StringTable *table, const char *text) {
    uint64_t hash = 0xCBF29CE484222325; /* FNV-1a */
    for (const char *next = text; *next; next++) hash = (hash ^ (uint8_t)*next) * 0x100000001B3;
    for (hash ^= hash >> 32;; hash++) {
        int64_t *slot = &table->slots[hash & (table->slot_count - 1)];
        if (!*slot || !strcmp(table->texts[*slot - 1], text)) return slot;
    }
}

static Reference model_strings(const Header *header) {
    if (!header->objects.count) return (Reference){0};
    return ((const ObjectTypes *)AT(header, header->objects))->strings;
}

int index_strings(kiln_model *model) {
    bool takes_strings = false;
    for (int32_t number = 0; number < exported.input_count; number++)
        takes_strings |= exported.inputs[number].dtype == KILN_STRING;
    if (!takes_strings) return KILN_OK;
    const Header *header = model->build->header;
    Reference strings = model_strings(header);
    StringTable *table = &model->strings;
    char *memory = calloc(1, table_bytes(strings.count));
    if (!memory) return fail_for_memory(table_bytes(strings.count));
    place_table(table, strings.count, memory);
    for (; table->count < strings.count; table->count++) {
        table->texts[table->count] = ITEM(header, strings, table->count);
        *slot_of(table, table->texts[table->count]) = table->count + 1;
    }
    return KILN_OK;
}

/* How many strings an input has. That is 0 for another type, and for one that is not given. */
static int64_t count_of(const Run *run, int32_t number) {
    const kiln_spec *spec = &exported.inputs[number];
    if (spec->dtype != KILN_STRING || !run->inputs[number].data) return 0;
    return tensor_bytes(KILN_UINT8, run->inputs[number].shape, spec->rank);
}

int encode_strings(Run *run) {
    int64_t count = 0, text_bytes = 0;
    for (int32_t number = 0; number < exported.input_count; number++) {
        const char *const *texts = run->inputs[number].data;
        for (int64_t place = count_of(run, number); place--; count++) {
            if (!texts[place])
                return fail(KILN_BAD_ARGUMENT, "string %lld of input \"%s\" is a null pointer",
                            (long long)place, exported.inputs[number].name);
            text_bytes += strlen(texts[place]) + 1;
        }
    }
    if (!count) return KILN_OK;
    int64_t bytes = table_bytes(count) + count * sizeof(int64_t) + text_bytes;
    char *memory = calloc(1, bytes);
    if (!memory) return fail_for_memory(bytes);
    const StringTable *known = &run->model->strings;
    StringTable *added = &run->added;
    int64_t *code = (int64_t *)place_table(added, count, memory);
    char *copy = (char *)(code + count); /* An output may repeat a text, and outlive the inputs. */
    for (int32_t number = 0; number < exported.input_count; number++) {
        const char *const *texts = run->inputs[number].data;
        int64_t length = count_of(run, number);
        if (length) run->inputs[number].data = code;
        for (int64_t place = 0; place < length; place++, code++) {
            if ((*code = *slot_of(known, texts[place]) - 1) >= 0) continue;
            int64_t *slot = slot_of(added, texts[place]);
            if (!*slot) {
                added->texts[added->count] = strcpy(copy, texts[place]);
                copy += strlen(copy) + 1;
                *slot = ++added->count;
            }
            *code = known->count + *slot - 1;
        }
    }
    return KILN_OK;
}

void decode_strings(const Run *run, kiln_tensor *output) {
    const Header *header = run->model->build->header;
    Reference strings = model_strings(header);
    int64_t count = tensor_bytes(KILN_UINT8, output->shape, output->rank);
    for (char *place = output->data; count--; place += sizeof(char *)) {
        uint64_t number;
        memcpy(&number, place, sizeof number);
        uint64_t among_added = number - strings.count;
        const char *text = number < strings.count                    ? ITEM(header, strings, number)
                           : among_added < (uint64_t)run->added.count ? run->added.texts[among_added]
                                                                     : "";
        memcpy(place, &text, sizeof text);
    }
}
