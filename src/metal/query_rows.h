// The jobs that treat each row of a call's queries, or of its results, by itself. They need a row.
#pragma once

#include "metal/stream.h"

namespace kvx::metal {

void record_merge(Stream& stream, const MergeJob& job);
void record_turn(Stream& stream, const TurnJob& job);

}  // namespace kvx::metal
