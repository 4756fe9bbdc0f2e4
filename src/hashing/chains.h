/* chains.h: PBKDF2 chains, and the choice between libcrypto's SHA-2 and a vector kernel.
 *
 * Each block of a derived key is one chain: a sequence of HMACs, called links, where each link is
 * the HMAC of the previous link. The functions run on any thread, without the GIL unless stated. */
#pragma once

#include "hashing/hashing.h"
#include "hashing/lanes.h"

/* The rounds between two checks for new work or cancellation: a few hundred microseconds. */
#define RL_BATCH_ROUNDS 512U

/* The implementation that advances one family's chains or messages. */
typedef struct {
    rl_family family;
    const rl_kernel *kernel; /* NULL if the lanes are never used */
    int width;               /* the maximum number of chains that one thread advances at a time */
    int min_lanes;           /* the minimum number of chains for which `kernel` beats libcrypto */
} rl_plan;

/* Returns the family of `algorithm`, or RL_FAMILIES unless it is SHA-256 or SHA-512. */
rl_family rl_family_identify(const EVP_MD *algorithm);

typedef enum { RL_CHAINS, RL_MESSAGES, RL_WORKLOADS } rl_workload;

/* With the GIL. Sets `plan` to the fastest one for this processor, which the first call measures.
 * `method` is NULL except in tests, which name a kernel or "serial". Returns -1 with ValueError set
 * if the processor has no such kernel. */
int rl_plan_choose(rl_plan *plan, rl_family family, rl_workload workload, const char *method);

static inline bool
rl_plan_equals(const rl_plan *left, const rl_plan *right)
{
    return left->family == right->family && left->kernel == right->kernel;
}

/* Adds `round_count` links to each of `chains`. `chain_count` is at most `plan->width`. */
void rl_plan_advance(const rl_plan *plan, rl_chain *const *chains, int chain_count,
                     unsigned round_count);

/* Sets `chain->inner` and `chain->outer` from the HMAC key. */
void rl_chain_set_key(rl_chain *chain, rl_family family, const void *key, size_t size);

/* Sets `chain->link` and `chain->sum` from `first_link`. */
void rl_chain_begin(rl_chain *chain, rl_family family, const unsigned char *first_link);

/* Writes the first `size` bytes of the chain's key block to `block`. */
void rl_chain_end(const rl_chain *chain, rl_family family, unsigned char *block, size_t size);

/* Zeroes the stack below the caller, where the kernels may have spilled secret registers. */
void rl_wipe_stack(void);
