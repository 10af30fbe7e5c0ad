/* Tests the C interface on the model of tests/support/exports.py: interface_test WEIGHTS SPARE_FILE
 *
 * It prints the name of the build that ran.
 */
#include <math.h>

#include "checks.h"
#include "tiny.h"

#ifdef _WIN32
#include <windows.h>
typedef HANDLE thread;
#define THREAD(name) static DWORD WINAPI name(void *argument)
#define start(handle, function, argument) (handle = CreateThread(NULL, 0, function, argument, 0, NULL))
#define join(handle) WaitForSingleObject(handle, INFINITE)
#define nap() Sleep(20)
#else
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>
typedef pthread_t thread;
#define THREAD(name) static void *name(void *argument)
#define start(handle, function, argument) pthread_create(&handle, NULL, function, argument)
#define join(handle) pthread_join(handle, NULL)
#define nap() usleep(20000)
#endif

enum { ROWS = 200, IDS = 0, X, LENGTH, TURNS, BIAS };

typedef struct {
    int64_t ids[ROWS], length, turns, ids_shape[1], x_shape[2];
    float x[ROWS][4];
    kiln_tensor inputs[5];
} Request;

static const char *weights;

static void fill(Request *r, int64_t rows) {
    *r = (Request){.length = 5, .turns = 4, .ids_shape = {rows}, .x_shape = {rows, 4}};
    for (int row = 0; row < rows; row++) r->ids[row] = row % 10, r->x[row][0] = row % 3;
    r->inputs[IDS] = (kiln_tensor){"ids", KILN_INT64, 1, r->ids_shape, r->ids};
    r->inputs[X] = (kiln_tensor){"x", KILN_FLOAT32, 2, r->x_shape, r->x};
    r->inputs[LENGTH] = (kiln_tensor){"length", KILN_INT64, 0, NULL, &r->length};
    r->inputs[TURNS] = (kiln_tensor){"turns", KILN_INT64, 0, NULL, &r->turns};
}

static void check_answer(const kiln_result *result, int64_t rows) {
    int32_t count;
    const kiln_tensor *out = kiln_outputs(result, &count);
    CHECK(count == 5 && !strcmp(out[0].name, "y") && out[0].dtype == KILN_FLOAT32);
    CHECK(out[0].rank == 2 && out[0].shape[0] == rows && out[0].shape[1] == 256);
    for (int n = 0; n < rows * 256; n++)
        CHECK(((float *)out[0].data)[n] == 64 * (n / 256 % 10) * (n / 256 % 3) + n % 256);
    CHECK(out[1].shape[0] == 5 && ((float *)out[1].data)[4] == 4);
    CHECK(out[2].rank == 0 && *(float *)out[2].data == 2);
    CHECK(out[3].shape[1] == rows - (rows + 9) / 10 && (rows < 2 || *(int64_t *)out[3].data == 1));
    CHECK(rows < 2 || fabs(((float *)out[4].data)[4] - 0.8813736) < 1e-6);
}

static int try_run(kiln_model *model, int64_t rows) {
    Request r;
    kiln_result *result;
    fill(&r, rows);
    int status = kiln_run(model, r.inputs, 4, &result);
    if (status == KILN_OK) check_answer(result, rows);
    kiln_release(result);
    return status;
}

static void test_descriptions(kiln_model *model) {
    int32_t count;
    const kiln_spec *in = kiln_input_specs(model, &count);
    CHECK(kiln_abi_version() == KILN_ABI_VERSION && tiny_kiln_abi_version() == 1);
    CHECK(count == 5 && !strcmp(in[X].name, "x") && in[X].dtype == KILN_FLOAT32 && in[X].rank == 2);
    CHECK(in[X].shape[0] == -1 && !strcmp(in[X].axis_names[0], "N"));
    CHECK(in[X].shape[1] == 4 && !*in[X].axis_names[1] && !in[X].optional && in[BIAS].optional);
    CHECK(!strcmp(kiln_output_specs(model, &count)[2].name, "total") && count == 5);
}

static void test_an_optional_input_can_be_given(kiln_model *model) {
    Request r;
    kiln_result *result;
    float bias[256] = {7};
    fill(&r, 1);
    r.inputs[BIAS] = r.inputs[IDS];
    r.inputs[IDS] = (kiln_tensor){"bias", KILN_FLOAT32, 1, (int64_t[]){256}, bias};
    CHECK(kiln_run(model, r.inputs, 5, &result) == KILN_OK);
    CHECK(*(float *)kiln_outputs(result, NULL)->data == 7);
    kiln_release(result);
}

