/* Tests the streams of the decoder in tests/support/decoders.py: stream_test WEIGHTS */
#include "checks.h"
#include "decoder.h"

enum { MOST = 64 };

/* Feed the tokens from `first` up to `end`, and give the first logit of the last one. */
static int feed(kiln_stream *stream, int first, int end, int32_t cancel, float *logit) {
    int64_t numbers[MOST], ones[MOST], shape[] = {1, end - first}, whole[] = {1, end};
    for (int n = 0; n < MOST; n++) numbers[n] = n, ones[n] = 1;
    kiln_tensor inputs[] = {{"input_ids", KILN_INT64, 2, shape, numbers + first},
                            {"position_ids", KILN_INT64, 2, shape, numbers + first},
                            {"attention_mask", KILN_INT64, 2, whole, ones}};
    kiln_result *result;
    int status = kiln_stream_run(stream, inputs, 3, &cancel, &result);
    int32_t count;
    if (status == KILN_OK) {
        const kiln_tensor *logits = kiln_outputs(result, &count);
        CHECK(count == 1 && logits->shape[1] == end - first);
        *logit = ((float *)logits->data)[(end - first - 1) * logits->shape[2]];
    }
    kiln_release(result);
    return status;
}

int main(int argc, char **argv) {
    kiln_model *model;
    kiln_stream *stream, *copy;
    kiln_result *result;
    float expected, logit;
    CHECK(argc == 2 && !kiln_open(argv[1], 2, &model) && !kiln_stream_open(model, &stream));
    const kiln_spec *inputs = kiln_input_specs(model, NULL);
    CHECK(!inputs[0].is_state && inputs[3].is_state && kiln_output_specs(model, NULL)[1].is_state);
    kiln_close(model); /* The stream keeps it open. */

    FAILS(kiln_stream_run(stream, NULL, 0, NULL, &result), KILN_BAD_INPUT, "is missing");
    FAILS(feed(stream, 0, 3, 1, &logit), KILN_CANCELLED, "cancelled");
    CHECK(kiln_stream_length(stream) == 0 && !feed(stream, 0, 3, 0, &logit));
    FAILS(feed(stream, 3, 9, 1, &logit), KILN_CANCELLED, "cancelled");
    CHECK(!kiln_stream_fork(stream, &copy) && !feed(copy, 3, 40, 0, &expected));
    CHECK(kiln_stream_length(stream) == 3 && kiln_stream_length(copy) == 40);
    FAILS(kiln_stream_rewind(copy, 41), KILN_BAD_INPUT, "holds 40");
    CHECK(strstr(kiln_stream_error(copy), "holds 40") && strstr(kiln_stream_error(stream), "cancel"));
    FAILS(kiln_stream_rewind(copy, -1), KILN_BAD_INPUT, "cannot rewind");
    CHECK(!kiln_stream_rewind(copy, 37) && !feed(copy, 3, 40, 0, &logit) && logit == expected);
    kiln_stream_close(copy);

#if defined(__linux__) && defined(__x86_64__)
    for (int allowed = 0, status = KILN_NO_MEMORY; status != KILN_OK; allowed++) {
        allocations_left = allowed;
        status = kiln_stream_fork(stream, &copy);
        if (status == KILN_OK) status = feed(copy, 3, 40, 0, &logit);
        allocations_left = -1;
        CHECK(status == KILN_OK || status == KILN_NO_MEMORY);
        if (copy) CHECK((!status || !feed(copy, 3, 40, 0, &logit)) && logit == expected);
        kiln_stream_close(copy);
    }
#endif

    FAILS(kiln_stream_open(NULL, &copy), KILN_BAD_ARGUMENT, "null pointer");
    FAILS(kiln_stream_fork(stream, NULL), KILN_BAD_ARGUMENT, "null pointer");
    FAILS(kiln_stream_run(NULL, NULL, 0, NULL, &result), KILN_BAD_ARGUMENT, "null pointer");
    CHECK(kiln_stream_length(NULL) == -1);
    kiln_stream_close(NULL);
    kiln_stream_close(stream);
    return 0;
}
