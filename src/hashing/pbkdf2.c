/* pbkdf2.c: the PBKDF2 job (RFC 8018), and the sharing of a worker's lanes between such jobs.
 *
 * A key's blocks are independent chains of HMACs. For SHA-256 and SHA-512, a worker advances one
 * chain per lane, and fills its free lanes from the queue between batches of rounds. */
#include "hashing/chains.h"

typedef struct {
    rl_job base;
    rl_algorithm algorithm;
    Py_buffer password, salt;
    PyObject *key; /* a bytes object, private to the job until it finishes */
    size_t block_size, block_count;
    unsigned iterations;
    rl_plan plan; /* plan.width is 0 if the job uses libcrypto's HMAC for every round */

    HMAC_CTX *salted_hmac; /* has absorbed the salt; NULL unless the job is running */
    size_t next_block;
    int lane_count;
    bool failed, delivered;
} pbkdf2_job;

static const rl_job_kind pbkdf2_kind;

static unsigned char *
get_block_address(pbkdf2_job *job, size_t block_index, size_t *size)
{
    size_t offset = block_index * job->block_size;
    *size = Py_MIN(job->block_size, (size_t)PyBytes_GET_SIZE(job->key) - offset);
    return (unsigned char *)PyBytes_AS_STRING(job->key) + offset;
}

static bool
should_stop(pbkdf2_job *job)
{
    return job->failed || rl_job_should_stop(&job->base);
}

static void
begin_job(pbkdf2_job *job)
{
    job->salted_hmac = rl_hmac_new_salted(job->algorithm.md, &job->password, &job->salt);
    job->failed = job->salted_hmac == NULL;
}

static rl_job *
end_job(pbkdf2_job *job)
{
    rl_crypto->HMAC_CTX_free(job->salted_hmac);
    job->salted_hmac = NULL;
    rl_wipe_stack();
    return &job->base;
}

/* Computes the first link of the job's next block in `hmac`, which stays keyed for later links. */
static bool
compute_first_link(pbkdf2_job *job, HMAC_CTX *hmac, unsigned char *link)
{
    size_t block_index = job->next_block++;
    return hmac != NULL && rl_hmac_compute_first_link(hmac, job->salted_hmac, block_index, link);
}

static void
derive_with_hmac(pbkdf2_job *job, rl_worker *worker)
{
    HMAC_CTX *hmac = rl_crypto->HMAC_CTX_new();
    unsigned char link[EVP_MAX_MD_SIZE];
    while (job->next_block < job->block_count && !should_stop(job)) {
        size_t size;
        unsigned char *sum = get_block_address(job, job->next_block, &size);
        memset(sum, 0, size);
        bool succeeded = compute_first_link(job, hmac, link);
        for (unsigned round = 1; succeeded; round++) {
            for (size_t i = 0; i < size; i++) {
                sum[i] ^= link[i];
            }
            if (round == job->iterations || (round % RL_BATCH_ROUNDS == 0 && should_stop(job))) {
                break;
            }
            if (round % RL_BATCH_ROUNDS == 0) {
                rl_worker_yield_cpu(worker);
            }
            succeeded = rl_crypto->HMAC_Init_ex(hmac, NULL, 0, NULL, NULL) &&
                        rl_crypto->HMAC_Update(hmac, link, job->block_size) &&
                        rl_crypto->HMAC_Final(hmac, link, NULL);
        }
        job->failed = !succeeded;
    }
    rl_wipe(link, sizeof(link));
    rl_crypto->HMAC_CTX_free(hmac);
}

typedef struct {
    pbkdf2_job *job; /* NULL while the lane is free */
    size_t block_index;
    unsigned remaining_rounds;
    rl_chain chain;
} lane;

typedef struct {
    rl_plan plan;
    HMAC_CTX *scratch_hmac;
    int free_lane_count;
    lane lanes[RL_MAX_LANES];
} lane_set;

/* Starts the job's next block in `lane`. `lane->chain` must already have the job's key. */
static void
start_block(lane_set *set, lane *lane, pbkdf2_job *job)
{
    unsigned char link[EVP_MAX_MD_SIZE] = {0};
    lane->job = job;
    lane->block_index = job->next_block;
    lane->remaining_rounds = job->iterations - 1;
    if (!job->failed) {
        job->failed = !compute_first_link(job, set->scratch_hmac, link);
    }
    rl_chain_begin(&lane->chain, set->plan.family, link);
    rl_wipe(link, sizeof(link));
}