static void test_bad_inputs(kiln_model *model) {
    Request r;
    kiln_result *result;
#define REFUSES(change, status, words)                            \
    fill(&r, 3), change;                                          \
    FAILS(kiln_run(model, r.inputs, 4, &result), status, words);  \
    CHECK(!result && try_run(model, 3) == KILN_OK)
    REFUSES(r.inputs[X].name = "z", KILN_BAD_INPUT, "no input \"z\". It has \"ids\", \"x\"");
    REFUSES(r.inputs[X] = r.inputs[IDS], KILN_BAD_INPUT, "\"ids\" is given twice");
    REFUSES(r.inputs[X].dtype = KILN_FLOAT64, KILN_BAD_INPUT, "\"x\" is float64");
    REFUSES(r.inputs[X].dtype = -5, KILN_BAD_INPUT, "unknown type");
    REFUSES(r.inputs[X].rank = 1, KILN_BAD_INPUT, "rank 1, but the model takes rank 2");
    REFUSES(r.x_shape[1] = 3, KILN_BAD_INPUT, "(3, 3), but the model takes size 4 on axis 1");
    REFUSES(r.x_shape[0] = 2, KILN_BAD_INPUT, "\"x\" has size 2 on axis 0, not 3");
    REFUSES(r.x_shape[0] = -1, KILN_BAD_INPUT, "must be from 0");
    REFUSES(r.ids_shape[0] = 1ll << 40, KILN_BAD_INPUT, "must be from 0");
    REFUSES(r.ids[1] = 10, KILN_BAD_INPUT, "is 10, outside an axis of size 10");
    REFUSES(r.length = 1ll << 45, KILN_NO_MEMORY, "memory");
    REFUSES(r.inputs[X].name = NULL, KILN_BAD_ARGUMENT, "null pointer");
    REFUSES(r.inputs[X].shape = NULL, KILN_BAD_ARGUMENT, "null pointer");
    REFUSES(r.inputs[X].data = NULL, KILN_BAD_ARGUMENT, "null pointer");
    FAILS(kiln_run(model, r.inputs, 1, &result), KILN_BAD_INPUT, "\"x\" is missing");
    FAILS(kiln_run(model, r.inputs, -1, &result), KILN_BAD_ARGUMENT, "-1");
    FAILS(kiln_run(model, NULL, 4, &result), KILN_BAD_ARGUMENT, "null pointer");
    FAILS(kiln_run(model, r.inputs, 4, NULL), KILN_BAD_ARGUMENT, "null pointer");
    FAILS(kiln_run(NULL, r.inputs, 4, &result), KILN_BAD_ARGUMENT, "null pointer");
    int32_t count = 1;
    CHECK(!kiln_outputs(NULL, &count) && !count && !kiln_input_specs(NULL, NULL) && !kiln_cpu(NULL));
    kiln_release(NULL);
    kiln_close(NULL);
}

static void test_bad_weights(const char *spare) {
    static char bytes[1 << 20];
    FILE *file = fopen(weights, "rb");
    size_t length = fread(bytes, 1, sizeof bytes, file);
    fclose(file);
    kiln_model *model;
#define REFUSES_FILE(size, words)                                       \
    file = fopen(spare, "wb"), fwrite(bytes, 1, size, file), fclose(file); \
    FAILS(kiln_open(spare, 1, &model), KILN_BAD_WEIGHTS, words);        \
    CHECK(!model)
    REFUSES_FILE(0, "cut short");
    REFUSES_FILE(10, "cut short");
    REFUSES_FILE(length - 1, "cut short");
    REFUSES_FILE(length + 1, "too long");
    for (size_t at = 64; at < length; at += length / 13) {
        bytes[at] ^= 1 << at % 8;
        REFUSES_FILE(length, "damaged");
        bytes[at] ^= 1 << at % 8;
    }
    memset(bytes + length / 2, 0, length - length / 2);
    REFUSES_FILE(length, "damaged");
    bytes[20] ^= 1;
    REFUSES_FILE(length, "same export");
    remove(spare);
    FAILS(kiln_open(spare, 1, &model), KILN_BAD_WEIGHTS, "No such file");
    FAILS(kiln_open(".", 1, &model), KILN_BAD_WEIGHTS, "cannot read");
    FAILS(kiln_open(NULL, 1, &model), KILN_BAD_ARGUMENT, "null pointer");
    FAILS(kiln_open(weights, 1, NULL), KILN_BAD_ARGUMENT, "null pointer");
    FAILS(kiln_open(weights, -2, &model), KILN_BAD_ARGUMENT, "threads");
}

