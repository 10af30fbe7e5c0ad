/* The host of an exported plan. It does for a library what onnxkiln.engine does for Python.
 *
 * The kernels, the plan and the runtime are the very code that Python runs. This host gives them
 * memory, threads and files. The header's records and the constants in capitals that are not
 * defined here come from layout.h, which layout.py writes.
 */
#ifndef ENGINE_H
#define ENGINE_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#define KILN_API __declspec(dllexport)
#else
#define KILN_API __attribute__((visibility("default")))
#endif
#include "kiln.h"
#include "layout.h"

/* Return the status of a call if it failed. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        int status_ = (call);                                                                      \
        if (status_) return status_;                                                               \
    } while (0)

/* What a field of the header refers to, and an item of a tuple of strings or records. */
#define AT(header, reference) ((const void *)((const char *)(header) + (reference).offset))
#define ITEM(header, tuple, number) AT(header, ((const Reference *)AT(header, tuple))[number])

/* The tables that tables.py writes. */

/* The numbers are those of a CpuidBit in base/cpu.py, and only x86 has them. */
typedef struct {
    const char *name;
    unsigned leaf, subleaf, word, bit, saved;
} Feature;

/* The model, compiled for one level of CPU. */
typedef struct {
    const char *cpu;
    const Feature *features; /* Ends with one that has no name. */
    const Header *header;
    const char *kernels;
    const char *runtime;
    const uint8_t *is_block_used; /* For each block of the weights file. */
} Build;

typedef struct {
    const char *name;
    const char *weights_stamp; /* The first ALIGNMENT bytes, and the last, of the weights file. */
    int64_t weights_bytes;
    const uint64_t *checksums; /* For each block. */
    const kiln_spec *inputs;
    int32_t input_count;
    const kiln_spec *outputs;
    int32_t output_count;
    const Build *builds; /* The best comes first. */
    int32_t build_count;
} Export;

extern const Export exported;

/* errors.c */

#define MESSAGE_BYTES 2048

/* Set this thread's message, and return `status`. */
int fail(int status, const char *format, ...) __attribute__((format(__printf__, 2, 3)));
void add_to_message(const char *format, ...) __attribute__((format(__printf__, 1, 2)));
void add_shape_to_message(const int64_t *shape, int32_t rank);
int fail_for_memory(int64_t bytes);
/* Copy this thread's message if the status is a failure, and return the status. */
int copy_message(int status, char *message, size_t size);

/* posix.c and posix_snapshot.c, or windows.c, and cpu.c */

typedef struct Lock Lock;

typedef struct {
    int64_t cores;
    int64_t memory;
} Resources;

typedef intptr_t File;

/* Memory for the weights that no later write to their file changes. */
typedef struct {
    char *start;
    bool is_filled; /* Whether it held the weights already when it was opened. */
    File held;      /* On Windows, the handle that keeps writers out. */
} Snapshot;

int open_file(const char *path, File *file, int64_t *length);
bool read_file(File file, char *place, int64_t offset, int64_t bytes);
void close_file(File file);
/* False if there is no memory. One that is not filled is for the caller to fill and then seal. */
bool open_snapshot(File file, const Build *build, Snapshot *snapshot);
void seal_snapshot(Snapshot *snapshot, const Build *build);
void close_snapshot(Snapshot *snapshot);
/* Keep this library in memory even if the program unloads it, until the pin is given back. */
void *pin_library(void);
void unpin_library(void *pin);
/* The path of a file in this library's folder, to be freed with `free`. Null on a failure. */
char *path_beside_library(const char *name, const char *suffix);
/* The address of Linux's madvise, and else 0. */
int64_t memory_adviser(void);
Resources usable_resources(void);
int64_t process_id(void);
/* This thread's memory, zeroed at first and freed when the thread ends. Null if there is none. */
char *thread_memory(size_t bytes);
/* -1 if the system allows no more. */
int64_t start_thread(void (*function)(int64_t), int64_t argument);
void join_thread(int64_t thread);
void yield_thread(void);
/* Any thread may release a lock. It is freed with `free`. */
Lock *new_lock(void);
void take_lock(Lock *lock);
void release_lock(Lock *lock);
bool cpu_has(const Feature *feature);

/* cgroups.c */

/* Lower the limits to those of this process. `root` goes before each path. */
void apply_cgroups(const char *root, Resources *limits);

/* host.c */

typedef struct {
    int64_t front[TENSOR_DATA];
    void *data;
    int64_t unused;
    const int64_t *shape;
} Tensor;

