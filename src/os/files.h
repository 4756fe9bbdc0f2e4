/* files.h: file calls that the kernel serves from memory. Any thread, no GIL needed.
 *
 * A failure of a "cached" call means only that the caller must use a worker. The calls always fail
 * on systems other than Linux, and where a kernel or a container refuses a system call. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/stat.h>
#include <sys/types.h>

/* May block. Returns whether `fd` is on a local mount: no server, daemon or on-access scanner is
 * known to delay it. The result is cached, and the "cached" calls use only local mounts. */
bool rl_mount_probe(int fd);

/* May block. Calls rl_mount_probe() for the mount of `path`. */
void rl_mount_probe_path(const char *path, bool follow_symlinks);

/* May block. Behaves as open(), and marks the mount as not local if a scanner delays the call. */
int rl_file_open_timed(const char *path, int flags);

/* Returns a descriptor for `path` that supports only fstat(), or -1. */
int rl_file_locate_cached(const char *path, bool follow_symlinks);

/* Returns a non-blocking descriptor for reading the regular file at `path`, or -1. An on-access
 * scanner can block this call once per mount, so the caller must release the GIL. */
int rl_file_open_cached(const char *path, off_t *size);

/* Reads `size` bytes, or up to the end of the file, if all of them are in memory. Otherwise it
 * consumes nothing and returns -1. A negative `offset` selects the descriptor's own offset. */
ssize_t rl_file_read_cached(int fd, char *buffer, size_t size, off_t offset);
