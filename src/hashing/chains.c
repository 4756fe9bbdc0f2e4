#include "hashing/chains.h"

#define CALIBRATION_ROUNDS 24
#define CALIBRATION_RUNS 4
#define STACK_WIPE_BYTES 8192

#if PY_LITTLE_ENDIAN
#define BIG_ENDIAN_32(word) __builtin_bswap32(word)
#define BIG_ENDIAN_64(word) __builtin_bswap64(word)
#else
#define BIG_ENDIAN_32(word) (word)
#define BIG_ENDIAN_64(word) (word)
#endif

/* Defines `name`_advance, which is an rl_advance, and `name`_set_key for one hash function.
 * Both call libcrypto, which uses the processor's SHA instructions if it has any. */
#define DEFINE_FAMILY(name, SHA, BITS)                                                         \
    static void name##_advance(rl_chain *const *chains, int chain_count, unsigned round_count) \
    {                                                                                          \
        void (*transform)(SHA##_CTX *, const unsigned char *) = rl_crypto->SHA##_Transform;    \
        SHA##_CTX context;                                                                     \
        uint##BITS##_t block[16] = {0};                                                        \
        block[8] = BIG_ENDIAN_##BITS((uint##BITS##_t)1 << ((BITS)-1));                         \
        block[15] = BIG_ENDIAN_##BITS((uint##BITS##_t)(16 + 8) * (BITS));                      \
        for (int lane = 0; lane < chain_count; lane++) {                                       \
            rl_chain *chain = chains[lane];                                                    \
            __typeof__(context.h) keyed_states[2], sum;                                        \
            for (int i = 0; i < 8; i++) {                                                      \
                keyed_states[0][i] = chain->inner[i];                                          \
                keyed_states[1][i] = chain->outer[i];                                          \
                context.h[i] = chain->link[i];                                                 \
                sum[i] = chain->sum[i];                                                        \
            }                                                                                  \
            for (unsigned round = 0; round < round_count; round++) {                           \
                for (int half = 0; half < 2; half++) {                                         \
                    for (int i = 0; i < 8; i++) {                                              \
                        block[i] = BIG_ENDIAN_##BITS(context.h[i]);                            \
                    }                                                                          \
                    memcpy(context.h, keyed_states[half], sizeof(context.h));                  \
                    transform(&context, (const unsigned char *)block);                         \
                }                                                                              \
                for (int i = 0; i < 8; i++) {                                                  \
                    sum[i] ^= context.h[i];                                                    \
                }                                                                              \
            }                                                                                  \
            for (int i = 0; i < 8; i++) {                                                      \
                chain->link[i] = context.h[i];                                                 \
                chain->sum[i] = sum[i];                                                        \
            }                                                                                  \
            rl_wipe(keyed_states, sizeof(keyed_states));                                       \
            rl_wipe(sum, sizeof(sum));                                                         \
        }                                                                                      \
        rl_wipe(&context, sizeof(context));                                                    \
        rl_wipe(block, sizeof(block));                                                         \
    }                                                                                          \
                                                                                               \
    static void name##_set_key(rl_chain *chain, const void *key, size_t size)                  \
    {                                                                                          \
        SHA##_CTX context;                                                                     \
        unsigned char block[SHA##_CBLOCK] = {0};                                               \
        if (size > sizeof(block)) {                                                            \
            rl_crypto->SHA##_Init(&context);                                                   \
            rl_crypto->SHA##_Update(&context, key, size);                                      \
            rl_crypto->SHA##_Final(block, &context);                                           \
        }                                                                                      \
        else if (size > 0) {                                                                   \
            memcpy(block, key, size);                                                          \
        }                                                                                      \
        for (int half = 0; half < 2; half++) {                                                 \
            for (size_t i = 0; i < sizeof(block); i++) {                                       \
                block[i] ^= half == 0 ? 0x36 : 0x36 ^ 0x5c; /* RFC 2104's ipad, then opad */   \
            }                                                                                  \
            rl_crypto->SHA##_Init(&context);                                                   \
            rl_crypto->SHA##_Update(&context, block, sizeof(block));                           \
            for (int i = 0; i < 8; i++) {                                                      \
                (half == 0 ? chain->inner : chain->outer)[i] = context.h[i];                   \
            }                                                                                  \
        }                                                                                      \
        rl_wipe(&context, sizeof(context));                                                    \
        rl_wipe(block, sizeof(block));                                                         \
    }

DEFINE_FAMILY(sha256, SHA256, 32)
DEFINE_FAMILY(sha512, SHA512, 64)

static rl_advance *const serial_advance[RL_FAMILIES] = {sha256_advance, sha512_advance};
static const size_t word_bytes[RL_FAMILIES] = {4, 8};

void
rl_chain_set_key(rl_chain *chain, rl_family family, const void *key, size_t size)
{
    if (family == RL_SHA256) {
        sha256_set_key(chain, key, size);
    }
    else {
        sha512_set_key(chain, key, size);
    }
}

void
rl_chain_begin(rl_chain *chain, rl_family family, const unsigned char *first_link)
{
    for (int i = 0; i < 8; i++) {
        uint64_t word = 0;
        for (size_t byte = 0; byte < word_bytes[family]; byte++) {
            word = word << 8 | *first_link++;
        }
        chain->link[i] = chain->sum[i] = word;
    }
}

void
rl_chain_end(const rl_chain *chain, rl_family family, unsigned char *block, size_t size)
{
    for (int i = 0; size > 0; i++) {
        for (size_t byte = word_bytes[family]; byte > 0 && size > 0; byte--, size--) {
            *block++ = (unsigned char)(chain->sum[i] >> 8 * (byte - 1));
        }
    }
}

rl_family
rl_family_identify(const EVP_MD *algorithm)
{
    int type = rl_crypto->EVP_MD_get_type(algorithm);
    switch (type) {
    case NID_sha256:
        return RL_SHA256;
    case NID_sha512:
        return RL_SHA512;
    default:
        return RL_FAMILIES;
    }
}

static bool
supports_workload(const rl_kernel *kernel, rl_family family, rl_workload workload)
{
    return workload == RL_CHAINS ? kernel->advance[family] != NULL : kernel->absorb[family] != NULL;
}

static rl_plan
make_serial_plan(rl_family family)
{
    return (rl_plan){.family = family, .kernel = NULL, .width = 1, .min_lanes = INT_MAX};
}

static rl_plan
make_kernel_plan(rl_family family, const rl_kernel *kernel, int min_lanes)
{
    return (rl_plan){family, kernel, kernel->width[family], min_lanes};
}

/* Returns the minimum duration of a short call to `advance`. A kernel's duration does not depend
 * on the number of chains. */
static uint64_t
measure_advance_ns(rl_advance *advance)
{
    rl_chain chain = {0}, *chains[] = {&chain};
    uint64_t min_ns = UINT64_MAX;
    for (int i = 0; i < CALIBRATION_RUNS; i++) {
        uint64_t start_ns = rl_clock_now();
        advance(chains, 1, CALIBRATION_ROUNDS);
        uint64_t elapsed_ns = rl_clock_now() - start_ns;
        min_ns = Py_MIN(min_ns, elapsed_ns);
    }
    return Py_MAX(min_ns, 1);
}

/* The result of calibration, small enough to be one lock-free atomic. */
typedef struct {
    _Alignas(uint32_t) int16_t kernel_index; /* in rl_kernels, or -1 if libcrypto is faster */
    int16_t min_lanes;                       /* rl_plan.min_lanes, or 0 before calibration */
} calibration;

/* Finds the kernel with the lowest time per chain. That has to be measured: it depends on the SHA
 * instructions, and on the real width of the vector units. */
static calibration
calibrate_kernels(rl_family family, rl_workload workload)
{
    calibration result = {.kernel_index = -1, .min_lanes = 1};
    uint64_t serial_ns = measure_advance_ns(serial_advance[family]);
    uint64_t min_ns_per_chain = serial_ns;
    for (const rl_kernel *kernel = rl_kernels; kernel->name != NULL; kernel++) {
        if (!supports_workload(kernel, family, workload) || !kernel->is_supported()) {
            continue;
        }
        uint64_t kernel_ns = measure_advance_ns(kernel->advance[family]);
        uint64_t ns_per_chain = kernel_ns / (uint64_t)kernel->width[family];
        if (ns_per_chain < min_ns_per_chain) {
            min_ns_per_chain = ns_per_chain;
            result.kernel_index = (int16_t)(kernel - rl_kernels);
            result.min_lanes = (int16_t)(kernel_ns / serial_ns + 1);
        }
    }
    return result;
}

static rl_plan
get_fastest_plan(rl_family family, rl_workload workload)
{
    static _Atomic calibration cache[RL_FAMILIES][RL_WORKLOADS];
    calibration result = cache[family][workload];
    if (result.min_lanes == 0) {
        result = calibrate_kernels(family, workload);
        cache[family][workload] = result;
    }
    if (result.kernel_index < 0) {
        return make_serial_plan(family);
    }
    return make_kernel_plan(family, &rl_kernels[result.kernel_index], result.min_lanes);
}

int
rl_plan_choose(rl_plan *plan, rl_family family, rl_workload workload, const char *method)
{
    if (method == NULL) {
        *plan = get_fastest_plan(family, workload);
        return 0;
    }
    *plan = make_serial_plan(family);
    if (strcmp(method, "serial") == 0) {
        return 0;
    }
    for (const rl_kernel *kernel = rl_kernels; kernel->name != NULL; kernel++) {
        if (strcmp(method, kernel->name) == 0 && kernel->is_supported()) {
            if (supports_workload(kernel, family, workload)) {
                *plan = make_kernel_plan(family, kernel, 1);
            }
            return 0;
        }
    }
    PyErr_Format(PyExc_ValueError,
                 "method must be 'serial' or a kernel that this processor supports, got '%s'",
                 method);
    return -1;
}

void
rl_plan_advance(const rl_plan *plan, rl_chain *const *chains, int chain_count, unsigned round_count)
{
    if (chain_count >= plan->min_lanes) {
        plan->kernel->advance[plan->family](chains, chain_count, round_count);
    }
    else {
        serial_advance[plan->family](chains, chain_count, round_count);
    }
}

__attribute__((noinline)) void
rl_wipe_stack(void)
{
    unsigned char stack[STACK_WIPE_BYTES];
    rl_wipe(stack, sizeof(stack));
}
