/* Checks every kernel that the processor can run. This program needs no Python or libcrypto:
 *
 *     cc -O2 -Isrc tests/native/lane_vectors.c src/hashing/lanes.c && ./a.out
 */
#include "hashing/lanes.h"

#include <stdio.h>
#include <string.h>

#define ITERATIONS 80000

/* The first block of the key for "Password" and "NaCl" (for SHA-256 that is RFC 7914's vector),
 * and for "password" and "salt". `link` is the key after one iteration, and `sum` after ITERATIONS.
 */
static const rl_chain vectors[RL_FAMILIES][2] = {
    [RL_SHA256] =
        {
            {{0x9d3028f6, 0xb1833708, 0x76ed5f6b, 0x369ed056, 0x8523393a, 0xe4062fdf, 0x7812517e,
              0x5e55cc04},
             {0xba41b6d3, 0x8707761b, 0xfd618328, 0xce1af885, 0x9880682a, 0xca1ec47c, 0x94c7c0d5,
              0x72679b5e},
             {0xc600404e, 0x39c9e97a, 0x7d7a745b, 0x32c3e742, 0x6387b365, 0x693c7f59, 0x300fd8a0,
              0x3aab4c6e},
             {0x4ddcd8f6, 0x0b98be21, 0x830cee5e, 0xf22701f9, 0x641a4418, 0xd04c0414, 0xaeff0887,
              0x6b34ab56}},
            {{0x2223a11b, 0x7c5e8344, 0x28cfd34c, 0x672804e4, 0x6726a8cb, 0x5360806b, 0xa1c77db8,
              0xfcd1abe0},
             {0x8efd7f67, 0x49d07bdb, 0x2c469482, 0x4530eb49, 0xb9ff4865, 0x5eaf2571, 0x40d71bec,
              0x9ec8f66a},
             {0x120fb6cf, 0xfcf8b32c, 0x43e72252, 0x56c4f837, 0xa86548c9, 0x2ccc3548, 0x0805987c,
              0xb70be17b},
             {0x6c38f8ec, 0xd8f19d4e, 0x186c0da6, 0x6f11a03c, 0x9b8563b4, 0x2bda987f, 0x1306008d,
              0xf831fba0}},
        },
    [RL_SHA512] =
        {
            {{0x78aee7c7806a5246, 0xf1434b2b5ef928f6, 0x4e7c436b4b308b4a, 0xfe5e0b4234b567b2,
              0xa6b3954c48d0078c, 0x1adc865076372f59, 0x184c13f90093c607, 0x5749a0149b8cdd83},
             {0x3bdc94658f8db721, 0x387fabafbab58b02, 0xfecf7ef466d7b2f7, 0x0856d22764ee33d8,
              0xdd0f7696cc84f1ed, 0x66e80ab4458b002a, 0x7c6b0e36f82f448b, 0x47fff2f566c72c0d},
             {0x4a8ab30437d8e959, 0xc896f7c0494a556e, 0x3e339ead445c9e1c, 0x83299fc9d23029a7,
              0x11a185ed3a5d3b5b, 0x40daefa0e7330aa6, 0x44b2b704815d6ac4, 0x066a2aed7a661ccc},
             {0xe6337d6fbeb645c7, 0x94d4a9b5b75b7b30, 0xdac9ac50376a91df, 0x1f4460f6060d5add,
              0xb2c1fd1f84409aba, 0xcc67de7eb4056e6b, 0xb06c2d82c3ef4ccd, 0x1bded0f675ed97c6}},
            {{0x749c5ac47d496b6d, 0x45782605cd12abf4, 0x465533f981b558c7, 0xce3e9520d57a5461,
              0xc2b2c16fa59a8b46, 0xf79219b0901e7fc8, 0x8e234a577d2efeda, 0x3661f8a06f693661},
             {0x0652498505fc3d64, 0x638a7a6245587a6d, 0xc7d49159ab61c3e3, 0x9b81a29a2b5255f5,
              0x030e220ffe89a735, 0xd84a2ccc17ef9f00, 0x94c59da96e79e560, 0xef52b56740b5dd41},
             {0x867f70cf1ade02cf, 0xf3752599a3a53dc4, 0xaf34c7a669815ae5, 0xd513554e1c8cf252,
              0xc02d470a285a0501, 0xbad999bfe943c08f, 0x050235d7d68b1da5, 0x5e63f73b60a57fce},
             {0x929c53a20755e55d, 0x315d72f75bd1b288, 0x36941fa991eb6d4a, 0xc7809e01a9fd8ef1,
              0x7167f6206c49e479, 0x04487c1faa461bd7, 0x3d210edda7b52339, 0x366cca2fff78041d}},
        },
};

static const rl_chain *
get_test_vector(rl_family family, int lane)
{
    return &vectors[family][__builtin_parity((unsigned)lane)];
}

