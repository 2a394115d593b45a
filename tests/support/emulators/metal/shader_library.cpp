#include <dlfcn.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <memory>
#include <mutex>

#include "emulator.h"

namespace emulator {
namespace {

// Optimizing takes about this long.
constexpr double kBusySeconds = 0.4;

struct Library {
  std::string source;
  const Kernel* plain;
  const Kernel* optimized = nullptr;
  double seconds = 0;
};

std::mutex& library_mutex = *new std::mutex;
auto& library_of_kernel = *new std::map<const Kernel*, std::shared_ptr<Library>>;

const Kernel* build(const char* source, const char* level, std::string& errors) {
  const int input = memfd_create("source", MFD_CLOEXEC), output = memfd_create("log", MFD_CLOEXEC);
  require(pwrite(input, source, std::strlen(source), 0) > 0, "cannot pass the source on");
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, input, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&files, output, STDERR_FILENO);
  const char* const command[] = {KVX_COMPILE_SHADER, level, nullptr};
  pid_t child = 0;
  int status = 0;
  require(!posix_spawn(&child, command[0], &files, nullptr, const_cast<char**>(command), environ) &&
              waitpid(child, &status, 0) == child,
          "cannot run", command[0]);
  posix_spawn_file_actions_destroy(&files);
  std::string printed(8000, '\0');
  printed.resize(pread(output, printed.data(), printed.size(), 0));
  close(input);
  close(output);
  if (status != 0) {
    errors = printed;
    return nullptr;
  }
  void* const library = dlopen(printed.c_str(), RTLD_NOW);
  require(library, "cannot load", library ? "" : dlerror());
  return reinterpret_cast<const Kernel* (*)(Runtime*)>(dlsym(library, "connect_shader"))(
      &runtime());
}

}  // namespace

const Kernel* compile(const char* source, std::string& errors) {
  const Kernel* const kernels = build(source, "-O0", errors);
  if (!kernels) return nullptr;
  const auto library = std::make_shared<Library>(Library{source, kernels});
  const std::lock_guard lock(library_mutex);
  for (const Kernel* kernel = kernels; kernel->name; ++kernel) library_of_kernel[kernel] = library;
  return kernels;
}

const Kernel& note_run(const Kernel& kernel, double seconds) {
  const std::lock_guard lock(library_mutex);
  Library& library = *library_of_kernel.at(&kernel);
  library.seconds += seconds;
  if (library.seconds < kBusySeconds) return kernel;
  if (!library.optimized) {
    std::string errors;
    library.optimized = build(library.source.c_str(), "-O1", errors);
    require(library.optimized, "a library fails only when it is optimized:", errors.c_str());
  }
  return library.optimized[&kernel - library.plain];
}

}  // namespace emulator
