/* Times an exported library for library.py: library WEIGHTS THREADS SECONDS
 *
 * It prints a line at its first answer. For each line that it reads, it then runs for that many
 * seconds and prints the median of one run. request.h defines `inputs`.
 */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "model.h"
#include "request.h"

enum { MOST_RUNS = 100000 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void run(kiln_model *model) {
    kiln_result *result;
    if (kiln_run(model, inputs, sizeof inputs / sizeof *inputs, &result)) exit(puts(kiln_error()));
    kiln_release(result);
}

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int count, char **arguments) {
    static double times[MOST_RUNS];
    kiln_model *model;
    if (count != 4 || kiln_open(arguments[1], atoi(arguments[2]), &model)) return puts(kiln_error());
    run(model);
    puts("answered");
    for (fflush(stdout); getchar() != EOF; fflush(stdout)) {
        int runs = 0;
        run(model); /* This one wakes the threads and refills the caches. */
        for (double at = now(), end = at + atof(arguments[3]); at < end && runs < MOST_RUNS; runs++) {
            run(model);
            times[runs] = now() - at;
            at += times[runs];
        }
        qsort(times, runs, sizeof *times, compare);
        printf("%.9f\n", times[runs / 2]);
    }
    kiln_close(model);
    return 0;
}
