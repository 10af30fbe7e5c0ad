/* The copy of the weights that a model runs from. Nothing stops a write to a file on these systems.
 *
 * On Linux it is a System V segment, which other processes of the same user find and share. Unlike
 * a file in /dev/shm, it goes away with the last of them however that one ends. Elsewhere, and
 * where segments are refused, it is private memory, which only forked children share.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <unistd.h>

#include "engine.h"

/* After the weights comes a label, which is 0 until they have been verified. */
static size_t snapshot_bytes(void) { return exported.weights_bytes + sizeof(int64_t); }

static _Atomic int64_t *label_in(char *start) { return (void *)(start + exported.weights_bytes); }

static int64_t label_of(const Build *build) { return 1 + (build - exported.builds); }

#ifdef __linux__
static char *find_segment(const Build *build) {
    struct shm_info totals;
    for (int index = shmctl(0, SHM_INFO, (struct shmid_ds *)&totals); index >= 0; index--) {
        struct shmid_ds status;
        int id = shmctl(index, SHM_STAT, &status);
        if (id < 0 || status.shm_perm.cuid != geteuid() || status.shm_segsz != snapshot_bytes())
            continue;
        char *start = shmat(id, NULL, SHM_RDONLY);
        if (start == (char *)-1) continue;
        if (*label_in(start) == label_of(build) && !memcmp(start, exported.weights_stamp, ALIGNMENT))
            return start;
        shmdt(start);
    }
    return NULL;
}

static char *new_segment(void) {
    int id = shmget(IPC_PRIVATE, snapshot_bytes(), 0600);
    if (id < 0) return NULL;
    char *start = shmat(id, NULL, 0);
    shmctl(id, IPC_RMID, NULL); /* Linux lets others attach to it for as long as it lasts. */
    return start == (char *)-1 ? NULL : start;
}

/* Of processes that start together, one copies. The wait is bounded, since that one may be stopped:
 * it lasts a second, and as long as a slow disk takes. Closing the file ends the turn. */
static void await_turn(File file) {
    int64_t milliseconds = 1000 + exported.weights_bytes / 100000;
    while (flock(file, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK && milliseconds--) usleep(1000);
}
#endif

bool open_snapshot(File file, const Build *build, Snapshot *snapshot) {
#ifdef KILN_IN_CACHE /* Nothing writes to an entry of the cache, so its file is mapped. */
    snapshot->start = mmap(NULL, snapshot_bytes(), PROT_READ, MAP_SHARED, file, 0);
    return snapshot->is_filled = snapshot->start != MAP_FAILED;
#elif defined __linux__
    await_turn(file);
    snapshot->is_filled = snapshot->start = find_segment(build);
    if (snapshot->is_filled) flock(file, LOCK_UN);
    if (snapshot->is_filled || (snapshot->start = new_segment())) return true;
#endif
    snapshot->start =
        mmap(NULL, snapshot_bytes(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    return snapshot->start != MAP_FAILED;
}

void seal_snapshot(Snapshot *snapshot, const Build *build) {
    *label_in(snapshot->start) = label_of(build);
    mprotect(snapshot->start, snapshot_bytes(), PROT_READ);
}

/* This also detaches a segment. */
void close_snapshot(Snapshot *snapshot) { munmap(snapshot->start, snapshot_bytes()); }
