/* lanes_sha_ni.h: two interleaved SHA-256 chains on x86's SHA instructions. lanes.c includes it.
 *
 * Each SHA256RNDS2 depends on the previous one, so a single chain leaves the SHA unit idle for half
 * of its cycles. A second, independent chain uses those cycles. */
#include <cpuid.h>
#include <immintrin.h>

#define SHA_NI_WIDTH 2
#define SHA_NI_TARGET __attribute__((target("sha,ssse3")))
#define REVERSE_WORDS(vector) _mm_shuffle_epi32(vector, 0x1b)

/* SHA-256's eight working variables, in the two registers that the instructions take. */
typedef struct {
    __m128i abef, cdgh;
} sha_ni_state;

static bool
has_sha_ni(void)
{
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ebx & bit_SHA);
}

static inline sha_ni_state
load_state(const uint64_t words[8])
{
    return (sha_ni_state){
        .abef = _mm_set_epi32((int)words[0], (int)words[1], (int)words[4], (int)words[5]),
        .cdgh = _mm_set_epi32((int)words[2], (int)words[3], (int)words[6], (int)words[7]),
    };
}

static inline void
store_state(sha_ni_state state, uint64_t words[8])
{
    static const int word_indices[8] = {5, 4, 1, 0, 7, 6, 3, 2};
    uint32_t elements[8];
    memcpy(elements, &state, sizeof(elements));
    for (int i = 0; i < 8; i++) {
        words[word_indices[i]] = elements[i];
    }
    rl_wipe(elements, sizeof(elements));
}

/* Replaces each digest in `links` with the hash of that digest, continuing from `keyed`. */
SHA_NI_TARGET __attribute__((always_inline)) static inline void
hash_links(const sha_ni_state keyed[SHA_NI_WIDTH], sha_ni_state links[SHA_NI_WIDTH])
{
    __m128i schedule[SHA_NI_WIDTH][4];
    sha_ni_state states[SHA_NI_WIDTH];
#pragma GCC unroll 2
    for (int lane = 0; lane < SHA_NI_WIDTH; lane++) {
        schedule[lane][0] = REVERSE_WORDS(_mm_unpackhi_epi64(links[lane].cdgh, links[lane].abef));
        schedule[lane][1] = REVERSE_WORDS(_mm_unpacklo_epi64(links[lane].cdgh, links[lane].abef));
        /* The padding, which ends with the bit length of the key block and the digest. */
        schedule[lane][2] = _mm_setr_epi32(INT32_MIN, 0, 0, 0);
        schedule[lane][3] = _mm_setr_epi32(0, 0, 0, (16 + 8) * 32);
        states[lane] = keyed[lane];
    }
#pragma GCC unroll 16
    for (size_t i = 0; i < 16; i++) {
        const uint64_t *k = &round_constants[4 * i];
        __m128i constants = _mm_setr_epi32((int)(k[0] >> 32), (int)(k[1] >> 32), (int)(k[2] >> 32),
                                           (int)(k[3] >> 32));
#pragma GCC unroll 2
        for (int lane = 0; lane < SHA_NI_WIDTH; lane++) {
            __m128i *w = schedule[lane];
            if (i >= 4) {
                __m128i partial = _mm_add_epi32(_mm_sha256msg1_epu32(w[i & 3], w[(i + 1) & 3]),
                                                _mm_alignr_epi8(w[(i + 3) & 3], w[(i + 2) & 3], 4));
                w[i & 3] = _mm_sha256msg2_epu32(partial, w[(i + 3) & 3]);
            }
            __m128i input = _mm_add_epi32(w[i & 3], constants);
            sha_ni_state *state = &states[lane];
            /* Two rounds move ABEF into CDGH, so the registers swap roles twice. */
            state->cdgh = _mm_sha256rnds2_epu32(state->cdgh, state->abef, input);
            input = _mm_unpackhi_epi64(input, input);
            state->abef = _mm_sha256rnds2_epu32(state->abef, state->cdgh, input);
        }
    }
#pragma GCC unroll 2
    for (int lane = 0; lane < SHA_NI_WIDTH; lane++) {
        links[lane].abef = _mm_add_epi32(states[lane].abef, keyed[lane].abef);
        links[lane].cdgh = _mm_add_epi32(states[lane].cdgh, keyed[lane].cdgh);
    }
}

SHA_NI_TARGET static void
sha256_sha_ni_advance(rl_chain *const *chains, int chain_count, unsigned round_count)
{
    struct {
        sha_ni_state inner[SHA_NI_WIDTH], outer[SHA_NI_WIDTH];
        sha_ni_state link[SHA_NI_WIDTH], sum[SHA_NI_WIDTH];
    } lanes;

    memset(&lanes, 0, sizeof(lanes));
    for (int lane = 0; lane < chain_count; lane++) {
        lanes.inner[lane] = load_state(chains[lane]->inner);
        lanes.outer[lane] = load_state(chains[lane]->outer);
        lanes.link[lane] = load_state(chains[lane]->link);
        lanes.sum[lane] = load_state(chains[lane]->sum);
    }
    for (unsigned round = 0; round < round_count; round++) {
        hash_links(lanes.inner, lanes.link);
        hash_links(lanes.outer, lanes.link);
        for (int lane = 0; lane < SHA_NI_WIDTH; lane++) {
            lanes.sum[lane].abef ^= lanes.link[lane].abef;
            lanes.sum[lane].cdgh ^= lanes.link[lane].cdgh;
        }
    }
    for (int lane = 0; lane < chain_count; lane++) {
        store_state(lanes.link[lane], chains[lane]->link);
        store_state(lanes.sum[lane], chains[lane]->sum);
    }
    rl_wipe(&lanes, sizeof(lanes));
}
