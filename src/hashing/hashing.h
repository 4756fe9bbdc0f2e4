/* hashing.h: the digest and key-derivation jobs. */
#pragma once

#include "hashing/libcrypto.h"
#include "pool/job.h"

typedef struct {
    const EVP_MD *md;
    PyObject *owner; /* the capsule from _core.fetch_algorithm() that keeps `md` alive */
} rl_algorithm;

/* With the GIL. Stores a new reference to `capsule` and its digest in `algorithm`. Returns -1 with
 * an exception set if `capsule` is not an algorithm. */
int rl_algorithm_init(rl_algorithm *algorithm, PyObject *capsule);

/* Returns a new reference to the digest called `name`. Returns NULL if the digest is unknown, or if
 * libcrypto uses a FIPS or other non-default provider, where hashlib must do all of the work. */
EVP_MD *rl_digest_fetch(const char *name);

/* Returns a new HMAC context keyed with `key`, or NULL on failure. Does not need the GIL. */
HMAC_CTX *rl_hmac_new(const EVP_MD *algorithm, const Py_buffer *key);

/* Returns a context that is keyed with `password` and has absorbed `salt`, or NULL on failure. */
HMAC_CTX *rl_hmac_new_salted(const EVP_MD *algorithm, const Py_buffer *password,
                             const Py_buffer *salt);

/* Writes U(1) of RFC 8018 to `link`, for the zero-based `block_index`. `hmac` is overwritten with a
 * copy of `salted_hmac`, and stays keyed. Returns false on failure. */
bool rl_hmac_compute_first_link(HMAC_CTX *hmac, HMAC_CTX *salted_hmac, size_t block_index,
                                unsigned char *link);

/* With the GIL. Raises the exception for a failed libcrypto call, and returns NULL. */
PyObject *rl_raise_crypto_failure(void);

extern PyMethodDef rl_pbkdf2_functions[];
extern PyMethodDef rl_hashlib_patch_functions[];

int rl_hashing_exec(PyObject *module);
