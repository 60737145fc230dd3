#include "notice.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>

namespace probe {

void notice(const char* format, ...) {
  char message[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);

  const char* rank = getenv("RANK");
  char line[sizeof message + 64];
  const int length = snprintf(line, sizeof line, "ncclprobe rank %.16s pid %d: %s\n",
                              rank ? rank : "?", getpid(), message);
  const char* path = getenv("NCCLPROBE_LOG_PATH");
  const int flags = O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NONBLOCK;
  const int file = path ? open(path, flags, 0666) : -1;
  // One write, so that the ranks' lines do not mix.
  [[maybe_unused]] const ssize_t written = write(file < 0 ? STDERR_FILENO : file, line, length);
  if (file >= 0) close(file);
}

}  // namespace probe
