/* digest.c: the jobs that compute a buffer's digest or HMAC, or a file's digest. */
#include "hashing/messages.h"

#include "fs/io.h"
#include "pool/pool.h"

#include <fcntl.h>

#define CAPSULE_NAME "reactorloop._core.fetch_algorithm"
/* The bytes hashed between two cancellation checks. A chunk fits in the processor's cache. */
#define CHUNK_BYTES ((size_t)256 * 1024)
/* The maximum size of a message in the lanes, where it delays the other messages of its batch. */
#define MAX_LANE_MESSAGE_BYTES (32 * 1024L)

static void
algorithm_free(PyObject *capsule)
{
    rl_crypto->EVP_MD_free(PyCapsule_GetPointer(capsule, CAPSULE_NAME));
}

EVP_MD *
rl_digest_fetch(const char *name)
{
    EVP_MD *md = rl_crypto->EVP_MD_fetch(NULL, name, NULL);
    if (md != NULL && !rl_crypto->EVP_default_properties_is_fips_enabled(NULL)) {
        const void *provider = rl_crypto->EVP_MD_get0_provider(md);
        if (strcmp(rl_crypto->OSSL_PROVIDER_get0_name(provider), "default") == 0) {
            return md;
        }
    }
    rl_crypto->EVP_MD_free(md);
    rl_crypto->ERR_clear_error(); /* the ssl module shares this thread's error queue */
    return NULL;
}

static PyObject *
fetch_algorithm(PyObject *Py_UNUSED(module), PyObject *name)
{
    const char *utf8_name = PyUnicode_AsUTF8(name);
    if (utf8_name == NULL) {
        return NULL;
    }
    EVP_MD *md = rl_crypto == NULL ? NULL : rl_digest_fetch(utf8_name);
    if (md == NULL) {
        Py_RETURN_NONE;
    }
    PyObject *capsule = PyCapsule_New(md, CAPSULE_NAME, algorithm_free);
    if (capsule == NULL) {
        rl_crypto->EVP_MD_free(md);
    }
    return capsule;
}

int
rl_algorithm_init(rl_algorithm *algorithm, PyObject *capsule)
{
    algorithm->md = PyCapsule_GetPointer(capsule, CAPSULE_NAME);
    if (algorithm->md == NULL) {
        return -1;
    }
    algorithm->owner = Py_NewRef(capsule);
    return 0;
}

HMAC_CTX *
rl_hmac_new(const EVP_MD *algorithm, const Py_buffer *key)
{
    HMAC_CTX *hmac = rl_crypto->HMAC_CTX_new();
    /* HMAC_Init_ex() takes a NULL key to mean "reuse the previous key". */
    if (hmac != NULL && !rl_crypto->HMAC_Init_ex(hmac, key->len > 0 ? key->buf : "", (int)key->len,
                                                 algorithm, NULL)) {
        rl_crypto->HMAC_CTX_free(hmac);
        return NULL;
    }
    return hmac;
}

HMAC_CTX *
rl_hmac_new_salted(const EVP_MD *algorithm, const Py_buffer *password, const Py_buffer *salt)
{
    HMAC_CTX *hmac = rl_hmac_new(algorithm, password);
    if (hmac != NULL && !rl_crypto->HMAC_Update(hmac, salt->buf, (size_t)salt->len)) {
        rl_crypto->HMAC_CTX_free(hmac);
        return NULL;
    }
    return hmac;
}

bool
rl_hmac_compute_first_link(HMAC_CTX *hmac, HMAC_CTX *salted_hmac, size_t block_index,
                           unsigned char *link)
{
    size_t block_number = block_index + 1;
    unsigned char suffix[] = {block_number >> 24, block_number >> 16, block_number >> 8,
                              block_number};
    return rl_crypto->HMAC_CTX_copy(hmac, salted_hmac) &&
           rl_crypto->HMAC_Update(hmac, suffix, sizeof(suffix)) &&
           rl_crypto->HMAC_Final(hmac, link, NULL);
}

PyObject *
rl_raise_crypto_failure(void)
{
    /* The arguments are valid and the algorithm exists, so only an allocation can have failed. */
    rl_crypto->ERR_clear_error();
    return PyErr_NoMemory();
}

