/* libcrypto.h: the subset of OpenSSL's libcrypto that hashing uses, loaded at run time.
 *
 * A wheel cannot assume that libcrypto is installed, and must not load a second copy into the
 * process. These types and constants match OpenSSL 3 and 4, so other versions are rejected. */
#pragma once

#include "python/compat.h"

typedef struct EVP_MD EVP_MD;
typedef struct EVP_MD_CTX EVP_MD_CTX;
typedef struct HMAC_CTX HMAC_CTX;

enum { EVP_MAX_MD_SIZE = 64, EVP_MD_FLAG_XOF = 2, NID_sha256 = 672, NID_sha512 = 674 };
enum { SHA256_CBLOCK = 64, SHA512_CBLOCK = 128 };

/* Each context starts with the hash state and the low word of the bit count. `rest` is opaque. */
typedef struct {
    uint32_t h[8], Nl, rest[19];
} SHA256_CTX;

typedef struct {
    uint64_t h[8], Nl, rest[18];
} SHA512_CTX;

/* HMAC_CTX and SHA-2's block functions are deprecated, but their replacements are much slower for
 * short messages. A libcrypto that was built without these functions is rejected. */
/* clang-format off */
#define RL_LIBCRYPTO_FUNCTIONS(X)                                                         \
    X(unsigned, OPENSSL_version_major, void)                                              \
    X(void, ERR_clear_error, void)                                                        \
    X(const char *, OSSL_PROVIDER_get0_name, const void *provider)                        \
    X(int, EVP_default_properties_is_fips_enabled, void *library)                         \
    X(EVP_MD *, EVP_MD_fetch, void *library, const char *name, const char *properties)    \
    X(void, EVP_MD_free, EVP_MD *)                                                        \
    X(const void *, EVP_MD_get0_provider, const EVP_MD *)                                 \
    X(unsigned long, EVP_MD_get_flags, const EVP_MD *)                                    \
    X(int, EVP_MD_get_size, const EVP_MD *)                                               \
    X(int, EVP_MD_get_type, const EVP_MD *)                                               \
    X(EVP_MD_CTX *, EVP_MD_CTX_new, void)                                                 \
    X(void, EVP_MD_CTX_free, EVP_MD_CTX *)                                                \
    X(int, EVP_DigestInit_ex, EVP_MD_CTX *, const EVP_MD *, void *engine)                 \
    X(int, EVP_DigestUpdate, EVP_MD_CTX *, const void *data, size_t)                      \
    X(int, EVP_DigestFinal_ex, EVP_MD_CTX *, unsigned char *digest, unsigned *size)       \
    X(int, EVP_DigestFinalXOF, EVP_MD_CTX *, unsigned char *digest, size_t)               \
    X(HMAC_CTX *, HMAC_CTX_new, void)                                                     \
    X(void, HMAC_CTX_free, HMAC_CTX *)                                                    \
    X(int, HMAC_CTX_copy, HMAC_CTX *to, HMAC_CTX *from)                                   \
    X(int, HMAC_Init_ex, HMAC_CTX *, const void *key, int, const EVP_MD *, void *engine)  \
    X(int, HMAC_Update, HMAC_CTX *, const unsigned char *data, size_t)                    \
    X(int, HMAC_Final, HMAC_CTX *, unsigned char *digest, unsigned *size)                 \
    X(int, SHA256_Init, SHA256_CTX *)                                                     \
    X(int, SHA256_Update, SHA256_CTX *, const void *data, size_t)                         \
    X(int, SHA256_Final, unsigned char *digest, SHA256_CTX *)                             \
    X(void, SHA256_Transform, SHA256_CTX *, const unsigned char *block)                   \
    X(int, SHA512_Init, SHA512_CTX *)                                                     \
    X(int, SHA512_Update, SHA512_CTX *, const void *data, size_t)                         \
    X(int, SHA512_Final, unsigned char *digest, SHA512_CTX *)                             \
    X(void, SHA512_Transform, SHA512_CTX *, const unsigned char *block)
/* clang-format on */

typedef struct {
#define RL_DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
    RL_LIBCRYPTO_FUNCTIONS(RL_DECLARE)
#undef RL_DECLARE
} rl_libcrypto;

/* NULL until a library is loaded, and constant afterwards. Code that has an rl_algorithm may use
 * this table on any thread. */
extern _Atomic(const rl_libcrypto *) rl_crypto;

/* Implements _core.load_libcrypto(path). */
PyObject *rl_load_libcrypto(PyObject *module, PyObject *path);
