/* Injects a failure into one of the extension's calls. The test build links this file with --wrap
 * for each function here, so the product has no injection code. tests/faults calls it by ctypes. */
#include "python/compat.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <uv.h>

#define EXPORT __attribute__((visibility("default")))
#define SHORT_TRANSFER (-1) /* a failure mode without an errno: transfer only half of the bytes */

static atomic_int countdown, selected_mode, last_mode_count;
static _Atomic(const char *) last_name;

/* Makes the `nth` call from now fail, with its failure mode number `mode`. An `nth` of 0 disarms.
 */
EXPORT void
faults_arm(int nth, int mode)
{
    if (nth > 0) {
        last_mode_count = 0;
    }
    selected_mode = mode;
    countdown = nth;
}

/* Returns the number of failure modes of the call that failed, or 0 if no call has failed. */
EXPORT int
faults_get_mode_count(void)
{
    return last_mode_count;
}

EXPORT const char *
faults_get_name(void)
{
    return last_name;
}

/* Returns 0 if this call should succeed. Otherwise sets errno to the selected element of `modes`
 * and returns that value.
 */
static int
inject_fault(const char *name, const int *modes, size_t count)
{
    if (countdown <= 0 || --countdown != 0) {
        return 0;
    }
    last_name = name;
    last_mode_count = (int)count;
    errno = modes[(size_t)selected_mode % count];
    return errno;
}

#define INJECT_FAULT(name, ...)                     \
    inject_fault(#name, (const int[]){__VA_ARGS__}, \
                 sizeof((const int[]){__VA_ARGS__}) / sizeof(int))

#define WRAPPER(type, name, parameters) \
    type __real_##name parameters;      \
    type __wrap_##name parameters

#define WRAP(type, name, parameters, arguments, failure, ...)                         \
    WRAPPER(type, name, parameters)                                                   \
    {                                                                                 \
        return INJECT_FAULT(name, __VA_ARGS__) ? (failure) : __real_##name arguments; \
    }

#define WRAP_ALLOCATOR(name, parameters, arguments) \
    WRAP(void *, name, parameters, arguments, NULL, ENOMEM)
#define WRAP_OBJECT_FACTORY(name, parameters, arguments) \
    WRAP(PyObject *, name, parameters, arguments, PyErr_NoMemory(), ENOMEM)
#define WRAP_INSERTION(name, parameters, arguments) \
    WRAP(int, name, parameters, arguments, (PyErr_NoMemory(), -1), ENOMEM)
#define WRAP_SYSCALL(name, parameters, arguments, ...) \
    WRAP(int, name, parameters, arguments, -1, __VA_ARGS__)
#define WRAP_LIBUV(name, parameters, arguments, ...) \
    WRAP(int, name, parameters, arguments, -errno, __VA_ARGS__)

/* Returns the size of a short transfer. Datagrams keep `size`, since the kernel never splits one.
 */
static size_t
get_short_size(int fd, size_t size)
{
    int type = SOCK_STREAM;
    getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type});
    return type == SOCK_STREAM ? (size + 1) / 2 : size;
}

/* Wraps a read or write. `parameters` must include `fd` and `size`. */
#define WRAP_TRANSFER(name, parameters, arguments, ...)                            \
    WRAPPER(ssize_t, name, parameters)                                             \
    {                                                                              \
        int mode = INJECT_FAULT(name, SHORT_TRANSFER, EINTR, EAGAIN, __VA_ARGS__); \
        size = mode == SHORT_TRANSFER ? get_short_size(fd, size) : size;           \
        return mode > 0 ? -1 : __real_##name arguments;                            \
    }

