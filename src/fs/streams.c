/* streams.c: Python bindings for calls that never wait for the peer of a stream. */
#include "fs/fs.h"

#include "os/file_streams.h"

static PyObject *
raise_errno(Py_ssize_t negative_errno, PyObject *filename)
{
    errno = (int)-negative_errno;
    return PyErr_SetFromErrnoWithFilenameObject(PyExc_OSError, filename);
}

static PyObject *
open_nonblocking(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *filename;
    int flags;
    if (!PyArg_ParseTuple(args, "Oi", &filename, &flags)) {
        return NULL;
    }
    PyObject *path = rl_file_encode_name(filename);
    if (path == NULL) {
        return NULL;
    }
    rl_file file;
    int status;
    Py_BEGIN_ALLOW_THREADS
    status = rl_file_open(&file, PyBytes_AS_STRING(path), flags);
    Py_END_ALLOW_THREADS
    Py_DECREF(path);
    if (status == -EAGAIN) {
        Py_RETURN_NONE;
    }
    return status < 0 ? raise_errno(status, filename) : rl_file_to_python(file.fd);
}

static PyObject *
wait_for_stream(PyObject *Py_UNUSED(module), PyObject *args)
{
    rl_file file = {0};
    int for_writing, timeout_ms;
    if (!PyArg_ParseTuple(args, "ipi", &file.fd, &for_writing, &timeout_ms)) {
        return NULL;
    }
    if (file.fd < 0) {
        return raise_errno(-EBADF, NULL);
    }
    PyThreadState *thread_state = timeout_ms > 0 ? PyEval_SaveThread() : NULL;
    int ready = rl_file_wait(&file, for_writing, Py_MAX(timeout_ms, 0));
    if (thread_state != NULL) {
        PyEval_RestoreThread(thread_state);
    }
    return ready < 0 ? raise_errno(ready, NULL) : PyBool_FromLong(ready);
}

static PyObject *
read_nowait(PyObject *Py_UNUSED(module), PyObject *args)
{
    int fd;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "in", &fd, &size)) {
        return NULL;
    }
    if (size < 0) {
        return raise_errno(-EINVAL, NULL);
    }
    PyObject *data = PyBytes_FromStringAndSize(NULL, size);
    if (data == NULL) {
        return NULL;
    }
    Py_ssize_t transferred_size =
        rl_stream_transfer(fd, PyBytes_AS_STRING(data), (size_t)size, false);
    if (transferred_size < 0) {
        Py_DECREF(data);
        return transferred_size == -EAGAIN ? Py_NewRef(Py_None)
                                           : raise_errno(transferred_size, NULL);
    }
    return _PyBytes_Resize(&data, transferred_size) < 0 ? NULL : data;
}

static PyObject *
write_nowait(PyObject *Py_UNUSED(module), PyObject *args)
{
    int fd;
    Py_buffer data;
    if (!PyArg_ParseTuple(args, "iy*", &fd, &data)) {
        return NULL;
    }
    Py_ssize_t transferred_size = rl_stream_transfer(fd, data.buf, (size_t)data.len, true);
    PyBuffer_Release(&data);
    if (transferred_size == -EAGAIN) {
        Py_RETURN_NONE;
    }
    return transferred_size < 0 ? raise_errno(transferred_size, NULL)
                                : PyLong_FromSsize_t(transferred_size);
}

PyMethodDef rl_stream_functions[] = {
    {"open_nonblocking", open_nonblocking, METH_VARARGS,
     "Return a blocking descriptor, or None if open() would wait for a FIFO's reader or a lease."},
    {"wait_for_stream", wait_for_stream, METH_VARARGS,
     "Return whether a descriptor became ready within a timeout in milliseconds."},
    {"read_nowait", read_nowait, METH_VARARGS, "Return bytes, or None if the read would block."},
    {"write_nowait", write_nowait, METH_VARARGS,
     "Return the byte count, or None if the write would block."},
    {NULL, NULL, 0, NULL},
};
