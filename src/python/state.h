/* state.h: the module's state, one per interpreter. Its objects are set once, at import. */
#pragma once

#include "python/gil.h"
#include "python/hooks.h"

/* clang-format off */
/* Public attribute names, interned. */
#define RL_NAMES(X) \
    X(__qualname__) X(__self__) X(add_done_callback) X(append) \
    X(buffer_updated) X(call_at) X(call_later) \
    X(call_soon) X(call_soon_threadsafe) X(cancel) X(cancelled) X(close) X(connection_lost) \
    X(connection_made) X(context) X(create_future) X(create_task) X(data_received) \
    X(datagram_received) X(done) X(eof_received) X(error_received) X(fileno) X(func) X(get) \
    X(get_buffer) X(get_coro) X(get_extra_info) X(get_loop) X(is_closed) X(job) X(loop) X(name) \
    X(pause_reading) X(pause_writing) X(peername) X(pending) X(read) X(remove_done_callback) \
    X(result) X(resume_reading) X(resume_writing) X(set_exception) X(set_result) \
    X(set_running_or_notify_cancel) X(socket) X(sockname) X(time) X(wait) X(write)

/* Standard library objects, and accessors for private ones, from reactorloop._cpython.names. */
#define RL_IMPORTS(X) \
    X(BufferedProtocol) X(CONTEXT_KEYWORD) X(DatagramTransport) X(FUTURE_BLOCKING) X(Future) \
    X(GUARDED_IN_C) X(Handle) X(RawSSLObject) X(ReadTransport) X(SSL_RETRY_ERRORS) X(Task) \
    X(ThreadSafeHandle) X(TimerHandle) X(Transport) X(TransportSocket) X(attach_to_server) \
    X(constants) X(count_clients) X(detach_from_server) X(extract_stack) X(get_extra_info) \
    X(is_standard) X(logger) X(mark_socket_transport) X(nullcontext) X(os) X(partial) \
    X(HANDLE_CANCELLED) X(RUN_ONCE) X(TIMER_HANDLE_CANCELLED) X(TIMER_WHEN) X(deque) X(heappush) \
    X(run_handle) X(set_result_unless_cancelled) X(socket) X(socket_fileno)

/* The keys of GUARDED_IN_C. */
#define RL_GUARDS(X) X(clock) X(handle) X(pipe) X(selector) X(socket) X(tls) X(iteration)

#define RL_TYPES(X) \
    X(datagram) X(guard) X(guarded_method) X(handle) X(job) X(listener) X(loop) \
    X(pool) X(read_pipe) X(recorder) X(sock_call) X(span) X(stream) X(threadsafe_handle) X(timer) \
    X(tls) X(watchdog) X(write_pipe) \
    X(job_status) X(pool_counts)
/* clang-format on */

#define RL_MAX_RECORDERS 8
#define RL_NAME_CACHE_SIZE 16

#define RL_OBJECT_FIELD(name) PyObject *name;
#define RL_HOOK_FIELD(type, name) PyObject *name;
#define RL_GUARD_FIELD(name) struct rl_guard *name;
#define RL_TYPE_FIELD(name) PyTypeObject *name;

typedef struct {
    const PyMethodDef *method;
    const PyTypeObject *type; /* `type` is only compared, never dereferenced */
    PyObject *name;
} rl_named_method;

typedef struct rl_state {
    struct {
        RL_NAMES(RL_OBJECT_FIELD)
    } names;
    struct {
        RL_HOOKS(RL_HOOK_FIELD)
    } hooks;
    struct {
        RL_IMPORTS(RL_OBJECT_FIELD)
    } stdlib;
    struct {
        RL_TYPES(RL_TYPE_FIELD)
    } types;
    struct {
        RL_GUARDS(RL_GUARD_FIELD)
    } guards;
    const rl_gil *gil;
    struct {
        atomic_bool enabled;
        atomic_int request_count; /* the number of loops with a GIL drop request in progress */
    } gil_priority;
    int dict_watcher_id; /* the ID of the watcher of the guarded modules' dicts */
    bool has_dict_watcher;

    /* trace/ owns the remaining fields. */
    struct {
        rl_leaf_lock lock;
        atomic_int count;
        struct rl_recorder *entries[RL_MAX_RECORDERS]; /* borrowed references */
    } recorders;
    _Atomic int64_t gc_clock;
    struct {
        rl_leaf_lock lock;
        rl_named_method entries[RL_NAME_CACHE_SIZE];
        unsigned added_count;
    } named_methods;
} rl_state;

/* Returns the state of the module that defined `type` or a base, or NULL with an exception set. */
rl_state *rl_state_find(PyTypeObject *type);

#define RL_TYPE_FLAGS (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC)
#define RL_NOT_CONSTRUCTIBLE Py_TPFLAGS_DISALLOW_INSTANTIATION

/* Creates a type and adds it to `module` under its own name. `base` may be NULL. */
int rl_add_type(PyObject *module, PyType_Spec *spec, PyObject *base, PyTypeObject **type);

int rl_state_exec(PyObject *module);
int rl_state_traverse(PyObject *module, visitproc visit, void *arg);
void rl_state_free(rl_state *state);
