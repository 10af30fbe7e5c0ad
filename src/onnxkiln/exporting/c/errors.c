/* Each thread's last message. */
#include <stdarg.h>
#include <stdio.h>

#include "engine.h"

static void append(const char *format, va_list arguments) {
    char *message = thread_memory(MESSAGE_BYTES);
    if (!message) return;
    size_t used = strlen(message);
    vsnprintf(message + used, MESSAGE_BYTES - used, format, arguments);
}

int fail(int status, const char *format, ...) {
    char *message = thread_memory(MESSAGE_BYTES);
    if (message) message[0] = 0;
    va_list arguments;
    va_start(arguments, format);
    append(format, arguments);
    va_end(arguments);
    return status;
}

void add_to_message(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    append(format, arguments);
    va_end(arguments);
}

void add_shape_to_message(const int64_t *shape, int32_t rank) {
    add_to_message("(");
    for (int32_t axis = 0; axis < rank; axis++)
        add_to_message("%s%lld", axis ? ", " : "", (long long)shape[axis]);
    add_to_message(")");
}

int fail_for_memory(int64_t bytes) {
    return fail(KILN_NO_MEMORY, "there is no memory for %lld more bytes", (long long)bytes);
}

int copy_message(int status, char *message, size_t size) {
    if (!message || !size) return status;
    const char *text = status ? kiln_error() : "";
    size_t length = strlen(text) < size ? strlen(text) : size - 1;
    while (length && (text[length] & 0xC0) == 0x80) length--; /* Keep whole characters. */
    memcpy(message, text, length);
    message[length] = 0;
    return status;
}

const char *kiln_error(void) {
    const char *message = thread_memory(MESSAGE_BYTES);
    return message ? message : "there is no memory, even for a message";
}
