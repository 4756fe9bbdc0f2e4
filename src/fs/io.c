#include "fs/io.h"

#include "os/threads.h"

/* The maximum read size and wait between two checks for cancellation. */
#define CHUNK_BYTES ((size_t)4 * 1024 * 1024)
#define POLL_TIMEOUT_MS 50
#define OPEN_RETRY_MS 5
/* macOS refuses a write of 2 GiB or more. */
#define MAX_WRITE_BYTES ((size_t)1024 * 1024 * 1024)

static int
open_file(rl_job *job, rl_file *file, const char *path, int flags)
{
    for (;;) {
        int status = rl_file_open(file, path, flags);
        if (status != -EAGAIN) {
            return status;
        }
        if (rl_job_should_stop(job)) {
            return -ECANCELED;
        }
        uv_sleep(OPEN_RETRY_MS);
    }
}

static int
wait_until_ready(rl_job *job, const rl_file *file, bool for_writing)
{
    do {
        int ready = rl_file_wait(file, for_writing, POLL_TIMEOUT_MS);
        if (ready != 0) {
            return Py_MIN(ready, 0);
        }
    } while (!rl_job_should_stop(job));
    return -ECANCELED;
}

Py_ssize_t
rl_file_read(rl_job *job, const rl_file *file, char *buffer, size_t size)
{
    size_t total_size = 0;
    /* Until a writer opens it, a FIFO reads as end of file but does not poll as ready. */
    bool should_wait = !file->positional;
    while (total_size < size) {
        int status = should_wait ? wait_until_ready(job, file, false) : 0;
        if (status < 0 || rl_job_should_stop(job)) {
            return status < 0 ? status : -ECANCELED;
        }
        ssize_t read_size =
            read(file->fd, buffer + total_size, Py_MIN(size - total_size, CHUNK_BYTES));
        if (read_size == 0) {
            break;
        }
        if (read_size < 0 && errno != EINTR && errno != EAGAIN) {
            return -errno;
        }
        should_wait = read_size < 0 || (RL_WINDOWS && !file->positional); /* Windows reads block. */
        total_size += read_size < 0 ? 0 : (size_t)read_size;
    }
    return (Py_ssize_t)total_size;
}

int
rl_file_write(rl_job *job, const rl_file *file, const char *data, size_t size)
{
    while (size > 0) {
        ssize_t written_size = write(file->fd, data, Py_MIN(size, MAX_WRITE_BYTES));
        int status = 0;
        if (written_size > 0) {
            data += written_size;
            size -= (size_t)written_size;
        }
        else if (written_size == 0) {
            status = -EIO; /* Retrying without progress would loop forever. */
        }
        else if (errno != EINTR) {
            status = errno == EAGAIN ? wait_until_ready(job, file, true) : -errno;
        }
        if (status < 0) {
            return status;
        }
    }
    return 0;
}

int
rl_file_close(int fd)
{
    /* close() releases the descriptor even when it fails with EINTR. */
    return close(fd) < 0 && errno != EINTR ? -errno : 0;
}

void *
rl_path_job_new(rl_state *state, PyObject *pool, const rl_job_kind *kind, PyObject *path)
{
    rl_path_job *job = rl_job_new(state, pool, kind);
    if (job == NULL) {
        return NULL;
    }
    job->filename = PyOS_FSPath(path);
    job->path = job->filename == NULL ? NULL : rl_file_encode_name(job->filename);
    if (job->path == NULL) {
        Py_CLEAR(job);
    }
    return job;
}

int
rl_path_job_audit(rl_path_job *job, const char *mode, int flags)
{
    return PySys_Audit("open", "Osi", job->filename, mode, flags | RL_OPEN_FLAGS);
}

bool
rl_path_job_open(rl_path_job *job, rl_file *file, int flags)
{
    job->error = open_file(&job->base, file, PyBytes_AS_STRING(job->path), flags);
    job->opened = job->error == 0;
    return job->opened;
}

int
rl_path_job_check(rl_path_job *job)
{
    if (job->error == 0) {
        return 0;
    }
    errno = -job->error;
    PyErr_SetFromErrnoWithFilenameObject(PyExc_OSError, job->opened ? NULL : job->filename);
    return -1;
}

void
rl_path_job_clear(rl_job *job)
{
    Py_CLEAR(((rl_path_job *)job)->filename);
    Py_CLEAR(((rl_path_job *)job)->path);
}
