/* lanes_template.h: an rl_advance and an rl_absorb function, on the compiler's vector types.
 *
 * lanes.c defines these macros before it includes this file:
 *   LANES_NAME(suffix)  the full name of each generated function or type
 *   LANES_WORD_BITS     32 for SHA-256, 64 for SHA-512
 *   LANES_BYTES         the size of a vector
 *   LANES_TARGET        the function attribute that enables the instruction set */

#define ROTATE(x, n) (((x) >> (n)) | ((x) << (LANES_WORD_BITS - (n))))
#define BIG_SIGMA(x, p, q, r) (ROTATE(x, p) ^ ROTATE(x, q) ^ ROTATE(x, r))
#define SMALL_SIGMA(x, p, q, r) (ROTATE(x, p) ^ ROTATE(x, q) ^ ((x) >> (r)))

/* Stops the compiler from reassociating a sum. Otherwise it adds the latest available term first,
 * which lengthens the critical path of each round. */
#ifdef __x86_64__
#define REASSOCIATION_BARRIER(x) __asm__("" : "+v"(x))
#else
#define REASSOCIATION_BARRIER(x) __asm__("" : "+w"(x))
#endif

#if LANES_WORD_BITS == 32
#define WORD uint32_t
#define STEPS 64
#define SUM0(x) BIG_SIGMA(x, 2, 13, 22)
#define SUM1(x) BIG_SIGMA(x, 6, 11, 25)
#define MIX0(x) SMALL_SIGMA(x, 7, 18, 3)
#define MIX1(x) SMALL_SIGMA(x, 17, 19, 10)
#else
#define WORD uint64_t
#define STEPS 80
#define SUM0(x) BIG_SIGMA(x, 28, 34, 39)
#define SUM1(x) BIG_SIGMA(x, 14, 18, 41)
#define MIX0(x) SMALL_SIGMA(x, 1, 8, 7)
#define MIX1(x) SMALL_SIGMA(x, 19, 61, 6)
#endif

#define WIDTH (LANES_BYTES * 8 / LANES_WORD_BITS)

/* The shuffle indices that interleave two vectors, starting at word `i` of each vector. */
#define PAIR(i) (i), (i) + WIDTH
#if WIDTH == 2
#define ALTERNATING(i) PAIR(i)
#elif WIDTH == 4
#define ALTERNATING(i) PAIR(i), PAIR((i) + 1)
#elif WIDTH == 8
#define ALTERNATING(i) PAIR(i), PAIR((i) + 1), PAIR((i) + 2), PAIR((i) + 3)
#else
#define ALTERNATING(i)                                                                  \
    PAIR(i), PAIR((i) + 1), PAIR((i) + 2), PAIR((i) + 3), PAIR((i) + 4), PAIR((i) + 5), \
        PAIR((i) + 6), PAIR((i) + 7)
#endif
#ifdef __clang__
#define INTERLEAVE(x, y, i) __builtin_shufflevector(x, y, ALTERNATING(i))
#else
#define INTERLEAVE(x, y, i) __builtin_shuffle(x, y, (vector){ALTERNATING(i)})
#endif

#define vector LANES_NAME(vector)
#define INLINE LANES_TARGET __attribute__((always_inline)) static inline

typedef WORD vector __attribute__((vector_size(LANES_BYTES)));

/* Applies SHA-2's compression function to the block `w`, and overwrites `w`. `end` may alias
 * `start`. */
INLINE void
LANES_NAME(compress)(const vector start[8], vector w[16], vector end[8])
{
    vector a = start[0], b = start[1], c = start[2], d = start[3];
    vector e = start[4], f = start[5], g = start[6], h = start[7];
#pragma GCC unroll 80
    for (int i = 0; i < STEPS; i++) {
        if (i >= 16) {
            w[i & 15] += MIX0(w[(i + 1) & 15]) + w[(i + 9) & 15] + MIX1(w[(i + 14) & 15]);
        }
        vector t1 = h + w[i & 15] + (WORD)(round_constants[i] >> (64 - LANES_WORD_BITS));
        REASSOCIATION_BARRIER(t1);
        t1 += g ^ (e & (f ^ g));
        REASSOCIATION_BARRIER(t1);
        t1 += SUM1(e);
        vector t2 = SUM0(a) + (b ^ ((a ^ b) & (b ^ c)));
        REASSOCIATION_BARRIER(t2);
        h = g;
        g = f;
        f = e;
        e = d + t1;
        d = c;
        c = b;
        b = a;
        a = t1 + t2;
    }
    const vector working[8] = {a, b, c, d, e, f, g, h};
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) {
        end[i] = start[i] + working[i];
    }
}