static int
count_chain_mismatches(const rl_kernel *kernel, rl_family family, int count)
{
    rl_chain chains[RL_MAX_LANES], *pointers[RL_MAX_LANES] = {NULL};
    for (int lane = 0; lane < count; lane++) {
        chains[lane] = *get_test_vector(family, lane);
        memcpy(chains[lane].sum, chains[lane].link, sizeof(chains[lane].sum));
        pointers[lane] = &chains[lane];
    }
    kernel->advance[family](pointers, count, 7);
    kernel->advance[family](pointers, count, ITERATIONS - 1 - 7);
    int mismatch_count = 0;
    for (int lane = 0; lane < count; lane++) {
        const rl_chain *expected = get_test_vector(family, lane);
        if (memcmp(chains[lane].sum, expected->sum, sizeof(expected->sum)) != 0) {
            mismatch_count++;
        }
    }
    return mismatch_count;
}

/* SHA-512's initial state. SHA-256's initial state is the high 32 bits of each word. */
static const uint64_t initial_state[8] = {
    0x6a09e667f3bcc908, 0xbb67ae8584caa73b, 0x3c6ef372fe94f82b, 0xa54ff53a5f1d36f1,
    0x510e527fade682d1, 0x9b05688c2b3e6c1f, 0x1f83d9abfb41bd6b, 0x5be0cd19137e2179};

/* hashlib's digest of each lane's message, as its first word XOR its last. */
static const uint64_t folded_digests[RL_FAMILIES][RL_MAX_LANES] = {
    [RL_SHA256] = {0x3c0a98ab, 0xe7dd42b5, 0x4e31c2b5, 0x32740181, 0xc7a2c683, 0x6c04007b,
                   0x5a4194a4, 0xc5664c1f, 0x102c910d, 0xc150b9b0, 0x2f2ea718, 0xbd89fe01,
                   0x14adaacb, 0xe913ca74, 0xb05f9a48, 0x4b590c7d},
    [RL_SHA512] = {0x17753983e62850b4, 0xf818567486c525e9, 0xbfdb7f889993ae56, 0xdcbe36f7e5821cc4,
                   0xa291189506fd6d65, 0xcb205b0fc14e5072, 0xedb1edff9cddb5c5, 0x29f45508257eddea},
};

/* Writes the longest message that fits in three blocks, followed by its padding. */
static void
write_message(unsigned char *blocks, size_t word_size, size_t lane)
{
    size_t padded = 48 * word_size, size = padded - 2 * word_size - 1;
    for (size_t i = 0; i < padded; i++) {
        blocks[i] = i < size ? (i * i + 7 * lane * i + lane) % 251 : 0;
    }
    blocks[size] = 0x80;
    blocks[padded - 2] = (unsigned char)(size * 8 >> 8);
    blocks[padded - 1] = (unsigned char)(size * 8);
}

static int
count_digest_mismatches(const rl_kernel *kernel, rl_family family, int count)
{
    size_t word_size = family == RL_SHA256 ? 4 : 8;
    unsigned char blocks[RL_MAX_LANES][48 * 8 + 1]; /* the odd size misaligns most rows */
    rl_message_state messages[RL_MAX_LANES], *pointers[RL_MAX_LANES] = {NULL};
    for (int lane = 0; lane < count; lane++) {
        write_message(blocks[lane], word_size, (size_t)lane);
        for (int i = 0; i < 8; i++) {
            messages[lane].state[i] = initial_state[i] >> (64 - 8 * word_size);
        }
        messages[lane].next = blocks[lane];
        pointers[lane] = &messages[lane];
    }
    kernel->absorb[family](pointers, count, 1);
    kernel->absorb[family](pointers, count, 2);
    int mismatch_count = 0;
    for (int lane = 0; lane < count; lane++) {
        if ((messages[lane].state[0] ^ messages[lane].state[7]) != folded_digests[family][lane]) {
            mismatch_count++;
        }
    }
    return mismatch_count;
}

int
main(void)
{
    int checked_count = 0, failed_count = 0;
    for (const rl_kernel *kernel = rl_kernels; kernel->name != NULL; kernel++) {
        for (rl_family family = 0; family < RL_FAMILIES && kernel->is_supported(); family++) {
            if (kernel->advance[family] == NULL) {
                continue;
            }
            int mismatch_count = count_chain_mismatches(kernel, family, kernel->width[family]) +
                                 count_chain_mismatches(kernel, family, 1);
            if (kernel->absorb[family] != NULL) {
                mismatch_count += count_digest_mismatches(kernel, family, kernel->width[family]) +
                                  count_digest_mismatches(kernel, family, 1);
            }
            printf("%s %s: %s\n", kernel->name, family == RL_SHA256 ? "sha256" : "sha512",
                   mismatch_count == 0 ? "ok" : "FAILED");
            checked_count++;
            if (mismatch_count > 0) {
                failed_count++;
            }
        }
    }
    if (checked_count == 0) {
        puts("this processor supports none of the kernels");
    }
    return checked_count == 0 || failed_count > 0;
}
