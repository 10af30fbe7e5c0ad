/* Counts sessions and runs in the files that table.py prints, and has it print them at the end. */
#include "shim.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>

static Row discarded; /* For a process that outlives the table's folder. */

int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

Row *open_row(const char *model, const char *target, const char *remark) {
    char *text, path[PATH_MAX];
    int bytes = asprintf(&text, "%s%c%s%c%s", model, 0, target, 0, remark);
    if (bytes < 0) return &discarded;
    path_of(path, "%s/%016" PRIx64, settings()->table, xxh64(text, bytes));
    int file = *settings()->table ? open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600) : -1;
    Row *row = file >= 0 && pwrite(file, text, bytes, sizeof *row) == bytes
                   ? mmap(NULL, sizeof *row, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
                   : MAP_FAILED;
    if (file >= 0) close(file);
    free(text);
    if (row == MAP_FAILED) return &discarded;
    if (!row->created) row->created = now();
    return row;
}

void close_row(Row *row) {
    if (row && row != &discarded) munmap(row, sizeof *row);
}

void count_run(Row *row, int64_t start) {
    row->runs++;
    row->nanoseconds += now() - start;
}

/* A Python program has printed the table by now, and has removed the folder. */
__attribute__((destructor)) static void print_table(void) {
    if (getpid() == settings()->first_process && !access(settings()->table, F_OK))
        run_script("table.py", settings()->table, NULL, -1);
}

/* Some shells end with this, which runs no destructor. */
__attribute__((visibility("default"))) void _exit(int status) {
    print_table();
    for (;;) syscall(SYS_exit_group, status);
}
