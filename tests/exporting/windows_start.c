/* Stands in for MinGW's start-up code, which zig takes a minute to build. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

int main(int, char **), _configure_narrow_argv(int);

void __main(void) {}

int printf(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = __stdio_common_vfprintf(0, stdout, format, NULL, arguments);
    va_end(arguments);
    return length;
}

void mainCRTStartup(void) {
    _configure_narrow_argv(1);
    exit(main(__argc, __argv));
}
