/* messages.h: computes the SHA-256 or SHA-512 digests of several short messages, in vector lanes
 * while enough messages have blocks left. Runs on any thread, without the GIL. */
#pragma once

#include "hashing/chains.h"

typedef struct {
    const unsigned char *data;
    size_t size; /* must be less than 512 MiB */
    unsigned char *digest;
} rl_message;

/* Returns the minimum number of messages for which the plan's kernel beats libcrypto. The result
 * may exceed `plan->width`. */
int rl_messages_get_min_lanes(const rl_plan *plan);

/* Writes the digest of each of `messages`. `message_count` is at most `plan->width`. */
void rl_messages_digest(const rl_plan *plan, const rl_message *messages, int message_count);
