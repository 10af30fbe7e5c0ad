/* The host of an exported plan. It does for a library what onnxkiln.engine does for Python.
 *
 * The kernels, the plan, its walker and the workers' loop are the very code that Python runs. The
 * constants in capitals that are not defined here are compiler flags: see linking.py.
 */
#ifndef ENGINE_H
#define ENGINE_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#define KILN_API __declspec(dllexport)
#else
#define KILN_API __attribute__((visibility("default")))
#endif
#include "kiln.h"

/* Return the status of a call if it failed. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        int status_ = (call);                                                                      \
        if (status_) return status_;                                                               \
    } while (0)

static inline int64_t aligned(int64_t bytes) { return (bytes + ALIGNMENT - 1) & -ALIGNMENT; }

/* The tables that tables.py writes. */

typedef struct Frame Frame;

/* An array that the plan asks the host for. */
typedef struct {
    int32_t array;        /* The register for its Array. */
    int32_t output;       /* For an output, its position among the model's, */
    const int32_t *sizes; /* and the registers of its sizes. */
} Result;

typedef struct HostCall {
    int (*function)(Frame *, const struct HostCall *); /* Null at the end of the plan. */
    const Result *results;
    int32_t result_count;
    bool has_seed;
    uint64_t seed;
} HostCall;

/* In the text, the byte 0xFF, a number and a semicolon stand for that register's value. */
typedef struct {
    int32_t instruction; /* -1 ends the list, with the text for any other instruction. */
    int32_t fault;
    const char *text;
} Failure;

typedef struct {
    int32_t target; /* The register. */
    int64_t offset; /* Where the kernel starts in the code. */
} Kernel;

/* The value of an optional input. */
typedef struct {
    int64_t offset;
    const int64_t *shape;
} Default;

/* Axis `number` of an input or, if `input` is -1, the size `number` itself. */
typedef struct {
    int32_t input;
    int64_t number;
} Size;

/* An output that a stream feeds back to an input. */
typedef struct {
    int32_t input;
    int32_t output;
    int32_t axis; /* The axis that a step appends to, or -1. */
    bool has_placeholder; /* An empty output leaves the state as it is. */
    const Size *first_shape;
} State;

/* A decoder's second entry point, which appends to its caches where they lie: see base/state.py. */
typedef struct {
    int32_t start;
    const int32_t *registers; /* For each input, and then for the sizes. */
    const int32_t *dtypes;    /* For each input, how it is stored if it is a cache, and else 0. */
    Size growth;
} InPlace;

/* The numbers are those of a CpuidBit in base/cpu.py, and only x86 has them. */
typedef struct {
    const char *name;
    unsigned leaf, subleaf, word, bit, saved;
} Feature;

/* The model, compiled for one level of CPU. */
typedef struct {
    const char *cpu;
    const Feature *features; /* Ends with one that has no name. */
    const int32_t *table;
    const int64_t *registers;
    int32_t register_count;
    const char *code;
    const Kernel *kernels;
    int32_t kernel_count;
    const char *walk;
    const char *work;
    const HostCall *calls;
    int32_t call_count;
    const char *const *strings; /* Inside a run, a string is its number in this table. */
    int32_t string_count;
    const Failure *failures;
    const Default *defaults; /* One for each input. */
    const InPlace *in_place; /* Null if there is none. */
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
    const State *states;
    int32_t state_count;
    const Build *builds; /* The best comes first. */
    int32_t build_count;
} Export;

extern const Export exported;

/* errors.c */

/* Set this thread's message, and return `status`. */
int fail(int status, const char *format, ...) __attribute__((format(__printf__, 2, 3)));
void add_to_message(const char *format, ...) __attribute__((format(__printf__, 1, 2)));
void add_shape_to_message(const int64_t *shape, int32_t rank);
int fail_for_memory(int64_t bytes);

/* posix.c and posix_snapshot.c, or windows.c, and cpu.c */

