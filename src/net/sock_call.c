/* The awaitable behind the sock_* coroutines. It attempts the operation when first awaited,
 * and again each time the socket is ready, until the operation completes. */
#include "net/net.h"
#include "transport/transport.h"

typedef struct sock_call sock_call;

/* On RL_DONE, sets `result` to a new reference. */
typedef rl_io_status (*attempt_function)(sock_call *self, PyObject **result);

struct sock_call {
    PyObject_HEAD
    rl_loop *loop;
    PyObject *sock, *argument;
    PyObject *future; /* NULL until an attempt would block */
    attempt_function attempt;
    rl_direction direction;
    int watched_fd; /* -1 unless the call is waiting */
    size_t sent_size;
};

static rl_endpoint
get_endpoint(sock_call *self)
{
    return rl_socket_get_endpoint(self->loop->state, self->sock);
}

static rl_io_status
attempt_recv(sock_call *self, PyObject **result)
{
    rl_loop *loop = self->loop;
    int overflow;
    long size =
        PyLong_CheckExact(self->argument) ? PyLong_AsLongAndOverflow(self->argument, &overflow) : 0;
    if (size <= 0) { /* socket.recv validates `argument` */
        *result = PyObject_CallMethod(self->sock, "recv", "(O)", self->argument);
        return rl_io_classify_method(*result);
    }
    bool was_large = loop->last_sock_recv_was_large;
    rl_io_status io_status =
        rl_read_bytes(loop, get_endpoint(self), (size_t)size, &was_large, NULL, result);
    atomic_store_explicit(&loop->last_sock_recv_was_large, was_large, memory_order_relaxed);
    return io_status;
}

static rl_io_status
attempt_recv_into(sock_call *self, PyObject **result)
{
    Py_ssize_t received_size = 0;
    rl_io_status io_status =
        rl_read_into(self->loop, get_endpoint(self), self->argument, &received_size);
    if (io_status != RL_DONE) {
        return io_status;
    }
    *result = PyLong_FromSsize_t(received_size);
    return *result == NULL ? RL_FAILED : RL_DONE;
}

/* Replaces `argument` with a byte memoryview, which also prevents it from being resized. */
static int
pin_argument(sock_call *self)
{
    PyObject *view = PyMemoryView_FromObject(self->argument);
    Py_XSETREF(view, view == NULL ? NULL : PyObject_CallMethod(view, "cast", "s", "B"));
    if (view == NULL) {
        return -1;
    }
    Py_SETREF(self->argument, view);
    return 0;
}

static rl_io_status
attempt_sendall(sock_call *self, PyObject **result)
{
    Py_buffer view;
    if (PyObject_GetBuffer(self->argument, &view, PyBUF_SIMPLE) < 0) {
        return RL_FAILED;
    }
    size_t sent_size, size = (size_t)view.len, offset = Py_MIN(self->sent_size, size);
    struct iovec unsent = {(char *)view.buf + offset, size - offset};
    rl_io_status io_status = rl_send(get_endpoint(self), &unsent, 1, false, &sent_size);
    PyBuffer_Release(&view);
    self->sent_size += sent_size;
    if (io_status == RL_DONE && self->sent_size >= size) {
        *result = Py_NewRef(Py_None);
        return RL_DONE;
    }
    bool is_first_attempt = self->future == NULL && size > 0;
    if (io_status == RL_FAILED || (is_first_attempt && pin_argument(self) < 0)) {
        return RL_FAILED;
    }
    return RL_WOULD_BLOCK;
}

/* Checks the result of a connect that is in progress. `argument` is the address. */
static rl_io_status
attempt_finish_connect(sock_call *self, PyObject **result)
{
    if (self->future == NULL) {
        return RL_WOULD_BLOCK;
    }
    rl_endpoint endpoint = get_endpoint(self);
    int error_code = 0;
    if (endpoint.custom != NULL) {
        error_code = (int)rl_result_to_count(
            PyObject_CallMethod(endpoint.custom, "getsockopt", "ii", SOL_SOCKET, SO_ERROR));
    }
    else if (rl_socket_take_error(endpoint.fd, &error_code) < 0) {
        return rl_io_classify_syscall(-1);
    }
    if (PyErr_Occurred()) {
        return RL_FAILED;
    }
    if (error_code == 0) {
        *result = Py_NewRef(Py_None);
        return RL_DONE;
    }
    PyObject *message = PyUnicode_FromFormat("Connect call failed %S", self->argument);
    /* On Windows the fourth argument of OSError is `winerror`. */
    PyObject *error_args = RL_WINDOWS
                               ? Py_BuildValue("iNOi", error_code, message, Py_None, error_code)
                               : Py_BuildValue("iN", error_code, message);
    if (error_args != NULL) {
        PyErr_SetObject(PyExc_OSError, error_args);
        Py_DECREF(error_args);
    }
    return RL_FAILED;
}

