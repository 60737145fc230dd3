#pragma once

#pragma GCC visibility push(hidden)
namespace probe {

// Appends a line to NCCLPROBE_LOG_PATH, or failing that to stderr. For rare events only.
void notice(const char* format, ...) __attribute__((format(printf, 1, 2)));

}  // namespace probe
#pragma GCC visibility pop
