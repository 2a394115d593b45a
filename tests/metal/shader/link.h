// Between the emulator and a compiled shader.
#pragma once

namespace emulator {

struct Thread {
  unsigned threadgroup_position[3];
  unsigned simd_group;
  unsigned lane;
  unsigned matrix_operations;
  unsigned exchanges;
  // What the lanes of its SIMD group offer each other. Two sets alternate, so one wait will do.
  unsigned char (*offers)[32][16];
};

struct Runtime {
  Thread* current;
  // Returns once the whole SIMD group, or threadgroup, has come to this line.
  void (*wait)(bool whole_threadgroup, int line);
  void* (*threadgroup_memory)(int number, unsigned long bytes);
};

struct Kernel {
  const char* name;  // null after the last
  void (*run)(void* const* buffers);
  unsigned buffers;  // one bit for each that it takes
  unsigned long argument_bytes;
};

}  // namespace emulator