/* abi.py, stream_layout.py and row_layout.py in engine/ say what each one does. */
typedef struct {
    void *(*open_model)(int64_t *host, const Header *, const char *weights, const char *kernels);
    void (*close_model)(void *model);
    int64_t *(*start)(void *model, const int64_t *request);
    void (*walk)(int64_t *frames, int64_t count, int64_t threads, int64_t budget);
    Tensor *(*take_output)(int64_t *frame, int64_t number);
    void (*finish)(int64_t *frame);
    void (*stop_workers)(int64_t *host, int64_t are_alive);
    int64_t *(*open_stream)(int64_t *host, const Header *, const StreamLayout *);
    void (*close_stream)(int64_t *stream);
    int64_t (*begin_step)(int64_t *stream, int64_t *inputs, int64_t may_append, int64_t rows,
                          int64_t room);
    void (*commit_step)(int64_t *stream, int64_t *frame);
    int64_t (*stream_length)(int64_t *stream);
    int64_t (*rewind_stream)(int64_t *stream, int64_t positions);
    int64_t (*copy_stream)(int64_t *target, int64_t *source, int64_t positions, int64_t room);
    void *(*start_rows)(void *model, const int64_t *inputs);
    int64_t (*walk_rows)(void *batch, int64_t threads, int64_t budget);
    Tensor *(*take_joined)(void *batch, int64_t number);
    void (*finish_rows)(void *batch);
    void (*zero_hidden)(void *model, const int64_t *inputs, int64_t number, const Tensor *);
} Runtime;

const void *runtime_function(const Build *build, const char *name);
int open_runtime(kiln_model *model);
/* In a forked child, drop the workers that the fork left behind. */
void notice_fork(kiln_model *model);
void close_runtime(kiln_model *model);

/* run.c */

/* A hash table of strings. `texts` starts the one allocation that it lies in. */
typedef struct {
    const char **texts;
    int64_t *slots;
    int64_t count, slot_count;
} StringTable;

typedef struct {
    kiln_model *model;
    const volatile int32_t *cancel;
    StringTable added; /* The strings of the inputs that the model does not know. */
    Tensor inputs[];
} Run;

/* Check the caller's inputs. Even if that fails, the run must be ended. */
int begin_run(kiln_model *model, const kiln_tensor *inputs, int32_t count, bool is_stream,
              const volatile int32_t *cancel, Run **run);
void end_run(Run *run);
/* A request's word for each input, and a last one that is 0. */
void list_inputs(const Run *run, int64_t *words);
/* Run the ordinary entry point. A padded batch runs as its rows if it can. */
int run_batch(Run *run, kiln_result **result);
/* With a `stream` of the runtime's, the run is its step, and the result lacks the state. */
int run_frame(Run *run, int64_t entry_point, const int64_t *inputs, int64_t *stream,
              kiln_result **result);
/* Free a tensor that the runtime made, given its shape. It may outlive the model. */
void free_tensor(const int64_t *shape);

/* inputs.c */

int32_t item_size(int32_t dtype);
/* -1 if that is more than any machine holds. */
int64_t tensor_bytes(int32_t dtype, const int64_t *shape, int32_t rank);
/* Check the caller's tensors, and put them among the run's inputs. */
int bind_inputs(Run *run, const kiln_tensor *inputs, int32_t count);
/* Refuse a run that lacks an input with no default. A stream feeds the state itself. */
int require_inputs(const Run *run, bool is_stream);

/* strings.c */

int index_strings(kiln_model *model);
/* Replace the pointers in the run's inputs with numbers, and the numbers in an output likewise. */
int encode_strings(Run *run);
void decode_strings(const Run *run, kiln_tensor *output);

/* random.c */

typedef struct {
    Tensor tensor;
    uint64_t bits;
} RandomKey;

/* Serve the frame's host call. The key must last as long as the run. */
void draw_random_key(kiln_model *model, int64_t *frame, RandomKey *key);

/* weights.c */

/* Verify the file, and give the model its snapshot. */
int load_weights(const char *path, kiln_model *model);

/* model.c */

/* Every handle starts with its library, so that another library's can be refused. */
struct kiln_model {
    const Export *library;
    const Build *build;
    const char *weights;
    Snapshot snapshot;
    void *pin; /* The workers run this library's code for as long as the model is open. */
    int32_t threads;
    atomic_int references;
    StringTable strings; /* Only if an input is of strings. */
    Runtime runtime;
    void *opened;            /* The runtime's model. */
    _Atomic int64_t process; /* The one in which the workers live. */
    int64_t host[HOST_WORDS];
    _Atomic uint64_t draws[]; /* For each host call, how many random keys it has given. */
};

struct kiln_result {
    const Export *library;
    void *strings; /* What the outputs repeat of the inputs' text. */
    int32_t count;
    kiln_tensor outputs[]; /* Each is freed with `free_tensor`. */
};

/* Refuse a null handle or another library's. `what` names the argument. */
int check_handle(const void *handle, const char *what);

#endif
