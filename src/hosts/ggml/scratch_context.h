#pragma once

#include <array>
#include <memory>
#include <new>

#include "hosts/ggml/abi.h"

namespace kvx::ggml {

// A ggml context for a few small tensors and one graph. The memory is kvx's, as ggml aborts when an
// allocation of its own fails.
class ScratchContext {
 public:
  explicit ScratchContext(const Api& api)
      : api_(api),
        memory_(new Memory),
        context_(api.init({sizeof(Memory), memory_.get(), false}), api.free) {
    if (!context_) throw std::bad_alloc();
  }

  Context* get() const { return context_.get(); }
  Node* tensor(Type type, std::array<int64_t, 4> sizes) const {
    return api_.new_tensor_4d(get(), type, sizes[0], sizes[1], sizes[2], sizes[3]);
  }

 private:
  struct alignas(64) Memory {
    std::byte bytes[1 << 20];
  };

  const Api& api_;
  const std::unique_ptr<Memory> memory_;
  const std::unique_ptr<Context, void (*)(Context*)> context_;
};

}  // namespace kvx::ggml
