/* Finds the export of a model in the cache, and asks worker.py for one on a miss.
 *
 * The key of an entry is made from the model's path or its bytes. worker.py describes the entry's
 * index, which says which files must be unchanged for the entry to be valid.
 */
#include "shim.h"

#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <inttypes.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

#define HEX "%016" PRIx64
#define DIGITS 16
#define KEY_DIGITS 32
#define LARGEST_INDEX (64 << 20)

/* The cache holds executable code, so no other user may be able to write it. */
static bool is_trusted(const struct stat *status) {
    return (status->st_uid == geteuid() || status->st_uid == 0) && !(status->st_mode & S_IWOTH);
}

static bool has_hash(const char *path, const char *hash, bool is_in_cache) {
    struct stat status;
    char found[DIGITS + 1] = "";
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file >= 0 && !fstat(file, &status) && (!is_in_cache || is_trusted(&status))) {
        size_t bytes = status.st_size;
        void *data = bytes ? mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, file, 0) : "";
        if (data != MAP_FAILED) snprintf(found, sizeof found, HEX, xxh64(data, bytes));
        if (data != MAP_FAILED && bytes) munmap(data, bytes);
    }
    if (file >= 0) close(file);
    return *found && !strcmp(found, hash);
}

static bool has_stamp(const char *path, const char *stamp) {
    struct stat status;
    char found[128];
    if (stat(path, &status)) return false;
    snprintf(found, sizeof found, "%ju:%jd:%jd:%jd", (uintmax_t)status.st_ino,
             (intmax_t)status.st_size,
             (intmax_t)status.st_mtim.tv_sec * 1000000000 + status.st_mtim.tv_nsec,
             (intmax_t)status.st_ctim.tv_sec * 1000000000 + status.st_ctim.tv_nsec);
    return !strcmp(found, stamp);
}

/* A line of the index is two strings: the kind with a value, and a text. */
static const char *text_of(const char *line) { return line + strlen(line) + 1; }

static const char *next_line(const Entry *entry, const char *line, char kind) {
    const char *end = entry->index + entry->index_bytes;
    line = line ? text_of(text_of(line)) : entry->index + DIGITS;
    while (line < end && *line != kind) line = text_of(text_of(line));
    return line < end ? line : NULL;
}

const char *entry_note(const Entry *entry, char kind) {
    const char *line = next_line(entry, NULL, kind);
    return line ? text_of(line) : NULL;
}

static bool files_are_unchanged(const Entry *entry, char kind) {
    char path[PATH_MAX];
    for (const char *line = NULL; (line = next_line(entry, line, kind));) {
        const char *name = text_of(line);
        bool is_in_cache = *name != '/';
        if (is_in_cache) name = path_of(path, "%s/%s", entry->folder, name);
        if (!(kind == 'S' ? has_stamp(name, line + 1) : has_hash(name, line + 1, is_in_cache)))
            return false;
    }
    return true;
}

const char *source_in(const Entry *entry, char *path) {
    if (!files_are_unchanged(entry, 'O')) return NULL;
    return path_of(path, "%s/%s", entry->folder, entry_note(entry, 'O'));
}

static bool read_index(Entry *entry) {
    char path[PATH_MAX], hash[DIGITS + 1];
    struct stat status;
    int file = open(path_of(path, "%s/index", entry->folder), O_RDONLY | O_CLOEXEC);
    if (file < 0) return false;
    bool is_read = !fstat(file, &status) && is_trusted(&status) && status.st_size > DIGITS &&
                   status.st_size < LARGEST_INDEX &&
                   (entry->index = calloc(status.st_size + 2, 1)) &&
                   read(file, entry->index, status.st_size) == status.st_size;
    close(file);
    if (!is_read) return false;
    entry->index_bytes = status.st_size;
    snprintf(hash, sizeof hash, HEX, xxh64(entry->index + DIGITS, entry->index_bytes - DIGITS));
    return !memcmp(hash, entry->index, DIGITS);
}

/* Hold the folder as store/entry.py does, and see whether it is sound and current. */
static bool hold(Entry *entry, const char *name) {
    char path[PATH_MAX];
    struct stat status;
    *entry = (Entry){.folder = strdup(path_of(path, "%s/entries/%s", settings()->cache, name))};
    entry->held =
        open(path_of(path, "%s/held", entry->folder ? entry->folder : ""), O_RDONLY | O_CLOEXEC);
    if (entry->held >= 0) flock(entry->held, LOCK_SH);
    if (entry->folder && entry->held >= 0 && !stat(entry->folder, &status) && is_trusted(&status) &&
        !access(path_of(path, "%s/record", entry->folder), F_OK) && read_index(entry) &&
        files_are_unchanged(entry, 'S') && files_are_unchanged(entry, 'H')) {
        utimensat(AT_FDCWD, entry->folder, NULL, 0); /* It was used, so it is pruned last. */
        return true;
    }
    close_entry(entry);
    return false;
}

