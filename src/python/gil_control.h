/* gil_control.h: influencing which thread gets the GIL next. Any thread, no GIL needed.
 *
 * The public API offers none of this to a thread without the GIL. `gil` comes from rl_gil_find,
 * which has validated the structure, and must not be NULL. */
#pragma once

#include "python/gil.h"

/* Sets the switch interval to `desired_us` if it is `expected_us`, and returns its new value. */
unsigned long rl_gil_replace_interval(const rl_gil *gil, unsigned long expected_us,
                                      unsigned long desired_us);

/* Requires the GIL. Returns how many times it has passed from one thread to another. */
unsigned long rl_gil_get_switch_count(const rl_gil *gil);

/* Returns true if the GIL is free and its mutex is unlocked, so that an immediate acquisition does
 * not sleep. Otherwise asks the holder to drop the GIL, unless the holder is already
 * `*requested_holder`.
 *
 * A holder that drops the GIL on request waits until another thread takes it. So the caller must
 * go on to acquire the GIL, and the interpreter must not begin to finalize before it has. */
bool rl_gil_request_drop(const rl_gil *gil, const void **requested_holder);
