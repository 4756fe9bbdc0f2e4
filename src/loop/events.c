/* Queues the handles of the descriptors that the reactor has reported. */
#include "loop/watch_table.h"

static void
queue_event(rl_loop *loop, rl_event event, rl_watch *watch)
{
    bool still_waiting = false;
    for (int direction = RL_READER; direction <= RL_WRITER; direction++) {
        rl_handle *handle = watch->handles[direction];
        if (handle != NULL && event.ready & (direction == RL_READER ? RL_READABLE : RL_WRITABLE)) {
            rl_ready_push(&loop->ready, (rl_handle *)Py_NewRef(handle));
        }
        else {
            still_waiting |= handle != NULL;
        }
    }
    if (event.tag & RL_TAG_ONCE) {
        watch->armed = false;
        if (still_waiting) {
            rl_watch_synchronize(loop, event.fd, watch);
        }
    }
}

int
rl_watch_queue_events(rl_loop *loop, int event_count)
{
    bool has_stale_event = false;
    /* If the list cannot be allocated, the events are queued unperturbed before the error is
     * raised. */
    bool perturbed = RL_UNLIKELY(loop->virtual.perturbed);
    PyObject *handles = perturbed ? PyList_New(0) : NULL;
    rl_lock(&loop->lock);
    size_t first_index = loop->ready.count;
    bool reserved = rl_ready_reserve(&loop->ready, 2 * (size_t)event_count) == 0;
    for (int i = 0; i < event_count; i++) {
        rl_event event = loop->poller.reactor->events[i];
        rl_watch *watch = rl_watch_get_entry(loop, event.fd);
        if (watch == NULL || watch->tag != event.tag) {
            has_stale_event |= !(event.tag & RL_TAG_ONCE);
        }
        else if (reserved) {
            queue_event(loop, event, watch);
        }
        else {
            rl_watch_synchronize(loop, event.fd, watch); /* the next poll repeats `event` */
        }
    }
    if (handles != NULL) {
        rl_virtual_dequeue(loop, first_index, handles);
    }
    rl_unlock(&loop->lock);
    if (perturbed && (handles == NULL || rl_virtual_requeue(loop, handles) < 0)) {
        return -1;
    }
    /* A descriptor that was closed while a duplicate stayed open cannot be unregistered, and would
     * be reported forever. If reopening the reactor fails, the next iteration tries again. */
    if (RL_UNLIKELY(has_stale_event) && rl_poller_reopen(loop) < 0) {
        PyErr_Clear();
    }
    return reserved ? 0 : rl_raise_errno(ENOMEM);
}
