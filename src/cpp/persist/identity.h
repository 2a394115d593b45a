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

// An id from the adapters is the one that kvx 0.1.0 gave the same model, followed by a second part.
// This returns the id without that part, under which that release's files are still read. An id of
// another form has no former one, and is returned as it is.
std::string former_model_id(std::string model_id);

}  // namespace kvx::persist
