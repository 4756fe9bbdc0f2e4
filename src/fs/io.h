/* io.h: file I/O inside a job, and the base struct of jobs that take a path.
 *
 * The functions that take a job run on its worker without the GIL. They block, but return
 * -ECANCELED once the job should stop. Failures are negative errno values. */
#pragma once

#include "os/file_access.h"
#include "pool/job.h"

/* Reads `size` bytes, or up to the end of the file. */
Py_ssize_t rl_file_read(rl_job *job, const rl_file *file, char *buffer, size_t size);

/* Writes all of `data`. Can be cancelled only while it waits for the reader of a stream. */
int rl_file_write(rl_job *job, const rl_file *file, const char *data, size_t size);

int rl_file_close(int fd);

typedef struct {
    rl_job base;
    PyObject *filename; /* the str or bytes that an OSError reports */
    PyObject *path;     /* `filename`, encoded by rl_file_encode_name() */
    int error;          /* a negative errno value */
    bool is_stream; /* `path` is a stream, which the job skips because it could block a worker */
    bool opened;    /* as in the built-in open(), only errors from opening name the file */
} rl_path_job;

/* Needs the GIL. Returns a job whose struct begins with rl_path_job, or NULL with an exception. */
void *rl_path_job_new(rl_state *state, PyObject *pool, const rl_job_kind *kind, PyObject *path);

/* Needs the GIL. Raises the audit event of the built-in open(). */
int rl_path_job_audit(rl_path_job *job, const char *mode, int flags);

/* Worker thread. Returns whether the file was opened, and records the error if not. */
bool rl_path_job_open(rl_path_job *job, rl_file *file, int flags);

/* Needs the GIL. Returns 0, or raises `job->error` and returns -1. */
int rl_path_job_check(rl_path_job *job);
void rl_path_job_clear(rl_job *job);
