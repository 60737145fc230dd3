#include "real.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>

#include <cstdio>
#include <cstring>

#include "notice.h"

namespace probe {
namespace {

// A handle that yields the symbol is kept, so that the library stays loaded.
void* find_in_loaded(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  if (!handle) return nullptr;
  void* address = dlsym(handle, name);
  if (!address) dlclose(handle);
  return address;
}

struct Search {
  int skip;
  char path[PATH_MAX];
};

int find_nccl_by_file_name(dl_phdr_info* object, size_t, void* data) {
  auto* search = static_cast<Search*>(data);
  const char* slash = strrchr(object->dlpi_name, '/');
  const char* file = slash ? slash + 1 : object->dlpi_name;
  if (!strstr(file, "nccl") || strstr(file, "ncclprobe") || search->skip-- > 0) return 0;
  snprintf(search->path, sizeof search->path, "%s", object->dlpi_name);
  return 1;
}

bool is_in_probe(void* address) {
  Dl_info theirs, ours;
  return dladdr(address, &theirs) && dladdr(reinterpret_cast<void*>(&find_real), &ours) &&
         theirs.dli_fbase == ours.dli_fbase;
}

// Wheels that bundle NCCL rename it, as in libnccl-3f2a.so.2.
void* find_in_renamed_copy(const char* name) {
  for (int skip = 0;; ++skip) {
    Search search{skip, {}};
    if (!dl_iterate_phdr(find_nccl_by_file_name, &search)) return nullptr;
    void* address = find_in_loaded(search.path, name);
    if (address && !is_in_probe(address)) return address;
  }
}

}  // namespace

void* find_real(const char* name) {
  // First, to keep other preloaded libraries in the chain. It finds nothing under PyTorch, which
  // loads NCCL with local scope.
  void* address = dlsym(RTLD_NEXT, name);
  if (!address) address = find_in_loaded("libnccl.so.2", name);
  if (!address || is_in_probe(address)) address = find_in_renamed_copy(name);
  dlerror();  // The failed attempts are not the caller's to find.
  static std::atomic<bool> reported;
  if (!address && !reported.exchange(true)) {
    notice("%s was called, but no loaded NCCL library has it. Try --probe 0.", name);
  }
  return address;
}

}  // namespace probe
