#include <dlfcn.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>

#include "emulator.h"

namespace emulator {

const Kernel* compile(const char* source, std::string& errors) {
  const int input = memfd_create("source", MFD_CLOEXEC), output = memfd_create("log", MFD_CLOEXEC);
  require(pwrite(input, source, std::strlen(source), 0) > 0, "cannot pass the source on");
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, input, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&files, output, STDERR_FILENO);
  const char* const command[] = {KVX_COMPILE_SHADER, nullptr};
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

}  // namespace emulator
