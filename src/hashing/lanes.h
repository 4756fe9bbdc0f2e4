/* lanes.h: SHA-256 and SHA-512 kernels that hash several independent inputs in parallel.
 *
 * The kernels are stateless and use neither Python nor libcrypto, so any thread may call them. No
 * branch or memory index depends on the contents of a chain or a message. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define RL_MAX_LANES 16

static inline void
rl_wipe(void *secret, size_t size)
{
    memset(secret, 0, size);
    __asm__ volatile("" : : "r"(secret) : "memory"); /* prevents dead store elimination */
}

typedef enum { RL_SHA256, RL_SHA512, RL_FAMILIES } rl_family;

/* One block of a derived key, as SHA-2 words. SHA-256 uses the low 32 bits of each word. */
typedef struct {
    uint64_t inner[8], outer[8]; /* the hash's state after each of HMAC's padded keys */
    uint64_t link[8];            /* the latest HMAC, U(i) in RFC 8018 */
    uint64_t sum[8];             /* the XOR of every link so far */
} rl_chain;

/* Adds `round_count` links to each of `chain_count` chains. */
typedef void rl_advance(rl_chain *const *chains, int chain_count, unsigned round_count);

/* A partly hashed message: the hash state, and the address of the first unprocessed byte. */
typedef struct {
    uint64_t state[8];
    const unsigned char *next;
} rl_message_state;

/* Hashes the next `block_count` blocks of each of `messages`. `message_count` is at least 1. */
typedef void rl_absorb(rl_message_state *const *messages, int message_count, size_t block_count);

typedef struct {
    const char *name;
    bool (*is_supported)(void);
    int width[RL_FAMILIES];           /* the maximum inputs per call; 0 for an unsupported family */
    rl_advance *advance[RL_FAMILIES]; /* NULL for an unsupported family */
    rl_absorb *absorb[RL_FAMILIES];   /* also NULL if the kernel only advances chains */
} rl_kernel;

/* The kernels, widest first. The name of the last entry is NULL. */
extern const rl_kernel rl_kernels[];
