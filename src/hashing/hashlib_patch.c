/* hashlib_patch.c: runs hashlib.pbkdf2_hmac on the SHA-2 kernels.
 *
 * A module that has run `from hashlib import pbkdf2_hmac` references the function object itself,
 * so the patch replaces the C function in that object's method table entry. All interpreters share
 * the table, so the replacement uses no module state.
 *
 * The replacement handles only valid calls for SHA-256 and SHA-512. It passes every other call to
 * the original function, so all argument errors are hashlib's own. */
#include "hashing/scheduler.h"

/* With fewer iterations, setup dominates and the original function is as fast. */
#define MIN_ITERATIONS 16
/* The patch hashes a password twice, so the original function is faster above this size. */
#define MAX_PASSWORD_BYTES 1024

enum { HASH_NAME, PASSWORD, SALT, ITERATIONS, DKLEN, PARAMETER_COUNT };

/* Set by the first patch and never cleared, since calls may outlast the patch. */
static _Atomic(PyCFunction) original_function;

typedef struct {
    EVP_MD *md;
    Py_buffer password, salt;
    unsigned iterations;
    size_t key_size;
} pbkdf2_call;

/* Returns the index of the parameter called `keyword`, or PARAMETER_COUNT if there is none. */
static int
find_parameter(PyObject *keyword)
{
    static const char *const names[] = {"hash_name", "password", "salt", "iterations", "dklen"};
    int index = 0;
    while (index < PARAMETER_COUNT && !PyUnicode_EqualToUTF8(keyword, names[index])) {
        index++;
    }
    return index;
}

/* Fills `values` with borrowed arguments. Returns false if they do not match the signature. */
static bool
bind_arguments(PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames, PyObject **values)
{
    Py_ssize_t keyword_count = kwnames == NULL ? 0 : PyTuple_GET_SIZE(kwnames);
    for (Py_ssize_t i = 0; i < nargs + keyword_count; i++) {
        Py_ssize_t index = i < nargs ? i : find_parameter(PyTuple_GET_ITEM(kwnames, i - nargs));
        if (index >= PARAMETER_COUNT || values[index] != NULL) {
            return false;
        }
        values[index] = args[i];
    }
    return values[HASH_NAME] && values[PASSWORD] && values[SALT] && values[ITERATIONS];
}

/* Returns the value of an int from 1 to INT_MAX, or 0 for any other object. */
static unsigned
get_positive_int(PyObject *object)
{
    int overflow;
    long value = PyLong_Check(object) ? PyLong_AsLongAndOverflow(object, &overflow) : 0;
    return value >= 1 && value <= INT_MAX ? (unsigned)value : 0;
}

/* Returns whether `view` was acquired and has at most `max_size` bytes. Accepts only types that
 * export a buffer without running Python code, since the original function may export it again. */
static bool
acquire_buffer(PyObject *object, Py_buffer *view, Py_ssize_t max_size)
{
    if (!PyBytes_CheckExact(object) && !PyByteArray_CheckExact(object) &&
        !PyMemoryView_Check(object)) {
        return false;
    }
    if (PyObject_GetBuffer(object, view, PyBUF_SIMPLE) < 0) {
        PyErr_Clear();
        return false;
    }
    return view->len <= max_size;
}

/* Returns the SHA-2 digest called `hash_name`, or NULL. The result is not cached, because a program
 * can switch to a FIPS provider at any time. */
static EVP_MD *
fetch_sha2(PyObject *hash_name)
{
    static const char *const names[] = {"sha256", "sha512", "SHA256", "SHA512"};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(names); i++) {
        if (PyUnicode_Check(hash_name) && PyUnicode_EqualToUTF8(hash_name, names[i])) {
            return rl_digest_fetch(names[i]);
        }
    }
    return NULL;
}

