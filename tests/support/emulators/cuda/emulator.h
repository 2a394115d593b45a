// A stand-in for NVIDIA's driver, built as libcuda.so.1, for tests alone. kvx loads it as it would
// the real one. It runs the shipped kernel source, compiled as C++.
//
// It is stricter than a GPU. A stream's work waits until someone waits for that stream, the host
// cannot touch device memory, fresh memory is poisoned, and a broken rule ends the process.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "../fibers.h"

namespace emulator {

struct Model {
  int major, multiprocessors, shared_bytes;
  bool has_virtual_memory;
};
// A data-centre GPU, a small one that makes planes grow by copies, and one that is too old.
inline constexpr Model kGpus[] = {
    {8, 6, 163 << 10, true}, {8, 2, 99 << 10, false}, {7, 2, 64 << 10, true}};
inline constexpr size_t kGranularity = 16 << 10;

struct Kernel {
  const char* name;
  size_t argument_bytes;
  int most_threads, most_blocks;
  void (*run)(const void* arguments);
};
std::vector<Kernel>& kernels();
void launch(const Kernel& kernel, const void* arguments, std::array<unsigned, 3> grid,
            unsigned threads, size_t shared_bytes);

// What has happened so far, by name. Tests read it through kvx_emulator_count.
std::map<std::string, int64_t>& counts();

// The memory of all GPUs. Its callers take turns.
size_t memory_bytes();
CUresult allocate(int gpu, size_t bytes, CUdeviceptr* address);
void free(CUdeviceptr address);
CUresult reserve_range(size_t bytes, CUdeviceptr* address);
void free_range(CUdeviceptr address, size_t bytes);
CUresult create_pages(int gpu, size_t bytes, CUmemGenericAllocationHandle* handle);
void release_pages(CUmemGenericAllocationHandle handle);
void map_pages(CUdeviceptr address, size_t bytes, CUmemGenericAllocationHandle handle);
void allow_access(int gpu, CUdeviceptr address, size_t bytes);
void unmap_pages(CUdeviceptr address, size_t bytes);
// Makes one GPU's memory readable, or with -1, none.
void open_memory(int gpu);
void require_device_range(int gpu, CUdeviceptr address, size_t bytes);

}  // namespace emulator