/* `argument` is a function that raises BlockingIOError until it can succeed. */
static rl_io_status
attempt_in_python(sock_call *self, PyObject **result)
{
    *result = PyObject_CallNoArgs(self->argument);
    return rl_io_classify_method(*result);
}

static void
stop_waiting(sock_call *self)
{
    int fd = self->watched_fd;
    self->watched_fd = -1;
    if (fd >= 0) {
        rl_watch_remove(self->loop, fd, self->direction, (PyObject *)self);
    }
}

static int
start_waiting(sock_call *self)
{
    rl_loop *loop = self->loop;
    int fd = rl_file_get_descriptor(loop->state, self->sock);
    if (fd < -1 || rl_watch_check_unowned(loop, fd, NULL) < 0) {
        return -1;
    }
    self->future = rl_loop_create_future(loop);
    if (self->future == NULL ||
        PyObject_SetAttr(self->future, loop->state->stdlib.FUTURE_BLOCKING, Py_True) < 0) {
        return -1;
    }
    rl_handle *handle = rl_handle_new(loop, 0, NULL, (PyObject *)self, NULL, 0);
    int status = handle == NULL ? -1 : rl_watch_add(loop, fd, self->direction, handle, true, NULL);
    Py_XDECREF(handle);
    self->watched_fd = status == 0 ? fd : -1;
    return status;
}

static PyObject *
retry_attempt(sock_call *self, PyObject *Py_UNUSED(unused))
{
    rl_state *state = self->loop->state;
    int is_done = self->watched_fd < 0
                      ? 1
                      : rl_result_to_bool(rl_call_method(state->names.done, self->future));
    if (is_done != 0) { /* the future was cancelled, so the data stays in the socket */
        stop_waiting(self);
        return rl_status_to_none(is_done);
    }
    PyObject *result = NULL;
    rl_io_status io_status = self->attempt(self, &result);
    if (io_status == RL_WOULD_BLOCK || (io_status == RL_FAILED && rl_error_is_exit())) {
        if (rl_watch_rearm(self->loop, self->watched_fd) == 0 || io_status == RL_FAILED) {
            return rl_status_to_none(io_status);
        }
    }
    PyObject *error = PyErr_GetRaisedException();
    stop_waiting(self);
    PyObject *call_result = error != NULL
                                ? rl_call_method(state->names.set_exception, self->future, error)
                                : rl_call_method(state->names.set_result, self->future, result);
    Py_XDECREF(error);
    Py_XDECREF(result);
    return call_result;
}
static RL_LOCKED(retry_attempt);

static PyObject *
sock_call_call(PyObject *self, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(keywords))
{
    return retry_attempt_locked(self, NULL);
}

static PySendResult
resume_call(sock_call *self, PyObject **result)
{
    *result = NULL;
    if (self->future != NULL) {
        stop_waiting(self);
        *result = rl_call_method(self->loop->state->names.result, self->future);
        return *result == NULL ? PYGEN_ERROR : PYGEN_RETURN;
    }
    rl_counter_add(&self->loop->counters.traffic, 1);
    rl_io_status io_status = self->attempt(self, result);
    if (io_status != RL_WOULD_BLOCK || start_waiting(self) < 0) {
        return io_status == RL_DONE ? PYGEN_RETURN : PYGEN_ERROR;
    }
    *result = Py_NewRef(self->future);
    return PYGEN_NEXT;
}

static PySendResult
sock_call_send(sock_call *self, PyObject *Py_UNUSED(value), PyObject **result)
{
    PySendResult status;
    Py_BEGIN_CRITICAL_SECTION(self);
    status = resume_call(self, result);
    Py_END_CRITICAL_SECTION();
    return status;
}

static PyObject *
sock_call_next(sock_call *self)
{
    PyObject *result;
    if (sock_call_send(self, Py_None, &result) != PYGEN_RETURN) {
        return result;
    }
    PyObject *stop_iteration =
        result == Py_None ? NULL : PyObject_CallOneArg(PyExc_StopIteration, result);
    if (stop_iteration != NULL) {
        PyErr_SetRaisedException(stop_iteration);
    }
    Py_DECREF(result);
    return NULL;
}

