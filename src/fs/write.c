/* write.c: writing a whole file. A job that has started completes even if it is cancelled. */
#include "fs/fs.h"

#define WRITE_FLAGS (O_WRONLY | O_CREAT | O_TRUNC)

typedef struct {
    rl_path_job base;
    Py_buffer data;
} write_job;

static rl_job *
write_run(rl_job *base, rl_worker *Py_UNUSED(worker))
{
    write_job *job = (write_job *)base;
    rl_file file;
    job->base.is_stream = rl_file_is_stream(PyBytes_AS_STRING(job->base.path));
    if (!job->base.is_stream && rl_path_job_open(&job->base, &file, WRITE_FLAGS)) {
        int write_status = rl_file_write(base, &file, job->data.buf, (size_t)job->data.len);
        int close_status = rl_file_close(file.fd);
        job->base.error = write_status < 0 ? write_status : close_status;
    }
    return base;
}

static PyObject *
write_get_result(rl_job *base)
{
    write_job *job = (write_job *)base;
    if (job->base.is_stream) {
        Py_RETURN_NONE;
    }
    return rl_path_job_check(&job->base) < 0 ? NULL : PyLong_FromSsize_t(job->data.len);
}

static void
write_clear(rl_job *base)
{
    rl_path_job_clear(base);
    PyBuffer_Release(&((write_job *)base)->data);
}

static const rl_job_kind write_kind = {
    .name = "write_bytes",
    .size = sizeof(write_job),
    .run = write_run,
    .result = write_get_result,
    .clear = write_clear,
};

static PyObject *
write_file(PyObject *module, PyObject *args)
{
    PyObject *pool, *path, *data;
    if (!PyArg_ParseTuple(args, "OOO", &pool, &path, &data)) {
        return NULL;
    }
    write_job *job = rl_path_job_new(PyModule_GetState(module), pool, &write_kind, path);
    if (job == NULL || PyObject_GetBuffer(data, &job->data, PyBUF_SIMPLE) < 0 ||
        rl_path_job_audit(&job->base, "w", WRITE_FLAGS) < 0) {
        Py_XDECREF(job);
        return NULL;
    }
    return rl_job_start(&job->base.base);
}

PyMethodDef rl_write_functions[] = {
    {"write_file", write_file, METH_VARARGS,
     "Write a file on a pool. The future's result is the size, or None for a stream."},
    {NULL, NULL, 0, NULL},
};