/* libcrypto's functions are looked up by name, so the lookup wraps the allocating ones. */
#define WRAP_CONSTRUCTOR(name)                                    \
    static void *(*real_##name)(void);                            \
    static void *failing_##name(void)                             \
    {                                                             \
        return INJECT_FAULT(name, ENOMEM) ? NULL : real_##name(); \
    }

WRAP_CONSTRUCTOR(EVP_MD_CTX_new)
WRAP_CONSTRUCTOR(HMAC_CTX_new)

WRAPPER(int, uv_dlsym, (uv_lib_t * library, const char *name, void **address))
{
    int status = __real_uv_dlsym(library, name, address);
    if (status == 0 && strcmp(name, "EVP_MD_CTX_new") == 0) {
        real_EVP_MD_CTX_new = *address;
        *address = failing_EVP_MD_CTX_new;
    }
    if (status == 0 && strcmp(name, "HMAC_CTX_new") == 0) {
        real_HMAC_CTX_new = *address;
        *address = failing_HMAC_CTX_new;
    }
    return status;
}

/* clang-format off */
WRAP_ALLOCATOR(malloc, (size_t size), (size))
WRAP_ALLOCATOR(calloc, (size_t count, size_t size), (count, size))
WRAP_ALLOCATOR(realloc, (void *old, size_t size), (old, size))
WRAP_ALLOCATOR(PyMem_Malloc, (size_t size), (size))
WRAP_ALLOCATOR(PyMem_Calloc, (size_t count, size_t size), (count, size))
WRAP_ALLOCATOR(PyMem_Realloc, (void *old, size_t size), (old, size))
WRAP_ALLOCATOR(PyMem_RawMalloc, (size_t size), (size))
WRAP_ALLOCATOR(PyMem_RawCalloc, (size_t count, size_t size), (count, size))
WRAP_ALLOCATOR(PyMem_RawRealloc, (void *old, size_t size), (old, size))

WRAP_OBJECT_FACTORY(_PyObject_GC_New, (PyTypeObject *type), (type))
WRAP_OBJECT_FACTORY(_PyObject_GC_NewVar, (PyTypeObject *type, Py_ssize_t size), (type, size))
WRAP_OBJECT_FACTORY(_PyObject_New, (PyTypeObject *type), (type))
WRAP_OBJECT_FACTORY(PyBytes_FromObject, (PyObject *object), (object))
WRAP_OBJECT_FACTORY(PyBytes_FromStringAndSize, (const char *data, Py_ssize_t size), (data, size))
WRAP_OBJECT_FACTORY(PyCMethod_New, (PyMethodDef *def, PyObject *self, PyObject *module, PyTypeObject *type), (def, self, module, type))
WRAP_OBJECT_FACTORY(PyContext_Copy, (PyObject *context), (context))
WRAP_OBJECT_FACTORY(PyContext_CopyCurrent, (void), ())
WRAP_OBJECT_FACTORY(PyContext_New, (void), ())
WRAP_OBJECT_FACTORY(PyDict_Copy, (PyObject *dict), (dict))
WRAP_OBJECT_FACTORY(PyDict_New, (void), ())
WRAP_OBJECT_FACTORY(PyFloat_FromDouble, (double value), (value))
WRAP_OBJECT_FACTORY(PyList_New, (Py_ssize_t size), (size))
WRAP_OBJECT_FACTORY(PyLong_FromSize_t, (size_t value), (value))
WRAP_OBJECT_FACTORY(PyLong_FromSsize_t, (Py_ssize_t value), (value))
WRAP_OBJECT_FACTORY(PyLong_FromUnsignedLongLong, (unsigned long long value), (value))
WRAP_OBJECT_FACTORY(PyMemoryView_FromObject, (PyObject *object), (object))
WRAP_OBJECT_FACTORY(PyMethod_New, (PyObject *function, PyObject *self), (function, self))
WRAP_OBJECT_FACTORY(PySequence_Tuple, (PyObject *object), (object))
WRAP_OBJECT_FACTORY(PyUnicode_FromString, (const char *text), (text))
WRAP_OBJECT_FACTORY(PyUnicode_FromStringAndSize, (const char *text, Py_ssize_t size), (text, size))
WRAP_INSERTION(PyDict_SetItem, (PyObject *dict, PyObject *key, PyObject *value), (dict, key, value))
WRAP_INSERTION(PyList_Append, (PyObject *list, PyObject *item), (list, item))

WRAP_SYSCALL(accept4, (int fd, struct sockaddr *address, socklen_t *size, int flags), (fd, address, size, flags), EINTR, EAGAIN, EMFILE, ENOMEM, ECONNABORTED, ENOSYS)
WRAP_SYSCALL(epoll_create1, (int flags), (flags), EMFILE, ENOMEM)
WRAP_SYSCALL(epoll_ctl, (int set, int operation, int fd, struct epoll_event *event), (set, operation, fd, event), ENOMEM, ENOSPC)
WRAP_SYSCALL(epoll_wait, (int set, struct epoll_event *events, int count, int timeout), (set, events, count, timeout), EINTR, EBADF)
WRAP_SYSCALL(eventfd, (unsigned count, int flags), (count, flags), EMFILE, ENOMEM)
WRAP_SYSCALL(fcntl64, (int fd, int command, long argument), (fd, command, argument), EBADF)
WRAP_SYSCALL(fstat64, (int fd, void *result), (fd, result), ENOMEM)
WRAP_SYSCALL(fstatfs64, (int fd, void *result), (fd, result), ENOMEM)
WRAP_SYSCALL(getpeername, (int fd, struct sockaddr *address, socklen_t *size), (fd, address, size), ENOBUFS)
WRAP_SYSCALL(getsockname, (int fd, struct sockaddr *address, socklen_t *size), (fd, address, size), ENOBUFS)
WRAP_SYSCALL(open64, (const char *path, int flags, mode_t mode), (path, flags, mode), EINTR, EMFILE, ENOMEM, ENOSPC)
WRAP_SYSCALL(pipe, (int ends[2]), (ends), EMFILE)
WRAP_SYSCALL(poll, (struct pollfd *fds, nfds_t count, int timeout), (fds, count, timeout), EINTR, ENOMEM)
WRAP_SYSCALL(ppoll, (struct pollfd *fds, nfds_t count, const void *timeout, const void *mask), (fds, count, timeout, mask), EINTR, ENOMEM)
WRAP_SYSCALL(setsockopt, (int fd, int level, int name, const void *value, socklen_t size), (fd, level, name, value, size), ENOMEM)
WRAP_SYSCALL(shutdown, (int fd, int how), (fd, how), ENOTCONN)
WRAP_SYSCALL(stat64, (const char *path, void *result), (path, result), ENOMEM)
WRAP_LIBUV(uv_async_init, (uv_loop_t *loop, uv_async_t *handle, uv_async_cb callback), (loop, handle, callback), EMFILE)
WRAP_LIBUV(uv_loop_init, (uv_loop_t *loop), (loop), EMFILE, ENOMEM)
WRAP_LIBUV(uv_poll_init, (uv_loop_t *loop, uv_poll_t *handle, int fd), (loop, handle, fd), ENOSPC)

/* syscall() makes openat2, statx, preadv2 and pidfd_open, which a kernel may reject. */
WRAP(long, syscall, (long number, long a, long b, long c, long d, long e, long f), (number, a, b, c, d, e, f), -1, ENOSYS, EPERM, EMFILE)
WRAP(ssize_t, preadv64v2, (int fd, const struct iovec *vectors, int count, off_t offset, int flags), (fd, vectors, count, offset, flags), -1, EINTR, EAGAIN, ENOSYS, EOPNOTSUPP)
WRAP(ssize_t, sendmsg, (int fd, const struct msghdr *message, int flags), (fd, message, flags), -1, EINTR, EAGAIN, EPIPE, ENOMEM)
WRAP(ssize_t, writev, (int fd, const struct iovec *vectors, int count), (fd, vectors, count), -1, EINTR, EAGAIN, EPIPE)

WRAP_TRANSFER(read, (int fd, void *data, size_t size), (fd, data, size), EIO)
WRAP_TRANSFER(write, (int fd, const void *data, size_t size), (fd, data, size), ENOSPC, EPIPE)
WRAP_TRANSFER(send, (int fd, const void *data, size_t size, int flags), (fd, data, size, flags), EPIPE, ENOMEM)
WRAP_TRANSFER(sendto, (int fd, const void *data, size_t size, int flags, const struct sockaddr *to, socklen_t to_size), (fd, data, size, flags, to, to_size), ENOMEM)
WRAP_TRANSFER(recvfrom, (int fd, void *data, size_t size, int flags, struct sockaddr *from, socklen_t *from_size), (fd, data, size, flags, from, from_size), ECONNRESET, ENOMEM)
/* clang-format on */