static PyObject *
close_method(sock_call *self, PyObject *Py_UNUSED(unused))
{
    stop_waiting(self);
    Py_RETURN_NONE;
}
static RL_LOCKED(close_method);

/* A task calls throw() to deliver a cancellation, or the exception set on `future`. */
static PyObject *
throw_method(PyObject *self, PyObject *args)
{
    PyObject *type, *value = NULL, *traceback = NULL;
    if (!PyArg_ParseTuple(args, "O|OO", &type, &value, &traceback)) {
        return NULL;
    }
    Py_DECREF(close_method_locked(self, NULL));
    if (PyExceptionInstance_Check(type)) {
        PyErr_SetRaisedException(Py_NewRef(type));
    }
    else {
        PyErr_SetObject(type, value);
    }
    return NULL;
}

static int
sock_call_traverse(sock_call *self, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(self->loop);
    Py_VISIT(self->sock);
    Py_VISIT(self->argument);
    Py_VISIT(self->future);
    return 0;
}

static void
sock_call_dealloc(sock_call *self)
{
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    Py_DECREF(self->sock);
    Py_DECREF(self->argument);
    Py_XDECREF(self->future);
    Py_DECREF(self->loop);
    type->tp_free(self);
    Py_DECREF(type);
}

static int
check_socket(rl_loop *loop, PyObject *sock)
{
    if (RL_UNLIKELY(loop->debug || !rl_is_exact_socket(loop->state, sock))) {
        return rl_result_discard(rl_call_hook(loop->state, _check_socket, loop, sock));
    }
    return 0;
}

/* Returns a SocketCall that runs `attempt`. `args` is (loop, sock, argument). */
static PyObject *
create_call(PyObject *module, PyObject *const *args, Py_ssize_t nargs, attempt_function attempt,
            rl_direction direction)
{
    rl_loop *loop = rl_loop_parse_argument(module, args, nargs, 3);
    if (loop == NULL || check_socket(loop, args[1]) < 0) {
        return NULL;
    }
    sock_call *self = PyObject_GC_New(sock_call, loop->state->types.sock_call);
    if (self != NULL) {
        self->loop = (rl_loop *)Py_NewRef(loop);
        self->sock = Py_NewRef(args[1]);
        self->argument = Py_NewRef(args[2]);
        self->future = NULL;
        self->attempt = attempt;
        self->direction = direction;
        self->watched_fd = -1;
        self->sent_size = 0;
        PyObject_GC_Track(self);
    }
    return (PyObject *)self;
}

#define SOCKET_CALLS(X)                                       \
    X(sock_recv, attempt_recv, RL_READER)                     \
    X(sock_recv_into, attempt_recv_into, RL_READER)           \
    X(sock_retry_when_readable, attempt_in_python, RL_READER) \
    X(sock_sendall, attempt_sendall, RL_WRITER)               \
    X(sock_finish_connect, attempt_finish_connect, RL_WRITER) \
    X(sock_retry_when_writable, attempt_in_python, RL_WRITER)

#define DEFINE_FUNCTION(name, attempt, direction)                                    \
    static PyObject *name(PyObject *module, PyObject *const *args, Py_ssize_t nargs) \
    {                                                                                \
        return create_call(module, args, nargs, attempt, direction);                 \
    }
#define METHOD_ENTRY(name, attempt, direction) {#name, RL_METHOD(name), METH_FASTCALL, NULL},

SOCKET_CALLS(DEFINE_FUNCTION)

static PyMethodDef functions[] = {SOCKET_CALLS(METHOD_ENTRY){0}};

static PyMethodDef methods[] = {
    {"close", close_method_locked, METH_NOARGS, NULL},
    {"throw", throw_method, METH_VARARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_am_await, PyObject_SelfIter},
    {Py_am_send, sock_call_send},
    {Py_tp_iter, PyObject_SelfIter},
    {Py_tp_iternext, sock_call_next},
    {Py_tp_call, sock_call_call},
    {Py_tp_methods, methods},
    {Py_tp_traverse, sock_call_traverse},
    {Py_tp_dealloc, sock_call_dealloc},
    {0, NULL},
};

int
rl_sock_call_exec(PyObject *module)
{
    static PyType_Spec spec = {"reactorloop._core.SocketCall", sizeof(sock_call), 0,
                               RL_TYPE_FLAGS | RL_NOT_CONSTRUCTIBLE, slots};
    rl_state *state = PyModule_GetState(module);
    if (rl_add_type(module, &spec, NULL, &state->types.sock_call) < 0) {
        return -1;
    }
    return PyModule_AddFunctions(module, functions);
}
