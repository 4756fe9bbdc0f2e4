/* These functions create, run and cancel handles. */
#include "loop/loop.h"

#define MAX_FREE_HANDLES 8192

/* Returns a handle whose object fields are NULL, except `callback` and `loop`, which the caller
 * must set. */
static rl_handle *
allocate_handle(rl_loop *loop, PyTypeObject *type)
{
    rl_handle *handle = loop->handles.free_list;
    if (handle != NULL) {
        loop->handles.free_list = (rl_handle *)handle->callback;
        loop->handles.free_count--;
        PyTypeObject *last_type = Py_TYPE(handle);
        PyObject_Init((PyObject *)handle, type);
        Py_DECREF(last_type);
    }
    else {
        handle = PyObject_GC_New(rl_handle, type);
        if (handle == NULL) {
            return NULL;
        }
        memset((void *)&handle->callback, 0,
               offsetof(rl_handle, loop) - offsetof(rl_handle, callback));
    }
    memset(&handle->when, 0, sizeof *handle - offsetof(rl_handle, when));
    return handle;
}

static bool
is_context_empty(PyObject *context)
{
    return PyContext_Type.tp_as_mapping->mp_length(context) == 0;
}

static int
store_arguments(rl_handle *handle, PyObject *const *args, Py_ssize_t nargs)
{
    PyObject **slots = handle->args;
    if (nargs > RL_INLINE_ARGUMENTS) {
        handle->args[0] = PyTuple_New(nargs);
        if (handle->args[0] == NULL) {
            return -1;
        }
        handle->packed = true;
        slots = PySequence_Fast_ITEMS(handle->args[0]);
    }
    for (Py_ssize_t i = 0; i < nargs; i++) {
        slots[i] = Py_NewRef(args[i]);
    }
    return 0;
}

static int
store_context(rl_handle *handle, PyObject *context)
{
    if (context != NULL && context != Py_None) {
        handle->context = Py_NewRef(context);
        return 0;
    }
    PyObject *current_context = PyThreadState_Get()->context;
    if (current_context == NULL || is_context_empty(current_context)) {
        return 0;
    }
    handle->context = PyContext_CopyCurrent();
    return handle->context == NULL ? -1 : 0;
}

rl_handle *
rl_handle_new(rl_loop *loop, unsigned options, PyObject *context, PyObject *callback,
              PyObject *const *args, Py_ssize_t nargs)
{
    rl_state *state = loop->state;
    bool is_timer = options & RL_HANDLE_TIMER;
    PyTypeObject *type = is_timer ? state->types.timer : state->types.handle;
    if (options & RL_HANDLE_THREADSAFE) {
        type = state->types.threadsafe_handle;
    }
    rl_handle *handle = allocate_handle(loop, type);
    if (handle == NULL) {
        return NULL;
    }
    handle->loop = (rl_loop *)Py_NewRef(loop);
    handle->timer = is_timer;
    handle->callback = Py_NewRef(callback);
    if (store_arguments(handle, args, nargs) < 0 || store_context(handle, context) < 0) {
        Py_DECREF(handle);
        return NULL;
    }
    if (RL_UNLIKELY(loop->debug)) {
        handle->source_traceback = PyObject_CallNoArgs(state->stdlib.extract_stack);
        if (handle->source_traceback == NULL) {
            Py_DECREF(handle);
            return NULL;
        }
    }
    /* A running loop's handles cannot be garbage, so the collector need not visit them. */
    if (RL_HAS_GIL && options & RL_HANDLE_SCHEDULED && loop->running) {
        handle->untracked = true;
        loop->handles.untracked_count++;
    }
    else {
        PyObject_GC_Track(handle);
    }
    return handle;
}

void
rl_handle_track(rl_handle *handle)
{
    if (RL_HAS_GIL && handle->untracked) {
        handle->untracked = false;
        handle->loop->handles.untracked_count--;
        PyObject_GC_Track(handle);
    }
}

int
rl_handle_clear(rl_handle *handle)
{
    Py_CLEAR(handle->callback);
    Py_CLEAR(handle->context);
    Py_CLEAR(handle->source_traceback);
    Py_CLEAR(handle->repr);
    for (int i = 0; i < RL_INLINE_ARGUMENTS; i++) {
        Py_CLEAR(handle->args[i]);
    }
    Py_CLEAR(handle->unused_slots[0]);
    Py_CLEAR(handle->unused_slots[1]);
    return 0;
}

static void
recycle_handle(rl_handle *handle)
{
    rl_loop *loop = handle->loop;
    if (!RL_HAS_GIL ||
        *(PyObject **)((char *)handle + Py_TYPE(handle)->tp_weaklistoffset) != NULL) {
        PyObject_ClearWeakRefs((PyObject *)handle);
    }
    rl_handle_clear(handle);
    if (RL_HAS_GIL && loop->handles.free_count < MAX_FREE_HANDLES && !loop->closed) {
        handle->callback = (PyObject *)loop->handles.free_list;
        loop->handles.free_list = handle;
        loop->handles.free_count++;
    }
    else {
        PyTypeObject *type = Py_TYPE(handle);
        PyObject_GC_Del(handle);
        Py_DECREF(type);
    }
    Py_DECREF(loop);
}

void
rl_handle_dealloc(rl_handle *handle)
{
    if (handle->untracked) {
        handle->untracked = false;
        handle->loop->handles.untracked_count--;
    }
    else {
        PyObject_GC_UnTrack(handle);
    }
    /* A handle's argument may be another handle, and a long chain must not overflow the stack. */
    /* clang-format off */
    Py_TRASHCAN_BEGIN(handle, rl_handle_dealloc)
    recycle_handle(handle);
    Py_TRASHCAN_END
    /* clang-format on */
}