typedef struct {
    rl_path_job base;
    rl_algorithm algorithm;
    Py_buffer data, key;
    PyObject *output; /* a bytes object, private to the job until it finishes */
    rl_plan plan;     /* set only for a job of lanes_kind */
    bool failed;
} digest_job;

typedef struct {
    EVP_MD_CTX *digest_context;
    HMAC_CTX *hmac_context;
} hasher;

static bool
hasher_start(hasher *hash, digest_job *job)
{
    if (job->key.obj != NULL) {
        hash->hmac_context = rl_hmac_new(job->algorithm.md, &job->key);
        return hash->hmac_context != NULL;
    }
    hash->digest_context = rl_crypto->EVP_MD_CTX_new();
    return hash->digest_context != NULL &&
           rl_crypto->EVP_DigestInit_ex(hash->digest_context, job->algorithm.md, NULL);
}

static bool
hasher_update(hasher *hash, const void *data, size_t size)
{
    return hash->hmac_context != NULL
               ? rl_crypto->HMAC_Update(hash->hmac_context, data, size)
               : rl_crypto->EVP_DigestUpdate(hash->digest_context, data, size);
}

static bool
hasher_finish(hasher *hash, digest_job *job)
{
    unsigned char *output = (unsigned char *)PyBytes_AS_STRING(job->output);
    size_t size = (size_t)PyBytes_GET_SIZE(job->output);
    if (hash->hmac_context != NULL) {
        return rl_crypto->HMAC_Final(hash->hmac_context, output, NULL);
    }
    if (rl_crypto->EVP_MD_get_flags(job->algorithm.md) & EVP_MD_FLAG_XOF) {
        return size == 0 || rl_crypto->EVP_DigestFinalXOF(hash->digest_context, output, size);
    }
    return rl_crypto->EVP_DigestFinal_ex(hash->digest_context, output, NULL);
}

static bool
absorb_buffer(hasher *hash, digest_job *job)
{
    size_t size = (size_t)job->data.len;
    for (size_t offset = 0; offset < size; offset += CHUNK_BYTES) {
        if (offset > 0 && rl_job_should_stop(&job->base.base)) {
            return false;
        }
        if (!hasher_update(hash, (char *)job->data.buf + offset,
                           Py_MIN(size - offset, CHUNK_BYTES))) {
            return false;
        }
    }
    return true;
}

static bool
absorb_file(hasher *hash, digest_job *job)
{
    rl_file file;
    job->base.is_stream = rl_file_is_stream(PyBytes_AS_STRING(job->base.path));
    if (job->base.is_stream || !rl_path_job_open(&job->base, &file, O_RDONLY)) {
        return false;
    }
    char *chunk = malloc(CHUNK_BYTES);
    bool succeeded = chunk != NULL;
    for (Py_ssize_t read_size = CHUNK_BYTES; succeeded && read_size == (Py_ssize_t)CHUNK_BYTES;) {
        read_size = rl_file_read(&job->base.base, &file, chunk, CHUNK_BYTES);
        job->base.error = (int)Py_MIN(read_size, 0);
        succeeded = read_size >= 0 && hasher_update(hash, chunk, (size_t)read_size);
    }
    free(chunk);
    close(file.fd);
    return succeeded;
}

static rl_job *
digest_run(rl_job *base, rl_worker *Py_UNUSED(worker))
{
    digest_job *job = (digest_job *)base;
    hasher hash = {NULL, NULL};
    bool succeeded = hasher_start(&hash, job);
    if (succeeded) {
        succeeded = job->base.path != NULL ? absorb_file(&hash, job) : absorb_buffer(&hash, job);
    }
    job->failed = !(succeeded && hasher_finish(&hash, job));
    rl_crypto->EVP_MD_CTX_free(hash.digest_context);
    rl_crypto->HMAC_CTX_free(hash.hmac_context);
    return base;
}

static bool
can_share_lanes(const rl_job *candidate, const void *argument)
{
    const digest_job *job = argument;
    return candidate->kind == job->base.base.kind &&
           rl_plan_equals(&((const digest_job *)candidate)->plan, &job->plan);
}

