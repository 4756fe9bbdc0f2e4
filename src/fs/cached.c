/* cached.c: Python bindings for os/files.h. A result of None means that a worker is needed. */
#include "fs/fs.h"

#include "os/files.h"

PyObject *
rl_file_to_python(int fd)
{
    rl_file_set_blocking(fd);
    PyObject *result = PyLong_FromSsize_t(fd);
    if (result == NULL) {
        close(fd);
    }
    return result;
}

static PyObject *
open_cached(PyObject *Py_UNUSED(module), PyObject *filename)
{
    PyObject *path;
    if (!PyUnicode_FSConverter(filename, &path)) {
        return NULL;
    }
    off_t file_size;
    int fd;
    Py_BEGIN_ALLOW_THREADS
    fd = rl_file_open_cached(PyBytes_AS_STRING(path), &file_size);
    Py_END_ALLOW_THREADS
    Py_DECREF(path);
    return fd < 0 ? Py_NewRef(Py_None) : rl_file_to_python(fd);
}

static PyObject *
read_cached(PyObject *Py_UNUSED(module), PyObject *args)
{
    int fd;
    Py_buffer buffer;
    long long offset;
    if (!PyArg_ParseTuple(args, "iLw*", &fd, &offset, &buffer)) {
        return NULL;
    }
    ssize_t read_size = rl_file_read_cached(fd, buffer.buf, (size_t)buffer.len, (off_t)offset);
    PyBuffer_Release(&buffer);
    return read_size < 0 ? Py_NewRef(Py_None) : PyLong_FromSsize_t(read_size);
}

/* Returns up to `size` bytes, or None if they are not all in memory. */
static PyObject *
read_into_bytes(int fd, off_t offset, Py_ssize_t size)
{
    PyObject *data = PyBytes_FromStringAndSize(NULL, size);
    if (data == NULL) {
        return NULL;
    }
    ssize_t read_size = rl_file_read_cached(fd, PyBytes_AS_STRING(data), (size_t)size, offset);
    if (read_size < 0) {
        Py_DECREF(data);
        Py_RETURN_NONE;
    }
    return _PyBytes_Resize(&data, read_size) < 0 ? NULL : data;
}

static PyObject *
read_cached_bytes(PyObject *Py_UNUSED(module), PyObject *args)
{
    int fd;
    long long offset;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "iLn", &fd, &offset, &size)) {
        return NULL;
    }
    return size < 0 ? Py_NewRef(Py_None) : read_into_bytes(fd, (off_t)offset, size);
}

static PyObject *
read_cached_to_end(PyObject *Py_UNUSED(module), PyObject *args)
{
    int fd;
    Py_ssize_t max_size;
    if (!PyArg_ParseTuple(args, "in", &fd, &max_size)) {
        return NULL;
    }
    struct stat file_status;
    off_t start_offset = lseek(fd, 0, SEEK_CUR);
    if (start_offset < 0 || fstat(fd, &file_status) < 0 ||
        file_status.st_size - start_offset >= max_size) {
        Py_RETURN_NONE;
    }
    /* The extra byte is filled only if the file has grown, in which case a worker reads it. */
    Py_ssize_t capacity = (Py_ssize_t)Py_MAX(file_status.st_size - start_offset, 0) + 1;
    PyObject *data = read_into_bytes(fd, -1, capacity);
    if (data != NULL && data != Py_None && PyBytes_GET_SIZE(data) == capacity) {
        lseek(fd, start_offset, SEEK_SET);
        Py_SETREF(data, Py_NewRef(Py_None));
    }
    return data;
}

static PyObject *
stat_cached(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *path, *fstat_function;
    int follow_symlinks;
    if (!PyArg_ParseTuple(args, "O&pO", PyUnicode_FSConverter, &path, &follow_symlinks,
                          &fstat_function)) {
        return NULL;
    }
    int fd = rl_file_locate_cached(PyBytes_AS_STRING(path), follow_symlinks);
    Py_DECREF(path);
    if (fd < 0) {
        Py_RETURN_NONE;
    }
    PyObject *result = PyObject_CallFunction(fstat_function, "i", fd);
    close(fd);
    return result;
}

static PyObject *
probe_mount(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *path;
    int follow_symlinks;
    if (!PyArg_ParseTuple(args, "O&p", PyUnicode_FSConverter, &path, &follow_symlinks)) {
        return NULL;
    }
    Py_BEGIN_ALLOW_THREADS
    rl_mount_probe_path(PyBytes_AS_STRING(path), follow_symlinks);
    Py_END_ALLOW_THREADS
    Py_DECREF(path);
    Py_RETURN_NONE;
}

static PyObject *
is_local(PyObject *Py_UNUSED(module), PyObject *file)
{
    int fd = PyObject_AsFileDescriptor(file);
    if (fd < 0) {
        return NULL;
    }
    bool is_local_mount;
    Py_BEGIN_ALLOW_THREADS
    is_local_mount = rl_mount_probe(fd);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(is_local_mount);
}

static PyMethodDef functions[] = {
    {"open_cached", open_cached, METH_O,
     "Return a read-only descriptor for filename, or None if opening could block."},
    {"read_cached", read_cached, METH_VARARGS,
     "Read from fd into buffer. Return the byte count, or None if the read could block."},
    {"read_cached_bytes", read_cached_bytes, METH_VARARGS,
     "Return up to size bytes from fd at offset, or None if the read could block."},
    {"read_cached_to_end", read_cached_to_end, METH_VARARGS,
     "Return the rest of fd if it is cached and shorter than max_size, or else None."},
    {"stat_cached", stat_cached, METH_VARARGS,
     "Return fstat_function(fd) for path, or None if the lookup could block."},
    {"probe_mount", probe_mount, METH_VARARGS, "Cache whether a path's mount is local. May block."},
    {"is_local", is_local, METH_O, "Return whether a descriptor's mount is local. May block."},
    {NULL, NULL, 0, NULL},
};

int
rl_fs_exec(PyObject *module)
{
    if (PyModule_AddFunctions(module, functions) < 0 ||
        PyModule_AddFunctions(module, rl_read_functions) < 0 ||
        PyModule_AddFunctions(module, rl_stream_functions) < 0) {
        return -1;
    }
    return PyModule_AddFunctions(module, rl_write_functions);
}
