// What stored tokens must agree on with the cache that takes them.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "backend/layout.h"

namespace kvx::persist {

using Fields = std::vector<std::pair<std::string, std::string>>;

// Lists the model, and every option that changes a stored byte, by their Python names. Where layers
// differ, commas part their values. Stored files depend on this text, to the letter.
Fields identity(const Layout& layout);
// Also lists the sparse options, on which the keys of decoded tokens depend.
Fields prefix_identity(const Layout& layout);

}  // namespace kvx::persist