/* Runs a short SHA-2 job, together with the compatible jobs at the front of the queue. */
static rl_job *
digest_run_in_lanes(rl_job *base, rl_worker *worker)
{
    const rl_plan *plan = &((digest_job *)base)->plan;
    rl_job *jobs[RL_MAX_LANES] = {base};
    int job_count = 1, min_lanes = rl_messages_get_min_lanes(plan);
    if (worker != NULL && min_lanes <= plan->width) {
        job_count += rl_worker_take_batch(worker, can_share_lanes, base, jobs + 1, min_lanes - 1,
                                          plan->width - 1);
    }
    rl_message messages[RL_MAX_LANES];
    for (int i = 0; i < job_count; i++) {
        digest_job *job = (digest_job *)jobs[i];
        messages[i] = (rl_message){job->data.buf, (size_t)job->data.len,
                                   (unsigned char *)PyBytes_AS_STRING(job->output)};
    }
    rl_messages_digest(plan, messages, job_count);
    if (job_count > 1) {
        rl_worker_finish_early(worker, jobs, job_count - 1);
    }
    return jobs[job_count - 1];
}

static PyObject *
digest_get_result(rl_job *base)
{
    digest_job *job = (digest_job *)base;
    if (rl_path_job_check(&job->base) < 0) {
        return NULL;
    }
    if (job->base.is_stream) {
        Py_RETURN_NONE;
    }
    return job->failed ? rl_raise_crypto_failure() : Py_NewRef(job->output);
}

static void
digest_clear(rl_job *base)
{
    digest_job *job = (digest_job *)base;
    rl_path_job_clear(base);
    Py_CLEAR(job->algorithm.owner);
    PyBuffer_Release(&job->data);
    PyBuffer_Release(&job->key);
    Py_CLEAR(job->output);
}

#define DIGEST_KIND(kind_name, function)                                    \
    {                                                                       \
        .name = (kind_name), .size = sizeof(digest_job), .run = (function), \
        .result = digest_get_result, .clear = digest_clear                  \
    }

static const rl_job_kind digest_kind = DIGEST_KIND("digest", digest_run);
static const rl_job_kind lanes_kind = DIGEST_KIND("digest", digest_run_in_lanes);
static const rl_job_kind hmac_kind = DIGEST_KIND("hmac_digest", digest_run);
static const rl_job_kind file_kind = DIGEST_KIND("file_digest", digest_run);

/* Sets the job's algorithm and allocates its output. `length` is None except for a SHAKE. */
static int
prepare_job(digest_job *job, PyObject *capsule, PyObject *length)
{
    if (rl_algorithm_init(&job->algorithm, capsule) < 0) {
        return -1;
    }
    Py_ssize_t size = rl_crypto->EVP_MD_get_size(job->algorithm.md);
    if (job->key.obj == NULL &&
        (rl_crypto->EVP_MD_get_flags(job->algorithm.md) & EVP_MD_FLAG_XOF)) {
        size = rl_result_to_count(Py_NewRef(length));
        if (size < 0) {
            return -1;
        }
    }
    job->output = PyBytes_FromStringAndSize(NULL, size);
    return job->output == NULL ? -1 : 0;
}

/* Acquires the buffer of `data`, with hashlib's error messages. */
static int
acquire_data_buffer(PyObject *data, Py_buffer *view)
{
    if (!PyObject_CheckBuffer(data)) {
        PyErr_SetString(PyExc_TypeError, PyUnicode_Check(data)
                                             ? "Strings must be encoded before hashing"
                                             : "object supporting the buffer API required");
        return -1;
    }
    return PyObject_GetBuffer(data, view, PyBUF_SIMPLE);
}

/* Returns the digest if the job has at most `inline_limit` bytes to hash, and otherwise a
 * future. Steals the reference to `job`. */
static PyObject *
run_inline_or_submit(digest_job *job, PyObject *inline_limit)
{
    Py_ssize_t max_inline_bytes = PyLong_AsSsize_t(inline_limit);
    PyObject *result = NULL;
    if (max_inline_bytes != -1 || !PyErr_Occurred()) {
        if (job->data.len + job->key.len > max_inline_bytes) {
            return rl_job_start(&job->base.base);
        }
        result = digest_get_result(job->base.base.kind->run(&job->base.base, NULL));
    }
    Py_DECREF(job);
    return result;
}

