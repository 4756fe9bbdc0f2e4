#include "hashing/messages.h"

/* Defines `name`_begin and `name`_finish for one hash function. `name`_finish hashes the
 * remainder of a message with libcrypto. */
#define DEFINE_FAMILY(name, SHA)                                                           \
    static void name##_begin(rl_message_state *progress)                                   \
    {                                                                                      \
        SHA##_CTX context;                                                                 \
        rl_crypto->SHA##_Init(&context);                                                   \
        for (int i = 0; i < 8; i++) {                                                      \
            progress->state[i] = context.h[i];                                             \
        }                                                                                  \
    }                                                                                      \
                                                                                           \
    static void name##_finish(const rl_message_state *progress, const rl_message *message) \
    {                                                                                      \
        SHA##_CTX context;                                                                 \
        size_t hashed_bytes = (size_t)(progress->next - message->data);                    \
        rl_crypto->SHA##_Init(&context);                                                   \
        for (int i = 0; i < 8; i++) {                                                      \
            context.h[i] = progress->state[i];                                             \
        }                                                                                  \
        context.Nl = hashed_bytes * CHAR_BIT;                                              \
        rl_crypto->SHA##_Update(&context, progress->next, message->size - hashed_bytes);   \
        rl_crypto->SHA##_Final(message->digest, &context);                                 \
        rl_wipe(&context, sizeof(context));                                                \
    }

DEFINE_FAMILY(sha256, SHA256)
DEFINE_FAMILY(sha512, SHA512)

static const struct {
    size_t block_size;
    void (*begin)(rl_message_state *);
    void (*finish)(const rl_message_state *, const rl_message *);
} families[RL_FAMILIES] = {
    [RL_SHA256] = {SHA256_CBLOCK, sha256_begin, sha256_finish},
    [RL_SHA512] = {SHA512_CBLOCK, sha512_begin, sha512_finish},
};

int
rl_messages_get_min_lanes(const rl_plan *plan)
{
    /* Calibration calls libcrypto once per block. libcrypto is about a third faster on whole
     * messages, so the threshold is raised by a third. */
    return plan->kernel == NULL ? INT_MAX : plan->min_lanes + plan->min_lanes / 3;
}

/* Hashes the messages that have a whole block left, to the end of the shortest of them. Returns
 * false, and hashes nothing, if there are too few such messages. */
static bool
absorb_in_lanes(const rl_plan *plan, const rl_message *messages, rl_message_state *progress,
                int message_count)
{
    rl_message_state *unfinished[RL_MAX_LANES];
    int lane_count = 0;
    size_t min_block_count = SIZE_MAX;
    for (int i = 0; i < message_count; i++) {
        size_t remaining_bytes = messages[i].size - (size_t)(progress[i].next - messages[i].data);
        size_t block_count = remaining_bytes / families[plan->family].block_size;
        if (block_count > 0) {
            unfinished[lane_count++] = &progress[i];
            min_block_count = Py_MIN(min_block_count, block_count);
        }
    }
    if (lane_count < rl_messages_get_min_lanes(plan)) {
        return false;
    }
    plan->kernel->absorb[plan->family](unfinished, lane_count, min_block_count);
    return true;
}

void
rl_messages_digest(const rl_plan *plan, const rl_message *messages, int message_count)
{
    rl_message_state progress[RL_MAX_LANES];
    for (int i = 0; i < message_count; i++) {
        families[plan->family].begin(&progress[i]);
        progress[i].next = messages[i].data;
    }
    bool used_lanes = false;
    while (absorb_in_lanes(plan, messages, progress, message_count)) {
        used_lanes = true;
    }
    if (used_lanes) {
        rl_wipe_stack();
    }
    for (int i = 0; i < message_count; i++) {
        families[plan->family].finish(&progress[i], &messages[i]);
    }
    rl_wipe(progress, (size_t)message_count * sizeof(*progress));
}