/* Returns false, with no exception set, if the original function has to handle the call. */
static bool
parse_call(pbkdf2_call *call, PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames)
{
    PyObject *values[PARAMETER_COUNT] = {NULL};
    if (!bind_arguments(args, nargs, kwnames, values)) {
        return false;
    }
    call->iterations = get_positive_int(values[ITERATIONS]);
    if (call->iterations < MIN_ITERATIONS) {
        return false;
    }
    call->md = fetch_sha2(values[HASH_NAME]);
    if (call->md == NULL) {
        return false;
    }
    if (values[DKLEN] == NULL || values[DKLEN] == Py_None) {
        call->key_size = (size_t)rl_crypto->EVP_MD_get_size(call->md);
    }
    else {
        call->key_size = get_positive_int(values[DKLEN]);
    }
    return call->key_size > 0 &&
           acquire_buffer(values[PASSWORD], &call->password, MAX_PASSWORD_BYTES) &&
           acquire_buffer(values[SALT], &call->salt, INT_MAX);
}

/* Without the GIL. Writes `call->key_size` bytes to `key`. Returns false if memory is exhausted. */
static bool
derive_key(const pbkdf2_call *call, unsigned char *key)
{
    rl_family family = rl_family_identify(call->md);
    size_t block_size = (size_t)rl_crypto->EVP_MD_get_size(call->md);
    size_t block_count = (call->key_size + block_size - 1) / block_size;
    rl_scheduler *scheduler = rl_scheduler_get(family);
    HMAC_CTX *salted_hmac = rl_hmac_new_salted(call->md, &call->password, &call->salt);
    HMAC_CTX *scratch_hmac = rl_crypto->HMAC_CTX_new();
    bool succeeded = scheduler != NULL && salted_hmac != NULL && scratch_hmac != NULL;

    rl_chain keyed_chain = {0}, chains[RL_MAX_LANES];
    unsigned char link[EVP_MAX_MD_SIZE] = {0};
    rl_chain_set_key(&keyed_chain, family, call->password.buf, (size_t)call->password.len);
    for (size_t first_block = 0; succeeded && first_block < block_count;
         first_block += RL_MAX_LANES) {
        int chain_count = (int)Py_MIN(block_count - first_block, RL_MAX_LANES);
        for (int i = 0; succeeded && i < chain_count; i++) {
            succeeded =
                rl_hmac_compute_first_link(scratch_hmac, salted_hmac, first_block + i, link);
            chains[i] = keyed_chain;
            rl_chain_begin(&chains[i], family, link);
        }
        if (!succeeded) {
            break;
        }
        rl_scheduler_advance(scheduler, chains, chain_count, call->iterations - 1);
        for (int i = 0; i < chain_count; i++) {
            size_t offset = (first_block + i) * block_size;
            size_t size = Py_MIN(block_size, call->key_size - offset);
            rl_chain_end(&chains[i], family, key + offset, size);
        }
    }

    if (!succeeded) {
        rl_wipe(key, call->key_size);
    }
    rl_crypto->HMAC_CTX_free(salted_hmac);
    rl_crypto->HMAC_CTX_free(scratch_hmac);
    rl_wipe(&keyed_chain, sizeof(keyed_chain));
    rl_wipe(chains, sizeof(chains));
    rl_wipe(link, sizeof(link));
    rl_wipe_stack();
    return succeeded;
}

static PyObject *
run_call(const pbkdf2_call *call)
{
    PyObject *key = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)call->key_size);
    if (key == NULL) {
        return NULL;
    }
    bool succeeded;
    Py_BEGIN_ALLOW_THREADS
    succeeded = derive_key(call, (unsigned char *)PyBytes_AS_STRING(key));
    Py_END_ALLOW_THREADS
    if (!succeeded) {
        Py_DECREF(key);
        return rl_raise_crypto_failure();
    }
    return key;
}

static PyObject *
patched_pbkdf2_hmac(PyObject *module, PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames)
{
    pbkdf2_call call = {0};
    PyObject *key;
    if (parse_call(&call, args, nargs, kwnames)) {
        key = run_call(&call);
    }
    else {
        PyCFunction original = original_function;
        key = ((PyCFunctionFastWithKeywords)(void (*)(void))original)(module, args, nargs, kwnames);
    }
    PyBuffer_Release(&call.password);
    PyBuffer_Release(&call.salt);
    rl_crypto->EVP_MD_free(call.md);
    return key;
}

