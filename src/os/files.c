#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#define _FILE_OFFSET_BITS 64

#include "os/files.h"
#include "os/platform.h"

#include <errno.h>
#include <fcntl.h>

#if RL_LINUX
#include <sys/syscall.h>
#endif

#if RL_LINUX && defined(__NR_statx) /* the headers of Linux 4.11 or later */
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/resource.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <time.h>
#include <unistd.h>

/* A wheel is compiled against old headers and runs on newer kernels. This file therefore declares
 * the parts of the kernel's ABI that it uses, and calls syscall(), since musl before 1.2.5 has no
 * wrappers. An older kernel fails the call at run time, and the caller then uses a worker. */
#ifndef __NR_openat2
#define __NR_openat2 437 /* Linux 5.6 */
#endif
#define LINUX_AT_STATX_DONT_SYNC 0x4000
#define LINUX_RESOLVE_CACHED 0x20U /* Linux 5.12 */
#define LINUX_RWF_NOWAIT 0x8
#define LINUX_STATX_TYPE 0x1U
#define LINUX_STATX_SIZE 0x200U
#define LINUX_STATX_MNT_ID_UNIQUE 0x4000U /* Linux 6.8 */
#define LINUX_BTRFS_MAGIC 0x9123683EU
#define LINUX_EXT4_MAGIC 0xEF53U
#define LINUX_F2FS_MAGIC 0xF2F52010U
#define LINUX_TMPFS_MAGIC 0x01021994U
#define LINUX_XFS_MAGIC 0x58465342U

typedef struct {
    uint64_t flags, mode, resolve;
} linux_open_how;

typedef struct {
    uint32_t stx_mask;
    char unused_before_mode[24];
    uint16_t stx_mode;
    char unused_before_size[10];
    uint64_t stx_size;
    char unused_before_mnt_id[96];
    uint64_t stx_mnt_id;
    char unused_after_mnt_id[104];
} linux_statx;

_Static_assert(sizeof(linux_statx) == 256 && offsetof(linux_statx, stx_mnt_id) == 144,
               "linux_statx must have the layout of the kernel's struct statx");

#define MOUNT_CACHE_ENTRIES 32
#define SLOW_OPEN_NS 1000000

typedef enum { MOUNT_UNKNOWN, MOUNT_LOCAL, MOUNT_BLOCKING } mount_kind;

/* Each entry is a mount ID shifted left by two bits, plus a mount_kind. Unlike a device number, a
 * unique mount ID is never reused. The cache is global because mounts belong to the process. */
static _Atomic uint64_t mount_cache[MOUNT_CACHE_ENTRIES];
static atomic_uint mount_count;

static mount_kind
get_mount_kind(uint64_t mount_id)
{
    for (int i = 0; i < MOUNT_CACHE_ENTRIES; i++) {
        uint64_t entry = atomic_load_explicit(&mount_cache[i], memory_order_relaxed);
        if (entry >> 2 == mount_id) {
            return entry & 3;
        }
    }
    return MOUNT_UNKNOWN;
}

static void
add_mount(uint64_t mount_id, mount_kind kind)
{
    mount_cache[mount_count++ % MOUNT_CACHE_ENTRIES] = mount_id << 2 | kind;
}

static void
mark_mount_blocking(uint64_t mount_id)
{
    /* Concurrent probes can add a mount more than once. */
    for (int i = 0; i < MOUNT_CACHE_ENTRIES; i++) {
        uint64_t expected = mount_id << 2 | MOUNT_LOCAL;
        atomic_compare_exchange_strong(&mount_cache[i], &expected, mount_id << 2 | MOUNT_BLOCKING);
    }
    if (get_mount_kind(mount_id) == MOUNT_UNKNOWN) {
        add_mount(mount_id, MOUNT_BLOCKING);
    }
}

/* Queries no server. Returns false if the kernel has no unique ID for the mount. */
static bool
get_cached_status(int fd, linux_statx *status)
{
    unsigned mask = LINUX_STATX_TYPE | LINUX_STATX_SIZE | LINUX_STATX_MNT_ID_UNIQUE;
    int flags = AT_EMPTY_PATH | LINUX_AT_STATX_DONT_SYNC;
    return syscall(__NR_statx, fd, "", flags, mask, status) == 0 &&
           (status->stx_mask & LINUX_STATX_MNT_ID_UNIQUE);
}

bool
rl_mount_probe(int fd)
{
    linux_statx status;
    if (!get_cached_status(fd, &status)) {
        return false;
    }
    mount_kind kind = get_mount_kind(status.stx_mnt_id);
    struct statfs file_system;
    if (kind == MOUNT_UNKNOWN && fstatfs(fd, &file_system) == 0) {
        uint32_t type = (uint32_t)file_system.f_type;
        bool local = type == LINUX_EXT4_MAGIC || type == LINUX_XFS_MAGIC ||
                     type == LINUX_TMPFS_MAGIC || type == LINUX_BTRFS_MAGIC ||
                     type == LINUX_F2FS_MAGIC;
        kind = local ? MOUNT_LOCAL : MOUNT_BLOCKING;
        add_mount(status.stx_mnt_id, kind);
    }
    return kind == MOUNT_LOCAL;
}

static int
get_path_flags(bool follow_symlinks)
{
    return O_PATH | O_CLOEXEC | (follow_symlinks ? 0 : O_NOFOLLOW);
}

