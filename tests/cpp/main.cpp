// Runs the tests whose names contain the first argument, if there is one.
#include <cstdio>

#include "check.h"
#include "cpu/kernels.h"

int main(int count, char** arguments) {
  std::printf("instruction sets:");
  for (const kvx::cpu::Kernels* build : kvx::cpu::runnable_kernels()) {
    std::printf(" %s", std::string(build->name).c_str());
  }
  std::printf("\n");
  int ran = 0, failed = 0;
  for (const auto& [name, run] : test::all()) {
    if (count > 1 && name.find(arguments[1]) == name.npos) continue;
    ++ran;
    try {
      run();
      std::printf("ok %s\n", name.c_str());
    } catch (const std::exception& error) {
      std::printf("FAILED %s: %s\n", name.c_str(), error.what());
      ++failed;
    }
  }
  return failed > 0 || ran == 0;
}
