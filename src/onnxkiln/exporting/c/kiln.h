/* The C interface of a model that onnxkiln exported.
 *
 * A function that returns int gives KILN_OK or an error code, and kiln_error() then says what went
 * wrong. Every function is safe from many threads and after a fork. Strings are UTF-8.
 */
#ifndef KILN_H_1
#define KILN_H_1

#include <stddef.h>
#include <stdint.h>

#ifndef KILN_API
#define KILN_API
#endif

/* Later releases may add functions and error codes. Any other change gets a new version. */
#define KILN_ABI_VERSION 1

enum kiln_status {
    KILN_OK = 0,
    KILN_BAD_ARGUMENT = 1,    /* A null pointer, a negative count, or another library's handle. */
    KILN_BAD_INPUT = 2,       /* A wrong name, type or shape, or an index out of range. */
    KILN_BAD_WEIGHTS = 3,     /* The file is missing, damaged or from another export. */
    KILN_UNSUPPORTED_CPU = 4, /* This CPU runs none of the library's builds. */
    KILN_NO_MEMORY = 5,
    KILN_CANCELLED = 6
};

/* The numbers of ONNX's TensorProto.DataType. A bool is one byte, 0 or 1. Only outputs hold
 * strings: each is a `const char *` that lasts as long as the library is loaded. */
enum kiln_dtype {
    KILN_FLOAT32 = 1, KILN_UINT8 = 2, KILN_INT8 = 3, KILN_UINT16 = 4, KILN_INT16 = 5,
    KILN_INT32 = 6, KILN_INT64 = 7, KILN_STRING = 8, KILN_BOOL = 9, KILN_FLOAT16 = 10,
    KILN_FLOAT64 = 11, KILN_UINT32 = 12, KILN_UINT64 = 13, KILN_BFLOAT16 = 16
};

/* The elements are contiguous and in row-major order. */
typedef struct {
    const char *name;
    int32_t dtype;
    int32_t rank;
    const int64_t *shape;
    void *data;
} kiln_tensor;

/* What the model takes or gives. It lasts as long as the library is loaded. */
typedef struct {
    const char *name;
    int32_t dtype;
    int32_t rank;
    const int64_t *shape;          /* -1 for a free size. */
    const char *const *axis_names; /* The name of each free size that has one, and else "". */
    int32_t optional;              /* Whether the model holds a default for this input. */
    int32_t is_state;              /* Whether a stream keeps it, and its steps leave it out. */
    /* An output that is a list of maps in the model, such as a classifier's probabilities, is a
     * matrix here, and this holds the key of each column. For any other it is null. */
    const kiln_tensor *keys;
} kiln_spec;

typedef struct kiln_model kiln_model;
typedef struct kiln_result kiln_result;
typedef struct kiln_stream kiln_stream;

#ifdef __cplusplus
extern "C" {
#endif

/* The KILN_ABI_VERSION that the library was built with. */
KILN_API int32_t kiln_abi_version(void);

/* The message of this thread's last failed call. It lasts until the thread's next call. */
KILN_API const char *kiln_error(void);

/* Verify and load the weights, and pick the best build that this CPU runs. Later changes to the file
 * do not reach the model, and the library stays in memory for as long as the model is open.
 * `threads` is the most that one run may use, and 0 means all usable cores. */
KILN_API int kiln_open(const char *weights_path, int32_t threads, kiln_model **model);

/* Runs in progress finish, and results and streams stay valid. A null pointer is ignored. */
KILN_API void kiln_close(kiln_model *model);

/* The name of the build in use, such as "x86-64-v4". */
KILN_API const char *kiln_cpu(const kiln_model *model);

/* The inputs and the outputs, in the model's order. */
KILN_API const kiln_spec *kiln_input_specs(const kiln_model *model, int32_t *count);
KILN_API const kiln_spec *kiln_output_specs(const kiln_model *model, int32_t *count);

/* Inputs go by name, in any order. They are only read, and only until the call returns. */
KILN_API int kiln_run(kiln_model *model, const kiln_tensor *inputs, int32_t count,
                      kiln_result **result);

/* As kiln_run, but it stops with KILN_CANCELLED soon after `*cancel` becomes other than 0. */
KILN_API int kiln_run_cancellable(kiln_model *model, const kiln_tensor *inputs, int32_t count,
                                  const volatile int32_t *cancel, kiln_result **result);

/* As kiln_open and kiln_run_cancellable, for a caller whose next call may be on another thread, as
 * in Go. They write the message of a failure into `message`, which has room for `size` bytes. */
KILN_API int kiln_open_with_message(const char *weights_path, int32_t threads, kiln_model **model,
                                    char *message, size_t size);
KILN_API int kiln_run_with_message(kiln_model *model, const kiln_tensor *inputs, int32_t count,
                                   const volatile int32_t *cancel, kiln_result **result,
                                   char *message, size_t size);

/* The outputs, in the model's order. They last until the result is released. */
KILN_API const kiln_tensor *kiln_outputs(const kiln_result *result, int32_t *count);

/* Free a result. A null pointer is ignored. */
KILN_API void kiln_release(kiln_result *result);

/* A stream keeps a model's state between runs: a decoder's keys and values, or an LSTM's memory.
 * Calls on one stream take turns. */
KILN_API int kiln_stream_open(kiln_model *model, kiln_stream **stream);

/* Take one step, with the state in neither the inputs nor the result. Only the first step may give
 * state, and what it does not give starts empty or as zeros. A step that fails leaves the state as
 * it was. `cancel` may be null. */
KILN_API int kiln_stream_run(kiln_stream *stream, const kiln_tensor *inputs, int32_t count,
                             const volatile int32_t *cancel, kiln_result **result);

/* The message of the stream's last failed call, on any thread. It lasts until the next one. */
KILN_API const char *kiln_stream_error(const kiln_stream *stream);

/* How many positions the keys and values hold, or -1 on an error. */
KILN_API int64_t kiln_stream_length(kiln_stream *stream);

/* Forget the last positions of the keys and values. */
KILN_API int kiln_stream_rewind(kiln_stream *stream, int64_t positions);

/* Open another stream that goes on from a copy of this one's state. */
KILN_API int kiln_stream_fork(kiln_stream *stream, kiln_stream **copy);

/* Free the state. A null pointer is ignored. */
KILN_API void kiln_stream_close(kiln_stream *stream);

#ifdef __cplusplus
}
#endif
#endif