void
rl_handle_cache_clear(rl_handle_cache *cache)
{
    for (; cache->free_list != NULL; cache->free_count--) {
        rl_handle *handle = cache->free_list;
        cache->free_list = (rl_handle *)handle->callback;
        PyTypeObject *type = Py_TYPE(handle);
        PyObject_GC_Del(handle);
        Py_DECREF(type);
    }
    Py_CLEAR(cache->empty_context);
}

static int
call_in_context(PyObject *context, PyObject *callback, PyObject **args, size_t nargs,
                bool is_packed)
{
    if (PyContext_Enter(context) < 0) {
        return -1;
    }
    PyObject *result =
        is_packed
            ? PyObject_CallObject(callback, args[0])
            : PyObject_Vectorcall(callback, args, nargs | PY_VECTORCALL_ARGUMENTS_OFFSET, NULL);
    int exit_status = PyContext_Exit(context);
    return rl_result_discard(result) < 0 ? -1 : exit_status;
}

static int
report_error(rl_handle *handle)
{
    if (rl_error_is_exit()) {
        return -1;
    }
    PyObject *error = PyErr_GetRaisedException();
    int status = rl_result_discard(rl_call_hook(handle->loop->state, _report_callback_error,
                                                handle->loop, (PyObject *)handle, error));
    Py_DECREF(error);
    return status;
}

int
rl_handle_run(rl_handle *handle)
{
    rl_loop *loop = handle->loop;
    /* A profiler detects a context switch from the calls that Handle._run() makes. */
    bool use_python_path = loop->thread_state->c_profilefunc != NULL ||
                           !rl_guard_is_unpatched(loop->state->guards.handle);
    PyObject **empty_context = &loop->handles.empty_context;
    if (RL_UNLIKELY(*empty_context == NULL)) {
        *empty_context = PyContext_New();
        if (*empty_context == NULL) {
            return report_error(handle);
        }
    }

    rl_lock(&loop->lock);
    if (handle->cancelled || (handle->timer && !handle->due)) {
        rl_unlock(&loop->lock);
        return 0;
    }
    handle->due = false;
    handle->running = true;
    bool uses_shared_context = handle->context == NULL;
    if (uses_shared_context) {
        handle->context = *empty_context;
        *empty_context = NULL;
    }
    /* The callback may cancel its own handle, which releases the handle's references. */
    PyObject *context = Py_NewRef(handle->context);
    PyObject *callback = Py_NewRef(handle->callback != NULL ? handle->callback : Py_None);
    PyObject *stack[1 + RL_INLINE_ARGUMENTS], **args = stack + 1;
    size_t nargs = 0;
    for (; nargs < RL_INLINE_ARGUMENTS && handle->args[nargs] != NULL; nargs++) {
        args[nargs] = Py_NewRef(handle->args[nargs]);
    }
    bool is_packed = handle->packed && nargs == 1;
    rl_unlock(&loop->lock);

    int status;
    if (RL_UNLIKELY(use_python_path)) {
        status = rl_result_discard(
            PyObject_CallOneArg(loop->state->stdlib.run_handle, (PyObject *)handle));
    }
    else {
        status = call_in_context(context, callback, args, nargs, is_packed);
        if (RL_UNLIKELY(status < 0)) {
            status = report_error(handle);
        }
    }

    rl_lock(&loop->lock);
    handle->running = false;
    if (uses_shared_context && handle->context == context && Py_REFCNT(context) == 2 &&
        is_context_empty(context)) {
        *empty_context = context;
        handle->context = NULL;
    }
    rl_unlock(&loop->lock);
    Py_DECREF(context);
    Py_DECREF(callback);
    while (nargs > 0) {
        Py_DECREF(args[--nargs]);
    }
    return status < 0 ? -1 : 1;
}

/* In debug mode, the repr of a cancelled handle still shows its callback. */
static void
cache_repr(rl_handle *handle)
{
    PyObject *error = PyErr_GetRaisedException();
    PyObject *repr = PyObject_Repr((PyObject *)handle);
    rl_lock(&handle->loop->lock);
    PyObject *previous = handle->repr;
    handle->repr = repr;
    rl_unlock(&handle->loop->lock);
    Py_XDECREF(previous);
    PyErr_SetRaisedException(error);
}

void
rl_handle_cancel(rl_handle *handle)
{
    rl_loop *loop = handle->loop;
    rl_lock(&loop->lock);
    if (handle->cancelled) {
        rl_unlock(&loop->lock);
        return;
    }
    handle->cancelled = true;
    bool was_scheduled = handle->heap_position != 0;
    if (was_scheduled) {
        rl_timers_remove(&loop->timers, handle);
    }
    rl_unlock(&loop->lock);
    if (was_scheduled) {
        rl_handle_release(handle); /* the caller still has a reference */
    }
    if (RL_UNLIKELY(loop->debug)) {
        cache_repr(handle);
    }

    PyObject *released_references[1 + RL_INLINE_ARGUMENTS];
    rl_lock(&loop->lock);
    released_references[0] = handle->callback;
    handle->callback = NULL;
    memcpy((void *)(released_references + 1), (void *)handle->args, sizeof handle->args);
    memset((void *)handle->args, 0, sizeof handle->args);
    rl_unlock(&loop->lock);
    for (int i = 0; i < 1 + RL_INLINE_ARGUMENTS; i++) {
        Py_XDECREF(released_references[i]);
    }
}
