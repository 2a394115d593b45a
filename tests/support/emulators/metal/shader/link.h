// Between the emulator and a compiled shader.
#pragma once

namespace emulator {

enum { kResultRow = 32, kMarkRow, kOfferRows };

struct Matrix {
  float rows[8][8];
};

struct Thread {
  unsigned threadgroup_position[3];
  unsigned simd_group;
  unsigned lane;
  unsigned matrix_operations;
  unsigned exchanges;
  // What the lanes of its SIMD group offer each other. Two sets alternate, so one wait will do.
  unsigned char (*offers)[kOfferRows][16];
};

struct Runtime {
  Thread* current;
  unsigned constants;  // one bit for each function constant
  // Returns once the whole SIMD group, or threadgroup, has come to this line.
  void (*wait)(bool whole_threadgroup, int line);
  void* (*threadgroup_memory)(int number, unsigned long bytes);
  // Here, because shaders are compiled without optimization.
  void (*load)(Matrix& to, const float* from, unsigned long row_step, unsigned long column_step);
  void (*load_halves)(Matrix& to, const _Float16* from, unsigned long row_step,
                      unsigned long column_step);
  void (*store)(const Matrix& from, float* to, unsigned long row_step);
  void (*multiply)(Matrix& result, const Matrix& a, const Matrix& b, const Matrix* plus);
};

struct Kernel {
  const char* name;  // null after the last
  void (*run)(void* const* buffers);
  unsigned buffers;  // one bit for each that it takes
  unsigned long argument_bytes;
  unsigned constants;  // one bit for each function constant of its library
};

}  // namespace emulator