/* Returns the method table entry of `function`, or NULL unless that is the built-in pbkdf2_hmac. */
static PyMethodDef *
get_method_entry(PyObject *function)
{
    if (!PyCFunction_Check(function)) {
        return NULL;
    }
    PyMethodDef *entry = ((PyCFunctionObject *)function)->m_ml;
    bool matches = strcmp(entry->ml_name, "pbkdf2_hmac") == 0 &&
                   entry->ml_flags == (METH_FASTCALL | METH_KEYWORDS);
    return matches ? entry : NULL;
}

/* Returns false, and changes nothing, unless the entry's function is `expected`. */
static bool
replace_function(PyMethodDef *entry, PyCFunction expected, PyCFunction replacement)
{
    return __atomic_compare_exchange_n(&entry->ml_meth, &expected, replacement, false,
                                       __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

/* patch_pbkdf2(function, core_count[, method]). `method` is as for rl_plan_choose(). */
static PyObject *
patch_pbkdf2(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *function;
    int core_count;
    const char *method = NULL;
    if (!PyArg_ParseTuple(args, "Oi|z", &function, &core_count, &method)) {
        return NULL;
    }
    if (core_count < 1) {
        return PyErr_Format(PyExc_ValueError, "core_count must be at least 1, got %d", core_count);
    }
    PyMethodDef *entry = get_method_entry(function);
    if (entry == NULL || rl_crypto == NULL) {
        Py_RETURN_FALSE;
    }
    for (rl_family family = 0; family < RL_FAMILIES; family++) {
        rl_plan plan;
        if (rl_plan_choose(&plan, family, RL_CHAINS, method) < 0) {
            return NULL;
        }
        rl_scheduler *scheduler = rl_scheduler_get(family);
        if (scheduler == NULL) {
            return PyErr_NoMemory();
        }
        rl_scheduler_configure(scheduler, &plan, core_count);
    }
    PyCFunction expected = NULL;
    atomic_compare_exchange_strong(&original_function, &expected, entry->ml_meth);
    return PyBool_FromLong(
        replace_function(entry, original_function, RL_METHOD(patched_pbkdf2_hmac)));
}

static PyObject *
unpatch_pbkdf2(PyObject *Py_UNUSED(module), PyObject *function)
{
    PyMethodDef *entry = get_method_entry(function);
    if (entry != NULL) {
        replace_function(entry, RL_METHOD(patched_pbkdf2_hmac), original_function);
    }
    Py_RETURN_NONE;
}

static PyObject *
get_pbkdf2_statistics(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored))
{
    unsigned long long chain_count = 0, shared_batch_count = 0;
    for (rl_family family = 0; family < RL_FAMILIES; family++) {
        rl_scheduler *scheduler = rl_scheduler_get(family);
        if (scheduler == NULL) {
            return PyErr_NoMemory();
        }
        rl_scheduler_statistics statistics = rl_scheduler_get_statistics(scheduler);
        chain_count += statistics.chain_count;
        shared_batch_count += statistics.shared_batch_count;
    }
    return Py_BuildValue("{sKsK}", "chain_count", chain_count, "shared_batch_count",
                         shared_batch_count);
}

PyMethodDef rl_hashlib_patch_functions[] = {
    {"patch_pbkdf2", patch_pbkdf2, METH_VARARGS,
     "Replace the C function behind hashlib.pbkdf2_hmac. Return whether it was replaced."},
    {"unpatch_pbkdf2", unpatch_pbkdf2, METH_O,
     "Undo patch_pbkdf2(), unless another tool has replaced the C function since."},
    {"get_pbkdf2_statistics", get_pbkdf2_statistics, METH_NOARGS,
     "Return the counters of the patched hashlib.pbkdf2_hmac in this process."},
    {NULL, NULL, 0, NULL},
};
