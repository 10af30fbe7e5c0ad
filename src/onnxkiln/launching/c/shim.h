/* The library that `onnxkiln exec` preloads into a program that uses ONNX Runtime's C API.
 *
 * It replaces a few functions of that API. When the program creates a session, and the cache holds
 * an export of its model, ONNX Runtime opens the export's one-node model instead. So ONNX Runtime
 * still owns every object that the program sees, and only the computing is ours.
 */
#ifndef SHIM_H
#define SHIM_H

#define _GNU_SOURCE
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ort_abi.h"

#define REASON_BYTES 256

/* settings.c */

/* What launch.py put into the environment. Each is "" if it is not set. */
typedef struct {
    const char *cache;   /* The cache's folder. */
    const char *variant; /* The options that change what is prepared. */
    const char *table;   /* The folder of the table's rows. */
    const char *python;
    const char *scripts; /* The folder of worker.py and table.py. */
    bool waits;
    int32_t threads;
    pid_t first_process; /* The one that prints the table. */
    char **environment;
} Settings;

const Settings *settings(void);
/* Run one of our scripts until it ends. `input` becomes its standard input, unless it is -1. */
void run_script(const char *name, const char *first, const char *second, int input);
/* Join the parts into a buffer of PATH_MAX bytes. If they do not fit, it is left empty. */
char *path_of(char *path, const char *format, ...) __attribute__((format(printf, 2, 3)));
uint64_t xxh64(const void *data, size_t bytes);

/* loader.c */

/* ONNX Runtime's own functions. */
extern void *original[ORT_LAST_PLACE + 1];
#define ORIGINAL(name) ORT(original, name)

void *find_symbol(void *library, const char *name);

/* Guards the lists of options, sessions and runs. Nothing slow happens while it is held. */
extern pthread_mutex_t lists;

/* options.c */

typedef struct {
    int32_t threads;
    char obstacle[REASON_BYTES]; /* Why only ONNX Runtime can honour them, or "". */
} Choices;

void replace_option_functions(void **api);
Choices choices_in(OrtSessionOptions *options);
/* Bracket a call that changes options in a way that does not matter to us. */
void before_harmless_change(OrtSessionOptions *options);
void after_harmless_change(OrtSessionOptions *options);

/* cache.c */

/* A file, or else bytes. */
typedef struct {
    const char *path;
    const void *data;
    size_t bytes;
} Model;

/* An entry that worker.py wrote. It is not removed while it is open. */
typedef struct {
    char *folder;
    char *index;
    size_t index_bytes;
    int held;
} Entry;

/* On a miss, have the model prepared. Returns false, with a reason, if there is no entry. */
bool open_entry(const Model *model, Entry *entry, char *reason);
void close_entry(Entry *entry);
/* The text of the first line of a kind in the index, or null. */
const char *entry_note(const Entry *entry, char kind);
/* The path of the entry's copy of the source model. Null if that is damaged. */
const char *source_in(const Entry *entry, char *path);

/* table.c */

/* The counters at the start of a row's file, as table.py reads them. */
typedef struct {
    _Atomic int64_t created, sessions, runs, nanoseconds;
} Row;

/* Never null. */
Row *open_row(const char *model, const char *target, const char *remark);
void close_row(Row *row);
int64_t now(void);
void count_run(Row *row, int64_t start);

/* sessions.c */

void replace_session_functions(void **api);

#endif