void
rl_mount_probe_path(const char *path, bool follow_symlinks)
{
    int fd = open(path, get_path_flags(follow_symlinks));
    if (fd >= 0) {
        rl_mount_probe(fd);
        close(fd);
    }
}

/* Detects an on-access scanner. Before the timer starts, an O_PATH open() has cached the path and
 * grown the descriptor table, so only a scanner makes the real open() sleep. Counting voluntary
 * context switches distinguishes that sleep from preemption on a busy machine. */
typedef struct {
    int64_t start_ns;
    long sleep_count;
} open_timer;

static int64_t
get_time_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static long
get_sleep_count(void)
{
    struct rusage usage;
    return getrusage(RUSAGE_THREAD, &usage) == 0 ? usage.ru_nvcsw : 0;
}

static open_timer
start_open_timer(void)
{
    return (open_timer){get_time_ns(), get_sleep_count()};
}

static void
check_open_timer(const open_timer *timer, uint64_t mount_id)
{
    int saved_errno = errno;
    if (get_time_ns() - timer->start_ns > SLOW_OPEN_NS && get_sleep_count() != timer->sleep_count) {
        mark_mount_blocking(mount_id);
    }
    errno = saved_errno;
}

int
rl_file_open_timed(const char *path, int flags)
{
    /* Creating or truncating a file can be slow without a scanner. */
    int path_fd = (flags & O_ACCMODE) == O_RDONLY ? open(path, get_path_flags(true)) : -1;
    if (path_fd < 0) {
        return open(path, flags, 0666);
    }
    linux_statx status;
    bool is_regular = get_cached_status(path_fd, &status) && S_ISREG(status.stx_mode);
    close(path_fd);
    open_timer timer = start_open_timer();
    int fd = open(path, flags, 0666);
    if (is_regular) {
        check_open_timer(&timer, status.stx_mnt_id);
    }
    return fd;
}

static int
open_if_local(const char *path, int flags, linux_statx *status)
{
    if (mount_count == 0) {
        return -1;
    }
    linux_open_how how = {.flags = (unsigned)flags, .resolve = LINUX_RESOLVE_CACHED};
    int fd = (int)syscall(__NR_openat2, AT_FDCWD, path, &how, sizeof(how));
    if (fd < 0) {
        return -1;
    }
    if (!get_cached_status(fd, status) || get_mount_kind(status->stx_mnt_id) != MOUNT_LOCAL) {
        close(fd);
        return -1;
    }
    return fd;
}

int
rl_file_locate_cached(const char *path, bool follow_symlinks)
{
    linux_statx status;
    return open_if_local(path, get_path_flags(follow_symlinks), &status);
}

int
rl_file_open_cached(const char *path, off_t *size)
{
    /* RESOLVE_CACHED covers only the lookup. The open can still wait for a server or a device, or
     * wake the peer of a FIFO, so check the mount and the file type first. */
    linux_statx status;
    int fd = open_if_local(path, get_path_flags(true), &status);
    if (fd < 0) {
        return -1;
    }
    close(fd);
    if (!S_ISREG(status.stx_mode)) {
        return -1;
    }
    uint64_t mount_id = status.stx_mnt_id;
    open_timer timer = start_open_timer();
    fd = open_if_local(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY, &status);
    check_open_timer(&timer, mount_id);
    if (fd < 0) {
        return -1;
    }
    if (!S_ISREG(status.stx_mode)) { /* The file was replaced between the two opens. */
        close(fd);
        return -1;
    }
    *size = (off_t)status.stx_size;
    return fd;
}

/* Behaves as preadv2() with RWF_NOWAIT. The kernel takes `offset` as a low and a high word. */
static ssize_t
read_without_waiting(int fd, const struct iovec *buffer, int64_t offset)
{
    return syscall(__NR_preadv2, (long)fd, buffer, 1L, (long)offset, (long)(offset >> 32),
                   (long)LINUX_RWF_NOWAIT);
}

ssize_t
rl_file_read_cached(int fd, char *buffer, size_t size, off_t offset)
{
    /* A short read may mean the end of the file, or only the end of the cached range. */
    size_t total = 0;
    ssize_t count = 1;
    while (total < size && count > 0) {
        struct iovec remaining = {buffer + total, size - total};
        count = read_without_waiting(fd, &remaining, offset < 0 ? -1 : offset + (off_t)total);
        total += count > 0 ? (size_t)count : 0;
    }
    if (count < 0 && offset < 0 && total > 0) {
        lseek(fd, -(off_t)total, SEEK_CUR);
    }
    return count < 0 ? -1 : (ssize_t)total;
}

#else

#define UNUSED __attribute__((unused))

bool
rl_mount_probe(UNUSED int fd)
{
    return false;
}

void
rl_mount_probe_path(UNUSED const char *path, UNUSED bool follow_symlinks)
{
}

int
rl_file_open_timed(const char *path, int flags)
{
    return open(path, flags, 0666);
}

int
rl_file_locate_cached(UNUSED const char *path, UNUSED bool follow_symlinks)
{
    return -1;
}

int
rl_file_open_cached(UNUSED const char *path, UNUSED off_t *size)
{
    return -1;
}

ssize_t
rl_file_read_cached(UNUSED int fd, UNUSED char *buffer, UNUSED size_t size, UNUSED off_t offset)
{
    return -1;
}

#endif
