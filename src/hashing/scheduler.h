/* scheduler.h: lets threads that block in PBKDF2 at the same time share the vector lanes.
 *
 * The scheduler has no threads of its own, so it works on any thread, at exit and after a fork.
 * Each caller advances its own chain until there are enough callers for the lanes to be faster on
 * every core. Then one caller per core keeps running, and the rest park: they sleep while the
 * running callers advance the parked chains round-robin, in their spare lanes.
 *
 * A running caller never waits for the GIL, so a parked caller cannot deadlock against it. */
#pragma once

#include "hashing/chains.h"

typedef struct rl_scheduler rl_scheduler;

/* Returns this process's scheduler for `family`, or NULL if memory is exhausted. Any thread. */
rl_scheduler *rl_scheduler_get(rl_family family);

/* Sets the plan and the number of cores. Chains in progress use them from their next batch. */
void rl_scheduler_configure(rl_scheduler *scheduler, const rl_plan *plan, int core_count);

/* Adds `round_count` links to each of `chain_count` chains, and blocks until that is done.
 * `chain_count` is at most RL_MAX_LANES. The caller must not hold the GIL. */
void rl_scheduler_advance(rl_scheduler *scheduler, rl_chain *chains, int chain_count,
                          unsigned round_count);

typedef struct {
    uint64_t chain_count;        /* chains that have been submitted */
    uint64_t shared_batch_count; /* batches that advanced the chains of several callers */
} rl_scheduler_statistics;

rl_scheduler_statistics rl_scheduler_get_statistics(rl_scheduler *scheduler);
