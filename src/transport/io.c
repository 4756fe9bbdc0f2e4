#include "transport/io.h"
#include "python/views.h"

rl_io_status
rl_io_classify_method(PyObject *result)
{
    if (result != NULL) {
        return RL_DONE;
    }
    if (!PyErr_ExceptionMatches(PyExc_BlockingIOError) &&
        !PyErr_ExceptionMatches(PyExc_InterruptedError)) {
        return RL_FAILED;
    }
    PyErr_Clear();
    return RL_WOULD_BLOCK;
}

/* Steals `number`, which may be NULL. Returns -1 if it is negative or exceeds INT_MAX. */
static int
convert_to_int(PyObject *number, int error_value)
{
    long value = number == NULL ? -1 : PyLong_AsLong(number);
    Py_XDECREF(number);
    if (value == -1 && PyErr_Occurred()) {
        return error_value;
    }
    return value < 0 || value > INT_MAX ? -1 : (int)value;
}

static int
call_fileno(rl_state *state, PyObject *file, bool is_unpatched)
{
    return convert_to_int(is_unpatched
                              ? PyObject_Vectorcall(state->stdlib.socket_fileno, &file, 1, NULL)
                              : rl_call_method(state->names.fileno, file),
                          -2);
}

rl_endpoint
rl_socket_get_endpoint(rl_state *state, PyObject *sock)
{
    bool is_unpatched = rl_is_unpatched_socket(state, sock);
    int fd = call_fileno(state, sock, is_unpatched);
    if (RL_UNLIKELY(fd < -1)) {
        PyErr_Clear();
    }
    return (rl_endpoint){Py_MAX(fd, -1), false, is_unpatched ? NULL : sock};
}

static ssize_t
read_natively(rl_endpoint source, char *buffer, size_t size, rl_address *sender)
{
    if (source.pipe) {
        return rl_pipe_read(source.fd, buffer, size);
    }
    return rl_socket_receive(source.fd, buffer, size, sender ? &sender->any : NULL,
                             sender ? &sender->size : NULL);
}

int
rl_read_buffer_open(rl_read_buffer *read_buffer, rl_loop *loop, size_t size, bool is_large)
{
    *read_buffer = (rl_read_buffer){0};
    if (!is_large && size <= RL_READ_SIZE) {
        read_buffer->buffer = rl_loop_acquire_scratch(loop);
    }
    else {
        read_buffer->bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
        read_buffer->buffer =
            read_buffer->bytes == NULL ? NULL : PyBytes_AS_STRING(read_buffer->bytes);
    }
    return read_buffer->buffer == NULL ? -1 : 0;
}

PyObject *
rl_read_buffer_close(rl_read_buffer *read_buffer, rl_loop *loop, Py_ssize_t count)
{
    if (read_buffer->bytes == NULL) {
        read_buffer->bytes =
            count < 0 ? NULL : PyBytes_FromStringAndSize(read_buffer->buffer, count);
        rl_loop_release_scratch(loop, read_buffer->buffer);
    }
    else if (count < 0) {
        Py_CLEAR(read_buffer->bytes);
    }
    else {
        _PyBytes_Resize(&read_buffer->bytes, count);
    }
    return read_buffer->bytes;
}

rl_io_status
rl_read_bytes(rl_loop *loop, rl_endpoint source, size_t size, bool *is_large, rl_address *sender,
              PyObject **data)
{
    *data = NULL;
    if (RL_UNLIKELY(rl_virtual_has_hooks(&loop->virtual)) && !source.pipe &&
        rl_virtual_limit_read(loop, source.fd, &size) < 0) {
        return RL_FAILED;
    }
    if (RL_UNLIKELY(source.custom != NULL)) {
        PyObject *result =
            source.pipe
                ? PyObject_CallMethod(source.custom, "read", "in", source.fd, (Py_ssize_t)size)
                : PyObject_CallMethod(source.custom, "recv", "n", (Py_ssize_t)size);
        *data = result == NULL ? NULL : PyBytes_FromObject(result);
        Py_XDECREF(result);
        return rl_io_classify_method(*data);
    }
    rl_read_buffer read_buffer;
    if (rl_read_buffer_open(&read_buffer, loop, size, *is_large) < 0) {
        return RL_FAILED;
    }
    ssize_t count = read_natively(source, read_buffer.buffer, size, sender);
    rl_io_status io_status = rl_io_classify_syscall(count);
    *data = rl_read_buffer_close(&read_buffer, loop, count);
    if (io_status == RL_DONE) {
        *is_large = count >= RL_LARGE_READ_BYTES;
    }
    return io_status == RL_DONE && *data == NULL ? RL_FAILED : io_status;
}