LANES_TARGET static void
LANES_NAME(advance)(rl_chain *const *chains, int chain_count, unsigned round_count)
{
    struct {
        vector keyed[2][8], link[8], sum[8];
    } lanes;

    memset(&lanes, 0, sizeof(lanes));
    for (int lane = 0; lane < chain_count; lane++) {
        for (int i = 0; i < 8; i++) {
            lanes.keyed[0][i][lane] = (WORD)chains[lane]->inner[i];
            lanes.keyed[1][i][lane] = (WORD)chains[lane]->outer[i];
            lanes.link[i][lane] = (WORD)chains[lane]->link[i];
            lanes.sum[i][lane] = (WORD)chains[lane]->sum[i];
        }
    }

    /* An HMAC of one digest is two compressions that differ only in their starting state. */
    for (uint64_t half = 0; half < 2 * (uint64_t)round_count; half++) {
        vector w[16];
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) {
            w[i] = lanes.link[i];
            w[i + 8] = (vector){0};
        }
        w[8] += (WORD)1 << (LANES_WORD_BITS - 1);
        w[15] += (WORD)(16 + 8) * LANES_WORD_BITS; /* the length of the key block and the digest */
        LANES_NAME(compress)(lanes.keyed[half & 1], w, lanes.link);
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) {
            if (half & 1) {
                lanes.sum[i] ^= lanes.link[i];
            }
        }
    }

    for (int lane = 0; lane < chain_count; lane++) {
        for (int i = 0; i < 8; i++) {
            chains[lane]->link[i] = lanes.link[i][lane];
            chains[lane]->sum[i] = lanes.sum[i][lane];
        }
    }
    rl_wipe(&lanes, sizeof(lanes));
}

/* Loads LANES_BYTES from each message. `words[i]` receives every message's i-th big-endian word. */
INLINE void
LANES_NAME(load)(const unsigned char *const *messages, size_t offset, vector words[WIDTH])
{
#pragma GCC unroll 16
    for (int i = 0; i < WIDTH; i++) {
        memcpy(&words[i], messages[i] + offset, LANES_BYTES);
#pragma GCC unroll 3
        for (int bits = 8; bits < LANES_WORD_BITS; bits *= 2) {
            const WORD low_halves = (WORD)-1 / (((WORD)1 << bits) + 1);
            words[i] = (words[i] >> bits & low_halves) | (words[i] << bits & ~low_halves);
        }
    }
    /* Interleaving the upper and lower halves of the rows log2(WIDTH) times transposes `words`. */
#pragma GCC unroll 4
    for (int stride = 1; stride < WIDTH; stride *= 2) {
        vector rows[WIDTH];
#pragma GCC unroll 16
        for (int i = 0; i < WIDTH; i++) {
            rows[i] = words[i];
        }
#pragma GCC unroll 8
        for (int i = 0; i < WIDTH; i += 2) {
            words[i] = INTERLEAVE(rows[i / 2], rows[(WIDTH + i) / 2], 0);
            words[i + 1] = INTERLEAVE(rows[i / 2], rows[(WIDTH + i) / 2], WIDTH / 2);
        }
    }
}

LANES_TARGET static void
LANES_NAME(absorb)(rl_message_state *const *messages, int message_count, size_t block_count)
{
    const unsigned char *data[WIDTH];
    vector state[8] = {{0}};
    for (int lane = 0; lane < WIDTH; lane++) {
        const rl_message_state *message = messages[lane < message_count ? lane : 0];
        data[lane] = message->next;
        for (int i = 0; i < 8; i++) {
            state[i][lane] = (WORD)message->state[i];
        }
    }

    const size_t size = block_count * 16 * sizeof(WORD);
    for (size_t offset = 0; offset < size; offset += 16 * sizeof(WORD)) {
        vector w[16];
#pragma GCC unroll 8
        for (int i = 0; i < 16; i += WIDTH) {
            LANES_NAME(load)(data, offset + i * sizeof(WORD), &w[i]);
        }
        LANES_NAME(compress)(state, w, state);
    }

    for (int lane = 0; lane < message_count; lane++) {
        messages[lane]->next += size;
        for (int i = 0; i < 8; i++) {
            messages[lane]->state[i] = state[i][lane];
        }
    }
    rl_wipe(state, sizeof(state));
}

#undef LANES_NAME
#undef WIDTH
#undef PAIR
#undef ALTERNATING
#undef INTERLEAVE
#undef vector
#undef INLINE
#undef LANES_WORD_BITS
#undef ROTATE
#undef BIG_SIGMA
#undef SMALL_SIGMA
#undef REASSOCIATION_BARRIER
#undef WORD
#undef STEPS
#undef SUM0
#undef SUM1
#undef MIX0
#undef MIX1
