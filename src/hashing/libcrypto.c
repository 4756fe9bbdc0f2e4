#include "hashing/libcrypto.h"

#include <uv.h>

#define MIN_MAJOR_VERSION 3
#define MAX_MAJOR_VERSION 4

_Atomic(const rl_libcrypto *) rl_crypto;

static bool
resolve_functions(uv_lib_t *library, rl_libcrypto *functions)
{
    static const struct {
        const char *name;
        size_t offset;
    } required_symbols[] = {
#define ENTRY(result, name, ...) {#name, offsetof(rl_libcrypto, name)},
        RL_LIBCRYPTO_FUNCTIONS(ENTRY)
#undef ENTRY
    };
    for (size_t i = 0; i < sizeof required_symbols / sizeof *required_symbols; i++) {
        void *address;
        if (uv_dlsym(library, required_symbols[i].name, &address) < 0) {
            return false;
        }
        memcpy((char *)functions + required_symbols[i].offset, (void *)&address, sizeof address);
    }
    unsigned version = functions->OPENSSL_version_major();
    return version >= MIN_MAJOR_VERSION && version <= MAX_MAJOR_VERSION;
}

static int
load_library(const char *path)
{
    rl_libcrypto *functions = malloc(sizeof *functions);
    if (functions == NULL) {
        PyErr_NoMemory();
        return -1;
    }
    uv_lib_t library;
    const rl_libcrypto *expected = NULL;
    /* Another interpreter may be loading a library too. The first library wins, and stays open. */
    bool installed = false;
    if (uv_dlopen(path, &library) == 0 && resolve_functions(&library, functions)) {
        installed = atomic_compare_exchange_strong(&rl_crypto, &expected, functions);
    }
    if (!installed) {
        uv_dlclose(&library);
        free(functions);
    }
    return 0;
}

PyObject *
rl_load_libcrypto(PyObject *Py_UNUSED(module), PyObject *path)
{
    PyObject *encoded_path = NULL;
    if (path != Py_None && !PyUnicode_FSConverter(path, (void *)&encoded_path)) {
        return NULL;
    }
    int status = 0;
    if (rl_crypto == NULL) {
        status = load_library(encoded_path != NULL ? PyBytes_AS_STRING(encoded_path) : NULL);
    }
    Py_XDECREF(encoded_path);
    return status < 0 ? NULL : PyBool_FromLong(rl_crypto != NULL);
}
