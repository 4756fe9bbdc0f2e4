#include "loop/loop.h"

#include <math.h>

#define HEAP_ARITY 4
#define MIN_HEAP_CAPACITY ((size_t)1024)

static inline bool
is_earlier(const rl_timer_entry *left, const rl_timer_entry *right)
{
    return left->deadline < right->deadline ||
           (left->deadline == right->deadline && left->order < right->order);
}

static inline void
store_entry(rl_timers *timers, size_t index, rl_timer_entry entry)
{
    timers->heap[index] = entry;
    entry.handle->heap_position = (uint32_t)index + 1;
}

/* Stores `entry` at `index`, and sifts it up or down to restore the heap order. */
static void
sift_entry(rl_timers *timers, size_t index, rl_timer_entry entry)
{
    rl_timer_entry *heap = timers->heap;
    while (index > 0 && is_earlier(&entry, &heap[(index - 1) / HEAP_ARITY])) {
        size_t parent = (index - 1) / HEAP_ARITY;
        store_entry(timers, index, heap[parent]);
        index = parent;
    }
    while (index * HEAP_ARITY + 1 < timers->count) {
        size_t first_child = index * HEAP_ARITY + 1;
        size_t earliest_child = first_child,
               children_end = Py_MIN(first_child + HEAP_ARITY, timers->count);
        for (size_t child = first_child + 1; child < children_end; child++) {
            earliest_child =
                is_earlier(&heap[child], &heap[earliest_child]) ? child : earliest_child;
        }
        if (!is_earlier(&heap[earliest_child], &entry)) {
            break;
        }
        store_entry(timers, index, heap[earliest_child]);
        index = earliest_child;
    }
    store_entry(timers, index, entry);
}

static int
resize_heap(rl_timers *timers, size_t capacity)
{
    rl_timer_entry *heap =
        capacity > UINT32_MAX ? NULL : PyMem_Realloc(timers->heap, capacity * sizeof *heap);
    if (heap == NULL) {
        return -1;
    }
    timers->heap = heap;
    timers->capacity = capacity;
    return 0;
}

static int
insert_timer(rl_timers *timers, rl_handle *handle, double requested_deadline)
{
    size_t index = (size_t)handle->heap_position - 1;
    if (handle->heap_position == 0) {
        if (timers->count == timers->capacity &&
            resize_heap(timers, Py_MAX(MIN_HEAP_CAPACITY, 2 * timers->capacity)) < 0) {
            return -1;
        }
        index = timers->count++;
        timers->background_count += handle->background;
        Py_INCREF(handle);
    }
    handle->when = requested_deadline;
    handle->due = false;
    /* NaN cannot be ordered. The standard loop treats such a timer as due. */
    double deadline = isnan(requested_deadline) ? -INFINITY : requested_deadline;
    sift_entry(timers, index, (rl_timer_entry){deadline, timers->next_order++, handle});
    return 0;
}

int
rl_timers_schedule(rl_loop *loop, rl_handle *handle, double when)
{
    rl_lock(&loop->lock);
    bool accepted = !loop->closed && !handle->cancelled, exported = loop->exported.active;
    int status = accepted && !exported ? insert_timer(&loop->timers, handle, when) : 0;
    rl_unlock(&loop->lock);
    if (!accepted) {
        return rl_loop_check_open(loop);
    }
    if (status < 0) {
        PyErr_NoMemory();
    }
    return RL_UNLIKELY(exported) ? rl_exported_schedule(loop, handle, when) : status;
}

static int
compare_entries(const void *left, const void *right)
{
    return is_earlier(left, right) ? -1 : is_earlier(right, left);
}

void
rl_timers_sort(rl_timers *timers)
{
    if (timers->count > 0) {
        qsort(timers->heap, timers->count, sizeof *timers->heap, compare_entries);
    }
    for (size_t index = 0; index < timers->count; index++) {
        store_entry(timers, index, timers->heap[index]);
    }
}

