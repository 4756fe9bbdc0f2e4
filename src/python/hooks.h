/* hooks.h: every Python method of the package that C calls.
 *
 * Each hook belongs to a C type, and the package's subclass of that type implements the hook.
 * _core.pyi declares the hooks as abstract methods, and a test checks that the two lists match. */
#pragma once

#include "python/calls.h"

/* clang-format off */
#define RL_HOOKS(X) \
    X(LoopCore, _accept_pipes) \
    X(LoopCore, _after_fork) \
    X(LoopCore, _check_call) \
    X(LoopCore, _check_socket) \
    X(LoopCore, _defer_completion) \
    X(LoopCore, _get_read_limit) \
    X(LoopCore, _get_wait_timeout) \
    X(LoopCore, _limit_wait) \
    X(LoopCore, _log_transport_failure) \
    X(LoopCore, _get_thread_name) \
    X(LoopCore, _perturb_ready) \
    X(LoopCore, _begin_perturbed_iteration) \
    X(LoopCore, _report_callback_error) \
    X(LoopCore, _report_iterations) \
    X(LoopCore, _report_running) \
    X(LoopCore, _report_slow_callback) \
    X(LoopCore, _report_stall) \
    X(LoopCore, _run_exported_handles) \
    X(LoopCore, _run_standard_iteration) \
    X(LoopCore, _get_standard_method) \
    X(LoopCore, _wait_in_selector) \
    X(LoopCore, _wrap_batching_socket) \
    X(Pool, _fail_future) \
    X(Pool, _get_job_name) \
    X(Pool, _create_job_future) \
    X(Pool, _free_deferred_objects) \
    X(Pool, _raise_rejection) \
    X(Pool, _start_worker) \
    X(ListenerCore, _handle_accept_error) \
    X(ListenerCore, _accept_socket) \
    X(ListenerCore, _log_accepted_connection) \
    X(ListenerCore, _create_tls_protocol) \
    X(ListenerCore, _handle_setup_error) \
    X(TlsCore, _process_ciphertext) \
    X(TlsCore, _schedule_processing) \
    X(TlsCore, _fatal_error) \
    X(TlsCore, _handle_close_notify)
/* clang-format on */

/* rl_call_hook(state, hook, self, arguments...) returns a new reference, or NULL. */
#define rl_call_hook(state, hook, ...) rl_call_method((state)->hooks.hook, (PyObject *)__VA_ARGS__)