typedef struct Thread Thread;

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
/* Aligned to ALIGNMENT. Null if there is no memory. */
void *allocate(int64_t bytes);
void deallocate(void *memory);
Resources usable_resources(void);
int64_t process_id(void);
/* This thread's memory, zeroed at first and freed when the thread ends. Null if there is none. */
char *thread_memory(size_t bytes);
/* Null if the system allows no more. The thread is written to `*place` before it starts. */
Thread *start_thread(void (*function)(int64_t), int64_t argument, int64_t *place);
/* Wait until the thread is woken. A wake that came first counts. */
void sleep_thread(Thread *thread);
void wake_thread(Thread *thread);
void yield_thread(void);
/* Wait for the thread's end, unless a fork left it behind, and free it. */
void finish_thread(Thread *thread, bool is_alive);
bool cpu_has(const Feature *feature);

/* cgroups.c */

/* Lower the limits to those of this process. `root` goes before each path. */
void apply_cgroups(const char *root, Resources *limits);

/* pool.c */

typedef struct Pool Pool;

/* The memory of a pool whose workers live in this process, starting one if need be. */
int current_pool(kiln_model *model, int64_t **words);
void stop_pools(Pool *pool);

/* frame.c */

/* Laid out as the start of a NumPy array, which is how the plan reads inputs and results. */
typedef struct {
    char object_header[ARRAY_ADDRESS];
    void *data;
    char rank[ARRAY_SIZES - ARRAY_ADDRESS - sizeof(void *)];
    const int64_t *shape;
} Array;

typedef struct {
    int32_t owner; /* The register that it belongs to. */
    int32_t runs_underused;
    int64_t needed; /* By this run. */
    int64_t length;
    char *start;
} Block;

/* One run's registers and memory. It keeps its blocks for the next run. */
struct Frame {
    kiln_model *model;
    int64_t *registers;
    char *scratch;
    Array *inputs; /* The model's, and then the sizes of a step in place. */
    Block *blocks;
    int32_t block_count;
    int64_t needed; /* All that this run has asked for. */
    kiln_result *result;
};

int take_frame(kiln_model *model, Frame **frame);
void give_back(Frame *frame);
void free_frame(Frame *frame);
/* Walk the plan on the frame's inputs, from the instruction `start`. */
int run_frame(Frame *frame, int32_t start, const volatile int32_t *cancel, kiln_result **result);
/* Memory for a result of a host call, with its Array in the register `array`. */
int allocate_result(Frame *frame, int32_t array, int64_t bytes, void **data);
int make_outputs(Frame *frame, const HostCall *call);

/* inputs.c */

int32_t item_size(int32_t dtype);
/* -1 if that is more than any machine holds. */
int64_t tensor_bytes(int32_t dtype, const int64_t *shape, int32_t rank);
/* Check the caller's tensors, and put them among the frame's inputs. */
int bind_inputs(Frame *frame, const kiln_tensor *inputs, int32_t count);
/* Fill the gaps with defaults, or refuse them. A stream fills those of the state itself. */
int bind_defaults(Frame *frame, bool is_stream);

/* random.c */

int random_key(Frame *frame, const HostCall *call);

/* weights.c */

/* Verify the file, and give the model its snapshot. */
int load_weights(const char *path, kiln_model *model);

/* model.c */

#define MOST_IDLE_FRAMES 64

/* Every handle starts with its library, so that another library's can be refused. */
struct kiln_model {
    const Export *library;
    const Build *build;
    const char *weights;
    Snapshot snapshot;
    void *pin; /* The workers run this library's code for as long as the model is open. */
    int32_t threads;
    int64_t memory_limit;
    atomic_int references;
    /* There are no locks, because a fork could leave one held. */
    _Atomic(Pool *) pool;
    _Atomic(Frame *) idle[MOST_IDLE_FRAMES];
    _Atomic uint64_t draws[]; /* For each host call, how many random keys it has given. */
};

struct kiln_result {
    const Export *library;
    int32_t count;
    kiln_tensor outputs[]; /* Each `shape` starts an allocation that also holds the data. */
};

/* Refuse a null handle or another library's. `what` names the argument. */
int check_handle(const void *handle, const char *what);

#endif