static int
use_lanes_for_short_message(digest_job *job, const char *method)
{
    rl_family family = rl_family_identify(job->algorithm.md);
    if (family == RL_FAMILIES || job->data.len > MAX_LANE_MESSAGE_BYTES) {
        return 0;
    }
    job->base.base.kind = &lanes_kind;
    return rl_plan_choose(&job->plan, family, RL_MESSAGES, method);
}

/* Implements digest(pool, algorithm, data, length, limit[, method]). */
static PyObject *
submit_digest(PyObject *module, PyObject *const *args, Py_ssize_t nargs)
{
    const char *method = NULL;
    if (nargs == 6) {
        if (!PyArg_Parse(args[5], "z", &method)) {
            return NULL;
        }
    }
    else if (rl_check_argument_count(nargs, 5) < 0) {
        return NULL;
    }
    digest_job *job = rl_job_new(PyModule_GetState(module), args[0], &digest_kind);
    if (job == NULL || acquire_data_buffer(args[2], &job->data) < 0 ||
        prepare_job(job, args[1], args[3]) < 0 || use_lanes_for_short_message(job, method) < 0) {
        Py_XDECREF(job);
        return NULL;
    }
    return run_inline_or_submit(job, args[4]);
}

/* Implements hmac_digest(pool, algorithm, key, message, limit). */
static PyObject *
submit_hmac_digest(PyObject *module, PyObject *const *args, Py_ssize_t nargs)
{
    if (rl_check_argument_count(nargs, 5) < 0) {
        return NULL;
    }
    digest_job *job = rl_job_new(PyModule_GetState(module), args[0], &hmac_kind);
    if (job == NULL || PyObject_GetBuffer(args[2], &job->key, PyBUF_SIMPLE) < 0 ||
        PyObject_GetBuffer(args[3], &job->data, PyBUF_SIMPLE) < 0 ||
        prepare_job(job, args[1], Py_None) < 0) {
        Py_XDECREF(job);
        return NULL;
    }
    if (job->key.len > INT_MAX) {
        Py_DECREF(job);
        Py_RETURN_NONE; /* the key is too long for libcrypto, so the caller uses hmac.digest() */
    }
    return run_inline_or_submit(job, args[4]);
}

/* Implements file_digest(pool, algorithm, path, length). */
static PyObject *
submit_file_digest(PyObject *module, PyObject *const *args, Py_ssize_t nargs)
{
    if (rl_check_argument_count(nargs, 4) < 0) {
        return NULL;
    }
    digest_job *job = rl_path_job_new(PyModule_GetState(module), args[0], &file_kind, args[2]);
    if (job == NULL || prepare_job(job, args[1], args[3]) < 0 ||
        rl_path_job_audit(&job->base, "r", O_RDONLY) < 0) {
        Py_XDECREF(job);
        return NULL;
    }
    return rl_job_start(&job->base.base);
}

static PyMethodDef functions[] = {
    {"load_libcrypto", rl_load_libcrypto, METH_O,
     "Load libcrypto from path, or from the executable if path is None, unless it is already "
     "loaded. Return whether it is loaded."},
    {"fetch_algorithm", fetch_algorithm, METH_O, "Return libcrypto's digest called name, or None."},
    {"digest", RL_METHOD(submit_digest), METH_FASTCALL,
     "Return a buffer's digest, or a future for it."},
    {"hmac_digest", RL_METHOD(submit_hmac_digest), METH_FASTCALL,
     "Return a buffer's HMAC, or a future for it."},
    {"file_digest", RL_METHOD(submit_file_digest), METH_FASTCALL,
     "Return a future for a file's digest. Its result is None for a stream."},
    {NULL, NULL, 0, NULL},
};

int
rl_hashing_exec(PyObject *module)
{
    if (PyModule_AddFunctions(module, functions) < 0 ||
        PyModule_AddFunctions(module, rl_hashlib_patch_functions) < 0 ||
        PyModule_AddIntMacro(module, MAX_LANE_MESSAGE_BYTES) < 0) {
        return -1;
    }
    return PyModule_AddFunctions(module, rl_pbkdf2_functions);
}
