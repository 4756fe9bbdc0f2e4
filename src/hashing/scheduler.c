#include "hashing/scheduler.h"

#include "os/platform.h"
#include "os/threads.h"

/* One blocked thread. The struct is on that thread's stack, and the scheduler's mutex guards it. */
typedef struct caller {
    rl_chain *chain; /* written without the mutex, by the thread that is advancing it */
    unsigned remaining_rounds;
    bool parked;
    rl_condition resumed;
    struct caller *next;
} caller;

struct rl_scheduler {
    unsigned fork_count; /* rl_fork_get_count() in the process that created the scheduler */
    rl_mutex mutex;      /* guards the fields below */
    rl_plan plan;
    int core_count;
    int caller_count;  /* the number of running and parked callers */
    int running_count; /* at least 1 whenever a caller is parked */
    /* The queue of parked callers, except those whose chains are in a running caller's batch. */
    caller *head, *tail;
    int queue_length;
    rl_scheduler_statistics statistics;
};

rl_scheduler *
rl_scheduler_get(rl_family family)
{
    static _Atomic(rl_scheduler *) schedulers[RL_FAMILIES];
    rl_scheduler *current_scheduler = schedulers[family];
    if (current_scheduler != NULL && current_scheduler->fork_count == rl_fork_get_count()) {
        return current_scheduler;
    }
    rl_scheduler *new_scheduler = calloc(1, sizeof(*new_scheduler));
    if (new_scheduler == NULL || rl_mutex_init(&new_scheduler->mutex) < 0) {
        free(new_scheduler);
        return NULL;
    }
    new_scheduler->fork_count = rl_fork_get_count();
    if (current_scheduler != NULL) {
        /* A forked child keeps only the settings: the inherited mutex and queue belong to threads
         * that do not exist there. `current_scheduler` is not freed, since another thread may be
         * reading it. */
        new_scheduler->plan = current_scheduler->plan;
        new_scheduler->core_count = current_scheduler->core_count;
    }
    if (atomic_compare_exchange_strong(&schedulers[family], &current_scheduler, new_scheduler)) {
        return new_scheduler;
    }
    rl_mutex_destroy(&new_scheduler->mutex);
    free(new_scheduler);
    return current_scheduler;
}

void
rl_scheduler_configure(rl_scheduler *scheduler, const rl_plan *plan, int core_count)
{
    rl_mutex_lock(&scheduler->mutex);
    scheduler->plan = *plan;
    scheduler->core_count = core_count;
    rl_mutex_unlock(&scheduler->mutex);
}

rl_scheduler_statistics
rl_scheduler_get_statistics(rl_scheduler *scheduler)
{
    rl_mutex_lock(&scheduler->mutex);
    rl_scheduler_statistics statistics = scheduler->statistics;
    rl_mutex_unlock(&scheduler->mutex);
    return statistics;
}

/* The static functions below are called with the mutex held. */

static void
enqueue_caller(rl_scheduler *scheduler, caller *parked_caller)
{
    parked_caller->next = NULL;
    if (scheduler->queue_length == 0) {
        scheduler->head = parked_caller;
    }
    else {
        scheduler->tail->next = parked_caller;
    }
    scheduler->tail = parked_caller;
    scheduler->queue_length++;
}

static caller *
dequeue_caller(rl_scheduler *scheduler)
{
    caller *first_caller = scheduler->head;
    scheduler->head = first_caller->next;
    scheduler->queue_length--;
    return first_caller;
}

static void
resume_caller(rl_scheduler *scheduler, caller *parked_caller)
{
    parked_caller->parked = false;
    scheduler->running_count++;
    rl_condition_signal(&parked_caller->resumed);
}

/* Returns how many callers should be running: one per core if each has enough chains for its
 * lanes, and otherwise all of them. */
static int
get_running_limit(const rl_scheduler *scheduler)
{
    bool use_lanes = scheduler->caller_count / scheduler->core_count >= scheduler->plan.min_lanes;
    return use_lanes ? scheduler->core_count : scheduler->caller_count;
}

