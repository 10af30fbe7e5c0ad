/* What the host needs of Windows. It is linked without MinGW's start-up code and helpers. */
#include <stdio.h>
#include <windows.h>

#include "engine.h"

#define LONGEST_PATH 32768

/* The stack probe, under the names that kernels and zig use. It reads a byte in each page of the
 * next rax bytes of the stack, from the top, and changes no register. */
__asm__(".text\n.globl __chkstk, ___chkstk_ms\n__chkstk: ___chkstk_ms:\n"
        "   push %rcx; push %rax; lea 24(%rsp), %rcx\n"
        "1: cmp $4096, %rax; jb 2f\n"
        "   sub $4096, %rcx; sub $4096, %rax; testb $0, (%rcx); jmp 1b\n"
        "2: sub %rax, %rcx; testb $0, (%rcx)\n"
        "   pop %rax; pop %rcx; ret");

int vsnprintf(char *text, size_t size, const char *format, va_list arguments) {
    return __stdio_common_vsprintf(_CRT_INTERNAL_PRINTF_STANDARD_SNPRINTF_BEHAVIOR, text, size,
                                   format, NULL, arguments);
}

/* While the handle is open, nobody can write to the file or cut it short. */
static HANDLE open_handle(const char *path) {
    wchar_t *wide = malloc(LONGEST_PATH * sizeof(wchar_t));
    HANDLE file = INVALID_HANDLE_VALUE;
    if (wide && MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, LONGEST_PATH))
        file = CreateFileW(wide, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL,
                           OPEN_EXISTING, FILE_ATTRIBUTE_NORMAL, NULL);
    DWORD error = wide ? GetLastError() : ERROR_NOT_ENOUGH_MEMORY;
    free(wide);
    SetLastError(error);
    return file;
}

int open_file(const char *path, File *file, int64_t *length) {
    HANDLE handle = open_handle(path);
    LARGE_INTEGER size;
    *file = (File)handle;
    if (handle != INVALID_HANDLE_VALUE && GetFileSizeEx(handle, &size))
        return *length = size.QuadPart, KILN_OK;
    DWORD error = GetLastError();
    if (handle != INVALID_HANDLE_VALUE) CloseHandle(handle);
    if (error == ERROR_FILE_NOT_FOUND || error == ERROR_PATH_NOT_FOUND)
        return fail(KILN_BAD_WEIGHTS, "cannot read the weights %s: No such file", path);
    return fail(error == ERROR_NOT_ENOUGH_MEMORY ? KILN_NO_MEMORY : KILN_BAD_WEIGHTS,
                "cannot read the weights %s: Windows error %lu", path, error);
}

bool read_file(File file, char *place, int64_t offset, int64_t bytes) {
    OVERLAPPED position = {.Offset = offset, .OffsetHigh = offset >> 32};
    DWORD count;
    return !bytes || (ReadFile((HANDLE)file, place, bytes, &count, &position) && count == bytes);
}

void close_file(File file) { CloseHandle((HANDLE)file); }

/* The file itself serves, for as long as a handle to it is held. */
bool open_snapshot(File file, const Build *build, Snapshot *snapshot) {
    HANDLE self = GetCurrentProcess(), held;
    if (!DuplicateHandle(self, (HANDLE)file, self, &held, 0, FALSE, DUPLICATE_SAME_ACCESS))
        return false;
    HANDLE mapping = CreateFileMappingW(held, NULL, PAGE_READONLY, 0, 0, NULL);
    char *start = mapping ? MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, 0) : NULL;
    if (mapping) CloseHandle(mapping);
    if (!start) CloseHandle(held);
    *snapshot = (Snapshot){start, .is_filled = true, .held = (File)held};
    return start;
}

void seal_snapshot(Snapshot *snapshot, const Build *build) {}

void close_snapshot(Snapshot *snapshot) {
    UnmapViewOfFile(snapshot->start);
    close_file(snapshot->held);
}

void *pin_library(void) {
    HMODULE self = NULL;
    GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, (LPCWSTR)&exported, &self);
    return self;
}

void unpin_library(void *pin) { FreeLibrary(pin); }

char *path_beside_library(const char *name, const char *suffix) {
    enum { MOST_BYTES = 3 * LONGEST_PATH };
    wchar_t *wide = malloc(LONGEST_PATH * sizeof *wide);
    char *path = malloc(MOST_BYTES + strlen(name) + strlen(suffix)), *slash = NULL;
    HMODULE self = pin_library();
    if (wide && path && GetModuleFileNameW(self, wide, LONGEST_PATH) &&
        WideCharToMultiByte(CP_UTF8, 0, wide, -1, path, MOST_BYTES, NULL, NULL))
        slash = strrchr(path, '\\');
    unpin_library(self);
    free(wide);
    if (!slash) return free(path), NULL;
    strcat(strcpy(slash + 1, name), suffix);
    return path;
}

int64_t memory_adviser(void) { return 0; }

static int64_t total_memory(void) {
    MEMORYSTATUSEX status = {.dwLength = sizeof status};
    return GlobalMemoryStatusEx(&status) ? (int64_t)status.ullTotalPhys : LARGEST_SIZE;
}

static int32_t usable_cores(void) {
    DWORD_PTR allowed, all;
    bool is_known = GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all) && allowed;
    return is_known ? __builtin_popcountll(allowed) : GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}

Resources usable_resources(void) { return (Resources){usable_cores(), total_memory()}; }

int64_t process_id(void) { return GetCurrentProcessId(); }

static DWORD memory_key;

BOOL WINAPI DllMainCRTStartup(HINSTANCE library, DWORD reason, void *is_exiting) {
    if (reason == DLL_PROCESS_ATTACH) memory_key = FlsAlloc(free);
    if (reason == DLL_PROCESS_DETACH && !is_exiting) FlsFree(memory_key);
    return TRUE;
}

char *thread_memory(size_t bytes) {
    char *memory = FlsGetValue(memory_key);
    if (!memory && (memory = calloc(1, bytes)) && !FlsSetValue(memory_key, memory)) {
        free(memory);
        return NULL;
    }
    return memory;
}

int64_t start_thread(void (*function)(int64_t), int64_t argument) {
    HANDLE thread = CreateThread(NULL, 0, (LPTHREAD_START_ROUTINE)function, (void *)argument, 0, NULL);
    return thread ? (int64_t)thread : -1;
}

void join_thread(int64_t thread) {
    WaitForSingleObject((HANDLE)thread, INFINITE);
    CloseHandle((HANDLE)thread);
}

void yield_thread(void) { SwitchToThread(); }

struct Lock {
    SRWLOCK mutex;
    CONDITION_VARIABLE released;
    bool is_taken;
};

Lock *new_lock(void) { return calloc(1, sizeof(Lock)); }

void take_lock(Lock *lock) {
    AcquireSRWLockExclusive(&lock->mutex);
    while (lock->is_taken) SleepConditionVariableSRW(&lock->released, &lock->mutex, INFINITE, 0);
    lock->is_taken = true;
    ReleaseSRWLockExclusive(&lock->mutex);
}

void release_lock(Lock *lock) {
    AcquireSRWLockExclusive(&lock->mutex);
    lock->is_taken = false;
    ReleaseSRWLockExclusive(&lock->mutex);
    WakeConditionVariable(&lock->released);
}
