// The precision at which the plug-ins attend.
#pragma once

#include <cstdlib>

#include "kvx/options.h"

namespace kvx::hosts {

// It is fast unless KVX_PRECISION says otherwise. An unknown value throws.
inline Precision chosen_precision() {
  const char* const setting = std::getenv("KVX_PRECISION");
  return !setting || *setting == '\0' ? Precision::kFast : parse_precision(setting);
}

}  // namespace kvx::hosts
