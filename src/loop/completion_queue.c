#include "loop/methods.h"

/* `wait_count` is only a hint to spinning workers, so all loops in the process share it. */
static atomic_uint wait_count;

unsigned
rl_completions_get_wait_count(void)
{
    return atomic_load_explicit(&wait_count, memory_order_relaxed);
}

void
rl_completion_register(rl_loop *loop, rl_completion *completion, PyObject *owner)
{
    rl_completion_queue *queue = &loop->completions;
    rl_lock(&loop->lock);
    *completion = (rl_completion){.owner = Py_NewRef(owner), .next = queue->registered};
    if (queue->registered != NULL) {
        queue->registered->prev = completion;
    }
    queue->registered = completion;
    queue->registered_count++;
    rl_unlock(&loop->lock);
}

void
rl_completion_unregister(rl_loop *loop, rl_completion *completion)
{
    rl_completion_queue *queue = &loop->completions;
    rl_lock(&loop->lock);
    if (completion->prev != NULL) {
        completion->prev->next = completion->next;
    }
    else {
        queue->registered = completion->next;
    }
    if (completion->next != NULL) {
        completion->next->prev = completion->prev;
    }
    queue->registered_count--;
    PyObject *owner = completion->owner;
    completion->owner = NULL;
    rl_unlock(&loop->lock);
    Py_DECREF(owner);
}

/* Marks the loop awake. Returns true if it was sleeping, and the caller must wake its reactor. */
static bool
mark_awake(rl_completion_queue *queue)
{
    return queue->wait_state != RL_AWAKE &&
           atomic_exchange(&queue->wait_state, RL_AWAKE) == RL_SLEEPING;
}

void
rl_loop_wake(rl_loop *loop)
{
    if (mark_awake(&loop->completions) && !rl_loop_is_inherited(loop)) {
        rl_mutex_lock(&loop->completions.mutex);
        if (loop->poller.reactor != NULL) {
            loop->poller.backend->wake(loop->poller.reactor);
        }
        rl_mutex_unlock(&loop->completions.mutex);
    }
}

bool
rl_completion_post(rl_loop *loop, rl_completion *completion)
{
    /* The mutex covers the wake-up too: once the loop has taken `completion`, the loop may be
     * freed. */
    rl_completion_queue *queue = &loop->completions;
    rl_mutex_lock(&queue->mutex);
    bool is_open = queue->open;
    if (is_open) {
        completion->next_posted = NULL;
        if (queue->has_completions) {
            queue->last_posted->next_posted = completion;
        }
        else {
            queue->first_posted = completion;
        }
        queue->last_posted = completion;
        queue->has_completions = true;
        if (mark_awake(queue) && loop->poller.reactor != NULL) {
            loop->poller.backend->wake(loop->poller.reactor);
        }
    }
    rl_mutex_unlock(&queue->mutex);
    return is_open;
}

static rl_completion *
take_posted_completions(rl_completion_queue *queue, bool stay_open)
{
    rl_mutex_lock(&queue->mutex);
    rl_completion *first_completion = queue->first_posted;
    queue->first_posted = queue->last_posted = NULL;
    queue->has_completions = false;
    queue->open = stay_open;
    rl_mutex_unlock(&queue->mutex);
    return first_completion;
}

static int
enqueue_owner(rl_loop *loop, PyObject *owner)
{
    int deferred =
        RL_UNLIKELY(loop->virtual.perturbed)
            ? rl_result_to_bool(rl_call_hook(loop->state, _defer_completion, loop, owner))
            : 0;
    return deferred == 0 ? rl_loop_queue_call(loop, owner) : deferred;
}

int
rl_completions_drain(rl_loop *loop)
{
    for (rl_completion *next, *completion = take_posted_completions(&loop->completions, true);
         completion; completion = next) {
        next = completion->next_posted;
        if (enqueue_owner(loop, completion->owner) < 0) {
            /* The remaining completions are posted again, for the loop's next run. */
            for (; completion != NULL; completion = next) {
                next = completion->next_posted;
                rl_completion_post(loop, completion);
            }
            return -1;
        }
        rl_completion_unregister(loop, completion);
    }
    return 0;
}

void
rl_completions_close(rl_loop *loop)
{
    for (rl_completion *next, *completion = take_posted_completions(&loop->completions, false);
         completion; completion = next) {
        next = completion->next_posted;
        rl_completion_unregister(loop, completion);
    }
}

void
rl_completions_record_wait(rl_loop *loop)
{
    if (loop->completions.registered_count > 0) {
        atomic_fetch_add_explicit(&wait_count, 1, memory_order_relaxed);
    }
}

/* Visits only posted completions, because a worker still references each unposted completion. */
int
rl_completions_traverse(rl_loop *loop, visitproc visit, void *arg)
{
    int status = 0;
    if (loop->completions.has_completions && !rl_loop_is_inherited(loop)) {
        rl_mutex_lock(&loop->completions.mutex);
        for (rl_completion *entry = loop->completions.first_posted; entry && status == 0;
             entry = entry->next_posted) {
            status = visit(entry->owner, arg);
        }
        rl_mutex_unlock(&loop->completions.mutex);
    }
    return status;
}

/* Returns a list of the owners of the registered completions, oldest first. */
PyObject *
rl_completions_list(rl_loop *loop, PyObject *Py_UNUSED(unused))
{
    PyObject *owners = PyList_New(0);
    int status = owners == NULL ? -1 : 0;
    rl_lock(&loop->lock);
    for (rl_completion *entry = loop->completions.registered; entry != NULL && status == 0;
         entry = entry->next) {
        status = PyList_Append(owners, entry->owner);
    }
    rl_unlock(&loop->lock);
    if (status < 0 || PyList_Reverse(owners) < 0) {
        Py_CLEAR(owners);
    }
    return owners;
}