void
rl_timers_remove(rl_timers *timers, rl_handle *handle)
{
    size_t index = (size_t)handle->heap_position - 1;
    handle->heap_position = 0;
    timers->background_count -= handle->background;
    if (index != --timers->count) {
        sift_entry(timers, index, timers->heap[timers->count]);
    }
    if (RL_UNLIKELY(timers->count < timers->capacity / 8) && timers->capacity > MIN_HEAP_CAPACITY) {
        resize_heap(timers, timers->capacity / 2); /* on failure the heap keeps its capacity */
    }
}

void
rl_timers_set_background(rl_timers *timers, rl_handle *handle, bool background)
{
    if (handle->heap_position != 0) {
        timers->background_count += (size_t)background - handle->background;
    }
    handle->background = background;
}

double
rl_timers_get_next_deadline(rl_loop *loop)
{
    rl_lock(&loop->lock);
    double deadline = loop->timers.count > 0 ? loop->timers.heap[0].deadline : INFINITY;
    rl_unlock(&loop->lock);
    return RL_UNLIKELY(loop->exported.active) ? rl_exported_get_next_deadline(loop) : deadline;
}

/* NOLINTBEGIN(misc-no-recursion): the recursion depth is at most the heap's height */
static double
find_subtree_deadline_after(const rl_timers *timers, size_t index, double loop_time)
{
    if (index >= timers->count || timers->heap[index].deadline > loop_time) {
        return index >= timers->count ? INFINITY : timers->heap[index].deadline;
    }
    double earliest_deadline = INFINITY;
    for (size_t child = 1; child <= HEAP_ARITY; child++) {
        earliest_deadline =
            fmin(earliest_deadline,
                 find_subtree_deadline_after(timers, index * HEAP_ARITY + child, loop_time));
    }
    return earliest_deadline;
}
/* NOLINTEND(misc-no-recursion) */

double
rl_timers_find_deadline_after(rl_loop *loop, double loop_time)
{
    rl_lock(&loop->lock);
    double deadline = find_subtree_deadline_after(&loop->timers, 0, loop_time);
    rl_unlock(&loop->lock);
    return loop->exported.active ? rl_exported_find_deadline_after(loop, loop_time) : deadline;
}

size_t
rl_timers_count_foreground(rl_loop *loop)
{
    rl_lock(&loop->lock);
    size_t count = loop->timers.count - loop->timers.background_count;
    rl_unlock(&loop->lock);
    return loop->exported.active ? rl_exported_count_foreground_timers(loop) : count;
}

int
rl_timers_queue_due(rl_loop *loop, double loop_time)
{
    rl_timers *timers = &loop->timers;
    int status = 0;
    PyObject *due_handles = NULL;
    if (RL_UNLIKELY(loop->virtual.perturbed)) {
        due_handles = PyList_New(0);
        if (due_handles == NULL) {
            return -1;
        }
    }
    rl_lock(&loop->lock);
    size_t first_index = loop->ready.count;
    while (timers->count > 0 && timers->heap[0].deadline <= loop_time) {
        status = rl_ready_reserve(&loop->ready, 1);
        if (status != 0) {
            break;
        }
        rl_handle *handle = timers->heap[0].handle;
        rl_timers_remove(timers, handle);
        handle->due = true;
        rl_ready_push(&loop->ready, handle);
    }
    if (RL_UNLIKELY(due_handles != NULL) && loop->ready.count > first_index) {
        rl_virtual_dequeue(loop, first_index, due_handles);
    }
    rl_unlock(&loop->lock);
    if (status < 0) {
        PyErr_NoMemory();
    }
    return due_handles != NULL ? rl_virtual_requeue(loop, due_handles) : status;
}

PyObject *
rl_timers_list(rl_loop *loop, PyObject *Py_UNUSED(unused))
{
    if (loop->exported.active) {
        return rl_exported_list_timers(loop);
    }
    PyObject *handles = PyList_New(0);
    int status = handles == NULL ? -1 : 0;
    rl_lock(&loop->lock);
    for (size_t i = 0; status == 0 && i < loop->timers.count; i++) {
        status = PyList_Append(handles, (PyObject *)loop->timers.heap[i].handle);
    }
    rl_unlock(&loop->lock);
    if (status < 0) {
        Py_CLEAR(handles);
    }
    return handles;
}
