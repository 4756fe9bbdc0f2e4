/* read.c: reading a whole file, on the loop's thread if the file is cached. */
#include "fs/fs.h"

#include "os/files.h"
#include "pool/pool.h"

/* The maximum size that the loop's thread reads, or copies from a worker's buffer. */
#define MAX_INLINE_BYTES ((size_t)256 * 1024)
#define INITIAL_CAPACITY_BYTES ((size_t)16 * 1024)

typedef struct {
    rl_path_job base;
    size_t length, capacity;
    /* The data is in `large_bytes` if that is set, and otherwise in `small_buffer`. */
    char *small_buffer;
    PyObject *large_bytes;
} read_job;

/* Needs the GIL. Moves the data into a bytes object that can become the result. */
static int
reserve_large_bytes(read_job *job, size_t capacity)
{
    if (job->large_bytes != NULL) {
        _PyBytes_Resize(&job->large_bytes, (Py_ssize_t)capacity);
    }
    else {
        job->large_bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)capacity);
        if (job->large_bytes != NULL && job->length > 0) {
            memcpy(PyBytes_AS_STRING(job->large_bytes), job->small_buffer, job->length);
        }
    }
    job->capacity = capacity;
    return job->large_bytes == NULL ? -1 : 0;
}

/* Worker thread. Takes the GIL to allocate a large result, so that the loop need not copy it. */
static int
reserve_buffer(read_job *job, rl_worker *worker, size_t capacity)
{
    if (capacity > MAX_INLINE_BYTES || job->large_bytes != NULL) {
        rl_worker_attach(worker);
        int status = reserve_large_bytes(job, capacity);
        PyErr_Clear();
        rl_worker_detach(worker);
        return status < 0 ? -ENOMEM : 0;
    }
    char *new_buffer = realloc(job->small_buffer, capacity);
    if (new_buffer == NULL) {
        return -ENOMEM;
    }
    job->small_buffer = new_buffer;
    job->capacity = capacity;
    return 0;
}

static int
read_to_end(read_job *job, rl_worker *worker, const rl_file *file)
{
    /* One extra byte detects the end of the file without another reallocation. */
    uint64_t capacity = file->size > 0 ? (uint64_t)file->size + 1 : INITIAL_CAPACITY_BYTES;
    while (job->length == job->capacity) {
        capacity = Py_MAX(capacity, job->length + job->length / 2 + 1);
        int status =
            capacity > PY_SSIZE_T_MAX ? -ENOMEM : reserve_buffer(job, worker, (size_t)capacity);
        if (status < 0) {
            return status;
        }
        char *buffer =
            job->large_bytes != NULL ? PyBytes_AS_STRING(job->large_bytes) : job->small_buffer;
        Py_ssize_t read_size =
            rl_file_read(&job->base.base, file, buffer + job->length, job->capacity - job->length);
        if (read_size < 0) {
            return (int)read_size;
        }
        job->length += (size_t)read_size;
    }
    return 0;
}

static rl_job *
read_run(rl_job *base, rl_worker *worker)
{
    read_job *job = (read_job *)base;
    rl_file file;
    if (rl_job_should_stop(base)) {
        return base;
    }
    job->base.is_stream = rl_file_is_stream(PyBytes_AS_STRING(job->base.path));
    if (!job->base.is_stream && rl_path_job_open(&job->base, &file, O_RDONLY)) {
        job->base.error = read_to_end(job, worker, &file);
        close(file.fd);
    }
    return base;
}

static PyObject *
read_get_result(rl_job *base)
{
    read_job *job = (read_job *)base;
    if (job->base.is_stream) {
        Py_RETURN_NONE;
    }
    if (job->base.error == -ENOMEM) {
        return PyErr_NoMemory();
    }
    if (rl_path_job_check(&job->base) < 0) {
        return NULL;
    }
    if (job->large_bytes == NULL) {
        return PyBytes_FromStringAndSize(job->small_buffer, (Py_ssize_t)job->length);
    }
    return _PyBytes_Resize(&job->large_bytes, (Py_ssize_t)job->length) < 0
               ? NULL
               : Py_NewRef(job->large_bytes);
}

static void
read_clear(rl_job *base)
{
    read_job *job = (read_job *)base;
    rl_path_job_clear(base);
    free(job->small_buffer);
    job->small_buffer = NULL;
    Py_CLEAR(job->large_bytes);
}

static const rl_job_kind read_kind = {
    .name = "read_bytes",
    .size = sizeof(read_job),
    .run = read_run,
    .result = read_get_result,
    .clear = read_clear,
};

/* Loop thread. Returns the contents. NULL without an exception means that a worker is needed. */
static PyObject *
read_from_memory(const char *path)
{
    off_t size;
    int fd;
    Py_BEGIN_ALLOW_THREADS
    fd = rl_file_open_cached(path, &size);
    Py_END_ALLOW_THREADS
    if (fd < 0) {
        return NULL;
    }
    PyObject *data = size > (off_t)MAX_INLINE_BYTES ? NULL : PyBytes_FromStringAndSize(NULL, size);
    if (data != NULL && rl_file_read_cached(fd, PyBytes_AS_STRING(data), (size_t)size, 0) != size) {
        Py_CLEAR(data);
    }
    close(fd); /* A worker reopens the file, so that queued jobs cannot exhaust descriptors. */
    return data;
}

/* Implements read_file(pool, path, try_memory). */
static PyObject *
read_file(PyObject *module, PyObject *const *args, Py_ssize_t nargs)
{
    if (rl_check_argument_count(nargs, 3) < 0) {
        return NULL;
    }
    rl_path_job *job = rl_path_job_new(PyModule_GetState(module), args[0], &read_kind, args[1]);
    if (job == NULL || rl_path_job_audit(job, "r", O_RDONLY) < 0) {
        Py_XDECREF(job);
        return NULL;
    }
    PyObject *data = args[2] == Py_True ? read_from_memory(PyBytes_AS_STRING(job->path)) : NULL;
    if (data == NULL && !PyErr_Occurred()) {
        return rl_job_start(&job->base);
    }
    Py_DECREF(job);
    return data;
}

PyMethodDef rl_read_functions[] = {
    {"read_file", RL_METHOD(read_file), METH_FASTCALL,
     "Return a file's bytes, or a future of them. The future's result is None for a stream."},
    {NULL, NULL, 0, NULL},
};