/* Steals `result`, which may be NULL. */
static rl_io_status
parse_byte_count(PyObject *result, Py_ssize_t *count)
{
    rl_io_status io_status = rl_io_classify_method(result);
    if (io_status != RL_DONE) {
        return io_status;
    }
    *count = rl_result_to_count(result);
    return *count < 0 ? RL_FAILED : RL_DONE;
}

rl_io_status
rl_read_into(rl_loop *loop, rl_endpoint source, PyObject *buffer, Py_ssize_t *received_size)
{
    if (RL_UNLIKELY(source.custom != NULL)) {
        return parse_byte_count(PyObject_CallMethod(source.custom, "recv_into", "(O)", buffer),
                                received_size);
    }
    Py_buffer view;
    if (rl_view_acquire_destination(buffer, &view) < 0) {
        return RL_FAILED;
    }
    size_t size = (size_t)view.len;
    if (RL_UNLIKELY(rl_virtual_has_hooks(&loop->virtual)) &&
        rl_virtual_limit_read(loop, source.fd, &size) < 0) {
        PyBuffer_Release(&view);
        return RL_FAILED;
    }
    *received_size = size == 0 ? 0 : read_natively(source, view.buf, size, NULL);
    rl_io_status io_status = rl_io_classify_syscall(*received_size);
    PyBuffer_Release(&view);
    return io_status;
}

/* Returns the concatenation of `vectors`, truncated to RL_READ_SIZE bytes. */
static PyObject *
join_vectors(const struct iovec *vectors, int vector_count)
{
    size_t size = 0;
    for (int i = 0; i < vector_count; i++) {
        size += Py_MIN(vectors[i].iov_len, RL_READ_SIZE - size);
    }
    PyObject *joined = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
    for (size_t copied_size = 0; joined != NULL && copied_size < size; vectors++) {
        size_t copy_size = Py_MIN(vectors->iov_len, size - copied_size);
        if (copy_size > 0) {
            memcpy(PyBytes_AS_STRING(joined) + copied_size, vectors->iov_base, copy_size);
        }
        copied_size += copy_size;
    }
    return joined;
}

/* The method receives a copy, because it could retain its argument or free the original data. */
static rl_io_status
send_by_method(rl_endpoint target, const struct iovec *vectors, int vector_count, bool use_sendmsg,
               Py_ssize_t *sent_size)
{
    PyObject *data = join_vectors(vectors, vector_count);
    if (data == NULL) {
        return RL_FAILED;
    }
    PyObject *result;
    if (use_sendmsg) {
        result = PyObject_CallMethod(target.custom, "sendmsg", "([O])", data);
    }
    else if (target.pipe) {
        result = PyObject_CallMethod(target.custom, "write", "iO", target.fd, data);
    }
    else {
        result = PyObject_CallMethod(target.custom, "send", "(O)", data);
    }
    rl_io_status io_status = parse_byte_count(result, sent_size);
    *sent_size = Py_MIN(*sent_size, PyBytes_GET_SIZE(data));
    Py_DECREF(data);
    return io_status;
}

rl_io_status
rl_send(rl_endpoint target, struct iovec *vectors, int vector_count, bool use_sendmsg,
        size_t *sent_size)
{
    ssize_t result = 0;
    rl_io_status io_status;
    if (RL_UNLIKELY(target.custom != NULL)) {
        io_status = send_by_method(target, vectors, vector_count, use_sendmsg, &result);
    }
    else {
        result = target.pipe ? rl_pipe_write(target.fd, vectors, vector_count)
                             : rl_socket_send(target.fd, vectors, vector_count);
        io_status = rl_io_classify_syscall(result);
    }
    *sent_size = io_status == RL_DONE ? (size_t)result : 0;
    return io_status;
}

int
rl_file_get_descriptor(rl_state *state, PyObject *file)
{
    return call_fileno(state, file, rl_is_unpatched_socket(state, file));
}

int
rl_socket_get_attribute(rl_state *state, PyObject *sock, const char *name)
{
    if (rl_is_exact_socket(state, sock)) {
        for (PyMemberDef *member = Py_TYPE(sock)->tp_base->tp_members; member && member->name;
             member++) {
            if (strcmp(member->name, name) == 0) {
                return convert_to_int(PyMember_GetOne((const char *)sock, member), -2);
            }
        }
    }
    return convert_to_int(PyObject_GetAttrString(sock, name), -2);
}