void close_entry(Entry *entry) {
    if (entry->folder && entry->held >= 0) close(entry->held);
    free(entry->folder);
    free(entry->index);
    *entry = (Entry){0};
}

static uint64_t variant; /* Stands for onnxkiln's code and for the options. */

static int add_source(const char *path, const struct stat *status, int kind, struct FTW *place) {
    if (!strcmp(path + place->base, "__pycache__")) return FTW_SKIP_SUBTREE;
    int file = kind == FTW_F ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    char *data = file >= 0 ? malloc(status->st_size + 1) : NULL;
    /* A sum, because the files come in any order. */
    if (data && read(file, data, status->st_size) == status->st_size)
        variant += xxh64(data, status->st_size);
    free(data);
    if (file >= 0) close(file);
    return FTW_CONTINUE;
}

/* This is not done by launch.py, where every program would wait for it. */
static void find_variant(void) {
    char text[PATH_MAX];
    const char *cpu = getenv("ONNXKILN_CPU");
    nftw(path_of(text, "%s/..", settings()->scripts), add_source, 8, FTW_ACTIONRETVAL);
    path_of(text, "%s %s", settings()->variant, cpu ? cpu : "");
    variant += xxh64(text, strlen(text));
}

static bool find(const char *key, Entry *entry) {
    char path[PATH_MAX];
    DIR *folder = opendir(path_of(path, "%s/entries", settings()->cache));
    bool is_found = false;
    for (struct dirent *each; folder && !is_found && (each = readdir(folder));)
        is_found = !strncmp(each->d_name, key, KEY_DIGITS) && hold(entry, each->d_name);
    if (folder) closedir(folder);
    return is_found;
}

static bool write_whole(const char *path, const char *data, size_t bytes) {
    char draft[PATH_MAX];
    int file = mkostemp(path_of(draft, "%s-XXXXXX", path), O_CLOEXEC);
    if (file < 0) return false;
    for (ssize_t count; bytes && (count = write(file, data, bytes)) > 0; bytes -= count)
        data += count;
    if (!close(file) && !bytes && !rename(draft, path)) return true;
    return unlink(draft), false;
}

/* Put a job into the queue, and make sure that a worker takes it. */
static bool request(const char *key, const Model *model) {
    char queue[PATH_MAX], job[PATH_MAX], lock[PATH_MAX];
    mkdir(path_of(queue, "%s/queue", settings()->cache), 0700);
    mkdir(path_of(queue, "%s/queue/" HEX, settings()->cache, variant), 0700);
    path_of(job, "%s/%s.%s", queue, key, model->path ? "path" : "bytes");
    const char *content = model->path ? model->path : model->data;
    if (access(job, F_OK) &&
        !write_whole(job, content, model->path ? strlen(content) : model->bytes))
        return false;
    if (settings()->waits) return run_script("worker.py", "one", job, -1), true;
    /* The worker inherits the lock. While it holds that, it takes every job that arrives. */
    int file = open(path_of(lock, "%s/lock", queue), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0) return false;
    if (!flock(file, LOCK_EX | LOCK_NB)) run_script("worker.py", "all", queue, file);
    close(file);
    return true;
}

bool open_entry(const Model *given, Entry *entry, char *reason) {
    char absolute[PATH_MAX], folder[PATH_MAX], key[KEY_DIGITS + 1], kind[128];
    Model model = *given;
    if (model.path && *model.path != '/')
        model.path =
            path_of(absolute, "%s/%s", getcwd(folder, sizeof folder) ? folder : "", model.path);
    if (model.path && access(model.path, R_OK))
        return strcpy(reason, "its file cannot be read"), false;
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_variant);
    uint64_t hash =
        model.path ? xxh64(model.path, strlen(model.path)) : xxh64(model.data, model.bytes);
    snprintf(kind, sizeof kind, HEX " %zu", variant, model.bytes);
    snprintf(key, sizeof key, HEX HEX, hash, xxh64(kind, strlen(kind)));

    if (find(key, entry)) return true;
    if (!request(key, &model)) return strcpy(reason, "the cache cannot be written"), false;
    if (!settings()->waits) return strcpy(reason, "it is being prepared for the next start"), false;
    return strcpy(reason, "preparing it failed"), find(key, entry);
}