THREAD(run_often) {
    CHECK(!*kiln_error()); /* Other threads' errors are their own. */
    for (int turn = 0; turn < 8; turn++) CHECK(try_run(argument, ROWS - 25 * turn) == KILN_OK);
    FAILS(kiln_run(argument, NULL, 0, NULL), KILN_BAD_ARGUMENT, "null pointer");
    return 0;
}

THREAD(cancel_soon) {
    nap();
    atomic_store((_Atomic int32_t *)argument, 1);
    return 0;
}

static void test_cancelling(kiln_model *model) {
    Request r;
    kiln_result *result;
    thread other;
    int32_t cancel = 0;
    fill(&r, 3);
    r.turns = 1ll << 50;
    start(other, cancel_soon, &cancel);
    FAILS(kiln_run_cancellable(model, r.inputs, 4, &cancel, &result), KILN_CANCELLED, "cancelled");
    char message[12];
    kiln_model *unopened;
    CHECK(kiln_run_with_message(model, r.inputs, 4, &cancel, &result, message, sizeof message) ==
          KILN_CANCELLED);
    CHECK(!strcmp(message, "the run was"));
    CHECK(kiln_open_with_message(NULL, 0, &unopened, message, 9) && !strcmp(message, "the path"));
    join(other);
    CHECK(try_run(model, 3) == KILN_OK);
}

static void test_threads(kiln_model *model) {
    thread threads[4];
    for (int n = 0; n < 4; n++) start(threads[n], run_often, model);
    for (int n = 0; n < 4; n++) join(threads[n]);
}

static void test_a_result_outlives_its_model(kiln_model *model) {
    Request r;
    kiln_result *result;
    fill(&r, ROWS);
    CHECK(tiny_kiln_run(model, r.inputs, 4, &result) == KILN_OK);
    tiny_kiln_close(model);
    check_answer(result, ROWS);
    tiny_kiln_release(result);
}

#if defined(__linux__) && defined(__x86_64__)
static void test_fork(kiln_model *model) {
    for (int runs = 0; runs < 2; runs++) {
        int status;
        fflush(stdout);
        if (!fork()) {
            if (runs) CHECK(try_run(model, ROWS) == KILN_OK);
            kiln_close(model);
            exit(0);
        }
        CHECK(wait(&status) > 0 && status == 0 && try_run(model, ROWS) == KILN_OK);
    }
}

/* The child has none of the other threads, and whatever they held stays held. */
static void test_fork_during_runs(kiln_model *model) {
    thread threads[2];
    for (int n = 0; n < 2; n++) start(threads[n], run_often, model);
    for (int turn = 0; turn < 6; turn++) {
        int status;
        if (!fork()) {
            int has_failed = try_run(model, ROWS) != KILN_OK;
            kiln_close(model);
            /* A leak checker does not follow, and would count the other threads' memory. */
            execlp(has_failed ? "false" : "true", "child", NULL);
            _exit(1);
        }
        CHECK(wait(&status) > 0 && status == 0);
    }
    for (int n = 0; n < 2; n++) join(threads[n]);
}

static void test_no_memory(void) {
    int status = KILN_NO_MEMORY, allowed;
    for (allowed = 0; status != KILN_OK; allowed++) {
        kiln_model *model;
        allocations_left = allowed;
        status = kiln_open(weights, 2, &model);
        if (status == KILN_OK) status = try_run(model, 3);
        allocations_left = -1;
        CHECK(status == KILN_OK || (status == KILN_NO_MEMORY && strstr(kiln_error(), "memory")));
        CHECK(!model || try_run(model, 3) == KILN_OK);
        kiln_close(model);
    }
    CHECK(allowed > 10);
}
#endif

int main(int argc, char **argv) {
    kiln_model *model;
    weights = argv[1];
    int status = kiln_open(weights, 3, &model);
    if (status == KILN_UNSUPPORTED_CPU) return printf("%s\n", kiln_error()), 0;
    CHECK(argc == 3 && status == KILN_OK);
    printf("%s\n", kiln_cpu(model));
    for (int rows = 0; rows <= ROWS; rows += rows + 1) CHECK(try_run(model, rows) == KILN_OK);
    test_descriptions(model);
    test_an_optional_input_can_be_given(model);
    test_bad_inputs(model);
    test_bad_weights(argv[2]);
    test_cancelling(model);
    test_threads(model);
#if defined(__linux__) && defined(__x86_64__)
    test_fork(model);
    test_fork_during_runs(model);
    test_no_memory();
#endif
    test_a_result_outlives_its_model(model);
    return 0;
}
