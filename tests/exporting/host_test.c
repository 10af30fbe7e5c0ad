/* Loads a library at run time, as Node does, and takes little care: host_test LIBRARY WEIGHTS
 *
 * The model is that of tests/support/exports.py. The weights file is destroyed.
 */
#include <stdio.h>
#include <stdlib.h>

#include "tiny.h"

#ifdef _WIN32
#include <windows.h>
#define load(path) (void *)LoadLibraryA(path)
#define find(library, name) (void *)GetProcAddress(library, name)
#define unload(library) FreeLibrary(library)
#define is_loaded(path) GetModuleHandleA(path)
#define nap() Sleep(100)
#else
#include <dlfcn.h>
#include <unistd.h>
#define load(path) dlopen(path, RTLD_NOW)
#define find(library, name) dlsym(library, name)
#define unload(library) dlclose(library)
#define is_loaded(path) dlopen(path, RTLD_NOW | RTLD_NOLOAD)
#define nap() usleep(100000)
#endif

#define CALL(function) ((__typeof__(&function))find(library, #function))
#define CHECK(condition) \
    if (!(condition)) printf("line %d: %s\n", __LINE__, #condition), exit(1)

enum { ROWS = 2000 }; /* Enough to wake the workers. */

static void check_answer(void *library, kiln_model *model) {
    static int64_t ids[ROWS], one = 1;
    static float x[ROWS][4];
    for (int row = 0; row < ROWS; row++) ids[row] = 3, x[row][0] = 1;
    kiln_tensor inputs[] = {{"ids", KILN_INT64, 1, (int64_t[]){ROWS}, ids},
                            {"x", KILN_FLOAT32, 2, (int64_t[]){ROWS, 4}, x},
                            {"length", KILN_INT64, 0, NULL, &one},
                            {"turns", KILN_INT64, 0, NULL, &one}};
    kiln_result *result;
    CHECK(CALL(kiln_run)(model, inputs, 4, &result) == KILN_OK);
    const float *y = CALL(kiln_outputs)(result, NULL)->data;
    for (int n = 0; n < ROWS * 256; n++) CHECK(y[n] == 64 * 3 + n % 256);
    CALL(kiln_release)(result);
}

int main(int argc, char **argv) {
    kiln_model *model;
    void *library = load(argv[1]);
    CHECK(argc == 3 && library && CALL(kiln_open)(argv[2], 4, &model) == KILN_OK);
    check_answer(library, model);
    CALL(kiln_close)(model);
    unload(library);
    CHECK(!is_loaded(argv[1])); /* So a newer export can take its place. */

    library = load(argv[1]);
    CHECK(CALL(kiln_open)(argv[2], 4, &model) == KILN_OK);
    FILE *file = fopen(argv[2], "r+b"); /* Windows refuses both of these. */
    for (int n = 0; file && n < 1 << 17; n++) fputc(7, file);
    if (file) fclose(file);
    check_answer(library, model);
    if ((file = fopen(argv[2], "wb"))) fclose(file);
    check_answer(library, model);

    unload(library); /* The workers are still spinning. */
    nap();
    CHECK(is_loaded(argv[1]));
    return 0;
}