/* Assigns free lanes to the job, at most one per block. At least one lane must be free. */
static void
assign_lanes(lane_set *set, pbkdf2_job *job)
{
    rl_chain keyed_chain = {0};
    begin_job(job);
    rl_chain_set_key(&keyed_chain, set->plan.family, job->password.buf, (size_t)job->password.len);
    for (int i = 0; i < set->plan.width && (size_t)job->lane_count < job->block_count; i++) {
        if (set->lanes[i].job == NULL) {
            set->lanes[i].chain = keyed_chain;
            start_block(set, &set->lanes[i], job);
            job->lane_count++;
            set->free_lane_count--;
        }
    }
    rl_wipe(&keyed_chain, sizeof(keyed_chain));
}

static bool
fits_in_free_lanes(const rl_job *candidate, const void *argument)
{
    const lane_set *set = argument;
    const pbkdf2_job *job = (const pbkdf2_job *)candidate;
    return candidate->kind == &pbkdf2_kind && rl_plan_equals(&job->plan, &set->plan) &&
           job->block_count <= (size_t)set->free_lane_count;
}

static void
advance_lanes(lane_set *set)
{
    rl_chain *chains[RL_MAX_LANES];
    int chain_count = 0;
    unsigned round_count = RL_BATCH_ROUNDS;
    for (lane *lane = set->lanes; lane < set->lanes + set->plan.width; lane++) {
        if (lane->job != NULL) {
            chains[chain_count++] = &lane->chain;
            round_count = Py_MIN(round_count, lane->remaining_rounds);
        }
    }
    rl_plan_advance(&set->plan, chains, chain_count, round_count);
    for (int i = 0; i < set->plan.width; i++) {
        set->lanes[i].remaining_rounds -= round_count;
    }
}

/* If the lane's block is complete, stores the block and starts the next. Frees the lane if its job
 * has no block left or has stopped. Returns the job if that was its last lane, or else NULL. */
static pbkdf2_job *
update_lane(lane_set *set, lane *lane)
{
    pbkdf2_job *job = lane->job;
    if (job == NULL) {
        return NULL;
    }
    if (!should_stop(job)) {
        if (lane->remaining_rounds > 0) {
            return NULL;
        }
        size_t size;
        unsigned char *address = get_block_address(job, lane->block_index, &size);
        rl_chain_end(&lane->chain, set->plan.family, address, size);
        if (job->next_block < job->block_count) {
            start_block(set, lane, job);
            return NULL;
        }
    }
    rl_wipe(lane, sizeof(*lane));
    lane->job = NULL;
    set->free_lane_count++;
    return --job->lane_count == 0 ? job : NULL;
}

static rl_job *
derive_in_lanes(pbkdf2_job *first_job, rl_worker *worker)
{
    lane_set set = {first_job->plan, rl_crypto->HMAC_CTX_new(), first_job->plan.width, {{0}}};
    bool has_spare_lanes = first_job->block_count < (size_t)set.plan.width;
    assign_lanes(&set, first_job);
    for (;;) {
        /* Jobs may overtake others in the queue only until `first_job` ends, so no job starves. */
        while (has_spare_lanes && set.free_lane_count > 0) {
            rl_job *additional_job =
                rl_worker_take_job(worker, fits_in_free_lanes, &set, first_job != NULL);
            if (additional_job == NULL) {
                break;
            }
            assign_lanes(&set, (pbkdf2_job *)additional_job);
        }
        advance_lanes(&set);
        rl_worker_yield_cpu(worker);
        for (int i = 0; i < set.plan.width; i++) {
            pbkdf2_job *finished_job = update_lane(&set, &set.lanes[i]);
            if (finished_job != NULL && set.free_lane_count == set.plan.width) {
                rl_crypto->HMAC_CTX_free(set.scratch_hmac);
                return end_job(finished_job);
            }
            if (finished_job != NULL) {
                first_job = finished_job == first_job ? NULL : first_job;
                rl_worker_finish_early(worker, (rl_job *[]){end_job(finished_job)}, 1);
            }
        }
    }
}

static rl_job *
pbkdf2_run(rl_job *base, rl_worker *worker)
{
    pbkdf2_job *job = (pbkdf2_job *)base;
    if (job->plan.width > 0) {
        return derive_in_lanes(job, worker);
    }
    begin_job(job);
    derive_with_hmac(job, worker);
    return end_job(job);
}

static PyObject *
pbkdf2_get_result(rl_job *base)
{
    pbkdf2_job *job = (pbkdf2_job *)base;
    job->delivered = !job->failed;
    return job->failed ? rl_raise_crypto_failure() : Py_NewRef(job->key);
}