static void
resume_callers_up_to_limit(rl_scheduler *scheduler)
{
    while (scheduler->queue_length > 0 && scheduler->running_count < get_running_limit(scheduler)) {
        resume_caller(scheduler, dequeue_caller(scheduler));
    }
}

/* Sleeps until the caller's chain is complete, or until the caller has to run again. */
static void
park_caller(rl_scheduler *scheduler, caller *self)
{
    self->parked = true;
    scheduler->running_count--;
    enqueue_caller(scheduler, self);
    while (self->parked) {
        rl_condition_wait(&self->resumed, &scheduler->mutex, RL_FOREVER);
    }
}

/* Advances the caller's chain by one batch, with parked chains in the spare lanes if there are
 * enough of them. Releases the mutex while it computes. */
static void
run_batch(rl_scheduler *scheduler, caller *self)
{
    rl_plan plan = scheduler->plan;
    int batch_size = Py_MIN(1 + scheduler->queue_length, plan.width);
    if (batch_size < plan.min_lanes) {
        batch_size = 1;
    }
    caller *batch[RL_MAX_LANES];
    rl_chain *chains[RL_MAX_LANES];
    unsigned round_count = RL_BATCH_ROUNDS;
    for (int i = 0; i < batch_size; i++) {
        batch[i] = i == 0 ? self : dequeue_caller(scheduler);
        chains[i] = batch[i]->chain;
        round_count = Py_MIN(round_count, batch[i]->remaining_rounds);
    }
    if (batch_size > 1) {
        scheduler->statistics.shared_batch_count++;
    }

    rl_mutex_unlock(&scheduler->mutex);
    rl_plan_advance(&plan, chains, batch_size, round_count);
    rl_mutex_lock(&scheduler->mutex);

    self->remaining_rounds -= round_count;
    for (int i = 1; i < batch_size; i++) {
        batch[i]->remaining_rounds -= round_count;
        if (batch[i]->remaining_rounds == 0) {
            resume_caller(scheduler, batch[i]);
        }
        else {
            enqueue_caller(scheduler, batch[i]);
        }
    }
}

static void
advance_shared_chain(rl_scheduler *scheduler, rl_chain *chain, unsigned round_count)
{
    caller self = {.chain = chain, .remaining_rounds = round_count};
    bool can_park = rl_condition_init(&self.resumed) == 0;
    scheduler->caller_count++;
    scheduler->running_count++;
    while (self.remaining_rounds > 0) {
        if (can_park && scheduler->running_count > get_running_limit(scheduler)) {
            park_caller(scheduler, &self);
        }
        else {
            resume_callers_up_to_limit(scheduler);
            run_batch(scheduler, &self);
        }
    }
    scheduler->caller_count--;
    scheduler->running_count--;
    resume_callers_up_to_limit(scheduler);
    if (can_park) {
        rl_condition_destroy(&self.resumed);
    }
}

void
rl_scheduler_advance(rl_scheduler *scheduler, rl_chain *chains, int chain_count,
                     unsigned round_count)
{
    rl_mutex_lock(&scheduler->mutex);
    scheduler->statistics.chain_count += (uint64_t)chain_count;
    rl_plan plan = scheduler->plan;
    int index = 0;
    /* The blocks of a long key fill the lanes without other callers. */
    while (chain_count - index >= Py_MAX(plan.min_lanes, 2)) {
        rl_chain *group[RL_MAX_LANES];
        int group_size = Py_MIN(chain_count - index, plan.width);
        for (int i = 0; i < group_size; i++) {
            group[i] = &chains[index++];
        }
        rl_mutex_unlock(&scheduler->mutex);
        rl_plan_advance(&plan, group, group_size, round_count);
        rl_mutex_lock(&scheduler->mutex);
    }
    for (; index < chain_count; index++) {
        advance_shared_chain(scheduler, &chains[index], round_count);
    }
    rl_mutex_unlock(&scheduler->mutex);
}