static void
pbkdf2_clear(rl_job *base)
{
    pbkdf2_job *job = (pbkdf2_job *)base;
    Py_CLEAR(job->algorithm.owner);
    PyBuffer_Release(&job->password);
    PyBuffer_Release(&job->salt);
    if (job->key != NULL && !job->delivered) {
        size_t written_bytes = job->next_block * job->block_size;
        rl_wipe(PyBytes_AS_STRING(job->key),
                Py_MIN(written_bytes, (size_t)PyBytes_GET_SIZE(job->key)));
    }
    Py_CLEAR(job->key);
}

static const rl_job_kind pbkdf2_kind = {
    .name = "pbkdf2_hmac",
    .size = sizeof(pbkdf2_job),
    .run = pbkdf2_run,
    .result = pbkdf2_get_result,
    .clear = pbkdf2_clear,
};

static int
check_range(long value, const char *underflow_message, const char *overflow_message)
{
    if (value >= 1 && value <= INT_MAX) {
        return 0;
    }
    if (PyErr_Occurred()) {
        return -1; /* the conversion that produced `value` failed */
    }
    if (value < 1) {
        PyErr_SetString(PyExc_ValueError, underflow_message);
    }
    else {
        PyErr_SetString(PyExc_OverflowError, overflow_message);
    }
    return -1;
}

/* Validates the arguments, with hashlib's error messages, and allocates the key. */
static int
prepare_job(pbkdf2_job *job, long iterations, PyObject *requested_length)
{
    if (job->password.len > INT_MAX || job->salt.len > INT_MAX) {
        PyErr_SetString(PyExc_OverflowError, job->password.len > INT_MAX ? "password is too long."
                                                                         : "salt is too long.");
        return -1;
    }
    long block_size = rl_crypto->EVP_MD_get_size(job->algorithm.md);
    if (check_range(iterations, "iteration value must be greater than 0.",
                    "iteration value is too great.") < 0 ||
        check_range(block_size, "unsupported hash type", "unsupported hash type") < 0) {
        return -1;
    }
    long length = requested_length == Py_None ? block_size : PyLong_AsLong(requested_length);
    if (check_range(length, "key length must be greater than 0.", "key length is too great.") < 0) {
        return -1;
    }
    job->iterations = (unsigned)iterations;
    job->block_size = (size_t)block_size;
    job->block_count = ((size_t)length + job->block_size - 1) / job->block_size;
    job->key = PyBytes_FromStringAndSize(NULL, length);
    return job->key == NULL ? -1 : 0;
}

/* Sets `job->plan`. `method` is as for rl_plan_choose(), or "hmac" for libcrypto's HMAC. */
static int
choose_plan(pbkdf2_job *job, const char *method)
{
    rl_family family = rl_family_identify(job->algorithm.md);
    if (method == NULL && job->iterations == 1) {
        return 0; /* there is no chain to advance */
    }
    if (family == RL_FAMILIES || (method && strcmp(method, "hmac") == 0)) {
        return 0;
    }
    return rl_plan_choose(&job->plan, family, RL_CHAINS, method);
}

static PyObject *
submit_pbkdf2(PyObject *module, PyObject *args)
{
    PyObject *pool, *capsule, *password, *salt, *length;
    long iterations;
    const char *method = NULL;
    if (!PyArg_ParseTuple(args, "OOOOlO|z", &pool, &capsule, &password, &salt, &iterations, &length,
                          &method)) {
        return NULL;
    }
    pbkdf2_job *job = rl_job_new(PyModule_GetState(module), pool, &pbkdf2_kind);
    if (job == NULL || rl_algorithm_init(&job->algorithm, capsule) < 0 ||
        PyObject_GetBuffer(password, &job->password, PyBUF_SIMPLE) < 0 ||
        PyObject_GetBuffer(salt, &job->salt, PyBUF_SIMPLE) < 0 ||
        prepare_job(job, iterations, length) < 0 || choose_plan(job, method) < 0) {
        Py_XDECREF(job);
        return NULL;
    }
    return rl_job_start(&job->base);
}

static PyObject *
get_kernel_widths(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    PyObject *widths = PyDict_New();
    for (const rl_kernel *kernel = rl_kernels; kernel->name != NULL && widths != NULL; kernel++) {
        if (kernel->is_supported()) {
            PyObject *width = PyLong_FromLong(kernel->width[RL_SHA512]);
            if (width == NULL || PyDict_SetItemString(widths, kernel->name, width) < 0) {
                Py_CLEAR(widths);
            }
            Py_XDECREF(width);
        }
    }
    return widths;
}

PyMethodDef rl_pbkdf2_functions[] = {
    {"pbkdf2_hmac", submit_pbkdf2, METH_VARARGS, "Return a future for a derived key."},
    {"get_kernel_widths", get_kernel_widths, METH_NOARGS,
     "Return the SHA-512 lane count of each kernel that this processor supports, by name."},
    {NULL, NULL, 0, NULL},
};
